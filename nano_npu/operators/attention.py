"""Fused infer attention: softmax(scale * q k^T) v for each request of a batch, paged or not."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from nano_npu.operators.common import Unsupported, eager_only, only, refuses_unsupported, uninitialised
from nano_npu.operators.layouts import Lengths, gather_requests, in_layout, split_requests, token_major

UNBOUNDED = 2**31 - 1
MAX_SCORES = 2**22  # float32 scores alive at once
# A suffix is the layout of the output.
_LAYOUTS = [
    "BSH",
    "BSND",
    "BNSD",
    "TND",
    "NTD",
    "TND_NTD",
    "NTD_TND",
    "BNSD_BSND",
    "BSH_BNSD",
    "BSND_BNSD",
    "BSH_NBSD",
    "BSND_NBSD",
    "BNSD_NBSD",
]


def query_blocks(num_queries: int, scores_per_query: int) -> Iterator[slice]:
    step = max(1, MAX_SCORES // max(1, scores_per_query))
    return (slice(start, min(start + step, num_queries)) for start in range(0, num_queries, step))


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 q [S, N, D] on k and v [L, Nkv, D], except where `hidden` [S, L]. Returns (out, LSE [S, N, 1]).

    A query that sees no key gives zeros, and the LSE of +inf by which the card marks an invalid row.
    """
    scores = torch.einsum("skgd,lkd->kgsl", q.unflatten(1, (k.shape[1], -1)) * scale, k)
    lse = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1, keepdim=True)
    blind = lse == -torch.inf
    out = torch.einsum("kgsl,lkd->skgd", scores.softmax(-1).masked_fill_(blind, 0), v)
    return out.flatten(1, 2), lse.masked_fill_(blind, torch.inf).flatten(0, 1).transpose(0, 1)


def _full_masks(mask: Tensor | None, sparse_mode: int, query: Tensor) -> Tensor | None:
    """[B, S, L] in modes 0 and 1. The other modes take one causal template, which serves any length."""
    if sparse_mode == 0 and mask is None:
        return None
    if mask is None:
        raise ValueError(f"sparse_mode={sparse_mode} needs atten_mask")
    if sparse_mode > 1:
        corner = mask.flatten(0, -2)[:2, :2].bool().tolist()
        if mask.shape[-2:] != (2048, 2048) or corner != [[False, True], [False, False]]:
            raise ValueError(f"sparse_mode={sparse_mode} needs a 2048 x 2048 mask, set above the diagonal")
        return None
    if query.dim() == 3 or (mask.dim() == 4 and mask.shape[1] != 1):
        raise NotImplementedError("a full atten_mask is defined neither in TND nor per head")
    if mask.dim() == 2:  # [B, L] for single queries, otherwise [S, L]
        mask = mask[:, None] if query.shape[1] == 1 else mask[None]
    return mask.flatten(0, -3).bool().expand(len(query), -1, -1)


