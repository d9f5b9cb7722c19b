"""MC2: send each token straight to the ranks that hold its k experts, and bring the results back.

Each of `ep` ranks has BS tokens and L consecutive experts. The definitions move more data than a card does,
because they use only collectives of fixed sizes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, float32, int32

from nano_npu.operators.common import ANY, Call, limits_of, only, operator, rounded, uninitialised, written
from nano_npu.operators.limits import A2, A3, HALF, MIB, LimitError, allow, round_up, up_to
from nano_npu.operators.routing import npu_moe_init_routing_v2

# The operators get their communicator by name. The definitions look the name up here.
COMMUNICATORS: WeakValueDictionary[str, dist.ProcessGroup] = WeakValueDictionary()

# These operators need several ranks, and work only as a pair.
MC2_OPERATORS = ("npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2")

_OLD_A2_RANKS = (16, 32, 64, 128, 256)
_ASSIST_PER_ROW = 128  # the int32s that a card keeps for each row; one is enough here


class Mc2Limits(NamedTuple):
    """The limits of the dispatch and combine operators on one chip."""

    num_ranks: Sequence[int]
    max_tokens: int  # of one rank
    hidden_sizes: range
    max_experts: int


MC2_LIMITS = {
    A2: Mc2Limits((*range(2, 9), 16, 32, 64, 128, 192, 256, 384), 256, range(32, 7169, 32), 512),
    A3: Mc2Limits(range(2, 769), 512, range(1024, 8193), 1024),
}


@operator()
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    x_active_mask: Tensor,
    quant_mode: int = 0,
    expert_token_nums_type: int = 1,
    **layout: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Receive a row for each choice of one of this rank's experts, sorted by expert, source rank and token.

    Returns (rows, their scales, assist, each expert's count, ep_counts, tp_counts, expand_scales). There is
    room for the most rows that can arrive, and rows past the counts are unwritten. `quant_mode=2` makes the
    rows int8. `assist` and the last three outputs are only for the combine operator.
    """
    _check_layout(group_ep, layout)
    only("quant_mode", quant_mode, 0, 2)
    num_local = moe_expert_num // ep_world_size
    first = ep_rank_id * num_local
    max_rows = ep_world_size * len(x) * min(num_local, expert_ids.shape[1])

    ids = expert_ids.where(_is_sent(x_active_mask), -1)
    all_ids = _all_gather(ids, group_ep, ep_world_size)  # [ep, BS, k]
    rows, pairs, counts, row_scales = npu_moe_init_routing_v2(
        _all_gather(x, group_ep, ep_world_size).flatten(0, 1),
        all_ids.flatten(0, 1),
        active_num=max_rows,
        expert_num=moe_expert_num,
        expert_tokens_num_type=expert_token_nums_type,
        expert_tokens_num_flag=True,
        quant_mode=1 if quant_mode else -1,
        active_expert_range=[first, first + num_local],
        row_idx_type=1,  # each row's place in `all_ids`
    )

    assist = uninitialised(pairs, [max(expert_ids.numel(), _ASSIST_PER_ROW * max_rows)])
    assist[:max_rows] = pairs[:max_rows]
    local_ids = torch.arange(first, first + num_local, device=x.device)
    by_expert_and_source = (all_ids.flatten(1) == local_ids[:, None, None]).sum(2)
    ep_counts = by_expert_and_source.flatten().cumsum(0).int()
    tp_counts = uninitialised(ep_counts, [layout.get("tp_world_size", 0)])
    return rows, row_scales, assist, counts, ep_counts, tp_counts, uninitialised(row_scales, [max_rows])


@limits_of(npu_moe_distribute_dispatch_v2)
def _(call: Call) -> None:
    x = call.dense("x", HALF, len(call.expert_ids), ANY)
    call.allow("quant_mode", [0, 2], "2 is the one that quantises each token")
    _shared_limits(call, x.shape[1])


@operator()
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor,
    expand_scales: Tensor | None = None,
    **layout: Any,
) -> Tensor:
    """Return, for each token t, the sum over j of expert_scales[t, j] * the row of that choice.

    A masked token's row is unwritten. `tp_send_counts` and `expand_scales` hold nothing in these layouts.
    """
    _check_layout(group_ep, layout)
    num_rows, hidden_size = expand_x.shape
    num_pairs = ep_world_size * expert_ids.numel()

    # Each row goes to the index of its (token, choice) pair. Rows past the counts go to an extra last row.
    is_counted = torch.arange(num_rows, device=expand_x.device) < ep_send_counts[moe_expert_num - 1]
    destinations = assist_info_for_combine[:num_rows].long().where(is_counted, num_pairs)
    by_pair = expand_x.new_zeros(num_pairs + 1, hidden_size)
    by_pair = by_pair.index_copy_(0, destinations, expand_x)[:num_pairs]
    if not by_pair.is_meta:
        dist.all_reduce(by_pair, group=COMMUNICATORS[group_ep])

    rows = by_pair.view(ep_world_size, *expert_ids.shape, hidden_size)[ep_rank_id]  # [BS, k, H]
    out = rounded((rows.float() * expert_scales[..., None]).sum(1), expand_x.dtype)
    return written(out, _is_sent(x_active_mask))


