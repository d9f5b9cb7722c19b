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
from nano_npu.operators.limits import round_up

PANELS_PER_ITEM = 2  # a kernel takes this many at once
COLUMNS_PER_COPY = 4096  # weights are packed in parts, so that padding never copies a whole vocabulary
INT4 = torch.int32  # Ascend's int4 weights come eight to an int32, along N
WORD_DTYPES = {2: torch.int16, 4: torch.int32}  # by their bytes
PACKED_DTYPES = {  # the weights that each operator has a kernel for
    "linear": (torch.bfloat16, torch.float16, torch.float32),
    "npu_weight_quant_batchmatmul": (torch.int8, INT4),
    "npu_quant_matmul": (torch.int8,),
    "npu_grouped_matmul": (torch.bfloat16, torch.float16, torch.float32, torch.int8, INT4),
}


class Packed:
    """A packed weight [K, N], stack of experts [E, K, N], or with `transposed` a weight [N, K].

    `panels` is [experts, panels, steps along K, a panel's columns, elements in a step]. For int4, an element
    is a byte of two values. Zeros pad K, and make N a whole number of the kernel's items.
    """

    def __init__(self, weight: Tensor, transposed: bool, exact: bool = False) -> None:
        library = native.loaded()
        self.shape = weight.shape
        self.dtype = weight.dtype
        self.transposed = transposed
        self.exact = exact  # whether products with scales per group must be as precise as float32
        self.panel_columns = library.panel_columns

        stack = weight if weight.dim() == 3 else weight[None]
        columns = stack if transposed else stack.mT  # [experts, N, K]
        is_int4 = self.dtype is INT4
        columns_per_element = 8 if is_int4 else 1
        self.n = columns.shape[1] * columns_per_element
        self.k = columns.shape[2]

        depth = {torch.bfloat16: 2, torch.int8: library.dot_depth, INT4: 8}.get(self.dtype, 1)  # k in a step
        num_steps = round_up(self.k, library.k_multiple) // depth
        num_panels = round_up(self.n, PANELS_PER_ITEM * self.panel_columns) // self.panel_columns
        dtype = torch.uint8 if is_int4 else self.dtype
        step = depth // 2 if is_int4 else depth
        shape = torch.Size((len(stack), num_panels, num_steps, self.panel_columns, step))
        self.panels = _arena.empty(shape, dtype)

        for expert in range(len(stack)):
            targets = self.panels[expert].split(COLUMNS_PER_COPY // self.panel_columns)
            sources = columns[expert].split(COLUMNS_PER_COPY // columns_per_element)
            for target, source in zip(targets, sources, strict=True):
                _fill(target, _int4_along_k(source.T).T if is_int4 else source)

    def unpack(self) -> Tensor:
        """Return the original weight, for calls that go to a definition."""
        columns = self.panels.transpose(2, 3).flatten(3).flatten(1, 2)[:, : self.n]  # [experts, N, padded K]
        if self.dtype is INT4:
            columns = _int4_along_n(columns.mT).mT
        columns = columns[..., : self.k]
        stack = columns if self.transposed else columns.mT
        return stack.reshape(self.shape).contiguous()


class PackedScales:
    """The packed scales, or offsets, [G, N] of a weight with G groups.

    `panels` is [panels, G, a panel's columns]. It is kept in 16 bits if that loses nothing.
    """

    def __init__(self, scales: Tensor) -> None:
        self.shape = scales.shape
        self.dtype = scales.dtype
        panel_columns = native.loaded().panel_columns
        padded = F.pad(_narrowest(scales), (0, -scales.shape[1] % panel_columns))
        panels = padded.unflatten(1, (-1, panel_columns)).transpose(0, 1)
        self.panels = _arena.empty(panels.shape, panels.dtype).copy_(panels)

    def unpack(self) -> Tensor:
        return self.panels.transpose(0, 1).flatten(1)[:, : self.shape[1]].to(self.dtype).contiguous()


def _narrowest(values: Tensor) -> Tensor:
    """Return the values as bfloat16 or float16 if that is lossless, and otherwise unchanged."""
    for dtype in (torch.bfloat16, torch.float16):
        narrow = values.to(dtype)
        if torch.equal(narrow.to(values.dtype), values):
            return narrow
    return values


def _fill(panels: Tensor, columns: Tensor) -> None:
    """Copy columns [N, K] into their panels."""
    num_panels, num_steps, panel_columns, step = panels.shape
    missing_n = num_panels * panel_columns - columns.shape[0]
    missing_k = num_steps * step - columns.shape[1]
    if missing_n or missing_k:
        columns = F.pad(columns, (0, missing_k, 0, missing_n))
    if step > 1 and columns.is_contiguous() and columns.storage_offset() % step == 0:
        word_dtype = WORD_DTYPES[step * columns.itemsize]  # a step copies far faster as one element
        panels = panels.view(word_dtype)
        columns = columns.view(word_dtype)
    columns = columns.unflatten(0, (num_panels, panel_columns)).unflatten(2, (num_steps, -1))
    panels.copy_(columns.transpose(1, 2))


def _int4_order() -> Tensor:
    """Return the order of eight values of k in a 32-bit word. One shift and mask then yield `dot_depth` k."""
    return torch.arange(8, device="cpu").view(-1, native.loaded().dot_depth).T.flatten()


def _int4_along_k(weight: Tensor) -> Tensor:
    """Repack Ascend's [K, N / 8] as bytes [K / 2, N], which hold each value plus 8."""
    pairs = weight.contiguous().view(torch.uint8) ^ 0x88
    values = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)
    values = F.pad(values, (0, 0, 0, -len(values) % 8))
    nibbles = values.unflatten(0, (-1, 8)).index_select(1, _int4_order()).flatten(0, 1)
    return nibbles[0::2] | nibbles[1::2] << 4


def _int4_along_n(pairs: Tensor) -> Tensor:
    """Undo `_int4_along_k` for a stack: from [E, K / 2, N] to [E, K, N / 8]."""
    nibbles = torch.stack((pairs & 15, pairs >> 4), 2).flatten(1, 2)
    places = _int4_order().argsort()
    values = nibbles.unflatten(1, (-1, 8)).index_select(2, places).flatten(1, 2)
    return ((values[..., 0::2] | values[..., 1::2] << 4) ^ 0x88).contiguous().view(INT4)


def can_pack(weight: Tensor, operator: str) -> bool:
    """Whether the operator's kernel takes such a weight."""
    num_axes = 3 if operator == "npu_grouped_matmul" else 2
    has_kernel = weight.dtype in PACKED_DTYPES[operator] and weight.dim() == num_axes
    return has_kernel and weight.is_cpu and weight.numel() > 0


class _Arena:
    """Lays weights end to end in huge pages, which a decode step then reads with few page-table walks."""

    REGION_BYTES = 64 * 2**20
    CACHE_LINE = 64

    def __init__(self) -> None:
        self._region: weakref.ref[mmap.mmap] | None = None  # only the weights in it keep it mapped
        self._used = 0

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Allocate a tensor, aligned to a cache line."""
        size = shape.numel() * dtype.itemsize
        region = self._region() if self._region else None
        if region is None or self._used + size > len(region):
            region = self._new_region(max(size, self.REGION_BYTES))
        start = self._used
        self._used += round_up(size, self.CACHE_LINE)
        return torch.frombuffer(region, dtype=dtype, count=shape.numel(), offset=start).view(shape)

    def _new_region(self, size: int) -> mmap.mmap:
        empty_cache()  # free the temporaries from reading the last region's weights
        if size > free_host_memory():  # in a container, mmap would succeed and writing would kill the process
            raise MemoryError(f"there is no room for {size:,} more bytes of weights")
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
        self._region = weakref.ref(region)
        self._used = 0
        return region


_arena = _Arena()
