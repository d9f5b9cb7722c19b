"""Compiles csrc/ on first use, chooses the fastest build that gives right answers, and caches that build."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from nano_npu.cpu import native
from nano_npu.cpu.self_check import WrongAnswer, check_kernels

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("csrc") / "library.c"  # it includes the files beside it
COMMON_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-strict-aliasing", "-pthread", "-w"]
LIBRARY_FLAGS = ["-shared", "-fPIC", "-falign-loops=64"]  # a tile's speed depends on where its loop begins

# Best first. -fopenmp finds the runtime that torch has loaded already, so both use one pool of threads.
FAST_BUILDS = [["-march=native", "-fopenmp"], ["-march=native"], ["-fopenmp"], []]
PORTABLE_BUILD = ["-DPORTABLE"]

_ROOM_FOR_A_BUILD = 2**20  # bytes


@functools.cache
def has_kernels() -> bool:
    """Whether there are kernels. The first call loads them, and builds them if it must."""
    for flags in FAST_BUILDS:
        try:
            native.use(load(flags))
        except (OSError, subprocess.CalledProcessError):
            continue
        except WrongAnswer as error:
            logger.warning("The CPU kernels failed their check, so a slower, portable build runs: %s", error)
            break
        if "-march=native" not in flags:
            logger.warning("The CPU kernels are slower than they could be: no build with -march=native.")
        return True

    try:
        native.use(load(PORTABLE_BUILD))
    except (OSError, subprocess.CalledProcessError, WrongAnswer) as error:
        cause = str(getattr(error, "stderr", None) or error)
        is_full = re.search("No space left|quota exceeded|No usable temporary", cause)
        logger.warning(
            "The CPU kernels could not be built, so everything runs in torch, several times slower. "
            "%s. The cause: %s",
            "Free some disk space, or set TMPDIR" if is_full else "Install gcc or clang, or name one in CC",
            cause,
        )
        return False
    return True


def load(flags: list[str]) -> ctypes.CDLL:
    """Load the build with these flags. If the cache has none, compile it, check it and then cache it."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *COMMON_FLAGS, *LIBRARY_FLAGS, *flags]
    stem = cache_stem(command)
    for cached in stem.parent.glob(f"{stem.name}-*.so"):
        with contextlib.suppress(OSError):
            if cached.name == _file_name(stem, cached):  # loading a damaged library could kill the process
                return ctypes.CDLL(str(cached))
            logger.warning("The CPU kernels in %s are damaged, so they are rebuilt.", cached)
            cached.unlink()
    return _compile(command, stem)


def cache_stem(command: list[str]) -> Path:
    """Return the prefix of a build's path. It depends on every source file, the command and the processor."""
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCE.parent.glob("*.[ch]"))]
    key = _digest(repr((sources, command, _processor())).encode())
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "nano-npu", f"kernels-{key}")


def _file_name(stem: Path, library: Path) -> str:
    """Return a build's file name, which ends in the digest of its bytes."""
    return f"{stem.name}-{_digest(library.read_bytes())}.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _compile(command: list[str], stem: Path) -> ctypes.CDLL:
    # Try the flags on an empty file first, so that a build that cannot start is not logged.
    _run_compiler([*command, "-fsyntax-only", "-x", "c", os.devnull])
    logger.info("Building the CPU kernels, which takes some seconds. They are kept in %s.", stem.parent)
    with _build_folder(stem.parent) as folder:
        built = Path(folder, f"{stem.name}.so")
        _run_compiler([*command, str(SOURCE), "-o", str(built), "-lm"])
        library = ctypes.CDLL(str(built))
        native.use(library)
        check_kernels()
        cache_is_writable = Path(folder).parent == stem.parent
        if cache_is_writable:  # an atomic rename, because other processes may be building it too
            built.replace(stem.with_name(_file_name(stem, built)))
    return library


def _run_compiler(command: list[str]) -> None:
    subprocess.run(command, check=True, capture_output=True, text=True)


def _build_folder(cache: Path) -> "tempfile.TemporaryDirectory[str]":
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache) as probe:  # a full disk would look like a compiler's error
            probe.write(bytes(_ROOM_FOR_A_BUILD))
        return tempfile.TemporaryDirectory(dir=cache)
    except OSError as error:
        logger.warning("The CPU kernels are rebuilt at each start; set XDG_CACHE_HOME. %s", error)
        return tempfile.TemporaryDirectory()


def _processor() -> list[str]:
    """Return what -march=native depends on, because different machines may share a home folder."""
    info = Path("/proc/cpuinfo")
    first_core = info.read_text().split("\n\n")[0] if info.exists() else ""
    fields = ("model name", "flags", "Features", "CPU part", "isa")
    return [platform.machine(), *(line for line in first_core.splitlines() if line.startswith(fields))]
