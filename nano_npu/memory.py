"""How much fits: from the options and the free memory to a `Capacity`, and the cache tensors for it."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from nano_npu.attention import CachedLayer
from nano_npu.config import EngineConfig
from nano_npu.device import GIB, Device, limits
from nano_npu.model_config import ModelConfig
from nano_npu.plan import SCRATCH, ZERO_STATE, Capacity

logger = logging.getLogger(__name__)

_EXPERT_PARALLEL_TOKENS = 2048  # every rank holds a row for each choice of each group's tokens
_AMPLE_BLOCKS = 2**16  # a tiny model would otherwise get millions


class DoesNotFit(ValueError):
    """The memory is too small for the model with these options."""


def wanted_capacity(config: EngineConfig, model: ModelConfig, device: Device) -> Capacity:
    """What the options ask for, before memory has its say. It has no blocks yet."""
    longest = min(model.context_len, limits.MAX_KV_LEN) if device.limited else model.context_len
    max_model_len = config.max_model_len or longest
    if max_model_len > longest:
        raise ValueError(
            f"max_model_len={max_model_len} is above the {longest} that this model allows; lower it"
        )
    max_num_seqs = (
        config.max_num_seqs // config.dp_size if config.max_num_seqs else device.default_max_num_seqs
    )
    default_tokens = device.default_max_num_tokens
    if config.expert_parallel and model.num_experts:
        default_tokens = min(default_tokens, _EXPERT_PARALLEL_TOKENS)
    max_num_tokens = min(config.max_num_batched_tokens or default_tokens, max_num_seqs * max_model_len)
    if device.limited:
        limits.check_engine(device.dtype, config.block_size, max_num_seqs, config.num_drafts)
    return Capacity(max_model_len, max_num_seqs, max_num_tokens, 0, None)


class Memory:
    """The cache of all the layers: blocks of KV, and slots of recurrent state."""

    def __init__(self, config: EngineConfig, device: Device, layers: Sequence[CachedLayer]) -> None:
        self.config, self.device, self.layers = config, device, layers
        widths = [math.prod(shape) for layer in layers for shape in layer.token_shapes]
        self.block_bytes = config.block_size * sum(widths) * device.cache_dtype.itemsize
        self.max_blocks = limits.MAX_CACHE_ELEMENTS // (config.block_size * max(widths, default=1)) - 1
        self.slot_bytes = 4 * sum(math.prod(shape) for layer in layers for shape in layer.state_shapes)

    def size_of(self, capacity: Capacity) -> int:
        return self._num_blocks(capacity) * self.block_bytes + self._num_slots(capacity) * self.slot_bytes

    def allocate(self, capacity: Capacity) -> None:
        """Zeros, because kernels load whole blocks, and a NaN that is masked out can still spread."""
        device, size, num_slots = self.device, self.config.block_size, self._num_slots(capacity)

        def paged(shapes: Sequence[Sequence[int]], num_blocks: int) -> list[Tensor]:
            return [device.zeros((num_blocks, size, *shape), device.cache_dtype) for shape in shapes]

        # Before the cache is sized only the scratch block is used, but attention may refuse a batch that
        # names more blocks than its cache has. So until then the layers share one that is large enough.
        num_named = capacity.max_num_seqs + 2 * (capacity.max_num_tokens // size + 1)
        stand_in = cache(partial(paged, num_blocks=num_named))
        for layer in self.layers:
            shapes = layer.token_shapes
            blocks = paged(shapes, self._num_blocks(capacity)) if capacity.num_blocks else stand_in(shapes)
            states = [device.zeros((num_slots, *shape), torch.float32) for shape in layer.state_shapes]
            layer.cache = blocks + states

    def _num_blocks(self, capacity: Capacity) -> int:
        return SCRATCH + 1 + capacity.num_blocks

    def _num_slots(self, capacity: Capacity) -> int:
        if capacity.num_snapshots is None:
            return ZERO_STATE + 1
        return ZERO_STATE + 1 + capacity.max_num_seqs * (1 + self.config.num_drafts) + capacity.num_snapshots

    def fit(self, wanted: Capacity, find_budget: Callable[[int], int]) -> Capacity:
        """Fill the bytes that `find_budget` grants, given the bytes that explicit options call for."""
        config, block_size = self.config, self.config.block_size
        blocks_asked = config.num_blocks or -(-(config.max_model_len or 1) // block_size)
        seats_asked = wanted.max_num_seqs if config.max_num_seqs else 1
        least = wanted._replace(num_blocks=blocks_asked, max_num_seqs=seats_asked, num_snapshots=seats_asked)
        budget = find_budget(self.size_of(least))

        capacity = self._with_states(wanted, min(budget // 2, budget - (blocks_asked + 1) * self.block_bytes))
        affordable = max(budget - self.size_of(capacity), 0) // max(self.block_bytes, 1)
        num_blocks = config.num_blocks or min(affordable, self.max_blocks, max(_AMPLE_BLOCKS, blocks_asked))
        if not 0 < num_blocks <= min(affordable, self.max_blocks):
            options = "num_blocks" if config.num_blocks else "max_num_seqs or max_num_batched_tokens"
            raise DoesNotFit(
                f"the model does not fit: the {max(budget, 0) / GIB:.2f} GiB left for the cache hold "
                f"{min(affordable, self.max_blocks)} blocks; lower {options}, "
                "or raise gpu_memory_utilization or tp_size"
            )

        room = num_blocks * block_size
        if room < wanted.max_model_len and (config.max_model_len or room < 2):
            remedy = "num_blocks" if config.num_blocks else "gpu_memory_utilization or tp_size"
            raise DoesNotFit(
                f"a request of max_model_len={wanted.max_model_len} tokens does not fit in the cache, whose "
                f"{num_blocks} blocks hold {room}; lower max_model_len, or raise {remedy}"
            )
        if room < wanted.max_model_len:
            logger.warning(
                "max_model_len is cut from %d to the %d tokens that the cache holds",
                wanted.max_model_len,
                room,
            )
        return capacity._replace(num_blocks=num_blocks, max_model_len=min(wanted.max_model_len, room))

    def _with_states(self, wanted: Capacity, budget: int) -> Capacity:
        """Seats first, unless the user has fixed their number, and then snapshots for the prefix cache."""
        if not self.slot_bytes:
            return wanted
        caching, per_seat = self.config.enable_prefix_caching, 1 + self.config.num_drafts
        slots, seats = budget // self.slot_bytes - (ZERO_STATE + 1), wanted.max_num_seqs
        if not self.config.max_num_seqs and slots < seats * (per_seat + caching):
            seats = max(slots // (per_seat + caching), 1)
            logger.info("max_num_seqs is cut to the %d requests whose recurrent state fits", seats)
        snapshots = max(min(slots - seats * per_seat, 2 * seats + 8), 1) if caching else 0
        return wanted._replace(max_num_seqs=seats, num_snapshots=snapshots)
