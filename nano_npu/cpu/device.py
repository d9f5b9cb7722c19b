"""The CPU as a `Device`."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from nano_npu import cpu
from nano_npu.cpu.build import has_kernels
from nano_npu.cpu.packing import INT4, Packed, PackedScales
from nano_npu.device import Device, DeviceOptions
from nano_npu.device.base import Runtime


class Cpu(Device):
    """A complete port: `nano_npu.cpu` supplies its kernels, its runtime and its graphs."""

    name = "CPU"
    default_max_num_seqs = 64
    default_max_num_tokens = 1024

    def __init__(self, options: DeviceOptions) -> None:
        self.limited = options.checks_calls  # the CPU then enforces a card's limits
        runtime = cast(Runtime, cpu)  # in host memory, which needs no `mem_get_info`
        super().__init__(options, torch.device("cpu"), kernels=cpu, runtime=runtime, graphs=cpu)
        has_kernels()  # build now, so that the build's log line does not interrupt a progress bar
        self.random = random.Random(options.seed)
        self.is_exact = options.dtype == "float32"
        if options.dtype in ("auto", "float32"):
            self.dtype = torch.float32
            self.cache_dtype = torch.float16 if options.dtype == "auto" else torch.float32
            self.weight_dtype = None  # the kernels widen weights as they read them

    def pack(self, weight: Tensor, operator: str, int8_inputs: bool = False) -> Any:
        is_w4a8 = int8_inputs and weight.dtype is INT4  # which has no kernel
        if operator in self.table.defined or is_w4a8:
            return weight.contiguous()
        return cpu.pack(weight, operator, exact=self.is_exact)

    def pack_scales(self, scales: Tensor) -> Any:
        has_groups = scales.dim() == 2
        if has_groups and has_kernels() and "npu_weight_quant_batchmatmul" not in self.table.defined:
            return PackedScales(scales)
        return scales

    def unpack(self, tensor: Any) -> Tensor:
        return tensor.unpack() if isinstance(tensor, Packed | PackedScales) else tensor

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        # Making the rows dense costs far less than unpacking the weight for the definition.
        return cpu.linear(x.contiguous(), weight, bias)

    def argmax(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return cpu.argmax(x)

    def top_p(self, logits: Tensor, p: Tensor) -> Tensor:
        return self.ops.npu_top_k_top_p(logits, p[:, 0])  # this kernel needs no sort

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        num_rows, width = shape
        row_seeds = [seeds[row] if row in seeds else self.random.getrandbits(63) for row in range(num_rows)]
        return cpu.gumbel(row_seeds, width)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # numpy's zeros take no memory until they are written.
        as_bytes = np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(as_bytes).view(dtype)

    def upload_into(self, target: Tensor, array: np.ndarray) -> None:
        target.numpy()[:] = array

    def release_memory(self) -> None:
        cpu.empty_cache()

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        with super().warm_up(), cpu.warm_up():
            yield
