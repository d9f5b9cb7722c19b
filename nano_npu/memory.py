"""Start-up: measure the largest step, give the remaining memory to the cache, and capture the graphs.

This file decides the number of cache blocks, the number and dtype of recurrent state slots, and the defaults
of `max_model_len`, `max_num_seqs` and `max_num_batched_tokens`.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nano_npu.attention import CachedLayer
from nano_npu.config import EngineConfig
from nano_npu.device import GIB, Device
from nano_npu.kv_cache import SCRATCH, ZERO_STATE, Capacity
from nano_npu.logits import LogitsProcessor, ProcessorInput, StandInProcessor
from nano_npu.model_config import ModelConfig
from nano_npu.models.loader import LoadedModel
from nano_npu.operators import limits
from nano_npu.plan import EAGER, BatchShape, GraphKey, Plan
from nano_npu.request import SamplingParams
from nano_npu.runner import Runner
from nano_npu.sampler import SamplingBatch

logger = logging.getLogger(__name__)

_EXPERT_PARALLEL_TOKENS = 2048  # one group's long step delays all, and all-gather's memory grows with it
_MAX_DEFAULT_BLOCKS = 2**16  # a tiny model would otherwise get millions
_SNAPSHOTS_PER_REQUEST = 2  # recurrent state snapshots for the prefix cache, if they fit
_EXTRA_SNAPSHOTS = 8
_RECURRENT_OPERATOR = "npu_recurrent_gated_delta_rule"


@torch.inference_mode()
def start_runner(
    config: EngineConfig, loaded: LoadedModel, processors: Sequence[LogitsProcessor], wanted: Capacity
) -> Runner:
    """Return a runner with as much cache as fits, and with its graphs captured and checked."""
    memory = CacheMemory(config, loaded)
    capacity = memory.size(wanted, profile=not config.num_blocks)
    logger.info(
        f"cache: {capacity.num_blocks} blocks of {config.block_size} tokens, "
        f"{memory.num_bytes(capacity) / GIB:.2f} GiB; max_model_len {capacity.max_model_len}; "
        f"a step takes {capacity.max_num_seqs} requests and {capacity.max_num_tokens} tokens"
    )
    return make_runner(memory, processors, capacity)


@torch.inference_mode()
def make_runner(memory: "CacheMemory", processors: Sequence[LogitsProcessor], capacity: Capacity) -> Runner:
    """Allocate a cache of a known size, and return a runner with its graphs captured and checked."""
    memory.allocate(capacity)
    runner = Runner(memory.config, memory.loaded, processors, capacity)
    runner.capture_graphs()
    runner.graphs.check()
    return runner


def wanted_capacity(config: EngineConfig, model: ModelConfig, device: Device) -> Capacity:
    """Return the capacity that the options ask for. It needs no weights, so bad options fail early."""
    longest = model.context_len
    if device.limited:
        longest = min(longest, limits.MAX_KV_LEN)
    max_model_len = config.max_model_len or longest
    if max_model_len > longest:
        raise ValueError(
            f"max_model_len={max_model_len} is above the {longest} that this model allows; lower it"
        )

    max_num_seqs = device.default_max_num_seqs
    if config.max_num_seqs:
        max_num_seqs = config.max_num_seqs // config.dp_size
    if device.limited:
        limits.check_engine(device.dtype, config.block_size, max_num_seqs)

    default_tokens = device.default_max_num_tokens
    if config.expert_parallel and model.num_experts:
        default_tokens = min(default_tokens, _EXPERT_PARALLEL_TOKENS)
    max_num_tokens = min(config.max_num_batched_tokens or default_tokens, max_num_seqs * max_model_len)
    return Capacity(max_model_len, max_num_seqs, max_num_tokens)


class DoesNotFit(ValueError):
    """The memory is too small for the model with these options."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the model does not fit: {reason}")
        self.reason = reason


