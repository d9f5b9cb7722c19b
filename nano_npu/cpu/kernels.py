"""Calls into kernels.c. Each function takes its operator's arguments and returns the operator's result,
or None for a call that the kernel does not cover, which then goes to the definition.

C trusts what it is given, so shapes, dtypes and strides are checked here, and indices there. Nothing here
computes with torch: a graph replays the launches alone. Kernels compute in float32, so 16-bit activations
are widened before a launch and its results rounded after it, as in the definitions.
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
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
JOB_ELEMENTS = 4096  # a smaller job costs more to hand out than to do
BLOCK_BYTES = 2**18  # of x, which stay in a core's cache while the weights pass
MAX_HEAD_SIZE = 512  # attention works on the stack
MAX_EXPERTS = 4096  # and so does routing
MAX_INTEGER_K = 2**17 - 1  # products of int8 that an int32 can sum


def _empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Zeros, if no kernel will run, since those are valid input for the torch calls that follow."""
    if capturing := stream.capturing:
        return capturing.pool.empty(shape, dtype).zero_()
    return (torch.zeros if stream.warming_up else torch.empty)(shape, dtype=dtype, device="cpu")


def _uninitialised(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For results that are written only in part. As in the definitions, the rest is zeros, or junk."""
    y, is_checked = _empty(shape, dtype), os.environ.get("NANO_NPU_CHECK") == "1"
    byte, row_size = is_checked * (0xFF if dtype.is_floating_point else 0x7F), y.nbytes // len(y)
    _launch("fill", len(y), row_size // 16 + 1, y, row_size, byte)
    return y


def _launch(kernel: str, items: int, item_elements: int, *arguments: Any) -> None:
    call = native.encode(kernel, items, JOB_ELEMENTS // item_elements or 1, arguments)
    if capturing := stream.capturing:
        capturing.record_native(call, arguments)
    elif not stream.warming_up:
        native.run(call)


def _dense(x: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> bool:
    return x.dtype is dtype and x.shape == shape and x.is_contiguous() and x.is_cpu


def _is_matrix(x: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    return x.dim() == 2 and 0 not in x.shape and _dense(x, x.shape, dtype)


def _rows(x: Tensor, dtype: torch.dtype = torch.float32) -> tuple[int, Tensor, int, int, int, int] | None:
    """[D], [T, D], [T, N, D] or [1, T, N, D] as T, followed by the five words of C's `Rows`."""
    shape, strides = x.shape, x.stride()
    if x.dtype is not dtype or not x.is_cpu or 0 in shape or strides[-1:] != (1,):
        return None
    if len(shape) == 1:
        return 1, x, 0, 0, 1, shape[0]
    if len(shape) == 2:
        return shape[0], x, strides[0], 0, 1, shape[1]
    if len(shape) == 3 or (len(shape) == 4 and shape[0] == 1):
        return shape[-3], x, strides[-3], strides[-2], shape[-2], shape[-1]
    return None


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in another dtype of floats, if `_rows` can describe it."""
    if x.dtype is dtype or not (rows := _rows(x, x.dtype)):
        return x
    y = _empty(x.shape, dtype)
    _launch("convert", rows[0], rows[4] * rows[5], *rows[1:], FORMATS[x.dtype], FORMATS[dtype], y)
    return y


def _widened(x: Any) -> Any:
    """A tensor of 16-bit floats as float32, and anything else as it is."""
    return _rounded(x, torch.float32) if x is not None and x.dtype in HALVES else x


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    return _rms_norm(input, None, gamma, epsilon)


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    residual = _widened(x2)
    return _rms_norm(x1, residual, gamma, epsilon) if _dense(residual, x1.shape) else None


def _rms_norm(x: Tensor, residual: Tensor | None, gamma: Tensor, epsilon: float) -> Any:
    rows, shape, gamma = _rows(_widened(x)), x.shape, _widened(gamma)
    if not rows or not _dense(gamma, shape[-1:]):
        return None
    y, rstd = _empty(shape), _empty((*shape[:-1], 1))
    total = None if residual is None else _empty(shape)
    _launch(
        "rms_norm", rows[0], rows[4] * rows[5], *rows[1:], residual, gamma, y, rstd, total, float(epsilon)
    )
    y = _rounded(y, x.dtype)
    return (y, rstd) if total is None else (y, rstd, _rounded(total, x.dtype))


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None
) -> Any:
    shape = input.shape
    if len(shape) < 3 or shape[-1] % 2 or not r1.shape == r2.shape == (*shape[:-2], 1, shape[-1]):
        return None
    x, cos, sin = _rows(_widened(input)), _rows(_widened(r1)), _rows(_widened(r2))
    if not (x and cos and sin) or rotary_mode != "half" or rotate is not None:
        return None
    y = _empty(shape)
    _launch("rotary", x[0], x[4] * x[5], *x[1:], *cos[1:], *sin[1:], y)
    return _rounded(y, input.dtype)


def npu_swiglu(input: Tensor, dim: int = -1) -> Any:
    x, shape = _widened(input), input.shape
    if dim != -1 or not _is_matrix(x) or shape[1] % 2:
        return None
    y = _empty((shape[0], shape[1] // 2))
    _launch("swiglu", *shape, x, y, y.shape[1])
    return _rounded(y, input.dtype)


def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Any:
    rows = _rows(_widened(updates))
    if not rows or updates.dim() not in (2, 3) or input.dtype not in FLOATS:
        return None
    if indices.dtype not in (torch.int32, torch.int64) or not _dense(indices, (rows[0], 1), indices.dtype):
        return None
    if not _dense(input, input.shape[:1] + updates.shape[1:], input.dtype):
        return None
    # A 16-bit cache must not make a float32 model overflow.
    limit = torch.inf if updates.dtype is input.dtype else torch.finfo(input.dtype).max
    cache = input, FORMATS[input.dtype], input.shape[0]
    _launch("scatter", rows[0], rows[4] * rows[5], *rows[1:], *cache, indices, indices.itemsize, limit)
    return input


def npu_dynamic_quant(input: Tensor, **others: Any) -> Any:
    x = _widened(input)
    if others or not _is_matrix(x):
        return None
    y, scales = _empty(x.shape, torch.int8), _empty(x.shape[:1])
    _launch("quantize", *x.shape, x, y, x.shape[1], scales, None, None)
    return y, scales


def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Any, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Any:
    if div_mode or axis == -2 or dtype not in (torch.qint8, torch.int8) or zero_points is None:
        return None
    x, factors, zeros = _widened(input), _widened(scales), _widened(zero_points)
    if not (_is_matrix(x) and _dense(factors, x.shape[1:]) and _dense(zeros, x.shape[1:])):
        return None
    y = _empty(x.shape, torch.int8)
    _launch("quantize", *x.shape, x, y, x.shape[1], None, factors, zeros)
    return y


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
    rows, kv_heads = _rows(_widened(query)), num_key_value_heads or num_heads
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
    if dtype not in FLOATS or not (_dense(key, shape, dtype) and _dense(value, shape, dtype)):
        return None
    out = _empty(query.shape)
    arguments = (
        *(*rows[1:], key, value, out, FORMATS[dtype], slots, kv_heads, tokens, len(ends), ends, lengths),
        *(block_table, table_width, block_size, sparse_mode == 3, float(scale)),
    )
    _launch("check_attention", 1, JOB_ELEMENTS, *arguments)
    _launch("attention", tokens * kv_heads, JOB_ELEMENTS, *arguments)
    return _rounded(out, query.dtype), _empty((0,))


def _is_causal_template(mask: Tensor | None) -> bool:
    """The kernel needs no mask, but the card does. Like the definition, this looks at one corner."""
    if mask is None or mask.shape != (2048, 2048) or mask.itemsize != 1 or not mask.is_cpu:
        return False
    values = mask.numpy()
    return bool(values[0, 1] and not (values[0, 0] or values[1, 0] or values[1, 1]))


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
    if more or others or antiquant_group_size or quant_scale is not None or quant_offset is not None:
        return None
    if not isinstance(weight, Packed) or weight.dtype != torch.int8:
        return None
    return _matmul(x, weight, x.dtype, bias=bias, scale=antiquant_scale, offset=antiquant_offset)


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
    if x[0].dtype == torch.int8:
        names = {"bias": "bias", "scale": "scale", "per_token_scale": "token_scale"}
    else:
        names = {"bias": "bias", "antiquant_scale": "scale", "antiquant_offset": "offset"}
    lists = {name: tensors for name, tensors in lists.items() if tensors is not None}
    if not all(name in names and len(tensors) == 1 for name, tensors in lists.items()):
        return None
    terms = {names[name]: tensors[0] for name, tensors in lists.items()}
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
) -> Tensor | None:
    k, n, experts = weight.k, weight.n, weight.shape[:-2]
    m = x.shape[0] if x.dim() == 2 and dtype in FLOATS else 0
    x, bias, scale, offset = map(_widened, (x, bias, scale, offset))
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

    row_size = 4 * k
    if is_int8:
        row_size = (2 * k + 28) // 64 * 64 + 64  # an IntegerRow, with room for a whole last vector
        x, floats = _empty((m, row_size), torch.uint8), x
        _launch("to_integers", m, k, floats, FORMATS[floats.dtype], k, token_scale, x, row_size)
    if group_list is None:
        count = -(-m // max(24, min(192, BLOCK_BYTES // row_size)))
        block_rows = -(-m // (12 * count)) * 12  # equal blocks of whole tiles
        y, groups, count = _empty((m, n)), None, -(-m // block_rows)
    else:
        count, block_rows = min(experts[0], m), 0
        y, groups = _uninitialised((m, n), torch.float32), _empty((count, 3), torch.int64)
        _launch("find_groups", 1, JOB_ELEMENTS, group_list, experts[0], are_counts, groups, m)
    operands = x, weight.panels, y, row_size, m, k, n, groups, block_rows
    items = count * -(-n // (2 * PANEL))
    _launch(weight.kernel, items, 2 * PANEL * k, *operands, bias, scale, offset, integer_bias)
    return _rounded(y, dtype)


def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> Any:
    logits = _widened(x)
    if finished is not None or not _is_matrix(logits) or not 1 <= k <= x.shape[1] <= MAX_EXPERTS:
        return None
    weights, ids, row_idx = (_empty((len(x), k), own) for own in (torch.float32, torch.int32, torch.int32))
    _launch("gating", *x.shape, logits, None, *x.shape, k, weights, ids, row_idx, False, 1, 1, 1, 1.0, 0.0)
    return _rounded(weights, x.dtype), ids, row_idx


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
    logits, bias = _widened(x), _widened(bias)
    if others or not _is_matrix(logits) or not (bias is None or _dense(bias, x.shape[1:])):
        return None
    experts, best_per_group = x.shape[1], 1 + group_select_mode
    if not (1 <= k <= experts <= MAX_EXPERTS and 1 <= k_group <= group_count) or experts % group_count:
        return None
    if norm_type not in (0, 1) or not 1 <= best_per_group <= min(2, experts // group_count):
        return None
    weights, ids = _empty((len(x), k)), _empty((len(x), k), torch.int32)
    rule = norm_type, group_count, k_group, best_per_group, float(routed_scaling_factor), float(eps)
    _launch("gating", *x.shape, logits, bias, *x.shape, k, weights, ids, None, *rule)
    return _rounded(weights, x.dtype), ids, _uninitialised(x.shape, torch.float32)


def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    **others: Any,
) -> Any:
    if others or expert_tokens_num_type != 1 or not expert_tokens_num_flag or quant_mode not in (-1, 1):
        return None
    if x.dtype not in FLOATS or not (_is_matrix(x, x.dtype) and _is_matrix(expert_idx, torch.int32)):
        return None
    (first, last), choices = active_expert_range or (0, expert_num), expert_idx.numel()
    if len(expert_idx) != len(x) or 0 < active_num < choices or not 0 <= first < last <= expert_num:
        return None
    if expert_num > MAX_EXPERTS:
        return None
    places, counts = _empty((choices,), torch.int32), _empty((last - first,), torch.int64)
    _launch("sort_choices", 1, JOB_ELEMENTS, expert_idx, choices, first, last - first, places, counts)

    def permuted(tokens: Tensor) -> Tensor:
        rows, row_size = _uninitialised((choices, *tokens.shape[1:]), tokens.dtype), tokens.nbytes // len(x)
        _launch("permute", len(x), row_size, tokens, rows, places, expert_idx.shape[1], row_size)
        return rows

    if quant_mode == 1:
        rows, scales = map(permuted, npu_dynamic_quant(x))
        return rows, places, counts, scales
    return permuted(x), places, counts, _uninitialised((choices,), torch.float32)


def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, *more: Any, **others: Any
) -> Any:
    rows, weights = _widened(permuted_tokens), _widened(probs)
    if more or others or weights is None or not (_is_matrix(rows) and _is_matrix(weights)):
        return None
    if not _dense(sorted_indices, (weights.numel(),), torch.int32):
        return None
    (tokens, k), (count, width) = weights.shape, rows.shape
    y = _empty((tokens, width))
    _launch("unpermute", tokens, k * width, rows, weights, sorted_indices, y, count, k, width)
    return _rounded(y, permuted_tokens.dtype)


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Any:
    x, p = _widened(logits), _widened(p)
    if not _is_matrix(x) or (p is None and k is None):
        return None
    if not (p is None or _dense(p, x.shape[:1])) or not (k is None or _dense(k, x.shape[:1], torch.int32)):
        return None
    y = _empty(x.shape)
    _launch("top_k_top_p", *x.shape, x, p, k, y, x.shape[1])
    return _rounded(y, logits.dtype)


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
