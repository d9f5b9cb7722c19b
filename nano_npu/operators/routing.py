"""Mixture of experts: choose k experts for each of T tokens, sort the T*k pairs by expert, and sum back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .common import Unsupported, check_indices, only, refuses_unsupported, rounded, uninitialised
from .matmul import npu_dynamic_quant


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
    ids, k = expert_idx.flatten().long(), expert_idx.shape[1]
    num_rows = min(active_num, len(ids)) if active_num > 0 else len(ids)
    rows = uninitialised(x, (num_rows, x.shape[1]), torch.int8 if quant_mode == 1 else x.dtype)
    scales = uninitialised(x, (num_rows,), torch.float32)
    row_idx = uninitialised(expert_idx, ids.shape, torch.int32)
    counts = uninitialised(ids, (expert_num, 2) if expert_tokens_num_type == 2 else (last - first,))
    if x.is_meta:
        return rows, row_idx, counts, scales

    pairs = ids.argsort(stable=True)
    pairs = pairs[(ids[pairs] >= first) & (ids[pairs] < last)]
    if row_idx_type:
        row_idx[: len(pairs)] = pairs
    else:
        row_idx.fill_(-1)[pairs] = torch.arange(len(pairs), dtype=torch.int32)

    experts = ids[pairs] - first
    if expert_tokens_num_flag:
        sizes = experts.bincount(minlength=last - first)
        if expert_tokens_num_type == 2:  # (expert, count) for those in use, then zeros
            used = sizes.nonzero()[:, 0]
            counts.zero_()[: len(used)] = torch.stack((used + first, sizes[used]), 1)
        else:
            counts = sizes if expert_tokens_num_type else sizes.cumsum(0)

    tokens = pairs[:num_rows] // k
    if quant_mode == 1:
        smooth = None if scale is None else scale.expand(last - first, -1)[experts[:num_rows]]
        rows[: len(tokens)], scales[: len(tokens)] = npu_dynamic_quant(x[tokens], smooth_scales=smooth)
    else:
        rows[: len(tokens)] = x[tokens]
        if scale is not None:
            scales[: len(tokens)] = scale[tokens]
    return rows, row_idx, counts, scales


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
    check_indices("npu_moe_token_unpermute: sorted_indices", indices, len(permuted_tokens))
    rows = permuted_tokens[indices].float().masked_fill_(skipped[..., None], 0)  # 0 * NaN would be NaN
    return rounded((rows * weights[..., None]).sum(1), permuted_tokens.dtype)
