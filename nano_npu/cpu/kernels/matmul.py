"""Products with packed weights: floats, int8 or int4, one matrix or a stack of experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.kernels.aten import Operation, pointwise
from nano_npu.cpu.kernels.launch import (
    FLOATS,
    FORMATS,
    converted,
    empty,
    is_dense,
    is_dense_or_none,
    launch,
    launch_once,
    uninitialised,
    widened,
)
from nano_npu.cpu.packing import INT4, PANELS_PER_ITEM, Packed, PackedScales

KERNELS = {
    torch.float32: "matmul_float32",
    torch.float16: "matmul_float16",
    torch.bfloat16: "matmul_bfloat16",
    torch.int8: "matmul_int8",
}
GROUP_KERNELS = {torch.int8: "matmul_int8_groups", INT4: "matmul_int4_groups"}  # for scales per group of k
INTEGERS = (torch.int8, INT4)
MAX_INTEGER_K = 2**17 - 1  # products of int8 that an int32 can sum
BLOCK_BYTES = 2**18  # of x, which stay in a core's cache while the weights pass
MIN_BLOCK_ROWS = 48  # with fewer, the weights are read from memory too often
MAX_BLOCK_ROWS = 192
GROUP_WORDS = 3  # in the struct Group: an expert, its first row and its number of rows

# The optional lists of npu_grouped_matmul that the kernel covers, and what _matmul calls each.
INT8_INPUT_TERMS = {"bias": "bias", "scale": "scale", "per_token_scale": "token_scale"}
FLOAT_INPUT_TERMS = {"bias": "bias", "antiquant_scale": "scale", "antiquant_offset": "offset"}


class _Terms(NamedTuple):
    """What a product does to each column: the last fields of C's `Matmul`, in order."""

    bias: Tensor | None
    scale: Tensor | None
    offset: Tensor | None
    integer_bias: Tensor | None
    group_size: int
    scale_format: int
    offset_format: int
    terms_are_packed: bool


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, Packed) or not weight.transposed:
        return None
    return _matmul(x, weight, x.dtype, bias=bias)


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Any,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Any = None,
    quant_offset: Any = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    *more: Any,
    **others: Any,
) -> Any:
    if more or others or quant_scale is not None or quant_offset is not None:
        return None
    if not isinstance(weight, Packed) or weight.dtype not in INTEGERS:
        return None
    terms: dict[str, Any] = {"bias": bias, "scale": antiquant_scale, "offset": antiquant_offset}
    return _matmul(x, weight, x.dtype, group_size=antiquant_group_size, **terms)


def npu_quant_matmul(
    x1: Tensor,
    x2: Any,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Any = None,
    **others: Any,
) -> Any:
    if others or not isinstance(x2, Packed) or x1.dtype != torch.int8:
        return None
    return _matmul(x1, x2, output_dtype, bias=bias, scale=scale, token_scale=pertoken_scale)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Any],
    *,
    group_list: Any = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    output_dtype: Any = None,
    **lists: Any,
) -> Any:
    if len(x) != 1 or len(weight) != 1 or not isinstance(weight[0], Packed):
        return None
    if split_item not in (2, 3) or group_type != 0 or group_list_type not in (0, 1):
        return None
    if not isinstance(group_list, Tensor):
        return None
    known_terms = INT8_INPUT_TERMS if x[0].dtype == torch.int8 else FLOAT_INPUT_TERMS
    terms: dict[str, Any] = {}
    for name, tensors in lists.items():
        if tensors is None:
            continue
        if name not in known_terms or len(tensors) != 1:
            return None
        terms[known_terms[name]] = tensors[0]
    if "scale" in terms and terms["scale"].dim() == 3:  # [E, G, N]
        terms["group_size"] = weight[0].k // terms["scale"].shape[1]
    dtype = output_dtype or x[0].dtype
    y = _matmul(x[0], weight[0], dtype, group_list=group_list, are_counts=group_list_type == 1, **terms)
    return None if y is None else [y]


def _matmul(
    x: Tensor,
    weight: Packed,
    dtype: Any,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    token_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    are_counts: bool = True,
    group_size: int = 0,
) -> Tensor | None:
    """(x [M, K] @ (weight [K, N] + offset)) * scale * token_scale + bias, rounded to `dtype`.

    An int32 bias is added before the scales. With a stack of experts, `group_list` shares out the rows.
    With a `group_size`, scale and offset have a row for each so many k.
    """
    if x.dim() != 2 or x.shape[0] == 0 or dtype not in FLOATS:
        return None
    m = x.shape[0]
    terms = _checked_terms(weight, x.dtype, bias, scale, offset, group_size)
    if terms is None or not is_dense_or_none(token_scale, (m,)):
        return None
    kernel, x_dtype = _choose_kernel(x, weight, terms.group_size)
    if x_dtype is torch.float32:
        x = widened(x)
    if not is_dense(x, (m, weight.k), x_dtype):
        return None

    stack_shape = weight.shape[:-2]  # (num_experts,), or () for one matrix
    is_grouped = group_list is not None
    if is_grouped != bool(stack_shape):  # a stack of experts comes with its group_list, and nothing else does
        return None
    if not is_dense_or_none(group_list, stack_shape, torch.int64):
        return None
    groups = None if group_list is None else _find_groups(group_list, are_counts, m)

    rounds_x = weight.dtype in INTEGERS and x_dtype is torch.float32
    lost = empty(x.shape) if rounds_x and weight.exact else None
    if weight.dtype in INTEGERS:
        x = _to_integer_rows(x, token_scale, terms.group_size, lost)
    if lost is None:
        return _launch_product(kernel, x, weight, terms, groups, dtype)

    # A second product makes up for rounding x to int16.
    y = _launch_product(kernel, x, weight, terms, groups)
    x = _to_integer_rows(lost, None, terms.group_size)
    offset = terms.offset if terms.group_size else None  # without groups, it has met all of x already
    rest = _launch_product(kernel, x, weight, terms._replace(bias=None, offset=offset), groups)
    pointwise(Operation.ADD, y, rest, y=y)
    return converted(y, dtype)


