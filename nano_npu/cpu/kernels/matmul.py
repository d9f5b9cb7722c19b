"""Matmuls with packed weights: floats, int8 or int4, and one matrix or a stack of experts."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64

from nano_npu.cpu import native
from nano_npu.cpu.kernels.launch import (
    FORMATS,
    converted,
    dense,
    empty,
    launch,
    launch_once,
    require,
    unwritten,
    widened,
)
from nano_npu.cpu.packing import INT4, PANELS_PER_ITEM, Packed, PackedScales
from nano_npu.cpu.recording import stream
from nano_npu.operators.limits import FLOAT_DTYPES, round_up

KERNELS = {
    float32: "matmul_float32",
    float16: "matmul_float16",
    bfloat16: "matmul_bfloat16",
    int8: "matmul_int8",
}
GROUP_KERNELS = {int8: "matmul_int8_groups", INT4: "matmul_int4_groups"}  # for scales per group of k
MAX_INTEGER_K = 2**17 - 1  # products of int8 that an int32 can sum
BLOCK_BYTES = 2**18  # of x, which stay in a core's cache while the weights are read
MIN_BLOCK_ROWS = 48  # with fewer, the weights are read from memory too often
MAX_BLOCK_ROWS = 192
FEW_ROWS = 2  # up to this many, a product is limited by memory; see C's `multiply_few`
GROUP_WORDS = 3  # in the struct Group: an expert, its first row and its number of rows


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    require(getattr(weight, "transposed", False))
    return _matmul(x, weight, x.dtype, bias)


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Any,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: None = None,
    quant_offset: None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
) -> Tensor:
    require(quant_scale is None, quant_offset is None)
    return _matmul(x, weight, x.dtype, bias, antiquant_scale, antiquant_offset, antiquant_group_size)


def npu_quant_matmul(
    x1: Tensor,
    x2: Any,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Any = None,
) -> Tensor:
    require(x1.dtype is int8)
    return _matmul(x1, x2, output_dtype, bias, scale, token_scale=pertoken_scale)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Any],
    *,
    group_list: Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    output_dtype: Any = None,
    **lists: Any,
) -> list[Tensor]:
    (rows,) = x
    (stack,) = weight
    require(isinstance(stack, Packed), len(stack.shape) == 3)
    require(split_item == 2, group_type == 0, group_list_type in (0, 1))
    terms = {name: tensor for name, tensors in lists.items() for tensor in tensors or ()}
    bias = terms.pop("bias", None)
    offset = token_scale = None
    if rows.dtype is int8:
        scale = terms.pop("scale", None)
        token_scale = terms.pop("per_token_scale", None)
    else:
        scale = terms.pop("antiquant_scale", None)
        offset = terms.pop("antiquant_offset", None)
    require(not terms, len(rows))
    has_groups = scale is not None and scale.dim() == 3  # [E, G, N]
    group_size = stack.shape[1] // scale.shape[1] if has_groups else 0

    # A Group for each expert that has rows, and then empty ones. A graph cannot know how many have rows.
    num_experts = stack.shape[0]
    groups = empty((min(num_experts, len(rows)), GROUP_WORDS), int64)
    launch_once(
        "find_groups",
        group_list=dense(group_list, (num_experts,), int64),
        experts=num_experts,
        are_counts=group_list_type,
        groups=groups,
        m=len(rows),
    )
    return [
        _matmul(rows, stack, output_dtype or rows.dtype, bias, scale, offset, group_size, token_scale, groups)
    ]


def _matmul(
    x: Tensor,
    weight: Packed,
    dtype: Any,
    bias: Tensor | None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    group_size: int = 0,
    token_scale: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """Return (x [M, K] @ (weight [K, N] + offset)) * scale * token_scale + bias, rounded to `dtype`.

    An int32 bias is added before the scales. With a `group_size`, scale and offset have a row for each group
    of inputs. With a stack of experts, `groups` says which rows of x belong to each expert.
    """
    require(isinstance(weight, Packed), dtype in FLOAT_DTYPES, x.dim() == 2, x.numel())
    require(len(weight.shape) == (2 if groups is None else 3))
    is_quantized = weight.dtype in GROUP_KERNELS
    require(is_quantized == (scale is not None), not is_quantized or weight.k <= MAX_INTEGER_K)
    require(is_quantized or offset is None)
    terms = _column_terms(weight, x.dtype, bias, scale, offset, group_size)
    group_size = terms["group_size"]

    m = len(x)
    has_bfloat16_pairs = x.dtype is weight.dtype is bfloat16 and weight.k % 2 == 0 and x.is_contiguous()
    if has_bfloat16_pairs and native.loaded().has_bfloat16_dot:
        kernel = "matmul_bfloat16_dot"
        x = dense(x, (m, weight.k), bfloat16)
    else:
        kernel = (GROUP_KERNELS if group_size else KERNELS)[weight.dtype]
        x = dense(widened(x), (m, weight.k), float32, int8 if kernel == "matmul_int8" else float32)
    if not is_quantized:
        return _launch_product(kernel, x, weight, terms, groups, dtype)

    lost = empty(x.shape) if weight.exact and x.dtype is float32 else None
    x = _to_integer_rows(x, dense(token_scale, (m,)), group_size, lost)
    if lost is None:
        return _launch_product(kernel, x, weight, terms, groups, dtype)
    # A second product corrects the error from rounding x to int16.
    y = _launch_product(kernel, x, weight, terms, groups)
    terms["bias"] = None
    if not group_size:  # the first product has applied the offset to all of x
        terms["offset"] = None
    rest = _launch_product(kernel, _to_integer_rows(lost, None, group_size), weight, terms, groups)
    if stream.capturing:  # no kernel adds, so a replay calls torch
        stream.capturing.record_call(Tensor.add_, (y, rest), {}, y)
    return converted(y.add_(rest), dtype)


def _column_terms(
    weight: Packed, x_dtype: torch.dtype, bias: Tensor | None, scale: Any, offset: Any, group_size: int
) -> dict[str, Any]:
    """Return what a product does to each column, as the last fields of C's `Matmul`."""
    require(group_size >= 0, group_size % native.loaded().k_multiple == 0)
    stack_shape = weight.shape[:-2]  # (num_experts,), or () for one matrix
    per_column = (*stack_shape, weight.n)
    are_packed = isinstance(scale, PackedScales)

    def stored(x: Any) -> tuple[Tensor | None, int]:
        """Return the scales or offsets as C reads them, and their format."""
        if x is None:
            return None, 0
        require(isinstance(x, PackedScales) == are_packed)
        if not group_size:  # only the kernels for groups read scales that are packed, or of 16 bits
            require(not are_packed)
            return dense(x, per_column), FORMATS[float32]
        shape = (*stack_shape, ceil(weight.k / group_size), weight.n)
        require(x.shape == shape)
        x = x.panels if are_packed else dense(x, shape, *FLOAT_DTYPES)
        return x, FORMATS[x.dtype]

    scale, scale_format = stored(scale)
    offset, offset_format = stored(offset)
    is_integer_bias = x_dtype is int8 and bias is not None and bias.dtype is int32
    return {
        "bias": None if is_integer_bias else dense(bias, per_column),
        "scale": scale,
        "offset": offset,
        "integer_bias": dense(bias, per_column, int32) if is_integer_bias else None,
        # For int4, a scale for each column is a single group.
        "group_size": group_size or (weight.k if weight.dtype is INT4 else 0),
        "scale_format": scale_format,
        "offset_format": offset_format,
        "terms_are_packed": are_packed,
    }