@limits_of(npu_moe_distribute_combine_v2)
def _(call: Call) -> None:
    _shared_limits(call, call.expand_x.shape[-1])
    num_tokens, top_k = call.expert_ids.shape
    call.dense("expand_x", HALF, num_tokens * min(call.moe_expert_num, call.ep_world_size * top_k), ANY)
    call.tensor("assist_info_for_combine", [int32], ANY)
    call.tensor("ep_send_counts", [int32], ANY)
    call.dense("expert_scales", [float32], num_tokens, top_k)
    if call.layout.get("tp_world_size"):
        call.tensor("tp_send_counts", [int32], ANY)


def _shared_limits(call: Call, hidden_size: int) -> None:
    chip = A2 if "comm_alg" in call.layout else A3
    num_tokens, top_k = call.dense("expert_ids", [int32], up_to(MC2_LIMITS[chip].max_tokens), ANY).shape
    check_mc2(chip, call.ep_world_size, hidden_size, call.moe_expert_num, top_k)
    call.allow("ep_rank_id", range(call.ep_world_size))
    mask = call.dense("x_active_mask", [torch.bool], num_tokens)
    call.values("expert_ids", range(call.moe_expert_num))
    if call.has_values and mask.tolist() != sorted(mask.tolist(), reverse=True):
        raise LimitError("x_active_mask's true values must come first: the kernel only counts them")


def mc2_layout(chip: str, communicator: str) -> dict[str, Any]:
    """Return the keywords that say how the ranks are connected. Each chip rejects those of the other."""
    if chip == A3:
        return {"group_tp": communicator, "tp_world_size": 1}
    return {"comm_alg": "fullmesh"}


def _check_layout(communicator: str, layout: dict[str, Any]) -> None:
    only("the layout", layout, mc2_layout(A2, communicator), mc2_layout(A3, communicator))


def _is_sent(mask: Tensor) -> Tensor:
    """Return [BS, 1]. The card only counts the mask's true values, and sends that many leading tokens."""
    only("x_active_mask's rank", mask.dim(), 1)
    return torch.arange(len(mask), device=mask.device)[:, None] < mask.sum()


def _all_gather(x: Tensor, communicator: str, size: int) -> Tensor:
    """Gather `x` from all ranks into [size, ...]. A dry run's tensors have no values, so nothing is sent."""
    gathered = x.new_empty(size, *x.shape)
    if not x.is_meta:
        dist.all_gather(list(gathered), x.contiguous(), group=COMMUNICATORS[communicator])
    return gathered


def check_mc2(
    chip: str, num_ranks: int, hidden_size: int, num_experts: int, top_k: int, is_before_cann_9: bool = False
) -> None:
    limits = MC2_LIMITS[chip]
    remedy = "use another moe_dispatch"
    if chip == A2 and is_before_cann_9:
        allow("for MC2 on an A2 before CANN 9.0, the number of ranks", num_ranks, _OLD_A2_RANKS, remedy)
        allow(
            "for MC2 on an A2 before CANN 9.0, a rank's experts", num_experts // num_ranks, up_to(24), remedy
        )
    allow(f"for MC2 on an {chip}, the number of ranks", num_ranks, limits.num_ranks, remedy)
    allow(f"for MC2 on an {chip}, the hidden size", hidden_size, limits.hidden_sizes, remedy)
    expert_counts = range(num_ranks, limits.max_experts + 1, num_ranks)
    allow(f"for MC2 on an {chip}, the number of experts", num_experts, expert_counts, remedy)
    allow("for MC2, the number of experts per token", top_k, up_to(16), remedy)


def mc2_buffer_mib(
    chip: str, num_ranks: int, num_tokens: int, hidden_size: int, num_experts: int, top_k: int
) -> int:
    """Return the buffer size for `num_tokens` per rank. An A3 rejects a smaller one; an A2 may overrun it."""
    row_bytes = 2 * hidden_size  # int8 rows get the same room
    if chip == A3:  # where CANN's documentation and its source differ, this takes the larger
        dispatch_bytes = num_experts * round_up(round_up(row_bytes, 32) + 64, 512)
        combine_bytes = (top_k + 1) * round_up(row_bytes, 512)
        half = num_tokens * (dispatch_bytes + combine_bytes)
    else:
        max_rows = num_ranks * num_tokens * min(num_experts // num_ranks, top_k)
        half = max_rows * row_bytes + 2 * MIB
    return round_up(2 * half, MIB) // MIB  # calls alternate between the two halves
