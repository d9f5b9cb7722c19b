"""Sparse attention: an indexer picks the top-k keys for each query, and attention reads only those keys.

Queries are [T, N, D], and the caches are paged, [P, block_size, 1, D]. Lengths are device tensors here.
"""

import torch
from torch import Tensor, int32

from nano_npu.operators.attention import (
    attend,
    check_block_table,
    gather_requests,
    query_blocks,
    split_requests,
)
from nano_npu.operators.common import (
    ANY,
    Call,
    counts_of,
    limits_of,
    only,
    operator,
    uninitialised,
    unwrapped,
)
from nano_npu.operators.limits import (
    HALF,
    INDEX_HEAD_SIZE,
    INDEX_HEADS,
    LATENT_BLOCK_SIZES,
    LATENT_HEADS,
    LATENT_SIZE,
    ROPE_SIZE,
    allow_index_topk,
)

_READS_LENGTHS = "reads the lengths on the host"


@operator(since_cann="8.5", eager_only=_READS_LENGTHS)
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> tuple[Tensor, Tensor]:
    """Score each key by the sum over heads of weight * relu(q . k). Returns (the best keys' positions, -).

    Positions count from the start of the request. The best comes first, and -1 fills the rest of a row.
    """
    only("the layouts and sparse_mode", (layout_query, layout_key, sparse_mode), ("TND", "PA_BSND", 3))
    picks = query.new_full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    if not query.is_meta:
        requests = (split_requests(x, actual_seq_lengths_query) for x in (query, weights[..., None], picks))
        keys = gather_requests(key, block_table, actual_seq_lengths_key)
        for q, w, out, k in zip(*requests, keys, strict=True):
            count = min(sparse_count, len(k))
            for rows, ahead in query_blocks(q, k):
                scores = ((q[rows].float() @ k[:, 0].float().T).relu() * w[rows].float()).sum(1)
                scores, order = scores.masked_fill_(ahead > 0, -torch.inf).sort(descending=True, stable=True)
                out[rows, 0, :count] = order.masked_fill(scores == -torch.inf, -1)[:, :count]
    return picks, query.new_empty(0)


@limits_of(npu_lightning_indexer)
def _(call: Call) -> None:
    query = call.dense("query", HALF, ANY, INDEX_HEADS, INDEX_HEAD_SIZE)
    call.dense("weights", [query.dtype], *query.shape[:2])
    allow_index_topk("sparse_count", call.sparse_count)
    _batch_limits(call, "layout_key", "actual_seq_lengths_key")


@operator(since_cann="8.5", eager_only=_READS_LENGTHS)
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    attention_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute absorbed MLA over the keys that `sparse_indices` lists. Returns (out, -, -)."""
    only("the layouts and sparse_mode", (layout_query, layout_kv, sparse_mode), ("TND", "PA_BSND", 3))
    only("sparse_block_size", sparse_block_size, 1)
    only("attention_mode", attention_mode, 2)
    out = uninitialised(query, query.shape)
    if not query.is_meta:
        query = torch.cat((query, query_rope), -1)
        requests = (split_requests(x, actual_seq_lengths_query) for x in (query, sparse_indices, out))
        caches = (gather_requests(x, block_table, actual_seq_lengths_kv) for x in (key, key_rope, value))
        for q, picks, q_out, k, k_rope, v in zip(*requests, *caches, strict=True):
            k = torch.cat((k, k_rope), -1)
            for rows, ahead in query_blocks(q, k):
                hidden = _unlisted(picks[rows, 0], len(k)) | (ahead > 0)
                q_out[rows], _ = attend(q[rows], k, v, scale_value, hidden)
    nothing = out.new_empty(0, dtype=torch.float32)
    return out, nothing, nothing


@limits_of(npu_sparse_flash_attention)
def _(call: Call) -> None:
    query = call.dense("query", HALF, ANY, LATENT_HEADS, LATENT_SIZE)
    call.dense("value", [query.dtype], *call.key.shape)
    call.dense("query_rope", [query.dtype], *query.shape[:2], ROPE_SIZE)
    call.dense("key_rope", [query.dtype], *call.key.shape[:3], ROPE_SIZE)
    call.dense("sparse_indices", [int32], len(query), 1, ANY)
    call.allow("attention_mode", [2])
    _batch_limits(call, "layout_kv", "actual_seq_lengths_kv")


def _unlisted(picks: Tensor, num_keys: int) -> Tensor:
    """Return [rows, keys]: true for each key that a row of `picks` does not list."""
    columns = unwrapped(picks, num_keys).clamp(max=num_keys)  # -1 goes to an extra last column
    return picks.new_ones(len(picks), num_keys + 1, dtype=torch.bool).scatter_(1, columns, False)[:, :-1]


def _batch_limits(call: Call, kv_layout: str, kv_lengths: str) -> None:
    """Check the limits that both operators share. They have different names for two arguments."""
    call.allow("layout_query", ["TND"])
    call.allow(kv_layout, ["PA_BSND"])
    call.allow("sparse_mode", [0, 3])
    key = call.dense("key", [call.query.dtype], ANY, LATENT_BLOCK_SIZES, 1, call.query.shape[-1])
    query_ends = call.dense("actual_seq_lengths_query", [int32], ANY)
    call.dense(kv_lengths, [int32], len(query_ends))
    call.values(kv_lengths, range(check_block_table(call, len(query_ends)) * key.shape[1] + 1))
    if call.has_values:
        counts_of("actual_seq_lengths_query", query_ends.tolist(), len(call.query))
