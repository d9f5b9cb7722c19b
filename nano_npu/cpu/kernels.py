"""Calls into kernels.c. Each function takes its operator's arguments and returns the operator's result,
or None for a call that the kernel does not cover, which then goes to the definition.

C trusts what it is given, so shapes, dtypes and strides are checked here, and indices there. Nothing here
computes with torch: a graph replays the launches alone.
"""

import os
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.packing import PANEL, Packed
from nano_npu.cpu.recording import stream

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
JOB_ELEMENTS = 4096  # a smaller job costs more to hand out than to do
BLOCK_BYTES = 2**18  # of x, which stay in a core's cache while the weights pass
MAX_HEAD_SIZE = 512  # attention works on the stack
MAX_INTEGER_K = 2**17 - 1  # products of int8 that an int32 can sum


def _empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    if capturing := stream.capturing:
        return capturing.pool.empty(shape, dtype)
    return torch.empty(shape, dtype=dtype, device="cpu")


def _launch(kernel: str, items: int, item_elements: int, *arguments: Any) -> None:
    call = native.encode(kernel, items, JOB_ELEMENTS // item_elements or 1, arguments)
    native.run(call)
    if capturing := stream.capturing:
        capturing.record_native(call, arguments)


def _dense(x: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> bool:
    return x.dtype is dtype and x.shape == shape and x.is_contiguous() and x.is_cpu


def _rows(x: Tensor) -> tuple[int, Tensor, int, int, int, int] | None:
    """Float32 [T, D], [T, N, D] or [1, T, N, D] as T, followed by the five words of C's `Rows`."""
    shape, strides = x.shape, x.stride()
    if x.dtype is not torch.float32 or not x.is_cpu or 0 in shape or strides[-1:] != (1,):
        return None
    if len(shape) == 2:
        return shape[0], x, strides[0], 0, 1, shape[1]
    if len(shape) == 3 or (len(shape) == 4 and shape[0] == 1):
        return shape[-3], x, strides[-3], strides[-2], shape[-2], shape[-1]
    return None


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    return _rms_norm(input, None, gamma, epsilon)


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    return _rms_norm(x1, x2, gamma, epsilon) if _dense(x2, x1.shape) else None


def _rms_norm(x: Tensor, residual: Tensor | None, gamma: Tensor, epsilon: float) -> Any:
    rows, shape = _rows(x), x.shape
    if not rows or not _dense(gamma, shape[-1:]):
        return None
    y, rstd = _empty(shape), _empty((*shape[:-1], 1))
    total = None if residual is None else _empty(shape)
    _launch(
        "rms_norm", rows[0], rows[4] * rows[5], *rows[1:], residual, gamma, y, rstd, total, float(epsilon)
    )
    return (y, rstd) if total is None else (y, rstd, total)


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None
) -> Any:
    x, cos, sin = _rows(input), _rows(r1), _rows(r2)
    if not (x and cos and sin) or rotary_mode != "half" or rotate is not None:
        return None
    shape = input.shape
    if len(shape) < 3 or shape[-1] % 2 or not r1.shape == r2.shape == (*shape[:-2], 1, shape[-1]):
        return None
    y = _empty(shape)
    _launch("rotary", x[0], x[4] * x[5], *x[1:], *cos[1:], *sin[1:], y)
    return y


def npu_swiglu(input: Tensor, dim: int = -1) -> Any:
    shape = input.shape
    if dim != -1 or not shape or 0 in shape or shape[-1] % 2 or not _dense(input, shape):
        return None
    width = shape[-1] // 2
    y = _empty((*shape[:-1], width))
    _launch("swiglu", shape[:-1].numel(), 2 * width, input, y, width)
    return y


def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Any:
    rows = _rows(updates)
    if not rows or updates.dim() > 3 or input.dtype not in (torch.float32, torch.float16):
        return None
    if indices.dtype not in (torch.int32, torch.int64) or not _dense(indices, (rows[0], 1), indices.dtype):
        return None
    if not _dense(input, input.shape[:1] + updates.shape[1:], input.dtype):
        return None
    cache = input, FORMATS[input.dtype], input.shape[0]
    _launch("scatter", rows[0], rows[4] * rows[5], *rows[1:], *cache, indices, indices.itemsize)
    return input


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Any = None,
    actual_seq_lengths_kv: Any = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    block_size: int = 0,
    **others: Any,
) -> Any:
    rows, kv_heads = _rows(query), num_key_value_heads or num_heads
    if not rows or others or input_layout != "TND" or query.dim() != 3:
        return None
    tokens, _, _, _, heads, width = rows
    if heads != num_heads or kv_heads < 1 or heads % kv_heads or width > MAX_HEAD_SIZE:
        return None
    if not (_is_causal_template(atten_mask) if sparse_mode == 3 else sparse_mode == 0 and atten_mask is None):
        return None
    # A graph's own arrays are passed on as they are, since update() writes into them.
    ends, lengths = (
        array("q", values) if isinstance(values, list | tuple) else values
        for values in (actual_seq_lengths, actual_seq_lengths_kv)
    )
    if not (isinstance(ends, array) and isinstance(lengths, array) and 0 < len(ends) == len(lengths)):
        return None
    if block_table is None:
        slots, table_width, shape = key.shape[0], 0, (key.shape[0], kv_heads, width)
    else:
        slots, table_width = key.shape[0] * block_size, block_table.shape[-1]
        shape = (key.shape[0], block_size, kv_heads * width)
        if not block_size or not _dense(block_table, (len(ends), table_width), torch.int32):
            return None
    dtype = key.dtype
    if dtype not in (torch.float32, torch.float16) or not (
        _dense(key, shape, dtype) and _dense(value, shape, dtype)
    ):
        return None
    out = _empty(query.shape)
    arguments = (
        *(*rows[1:], key, value, out, FORMATS[dtype], slots, kv_heads, tokens, len(ends), ends, lengths),
        *(block_table, table_width, block_size, sparse_mode == 3, float(scale)),
    )
    _launch("check_attention", 1, JOB_ELEMENTS, *arguments)
    _launch("attention", tokens * kv_heads, JOB_ELEMENTS, *arguments)
    return out, _empty((0,))


