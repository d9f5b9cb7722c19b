"""MoE dispatch: how tokens reach the ranks that hold their experts, and how the results come back.

An attention group has T tokens in a step, and each token chooses k of E experts. `Experts` and `LocalExperts`
compute this rank's experts. There are three dispatch methods, and `Exchange.method` in device/parallel.py
chooses among them:

- All-gather works in every step, and is all that one device needs.
- MC2 is for decode over many devices.
- All-to-all is for prefill.

Each method has two functions. `routed` routes, dispatches, computes and combines. `finalize` adds the shared
experts' partial sum, and returns the layer's complete output [T, H].
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.checkpoint.experts import ExpertStacks
from nano_npu.device import Device
from nano_npu.device.parallel import ALL_GATHER, ALL_TO_ALL, MC2, Group, Parallel
from nano_npu.layers.dense import swiglu
from nano_npu.quant import Activations, Grouped, Quantized

logger = logging.getLogger(__name__)


class Choices(NamedTuple):
    """What a router decides."""

    topk_weights: Tensor  # [T, k]
    topk_ids: Tensor  # [T, k]


Router = Callable[[Tensor], Choices]  # chooses k experts for each token of [T, H], and their weights


class ExpertGroups(NamedTuple):
    """What a grouped matmul needs besides its rows, which are sorted by expert."""

    counts: Tensor  # the number of rows of each expert; any later rows are uninitialised
    scale: Tensor | None  # of each row, if the rows are int8


class Experts:
    """The SwiGLU MLPs of a *run*: consecutive experts with the same quantisation.

    Rows are sorted by expert.
    """

    def __init__(self, stacks: ExpertStacks, device: Device) -> None:
        self.ops = device.ops
        self.ids = stacks.ids
        # One layer for gate and up together, or one for each if they could not be fused.
        self.gate_up = [Grouped(stack) for stack in stacks.gate_up]
        self.down = Grouped(stacks.down)
        self.takes_int8 = all(layer.takes_int8 for layer in self.gate_up)

    def activate(self, rows: Tensor, groups: ExpertGroups) -> Activations:
        """Compute the first half of the MLPs, from [rows, H] to [rows, I]. It may overwrite int8 `rows`."""
        outputs = []
        for layer in self.gate_up:
            x: Activations = rows
            if groups.scale is not None:
                needs_copy = layer.overwrites_int8 and layer is not self.gate_up[-1]
                x = Quantized(rows.clone() if needs_copy else rows, groups.scale)
            outputs.append(layer(x, groups.counts))
        gate_up = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return swiglu(self.ops, gate_up, self.down.takes_int8, groups.counts)


class LocalExperts:
    """This rank's experts of one layer. There is one run, unless some are quantised differently."""

    def __init__(self, weights: Weights, runs: Sequence[Experts], num_experts: int) -> None:
        self.name = weights.name
        self.device = weights.device
        self.parallel = weights.parallel
        self.runs = runs
        self.num_experts = num_experts
        self.ids = range(runs[0].ids.start, runs[-1].ids.stop)
        # Padding is given the id after the last expert's, which no rank holds.
        self.padding_id = num_experts

    @cached_property
    def are_alike(self) -> bool:
        """Whether every rank has one run, and all ranks take the same kind of row.

        The ranks agree on this in their first forward pass. If they did so while loading, a failure on one
        rank would hang the others.
        """
        world = self.parallel.world
        takes_int8 = self.runs[0].takes_int8
        some_rank_takes_int8 = world.any(takes_int8)
        if world.any(takes_int8 != some_rank_takes_int8 or len(self.runs) > 1):
            logger.info("%s are quantised in several ways, so they get float rows and no MC2", self.name)
            return False
        return True

    @property
    def allows_int8_rows(self) -> bool:
        """Whether rows may be quantised before they are sent."""
        return self.are_alike and self.runs[0].takes_int8

    def __call__(self, x: Tensor, choices: Choices, scale: Tensor | None = None) -> Tensor:
        """Return each token's weighted sum over its experts on this rank. `scale` is for int8 `x`."""
        outputs = []
        for run in self.runs:
            # Each of these tensors can take a GiB, so it is freed as soon as it has been read.
            rows, groups, row_indices = self.sort(x, choices.topk_ids, run.ids, run.takes_int8, scale)
            hidden = run.activate(rows, groups)
            del rows
            rows = run.down(hidden, groups.counts)
            del hidden
            rows = self.unsort(rows, row_indices, choices.topk_weights)
            outputs.append(rows)
        return sum(outputs[1:], start=outputs[0])

    def sort(
        self, x: Tensor, topk_ids: Tensor, experts: range, as_int8: bool, scale: Tensor | None = None
    ) -> tuple[Tensor, ExpertGroups, Tensor]:
        """Make a row for each choice of one of `experts`, sorted by expert.

        Also returns each choice's row index.
        """
        rows, row_indices, counts, row_scale = self.device.ops.npu_moe_init_routing_v2(
            x,
            topk_ids,
            scale=scale,
            active_num=topk_ids.numel(),
            expert_num=self.padding_id + 1 if self._are_spread else self.num_experts,
            expert_tokens_num_type=1,  # counts, not running totals
            expert_tokens_num_flag=True,
            active_expert_range=[experts.start, experts.stop],
            quant_mode=1 if as_int8 and scale is None else -1,  # a scale for each row, or no quantising
        )
        return rows, ExpertGroups(counts, row_scale if as_int8 else None), row_indices

    def unsort(self, rows: Tensor, row_indices: Tensor, topk_weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's rows."""
        if self._are_spread or len(self.runs) > 1:
            # A choice that has no row has the index -1. The kernel does not check for that, but it skips
            # a row whose weight is zero.
            topk_weights = topk_weights.masked_fill(row_indices.view_as(topk_weights) < 0, 0)
            row_indices = row_indices.clamp(min=0)
        return self.device.ops.npu_moe_token_unpermute(rows, row_indices, probs=topk_weights)

    @property
    def _are_spread(self) -> bool:
        return len(self.ids) < self.num_experts


class SlicedDispatcher:
    """The base of the methods that send tokens.

    A group's ranks hold the same tokens, so each sends a slice.
    """

    def __init__(self, attn_tp: Group, batch: Batch, group_rows: int) -> None:
        self.attn_tp = attn_tp
        self.batch_rows = len(batch.on_device.token_ids)
        self.num_rows = ceil(group_rows / attn_tp.size)  # of each rank's slice
        self.first_row = attn_tp.rank * self.num_rows
        num_tokens = batch.on_device.num_tokens
        rows = row_numbers(self.first_row, self.first_row + self.num_rows, like=num_tokens)
        self.is_padding = (rows >= num_tokens)[:, None]

    def local_slice(self, x: Tensor) -> Tensor:
        return padded(x[self.first_row : self.first_row + self.num_rows], self.num_rows)

    def finalize(self, routed: Tensor, shared: Tensor | None) -> Tensor:
        y = self.attn_tp.all_gather(routed)[: self.batch_rows]  # already complete, and not a partial sum
        if shared is not None:
            y = y + self.attn_tp.all_reduce(shared)
        return y


def row_numbers(start: int, end: int, like: Tensor) -> Tensor:
    return torch.arange(start, end, dtype=like.dtype, device=like.device)


def padded(x: Tensor, num_rows: int) -> Tensor:
    if len(x) == num_rows:
        return x
    if len(x) == 0:  # an NPU's operators reject empty inputs
        return x.new_zeros(num_rows, x.shape[1])
    return F.pad(x, (0, 0, 0, num_rows - len(x)))


class AllGatherDispatcher:
    """The method that works in every step. Its traffic and memory grow with the number of attention groups.

    Every rank gets every attention group's tokens, and computes the experts that it holds.
    """

    def __init__(self, device: Device, parallel: Parallel, batch: Batch) -> None:
        self.dp = parallel.dp
        self.attn_tp = parallel.attn_tp
        self.batch_rows = len(batch.on_device.token_ids)
        self.longest = self.batch_rows
        if self.dp.size > 1:  # the collectives need one size
            self.longest = batch.step.shape.num_tokens

        # Padding rows are identical, so they would all choose the same experts and slow down those ranks.
        self.is_padding: Tensor | None = None
        if parallel.expert_parallel and parallel.world.size > 1:
            num_tokens = self.dp.all_gather(batch.on_device.num_tokens)
            rows = row_numbers(0, self.longest, like=num_tokens)
            self.is_padding = (rows >= num_tokens[:, None]).view(-1, 1)

    def routed(self, x: Tensor, router: Router, experts: LocalExperts) -> Tensor:
        # Each rank routes all the tokens, which saves gathering their choices too.
        x = self.dp.all_gather(padded(x, self.longest))
        topk_weights, topk_ids = router(x)
        if self.is_padding is not None:
            topk_ids.masked_fill_(self.is_padding, experts.padding_id)
        y = experts(x, Choices(topk_weights, topk_ids))
        return self.dp.reduce_scatter(y)[: self.batch_rows]

    def finalize(self, routed: Tensor, shared: Tensor | None) -> Tensor:
        if shared is not None:
            routed = routed + shared
        return self.attn_tp.all_reduce(routed)


class Mc2Dispatcher(SlicedDispatcher):
    """The method for decode: two operators that exchange the tokens themselves, and that a graph can capture.

    A rank routes its own tokens, and each token goes directly to the ranks of its experts.
    """

    def __init__(self, device: Device, parallel: Parallel, batch: Batch) -> None:
        # All ranks must pass the same number of rows. Those that are masked are not sent.
        super().__init__(parallel.attn_tp, batch, group_rows=batch.step.shape.num_tokens)
        assert parallel.exchange.mc2
        self.ops = device.ops
        self.options = parallel.exchange.mc2.options(device, parallel.world)
        self.options["x_active_mask"] = ~self.is_padding[:, 0]

    def routed(self, x: Tensor, router: Router, experts: LocalExperts) -> Tensor:
        (run,) = experts.runs
        x = self.local_slice(x)
        topk_weights, topk_ids = router(x)
        rows, scale, assist, counts, ep_counts, tp_counts, expand_scales = (
            self.ops.npu_moe_distribute_dispatch_v2(
                x,
                topk_ids,
                moe_expert_num=experts.num_experts,
                quant_mode=2 if run.takes_int8 else 0,  # int8 with a scale for each row, or as they are
                expert_token_nums_type=1,  # counts, not running totals
                **self.options,
            )
        )
        hidden = run.activate(rows, ExpertGroups(counts, scale if run.takes_int8 else None))
        y = self.ops.npu_moe_distribute_combine_v2(
            run.down(hidden, counts),
            topk_ids,
            assist,
            ep_counts,
            topk_weights.float(),
            moe_expert_num=experts.num_experts,
            tp_send_counts=tp_counts,
            expand_scales=expand_scales,
            **self.options,
        )
        # Masked rows are never written, and a NaN among them would reach the cache's scratch block.
        return y.masked_fill_(self.is_padding, 0)


class AllToAllDispatcher(SlicedDispatcher):
    """The method for prefill. A rank receives exactly its experts' rows, so the host must know how many.

    A rank routes its own tokens, sorts their choices by expert, and sends each rank its part.
    """

    def __init__(self, device: Device, parallel: Parallel, batch: Batch) -> None:
        super().__init__(parallel.attn_tp, batch, group_rows=len(batch.on_device.token_ids))
        self.device = device
        self.world = parallel.world
        self.exchange = parallel.exchange

    def routed(self, x: Tensor, router: Router, experts: LocalExperts) -> Tensor:
        x = self.local_slice(x)
        topk_weights, topk_ids = router(x)
        topk_ids.masked_fill_(self.is_padding, experts.padding_id)
        all_experts = range(experts.num_experts)
        rows, groups, row_indices = experts.sort(x, topk_ids, all_experts, experts.allows_int8_rows)

        # This is the layer's one wait for the device. Every rank gets the same table.
        (counts,) = self.device.download([self.world.all_gather(groups.counts)]).wait()
        counts = np.reshape(counts, (self.world.size, self.world.size, -1))  # [source, destination, expert]

        results = x.new_empty(rows.shape)
        for round_counts in rounds(counts, self.exchange.round_rows):
            self._run_round(rows, groups.scale, round_counts, experts, results)
        return experts.unsort(results, row_indices, topk_weights)

    def _run_round(
        self, rows: Tensor, scale: Tensor | None, counts: np.ndarray, experts: LocalExperts, results: Tensor
    ) -> None:
        """Run one round.

        If this rank is one of its sources, write the experts' output for `rows` to `results`.
        """
        arriving = counts[:, self.world.rank]  # [source, expert], in the order of the rows
        receive_sizes = arriving.sum(1).tolist()
        send_sizes = counts[self.world.rank].sum(1).tolist()
        num_rows = max(sum(receive_sizes), 1)  # an NPU's operators reject empty inputs
        if self.exchange.is_profiling:
            num_rows = self.exchange.round_rows

        def send(values: Tensor) -> Tensor:
            received = values.new_empty(num_rows, *values.shape[1:])
            self.world.all_to_all(received, values, receive_sizes, send_sizes)
            return received

        # Here each row is a token with a single choice, whose weight its own rank will apply.
        ids = np.full((num_rows, 1), experts.padding_id, np.int32)
        ids[: arriving.sum(), 0] = np.tile(experts.ids, self.world.size).repeat(arriving.flatten())
        choices = Choices(rows.new_ones(ids.shape, dtype=torch.float32), self.device.upload(ids))
        y = experts(send(rows), choices, None if scale is None else send(scale))
        self.world.all_to_all(results, y, send_sizes, receive_sizes)


def rounds(counts: np.ndarray, max_rows: int) -> Iterator[np.ndarray]:
    """Split the table [source, destination, expert] by source, so that no rank gets over `max_rows` at once.

    Usually there is one round. If many tokens choose the same experts, the step takes more rounds instead of
    more memory. A single source never sends more than `max_rows`.
    """
    this_round = np.zeros_like(counts)
    arriving = np.zeros(len(counts), int)
    for source, sending in enumerate(counts.sum(2)):
        if (arriving + sending).max() > max_rows:
            yield this_round
            this_round = np.zeros_like(counts)
            arriving[:] = 0
        this_round[source] = counts[source]
        arriving += sending
    yield this_round


_DISPATCHERS = {
    ALL_GATHER: AllGatherDispatcher,
    ALL_TO_ALL: AllToAllDispatcher,
    MC2: Mc2Dispatcher,
}


def dispatcher_for(batch: Batch, experts: LocalExperts) -> Any:
    """Return the dispatcher for a layer. A step's layers share it, so that the padding mask is made once."""
    exchange = experts.parallel.exchange
    method = exchange.method(batch.step, layer_suits_mc2=bool(exchange.mc2) and experts.are_alike)
    if method not in batch.shared:
        batch.shared[method] = _DISPATCHERS[method](experts.device, experts.parallel, batch)
    return batch.shared[method]