def _launch_product(
    kernel: str,
    x: Tensor,
    weight: Packed,
    terms: dict[str, Any],
    groups: Tensor | None,
    dtype: torch.dtype = float32,
) -> Tensor:
    m = len(x)
    row_size = x.nbytes // m
    if groups is None:
        y = empty((m, weight.n), dtype)
        # Cut the rows into equal blocks of whole tiles, each of which fits a core's cache.
        rows_that_fit = max(MIN_BLOCK_ROWS, min(MAX_BLOCK_ROWS, BLOCK_BYTES // row_size))
        block_rows = round_up(ceil(m / ceil(m / rows_that_fit)), native.loaded().whole_tile_rows)
        num_groups = ceil(m / block_rows)
    else:
        y = unwritten((m, weight.n), dtype)  # rows past the last group belong to no expert
        block_rows = 0
        num_groups = len(groups)
    item_columns = PANELS_PER_ITEM * weight.panel_columns
    launch(
        kernel,
        num_groups * ceil(weight.n / item_columns),
        item_columns * weight.k,
        prefetch=weight.panels if groups is None and m <= FEW_ROWS else None,
        x=x,
        weight=weight.panels,
        y=y,
        y_format=FORMATS[dtype],
        row_size=row_size,
        m=m,
        k=weight.k,
        n=weight.n,
        groups=groups,
        block_rows=block_rows,
        **terms,
    )
    return y


def _to_integer_rows(
    x: Tensor, token_scale: Tensor | None, group_size: int, lost: Tensor | None = None
) -> Tensor:
    """Return each row of x as the bytes of an IntegerRow: int16 values and a scale. `lost` gets the error."""
    m, k = x.shape
    row_size = native.loaded().integer_row_size(k, ceil(k / group_size) if group_size else 0)
    rows = empty((m, row_size), torch.uint8)
    launch(
        "to_integers",
        m,
        k,
        x=x,
        format=FORMATS[x.dtype],
        k=k,
        scales=token_scale,
        rows=rows,
        row_size=row_size,
        group_size=group_size,
        lost=lost,
    )
    return rows