def _is_causal_template(mask: Tensor | None) -> bool:
    """The kernel needs no mask, but the card does. Like the definition, this looks at one corner."""
    if mask is None or mask.shape != (2048, 2048) or mask.itemsize != 1 or not mask.is_cpu:
        return False
    values = mask.numpy()
    return bool(values[0, 1] and not (values[0, 0] or values[1, 0] or values[1, 1]))


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, Packed) or not weight.transposed:
        return None
    return _matmul(x, weight, bias=bias)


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
    if more or others or antiquant_group_size or quant_scale is not None or quant_offset is not None:
        return None
    if not isinstance(weight, Packed) or weight.dtype != torch.int8 or x.dtype != torch.float32:
        return None
    return _matmul(x, weight, bias=bias, scale=antiquant_scale, offset=antiquant_offset)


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
    if others or not isinstance(x2, Packed) or x1.dtype != torch.int8 or output_dtype != torch.float32:
        return None
    return _matmul(x1, x2, bias=bias, scale=scale, token_scale=pertoken_scale)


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
    if not isinstance(group_list, Tensor) or (output_dtype or x[0].dtype) != torch.float32:
        return None
    if x[0].dtype == torch.int8:
        names = {"bias": "bias", "scale": "scale", "per_token_scale": "token_scale"}
    else:
        names = {"bias": "bias", "antiquant_scale": "scale", "antiquant_offset": "offset"}
    lists = {name: tensors for name, tensors in lists.items() if tensors is not None}
    if not all(name in names and len(tensors) == 1 for name, tensors in lists.items()):
        return None
    terms = {names[name]: tensors[0] for name, tensors in lists.items()}
    y = _matmul(x[0], weight[0], group_list=group_list, are_counts=group_list_type == 1, **terms)
    return None if y is None else [y]


def _matmul(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    token_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    are_counts: bool = True,
) -> Tensor | None:
    k, n, experts = weight.k, weight.n, weight.shape[:-2]
    m = x.shape[0] if x.dim() == 2 else 0
    is_int8, is_int8_input = weight.dtype is torch.int8, x.dtype is torch.int8
    if not m or not _dense(x, (m, k), torch.int8 if is_int8 and is_int8_input else torch.float32):
        return None
    if bool(experts) if group_list is None else not (experts and _dense(group_list, experts, torch.int64)):
        return None
    if (scale is None or k > MAX_INTEGER_K) if is_int8 else (scale is not None or offset is not None):
        return None
    integer_bias = None
    if is_int8_input and bias is not None and _dense(bias, (*experts, n), torch.int32):
        bias, integer_bias = None, bias
    for term, shape in (
        (bias, (*experts, n)),
        (scale, (*experts, n)),
        (offset, (*experts, n)),
        (token_scale, (m,)),
    ):
        if term is not None and not _dense(term, shape):
            return None

    y, row_size = _empty((m, n)), 4 * k
    if is_int8:
        row_size = (2 * k + 24) // 64 * 64 + 64  # an IntegerRow, with room for a whole last vector
        x, floats = _empty((m, row_size), torch.uint8), x
        _launch("to_integers", m, k, floats, FORMATS[floats.dtype], k, token_scale, x, row_size)
    if group_list is None:
        groups = -(-m // max(24, min(192, BLOCK_BYTES // row_size)))
        expert_rows, block_rows = None, -(-m // (6 * groups)) * 6  # equal blocks of whole tiles
        groups = -(-m // block_rows)
    else:
        groups, block_rows = experts[0], 0
        expert_rows = _empty((groups + 1,), torch.int64)
        unset = torch.nan if os.environ.get("NANO_NPU_CHECK") == "1" else 0.0
        _launch(
            "find_expert_rows", 1, JOB_ELEMENTS, group_list, groups, are_counts, expert_rows, y, m, n, unset
        )
    operands = x, weight.panels, y, row_size, m, k, n, expert_rows, block_rows
    items = groups * -(-n // (2 * PANEL))
    _launch(weight.kernel, items, k, *operands, bias, scale, offset, integer_bias)
    return y


def gumbel(seeds: Sequence[int], width: int) -> Any:
    if not seeds or not width:
        return None
    noise = _empty((len(seeds), width))
    _launch("gumbel", len(seeds), width, array("q", seeds), noise, width)
    return noise


def argmax(x: Tensor) -> Any:
    rows = _rows(x)
    if not rows or x.dim() != 2:
        return None
    count, _, stride, _, _, width = rows
    values, indices = _empty((count,)), _empty((count,), torch.int64)
    _launch("argmax", count, width // 8 + 1, x, stride, width, values, indices)
    return values, indices
