"""Counts what is asked of the null device. run.py puts this module on the path."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch_npu


class _Counter(ctypes.Structure):  # `struct counter` in device.h
    _fields_ = [("name", ctypes.c_char_p), ("calls", ctypes.c_uint64), ("next", ctypes.c_void_p)]


_FIRST_COUNTER = ctypes.c_void_p.in_dll(ctypes.CDLL("libnull_device.so"), "null_device_counters")
LIST_HASH = ctypes.c_uint64.in_dll(ctypes.CDLL("libnull_device.so"), "null_device_list_hash")
_COLLECTIVES = ("HcclAll", "HcclBroadcast", "HcclReduce", "HcclScatter", "HcclSend", "HcclRecv", "HcclBatch")


def drain() -> None:
    """Wait for torch_npu's launch thread. Reading the raw stream does so without a device sync."""
    torch_npu.npu.current_stream().npu_stream  # noqa: B018


class Calls(Counter[str]):
    """CANN entry points by name, with the number of calls to each."""

    def _sum(self, *prefixes: str) -> int:
        return sum(count for name, count in self.items() if name.startswith(prefixes))

    @property
    def launches(self) -> int:
        """Operator launches. On a card one launch can run several kernels."""
        return self._sum("aclnn", "aclopCompileAndExecute")

    @property
    def syncs(self) -> int:
        return self._sum("aclrtSynchronize")

    @property
    def collectives(self) -> int:
        return self._sum(*_COLLECTIVES)

    @property
    def replays(self) -> int:
        return self["aclmdlRIExecuteAsync"]


def _totals() -> Counter[str]:
    drain()
    totals: Counter[str] = Counter()
    address = _FIRST_COUNTER.value
    while address:
        counter = _Counter.from_address(address)
        totals[counter.name.decode()] += counter.calls
        address = counter.next
    return totals


@contextmanager
def count_calls() -> Iterator[Calls]:
    """Count what the block asks of the device. The result is filled in when the block ends."""
    calls, before = Calls(), _totals()
    yield calls
    calls.update(_totals() - before)
