"""Compiles csrc/ on first use, and keeps the result in the user's cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("csrc") / "library.c"  # it includes the files beside it
COMMON_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC", "-w"]
# Best first. -fopenmp finds the runtime that torch has loaded already, so both use one pool of threads.
FLAG_CHOICES = [["-march=native", "-fopenmp"], ["-fopenmp"], ["-march=native"], []]


def load_best() -> ctypes.CDLL | None:
    """The fastest build that this machine's compiler can make, or None if it can make none."""
    best_flags = FLAG_CHOICES[0]
    for flags in FLAG_CHOICES:
        try:
            library = load(flags)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            continue
        if flags != best_flags:
            logger.warning("The CPU kernels are slower than they could be: no %s.", " ".join(best_flags))
        return library
    logger.warning(
        "The CPU kernels could not be built, so everything runs in torch, several times slower. "
        "Install gcc or clang, or name one in CC. The cause: %s",
        reason,
    )
    return None


def load(flags: list[str]) -> ctypes.CDLL:
    """Loads the build with these flags, making it if the cache has none."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *COMMON_FLAGS, *flags]
    cached = cache_path(command)
    try:
        return ctypes.CDLL(str(cached))
    except OSError:  # absent or damaged
        return _compile(command, cached)


def cache_path(command: list[str]) -> Path:
    """Where a build is kept. Its name depends on every source file, the command and the processor."""
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCE.parent.glob("*.[ch]"))]
    key = hashlib.sha256(repr((sources, command, _processor())).encode()).hexdigest()[:16]
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "nano-npu", f"kernels-{key}.so")


def _compile(command: list[str], cached: Path) -> ctypes.CDLL:
    with _build_folder(cached.parent) as folder:
        built = Path(folder, cached.name)
        subprocess.run([*command, SOURCE, "-o", built, "-lm"], check=True, capture_output=True, text=True)
        library = ctypes.CDLL(str(built))
        cache_is_writable = Path(folder).parent == cached.parent
        if cache_is_writable:
            built.replace(cached)  # in one step, since other processes may be building it too
    return library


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
