"""Chooses the kernels: the fastest build that the compiler can make and that gives right answers."""

import ctypes
import functools
import logging
import subprocess

from nano_npu.cpu import build, native
from nano_npu.cpu.self_check import WrongAnswer, check_kernels

logger = logging.getLogger(__name__)

# Best first. -fopenmp finds the runtime that torch has loaded already, so both use one pool of threads.
FAST_BUILDS = [["-march=native", "-fopenmp"], ["-march=native"], ["-fopenmp"], []]
PORTABLE_BUILD = ["-DPORTABLE"]


@functools.cache
def has_kernels() -> bool:
    """Whether there are kernels. The first call loads them, and builds them if it must."""
    for flags in FAST_BUILDS:
        try:
            _load(flags)
        except (OSError, subprocess.CalledProcessError):
            continue
        except WrongAnswer as error:
            logger.warning("The CPU kernels failed their check, so a slower, portable build runs: %s", error)
            break
        if "-march=native" not in flags:
            logger.warning("The CPU kernels are slower than they could be: no build with -march=native.")
        return True

    try:
        _load(PORTABLE_BUILD)
    except (OSError, subprocess.CalledProcessError, WrongAnswer) as error:
        logger.warning(
            "The CPU kernels could not be built, so everything runs in torch, several times slower. "
            "Install gcc or clang, or name one in CC. The cause: %s",
            getattr(error, "stderr", None) or error,
        )
        return False
    return True


def _load(flags: list[str]) -> None:
    native.use(build.load(flags, check_build))


def check_build(dll: ctypes.CDLL) -> None:
    native.use(dll)
    check_kernels()
