"""How a model is spread over devices, and the collectives between them.

With tp_size=4 and dp_size=2, ranks 0 and 1 are one attention group and ranks 2 and 3 the other. A group
has its own requests and cache, and splits heads, MLPs and the vocabulary. Experts span all four.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nano_npu.config import EngineConfig
from nano_npu.model_config import ModelConfig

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
        own = x.new_empty(len(x) // self.size, *x.shape[1:])
        if self.handle:
            _reduce_scatter(own, x, group=self.handle)
        return own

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
    world: Group = Group()
    attn_tp: Group = Group()  # this rank's attention group
    dp: Group = Group()  # the ranks that hold the same place in each attention group
    whole_experts: bool = False  # otherwise each rank has a slice of every expert

    @classmethod
    def of(cls, config: EngineConfig, rank: int, connected: bool) -> "Parallel":
        """`connected` says that torch.distributed is up; every rank must then make this call."""
        size, width = config.tp_size, config.tp_size // config.dp_size

        def group(teams: list[range]) -> Group:
            own = next(team for team in teams if rank in team)
            if not connected or len(own) == 1:
                return Group(own.index(rank), len(own))
            if len(teams) == 1:
                return Group(rank, size, dist.group.WORLD)
            handles = [dist.new_group(list(team)) for team in teams]
            return Group(own.index(rank), len(own), handles[teams.index(own)])

        tp = group([range(first, first + width) for first in range(0, size, width)])
        dp = group([range(first, size, width) for first in range(width)])
        return cls(group([range(size)]), tp, dp, config.expert_parallel)

    @property
    def num_communicators(self) -> int:
        return (self.attn_tp.size > 1) + (self.dp.size > 1)


def check_layout(model: ModelConfig, config: EngineConfig) -> None:
    """Refuse a layout that would cut through a head or a whole expert."""

    def obstacle(tp_size: int, dp_size: int) -> str | None:
        width = tp_size // dp_size
        for key in ("num_attention_heads", "linear_num_key_heads"):
            if model.get(key, 0) % width:
                return f"its {key}={model.get(key)} over the {width} ranks of an attention group"
        if model.num_key_value_heads % width and width % model.num_key_value_heads:
            return f"its {model.num_key_value_heads} KV heads over the {width} ranks of an attention group"
        if (config.enable_expert_parallel or dp_size > 1) and model.num_experts % tp_size:
            return f"its {model.num_experts} experts over {tp_size} ranks"
        return None

    size, groups = config.tp_size, config.dp_size
    if reason := obstacle(size, groups):
        sizes = [str(n) for n in range(groups, 129, groups) if not obstacle(n, groups)]
        splits = [str(n) for n in range(1, size + 1) if size % n == 0 and not obstacle(size, n)]
        remedies = [f"tp_size {', '.join(sizes)} with dp_size={groups}"] if sizes else []
        remedies += [f"dp_size {', '.join(splits)} with tp_size={size}"] if splits else []
        raise ValueError(
            f"tp_size={size} with dp_size={groups} does not divide this model: it cannot spread {reason}. "
            f"These do: {'; or '.join(remedies) or 'tp_size=1'}"
        )
