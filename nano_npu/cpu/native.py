"""The interface to the C library: its constants, and how calls are passed to it.

A call is encoded as bytes rather than made at once. So a graph can join its calls end to end, and replay
a whole step in one `run`.
"""

import ctypes
import functools
import struct
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """[tokens, heads, width], perhaps a slice of a wider tensor. Strides count elements.

    The fields after the first are those of C's `Rows`, in order.
    """

    num_tokens: int
    data: Tensor
    token_stride: int
    head_stride: int
    heads: int
    width: int

    @property
    def token_elements(self) -> int:
        return self.heads * self.width


class Library:
    """A loaded build of csrc/. Every size that depends on the vector width is read from the build."""

    def __init__(self, dll: ctypes.CDLL) -> None:
        self.dll = dll
        dll.run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int]
        dll.run.restype = ctypes.c_char_p
        dll.integer_row_size.argtypes = [ctypes.c_int64, ctypes.c_int64]
        dll.integer_row_size.restype = ctypes.c_int64

        self.instructions = (ctypes.c_char_p.in_dll(dll, "instructions").value or b"").decode()
        self.lanes = self._constant("lanes")  # float32 values in a vector
        self.panel_columns = self._constant("panel_columns")  # of a packed weight
        self.k_multiple = self._constant("k_multiple")  # to which a packed weight's K is padded
        self.dot_depth = self._constant("dot_depth")  # the integers that an instruction sums in a lane
        self.has_bfloat16_dot = bool(self._constant("has_bfloat16_dot"))
        self.whole_tile_rows = self._constant("whole_tile_rows")  # a multiple of every tile's height
        self.decode_parts = self._constant("decode_parts")  # the most parts for one request's keys
        self.partial_scalars = self._constant("partial_scalars")  # in a part's result, before its sum
        self.integer_row_size = functools.cache(dll.integer_row_size)  # (k, number of groups) -> bytes
        self.address_of = functools.cache(self._find_kernel)

    def _constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self.dll, name).value

    def _find_kernel(self, name: str) -> Any:
        return ctypes.cast(getattr(self.dll, name), ctypes.c_void_p).value


_library: Library | None = None


def use(dll: ctypes.CDLL) -> None:
    """Send all later calls to this build. build.py chooses it."""
    global _library
    _library = Library(dll)


def loaded() -> Library:
    """Return the loaded library. Call this only if `has_kernels()` is true."""
    assert _library is not None
    return _library


def encode(
    name: str, items: int, items_per_job: int, fields: dict[str, Any], prefetch: Tensor | None = None
) -> bytes:
    """Encode one `Call` of csrc/run.c. `fields` are those of the kernel's struct, in order."""
    words: list[int] = []
    for value in fields.values():
        kind = type(value)
        if kind is int or kind is bool:
            words.append(value)
        elif value is None:
            words.append(0)  # NULL
        elif kind is Rows:
            words += (value.data.data_ptr(), value.token_stride, value.head_stride, value.heads, value.width)
        elif kind is float:
            words += struct.unpack("q", struct.pack("d", value))  # the bits of a double
        elif kind is array:
            address, _ = value.buffer_info()
            words.append(address)
        else:
            words.append(Tensor.data_ptr(value))
    weight = (0, 0) if prefetch is None else (prefetch.data_ptr(), prefetch.nbytes)
    return array(
        "q", [loaded().address_of(name), items, items_per_job, len(words), *weight, *words]
    ).tobytes()


def run(calls: bytes) -> None:
    """Run encoded calls in order, on as many threads as torch uses."""
    error = loaded().dll.run(calls, len(calls), torch.get_num_threads())
    if error is None:
        return
    if b"out of range" in error:
        raise IndexError(error.decode())
    raise ValueError(error.decode())
