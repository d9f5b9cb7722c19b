"""From a plan to a batch: padding, index arithmetic on the host, and one upload.

A batch has T tokens of B requests, padding included. The block table is W wide, and a position has A axes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
import torch
from torch import Tensor

from nano_npu.config import EngineConfig
from nano_npu.device import Device
from nano_npu.kv_cache import ZERO_STATE, Capacity
from nano_npu.plan import FULL, BatchShape, GraphKey, Plan


class Indices(NamedTuple):
    """Views of one int32 buffer. A graph records their addresses, and each step refills them."""

    # The fields that do not depend on B come first, so that their addresses do not depend on B.
    token_ids: Annotated[Tensor, "T"]  # as in the plan
    token_sources: Annotated[Tensor, "T"]  # where in the buffer each token's id really is
    positions: Annotated[Tensor, "T A"]  # for rope
    slot_mapping: Annotated[Tensor, "T 1"]  # where a token's KV goes: block * block_size + offset
    logits_indices: Annotated[Tensor, "T"]  # the rows to sample from, followed by zeros
    wide_slots: Annotated[Tensor, "T 2"]  # for MLA; see `int64_slots`
    num_tokens: Annotated[Tensor, "1"]  # for experts: the rows before the padding
    state_writes: Annotated[Tensor, "T"]  # for recurrent layers: the slot for the state after each token

    query_lens: Annotated[Tensor, "B"]  # each request's rows
    query_ends: Annotated[Tensor, "B"]  # their running total
    kv_lens: Annotated[Tensor, "B"]  # each request's length, these rows included
    block_table: Annotated[Tensor, "B W"]
    state_reads: Annotated[Tensor, "B"]  # for recurrent layers: the slot that a request's state comes from
    # 1-based index of the token that writes the read slot; `query_len` if none does.
    state_starts: Annotated[Tensor, "B"]


@dataclass
class Batch:
    """A step's inputs, as the model sees them."""

    on_device: Indices
    on_host: Any  # the same `Indices` as numpy arrays, valid until the next step's upload
    query_len: int  # of each request in a uniform batch; 0 in a mixed one
    step: GraphKey  # the same in all attention groups; an eager batch may be smaller than its shape
    images: Sequence[tuple[int, Tensor]] = ()  # each image's first row, and its features [depth, rows, H]
    split: Callable[..., Tensor] | None = None  # set while a piecewise graph is captured
    shared: dict[Any, Any] = field(default_factory=dict)  # values that one layer computes for the others

    def __post_init__(self) -> None:
        # Fused attention takes lengths as host lists. Given a device tensor, it syncs for each element.
        self.query_ends: list[int] = self.on_host.query_ends.tolist()
        self.kv_lens: list[int] = self.on_host.kv_lens.tolist()

    @property
    def is_uniform(self) -> bool:
        return self.query_len > 0

    @property
    def query_lens(self) -> list[int]:
        return self.on_host.query_lens.tolist()

    @property
    def int64_slots(self) -> Tensor:
        """`slot_mapping` as int64 [T]. A cast would cost a kernel, so each slot is uploaded with a zero."""
        return self.on_device.wide_slots.view(torch.int64)[:, 0]

    def between_graphs(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Call `function(batch, *tensors)`. Use this for work that depends on request boundaries.

        A piecewise graph is split at such a call, and the call runs eagerly.
        """
        if self.split:
            return self.split(function, *tensors)
        return function(self, *tensors)


class InputBuffer:
    """The one buffer that all steps are uploaded to. It holds the last step's samples, then a batch.

    A draft head's passes come after the batch.

    address   0   1   2       16  17        32  33
    value    41  99   7  ...  25  ~2   ...  16   2  ...     so the model gets the tokens 25 and 7
             samples          token_ids     token_sources
    """

    def __init__(
        self, config: EngineConfig, capacity: Capacity, device: Device, rope_axes: int, is_recurrent: bool
    ) -> None:
        self.device = device
        self.block_size = config.block_size
        self.rope_axes = rope_axes
        self.is_recurrent = is_recurrent
        # The padding rows form a request too, as long as one token and its drafts, or as the step.
        self.least_width = config.num_drafts // self.block_size + 1
        longest = max(capacity.max_model_len, capacity.max_num_tokens)
        self.full_width = max(-(-longest // self.block_size), self.least_width)

        max_samples = capacity.max_num_seqs * (1 + config.num_drafts)
        self.batch_start = _aligned(max_samples)
        max_rows = max(capacity.max_num_tokens, max_samples)
        largest = partial(_layout, max_rows, capacity.max_num_seqs + 1, rope_axes=rope_axes)
        self.passes_start = self.batch_start + largest(table_width=self.full_width).size
        passes_size = (1 + config.num_drafts) * largest(table_width=0).size
        self.buffer = device.zeros([self.passes_start + passes_size], torch.int32)
        self.host_buffer = np.zeros(len(self.buffer), np.int32)  # where the batches are put together
        # Steps reuse the same slices. Cache them, because making one costs the host more than a kernel
        # launch.
        self.span = lru_cache(256)(partial(self.buffer.narrow, 0))  # by its start and length
        self.device_views = lru_cache(256)(partial(_field_views, self.buffer))
        self.host_views = lru_cache(256)(partial(_field_views, self.host_buffer))

    def keep_samples(self, token_ids: Tensor) -> None:
        """Store a step's samples where the next step's pending tokens point."""
        self.span(0, token_ids.numel()).copy_(token_ids)

    def token_ids(self, batch: Batch) -> Tensor:
        """Gather the batch's token ids: both those that the host sent and those that stayed on the device."""
        return self.buffer.index_select(0, batch.on_device.token_sources)

    def upload(self, plan: Plan, key: GraphKey) -> Batch:
        """Pad the plan to its graph's shape, and start one copy of it to the device."""
        width = self.full_width  # a full graph has fixed every address
        if key.mode != FULL:
            num_padding = key.shape.num_tokens - len(plan.token_ids) if key.is_graph else 0
            width = max(plan.block_table.shape[1], -(-num_padding // self.block_size), self.least_width)
        batch, end = self._make_batch(plan, key, self.batch_start, width)
        self.host_table = batch.on_host.block_table
        self.host_table[: len(plan.query_lens), : plan.block_table.shape[1]] = plan.block_table
        self.device_table = batch.on_device.block_table
        self._send(self.batch_start, end)
        return batch

    def upload_passes(self, plans: Sequence[Plan], keys: Sequence[GraphKey]) -> list[Batch]:
        """Like `upload`, for all of a draft head's passes.

        The device waits for this copy, so it must be small. The passes therefore attend with the block table
        of the latest `upload`. A pass's own `block_table` only decides where it writes.
        """
        batches = []
        end = self.passes_start
        for plan, key in zip(plans, keys, strict=True):
            batch, end = self._make_batch(plan, key, end, table_width=0)
            batch.on_host = batch.on_host._replace(block_table=self.host_table)
            batch.on_device = batch.on_device._replace(block_table=self.device_table[: len(batch.kv_lens)])
            batches.append(batch)
        self._send(self.passes_start, end)
        return batches

    def _send(self, start: int, end: int) -> None:
        self.device.upload_into(self.span(start, end - start), self.host_buffer[start:end])

    def _make_batch(self, plan: Plan, key: GraphKey, start: int, table_width: int) -> tuple[Batch, int]:
        """Write a batch into the host's buffer, apart from its block table. Also return where it ends."""
        shape = _local_shape(plan, key)
        layout = _layout(shape.num_tokens, shape.num_requests, table_width, self.rope_axes)
        end = start + layout.size
        # With zeros, padding is token 0, and writes to the scratch block and the scratch slot.
        self.host_buffer[start:end] = 0
        host = self.host_views(start, layout)
        self._fill(host, plan, shape, start)
        return Batch(self.device_views(start, layout), host, shape.query_len, key), end

    def _fill(self, host: Any, plan: Plan, shape: BatchShape, address: int) -> None:
        """Fill `host`, the zeroed `Indices` (as arrays) of a batch that will be at `address`."""
        num_tokens = len(plan.token_ids)
        num_requests = len(plan.query_lens)

        # Every row must belong to a request. In a mixed batch, the last one takes all the padding.
        query_lens = plan.query_lens + [shape.query_len] * (len(host.query_lens) - num_requests)
        if not shape.is_uniform:
            query_lens[-1] += shape.num_tokens - num_tokens
        rows = _index_rows(tuple(query_lens))
        host.query_lens[:] = rows.query_lens
        host.query_ends[:] = rows.query_ends

        # A request's rows follow the tokens that it has in the cache.
        host.kv_lens[:num_requests] = plan.context_lens
        positions = host.kv_lens[rows.request] + rows.in_request
        host.kv_lens[:] += host.query_lens
        block_indices, offsets = np.divmod(positions, self.block_size)
        blocks = plan.block_table[rows.request[:num_tokens], block_indices[:num_tokens]]
        host.slot_mapping[:, 0] = offsets
        host.slot_mapping[:num_tokens, 0] += blocks * self.block_size
        host.wide_slots[:, :1] = host.slot_mapping
        host.positions[:] = positions[:, None]
        if plan.rope_offsets is not None:
            host.positions[:num_tokens] += plan.rope_offsets

        # A pending token is among the samples. A known one is in `token_ids`, which starts the batch.
        host.token_ids[:num_tokens] = plan.token_ids
        is_pending = host.token_ids < 0
        host.token_sources[:] = np.where(is_pending, ~host.token_ids, address + rows.in_batch)
        host.logits_indices[: len(plan.logits_indices)] = plan.logits_indices
        host.num_tokens[0] = num_tokens
        if self.is_recurrent:
            _fill_states(host, plan, rows.request)


class _RowIndex(NamedTuple):
    """Indices that depend only on the query lengths. The examples are for the lengths 1 and 3."""

    query_lens: np.ndarray  # [B]  1 3
    query_ends: np.ndarray  # [B]  1 4
    in_batch: np.ndarray  # [T]    0 1 2 3
    request: np.ndarray  # [T]     0 1 1 1
    in_request: np.ndarray  # [T]  0 0 1 2


@lru_cache(4)  # consecutive steps usually have the same lengths
def _index_rows(query_lens: tuple[int, ...]) -> _RowIndex:
    query_ends = np.cumsum(query_lens)
    in_batch = np.arange(query_ends[-1], dtype=np.int32)
    request = np.arange(len(query_lens)).repeat(query_lens)
    in_request = in_batch - (query_ends - query_lens)[request]
    return _RowIndex(np.array(query_lens), query_ends, in_batch, request, in_request.astype(np.int32))


def _fill_states(host: Any, plan: Plan, request_of_row: np.ndarray) -> None:
    host.state_reads[:] = ZERO_STATE
    host.state_reads[: len(plan.state_reads)] = plan.state_reads
    host.state_writes[: len(plan.state_writes)] = plan.state_writes

    host.state_starts[:] = host.query_lens
    (rows,) = np.nonzero(host.state_writes == host.state_reads[request_of_row])
    requests = request_of_row[rows]
    num_rows_after = host.query_ends[requests] - 1 - rows
    host.state_starts[requests] -= num_rows_after


def _local_shape(plan: Plan, key: GraphKey) -> BatchShape:
    """Return the shape that this attention group runs. Only a graph needs padding.

    An idle group runs one padding request, because the other groups need its experts.
    """
    shape = key.shape
    num_tokens = len(plan.token_ids)
    num_requests = len(plan.query_lens)
    if key.mode == FULL or (key.is_graph and shape.is_uniform):
        return shape
    if shape.is_uniform:
        return BatchShape.uniform(max(num_requests, 1), shape.query_len)
    padded = shape.num_tokens if key.is_graph else max(num_tokens, 1)
    if padded > num_tokens:  # the padding rows form one more request
        num_requests += 1
    return BatchShape.mixed(padded, num_requests)


# The positions of the fields of `Indices` in a buffer

_AXES = [hint.__metadata__[0].split() for hint in get_type_hints(Indices, include_extras=True).values()]


@dataclass(frozen=True, eq=False)  # there is one object for each size, so it hashes quickly
class _Layout:
    fields: tuple[tuple[int, int, tuple[int, ...]], ...]  # the start, end and shape of each
    size: int


@lru_cache(256)
def _layout(num_tokens: int, num_requests: int, table_width: int, rope_axes: int) -> _Layout:
    sizes = {"T": num_tokens, "B": num_requests, "W": table_width, "A": rope_axes, "1": 1, "2": 2}
    fields = []
    start = 0
    for axes in _AXES:
        shape = tuple(sizes[axis] for axis in axes)
        end = start + math.prod(shape)
        fields.append((start, end, shape))
        start = _aligned(end)
    return _Layout(tuple(fields), size=start)


def _aligned(count: int) -> int:
    """Round up, so that each field starts on a 64-byte boundary (16 int32s)."""
    return -(-count // 16) * 16


def _field_views(buffer: Any, offset: int, layout: _Layout) -> Indices:
    """Return the fields of `Indices` as views of a tensor or an array, starting at `offset`."""
    views = []
    for start, end, shape in layout.fields:
        flat = buffer[offset + start : offset + end]
        views.append(flat.reshape(shape) if len(shape) > 1 else flat)
    return Indices(*views)
