"""What the methods share. An attention group has T tokens in a step, and each chooses k of E experts."""

import logging
from collections.abc import Sequence
from functools import cached_property
from math import ceil
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.device.parallel import Group
from nano_npu.quant import Activations, Grouped

logger = logging.getLogger(__name__)


class Choices(NamedTuple):
    """What a router decides."""

    topk_weights: Tensor  # [T, k]
    topk_ids: Tensor  # [T, k]


class Router(Protocol):
    """Chooses k experts for each token of [T, H], and weighs them."""

    def __call__(self, x: Tensor) -> Choices: ...


class ExpertGroups(NamedTuple):
    """What a grouped matmul needs besides its rows, which are sorted by expert."""

    counts: Tensor  # the rows of each expert. Any rows after those are unwritten
    scale: Tensor | None  # of each row, if the rows are int8


class ExpertRun(Protocol):
    """Consecutive experts that one grouped matmul serves."""

    ids: range
    takes_int8: bool
    down: Grouped

    def activate(self, rows: Tensor, groups: ExpertGroups) -> Activations: ...


class LocalExperts:
    """This rank's experts of one layer. There is one run, unless some are quantised differently."""

    def __init__(self, weights: Weights, runs: Sequence[ExpertRun], num_experts: int) -> None:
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
        """Whether every rank has one run, and all take the same kind of row.

        The ranks agree on it in their first forward pass. During loading, one's failure would hang the rest.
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
        """Whether rows may be quantised before they travel."""
        return self.are_alike and self.runs[0].takes_int8

    def __call__(self, x: Tensor, choices: Choices, scale: Tensor | None = None) -> Tensor:
        """For each token, the weighted sum over those of its experts that are here. `scale` is for int8 x."""
        outputs = []
        for run in self.runs:
            # Each of these can take a GiB, so it goes as soon as it has been read.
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
        """A row for each choice of one of `experts`, sorted by expert; and where each choice went."""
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
        """For each token, the weighted sum of its rows."""
        if self._are_spread or len(self.runs) > 1:
            # A choice that has no row has the index -1. The kernel does not check for that, but it skips
            # a row whose weight is zero.
            topk_weights = topk_weights.masked_fill(row_indices.view_as(topk_weights) < 0, 0)
            row_indices = row_indices.clamp(min=0)
        return self.device.ops.npu_moe_token_unpermute(rows, row_indices, probs=topk_weights)

    @property
    def _are_spread(self) -> bool:
        return len(self.ids) < self.num_experts


class TokenDispatcher(Protocol):
    """One method of exchange, for the length of one step."""

    def routed(self, x: Tensor, router: Router, experts: LocalExperts) -> Tensor:
        """Route, dispatch, compute and combine, given the attention group's tokens [T, H]."""

    def finalize(self, routed: Tensor, shared: Tensor | None) -> Tensor:
        """The layer's whole output, [T, H]. `shared` is this rank's term of the shared experts' sum."""


class SlicedDispatcher:
    """For the methods that send tokens. A group's ranks all hold the same ones, so each sends a slice."""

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
        y = self.attn_tp.all_gather(routed)[: self.batch_rows]  # whole already, and not a term of a sum
        if shared is not None:
            y = y + self.attn_tp.all_reduce(shared)
        return y


def row_numbers(start: int, end: int, like: Tensor) -> Tensor:
    return torch.arange(start, end, dtype=like.dtype, device=like.device)


def padded(x: Tensor, num_rows: int) -> Tensor:
    if len(x) == num_rows:
        return x
    if len(x) == 0:  # a card's operators refuse empty inputs
        return x.new_zeros(num_rows, x.shape[1])
    return F.pad(x, (0, 0, 0, num_rows - len(x)))
