"""Mixtures of experts: choosing experts, sorting the choices into rows, and summing the rows back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu.kernels.elementwise import npu_dynamic_quant
from nano_npu.cpu.kernels.launch import (
    FLOATS,
    converted,
    empty,
    is_dense,
    is_dense_or_none,
    is_matrix,
    launch,
    launch_once,
    uninitialised,
    widened,
)

MAX_EXPERTS = 4096  # the kernels work on the stack
NORM_SOFTMAX = 0  # values of norm_type
NORM_SIGMOID = 1
NO_QUANT = -1  # values of quant_mode
DYNAMIC_QUANT = 1
TOKENS_AS_COUNTS = 1  # a value of expert_tokens_num_type


def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> Any:
    if finished is not None:
        return None
    return _softmax_top_k(x, k, normalize=False)


def npu_moe_gating_top_k_softmax_v2(x: Tensor, *, k: int = 1, renorm: int = 0, **others: Any) -> Any:
    if others or renorm not in (0, 1):
        return None
    choices = _softmax_top_k(x, k, normalize=bool(renorm))
    if choices is None:
        return None
    topk_weights, topk_ids, _ = choices
    return topk_weights, topk_ids, empty((0,))


def _softmax_top_k(x: Tensor, k: int, normalize: bool) -> Any:
    logits = widened(x)
    if not is_matrix(logits):
        return None
    num_tokens, num_experts = x.shape
    if not 1 <= k <= num_experts <= MAX_EXPERTS:
        return None
    topk_weights = empty((num_tokens, k))
    topk_ids = empty((num_tokens, k), torch.int32)
    row_idx = empty((num_tokens, k), torch.int32)
    launch(
        "gating",
        num_tokens,
        num_experts,
        x=logits,
        bias=None,
        tokens=num_tokens,
        experts=num_experts,
        k=k,
        weights=topk_weights,
        ids=topk_ids,
        row_idx=row_idx,
        sigmoid=False,
        normalize=normalize,
        groups=1,
        top_groups=1,
        best_per_group=1,
        gain=1.0,
        epsilon=0.0,
    )
    return converted(topk_weights, x.dtype), topk_ids, row_idx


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
    **others: Any,
) -> Any:
    logits = widened(x)
    if others or not is_matrix(logits) or norm_type not in (NORM_SOFTMAX, NORM_SIGMOID):
        return None
    num_tokens, num_experts = x.shape
    bias = widened(bias)
    if not is_dense_or_none(bias, (num_experts,)) or not 1 <= k <= num_experts <= MAX_EXPERTS:
        return None
    if not 1 <= k_group <= group_count or num_experts % group_count:
        return None
    best_per_group = 1 + group_select_mode  # a group is judged by its best expert, or by its best two
    if best_per_group not in (1, 2) or best_per_group > num_experts // group_count:
        return None
    topk_weights = empty((num_tokens, k))
    topk_ids = empty((num_tokens, k), torch.int32)
    launch(
        "gating",
        num_tokens,
        num_experts,
        x=logits,
        bias=bias,
        tokens=num_tokens,
        experts=num_experts,
        k=k,
        weights=topk_weights,
        ids=topk_ids,
        row_idx=None,
        sigmoid=norm_type == NORM_SIGMOID,
        normalize=norm_type == NORM_SIGMOID,
        groups=group_count,
        top_groups=k_group,
        best_per_group=best_per_group,
        gain=float(routed_scaling_factor),
        epsilon=float(eps),
    )
    return converted(topk_weights, x.dtype), topk_ids, uninitialised(x.shape, torch.float32)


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
    active_expert_range: Sequence[int] = (),
    **others: Any,
) -> Any:
    if others or scale is not None or quant_mode not in (NO_QUANT, DYNAMIC_QUANT):
        return None
    if not expert_tokens_num_flag or expert_tokens_num_type != TOKENS_AS_COUNTS:
        return None
    if x.dtype not in FLOATS or not is_matrix(x, x.dtype) or not is_matrix(expert_idx, torch.int32):
        return None
    num_tokens, k = expert_idx.shape
    num_choices = num_tokens * k
    drops_choices = 0 < active_num < num_choices
    if num_tokens != len(x) or drops_choices:
        return None
    first_expert, end_expert = active_expert_range or (0, expert_num)
    if not 0 <= first_expert < end_expert <= expert_num <= MAX_EXPERTS:
        return None

    num_experts = end_expert - first_expert
    row_indices = empty((num_choices,), torch.int32)
    counts = empty((num_experts,), torch.int64)
    launch_once(
        "sort_choices",
        ids=expert_idx,
        choices=num_choices,
        first_expert=first_expert,
        experts=num_experts,
        row_indices=row_indices,
        counts=counts,
    )
    if quant_mode == DYNAMIC_QUANT:
        quantized, token_scales = npu_dynamic_quant(x)
        rows = _permute(quantized, row_indices, k)
        row_scales = _permute(token_scales, row_indices, k)
    else:
        rows = _permute(x, row_indices, k)
        row_scales = uninitialised((num_choices,), torch.float32)
    return rows, row_indices, counts, row_scales


def _permute(x: Tensor, row_indices: Tensor, k: int) -> Tensor:
    """Copies each token to the rows of its k choices. The rows of other ranks' experts stay unwritten."""
    num_tokens = len(x)
    row_size = x.nbytes // num_tokens
    rows = uninitialised((num_tokens * k, *x.shape[1:]), x.dtype)
    launch("permute", num_tokens, row_size, x=x, rows=rows, row_indices=row_indices, k=k, row_size=row_size)
    return rows


def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, *more: Any, **others: Any
) -> Any:
    if more or others or probs is None:
        return None
    rows = widened(permuted_tokens)
    topk_weights = widened(probs)
    if not is_matrix(rows) or not is_matrix(topk_weights):
        return None
    num_tokens, k = topk_weights.shape
    if not is_dense(sorted_indices, (num_tokens * k,), torch.int32):
        return None
    num_rows, width = rows.shape
    y = empty((num_tokens, width))
    launch(
        "unpermute",
        num_tokens,
        k * width,
        rows=rows,
        weights=topk_weights,
        row_indices=sorted_indices,
        y=y,
        count=num_rows,
        k=k,
        width=width,
    )
    return converted(y, permuted_tokens.dtype)
