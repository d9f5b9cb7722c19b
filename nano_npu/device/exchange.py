"""Which method takes a step's tokens to the ranks of their experts. `layers/token_dispatch/` has the methods.

Ranks that chose differently would wait for each other for ever. So the choice depends only on the options,
the model's sizes and the step's `GraphKey`, which all ranks share.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

from nano_npu import operators
from nano_npu.config import EngineConfig
from nano_npu.device import limits
from nano_npu.device.base import Device
from nano_npu.kv_cache import Capacity
from nano_npu.model_config import ModelConfig
from nano_npu.operators.mc2 import COMMUNICATORS
from nano_npu.plan import GraphKey

logger = logging.getLogger(__name__)

ALL_GATHER = "all_gather"
ALL_TO_ALL = "all_to_all"
MC2 = "mc2"

_MAX_BUFFER_MIB = 1024  # MC2's buffer comes out of the cache, so steps that need more use another method
_HEADROOM = 2  # one round of all-to-all may bring a rank this many times its even share of a full step
_LEAST_A2_RANKS = 16  # within one A2 node, MC2 is not known to beat all-gather


class Mc2Communicator(NamedTuple):
    """All the ranks, for MC2's two operators alone."""

    max_tokens: int  # of one attention group in a step
    buffer_mib: int
    name: str = ""  # a dry run builds none
    handle: Any = None

    @property
    def device_mib(self) -> int:
        """HCCL takes a buffer for sending and one for receiving."""
        return 2 * self.buffer_mib


@dataclass
class Exchange:
    """The methods that an engine has, besides all-gather."""

    mc2: Mc2Communicator | None = None
    round_rows: int = 0  # the most that a rank receives in one round of all-to-all; 0 turns that method off
    is_profiling: bool = False

    def method(self, step: GraphKey, layer_suits_mc2: bool = True) -> str:
        """The one choice. The step's shape is that of the longest attention group."""
        if self.mc2 and layer_suits_mc2 and step.shape.num_tokens <= self.mc2.max_tokens:
            return MC2
        if self.round_rows and not step.is_graph:  # it reads counts on the host
            return ALL_TO_ALL
        return ALL_GATHER

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """In here, each round of all-to-all takes the memory of a full one, however few rows arrive."""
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


def open_exchange(
    config: EngineConfig, model: ModelConfig, device: Device, capacity: Capacity, connected: bool
) -> Exchange:
    """`connected` says that torch.distributed is up; every rank must then make this call."""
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
    if len(device.table.defined & set(operators.MC2)) == 1:  # what one hands to the other is opaque
        raise limits.LimitError(f"fallback_ops must name both or neither of {' and '.join(operators.MC2)}")
    if device.limited:
        limits.check_mc2(
            device.chip, config.tp_size, model.hidden_size, model.num_experts, model.num_experts_per_tok
        )


def _prefers_mc2(config: EngineConfig, model: ModelConfig, device: Device) -> bool:
    reason = None
    if not device.has_mc2 or device.table.defined & set(operators.MC2):
        reason = "it would run as its definition, which is slower than all-gather"
    elif device.chip == limits.A2 and config.tp_size < _LEAST_A2_RANKS:
        reason = f"on an A2 it is the default from {_LEAST_A2_RANKS} devices"
    else:
        try:
            _check_mc2(config, model, device)
        except limits.LimitError as error:
            reason = str(error)
    if reason:
        logger.info("MC2 is not used: %s", reason)
    return reason is None


def _open_mc2(
    config: EngineConfig, model: ModelConfig, device: Device, capacity: Capacity, connected: bool
) -> Mc2Communicator:
    """With room for the largest decode step, as far as the chip and the cap on the buffer allow."""

    def buffer_mib(tokens: int) -> int:
        sizes = (model.hidden_size, model.num_experts, model.num_experts_per_tok)
        return limits.mc2_buffer_mib(device.chip, config.tp_size, tokens, *sizes)

    decode_tokens = min(capacity.max_num_seqs * (1 + config.num_drafts), capacity.max_num_tokens)
    tokens_per_rank = min(ceil(decode_tokens / config.attn_tp_size), limits.MC2[device.chip].max_tokens)
    while tokens_per_rank > 1 and buffer_mib(tokens_per_rank) > _MAX_BUFFER_MIB:
        tokens_per_rank -= 1

    mc2 = Mc2Communicator(tokens_per_rank * config.attn_tp_size, buffer_mib(tokens_per_rank))
    if not connected:
        return mc2
    return connect_mc2(mc2, device)


def connect_mc2(mc2: Mc2Communicator, device: Device) -> Mc2Communicator:
    """Build the communicator, and let the operators' definitions find it too."""
    name, handle = device.new_communicator(mc2.buffer_mib)
    COMMUNICATORS[name] = handle
    return mc2._replace(name=name, handle=handle)
