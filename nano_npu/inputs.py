"""From plans to batches: padding, index arithmetic on the host, and one upload."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nano_npu.batch import Batch, Indices
from nano_npu.config import EngineConfig
from nano_npu.device import Device
from nano_npu.plan import ZERO_STATE, BatchShape, Capacity, Plan

_ALIGN = 16  # int32s, so that each field of the buffer starts on a 64-byte boundary

Layout = tuple[tuple[int, ...], ...]  # the shape of each of `Indices`


def _aligned(count: int) -> int:
    return -(-count // _ALIGN) * _ALIGN


@lru_cache(256)
def _starts(layout: Layout) -> list[int]:
    """Where each field begins, and at last the size of them all."""
    return np.cumsum([0, *(_aligned(math.prod(shape)) for shape in layout)]).tolist()


def _carve(buffer: Any, offset: int, layout: Layout) -> Indices:
    starts = (offset + start for start in _starts(layout))
    fields = zip(starts, layout, strict=False)
    return Indices(*(buffer[start : start + math.prod(shape)].reshape(shape) for start, shape in fields))


class Inputs:
    """One buffer on the device. It begins with the last step's draws, and the uploaded batches follow."""

    def __init__(self, config: EngineConfig, capacity: Capacity, device: Device, rope_axes: int) -> None:
        self.device, self.block_size, self.rope_axes = device, config.block_size, rope_axes
        # Padding is a request too, and may be as long as the step.
        self.full_width = -(-max(capacity.max_model_len, capacity.max_num_tokens) // self.block_size)
        self.first = _aligned(capacity.max_num_seqs * (1 + config.num_drafts))
        largest = self._layout(capacity.max_num_tokens, capacity.max_num_seqs + 1, self.full_width)
        self.buffer = device.zeros(
            [self.first + _starts(largest)[-1] * max(config.num_drafts, 1)], torch.int32
        )
        self.views = lru_cache(256)(partial(_carve, self.buffer))

    def _layout(self, tokens: int, requests: int, width: int) -> Layout:
        per_token = ((tokens,), (tokens, self.rope_axes), (tokens, 1), (tokens,), (tokens,), (tokens,))
        return (*per_token, (requests,), (requests,), (requests,), (requests, width))

    def keep_samples(self, token_ids: Tensor) -> None:
        self.buffer[: len(token_ids)].copy_(token_ids)

    def token_ids(self, batch: Batch) -> Tensor:
        """One gather serves the ids that the host sent and those that never left the device."""
        return self.buffer.index_select(0, batch.on_device.sources)

    def upload(self, plans: Sequence[Plan], shapes: Sequence[BatchShape], static: bool) -> list[Batch]:
        """Pad each plan to its shape. With `static`, for a whole graph, the shapes alone fix the layout."""
        layouts = [self._layout_of(plan, shape, static) for plan, shape in zip(plans, shapes, strict=True)]
        staging = self.device.staging([sum(_starts(layout)[-1] for layout in layouts)], torch.int32)
        values = staging.numpy()
        values.fill(0)  # token 0 at position 0, in the scratch block and the scratch slot
        batches, offset = [], 0
        for plan, shape, layout in zip(plans, shapes, layouts, strict=True):
            host = _carve(values, offset, layout)
            address = self.first + offset + _starts(layout)[Indices._fields.index("token_ids")]
            self._fill(host, plan, shape.query_len, address)
            batches.append(Batch(self.views(self.first + offset, layout), host, shape.query_len))
            offset += _starts(layout)[-1]
        self.buffer[self.first : self.first + offset].copy_(staging, non_blocking=True)
        return batches

    def _layout_of(self, plan: Plan, shape: BatchShape, static: bool) -> Layout:
        if static:
            return self._layout(shape.num_tokens, shape.num_requests, self.full_width)
        surplus = shape.num_tokens - len(plan.token_ids)
        num_requests = shape.num_requests if shape.query_len else len(plan.query_lens) + (surplus > 0)
        width = max(plan.block_table.shape[1], -(-surplus // self.block_size))
        return self._layout(shape.num_tokens, num_requests, width)

    def _fill(self, host: Any, plan: Plan, query_len: int, ids_address: int) -> None:
        num_tokens, num_requests = len(plan.token_ids), len(plan.query_lens)
        # Every row must belong to a request. In a mixed batch the last one takes all the surplus.
        lengths = np.full(len(host.kv_lens), query_len)
        lengths[:num_requests] = plan.query_lens
        lengths[-1] += len(host.slot_mapping) - lengths.sum()
        host.query_ends[:] = lengths.cumsum()
        host.kv_lens[:num_requests] = plan.context_lens
        host.kv_lens[:] += lengths
        host.block_table[:num_requests, : plan.block_table.shape[1]] = plan.block_table

        rows, owners = np.arange(len(host.slot_mapping)), np.arange(len(lengths)).repeat(lengths)
        positions = rows + (host.kv_lens - host.query_ends)[owners]
        blocks, offsets = np.divmod(positions, self.block_size)
        host.slot_mapping[:, 0] = host.block_table[owners, blocks] * self.block_size + offsets
        host.positions[:] = positions[:, None]
        if plan.rope_offsets is not None:
            host.positions[:num_tokens] += plan.rope_offsets
        host.token_ids[:num_tokens] = plan.token_ids
        host.sources[:] = np.where(host.token_ids < 0, ~host.token_ids, ids_address + rows)
        host.logits_indices[: len(plan.logits_indices)] = plan.logits_indices
        host.state_reads[:] = ZERO_STATE
        if plan.state_reads:
            host.state_reads[:num_requests] = plan.state_reads
            host.state_writes[:num_tokens] = plan.state_writes
