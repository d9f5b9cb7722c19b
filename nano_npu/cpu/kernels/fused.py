"""Ascend's fused operators, as plain kernels launched in turn. In a replay, a launch costs almost nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu.kernels.elementwise import (
    npu_dynamic_quant,
    npu_scatter_nd_update_,
    npu_swiglu,
    quantize_columns,
    rms_norm_in_float32,
)
from nano_npu.cpu.kernels.launch import (
    FLOATS,
    as_rows,
    converted,
    copy_rows,
    empty,
    is_dense,
    is_matrix,
    launch,
    widened,
)
from nano_npu.cpu.kernels.moe import DYNAMIC_QUANT


def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] | None = None,
    **others: Any,
) -> Any:
    if others or x1.dim() != 2 or output_mask not in (None, [True, False]):
        return None
    norm = rms_norm_in_float32(x1, x2, gamma, beta, epsilon)
    if norm is None:
        return None
    y, _, total = norm
    values, scale = npu_dynamic_quant(y)
    return values, None, converted(total, x1.dtype), scale, None


def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    *more: Any,
    epsilon: float = 1e-6,
    **others: Any,
) -> Any:
    if more or others or zero_points1 is None:
        return None
    norm = rms_norm_in_float32(x1, x2, gamma, beta, epsilon)
    if norm is None:
        return None
    y, _, total = norm
    values = quantize_columns(y, scales1, zero_points1, divides=True)
    if values is None:
        return None
    return values, None, converted(total, x1.dtype)


def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    **others: Any,
) -> Any:
    """The rows past `group_index` may hold anything, so they are simply computed too."""
    if others or not activate_left or quant_mode != DYNAMIC_QUANT:
        return None
    y = npu_swiglu(widened(x))
    if y is None:
        return None
    return npu_dynamic_quant(y)


def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **others: Any
) -> Any:
    # All is checked before the first launch, since the definition must find both tensors as they were.
    if more or others or query.dim() != 4 or query.dtype not in FLOATS or query.shape[3] % 2:
        return None
    _, num_tokens, _, size = query.shape
    cos_rows = as_rows(widened(cos))
    sin_rows = as_rows(widened(sin))
    if cos_rows is None or sin_rows is None or not cos.shape == sin.shape == (1, num_tokens, 1, size):
        return None
    if not all(
        x.numel() and is_dense(x, (1, num_tokens, x.shape[-2], size), query.dtype) for x in (query, key)
    ):
        return None

    for x in (query, key):
        wide = widened(x)
        rows = as_rows(wide)
        assert rows
        launch("rotary", num_tokens, rows.token_elements, x=rows, cos=cos_rows, sin=sin_rows, y=wide)
        if wide is not x:
            copy_rows(rows, x)
    return query, key


def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    **others: Any,
) -> Any:
    table = widened(cos_sin_cache)
    if others or any(mrope_section or ()) or not is_matrix(table):
        return None
    table_rows, size = table.shape
    if size % 2 or size > head_size:
        return None

    results = []
    for x in (query, key):
        rows = as_rows(widened(x).unflatten(1, (-1, head_size)))
        if rows is None or x.dim() != 2 or not is_dense(positions, (rows.num_tokens,), torch.int64):
            return None
        y = empty(x.shape)
        launch(
            "partial_rotary",
            rows.num_tokens,
            rows.token_elements,
            x=rows,
            positions=positions,
            table=table,
            table_rows=table_rows,
            pairs=size // 2,
            y=y,
        )
        results.append(converted(y, x.dtype))
    return tuple(results)


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
    **others: Any,
) -> Any:
    """The operator has no result, and None would say that the call is not covered, so this returns ()."""
    if others or cache_mode != "Norm":
        return None
    for cache, x in ((key_cache, key), (value_cache, value)):
        if not cache.is_contiguous():
            return None
        if npu_scatter_nd_update_(cache.flatten(0, 1), slot_mapping[:, None], x) is None:
            return None
    return ()
