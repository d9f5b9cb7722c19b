"""Compiles csrc/ on first use, and keeps the result in the user's cache."""

import contextlib
import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("csrc") / "library.c"  # it includes the files beside it
COMMON_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-strict-aliasing", "-pthread", "-w"]
LIBRARY_FLAGS = ["-shared", "-fPIC", "-falign-loops=64"]  # a tile's speed depends on where its loop begins


def load(flags: list[str], check: Callable[[ctypes.CDLL], None]) -> ctypes.CDLL:
    """Loads the build with these flags. If the cache has none, it is made, and kept unless `check` raises."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *COMMON_FLAGS, *LIBRARY_FLAGS, *flags]
    stem = cache_stem(command)
    for cached in stem.parent.glob(f"{stem.name}-*.so"):
        with contextlib.suppress(OSError):
            if cached.name == _file_name(stem, cached):  # loading a damaged library could kill the process
                return ctypes.CDLL(str(cached))
            logger.warning("The CPU kernels in %s are damaged, so they are built anew.", cached)
            cached.unlink()
    return _compile(command, stem, check)


def cache_stem(command: list[str]) -> Path:
    """How a build's path begins. It depends on every source file, the command and the processor."""
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCE.parent.glob("*.[ch]"))]
    key = _digest(repr((sources, command, _processor())).encode())
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "nano-npu", f"kernels-{key}")


def _file_name(stem: Path, library: Path) -> str:
    """A build's name ends in the digest of its bytes."""
    return f"{stem.name}-{_digest(library.read_bytes())}.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _compile(command: list[str], stem: Path, check: Callable[[ctypes.CDLL], None]) -> ctypes.CDLL:
    # A compiler that lacks a flag says so at once, and then no build is announced.
    _run_compiler([*command, "-fsyntax-only", "-x", "c", os.devnull])
    logger.info("Building the CPU kernels, which takes some seconds. They are kept in %s.", stem.parent)
    with _build_folder(stem.parent) as folder:
        built = Path(folder, f"{stem.name}.so")
        _run_compiler([*command, str(SOURCE), "-o", str(built), "-lm"])
        library = ctypes.CDLL(str(built))
        check(library)
        cache_is_writable = Path(folder).parent == stem.parent
        if cache_is_writable:  # in one step, since other processes may be building it too
            built.replace(stem.with_name(_file_name(stem, built)))
    return library


def _run_compiler(command: list[str]) -> None:
    subprocess.run(command, check=True, capture_output=True, text=True)


def _build_folder(cache: Path) -> "tempfile.TemporaryDirectory[str]":
    try:
        cache.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=cache)
    except OSError as error:
        logger.warning("The CPU kernels are built anew at each start; set XDG_CACHE_HOME. %s", error)
        return tempfile.TemporaryDirectory()


def _processor() -> list[str]:
    """What -march=native depends on: machines of several kinds may share a home folder."""
    info = Path("/proc/cpuinfo")
    first_core = info.read_text().split("\n\n")[0] if info.exists() else ""
    fields = ("model name", "flags", "Features", "CPU part", "isa")
    return [platform.machine(), *(line for line in first_core.splitlines() if line.startswith(fields))]
