"""Mixture of experts: choose k experts for each of T tokens, sort the T*k pairs by expert, and sum back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32, int8, int32

from nano_npu.operators.common import (
    ANY,
    Call,
    limits_of,
    only,
    operator,
    rounded,
    uninitialised,
    unwrapped,
    written,
)
from nano_npu.operators.limits import FLOAT_DTYPES, allow, up_to
from nano_npu.operators.quantizing import npu_dynamic_quant


def _top_k(scores: Tensor, k: int) -> Tensor:
    """Return the indices of the k best scores, best first. The lower index wins a tie."""
    if not 1 <= k <= scores.shape[-1]:
        raise ValueError(f"cannot choose {k} of {scores.shape[-1]}")
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


@operator()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Take a softmax and then the top k, without renormalising. Returns (weights, expert ids, j * T + t)."""
    only("finished", finished, None)
    weights, ids, _ = npu_moe_gating_top_k_softmax_v2(x, k=k)
    row_idx = torch.arange(ids.numel(), device=x.device).view(k, -1).T  # of token t's choice j
    return weights, ids, rounded(row_idx, int32)


def _softmax_then_divide(ops: Any, x: Tensor, *, k: int, renorm: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, ids, _ = ops.npu_moe_gating_top_k_softmax(x, None, k)
    if renorm:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, ids, x.new_empty(0)


@operator(since_cann="9.0", older=_softmax_then_divide)
def npu_moe_gating_top_k_softmax_v2(
    x: Tensor, *, k: int = 1, renorm: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Take a softmax and the top k. `renorm=1` makes the weights sum to 1. Returns (weights, ids, -)."""
    only("renorm", renorm, 0, 1)
    logits = x.float()
    ids = _top_k(logits, k)
    weights = logits.softmax(-1).gather(-1, ids)
    if renorm:
        weights = weights / weights.sum(-1, keepdim=True)
    return rounded(weights, x.dtype), rounded(ids, int32), logits.new_empty(0)


@limits_of(npu_moe_gating_top_k_softmax)
@limits_of(npu_moe_gating_top_k_softmax_v2)
def _(call: Call) -> None:
    x = call.tensor("x", FLOAT_DTYPES, ANY, ANY)
    call.allow("k", up_to(min(1024, x.shape[1])))


@operator()
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Take the top k experts within the best `k_group` groups. Returns (weights, expert ids, -).

    `bias` changes the choice but not the weights. Sigmoid weights (`norm_type=1`) are normalised; softmax
    weights are not. A group's score is its best expert's, or with `group_select_mode=1` the sum of its best
    two.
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
    return (
        rounded(weights * routed_scaling_factor, x.dtype),
        rounded(ids, int32),
        uninitialised(scores, x.shape),
    )


@limits_of(npu_moe_gating_top_k)
def _(call: Call) -> None:
    x = call.tensor("x", FLOAT_DTYPES, ANY, up_to(2048))
    experts = x.shape[1]
    call.tensor("bias", [x.dtype], experts, optional=True)
    allow("the number of experts / group_count", experts / call.group_count, range(3, 2049))
    call.allow("k_group", up_to(call.group_count))
    call.allow("k", up_to(experts // call.group_count * call.k_group))


@operator()
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = [],
    row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Copy a row of x for each (token, choice) pair, sorted by expert.

    Only the pairs whose expert is in the active range are written, and they come first. `row_idx[t * k + j]`
    is a pair's row or -1; `row_idx_type=1` gives the inverse map. `quant_mode=1` quantises each row. If x is
    int8 already, `scale` has each token's scale. Returns (rows, row_idx, counts, scales).
    """
    only("quant_mode", quant_mode, -1, 1)
    only("a smoothing scale", quant_mode == 1 and scale is not None, False)
    only("the counts' flag and type", (expert_tokens_num_flag, expert_tokens_num_type), (True, 1))
    only("row_idx_type", row_idx_type, 0, 1)
    first, last = active_expert_range or (0, expert_num)
    num_active = last - first
    num_pairs = expert_idx.numel()
    num_rows = min(active_num, num_pairs) if active_num > 0 else num_pairs

    # No shape below depends on a value, so that a graph can capture this.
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

    tokens = pairs[:num_rows] // expert_idx.shape[1]
    rows = x[tokens]
    if quant_mode == 1:
        rows, scales = npu_dynamic_quant(rows)
    elif scale is not None:
        scales = scale[tokens].float()
    else:
        scales = uninitialised(x, (num_rows,), float32)
    is_active = is_active[:num_rows]
    return written(rows, is_active[:, None]), row_idx, counts, written(scales, is_active)


@limits_of(npu_moe_init_routing_v2)
def _(call: Call) -> None:
    x = call.tensor("x", (*FLOAT_DTYPES, int8), ANY, ANY)
    call.tensor("expert_idx", [int32], len(x), ANY)
    call.allow("expert_num", up_to(10240))
    quant_mode = call.keywords.get("quant_mode")
    allow("quant_mode", quant_mode, [-1, 1], "always pass it: its default differs by version")
    call.allow("expert_tokens_num_type", [1])
    call.allow("expert_tokens_num_flag", [True])
    active = call.active_expert_range
    allow("the length of active_expert_range", len(active), [2], "torch_npu caches its first default")
    allow("active_expert_range[0]", active[0], range(call.expert_num))
    allow("active_expert_range[1]", active[1], range(active[0] + 1, call.expert_num + 1))
    call.values("expert_idx", range(call.expert_num))


@operator()
def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    """Return, for each token t, the sum over j of probs[t, j] * rows[sorted_indices[t * k + j]].

    A weight of exactly 0 is skipped, so its row and its index may hold anything.
    """
    skipped = probs == 0
    indices = sorted_indices.reshape(probs.shape).masked_fill(skipped, 0)
    rows = permuted_tokens[unwrapped(indices, len(permuted_tokens))]
    rows = rows.float().masked_fill_(skipped[..., None], 0)  # 0 * NaN would be NaN
    return rounded((rows * probs[..., None]).sum(1), permuted_tokens.dtype)


@limits_of(npu_moe_token_unpermute)
def _(call: Call) -> None:
    rows = call.tensor("permuted_tokens", FLOAT_DTYPES, ANY, ANY)
    probs = call.tensor("probs", FLOAT_DTYPES, ANY, up_to(512))
    call.tensor("sorted_indices", [int32], probs.numel())
    call.values("sorted_indices", range(len(rows)))
