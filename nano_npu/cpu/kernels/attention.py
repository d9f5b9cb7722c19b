"""Fused attention, over a paged cache or over unpaged keys, and the recurrent delta rule."""

from array import array
from collections.abc import Sequence
from typing import Any

from torch import Tensor, int32

from nano_npu.cpu import native
from nano_npu.cpu.kernels.launch import (
    FORMATS,
    JOB_ELEMENTS,
    converted,
    dense,
    empty,
    float_rows,
    launch,
    launch_once,
    require,
)
from nano_npu.operators.attention import UNBOUNDED, is_causal_mask
from nano_npu.operators.limits import FLOAT_DTYPES

MAX_HEAD_SIZE = 512  # the kernels work on the stack, and attention takes about 1 MiB of it at this size
MAX_DELTA_TOKENS = 16  # of one request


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
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    block_size: int = 0,
    **others: Any,
) -> Any:
    require(not others, query.dim() == 3)
    out_shape = query.shape
    if input_layout != "TND":  # the same as TND with one token per request
        require(input_layout == "BSH", query.shape[1] == 1, block_table is not None, sparse_mode == 0)
        query = query[:, 0].unflatten(1, (num_heads, -1))
        actual_seq_lengths = range(1, len(query) + 1)
    rows = float_rows(query)
    num_kv_heads = num_key_value_heads or num_heads
    require(rows.heads == num_heads, num_heads % num_kv_heads == 0, rows.width <= MAX_HEAD_SIZE)
    has_window = sparse_mode == 4 and next_tokens == 0 <= pre_tokens
    # The kernel needs no mask, but a card does.
    is_causal = (sparse_mode == 3 or has_window) and is_causal_mask(atten_mask)
    require(is_causal or (sparse_mode == 0 and atten_mask is None))
    query_ends = _as_array(actual_seq_lengths)
    kv_lengths = _as_array(actual_seq_lengths_kv)
    num_requests = len(query_ends)
    require(len(kv_lengths) == num_requests > 0)
    is_decode = rows.num_tokens == num_requests

    num_slots = len(key)
    table_width = 0
    kv_shape = (num_slots, num_kv_heads, rows.width)
    if block_table is not None:
        num_slots *= block_size
        table_width = block_table.shape[-1]
        kv_shape = (len(key), block_size, num_kv_heads * rows.width)
        require(num_slots)

    out = empty(query.shape)
    library = native.loaded()
    num_parts = num_requests * library.decode_parts
    fields = {
        "query": rows,
        "keys": dense(key, kv_shape, *FLOAT_DTYPES),
        "values": dense(value, kv_shape, key.dtype),
        "out": out,
        "format": FORMATS[key.dtype],
        "slots": num_slots,
        "kv_heads": num_kv_heads,
        "tokens": rows.num_tokens,
        "requests": num_requests,
        "query_ends": query_ends,
        "kv_lengths": kv_lengths,
        "table": dense(block_table, (num_requests, table_width), int32),
        "table_width": table_width,
        "block_size": block_size,
        "causal": is_causal,
        "window": min(pre_tokens + 1, UNBOUNDED) if has_window else UNBOUNDED,
        "scale": float(scale),
        "partials": empty((num_parts, num_heads, library.partial_scalars + rows.width))
        if is_decode
        else None,
    }
    launch_once("check_attention", **fields)
    if is_decode:
        launch("decode_part", num_parts, JOB_ELEMENTS, **fields)  # each item is a job
        launch("decode_merge", num_requests, rows.token_elements, **fields)
    else:
        launch("attention", rows.num_tokens * num_kv_heads, JOB_ELEMENTS, **fields)
    return converted(out, query.dtype).view(out_shape), empty((0,))


def _as_array(lengths: Any) -> "array[int]":
    """Return lengths as C reads them. A graph's own arrays are not copied, since update() writes to them."""
    if isinstance(lengths, array):
        return lengths
    require(isinstance(lengths, Sequence))
    return array("q", lengths)


def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor,
) -> Tensor:
    require(key.dim() == value.dim() == 3, query.shape == key.shape, len(key) == len(value))
    q, k, v = map(float_rows, (query, key, value))
    num_tokens = len(value)
    num_requests = len(actual_seq_lengths)
    require(v.heads % k.heads == 0, k.width <= MAX_HEAD_SIZE, num_tokens <= MAX_DELTA_TOKENS * num_requests)
    y = empty(value.shape)
    launch(
        "delta_rule",
        num_requests * v.heads,
        v.width * k.width,
        q=q,
        k=k,
        v=v,
        log_decay=dense(g, (num_tokens, v.heads)),
        beta=dense(beta, (num_tokens, v.heads)),
        lengths=dense(actual_seq_lengths, (num_requests,), int32),
        accepted=dense(num_accepted_tokens, (num_requests,), int32),
        slots=dense(ssm_state_indices, (num_tokens,), int32),
        pool=dense(state, (len(state), v.heads, v.width, k.width), *FLOAT_DTYPES),
        format=FORMATS[state.dtype],
        num_slots=len(state),
        num_tokens=num_tokens,
        scale=float(scale),
        y=y,
    )
    return converted(y, value.dtype)
