"""The groups of ranks, their collectives, and the choice of how tokens reach experts on other ranks.

With tp_size=4 and dp_size=2, ranks 0 and 1 are one attention group and ranks 2 and 3 the other. A group
has its own requests and cache, and shards heads, MLPs and the vocabulary. Experts span all four ranks.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nano_npu.config import EngineConfig
from nano_npu.device.ascend import graph_group_options
from nano_npu.device.base import Device
from nano_npu.kv_cache import Capacity
from nano_npu.model_config import ModelConfig
from nano_npu.operators.limits import A2, LimitError
from nano_npu.operators.mc2 import (
    COMMUNICATORS,
    MC2_LIMITS,
    MC2_OPERATORS,
    check_mc2,
    mc2_buffer_mib,
    mc2_layout,
)
from nano_npu.plan import GraphKey

logger = logging.getLogger(__name__)

# The token dispatch methods.
ALL_GATHER = "all_gather"
ALL_TO_ALL = "all_to_all"
MC2 = "mc2"

_MAX_BUFFER_MIB = 1024  # MC2's buffer takes memory from the KV cache, so larger steps use another method
_HEADROOM = 2  # one round of all-to-all may bring a rank this many times its even share of a full step
_LEAST_A2_RANKS = 16  # within one A2 node, MC2 is not known to be faster than all-gather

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
        """Return this rank's rows of `count` items, each `width` rows. Too few items are replicated."""
        first = count * self.rank // self.size
        last = max(count * (self.rank + 1) // self.size, first + 1)
        return slice(first * width, last * width)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.handle:
            dist.all_reduce(x, group=self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Concatenate each rank's [T, ...] into [size * T, ...]."""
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
        """Send each rank the next `sizes[rank]` rows of `x`. Received rows fill `output` from row 0."""
        if self.handle:
            dist.all_to_all_single(
                output[: sum(output_sizes)], x[: sum(sizes)], output_sizes, sizes, self.handle
            )

    def smallest(self, number: int) -> int:
        """Return the smallest of the ranks' numbers, by an all-reduce on the host."""
        value = torch.tensor([number])
        if self.handle:
            dist.all_reduce(value, dist.ReduceOp.MIN, self.handle)
        return int(value)

    def any(self, condition: bool) -> bool:
        """Whether `condition` is true on any rank, by an all-reduce on the host."""
        return not self.smallest(int(not condition))


# Choosing the method that takes a step's tokens to their experts. `layers/dispatch.py` has the methods.
#
# Ranks that chose differently would deadlock. So the choice depends only on the options, the model's sizes
# and the step's `GraphKey`, which all ranks share.


class Mc2Communicator(NamedTuple):
    """A communicator of all the ranks, which only MC2's two operators use."""

    max_tokens: int  # of one attention group in a step
    buffer_mib: int
    name: str = ""  # a dry run builds none
    handle: Any = None

    @property
    def device_mib(self) -> int:
        """HCCL takes a buffer for sending and one for receiving."""
        return 2 * self.buffer_mib

    def options(self, device: Device, world: "Group") -> dict[str, Any]:
        """Return the arguments that both MC2 operators take."""
        ranks = {"group_ep": self.name, "ep_world_size": world.size, "ep_rank_id": world.rank}
        return ranks | mc2_layout(device.chip, self.name)


@dataclass
class Exchange:
    """The token dispatch methods that an engine may use, besides all-gather."""

    mc2: Mc2Communicator | None = None
    round_rows: int = 0  # the most rows that a rank receives in a round of all-to-all; 0 turns it off
    is_profiling: bool = False

    def method(self, step: GraphKey, layer_suits_mc2: bool = True) -> str:
        """Choose the dispatch method for a step. The step's shape is that of the longest attention group."""
        if self.mc2 and layer_suits_mc2 and step.shape.num_tokens <= self.mc2.max_tokens:
            return MC2
        if self.round_rows and not step.is_graph:  # all-to-all reads counts on the host
            return ALL_TO_ALL
        return ALL_GATHER

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Make each round of all-to-all allocate the memory of a full round, however few rows arrive."""
        self.is_profiling = True
        try:
            yield
        finally:
            self.is_profiling = False

    def __str__(self) -> str:
        methods = []
        if self.mc2:
            methods.append(f"{MC2} in steps of up to {self.mc2.max_tokens} tokens a group")
        other = "other " if self.mc2 else ""
        if self.round_rows:
            methods += [f"{ALL_TO_ALL} in {other}eager steps", f"{ALL_GATHER} in {other}graphs"]
        return ", ".join(methods) or f"{ALL_GATHER} in every step"


@dataclass(frozen=True)
class Parallel:
    """The groups that one rank belongs to."""

    world: Group = Group()  # for all-to-all and the host's agreements, which no graph captures
    attn_tp: Group = Group()  # this rank's attention group
    dp: Group = Group()  # the ranks with the same index in each data-parallel (DP) attention group
    expert_parallel: bool = False  # expert parallelism (EP); otherwise each rank has a shard of every expert
    exchange: Exchange = field(default_factory=Exchange)  # how tokens reach their experts under EP

    @classmethod
    def of(cls, config: EngineConfig, rank: int, connected: bool, exchange: Exchange) -> "Parallel":
        """Build a rank's groups. If torch.distributed is up (`connected`), every rank must call this."""
        world_size = config.tp_size
        group_size = config.attn_tp_size
        attention_groups = [range(first, first + group_size) for first in range(0, world_size, group_size)]
        across_groups = [range(first, world_size, group_size) for first in range(group_size)]
        return cls(
            attn_tp=_join_group(attention_groups, rank, connected),
            dp=_join_group(across_groups, rank, connected),
            world=Group(rank, world_size, dist.group.WORLD if connected else None),
            expert_parallel=config.expert_parallel,
            exchange=exchange,
        )

    @property
    def num_communicators(self) -> int:
        """Count the communicators in one graph: the attention group's, and one for all-gather or MC2."""
        return int(self.attn_tp.size > 1) + int(self.dp.size > 1 or self.exchange.mc2 is not None)


def _join_group(partition: list[range], rank: int, connected: bool) -> Group:
    """Return the group in `partition` that contains `rank`. Every rank is in exactly one group."""
    members = next(ranks for ranks in partition if rank in ranks)
    if not connected or len(members) == 1:
        handle = None
    else:  # torch wants every rank to create every group, in the same order
        handles = [dist.new_group(list(ranks), pg_options=graph_group_options()) for ranks in partition]
        handle = handles[partition.index(members)]
    return Group(members.index(rank), len(members), handle)


def open_exchange(
    config: EngineConfig, model: ModelConfig, device: Device, capacity: Capacity, connected: bool
) -> Exchange:
    """Set up the dispatch methods. If torch.distributed is up (`connected`), every rank must call this."""
    asked = config.moe_dispatch
    has_remote_experts = model.num_experts > 0 and config.expert_parallel and config.tp_size > 1
    if not has_remote_experts:
        if asked in (MC2, ALL_TO_ALL):
            logger.warning(
                "moe_dispatch=%s has no effect: it is for a model with experts, on several devices with "
                "dp_size above 1 or enable_expert_parallel",
                asked,
            )
        return Exchange()

    exchange = Exchange()
    # With one attention group every rank has all the tokens already, and all-gather moves none.
    is_our_choice = asked == "auto" and config.dp_size > 1
    if asked in (MC2, ALL_TO_ALL) or is_our_choice:  # all-to-all also takes the steps too large for MC2
        exchange.round_rows = _round_rows(config, model, capacity)
    if asked == MC2:
        _check_mc2(config, model, device)
    if asked == MC2 or (is_our_choice and _prefers_mc2(config, model, device)):
        exchange.mc2 = _open_mc2(config, model, device, capacity, connected)
    logger.info("tokens reach their experts by %s", exchange)
    return exchange


def _round_rows(config: EngineConfig, model: ModelConfig, capacity: Capacity) -> int:
    tokens_per_rank = ceil(capacity.max_num_tokens / config.attn_tp_size)
    return _HEADROOM * tokens_per_rank * model.num_experts_per_tok


def _check_mc2(config: EngineConfig, model: ModelConfig, device: Device) -> None:
    if len(device.table.defined & set(MC2_OPERATORS)) == 1:  # the data between them is opaque
        raise LimitError(f"fallback_ops must name both or neither of {' and '.join(MC2_OPERATORS)}")
    if device.limited:
        sizes = (model.hidden_size, model.num_experts, model.num_experts_per_tok)
        check_mc2(device.chip, config.tp_size, *sizes, device.is_before_cann_9)


def _prefers_mc2(config: EngineConfig, model: ModelConfig, device: Device) -> bool:
    reason = None
    if not device.has_mc2 or device.table.defined & set(MC2_OPERATORS):
        reason = "it would run as its definition, which is slower than all-gather"
    elif device.chip == A2 and config.tp_size < _LEAST_A2_RANKS:
        reason = f"on an A2 it is the default from {_LEAST_A2_RANKS} devices"
    else:
        try:
            _check_mc2(config, model, device)
        except LimitError as error:
            reason = str(error)
    if reason:
        logger.info("MC2 is not used: %s", reason)
    return reason is None


def _open_mc2(
    config: EngineConfig, model: ModelConfig, device: Device, capacity: Capacity, connected: bool
) -> Mc2Communicator:
    """Open a communicator for the largest decode step, as far as the chip and the buffer's cap allow."""

    def buffer_mib(tokens: int) -> int:
        sizes = (model.hidden_size, model.num_experts, model.num_experts_per_tok)
        return mc2_buffer_mib(device.chip, config.tp_size, tokens, *sizes)

    decode_tokens = min(capacity.max_num_seqs * (1 + config.num_drafts), capacity.max_num_tokens)
    tokens_per_rank = min(ceil(decode_tokens / config.attn_tp_size), MC2_LIMITS[device.chip].max_tokens)
    while tokens_per_rank > 1 and buffer_mib(tokens_per_rank) > _MAX_BUFFER_MIB:
        tokens_per_rank -= 1

    mc2 = Mc2Communicator(tokens_per_rank * config.attn_tp_size, buffer_mib(tokens_per_rank))
    return connect_mc2(mc2, device) if connected else mc2


def connect_mc2(mc2: Mc2Communicator, device: Device) -> Mc2Communicator:
    """Build the communicator, and let the operators' definitions find it too."""
    name, handle = device.new_communicator(mc2.buffer_mib)
    COMMUNICATORS[name] = handle
    return mc2._replace(name=name, handle=handle)
