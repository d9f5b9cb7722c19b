"""Norms, rope, SwiGLU, cache writes, quantising and sampling. One item of work is one token's row.

Ascend's fused operators are plain kernels launched one after another. In a replay a launch is almost free.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32, int8, int32, int64

from nano_npu.cpu import native
from nano_npu.cpu.kernels.launch import (
    FORMATS,
    INDICES,
    converted,
    copy_rows,
    dense,
    empty,
    float_rows,
    launch,
    matrix,
    require,
    rows_of,
    widened,
)
from nano_npu.operators.limits import FLOAT_DTYPES

# Norms and SwiGLU


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    y, rstd, _ = _rms_norm(input, None, gamma, None, epsilon)
    return converted(y, input.dtype), rstd


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    y, rstd, total = _rms_norm(x1, x2, gamma, None, epsilon)
    return converted(y, x1.dtype), rstd, total


def _rms_norm(x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Any:
    """Return y in float32, 1 / rms, and x + residual in x's dtype."""
    shape = x.shape
    rows = float_rows(x)
    y = empty(shape)
    rstd = empty((*shape[:-1], 1))
    total = None if residual is None else empty(shape)
    launch(
        "rms_norm",
        rows.num_tokens,
        rows.token_elements,
        x=rows,
        residual=dense(residual, shape),
        gamma=dense(gamma, shape[-1:]),
        beta=dense(beta, shape[-1:]),
        y=y,
        rstd=rstd,
        total=total,
        epsilon=float(epsilon),
    )
    return y, rstd, None if total is None else converted(total, x.dtype)


