"""MC2: each token goes straight to the ranks that hold its k experts, and the results come back.

Each of `ep` ranks has BS tokens and L consecutive experts. The definitions move more data than a card does,
because they use only collectives of fixed sizes.
"""

from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from nano_npu.operators.common import Unsupported, only, refuses_unsupported, rounded, uninitialised
from nano_npu.operators.routing import npu_moe_init_routing_v2

# The operators are given their communicator by name.
COMMUNICATORS: WeakValueDictionary[str, dist.ProcessGroup] = WeakValueDictionary()

_ASSIST_PER_ROW = 128  # the int32s that a card keeps for each row; one is enough here


@refuses_unsupported
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Unsupported = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Unsupported = None,
    elastic_info: Unsupported = None,
    performance_info: Unsupported = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: Unsupported = 0,
    shared_expert_num: Unsupported = 1,
    shared_expert_rank_num: Unsupported = 0,
    quant_mode: int = 0,
    global_bs: Unsupported = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
    zero_expert_num: Unsupported = 0,
    copy_expert_num: Unsupported = 0,
    const_expert_num: Unsupported = 0,
    y_dtype: Unsupported = None,
    x_dtype: Unsupported = None,
    scales_dtype: Unsupported = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A row for each choice of one of this rank's experts, sorted by expert, source rank and token.

    Returns (rows, their scales, assist, each expert's count, ep_counts, tp_counts, expand_scales). There is
    room for the most rows that can come, and those past the counts are unwritten. `quant_mode=2` makes them
    int8. `assist` and the last three are only for the combine.
    """
    _check_layout(group_ep, group_tp, tp_world_size, tp_rank_id, comm_alg)
    only("quant_mode", quant_mode, 0, 2)
    only("expert_token_nums_type", expert_token_nums_type, 0, 1)
    num_local = moe_expert_num // ep_world_size
    first = ep_rank_id * num_local
    max_rows = ep_world_size * len(x) * min(num_local, expert_ids.shape[1])

    ids = expert_ids.where(_is_sent(x_active_mask, expert_ids), -1)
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
    tp_counts = uninitialised(ep_counts, [tp_world_size])
    return rows, row_scales, assist, counts, ep_counts, tp_counts, uninitialised(row_scales, [max_rows])


@refuses_unsupported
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
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Unsupported = None,
    elastic_info: Unsupported = None,
    ori_x: Unsupported = None,
    const_expert_alpha_1: Unsupported = None,
    const_expert_alpha_2: Unsupported = None,
    const_expert_v: Unsupported = None,
    performance_info: Unsupported = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: Unsupported = 0,
    shared_expert_num: Unsupported = 1,
    shared_expert_rank_num: Unsupported = 0,
    global_bs: Unsupported = 0,
    comm_quant_mode: Unsupported = 0,
    comm_alg: str = "",
    zero_expert_num: Unsupported = 0,
    copy_expert_num: Unsupported = 0,
    const_expert_num: Unsupported = 0,
) -> Tensor:
    """out[t] = sum over j of expert_scales[t, j] * the row of that choice. A masked token's is unwritten."""
    _check_layout(group_ep, group_tp, tp_world_size, tp_rank_id, comm_alg)
    del tp_send_counts, expand_scales  # they hold something only in the layouts that are refused
    num_rows, hidden_size = expand_x.shape
    num_pairs = ep_world_size * expert_ids.numel()

    # Each row goes to its pair's place, and those past the counts to a spare place at the end.
    is_counted = torch.arange(num_rows, device=expand_x.device) < ep_send_counts[moe_expert_num - 1]
    destinations = assist_info_for_combine[:num_rows].long().where(is_counted, num_pairs)
    by_pair = expand_x.new_zeros(num_pairs + 1, hidden_size)
    by_pair = by_pair.index_copy_(0, destinations, expand_x)[:num_pairs]
    if not by_pair.is_meta:
        dist.all_reduce(by_pair, group=COMMUNICATORS[group_ep])

    rows = by_pair.view(ep_world_size, *expert_ids.shape, hidden_size)[ep_rank_id]  # [BS, k, H]
    out = rounded((rows.float() * expert_scales[..., None]).sum(1), expand_x.dtype)
    return out.where(_is_sent(x_active_mask, expert_ids), uninitialised(out, ()))


def _check_layout(group_ep: str, group_tp: str, tp_world_size: int, tp_rank_id: int, comm_alg: str) -> None:
    """Experts are whole, and every rank talks to every other."""
    only("group_tp", group_tp, "", group_ep)
    only("tp_world_size", tp_world_size, 0, 1)
    only("tp_rank_id", tp_rank_id, 0)
    only("comm_alg", comm_alg, "", "fullmesh")


def _is_sent(mask: Tensor | None, expert_ids: Tensor) -> Tensor:
    """[BS, 1]. The card only counts a mask's true values, and takes that many leading tokens."""
    tokens = torch.arange(len(expert_ids), device=expert_ids.device)[:, None]
    if mask is None:
        return tokens >= 0
    only("x_active_mask's rank", mask.dim(), 1)
    return tokens < mask.sum()


def _all_gather(x: Tensor, communicator: str, size: int) -> Tensor:
    """[size, ...]. A dry run's tensors have no values to send."""
    gathered = x.new_empty(size, *x.shape)
    if not x.is_meta:
        dist.all_gather(list(gathered), x.contiguous(), group=COMMUNICATORS[communicator])
    return gathered
