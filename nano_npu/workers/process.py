"""What all of our processes share: how one is started, how it logs, and how it reports an error."""

import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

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
