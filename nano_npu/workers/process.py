"""What all of our processes share: how one is started, how it logs, and how it reports an error."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

logger = logging.getLogger(__name__)

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The environment of ranks that are all on one node, unless the user has set these.
ONE_NODE_DEFAULTS = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "HCCL_SOCKET_IFNAME": _LOOPBACK}


def start_process(
    module: str, *arguments: object, descriptors: Sequence[int] = (), env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Run `python -m module`, with this process's imports. Unlike a spawn, it reruns no user's script."""
    imports = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        pass_fds=descriptors,
        env={**os.environ, **imports, **(env or {})},
        stdin=subprocess.DEVNULL,
    )


def start_logging(prefix: str = "", *, libraries: bool = False) -> None:
    """Log to stderr, unless the program has set up logging itself.

    A process that is wholly ours may ask for the warnings of other `libraries` in the same format.
    """
    package = logging.getLogger("nano_npu")
    if package.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s", "%H:%M:%S"))
    if libraries:
        logging.root.addHandler(handler)
    else:
        handler.addFilter(lambda _: not logging.root.handlers)  # step aside if logging is set up later
        package.addHandler(handler)
    package.setLevel(package.level or logging.INFO)


def portable(error: Exception, failure: str) -> Exception:
    """`error` as a built-in exception, which another process is sure to unpickle.

    A ValueError is a refusal and keeps its words. Anything else is introduced by `failure`.
    """
    if isinstance(error, ValueError):
        return ValueError(str(error))
    return RuntimeError(f"{failure} with {type(error).__name__}: {error}")


def torchrun_rank() -> int | None:
    """This process's rank, if torchrun started it."""
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return int(os.environ["RANK"])
    return None


# Ends a process that is stuck, or whose partner has died. A wait on a device cannot be interrupted.


_PERIOD = 0.25  # seconds between looks
GRACE = 3.0  # seconds that the main thread gets to report a failure itself


class Watchdog:
    """The one mechanism for a process's deadlines: a step, a silent partner process, and a slow shutdown.

    It runs on its own thread, because a wait for a device cannot be interrupted. It fails when a timed
    stretch lasts `timeout` seconds, or when `find_death` describes a partner that has crashed. It then calls
    `on_failure`, and ends this process unless `stop` is called within `GRACE` seconds.
    """

    def __init__(
        self,
        timeout: float,
        message: str,  # for a timeout, with a place for the seconds
        on_failure: Callable[[], None],
        find_death: Callable[[float], str | None] = time.sleep,  # it waits for the given seconds
    ) -> None:
        self.timeout = timeout
        self.message = message
        self.on_failure = on_failure
        self.find_death = find_death
        self.failure: str | None = None
        self.stretch: object = None  # identifies the stretch that is being timed, if there is one
        self.stopped = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def restart(self) -> None:
        """Start timing from now."""
        self.stretch = object()

    def pause(self, *exception: object) -> None:
        """Time nothing, so that an idle engine may wait for ever."""
        self.stretch = None

    __enter__ = restart
    __exit__ = pause

    def stop(self) -> None:
        self.stopped.set()

    def _watch(self) -> None:
        waited = 0.0  # counted in polls, not by the clock, so that Ctrl-Z or a laptop's sleep is not a hang
        while not self.failure:
            stretch = self.stretch
            failure = self.find_death(_PERIOD)
            if self.stopped.is_set():
                return
            waited = waited + _PERIOD if stretch and stretch is self.stretch else 0
            if not failure and waited >= self.timeout:
                failure = self.message.format(self.timeout)
            self.failure = self.failure or failure
        self.on_failure()
        if not self.stopped.wait(GRACE):
            logger.error("%s, so the engine has stopped", self.failure)
            os._exit(1)
