"""The builds of the CPU kernels that other processors get, run on this one.

The other x86 builds run through SIMDe, and the Arm builds under qemu. On Debian:

    apt-get install libsimde-dev qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
"""

import ctypes
import platform
import shutil
import struct
import subprocess
from array import array
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from nano_npu.cpu import build, native

HERE = Path(__file__).parent
PORTABLE = ["-march=native", "-O1", "-DPORTABLE"]  # without OpenMP, so these use the kernels' own threads
SIMDE = ["-march=haswell", "-O1", "-include", str(HERE / "avx512_by_simde.h")]
NARROW = [*PORTABLE, "-DLANES=4", "-DREGISTERS=32"]
FLAGS = {  # and the instructions that the build must then report
    "portable": (PORTABLE, "portable"),
    "narrow": ([*NARROW, "-DDOT_DEPTH=4"], "portable"),
    "wide": ([*PORTABLE, "-DLANES=16", "-DREGISTERS=32", "-DHAS_BFLOAT16_DOT=1"], "portable"),
    "avx-vnni": ([*SIMDE, "-DPRETEND_AVX_VNNI"], "AVX2"),
    "avx512": (SIMDE, "AVX-512"),
    "avx512-vnni-bf16": ([*SIMDE, "-DPRETEND_EXTENSIONS"], "AVX-512"),
}
# Weights are packed here, by a portable build of the same shape.
ARM = {"neon": ("-march=armv8-a", NARROW), "neon-dot": ("-march=armv8.2-a+dotprod", FLAGS["narrow"][0])}
ARM_COMPILER = "aarch64-linux-gnu-gcc"
OTHERS = [name for name in (*FLAGS, *ARM) if name != "portable"]


@contextmanager
def using(name, folder):
    """Makes the kernels those of the named build."""
    assert build.has_kernels()
    own = native.loaded().dll
    try:
        if name in ARM:
            with _on_arm(*ARM[name], folder):
                yield
            return
        if name != "native":
            _load(*FLAGS[name])
        yield
    finally:
        native.use(own)


def _load(flags, instructions="portable"):
    has_simde = Path("/usr/include/simde").exists() and platform.machine() == "x86_64"
    if "-include" in flags and not has_simde:
        pytest.skip("needs x86 and libsimde-dev")
    native.use(build.load(flags))
    assert native.loaded().instructions == instructions


@contextmanager
def _on_arm(architecture, twin_flags, folder):
    if not shutil.which(ARM_COMPILER) or not shutil.which("qemu-aarch64"):
        pytest.skip(f"needs {ARM_COMPILER} and qemu-aarch64")
    _load(twin_flags)
    library, server = folder / "kernels.so", folder / "server"
    compiler = [ARM_COMPILER, architecture, *build.COMMON_FLAGS]
    subprocess.run([*compiler, *build.LIBRARY_FLAGS, build.SOURCE, "-o", library, "-lm"], check=True)
    subprocess.run([*compiler, HERE / "kernel_server.c", "-o", server], check=True)
    assert b"NEON\0" in library.read_bytes()
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", server, library]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        remote = RemoteKernels(process)
        patch.setattr(native, "encode", remote.encode)
        patch.setattr(native.loaded().dll, "run", remote.run)
        yield


class RemoteKernels:
    """Sends each call to kernel_server.c with the memory that it points to, and copies that memory back."""

    def __init__(self, process):
        self.process = process
        self.encode_here = native.encode

    def encode(self, kernel, items, items_per_job, fields, prefetch):
        self.kernel = kernel
        self.regions = sorted({region for value in fields.values() if (region := _region(value))})
        return self.encode_here(kernel, items, items_per_job, fields, prefetch)

    def run(self, call, size, threads):
        words = array("q", call)
        is_pointer = array("q", [0] * len(words))
        memory = b""
        places = []
        for address, num_bytes in self.regions:
            places.append(len(memory))
            for index, word in enumerate(words):
                if address <= word < address + num_bytes and not is_pointer[index]:
                    words[index] = word - address + len(memory)
                    is_pointer[index] = 1
            memory += ctypes.string_at(address, num_bytes) + bytes(-num_bytes % 64)

        header = struct.pack("64s3q", self.kernel.encode(), threads, len(words), len(memory))
        self.process.stdin.write(header + words.tobytes() + is_pointer.tobytes() + memory)
        self.process.stdin.flush()
        reply = self.process.stdout.read(len(memory) + 256)
        assert len(reply) == len(memory) + 256, f"{self.kernel} ended the server"
        for (address, num_bytes), place in zip(self.regions, places, strict=True):
            ctypes.memmove(address, reply[place : place + num_bytes], num_bytes)
        return reply[len(memory) :].rstrip(b"\0") or None


def _region(value):
    """The address and size of the memory behind a kernel's argument, if there is any."""
    if isinstance(value, native.Rows):
        value = value.data
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    if isinstance(value, array):
        return value.buffer_info()[0], len(value) * value.itemsize
    return None
