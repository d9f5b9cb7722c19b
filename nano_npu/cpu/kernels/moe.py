"""Mixtures of experts: choosing experts, sorting the choices into rows, and summing the rows back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, float32, int32, int64

from nano_npu.cpu.kernels.elementwise import npu_dynamic_quant
from nano_npu.cpu.kernels.launch import (
    converted,
    dense,
    empty,
    launch,
    launch_once,
    matrix,
    require,
    unwritten,
)
from nano_npu.operators.limits import FLOAT_DTYPES

MAX_EXPERTS = 4096  # the kernels work on the stack


def npu_moe_gating_top_k_softmax(x: Tensor, finished: None = None, k: int = 1) -> Any:
    require(finished is None)
    row_idx = empty((len(x), k), int32)
    return *_gating(x, k, row_idx=row_idx), row_idx


def npu_moe_gating_top_k_softmax_v2(x: Tensor, *, k: int = 1, renorm: int = 0) -> Any:
    require(renorm in (0, 1))
    return *_gating(x, k, normalize=renorm), empty((0,))


def npu_moe_gating_top_k(x: Tensor, k: int, *, norm_type: int = 0, eps: float = 1e-20, **options: Any) -> Any:
    require(norm_type in (0, 1))  # 1 is a sigmoid, whose weights are always normalised
    return *_gating(x, k, norm_type, norm_type, eps=eps, **options), unwritten(x.shape, float32)


def _gating(
    x: Tensor,
    k: int,
    sigmoid: int = 0,
    normalize: int = 0,
    row_idx: Tensor | None = None,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return the weights and the ids of each token's k experts."""
    logits = matrix(x)
    num_tokens, num_experts = x.shape
    require(1 <= k <= num_experts <= MAX_EXPERTS, 1 <= k_group <= group_count)
    group_size, remainder = divmod(num_experts, group_count)
    require(remainder == 0, 0 <= group_select_mode < min(2, group_size))
    topk_weights = empty((num_tokens, k))
    topk_ids = empty((num_tokens, k), int32)
    launch(
        "gating",
        num_tokens,
        num_experts,
        x=logits,
        bias=dense(bias, (num_experts,)),
        tokens=num_tokens,
        experts=num_experts,
        k=k,
        weights=topk_weights,
        ids=topk_ids,
        row_idx=row_idx,
        sigmoid=sigmoid,
        normalize=normalize,
        groups=group_count,
        top_groups=k_group,
        best_per_group=1 + group_select_mode,  # a group's score is that of its best expert, or its best two
        gain=float(routed_scaling_factor),
        epsilon=float(eps),
    )
    return converted(topk_weights, x.dtype), topk_ids


def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    active_num: int = -1,
    expert_num: int = -1,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    **others: Any,
) -> Any:
    require(others == {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True})  # it gives counts
    matrix(x, *FLOAT_DTYPES)
    num_tokens, k = matrix(expert_idx, int32).shape
    num_choices = num_tokens * k
    require(scale is None, quant_mode in (-1, 1), num_tokens == len(x), not 0 < active_num < num_choices)
    first_expert, end_expert = active_expert_range or (0, expert_num)
    require(0 <= first_expert < end_expert <= expert_num <= MAX_EXPERTS)

    row_indices = empty((num_choices,), int32)
    counts = empty((end_expert - first_expert,), int64)
    launch_once(
        "sort_choices",
        ids=expert_idx,
        choices=num_choices,
        first_expert=first_expert,
        experts=len(counts),
        row_indices=row_indices,
        counts=counts,
    )

    def permuted(x: Tensor) -> Tensor:
        """Copy each token to the rows of its k choices. The rows of other ranks' experts stay unwritten."""
        size = x.nbytes // num_tokens
        rows = unwritten((num_choices, *x.shape[1:]), x.dtype)
        launch("permute", num_tokens, size, x=x, rows=rows, row_indices=row_indices, k=k, row_size=size)
        return rows

    if quant_mode == -1:
        return permuted(x), row_indices, counts, unwritten((num_choices,), float32)
    quantized, token_scales = npu_dynamic_quant(x)
    return permuted(quantized), row_indices, counts, permuted(token_scales)


def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    rows = matrix(permuted_tokens)
    topk_weights = matrix(probs)
    num_tokens, k = probs.shape
    num_rows, width = rows.shape
    y = empty((num_tokens, width))
    launch(
        "unpermute",
        num_tokens,
        k * width,
        rows=rows,
        weights=topk_weights,
        row_indices=dense(sorted_indices, (num_tokens * k,), int32),
        y=y,
        count=num_rows,
        k=k,
        width=width,
    )
    return converted(y, permuted_tokens.dtype)
