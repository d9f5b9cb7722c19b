"""Fused infer attention: softmax(scale * q k^T) v for each request of a batch, paged or not.

A layout lists a tensor's axes: B requests, S tokens of one request, T tokens of all requests, N heads,
D the head size, and H = N * D. A paged cache has P blocks.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, int8, int32

from nano_npu.operators.common import (
    ANY,
    OPERATORS,
    Axis,
    Call,
    counts_of,
    limits_of,
    only,
    operator,
    uninitialised,
    unwrapped,
)
from nano_npu.operators.limits import (
    BLOCK_SIZE,
    HALF,
    HEAD_SIZES,
    LATENT_HEADS,
    LATENT_SIZE,
    MAX_CACHE_ELEMENTS,
    MAX_HEADS,
    MAX_HEADS_PER_KV_HEAD,
    MAX_KV_LEN,
    ROPE_SIZE,
    LimitError,
    allow,
    up_to,
)

UNBOUNDED = 2**31 - 1
MAX_SCORES = 2**22  # float32 scores in memory at once
MASK_SHAPE = (2048, 2048)  # of the causal mask, which is the same for every length
_NEEDS_LENGTHS = "takes its shapes from the lengths, and a graph update cannot change shapes"
LAYOUTS = ("BSH", "TND", "TND_NTD")
BSH_HEAD_SIZES = (64, 128)  # others reach an older kernel, which can change in the middle of a graph's update

# Keywords of the operator's second version, and their names in the first version.
V1_NAMES = {
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "return_softmax_lse": "softmax_lse_flag",
}

Lengths = Sequence[int] | Tensor | None


@operator(eager_only=_NEEDS_LENGTHS)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp (LSE) of the scores.

    MLA's `query_rope` and `key_rope` are extra channels of the query and the key. `sparse_mode` 0 has no
    mask, 3 is causal and aligned to the last key, and 4 is a band around that diagonal: `pre_tokens` keys
    before it and `next_tokens` after it. The layout TND_NTD gives its output as NTD.
    """
    only("input_layout", input_layout, *LAYOUTS)
    only("floating-point inputs", all(x.is_floating_point() for x in (query, key, value)), True)
    _check_mask(atten_mask, sparse_mode)
    if (query_rope is None) != (key_rope is None):
        raise ValueError("pass both query_rope and key_rope, or neither")
    if sparse_mode != 4:
        pre_tokens = UNBOUNDED
        next_tokens = 0 if sparse_mode == 3 else UNBOUNDED
    num_kv_heads = num_key_value_heads or num_heads

    out_shape = query.shape[:-1]
    if input_layout == "BSH":  # the same as TND with one token per request
        only("in BSH, a decode on a paged cache", query.shape[1] == 1 and block_table is not None, True)
        only(
            "in BSH, a mask, rope inputs or LSE",
            sparse_mode or query_rope is not None or softmax_lse_flag,
            False,
        )
        query = query[:, 0].unflatten(1, (num_heads, -1))
        actual_seq_lengths = range(1, len(query) + 1)
    if query.shape[1] != num_heads:
        raise ValueError(f"the query has {query.shape[1]} heads, but the call says {num_heads}")

    def kv_requests(x: Tensor) -> Iterable[Tensor]:
        if block_table is None:
            return split_requests(x, actual_seq_lengths_kv)
        # A paged cache is [P, block_size, Nkv * D] or [P, Nkv, block_size, D].
        cache = x.unflatten(2, (num_kv_heads, -1)) if x.dim() == 3 else x.transpose(1, 2)
        if cache.shape[1] != block_size:
            raise ValueError(f"block_size is {block_size}, but the cache's blocks hold {cache.shape[1]}")
        return gather_requests(cache, block_table, actual_seq_lengths_kv)

    value_dim = query.shape[2] * value.shape[-1] // key.shape[-1]
    out = uninitialised(query, (len(query), num_heads, value_dim))
    lse = query.new_full((len(query), num_heads, 1), torch.inf, dtype=torch.float32)
    if not query.is_meta:
        keys = kv_requests(key)
        if query_rope is not None and key_rope is not None:
            query = torch.cat((query, query_rope), -1)
            keys = (torch.cat(parts, -1) for parts in zip(keys, kv_requests(key_rope), strict=True))
        queries, outs, lses = (split_requests(x, actual_seq_lengths) for x in (query, out, lse))
        for q, k, v, q_out, q_lse in zip(queries, keys, kv_requests(value), outs, lses, strict=True):
            for rows, ahead in query_blocks(q, k):
                hidden = (ahead > next_tokens) | (ahead < -pre_tokens)
                q_out[rows], q_lse[rows] = attend(q[rows], k, v, scale, hidden)

    out = out.view(*out_shape, -1)
    if input_layout == "TND_NTD":
        out = out.transpose(0, 1).contiguous()
    return out, lse if softmax_lse_flag else lse.new_empty(0)


