"""Norms, rope, the activation, cache writes and quantising. An item of work is a token."""

from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu.kernels.launch import (
    FLOATS,
    FORMATS,
    as_rows,
    converted,
    empty,
    is_dense,
    is_dense_or_none,
    is_matrix,
    launch,
    widened,
)


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    norm = rms_norm_in_float32(input, None, gamma, None, epsilon)
    if norm is None:
        return None
    y, rstd, _ = norm
    return converted(y, input.dtype), rstd


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    norm = rms_norm_in_float32(x1, x2, gamma, None, epsilon)
    if norm is None:
        return None
    y, rstd, total = norm
    return converted(y, x1.dtype), rstd, converted(total, x1.dtype)


def rms_norm_in_float32(
    x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> Any:
    """(y, 1 / rms, x + residual), before any rounding."""
    shape = x.shape
    rows = as_rows(widened(x))
    residual = widened(residual)
    gamma = widened(gamma)
    beta = widened(beta)
    if rows is None or not is_dense_or_none(residual, shape):
        return None
    if not is_dense(gamma, shape[-1:]) or not is_dense_or_none(beta, shape[-1:]):
        return None
    y = empty(shape)
    rstd = empty((*shape[:-1], 1))
    total = None if residual is None else empty(shape)
    launch(
        "rms_norm",
        rows.num_tokens,
        rows.token_elements,
        x=rows,
        residual=residual,
        gamma=gamma,
        beta=beta,
        y=y,
        rstd=rstd,
        total=total,
        epsilon=float(epsilon),
    )
    return y, rstd, total


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None
) -> Any:
    shape = input.shape
    if rotary_mode != "half" or rotate is not None or len(shape) < 3 or shape[-1] % 2:
        return None
    one_head = (*shape[:-2], 1, shape[-1])  # all heads turn by the same angles
    if r1.shape != one_head or r2.shape != one_head:
        return None
    x = as_rows(widened(input))
    cos = as_rows(widened(r1))
    sin = as_rows(widened(r2))
    if x is None or cos is None or sin is None:
        return None
    y = empty(shape)
    launch("rotary", x.num_tokens, x.token_elements, x=x, cos=cos, sin=sin, y=y)
    return converted(y, input.dtype)


def npu_swiglu(input: Tensor, dim: int = -1) -> Any:
    x = input if input.is_contiguous() else widened(input)  # which also makes it dense
    if dim != -1 or x.dtype not in FLOATS or not is_matrix(x, x.dtype) or x.shape[1] % 2:
        return None
    num_tokens, width = x.shape
    y = empty((num_tokens, width // 2), x.dtype)
    launch("swiglu", num_tokens, width, x=x, y=y, format=FORMATS[x.dtype], width=width // 2)
    return converted(y, input.dtype)


def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Any:
    rows = as_rows(widened(updates))
    if rows is None or updates.dim() not in (2, 3) or input.dtype not in FLOATS:
        return None
    if indices.dtype not in (torch.int32, torch.int64):
        return None
    if not is_dense(indices, (rows.num_tokens, 1), indices.dtype):
        return None
    if not is_dense(input, input.shape[:1] + updates.shape[1:], input.dtype):
        return None
    # A 16-bit cache must not make a float32 model overflow.
    limit = torch.inf if updates.dtype is input.dtype else torch.finfo(input.dtype).max
    launch(
        "scatter",
        rows.num_tokens,
        rows.token_elements,
        updates=rows,
        cache=input,
        format=FORMATS[input.dtype],
        slots=input.shape[0],
        indices=indices,
        index_width=indices.itemsize,
        limit=limit,
    )
    return input


def npu_dynamic_quant(input: Tensor, **others: Any) -> Any:
    x = widened(input)
    if others or not is_matrix(x):
        return None
    scales = empty((len(x),))
    return _quantize(x, scales=scales), scales


def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Any, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Any:
    if div_mode or axis == -2 or dtype not in (torch.qint8, torch.int8) or zero_points is None:
        return None
    return quantize_columns(input, scales, zero_points, divides=False)


def quantize_columns(x: Tensor, factors: Tensor, zeros: Tensor, divides: bool) -> Tensor | None:
    """int8, by a factor and a zero point for each column."""
    x = widened(x)
    factors = widened(factors)
    zeros = widened(zeros)
    if not is_matrix(x) or not is_dense(factors, x.shape[1:]):
        return None
    if zeros.dtype not in (torch.float32, torch.int32) or not is_dense(zeros, x.shape[1:], zeros.dtype):
        return None
    return _quantize(x, factors=factors, zeros=zeros, divides=divides)


def _quantize(
    x: Tensor,
    scales: Tensor | None = None,
    factors: Tensor | None = None,
    zeros: Tensor | None = None,
    divides: bool = False,
) -> Tensor:
    num_tokens, width = x.shape
    y = empty(x.shape, torch.int8)
    launch(
        "quantize",
        num_tokens,
        width,
        x=x,
        y=y,
        width=width,
        scales=scales,
        factors=factors,
        zeros=zeros,
        divides=divides,
        integer_zeros=zeros is not None and zeros.dtype is torch.int32,
    )
    return y
