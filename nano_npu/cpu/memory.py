"""A caching allocator, like the card's: memory goes back to its pool when its last tensor is freed."""

import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

LARGE_BYTES = 2**17  # from this size on, malloc may map fresh pages for each tensor


class Allocator:
    """A pool of blocks whose sizes are powers of two. It reuses the blocks, and never frees them.

    So a graph may keep the address of a tensor that was freed. The block is reused by a later call of
    the capture, just as it is written again at that point of each replay.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, torch.UntypedStorage] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        num_bytes = count * dtype.itemsize
        size = 1 << (num_bytes - 1).bit_length()  # the next power of two
        free = self._free[size]  # the last block is the most likely to be in the CPU's cache
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._blocks[block.data_ptr()] = block.untyped_storage()
        # The tensor is built on `lease`. When its last view is freed, so is `lease`, which frees the block.
        lease = block.numpy()
        weakref.finalize(lease, free.append, block)
        return torch.frombuffer(lease, dtype=dtype, count=count).view(shape)

    def clone(self, tensor: Tensor) -> Tensor:
        """Return a copy with the same order of axes in memory, so that the same views of it are legal."""
        if tensor.is_contiguous():
            return self.empty(tensor.shape, tensor.dtype).copy_(tensor)
        axes = range(tensor.dim())
        memory_order = sorted(axes, key=tensor.stride, reverse=True)
        original_order = [memory_order.index(axis) for axis in axes]
        copy = self.empty(tensor.permute(memory_order).shape, tensor.dtype)
        return copy.permute(original_order).copy_(tensor)

    def storage(self, tensor: Tensor) -> torch.UntypedStorage:
        """Return the tensor's memory. Holding it keeps the memory valid, but does not prevent its reuse."""
        storage = tensor.untyped_storage()
        return self._blocks.get(storage.data_ptr(), storage)

    def alias(self, tensor: Tensor) -> Tensor:
        """Return the same elements on `storage(tensor)`. Holding them does not prevent the block's reuse."""
        alias = torch.empty(0, dtype=tensor.dtype)
        return alias.set_(self.storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())


class _Eager(threading.local):
    def __init__(self) -> None:
        self.allocator = Allocator()


_eager = _Eager()


def eager_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a result outside a graph. Page faults on new memory would take a tenth of a prefill."""
    if math.prod(shape) * dtype.itemsize < LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return _eager.allocator.empty(shape, dtype)


def empty_cache() -> None:
    """Return freed memory to the system. glibc also caches memory, and is poor at reusing aligned blocks."""
    _eager.allocator = Allocator()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
