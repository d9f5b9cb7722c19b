"""What all of our processes share: start-up, logging, error reports, and the watchdog for timeouts."""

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

CLUSTER_KEY = "NANO_NPU_CLUSTER_KEY"  # the variable with the secret that the ranks of several nodes share

_PERIOD = 0.25  # seconds between the watchdog's polls
GRACE = 3.0  # seconds that the main thread gets to report a failure itself


def start_process(
    module: str, *arguments: object, descriptors: Sequence[int] = (), env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Run `python -m module` with this process's import path.

    Unlike multiprocessing's spawn, this does not run the user's script again.
    """
    imports = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        pass_fds=descriptors,
        env={**os.environ, **imports, **(env or {})},
        stdin=subprocess.DEVNULL,
    )


def start_logging(prefix: str = "", *, libraries: bool = False) -> None:
    """Log to stderr, unless the program has set up logging itself.

    With `libraries`, other libraries' warnings use the same format. Use it only in a process that we own.
    """
    package = logging.getLogger("nano_npu")
    if package.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s", "%H:%M:%S"))
    if libraries:
        logging.root.addHandler(handler)
    else:
        handler.addFilter(lambda _: not logging.root.handlers)  # stay silent if logging is set up later
        package.addHandler(handler)
    package.setLevel(package.level or logging.INFO)


def portable(error: Exception, failure: str) -> Exception:
    """Convert `error` to a built-in exception, which another process can always unpickle.

    A ValueError reports bad input, and keeps its message. Any other message gets `failure` as a prefix.
    """
    if isinstance(error, ValueError):
        return ValueError(str(error))
    return RuntimeError(f"{failure} with {type(error).__name__}: {error}")


def torchrun_rank() -> int | None:
    """Return this process's rank if torchrun started it, and None otherwise."""
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return int(os.environ["RANK"])
    return None


def check_cluster_key() -> None:
    if not os.getenv(CLUSTER_KEY):
        raise ValueError(
            "several nodes need a shared secret: set NANO_NPU_CLUSTER_KEY to the same random text on each"
        )


class Watchdog:
    """Enforces a process's timeouts: for a step, for a silent partner process, and for a slow shutdown.

    It runs on its own thread, because a wait for a device cannot be interrupted. It reports a failure when a
    timed section lasts `timeout` seconds, or when `find_crash` describes a partner that has crashed. It then
    calls `on_failure`, and ends this process unless `stop` is called within `GRACE` seconds.
    """

    def __init__(
        self,
        timeout: float,
        message: str,  # for a timeout; formatted with the seconds
        on_failure: Callable[[], None],
        find_crash: Callable[[float], str | None] = time.sleep,  # it waits for the given seconds
    ) -> None:
        self.timeout = timeout
        self.message = message
        self.on_failure = on_failure
        self.find_crash = find_crash
        self.failure: str | None = None
        self.section: object = None  # identifies the section that is being timed, if any
        self.stopped = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def restart(self) -> None:
        """Start timing from now."""
        self.section = object()

    def pause(self, *exception: object) -> None:
        """Stop timing, so that an idle engine can wait forever."""
        self.section = None

    __enter__ = restart
    __exit__ = pause

    def stop(self) -> None:
        self.stopped.set()

    def _watch(self) -> None:
        waited = 0.0  # counted in polls, not by the clock, so that Ctrl-Z or a laptop's sleep is not a hang
        while not self.failure:
            section = self.section
            failure = self.find_crash(_PERIOD)
            if self.stopped.is_set():
                return
            waited = waited + _PERIOD if section and section is self.section else 0
            if not failure and waited >= self.timeout:
                failure = self.message.format(self.timeout)
            self.failure = self.failure or failure
        self.on_failure()
        if not self.stopped.wait(GRACE):
            logger.error("%s, so the engine has stopped", self.failure)
            os._exit(1)
