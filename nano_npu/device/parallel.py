"""How a model is spread over devices, and the collectives between them.

With tp_size=4 and dp_size=2, ranks 0 and 1 are one attention group and ranks 2 and 3 the other. A group
has its own requests and cache, and splits heads, MLPs and the vocabulary. Experts span all four.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nano_npu.config import EngineConfig
from nano_npu.device.exchange import Exchange

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Group:
    """Ranks that work together. Without a `handle` its collectives only give the right shapes."""

    rank: int = 0
    size: int = 1
    handle: Any = None

    def shard(self, count: int, width: int = 1) -> slice:
        """This rank's part of `count` items of `width` rows each. Too few items are replicated."""
        first = count * self.rank // self.size
        last = max(count * (self.rank + 1) // self.size, first + 1)
        return slice(first * width, last * width)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.handle:
            dist.all_reduce(x, group=self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[T, ...] on each rank becomes [size * T, ...]."""
        if self.size == 1:
            return x
        gathered = x.new_empty(self.size * len(x), *x.shape[1:])
        if self.handle:
            _all_gather(gathered, x, group=self.handle)
        return gathered

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum [size * T, ...] over the ranks, and keep this rank's T rows."""
        if self.size == 1:
            return x
        local_rows = x.new_empty(len(x) // self.size, *x.shape[1:])
        if self.handle:
            _reduce_scatter(local_rows, x, group=self.handle)
        return local_rows

    def all_to_all(self, output: Tensor, x: Tensor, output_sizes: list[int], sizes: list[int]) -> None:
        """Send each rank the next `sizes[rank]` rows of `x`. What arrives fills `output` from the top."""
        if self.handle:
            dist.all_to_all_single(
                output[: sum(output_sizes)], x[: sum(sizes)], output_sizes, sizes, self.handle
            )

    def smallest(self, number: int) -> int:
        """The smallest of the ranks' numbers, agreed on the host."""
        value = torch.tensor([number])
        if self.handle:
            dist.all_reduce(value, dist.ReduceOp.MIN, self.handle)
        return int(value)

    def any(self, condition: bool) -> bool:
        """Whether it holds on any of the ranks, agreed on the host."""
        return not self.smallest(int(not condition))


@dataclass(frozen=True)
class Parallel:
    """The groups that one rank belongs to."""

    world: Group = Group()
    attn_tp: Group = Group()  # this rank's attention group
    dp: Group = Group()  # the ranks that hold the same place in each attention group
    whole_experts: bool = False  # otherwise each rank has a slice of every expert
    exchange: Exchange = field(default_factory=Exchange)  # how tokens reach whole experts

    @classmethod
    def of(cls, config: EngineConfig, rank: int, connected: bool, exchange: Exchange) -> "Parallel":
        """`connected` says that torch.distributed is up; every rank must then make this call."""
        world_size = config.tp_size
        group_size = config.attn_tp_size
        attention_groups = [range(first, first + group_size) for first in range(0, world_size, group_size)]
        across_groups = [range(first, world_size, group_size) for first in range(group_size)]
        return cls(
            attn_tp=_join_group(attention_groups, rank, connected),
            dp=_join_group(across_groups, rank, connected),
            world=_join_group([range(world_size)], rank, connected),
            whole_experts=config.expert_parallel,
            exchange=exchange,
        )

    @property
    def num_communicators(self) -> int:
        """Those that one graph uses: the attention group's, and one for all-gather or MC2."""
        return int(self.attn_tp.size > 1) + int(self.dp.size > 1 or self.exchange.mc2 is not None)


def _join_group(partition: list[range], rank: int, connected: bool) -> Group:
    """Of some groups that hold every rank once, the one that holds `rank`."""
    members = next(ranks for ranks in partition if rank in ranks)
    if not connected or len(members) == 1:
        handle = None
    elif len(partition) == 1:
        handle = dist.group.WORLD
    else:  # torch wants every rank to create every group, in the same order
        handles = [dist.new_group(list(ranks)) for ranks in partition]
        handle = handles[partition.index(members)]
    return Group(members.index(rank), len(members), handle)
