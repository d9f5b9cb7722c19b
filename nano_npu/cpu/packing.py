"""Weights in the layout that the matmul kernels read in order: panels of 16 columns."""

import contextlib
import mmap
import weakref

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.memory import empty_cache

PANEL = 16
PACKED_DTYPES = {
    "linear": (torch.bfloat16, torch.float16, torch.float32),
    "npu_weight_quant_batchmatmul": (torch.int8,),
    "npu_quant_matmul": (torch.int8,),
    "npu_grouped_matmul": (torch.bfloat16, torch.float16, torch.float32, torch.int8),
}


class Packed:
    """Stands for a weight [..., K, N], or with `transposed` [N, K].

    `panels` is [experts, N / 16, K / pair, 16, pair], with zeros to make N a multiple of 32 and K even.
    """

    def __init__(self, weight: Tensor, transposed: bool) -> None:
        self.shape, self.dtype, self.transposed = weight.shape, weight.dtype, transposed
        self.k, self.n = (weight.mT if transposed else weight).shape[-2:]
        self.kernel = "matmul_" + str(self.dtype).removeprefix("torch.")
        pair = 2 if self.dtype in (torch.bfloat16, torch.int8) else 1
        matrices = weight if weight.dim() == 3 else weight[None]
        k, n = self.k + self.k % 2, self.n + -self.n % (2 * PANEL)
        shape = torch.Size((len(matrices), n // PANEL, k // pair, PANEL, pair))
        self.panels = _arena.take(shape.numel() * self.dtype.itemsize).view(self.dtype).view(shape)
        for panels, matrix in zip(self.panels, matrices, strict=True):
            columns = matrix if transposed else matrix.T  # [N, K]
            for start in range(0, self.n, 4096):  # in parts, so that padding never copies a whole vocabulary
                part = panels[start // PANEL : (start + 4096) // PANEL]
                _fill(part, columns[start : start + 4096])

    def unpack(self) -> Tensor:
        columns = self.panels.transpose(2, 3).flatten(3).flatten(1, 2)[:, : self.n, : self.k]
        return (columns if self.transposed else columns.mT).reshape(self.shape).contiguous()


def _fill(panels: Tensor, columns: Tensor) -> None:
    count, steps, _, pair = panels.shape
    if columns.shape != (count * PANEL, steps * pair):
        columns = F.pad(columns, (0, steps * pair - columns.shape[1], 0, count * PANEL - len(columns)))
    if pair == 2 and columns.is_contiguous() and columns.storage_offset() % 2 == 0:
        whole_pair = torch.int32 if columns.dtype == torch.bfloat16 else torch.int16  # copies far faster
        panels, columns = panels.view(whole_pair), columns.view(whole_pair)
    panels.copy_(columns.unflatten(0, (count, PANEL)).unflatten(2, (steps, -1)).transpose(1, 2))


def pack(weight: Tensor, operator: str) -> Tensor | Packed:
    """`weight` as `operator` reads it fastest. The result is opaque, apart from its shape and dtype."""
    if operator not in PACKED_DTYPES:
        raise ValueError(f"Weights are packed for one of {', '.join(PACKED_DTYPES)}, not for {operator!r}.")
    has_kernel = weight.dtype in PACKED_DTYPES[operator] and weight.is_cpu and weight.numel()
    if has_kernel and weight.dim() == (3 if operator == "npu_grouped_matmul" else 2) and native.library():
        return Packed(weight.detach(), transposed=operator == "linear")
    return weight.contiguous()


class _Arena:
    """Lays weights end to end in huge pages, which a decode step then reads with few page-table walks."""

    SIZE = 64 * 2**20

    def __init__(self) -> None:
        self._region: weakref.ref[mmap.mmap] | None = None  # its weights alone keep it mapped
        self._used = 0

    def take(self, size: int) -> Tensor:
        region = self._region() if self._region else None
        if region is None or self._used + size > len(region):
            empty_cache()  # what reading the last region's weights left behind
            region = mmap.mmap(-1, max(size, self.SIZE), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them
                region.madvise(mmap.MADV_HUGEPAGE)
            self._region, self._used = weakref.ref(region), 0
        start = self._used
        self._used += size  # panels are whole cache lines, so the next is aligned too
        return torch.frombuffer(region, dtype=torch.uint8, count=size, offset=start)


_arena = _Arena()
