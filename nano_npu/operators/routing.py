"""Mixture of experts: choose k experts for each of T tokens, sort the T*k pairs by expert, and sum back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nano_npu.operators.common import (
    Unsupported,
    only,
    refuses_unsupported,
    rounded,
    uninitialised,
    unwrapped,
    written,
)
from nano_npu.operators.matmul import npu_dynamic_quant


def _top_k(scores: Tensor, k: int) -> Tensor:
    """Best first; the lower index wins a tie."""
    if not 1 <= k <= scores.shape[-1]:
        raise ValueError(f"cannot choose {k} of {scores.shape[-1]}")
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Softmax, then top-k, with no renormalising. Returns (weights, expert ids, j * T + t for choice j)."""
    scores = x.float().softmax(-1)
    ids = _top_k(scores, k)
    weights = scores.gather(-1, ids)
    if finished is not None:
        ids = ids.masked_fill(finished[..., None], x.shape[-1])
    row_idx = torch.arange(ids.numel(), device=x.device).view(k, *x.shape[:-1]).movedim(0, -1)
    return rounded(weights, x.dtype), rounded(ids, torch.int32), rounded(row_idx, torch.int32)


@refuses_unsupported
def npu_moe_gating_top_k_softmax_v2(
    x: Tensor,
    *,
    k: int = 1,
    finished: Unsupported = None,
    renorm: int = 0,
    output_softmax: Unsupported = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `renorm=1` the softmax is over the k best alone, so they sum to one. Returns (weights, ids, -)."""
    only("renorm", renorm, 0, 1)
    logits = x.float()
    ids = _top_k(logits, k)
    weights = logits.softmax(-1).gather(-1, ids)
    if renorm:
        weights = weights / weights.sum(-1, keepdim=True)
    return rounded(weights, x.dtype), rounded(ids, torch.int32), logits.new_empty(0)


@refuses_unsupported
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Unsupported = None,
    tid2eid: Unsupported = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: Unsupported = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Top-k within the best `k_group` groups. Returns (weights, expert ids, all scores if `out_flag`).

    `bias` sways the choice but not the weights. Sigmoid weights (`norm_type=1`) are normalised; softmax ones
    are not. A group counts as its best expert, or with `group_select_mode=1` as its best two.
    """
    only("norm_type", norm_type, 0, 1)
    only("group_select_mode", group_select_mode, 0, 1)
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    groups = (scores if bias is None else scores + bias).unflatten(-1, (group_count, -1))
    best = _top_k(groups.topk(1 + group_select_mode).values.sum(-1), k_group)
    dropped = best.new_ones(groups.shape[:-1], dtype=torch.bool).scatter_(-1, best, False)
    ids = _top_k(groups.masked_fill(dropped[..., None], -torch.inf).flatten(-2), k)
    weights = scores.gather(-1, ids)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    scores = scores.contiguous() if out_flag else uninitialised(scores, scores.shape)
    return rounded(weights * routed_scaling_factor, x.dtype), rounded(ids, torch.int32), scores


@refuses_unsupported
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Unsupported = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: Unsupported = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = [],
    row_idx_type: int = 0,
    x_dtype: Unsupported = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One row of x for each (token, choice) pair, sorted by expert. Returns (rows, row_idx, counts, scales).

    Only the pairs whose expert is in the active range are written; they come first. `row_idx[t * k + j]` is a
    pair's row or -1, and `row_idx_type=1` is the inverse map. `quant_mode=1` quantises each row, after
    smoothing it by its expert's `scale`. `expert_capacity` belongs to `drop_pad_mode=1`, on the card too.
    """
    only("quant_mode", quant_mode, -1, 1)
    only("expert_tokens_num_type", expert_tokens_num_type, 0, 1, 2)
    only("row_idx_type", row_idx_type, 0, 1)
    if expert_num <= 0:
        raise NotImplementedError("npu_moe_init_routing_v2 is defined only with a positive expert_num")
    first, last = active_expert_range or (0, expert_num)
    num_active = last - first
    num_pairs = expert_idx.numel()
    num_rows = min(active_num, num_pairs) if active_num > 0 else num_pairs

    # No shape below depends on a value, so that a graph can hold this.
    experts = expert_idx.flatten().long() - first
    experts = experts.masked_fill((experts < 0) | (experts >= num_active), num_active)  # these sort last
    experts, pairs = experts.sort(stable=True)
    is_active = experts < num_active

    if row_idx_type == 1:
        row_idx = written(pairs.int(), is_active)
    else:
        sorted_rows = torch.arange(num_pairs, device=x.device).where(is_active, -1)
        row_idx = torch.empty_like(pairs).scatter_(0, pairs, sorted_rows).int()

    counts = experts.new_zeros(num_active + 1).scatter_add_(0, experts, torch.ones_like(experts))[:-1]
    if expert_tokens_num_type == 0:
        counts = counts.cumsum(0)
    elif expert_tokens_num_type == 2:
        counts = _counts_in_use(counts, first, expert_num)
    if not expert_tokens_num_flag:
        counts = uninitialised(counts, counts.shape)

    tokens = pairs[:num_rows] // expert_idx.shape[1]
    rows = x[tokens]
    if quant_mode == 1:
        row_experts = experts[:num_rows].clamp(max=num_active - 1)
        smooth_scales = None if scale is None else scale.expand(num_active, -1)[row_experts]
        rows, scales = npu_dynamic_quant(rows, smooth_scales=smooth_scales)
    elif scale is not None:
        scales = scale[tokens].float()
    else:
        scales = uninitialised(x, (num_rows,), torch.float32)
    is_active = is_active[:num_rows]
    return written(rows, is_active[:, None]), row_idx, counts, written(scales, is_active)


def _counts_in_use(counts: Tensor, first: int, expert_num: int) -> Tensor:
    """[expert_num, 2]: (expert, count) for each expert that has rows, and then zeros."""
    order = (counts == 0).int().argsort(stable=True)
    counts = counts[order]
    table = counts.new_zeros(expert_num, 2)
    table[: len(counts)] = torch.stack((order + first, counts), 1) * (counts > 0)[:, None]
    return table


@refuses_unsupported
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: Unsupported = False,
    restore_shape: Unsupported = None,
) -> Tensor:
    """out[t] = sum over j of probs[t, j] * rows[sorted_indices[t * k + j]], skipping weights of exactly 0."""
    weights = sorted_indices.new_ones(len(sorted_indices), 1) if probs is None else probs
    skipped = weights == 0
    indices = sorted_indices.reshape(weights.shape).masked_fill(skipped, 0)
    rows = permuted_tokens[unwrapped(indices, len(permuted_tokens))]
    rows = rows.float().masked_fill_(skipped[..., None], 0)  # 0 * NaN would be NaN
    return rounded((rows * weights[..., None]).sum(1), permuted_tokens.dtype)
