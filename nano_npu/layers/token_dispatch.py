"""How tokens reach the ranks that hold their experts, and how the results come back.

A step has T tokens in this rank's attention group, and each chooses k experts.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from nano_npu.device import Device
from nano_npu.device.parallel import Parallel


class Choices(NamedTuple):
    """What a router decides."""

    topk_weights: Tensor  # [T, k]
    topk_ids: Tensor  # [T, k]


class Layout(NamedTuple):
    """How the dispatched rows lie."""

    counts: Tensor  # the rows of each expert. Any rows after those are unwritten
    scale: Tensor | None  # of each row, if the rows are int8
    row_indices: Tensor  # where each choice went, for `combine`


class TokenDispatcher(Protocol):
    """One way to exchange tokens. It keeps nothing between calls, so each step may use another."""

    def prepare(self, x: Tensor) -> Tensor:
        """The tokens that this rank routes, given those of its attention group."""

    def dispatch(self, x: Tensor, choices: Choices, experts: range, as_int8: bool) -> tuple[Tensor, Layout]:
        """A row for each choice of one of these local experts, sorted by expert."""

    def combine(self, rows: Tensor, layout: Layout, choices: Choices, experts: range) -> Tensor:
        """For each routed token, the weighted sum of its rows."""

    def finalize(self, routed: Tensor, shared: Tensor | None) -> Tensor:
        """The layer's whole output, [T, H]. `shared` is this rank's term of the shared experts' sum."""


class AllGatherDispatcher:
    """Every rank sees every attention group's tokens, and answers for the experts that it holds."""

    def __init__(self, device: Device, parallel: Parallel, num_experts: int) -> None:
        self.ops = device.ops
        self.dp = parallel.dp
        self.attn_tp = parallel.attn_tp
        self.num_experts = num_experts

    def prepare(self, x: Tensor) -> Tensor:
        # Each rank then routes them all, which saves gathering their choices too.
        return self.dp.all_gather(x)

    def dispatch(self, x: Tensor, choices: Choices, experts: range, as_int8: bool) -> tuple[Tensor, Layout]:
        rows, row_indices, counts, scale = self.ops.npu_moe_init_routing_v2(
            x,
            choices.topk_ids,
            active_num=choices.topk_ids.numel(),
            expert_num=self.num_experts,
            expert_tokens_num_type=1,  # counts, not running totals
            expert_tokens_num_flag=True,
            active_expert_range=[experts.start, experts.stop],
            quant_mode=1 if as_int8 else -1,  # a scale for each row, or no quantising
        )
        return rows, Layout(counts, scale if as_int8 else None, row_indices)

    def combine(self, rows: Tensor, layout: Layout, choices: Choices, experts: range) -> Tensor:
        topk_weights = choices.topk_weights
        row_indices = layout.row_indices
        if len(experts) < self.num_experts:
            # A choice of another expert has the index -1. The kernel does not check for that, but it skips
            # a row whose weight is zero.
            topk_weights = topk_weights.masked_fill(row_indices.view_as(topk_weights) < 0, 0)
            row_indices = row_indices.clamp(min=0)
        return self.ops.npu_moe_token_unpermute(rows, row_indices, probs=topk_weights)

    def finalize(self, routed: Tensor, shared: Tensor | None) -> Tensor:
        y = self.dp.reduce_scatter(routed)
        if shared is not None:
            y = y + shared
        return self.attn_tp.all_reduce(y)
