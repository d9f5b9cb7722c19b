"""Ascend's fused operators, as plain kernels launched in turn. In a replay, a launch costs almost nothing."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nano_npu.cpu.kernels.elementwise import (
    npu_dynamic_quant,
    npu_swiglu,
    quantize_columns,
    rms_norm_in_float32,
)
from nano_npu.cpu.kernels.launch import converted, widened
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