def npu_swiglu(input: Tensor) -> Tensor:
    x = matrix(input if input.is_contiguous() else widened(input), *FLOAT_DTYPES)  # widening makes it dense
    num_tokens, width = x.shape
    require(width % 2 == 0)
    y = empty((num_tokens, width // 2), x.dtype)
    launch("swiglu", num_tokens, width, x=x, y=y, format=FORMATS[x.dtype], width=width // 2)
    return converted(y, input.dtype)


# Rope


def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor) -> Tensor:
    return converted(_rotate(input, r1, r2, empty(input.shape)), input.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, y: Tensor) -> Tensor:
    shape = x.shape
    require(len(shape) > 2, shape[-1] % 2 == 0)
    require(cos.shape == sin.shape == (*shape[:-2], 1, shape[-1]))  # all heads rotate by the same angles
    return _launch_rotary(x, cos, sin, None, shape[-1] // 2, y)


def _launch_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, pairs: int, y: Tensor
) -> Tensor:
    rows = float_rows(x)
    cosines = float_rows(cos)
    launch(
        "rotary",
        rows.num_tokens,
        rows.token_elements,
        x=rows,
        cos=cosines,
        sin=float_rows(sin),
        positions=dense(positions, (rows.num_tokens,), int64),
        table_rows=cosines.num_tokens,
        pairs=pairs,
        y=y,
    )
    return y


def npu_apply_rotary_pos_emb(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    # Check the key before the query is overwritten, since the definition must find both unchanged.
    require(query.is_contiguous(), key.numel())
    dense(key, (*query.shape[:-2], key.shape[-2], query.shape[-1]), query.dtype)
    for x in (query, key):
        wide = widened(x)
        _rotate(wide, cos, sin, wide)
        if wide is not x:
            copy_rows(rows_of(wide), x)
    return query, key


def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int],
) -> Any:
    table = matrix(cos_sin_cache)
    size = table.shape[1]
    require(not any(mrope_section), size % 2 == 0, size <= head_size)
    cos, sin = table.chunk(2, dim=1)

    def rotate(x: Tensor) -> Tensor:
        y = _launch_rotary(x.unflatten(1, (-1, head_size)), cos, sin, positions, size // 2, empty(x.shape))
        return converted(y, x.dtype)

    return rotate(query), rotate(key)


# Cache writes


def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    require(updates.dim() in (2, 3))
    rows = float_rows(updates)
    launch(
        "scatter",
        rows.num_tokens,
        rows.token_elements,
        updates=rows,
        cache=dense(input, input.shape[:1] + updates.shape[1:], *FLOAT_DTYPES),
        format=FORMATS[input.dtype],
        slots=input.shape[0],
        indices=dense(indices, (rows.num_tokens, 1), *INDICES),
        index_width=indices.itemsize,
        # Saturate, so that a 16-bit cache does not make a float32 model overflow.
        limit=torch.inf if updates.dtype is input.dtype else torch.finfo(input.dtype).max,
    )
    return input


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    """If the values have no kernel, the definition writes the keys again, which does no harm."""
    require(cache_mode == "Norm", key_cache.is_contiguous(), value_cache.is_contiguous())
    npu_scatter_nd_update_(key_cache.flatten(0, 1), slot_mapping[:, None], key)
    npu_scatter_nd_update_(value_cache.flatten(0, 1), slot_mapping[:, None], value)


# Quantising


def npu_dynamic_quant(input: Tensor) -> Any:
    scales = empty(input.shape[:1])
    return _quantize(input, scales), scales


def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Tensor:
    require(axis in (-1, 1), dtype is torch.qint8)
    return _quantize(input, None, scales, widened(zero_points), div_mode)


def _quantize(
    x: Tensor,
    scales: Tensor | None,
    factors: Tensor | None = None,
    zeros: Tensor | None = None,
    divides: bool = False,
) -> Tensor:
    """Quantise each row and write its scale to `scales`, or else each column by a factor and a zero point."""
    x = matrix(x)
    num_tokens, width = x.shape
    y = empty(x.shape, int8)
    launch(
        "quantize",
        num_tokens,
        width,
        x=x,
        y=y,
        width=width,
        scales=scales,
        factors=dense(factors, (width,)),
        zeros=dense(zeros, (width,), float32, int32),
        divides=divides,
        integer_zeros=zeros is not None and zeros.dtype is int32,
    )
    return y


def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Any = None,
) -> Any:
    require(output_mask in (None, [True, False]))
    y, _, total = _rms_norm(x1, x2, gamma, beta, epsilon)
    values, scale = npu_dynamic_quant(y)
    return values, None, total, scale, None


def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor,
    beta: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
) -> Any:
    y, _, total = _rms_norm(x1, x2, gamma, beta, epsilon)
    return npu_quantize(y, scales1, zero_points1, torch.qint8), None, total


def npu_dequant_swiglu_quant(
    x: Tensor, *, group_index: Tensor | None = None, activate_left: bool = False, quant_mode: int = 0
) -> Any:
    """The rows past `group_index` may hold anything, so they are simply computed too."""
    require(activate_left, quant_mode == 1)
    return npu_dynamic_quant(npu_swiglu(widened(x)))


# Sampling


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    x = matrix(logits)
    num_rows, width = x.shape
    p = dense(p, (num_rows,))
    k = dense(k, (num_rows,), int32)
    y = empty(x.shape)
    launch("top_k_top_p", num_rows, width, x=x, p=p, k=k, y=y, width=width)
    return converted(y, logits.dtype)


def gumbel(seeds: Sequence[int], width: int) -> Tensor:
    require(seeds, width)
    noise = empty((len(seeds), width))
    launch("gumbel", len(seeds), width, seeds=array("q", seeds), noise=noise, width=width)
    return noise


def argmax(x: Tensor) -> Any:
    require(x.dim() == 2, x.dtype is float32)
    stride = rows_of(x).token_stride
    num_rows, width = x.shape
    values = empty((num_rows,))
    indices = empty((num_rows,), int64)
    row_cost = width // native.loaded().lanes + 1  # one comparison for each vector
    launch("argmax", num_rows, row_cost, x=x, stride=stride, width=width, values=values, indices=indices)
    return values, indices
