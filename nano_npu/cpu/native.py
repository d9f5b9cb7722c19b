"""Builds kernels.c on first use, and runs lists of calls into it."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import struct
import subprocess
import tempfile
from array import array
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels.c")
COMMON_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC", "-w"]
# Best first. -fopenmp finds the runtime that torch has loaded already, so both use one pool of threads.
CHOICES = [["-march=native", "-fopenmp"], ["-fopenmp"], ["-march=native"], []]


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernels, or None where they cannot be built."""
    for flags in CHOICES:
        try:
            kernels = load(flags)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            continue
        if flags != CHOICES[0]:
            logger.warning("The CPU kernels are slower than they could be: no %s.", " ".join(CHOICES[0]))
        return kernels
    logger.warning(
        "The CPU kernels could not be built, so everything runs in torch, several times slower. "
        "Install gcc or clang, or name one in CC. The cause: %s",
        reason,
    )
    return None


def load(flags: list[str]) -> ctypes.CDLL:
    """Loads the build for this source, command and processor, making it if the cache has none."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *COMMON_FLAGS, *flags]
    key = hashlib.sha256(repr((SOURCE.read_bytes(), command, _processor())).encode()).hexdigest()[:16]
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nano-npu", f"kernels-{key}.so")
    try:
        kernels = ctypes.CDLL(str(cached))
    except OSError:  # absent or damaged
        with _build_folder(cached.parent) as folder:
            built = Path(folder, cached.name)
            subprocess.run([*command, SOURCE, "-o", built, "-lm"], check=True, capture_output=True, text=True)
            kernels = ctypes.CDLL(str(built))
            if built.parent.parent == cached.parent:
                built.replace(cached)  # in one step, since other processes may be building it too
    kernels.run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int]
    kernels.run.restype = ctypes.c_char_p
    return kernels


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
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    fields = ("model name", "flags", "Features", "CPU part", "isa")
    return [platform.machine(), *(line for line in lines if line.startswith(fields))]


def encode(kernel: str, items: int, items_per_job: int, arguments: tuple[Any, ...]) -> bytes:
    """One `Call` of kernels.c. Each argument is a word: an address, an integer or a double."""
    words = [
        value if type(value) is int else _WORD.get(type(value), torch.Tensor.data_ptr)(value)
        for value in arguments
    ]
    return array("q", [_address(kernel), items, items_per_job, len(words), *words]).tobytes()


@functools.cache
def _address(kernel: str) -> Any:
    return ctypes.cast(getattr(library(), kernel), ctypes.c_void_p).value


_WORD: dict[type, Any] = {
    type(None): lambda _: 0,
    bool: int,
    float: lambda value: struct.unpack("q", struct.pack("d", value))[0],
    array: lambda values: values.buffer_info()[0],
}


def run(calls: bytes) -> None:
    """Runs encoded calls in order, on torch's threads."""
    kernels = library()
    assert kernels is not None
    if error := kernels.run(calls, len(calls), torch.get_num_threads()):
        raise (IndexError if b"out of range" in error else ValueError)(error.decode())
