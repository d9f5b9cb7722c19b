"""Fused attention over a paged cache, or in the TND layout over keys that lie end to end."""

from array import array
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.kernels.launch import (
    FLOATS,
    FORMATS,
    JOB_ELEMENTS,
    as_rows,
    converted,
    empty,
    is_dense,
    launch,
    launch_once,
    widened,
)

MAX_HEAD_SIZE = 512  # the kernel works on the stack, and takes about 1 MiB of it at this size
SPARSE_MODE_DEFAULT = 0  # without a mask, every query sees every key
SPARSE_MODE_CAUSAL = 3  # aligned to the last key
CAUSAL_TEMPLATE_SHAPE = (2048, 2048)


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
    if others or query.dim() != 3:
        return None
    out_shape = query.shape
    is_decode = (
        input_layout == "BSH" and query.shape[1] == 1 and block_table is not None and atten_mask is None
    )
    if is_decode:
        query = query[:, 0].unflatten(1, (num_heads, -1))  # a decode is TND with one token a request
        actual_seq_lengths = array("q", range(1, len(query) + 1))
    elif input_layout != "TND":
        return None
    rows = as_rows(widened(query))
    if rows is None:
        return None
    num_kv_heads = num_key_value_heads or num_heads
    if rows.heads != num_heads or num_kv_heads < 1 or num_heads % num_kv_heads or rows.width > MAX_HEAD_SIZE:
        return None

    is_causal = sparse_mode == SPARSE_MODE_CAUSAL and _is_causal_template(atten_mask)
    is_unmasked = sparse_mode == SPARSE_MODE_DEFAULT and atten_mask is None
    if not is_causal and not is_unmasked:
        return None

    query_ends = _as_array(actual_seq_lengths)
    kv_lengths = _as_array(actual_seq_lengths_kv)
    if not query_ends or not kv_lengths or len(query_ends) != len(kv_lengths):
        return None
    num_requests = len(query_ends)

    if block_table is None:
        num_slots = key.shape[0]
        table_width = 0
        kv_shape = (num_slots, num_kv_heads, rows.width)
    else:
        num_blocks = key.shape[0]
        num_slots = num_blocks * block_size
        table_width = block_table.shape[-1]
        kv_shape = (num_blocks, block_size, num_kv_heads * rows.width)
        if not block_size or not is_dense(block_table, (num_requests, table_width), torch.int32):
            return None
    kv_dtype = key.dtype
    if kv_dtype not in FLOATS or not (
        is_dense(key, kv_shape, kv_dtype) and is_dense(value, kv_shape, kv_dtype)
    ):
        return None

    out = empty(query.shape)
    library = native.loaded()
    num_parts = num_requests * library.decode_parts
    partials_shape = (num_parts, num_heads, library.partial_scalars + rows.width)
    fields = {
        "query": rows,
        "keys": key,
        "values": value,
        "out": out,
        "format": FORMATS[kv_dtype],
        "slots": num_slots,
        "kv_heads": num_kv_heads,
        "tokens": rows.num_tokens,
        "requests": num_requests,
        "query_ends": query_ends,
        "kv_lengths": kv_lengths,
        "table": block_table,
        "table_width": table_width,
        "block_size": block_size,
        "causal": is_causal,
        "scale": float(scale),
        "partials": empty(partials_shape) if is_decode else None,
    }
    launch_once("check_attention", **fields)
    if is_decode:
        launch("decode_part", num_parts, JOB_ELEMENTS, **fields)  # each item is a job
        launch("decode_merge", num_requests, rows.token_elements, **fields)
    else:
        launch("attention", rows.num_tokens * num_kv_heads, JOB_ELEMENTS, **fields)
    softmax_lse = empty((0,))  # not asked for
    return converted(out, query.dtype).view(out_shape), softmax_lse


def _as_array(lengths: Any) -> "array[int] | None":
    """Lengths as C reads them. A graph's arrays are passed on uncopied, since update() writes into them."""
    if isinstance(lengths, array):
        return lengths
    if isinstance(lengths, list | tuple):
        return array("q", lengths)
    return None


def _is_causal_template(mask: Tensor | None) -> bool:
    """The kernel needs no mask, but the card does. Like the definition, this looks at one corner."""
    if mask is None or mask.shape != CAUSAL_TEMPLATE_SHAPE or mask.itemsize != 1 or not mask.is_cpu:
        return False
    values = mask.numpy()
    return bool(values[0, 1] and not (values[0, 0] or values[1, 0] or values[1, 1]))