@limits_of(npu_fused_infer_attention_score)
def _attention_limits(call: Call) -> None:
    call.allow("input_layout", LAYOUTS)
    is_tnd = call.input_layout != "BSH"
    is_paged = call.block_table is not None
    heads = call.num_heads
    kv_heads = call.num_key_value_heads or heads
    query = call.dense("query", HALF, ANY, heads if is_tnd else 1, ANY)
    size = query.shape[2] if is_tnd else query.shape[2] // heads

    def check_kv(name: str, size: int) -> None:
        axes: list[Axis] = [kv_heads, size]
        if is_paged:
            axes = [BLOCK_SIZE, kv_heads * size] if call.key.dim() == 3 else [kv_heads, BLOCK_SIZE, size]
        call.dense(name, [query.dtype], ANY, *axes)

    check_kv("key", size)
    check_kv("value", size)
    has_rope = call.query_rope is not None or call.key_rope is not None
    if has_rope:
        allow("with rope inputs, query's head size", size, [128, LATENT_SIZE])
        call.dense("query_rope", [query.dtype], ANY, heads, ROPE_SIZE)
        check_kv("key_rope", ROPE_SIZE)
    if has_rope and size == LATENT_SIZE:  # absorbed MLA
        call.allow("num_heads", LATENT_HEADS, "pad the heads")
        allow("num_key_value_heads", kv_heads, [1])
        call.allow("softmax_lse_flag", [False])
    else:
        allow("query's head size", size, HEAD_SIZES if is_tnd else BSH_HEAD_SIZES)
        call.allow("num_heads", up_to(MAX_HEADS))
        allow("num_heads / num_key_value_heads", heads / kv_heads, up_to(MAX_HEADS_PER_KV_HEAD))

    # In TND both lists of lengths are running totals, except the KV lengths of a paged cache.
    q_lens = [1] * len(query)
    if is_tnd:
        q_lens = counts_of("actual_seq_lengths", call.actual_seq_lengths, len(query))
    kv_lens = call.actual_seq_lengths_kv
    if not is_paged:
        kv_lens = counts_of("actual_seq_lengths_kv", kv_lens, len(call.key))
    elif not isinstance(kv_lens, list | tuple):
        raise LimitError("actual_seq_lengths_kv must be a list on the host")
    allow("the length of actual_seq_lengths_kv", len(kv_lens), [len(q_lens)])
    if is_paged:
        call.allow("num_key_value_heads", [kv_heads], "always pass it")
        call.allow("block_size", [BLOCK_SIZE])
        allow("key's number of elements", call.key.numel(), up_to(MAX_CACHE_ELEMENTS), "lower num_blocks")
        longest = min(MAX_KV_LEN, check_block_table(call, len(q_lens)) * BLOCK_SIZE)
        for length in (min(kv_lens), max(kv_lens)):
            allow("a value in actual_seq_lengths_kv", length, range(longest + 1))

    call.allow("sparse_mode", [0, 3, 4])
    if call.sparse_mode:
        call.dense("atten_mask", [int8, torch.bool, torch.uint8], *MASK_SHAPE)
        if any(0 < keys < queries for queries, keys in zip(q_lens, kv_lens, strict=True)):
            raise LimitError("actual_seq_lengths_kv must count each request's new tokens too")
    elif call.atten_mask is not None:
        raise LimitError("atten_mask must be None with sparse_mode 0")