@eager_only("takes its shapes from the lengths, which no update can patch")
@refuses_unsupported
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Unsupported = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    dequant_scale1: Unsupported = None,
    quant_scale1: Unsupported = None,
    dequant_scale2: Unsupported = None,
    quant_scale2: Unsupported = None,
    quant_offset2: Unsupported = None,
    antiquant_scale: Unsupported = None,
    antiquant_offset: Unsupported = None,
    key_antiquant_scale: Unsupported = None,
    key_antiquant_offset: Unsupported = None,
    value_antiquant_scale: Unsupported = None,
    value_antiquant_offset: Unsupported = None,
    block_table: Tensor | None = None,
    query_padding_size: Unsupported = None,
    kv_padding_size: Unsupported = None,
    key_shared_prefix: Unsupported = None,
    value_shared_prefix: Unsupported = None,
    actual_shared_prefix_len: Unsupported = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Unsupported = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: Unsupported = 0,
    key_antiquant_mode: Unsupported = 0,
    value_antiquant_mode: Unsupported = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns (out, LSE). MLA's `query_rope` and `key_rope` are further channels of query and key.

    `sparse_mode` 0 and 1 take a full mask, if any; 2 is causal from the first key, 3 is causal from the
    last key, and 4 is a band of `pre_tokens` and `next_tokens` around 3's diagonal.
    """
    only("input_layout", input_layout, *_LAYOUTS)
    only("sparse_mode", sparse_mode, 0, 1, 2, 3, 4)
    only("inner_precise", inner_precise, 0, 1, 2, 3)  # each trades away precision that float32 keeps
    only("floating-point inputs", all(x.is_floating_point() for x in (query, key, value)), True)
    if (query_rope is None) != (key_rope is None):
        raise ValueError("query_rope and key_rope come together")
    layout = input_layout.split("_")[0]
    out_layout = input_layout.split("_")[-1]
    num_kv_heads = num_key_value_heads or num_heads

    def kv_view(x: Tensor) -> Tensor:
        if block_table is None:
            return token_major(x, layout, num_kv_heads)
        only("a paged cache's rank", x.dim(), 3, 4)
        cache = token_major(x, "BSH" if x.dim() == 3 else "BNSD", num_kv_heads)  # blocks in place of B
        if cache.shape[1] != block_size:
            raise ValueError(f"block_size is {block_size}, but the cache's blocks hold {cache.shape[1]}")
        return cache

    def kv_requests(x: Tensor) -> Iterable[Tensor]:
        if block_table is None:
            return split_requests(kv_view(x), actual_seq_lengths_kv)
        return gather_requests(kv_view(x), block_table, actual_seq_lengths_kv)

    query = token_major(query, layout, num_heads)
    out = uninitialised(query, (*query.shape[:-1], kv_view(value).shape[-1]))
    lse = query.new_full((*query.shape[:-1], 1), torch.inf, dtype=torch.float32)
    if out.numel() and not out.is_meta:
        if "S" in layout and query.shape[1] == 1:  # the decode kernel has no use for these
            actual_seq_lengths = None
            if query_rope is None and (atten_mask is None or atten_mask.shape[-2:] != (2048, 2048)):
                sparse_mode = 0
                pre_tokens = next_tokens = UNBOUNDED
        masks = _full_masks(atten_mask, sparse_mode, query)
        if sparse_mode in (1, 2, 3) or atten_mask is None:
            pre_tokens = UNBOUNDED
            next_tokens = 0 if sparse_mode > 1 else UNBOUNDED
        keys = kv_requests(key)
        if query_rope is not None and key_rope is not None:
            query = torch.cat((query, token_major(query_rope, layout, num_heads)), -1)
            keys = (torch.cat(parts, -1) for parts in zip(keys, kv_requests(key_rope), strict=True))
        queries, outs, lses = (split_requests(x, actual_seq_lengths) for x in (query, out, lse))
        for request, (q, k, v) in enumerate(zip(queries, keys, kv_requests(value), strict=True)):
            if len(k) == 0:
                continue
            k = k.float()
            v = v.float()
            diagonal = torch.arange(len(q), device=q.device)[:, None]  # the key that each query lines up with
            if sparse_mode > 2:
                diagonal += len(k) - len(q)
            for rows in query_blocks(len(q), num_heads * len(k)):
                ahead = torch.arange(len(k), device=q.device) - diagonal[rows]
                hidden = (ahead > next_tokens) | (ahead < -pre_tokens)
                if masks is not None:
                    hidden |= masks[request, rows, : len(k)]
                outs[request][rows], lses[request][rows] = attend(q[rows].float(), k, v, scale, hidden)
    lse = in_layout(lse, "TND" if "T" in layout else "BNSD") if softmax_lse_flag else lse.new_empty(0)
    return in_layout(out, out_layout), lse


@eager_only("takes its shapes from the lengths, which no update can patch")
@refuses_unsupported
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Unsupported = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Unsupported = None,
    dequant_scale_key: Unsupported = None,
    dequant_offset_key: Unsupported = None,
    dequant_scale_value: Unsupported = None,
    dequant_offset_value: Unsupported = None,
    dequant_scale_key_rope: Unsupported = None,
    quant_scale_out: Unsupported = None,
    quant_offset_out: Unsupported = None,
    quant_scale_p: Unsupported = None,
    learnable_sink: Unsupported = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: Unsupported = 0,
    key_quant_mode: Unsupported = 0,
    value_quant_mode: Unsupported = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: Unsupported = None,
    key_dtype: Unsupported = None,
    value_dtype: Unsupported = None,
    query_rope_dtype: Unsupported = None,
    key_rope_dtype: Unsupported = None,
    key_shared_prefix_dtype: Unsupported = None,
    value_shared_prefix_dtype: Unsupported = None,
    dequant_scale_query_dtype: Unsupported = None,
    dequant_scale_key_dtype: Unsupported = None,
    dequant_scale_value_dtype: Unsupported = None,
    dequant_scale_key_rope_dtype: Unsupported = None,
    out_dtype: Unsupported = None,
) -> tuple[Tensor, Tensor]:
    """The same operator; five of its keywords have other names."""
    return npu_fused_infer_attention_score(
        query,
        key,
        value,
        num_heads=num_query_heads,
        scale=softmax_scale,
        actual_seq_lengths=actual_seq_qlen,
        actual_seq_lengths_kv=actual_seq_kvlen,
        softmax_lse_flag=return_softmax_lse,
        query_rope=query_rope,
        key_rope=key_rope,
        atten_mask=atten_mask,
        block_table=block_table,
        num_key_value_heads=num_key_value_heads,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        sparse_mode=sparse_mode,
        block_size=block_size,
        inner_precise=inner_precise,
    )