class CacheMemory:
    """The cache of all the layers: blocks of KV, and slots of recurrent state."""

    def __init__(self, config: EngineConfig, loaded: LoadedModel) -> None:
        self.config = config
        self.loaded = loaded
        self.device = loaded.device
        self.layers = loaded.layers + loaded.draft_layers

        widths = [math.prod(shape) for layer in self.layers for shape in layer.token_shapes]
        self.block_bytes = config.block_size * sum(widths) * self.device.cache_dtype.itemsize
        self.max_blocks = math.inf
        if self.device.limited:
            largest_block = config.block_size * max(widths, default=1)
            self.max_blocks = limits.MAX_CACHE_ELEMENTS // largest_block - 1  # one is the scratch block

        state_sizes = [math.prod(shape) for layer in self.layers for shape in layer.state_shapes]
        self.state_dtype = torch.float32
        if state_sizes:
            self.state_dtype = choose_state_dtype(self.device, config.mamba_ssm_dtype, config.num_drafts)
        self.slot_bytes = sum(state_sizes) * self.state_dtype.itemsize

        self.memory_option = "gpu_memory_utilization"  # the one that limits the cache, for errors to name

    def num_bytes(self, capacity: Capacity) -> int:
        return _total_blocks(capacity) * self.block_bytes + _total_slots(capacity) * self.slot_bytes

    # Tensors

    def allocate(self, capacity: Capacity) -> None:
        for layer in self.layers:
            layer.cache = self._new_cache(layer, _total_blocks(capacity), _total_slots(capacity))

    def _new_cache(self, layer: CachedLayer, num_blocks: int, num_slots: int) -> list[Tensor]:
        """Allocate a layer's cache as zeros: kernels load whole blocks, so a masked NaN could spread."""
        zeros = self.device.zeros
        size = self.config.block_size
        blocks = [zeros((num_blocks, size, *shape), self.device.cache_dtype) for shape in layer.token_shapes]
        return blocks + [zeros((num_slots, *shape), self.state_dtype) for shape in layer.state_shapes]

    def allocate_stand_in(self, wanted: Capacity) -> None:
        """Allocate a small cache for the profile run, which uses only the scratch block.

        Attention may reject a batch that refers to more blocks than its cache has, so the layers share a few.
        They also share one pool of states, which must have a slot for each token of a uniform batch.
        """
        num_blocks = wanted.max_num_seqs + 2 * (wanted.max_num_tokens // self.config.block_size + 1)
        num_tokens = min(wanted.max_num_seqs * (1 + self.config.num_drafts), wanted.max_num_tokens)
        num_slots = max(num_tokens, _total_slots(wanted))
        caches = {}
        for layer in self.layers:
            shapes = layer.token_shapes, layer.state_shapes
            if shapes not in caches:
                caches[shapes] = self._new_cache(layer, num_blocks, num_slots)
            layer.cache = caches[shapes]

    # Sizes

    def size(self, wanted: Capacity, profile: bool) -> Capacity:
        """Return the capacity that fits beside the weights, the graphs and the largest step on every rank."""
        least = self._least(wanted)
        largest_step: Callable[[], Any] = _no_step
        if profile:
            largest_step = partial(self._profile_run, self._upper_bound(wanted))
        budget = self._budget(self.num_bytes(least), largest_step)
        budget = self.loaded.parallel.world.smallest(budget)
        self.device.release_memory()  # free the profile run's graphs before the real cache is allocated

        capacity = wanted
        # States take at most half, and leave room for the blocks that the options require.
        if self.slot_bytes:
            beside_blocks = budget - _total_blocks(least) * self.block_bytes
            capacity = self._fit_states(wanted, min(budget // 2, beside_blocks))
        return self._fit_blocks(capacity, budget, least.num_blocks)

    def _budget(self, wanted_bytes: int, largest_step: Callable[[], Any]) -> int:
        """Return this rank's bytes for the cache. Of the two memory options, the stricter one applies."""
        by_share = None
        if share := self.config.weights_and_cache_share:  # measured first, while only the weights are there
            by_share = self.device.cache_budget(share, wanted_bytes, _no_step)
        utilization = self.config.gpu_memory_utilization
        by_utilization = self.device.cache_budget(utilization, wanted_bytes, largest_step)
        if by_share is not None and by_share < by_utilization:
            self.memory_option = "weights_and_cache_share"
            return by_share
        return by_utilization

    def _least(self, wanted: Capacity) -> Capacity:
        """Return the smallest capacity that satisfies the user's explicit options."""
        config = self.config
        num_blocks = config.num_blocks or math.ceil((config.max_model_len or 1) / config.block_size)
        num_seqs = wanted.max_num_seqs if config.max_num_seqs else 1
        num_slots = num_seqs * (2 + config.num_drafts)  # each request's own, and a snapshot
        return wanted._replace(max_num_seqs=num_seqs, num_blocks=num_blocks, num_state_slots=num_slots)

    def _upper_bound(self, wanted: Capacity) -> Capacity:
        """Return `wanted` without the requests whose recurrent state cannot fit.

        They would inflate the peak.
        """
        if not self.slot_bytes:
            return wanted
        least_bytes = self.num_bytes(self._least(wanted))
        room = self.device.cache_budget(self.config.gpu_memory_utilization, least_bytes, _no_step)
        room = self.loaded.parallel.world.smallest(room)
        return wanted._replace(max_num_seqs=self._num_seqs_with_state(wanted, room // 2))

    def _profile_run(self, wanted: Capacity) -> Any:
        """Use as much memory as serving ever will, apart from the cache. Returns the objects that hold it."""
        self.allocate_stand_in(wanted)
        processors = [StandInProcessor(self.loaded.model.config, self.device)]
        runner = Runner(self.config, self.loaded, processors, wanted)
        runner.capture_graphs(only_largest=True)
        self.config = replace(self.config, graph_mode=runner.graphs.mode)  # the capture may have fallen back
        image_features = runner.encoder.profile_run() if runner.encoder else None

        plan = _largest_plan(wanted, self.config.num_drafts, runner.inputs.full_width)
        key = GraphKey(EAGER, BatchShape.mixed(len(plan.token_ids), len(plan.query_lens)))
        exchange = self.loaded.parallel.exchange
        with exchange.profiling():
            runner.run_sampler(_largest_sampling(len(plan.logits_indices)), plan, *runner.run(plan, key))
        if exchange.mc2:  # MC2 reserves room for the worst routing, so its largest step may need more
            runner.run(Plan.empty(), GraphKey(EAGER, BatchShape.mixed(exchange.mc2.max_tokens, 1)))
        return runner, image_features

    def _fit_states(self, wanted: Capacity, budget: int) -> Capacity:
        """Choose the number of state slots: first for running requests, then for prefix cache snapshots."""
        num_seqs = self._num_seqs_with_state(wanted, budget)
        if num_seqs < wanted.max_num_seqs:
            logger.info("max_num_seqs is cut to the %d requests whose recurrent state fits", num_seqs)

        num_slots = num_seqs * (1 + self.config.num_drafts)
        if self.config.enable_prefix_caching:
            affordable = budget // self.slot_bytes - _total_slots(wanted)
            wanted_snapshots = _SNAPSHOTS_PER_REQUEST * num_seqs + _EXTRA_SNAPSHOTS
            num_snapshots = min(wanted_snapshots, affordable - num_slots)
            num_slots += max(num_snapshots, 1)
        return wanted._replace(max_num_seqs=num_seqs, num_state_slots=num_slots)

    def _num_seqs_with_state(self, wanted: Capacity, budget: int) -> int:
        """Return how many requests' states fit in `budget`. An explicit `max_num_seqs` is never reduced."""
        if self.config.max_num_seqs:
            return wanted.max_num_seqs
        slots_per_request = 1 + self.config.num_drafts
        if self.config.enable_prefix_caching:
            slots_per_request += 1  # a snapshot
        affordable = budget // self.slot_bytes - _total_slots(wanted)
        return min(wanted.max_num_seqs, max(affordable // slots_per_request, 1))

    def _fit_blocks(self, capacity: Capacity, budget: int, least_blocks: int) -> Capacity:
        """Give the remaining memory to blocks. If the user did not set `max_model_len`, reduce it to fit."""
        config = self.config
        free_bytes = max(budget - self.num_bytes(capacity), 0)
        affordable = int(min(free_bytes // max(self.block_bytes, 1), self.max_blocks))
        num_blocks = config.num_blocks or min(affordable, max(_MAX_DEFAULT_BLOCKS, least_blocks))
        if not 0 < num_blocks <= affordable:
            options = "num_blocks" if config.num_blocks else "max_num_seqs or max_num_batched_tokens"
            raise DoesNotFit(
                f"the {max(budget, 0) / GIB:.2f} GiB left for the cache hold {affordable} blocks; "
                f"lower {options}, or raise {self.memory_option} or tp_size"
            )

        num_tokens = num_blocks * config.block_size
        if num_tokens >= capacity.max_model_len:
            return capacity._replace(num_blocks=num_blocks)
        if config.max_model_len or num_tokens < 2:
            options = "num_blocks" if config.num_blocks else f"{self.memory_option} or tp_size"
            raise DoesNotFit(
                f"a request of max_model_len={capacity.max_model_len} tokens does not fit in the cache, "
                f"whose {num_blocks} blocks hold {num_tokens}; lower max_model_len, or raise {options}"
            )
        logger.warning(
            "max_model_len is cut from %d to the %d tokens that the cache holds",
            capacity.max_model_len,
            num_tokens,
        )
        return capacity._replace(num_blocks=num_blocks, max_model_len=num_tokens)


def _no_step() -> None:
    """Do nothing. It replaces the profile run in a budget that excludes the activations."""


def _total_blocks(capacity: Capacity) -> int:
    """Count the blocks, including the scratch block."""
    return SCRATCH + 1 + capacity.num_blocks


def _total_slots(capacity: Capacity) -> int:
    """Count the state slots, including the scratch slot and the zero slot."""
    return ZERO_STATE + 1 + capacity.num_state_slots


def _largest_plan(capacity: Capacity, num_drafts: int, table_width: int) -> Plan:
    """Return the largest possible step, on the scratch block: some cached context, and the most samples."""
    num_tokens = capacity.max_num_tokens
    max_len = capacity.max_model_len
    query_lens = [min(max_len, num_tokens - start) for start in range(0, num_tokens, max_len)]
    samples = list(range(min(capacity.max_num_seqs * (1 + num_drafts), num_tokens)))
    return Plan(
        token_ids=[0] * num_tokens,
        context_lens=[min(max_len - query_len, num_tokens) for query_len in query_lens],
        query_lens=query_lens,
        block_table=np.full((len(query_lens), table_width), SCRATCH, np.int32),
        logits_indices=samples,
    )


def _largest_sampling(num_samples: int) -> SamplingBatch:
    """Return the most costly sampling: logprobs, a logits processor, and a sort of the whole vocabulary."""
    samples = range(num_samples)
    return SamplingBatch(
        filters=[(1.0, 0, 0.9, 0.1)] * num_samples,  # temperature, top_k, top_p and min_p
        num_logprobs=dict.fromkeys(samples, 1),
        processor_inputs=[
            ProcessorInput(sample, sample, (0,), SamplingParams(), [], []) for sample in samples
        ],
    )


def choose_state_dtype(device: Device, option: str, num_drafts: int) -> torch.dtype:
    """Choose the dtype of recurrent state: float32, which only the newest kernels accept, or bfloat16.

    The choice is logged. So is any fallback to the operator's definition (its reference implementation).
    """
    if num_drafts >= limits.MAX_RECURRENT_TOKENS and device.limited:
        logger.warning(
            "with more than %d drafts, %s verifies them as its definition in plain torch, which is slower",
            limits.MAX_RECURRENT_TOKENS - 1,
            _RECURRENT_OPERATOR,
        )

    chosen = "bfloat16" if option == "bfloat16" else "float32"
    why = f"mamba_ssm_dtype is {option}"
    if chosen == "float32" and (refusal := _float32_refusal(device)):
        if option == "auto":
            chosen = "bfloat16"
            why += f", and {refusal}"
        else:
            device.table.fall_back(_RECURRENT_OPERATOR, f"{why}, and {refusal}")
    logger.info("recurrent state is kept in %s: %s", chosen, why)
    return getattr(torch, chosen)


def _float32_refusal(device: Device) -> str | None:
    """Return why the kernel cannot use float32 state, or None if it can.

    torch_npu accepts any dtype, so only a real call shows whether CANN's kernel supports it.
    """
    if not device.holds_values:  # a dry run plans for float32, the larger dtype
        return None
    size = limits.MAX_DELTA_HEAD_SIZE
    value = 1 + 2**-12  # bfloat16 would round it
    state = device.place(torch.full((1, 1, size, size), value))
    zeros = device.zeros((1, 1, size), limits.delta_rule_dtype(device.dtype))
    try:  # one token that should leave the state unchanged
        device.table.npu_recurrent_gated_delta_rule(
            zeros,
            zeros,
            zeros,
            state,
            beta=device.zeros((1, 1), zeros.dtype),
            g=device.zeros((1, 1), torch.float32),
            scale=1.0,
            actual_seq_lengths=device.place(torch.ones(1, dtype=torch.int32)),
            ssm_state_indices=device.zeros([1], torch.int32),
        )
        has_changed = bool((state != value).any())
    except RuntimeError as error:
        return f"the kernel refuses float32 state ({str(error).splitlines()[0]})"
    return "the kernel does not keep float32 state intact" if has_changed else None