def check_block_table(call: Call, num_requests: int) -> int:
    """Check the limits on `block_table`, and return its width."""
    table = call.dense("block_table", [int32], num_requests, ANY)
    call.values("block_table", range(len(call.key)))
    return table.shape[1]


@operator(eager_only=_NEEDS_LENGTHS)
def npu_fused_infer_attention_score_v2(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Call the first version, which differs only in the names of five keywords."""
    return npu_fused_infer_attention_score(query, key, value, **_in_v1_names(options))


@limits_of(npu_fused_infer_attention_score_v2)
def _(call: Call) -> None:
    v1 = OPERATORS["npu_fused_infer_attention_score"]
    vars(call).update(v1.bind(call.query, call.key, call.value, **_in_v1_names(call.options)))
    v1.limits(call)


def _in_v1_names(options: dict[str, Any]) -> dict[str, Any]:
    only("the first version's keywords", options.keys() & V1_NAMES.values(), set())
    return {V1_NAMES.get(name, name): value for name, value in options.items()}


def _check_mask(mask: Tensor | None, sparse_mode: int) -> None:
    only("sparse_mode", sparse_mode, 0, 3, 4)
    if sparse_mode == 0:
        only("with sparse_mode 0, a mask", mask is not None, False)
    elif not is_causal_mask(mask):
        raise ValueError(f"sparse_mode={sparse_mode} needs a 2048 x 2048 mask, set above the diagonal")


def is_causal_mask(mask: Tensor | None) -> bool:
    """Check the mask's shape, and the values in one corner."""
    if mask is None or mask.shape != MASK_SHAPE:
        return False
    return mask.is_meta or mask[:2, :2].tolist() == [[0, 1], [0, 0]]


# Helpers that work on one request at a time. The sparse operators use them too.


def split_requests(x: Tensor, running_totals: Lengths) -> list[Tensor]:
    """Return a view of each request's rows of `x` [T, ...]."""
    ends = [0, *_on_host(running_totals)]
    if ends != sorted(ends) or ends[-1] != len(x):
        raise ValueError(f"TND lengths must be running totals that end at {len(x)}, not {ends[1:]}")
    return [x[start:end] for start, end in pairwise(ends)]


def gather_requests(cache: Tensor, block_table: Tensor, lengths: Lengths) -> Iterator[Tensor]:
    """Copy each request's tokens out of a cache [P, block_size, N, D]. `lengths` are not running totals."""
    num_blocks, block_size = cache.shape[:2]
    for row, length in zip(block_table, _on_host(lengths), strict=True):
        if not 0 <= length <= len(row) * block_size:
            raise ValueError(f"the KV length {length} does not fit the block table")
        blocks = unwrapped(row[: math.ceil(length / block_size)], num_blocks)
        yield cache[blocks].flatten(0, 1)[:length]


def _on_host(lengths: Lengths) -> list[int]:
    return lengths.tolist() if isinstance(lengths, Tensor) else list(lengths or ())


def query_blocks(q: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Split a request's queries into blocks, to bound the memory for scores. No keys give no blocks.

    Yields a block's rows, and [rows, keys]: how far each key lies after the query's own position.
    """
    if len(k) == 0:
        return
    positions = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    step = max(1, MAX_SCORES // (q.shape[1] * len(k)))
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        yield rows, torch.arange(len(k), device=q.device) - positions[rows]


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Attend with q [S, N, D] to k and v [L, Nkv, D], except where `hidden` [S, L]. Returns (out, LSE).

    A query that sees no key gives zeros and an LSE of +inf, which is how the card reports an invalid row.
    """
    scores = torch.einsum("skgd,lkd->kgsl", q.float().unflatten(1, (k.shape[1], -1)) * scale, k.float())
    lse = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1, keepdim=True)
    blind = lse == -torch.inf
    out = torch.einsum("kgsl,lkd->skgd", scores.softmax(-1).masked_fill_(blind, 0), v.float())
    return out.flatten(1, 2), lse.masked_fill_(blind, torch.inf).flatten(0, 1).transpose(0, 1)
