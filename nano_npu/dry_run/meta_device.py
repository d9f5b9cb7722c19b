"""A device whose tensors have shapes and no values, and which counts the memory that they would take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from nano_npu import cpu
from nano_npu.cpu.device import Cpu
from nano_npu.device import Device, DeviceOptions, Download, limits
from nano_npu.device.ascend import set_ascend_defaults
from nano_npu.device.base import modest_cache
from nano_npu.device.protocols import Graph, Runtime
from nano_npu.dry_run.footprint import Footprint


class Meta(Device):
    """Poses as an A3 with `memory` bytes, or as the CPU if `name` asks for that."""

    name = "meta"
    holds_values = False

    def __init__(self, name: str, options: DeviceOptions, memory: int) -> None:
        if name not in ("auto", "npu", "cpu"):
            raise ValueError(f"--dry-run plans for the devices npu and cpu, not for {name!r}")
        self.footprint = Footprint()
        self.memory = memory
        self.activations = 0  # bytes, like the next three
        self.buffers = 0  # outside the allocator
        self.graph_pool = 0
        self.room = memory  # for the cache, by the tightest budget so far
        kernels = self.footprint.operators()
        super().__init__(
            options, torch.device("meta"), kernels=kernels, runtime=cast(Runtime, cpu), graphs=cpu
        )
        if name == "cpu":
            self._pose_as(Cpu(options))
        else:
            self.limited = True
            self.chip = limits.A3
            self.has_mc2 = True
            self.check_every_call()
            set_ascend_defaults()  # they decide how many graphs a card has streams for

    def _pose_as(self, other: Device) -> None:
        self.default_max_num_seqs = other.default_max_num_seqs
        self.default_max_num_tokens = other.default_max_num_tokens
        self.dtype = other.dtype
        self.cache_dtype = other.cache_dtype
        self.weight_dtype = other.weight_dtype

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        return x.new_empty(*x.shape[:-1], len(weight))

    def seeded(self, seed: int) -> None:
        return None

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        return self.zeros(shape, torch.float32)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return Download([torch.zeros(x.shape, dtype=x.dtype) for x in tensors], self.new_event())

    @contextmanager
    def capture(self, graph: Graph, pool: Any, updatable: bool) -> Iterator[None]:
        with self.footprint.rise() as rise:
            yield
        self.graph_pool = max(self.graph_pool, rise.size)

    def cache_budget(self, utilization: float, wanted: int, profile_run: Callable[[], Any]) -> int:
        weights = self.footprint.live
        with self.footprint.rise() as rise:
            profile_run()
        # Graphs keep their memory to themselves, so it adds to that of the largest step.
        self.activations = rise.size + self.graph_pool + self.buffers
        self.room = min(self.room, int(utilization * self.memory) - weights - self.activations)
        return self.room if self.limited else modest_cache(wanted, self.room)
