"""Weights in the layout that the matmul kernels read in order: panels a few columns wide.

csrc/matmul.h describes the same layout from the reader's side.
"""

import contextlib
import mmap
import weakref

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.memory import empty_cache
from nano_npu.device.host_memory import free_host_memory

PANELS_PER_ITEM = 2  # a kernel takes this many at once
COLUMNS_PER_COPY = 4096  # weights are packed in parts, so that padding never copies a whole vocabulary
# These dtypes keep the values of two consecutive k side by side. Each pair is as wide as the dtype given.
PAIR_DTYPES = {torch.bfloat16: torch.int32, torch.int8: torch.int16}
PACKED_DTYPES = {  # the weights that each operator has a kernel for
    "linear": (torch.bfloat16, torch.float16, torch.float32),
    "npu_weight_quant_batchmatmul": (torch.int8,),
    "npu_quant_matmul": (torch.int8,),
    "npu_grouped_matmul": (torch.bfloat16, torch.float16, torch.float32, torch.int8),
}


class Packed:
    """Stands for a weight [K, N], a stack of experts [E, K, N], or with `transposed` a weight [N, K].

    `panels` is [experts, panels, steps along K, a panel's columns, values in a step]. Zeros make K even,
    and N a whole number of the kernel's items.
    """

    def __init__(self, weight: Tensor, transposed: bool) -> None:
        self.shape = weight.shape
        self.dtype = weight.dtype
        self.transposed = transposed
        self.panel_columns = native.loaded().panel_columns

        stack = weight if weight.dim() == 3 else weight[None]
        columns = stack if transposed else stack.mT  # [experts, N, K]
        num_experts, self.n, self.k = columns.shape
        step = 2 if self.dtype in PAIR_DTYPES else 1
        num_steps = _round_up(self.k, 2) // step
        num_panels = _round_up(self.n, PANELS_PER_ITEM * self.panel_columns) // self.panel_columns
        shape = torch.Size((num_experts, num_panels, num_steps, self.panel_columns, step))
        self.panels = _arena.take(shape.numel() * self.dtype.itemsize).view(self.dtype).view(shape)

        panels_per_copy = COLUMNS_PER_COPY // self.panel_columns
        for expert in range(num_experts):
            targets = self.panels[expert].split(panels_per_copy)
            sources = columns[expert].split(COLUMNS_PER_COPY)
            for target, source in zip(targets, sources, strict=True):
                _fill(target, source)

    def unpack(self) -> Tensor:
        """The weight that this was made from, for calls that go to a definition."""
        padded = self.panels.transpose(2, 3).flatten(3).flatten(1, 2)
        columns = padded[:, : self.n, : self.k]  # [experts, N, K]
        stack = columns if self.transposed else columns.mT
        return stack.reshape(self.shape).contiguous()


def _fill(panels: Tensor, columns: Tensor) -> None:
    """Copies columns [N, K] into their panels."""
    num_panels, num_steps, panel_columns, step = panels.shape
    missing_n = num_panels * panel_columns - columns.shape[0]
    missing_k = num_steps * step - columns.shape[1]
    if missing_n or missing_k:
        columns = F.pad(columns, (0, missing_k, 0, missing_n))
    pair_dtype = PAIR_DTYPES.get(columns.dtype)
    if pair_dtype and columns.is_contiguous() and columns.storage_offset() % 2 == 0:
        # Pairs copy far faster as single elements.
        panels = panels.view(pair_dtype)
        columns = columns.view(pair_dtype)
    columns = columns.unflatten(0, (num_panels, panel_columns)).unflatten(2, (num_steps, -1))
    panels.copy_(columns.transpose(1, 2))


def _round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


def can_pack(weight: Tensor, operator: str) -> bool:
    """Whether the operator's kernel takes such a weight."""
    if operator not in PACKED_DTYPES:
        raise ValueError(f"Weights are packed for one of {', '.join(PACKED_DTYPES)}, not for {operator!r}.")
    num_axes = 3 if operator == "npu_grouped_matmul" else 2
    has_kernel = weight.dtype in PACKED_DTYPES[operator] and weight.dim() == num_axes
    return has_kernel and weight.is_cpu and weight.numel() > 0


class _Arena:
    """Lays weights end to end in huge pages, which a decode step then reads with few page-table walks."""

    REGION_BYTES = 64 * 2**20
    CACHE_LINE = 64

    def __init__(self) -> None:
        self._region: weakref.ref[mmap.mmap] | None = None  # its weights alone keep it mapped
        self._used = 0

    def take(self, size: int) -> Tensor:
        """`size` bytes, from the start of a cache line."""
        region = self._region() if self._region else None
        if region is None or self._used + size > len(region):
            region = self._new_region(max(size, self.REGION_BYTES))
        start = self._used
        self._used += _round_up(size, self.CACHE_LINE)
        return torch.frombuffer(region, dtype=torch.uint8, count=size, offset=start)

    def _new_region(self, size: int) -> mmap.mmap:
        empty_cache()  # what reading the last region's weights left behind
        if size > free_host_memory():  # a container would grant it, and kill the process as it is filled
            raise MemoryError(f"there is no room for {size:,} more bytes of weights")
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
        self._region = weakref.ref(region)
        self._used = 0
        return region


_arena = _Arena()
