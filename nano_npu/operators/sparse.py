"""Sparse attention: an indexer picks each query's keys, and attention reads only those.

Lengths are device tensors here, and all query heads share one key head.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from nano_npu.operators.attention import attend, query_blocks
from nano_npu.operators.common import Unsupported, eager_only, only, refuses_unsupported, uninitialised
from nano_npu.operators.layouts import gather_requests, split_requests

UNBOUNDED = 2**63 - 1


def _check_layouts(layout_query: str, layout_key: str, key: Tensor, block_table: Tensor | None) -> None:
    only("layout_query", layout_query, "BSND", "TND")
    only("the keys' layout", layout_key, layout_query if block_table is None else "PA_BSND")
    only("the number of key heads", key.shape[-2], 1)


def _key_requests(x: Tensor, block_table: Tensor | None, lengths: Tensor | None) -> Iterable[Tensor]:
    return split_requests(x, lengths) if block_table is None else gather_requests(x, block_table, lengths)


def _future(rows: slice, q: Tensor, k: Tensor, sparse_mode: int) -> Tensor:
    """[rows, keys]: in mode 3, the keys after each query, the last query being the last key."""
    positions = torch.arange(len(k) - len(q), len(k), device=q.device)[rows, None]
    return (torch.arange(len(k), device=q.device) > positions) & (sparse_mode == 3)


def _unlisted(indices: Tensor, num_keys: int, run_length: int) -> Tensor:
    """[rows, keys]: the keys outside all the runs that a row of `indices` lists."""
    runs = indices.long()
    runs = runs.masked_fill((runs < 0) | (runs > num_keys), num_keys)  # a column that no key reads
    listed = runs.new_zeros(len(runs), num_keys + 1, dtype=torch.bool).scatter_(1, runs, True)
    return ~listed[:, torch.arange(num_keys, device=runs.device) // run_length]


@eager_only("reads the lengths on the host")
@refuses_unsupported
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: Unsupported = UNBOUNDED,
    next_tokens: Unsupported = UNBOUNDED,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each query's best keys by the sum over heads of weight * relu(q . k). Returns (positions, scores).

    Positions count within the request, best first, and -1 fills the rest.
    """
    _check_layouts(layout_query, layout_key, key, block_table)
    only("sparse_mode", sparse_mode, 0, 3)
    indices = query.new_full((*query.shape[:-2], 1, sparse_count), -1, dtype=torch.int32)
    values = query.new_full(indices.shape, -torch.inf)
    if query.numel() and not query.is_meta:
        per_query = (query, weights[..., None], indices, values)
        requests = (split_requests(x, actual_seq_lengths_query) for x in per_query)
        keys = _key_requests(key, block_table, actual_seq_lengths_key)
        for q, w, index_out, value_out, k in zip(*requests, keys, strict=True):
            k = k[:, 0].float()
            count = min(sparse_count, len(k))
            for rows in query_blocks(len(q), q.shape[1] * len(k)):
                scores = ((q[rows].float() @ k.T).relu() * w[rows].float()).sum(1)
                scores.masked_fill_(_future(rows, q, k, sparse_mode), -torch.inf)
                scores, order = scores.sort(descending=True, stable=True)
                index_out[rows, 0, :count] = order.masked_fill(scores == -torch.inf, -1)[:, :count]
                value_out[rows, 0, :count] = scores[:, :count]
    return indices, values if return_value else values.new_empty(0)


@eager_only("reads the lengths on the host")
@refuses_unsupported
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: Unsupported = UNBOUNDED,
    next_tokens: Unsupported = UNBOUNDED,
    attention_mode: int = 0,
    return_softmax_lse: Unsupported = False,
    sinks: Unsupported = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention on the runs of `sparse_block_size` keys that `sparse_indices` lists. Returns (out, _, _)."""
    _check_layouts(layout_query, layout_kv, key, block_table)
    only("sparse_mode", sparse_mode, 0, 3)
    only("attention_mode", attention_mode, 0, 2)  # 2 declares absorbed MLA; the formula is the same
    if value is None:
        raise NotImplementedError("npu_sparse_flash_attention is defined only with a value")
    if (query_rope is None) != (key_rope is None):
        raise ValueError("query_rope and key_rope come together")
    out = uninitialised(query, query.shape)
    if out.numel() and not out.is_meta:
        keys, values = (_key_requests(x, block_table, actual_seq_lengths_kv) for x in (key, value))
        if query_rope is not None and key_rope is not None:
            query = torch.cat((query, query_rope), -1)
            ropes = _key_requests(key_rope, block_table, actual_seq_lengths_kv)
            keys = (torch.cat(parts, -1) for parts in zip(keys, ropes, strict=True))
        requests = (split_requests(x, actual_seq_lengths_query) for x in (query, sparse_indices, out))
        for q, indices, result, k, v in zip(*requests, keys, values, strict=True):
            if len(k) == 0:
                continue
            k = k.float()
            v = v.float()
            for rows in query_blocks(len(q), q.shape[1] * len(k)):
                hidden = _unlisted(indices[rows, 0], len(k), sparse_block_size)
                hidden |= _future(rows, q, k, sparse_mode)
                result[rows], _ = attend(q[rows].float(), k, v, scale_value, hidden)
    return out, out.new_empty(0, dtype=torch.float32), out.new_empty(0, dtype=torch.float32)