def _checked_terms(
    weight: Packed,
    x_dtype: torch.dtype,
    bias: Tensor | None,
    scale: Tensor | None,
    offset: Tensor | None,
    group_size: int,
) -> _Terms | None:
    """The terms as C reads them, or None if no kernel takes them."""
    if weight.dtype in INTEGERS and (scale is None or weight.k > MAX_INTEGER_K):
        return None
    if weight.dtype not in INTEGERS and (scale is not None or offset is not None):
        return None
    if group_size < 0 or group_size % native.loaded().k_multiple:
        return None

    stack_shape = weight.shape[:-2]
    per_column = (*stack_shape, weight.n)
    bias = widened(bias)
    integer_bias = None
    if x_dtype is torch.int8 and bias is not None and is_dense(bias, per_column, torch.int32):
        integer_bias = bias
        bias = None
    if not is_dense_or_none(bias, per_column):
        return None

    are_packed = isinstance(scale, PackedScales)
    scale_shape = (*stack_shape, _ceil_div(weight.k, group_size), weight.n) if group_size else per_column
    if not group_size:  # only the kernels for groups read scales that are packed, or of 16 bits
        if are_packed or isinstance(offset, PackedScales):
            return None
        scale = widened(scale)
        offset = widened(offset)
    if not _fits(scale, scale_shape, are_packed) or not _fits(offset, scale_shape, are_packed):
        return None
    scale, scale_format = _as_stored(scale)
    offset, offset_format = _as_stored(offset)

    if weight.dtype is INT4 and not group_size:
        group_size = weight.k  # a scale for each column is a single group
    return _Terms(bias, scale, offset, integer_bias, group_size, scale_format, offset_format, are_packed)


def _fits(scales: Any, shape: Sequence[int], is_packed: bool) -> bool:
    """Whether C can read these scales or offsets, if there are any."""
    if scales is None:
        return True
    if isinstance(scales, PackedScales):
        return is_packed and scales.shape == shape
    return not is_packed and scales.dtype in FLOATS and is_dense(scales, shape, scales.dtype)


def _as_stored(scales: Any) -> tuple[Tensor | None, int]:
    """The tensor that C reads, and its format."""
    if scales is None:
        return None, 0
    stored = scales.panels if isinstance(scales, PackedScales) else scales
    return stored, FORMATS[stored.dtype]


def _launch_product(
    kernel: str,
    x: Tensor,
    weight: Packed,
    terms: _Terms,
    groups: Tensor | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    m = len(x)
    row_size = x.nbytes // m
    if groups is None:
        y = empty((m, weight.n), dtype)
        block_rows = _block_rows(m, row_size)
        num_groups = _ceil_div(m, block_rows)
    else:
        y = uninitialised((m, weight.n), dtype)  # rows past the last group belong to no expert
        block_rows = 0
        num_groups = len(groups)

    item_columns = PANELS_PER_ITEM * weight.panel_columns
    launch(
        kernel,
        num_groups * _ceil_div(weight.n, item_columns),
        item_columns * weight.k,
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
        **terms._asdict(),
    )
    return y


def _choose_kernel(x: Tensor, weight: Packed, group_size: int) -> tuple[str, torch.dtype]:
    """The kernel, and the dtype in which it takes x."""
    if group_size:
        return GROUP_KERNELS[weight.dtype], torch.float32
    if x.dtype is weight.dtype is torch.int8:
        return "matmul_int8", torch.int8
    has_bfloat16_pairs = x.dtype is weight.dtype is torch.bfloat16 and weight.k % 2 == 0 and x.is_contiguous()
    if has_bfloat16_pairs and native.loaded().has_bfloat16_dot:
        return "matmul_bfloat16_dot", torch.bfloat16
    return KERNELS[weight.dtype], torch.float32


def _to_integer_rows(
    x: Tensor, token_scale: Tensor | None, group_size: int, lost: Tensor | None = None
) -> Tensor:
    """Each row of x as the bytes of an IntegerRow: int16 values and a scale. `lost` gets the remainders."""
    m, k = x.shape
    num_groups = _ceil_div(k, group_size) if group_size else 0
    row_size = native.loaded().integer_row_size(k, num_groups)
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


def _block_rows(m: int, row_size: int) -> int:
    """The height that cuts m rows into equal blocks of whole tiles, each of which fits a core's cache."""
    rows_that_fit = max(MIN_BLOCK_ROWS, min(MAX_BLOCK_ROWS, BLOCK_BYTES // row_size))
    num_blocks = _ceil_div(m, rows_that_fit)
    step = native.loaded().whole_tile_rows
    return _ceil_div(m, num_blocks * step) * step


def _find_groups(group_list: Tensor, are_counts: bool, m: int) -> Tensor:
    """A Group for each expert that has rows, and then empty ones. A graph cannot know how many have."""
    num_experts = len(group_list)
    groups = empty((min(num_experts, m), GROUP_WORDS), torch.int64)
    launch_once(
        "find_groups", group_list=group_list, experts=num_experts, are_counts=are_counts, groups=groups, m=m
    )
    return groups


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
