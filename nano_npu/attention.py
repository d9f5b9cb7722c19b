"""Attention over the paged KV cache, with Ascend's fused operators.

This file decides what each kind of attention caches, which operator it calls, and with which layout and mask:

- `Attention`: multi-head and grouped-query attention. Most models need only this, so a first reader can stop
  after it.
- `LatentAttention`: multi-head latent attention (MLA). It chooses between the absorbed and expanded forms.
- `SparseAttention`: MLA over the tokens that an indexer selects.
- `full_attention`: attention without a cache, for vision towers.

Shapes: a step has T tokens. A rank has N query heads and Nkv KV heads of size D. The cache has P blocks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.config import MAX_DRAFTS
from nano_npu.device import Device
from nano_npu.device.base import Operators
from nano_npu.operators.attention import BSH_HEAD_SIZES
from nano_npu.operators.limits import (
    CPU_ONLY,
    HEAD_SIZES,
    INDEX_HEAD_SIZE,
    INDEX_HEADS,
    LATENT_HEADS,
    LATENT_SIZE,
    MAX_HEADS,
    MAX_HEADS_PER_KV_HEAD,
    MAX_TOKEN_MAJOR_WIDTH,
    ROPE_SIZE,
    allow,
    allow_index_topk,
    up_to,
)

# Values of the operators' `sparse_mode`, which is their name for the kind of mask.
_NO_MASK = 0
_CAUSAL = 3  # the mask is aligned to the last key, so it is also correct after a cached prefix
_BAND = 4  # aligned in the same way


class CachedLayer:
    """A layer with a cache of earlier tokens. It declares its shapes, and `memory.py` allocates `cache`."""

    token_shapes: tuple[tuple[int, ...], ...] = ()  # each becomes a paged tensor, [P, block_size, *shape]
    state_shapes: tuple[tuple[int, ...], ...] = ()  # each becomes a pool of states, [slots, *shape]
    captures_mixed = False  # whether one full graph can serve any mix of request lengths
    cache: list[Tensor]

    def host_lengths(self, batch: Batch) -> dict[str, list[int]]:
        """Return the operator's host-list arguments, by name. Each graph replay must be updated with them.

        Include the lists that never change, so that `Device.prepare_update` can speed them up too.
        """
        return {}

    def before_step(self, batch: Batch) -> None:
        """Do work that few steps need, outside the graphs. Called only for a layer with `state_shapes`."""


@dataclass(frozen=True)
class AttentionSpec:
    """The heads of one rank."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    causal: bool = True  # without it, a request's new tokens all see each other
    window: int | None = None  # how many keys a causal query sees, its own included; None for all

    def check_limits(self) -> None:
        allow("the head size", self.head_dim, HEAD_SIZES, CPU_ONLY)
        allow("the number of heads per rank", self.num_heads, up_to(MAX_HEADS), "raise tp_size")
        group_size = self.num_heads / self.num_kv_heads
        allow("the number of heads per KV head", group_size, up_to(MAX_HEADS_PER_KV_HEAD), "raise tp_size")


class Attention(CachedLayer):
    """Multi-head and grouped-query attention. One call serves any mix of prefill, decode and draft tokens."""

    captures_mixed = True

    def __init__(self, spec: AttentionSpec, device: Device) -> None:
        if device.limited:
            spec.check_limits()
        self.spec = spec
        self.device = device
        kv_shape = (spec.num_kv_heads, spec.head_dim)
        self.token_shapes = (kv_shape, kv_shape)  # keys and values

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """q is [T, N, D], and k and v are [T, Nkv, D]. Returns [T, N * D]."""
        self.write(k, v, batch)  # first, so that attention reads both old and new keys from the cache
        # This calls `self._attend(batch, q)`. A piecewise graph ends before that call and resumes after it.
        return batch.between_graphs(self._attend, q).flatten(1)

    def write(self, k: Tensor, v: Tensor, batch: Batch) -> None:
        keys, values = self.cache
        # Row indices into the cache, viewed as [P * block_size, Nkv, D].
        slots = batch.on_device.slot_mapping[:, 0]
        self.device.ops.npu_scatter_pa_kv_cache(k, v.contiguous(), keys, values, slots, cache_mode="Norm")

    def _attend(self, batch: Batch, q: Tensor) -> Tensor:
        """Call the fused operator. It reads the cache in place, and computes for each request i:

        rows = q[query_ends[i - 1] : query_ends[i]]
        k = keys[block_table[i]].flatten(0, 1)[: kv_lens[i]]  # and the same for v
        softmax(rows @ k.T * scale + mask) @ v  # for each head
        """
        keys, values = self.cache
        layout: dict[str, Any]
        if self._is_plain_decode(batch):
            # Decode: a single query attends to all its keys, so it needs no mask. This layout also needs no
            # query lengths, which every graph update would have to copy.
            q = q.view(len(q), 1, -1)
            layout = {"input_layout": "BSH"}  # q's axes: requests, their tokens, heads * head size
        else:
            layout = {
                "input_layout": "TND",  # q's axes: all requests' tokens, heads, head size
                "actual_seq_lengths": batch.query_ends,  # a cumulative sum
                **_mask_arguments(self.device, self.spec.causal, self.spec.window),
            }
        out, _ = self.device.ops.npu_fused_infer_attention_score(
            q,
            keys.flatten(2),  # with four axes, the operator would expect the heads before the tokens
            values.flatten(2),
            num_heads=self.spec.num_heads,
            num_key_value_heads=self.spec.num_kv_heads,
            scale=self.spec.scale,
            actual_seq_lengths_kv=batch.kv_lens,  # each request's length, not a total
            block_table=batch.on_device.block_table,
            block_size=keys.shape[1],
            **layout,
        )
        return out.view(-1, self.spec.num_heads, self.spec.head_dim)

    def _is_plain_decode(self, batch: Batch) -> bool:
        # In a mixed batch, `query_len` is 0.
        return batch.query_len == 1 and not self.spec.window and self.spec.head_dim in BSH_HEAD_SIZES

    def host_lengths(self, batch: Batch) -> dict[str, list[int]]:
        if self._is_plain_decode(batch):
            return {"actual_seq_lengths_kv": batch.kv_lens}
        return {"actual_seq_lengths": batch.query_ends, "actual_seq_lengths_kv": batch.kv_lens}


def _mask_arguments(device: Device, causal: bool, window: int | None = None) -> dict[str, Any]:
    mask = device.causal_mask
    if window:  # `pre_tokens` does not count the query's own key
        return {"sparse_mode": _BAND, "atten_mask": mask, "pre_tokens": window - 1, "next_tokens": 0}
    if causal:
        return {"sparse_mode": _CAUSAL, "atten_mask": mask}
    return {"sparse_mode": _NO_MASK}


# ------------------------------------------------------------------------------------------------------------
# Most models need nothing below. The rest is latent attention, sparse attention and vision towers.
# ------------------------------------------------------------------------------------------------------------

# Multi-head latent attention (MLA)
#
# Each token caches one latent of size C, and one rotated (RoPE) key of size R that all heads share. Each
# head's key and value are linear projections of the latent. A head's query has two parts: one for that key,
# and one for the rotated key. layers/latent.py makes the queries, and writes the new tokens to the cache
# before attention is called.


@dataclass(frozen=True)
class LatentSpec:
    """The heads of one rank."""

    num_heads: int
    latent_dim: int  # C
    rope_dim: int  # R
    scale: float

    def check_limits(self) -> None:
        allow("MLA's rope size", self.rope_dim, [ROPE_SIZE], CPU_ONLY)
        allow("MLA's latent size", self.latent_dim, [LATENT_SIZE], CPU_ONLY)
        allow("the number of heads per rank", self.num_heads, up_to(LATENT_HEADS[-1]), "raise tp_size")


class LatentQueries(NamedTuple):
    """The two parts of each head's query."""

    q: Tensor  # [T, N, D], or [T, N, C] after `UpProjections.absorb`
    q_rope: Tensor  # [T, N, R]
    is_absorbed: bool = False


class UpProjections:
    """The projections from a latent to each head's key and value. Apply them with `expand` or `absorb`."""

    def __init__(self, ops: Operators, to_keys: Tensor, to_values: Tensor) -> None:
        self.ops = ops
        self.to_keys = to_keys  # [N, D, C]
        self.to_values = to_values  # [N, C, D]; both are stored in the layout that the absorbed form uses
        self.num_heads = len(to_keys)
        self.padded_heads = 1 << (self.num_heads - 1).bit_length()  # the operators need a power of two

    def expand(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Project latents [T, C] to ordinary keys and values, [T, N, D] each."""
        k = F.linear(latents, self.to_keys.flatten(0, 1)).unflatten(1, (self.num_heads, -1))
        v = torch.bmm(latents.expand(self.num_heads, -1, -1), self.to_values)
        return k, v.transpose(0, 1).contiguous()

    def absorb(self, queries: LatentQueries) -> tuple[Tensor, Tensor]:
        """Apply the key projection to the queries instead, so that they can attend to the latents."""
        q, q_rope, is_absorbed = queries
        if not is_absorbed:
            q = self._by_head(q.contiguous().transpose(0, 1), self.to_keys)
        if self.padded_heads > self.num_heads:
            padding = (0, 0, 0, self.padded_heads - self.num_heads)
            q = F.pad(q, padding)
            q_rope = F.pad(q_rope, padding)
        return q, q_rope

    def values(self, latents: Tensor) -> Tensor:
        """After `absorb`: project each head's weighted sum of latents, [N, T, C], to values, [T, N, D]."""
        return self._by_head(latents[: self.num_heads], self.to_values)

    def _by_head(self, x: Tensor, weight: Tensor) -> Tensor:
        """Multiply [N, T, K] by [N, K, F] to get [T, N, F]. Either N or T can be x's outer axis in memory."""
        num_heads, _, size = x.shape
        by_token = x.transpose(0, 1)
        if by_token.is_contiguous() and num_heads * size <= MAX_TOKEN_MAJOR_WIDTH:
            return self.ops.npu_transpose_batchmatmul(by_token, weight, perm_x1=[1, 0, 2], perm_y=[1, 0, 2])
        return self.ops.npu_transpose_batchmatmul(x.contiguous(), weight, perm_x1=[0, 1, 2], perm_y=[1, 0, 2])


class _Piece(NamedTuple):
    """A subset of a step's queries, with a subset of their keys."""

    rows: slice
    query_ends: list[int]
    key_ends: list[int]
    slots: Tensor  # of the keys


class LatentAttention(CachedLayer):
    """MLA.

    Short queries use the absorbed form. Long ones expand the latents, which needs a third of the FLOPs.
    """

    MAX_ABSORBED = MAX_DRAFTS + 1  # a request with more query tokens uses the expanded form
    PIECE = 4096  # cached tokens that are expanded at once

    def __init__(self, spec: LatentSpec, up: UpProjections, device: Device) -> None:
        if device.limited:
            spec.check_limits()
        self.spec = spec
        self.up = up
        self.device = device
        # Each part has its own tensor, because the operators reject slices of a wider one.
        self.token_shapes = ((1, spec.latent_dim), (1, spec.rope_dim))

    def __call__(self, queries: LatentQueries, batch: Batch) -> Tensor:
        """Returns [T, N * D]."""
        if queries.is_absorbed:
            return self._absorbed(batch, queries, len(batch.kv_lens)).flatten(1)
        return batch.between_graphs(self._attend, queries.q, queries.q_rope).flatten(1)

    def absorbs_all(self, batch: Batch) -> bool:
        """Return whether all queries may arrive absorbed.

        Never in a piecewise graph, because it must serve any batch.
        """
        return batch.is_uniform and batch.query_len <= self.MAX_ABSORBED

    def host_lengths(self, batch: Batch) -> dict[str, list[int]]:
        return {"actual_seq_qlen": batch.query_ends, "actual_seq_kvlen": batch.kv_lens}

    def _attend(self, batch: Batch, q: Tensor, q_rope: Tensor) -> Tensor:
        # Running requests come first in a batch, so the requests with short queries are at its start.
        num_short = 0
        short_rows = 0
        for query_len in batch.query_lens:
            if query_len > self.MAX_ABSORBED:
                break
            num_short += 1
            short_rows += query_len

        outputs = []
        if short_rows > 0:
            short = LatentQueries(q[:short_rows], q_rope[:short_rows])
            outputs.append(self._absorbed(batch, short, num_short))
        if short_rows < len(q):
            outputs.append(self._expanded(batch, q[short_rows:].contiguous(), q_rope[short_rows:], num_short))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _absorbed(self, batch: Batch, queries: LatentQueries, num_requests: int) -> Tensor:
        """Compute the first `num_requests` requests.

        The paged latents act as one KV head: both key and value.
        """
        q, q_rope = self.up.absorb(queries)
        # This operator expects the head before the tokens: [P, 1, block_size, size].
        latents, k_rope = (cache.view(len(cache), 1, -1, cache.shape[-1]) for cache in self.cache)
        out, _ = self.device.ops.npu_fused_infer_attention_score_v2(
            q,
            latents,
            latents,
            query_rope=q_rope,
            key_rope=k_rope,
            input_layout="TND_NTD",
            num_query_heads=self.up.padded_heads,
            num_key_value_heads=1,
            softmax_scale=self.spec.scale,
            actual_seq_qlen=batch.query_ends[:num_requests],
            actual_seq_kvlen=batch.kv_lens[:num_requests],
            block_table=batch.on_device.block_table[:num_requests],
            block_size=latents.shape[2],
            **_mask_arguments(self.device, causal=True),
        )
        return self.up.values(out)

    def _expanded(self, batch: Batch, q: Tensor, q_rope: Tensor, first_request: int) -> Tensor:
        """Attend to the new tokens, then to the cached tokens one piece at a time, to limit memory use."""
        if "pieces" not in batch.shared:
            batch.shared["pieces"] = self._pieces(batch, first_request)
        new_tokens, *cached_pieces = batch.shared["pieces"]

        out, log_sum = self._attend_piece(q, q_rope, new_tokens, causal=True)
        for piece in cached_pieces:
            piece_out, piece_log_sum = self._attend_piece(q, q_rope, piece, causal=False)
            # Merge two softmax results, weighted by their denominators.
            piece_weight = torch.sigmoid(piece_log_sum - log_sum[piece.rows])
            out[piece.rows].lerp_(piece_out, piece_weight)
            log_sum[piece.rows] = torch.logaddexp(log_sum[piece.rows], piece_log_sum)
        return out.to(q.dtype)

    def _pieces(self, batch: Batch, first_request: int) -> list[_Piece]:
        """Split the keys of the requests from `first_request` on into pieces.

        The first piece has all their new tokens. The other pieces have their cached tokens.
        """
        block_size = self.cache[0].shape[1]
        query_lens = batch.query_lens[first_request:]
        query_ends = np.cumsum(query_lens).tolist()
        num_rows = query_ends[-1]
        new_slots = batch.on_device.slot_mapping[-num_rows:, 0]
        pieces = [_Piece(slice(None), query_ends, query_ends, new_slots)]

        for request, (query_len, end) in enumerate(zip(query_lens, query_ends, strict=True), first_request):
            rows = slice(end - query_len, end)
            blocks = batch.on_host.block_table[request]
            num_cached = batch.kv_lens[request] - query_len
            for start in range(0, num_cached, self.PIECE):
                positions = np.arange(start, min(start + self.PIECE, num_cached))
                block_indices, offsets = np.divmod(positions, block_size)
                slots = self.device.upload(blocks[block_indices] * block_size + offsets)
                pieces.append(_Piece(rows, [query_len], [len(slots)], slots))
        return pieces

    def _attend_piece(self, q: Tensor, q_rope: Tensor, piece: _Piece, causal: bool) -> tuple[Tensor, Tensor]:
        """Attend to one piece's keys.

        Returns the output in float32, and the log of the softmax denominator.
        """
        num_heads = self.spec.num_heads
        latents, k_rope = (x.flatten(0, 1).index_select(0, piece.slots).to(q.dtype) for x in self.cache)
        k, v = self.up.expand(latents[:, 0])
        q = q[piece.rows]
        rope = {"query_rope": q_rope[piece.rows], "key_rope": k_rope.expand(-1, num_heads, -1).contiguous()}
        if k.shape[2] + self.spec.rope_dim == v.shape[2]:
            # The operator takes rope inputs only beside heads of 128. GLM's two parts make an ordinary head.
            q = torch.cat([q, rope.pop("query_rope")], dim=2)
            k = torch.cat([k, rope.pop("key_rope")], dim=2)
        out, log_sum = self.device.ops.npu_fused_infer_attention_score(
            q,
            k,
            v,
            **rope,
            input_layout="TND",
            num_heads=num_heads,
            num_key_value_heads=num_heads,
            scale=self.spec.scale,
            actual_seq_lengths=piece.query_ends,
            actual_seq_lengths_kv=piece.key_ends,
            softmax_lse_flag=True,
            **_mask_arguments(self.device, causal),
        )
        return out.float(), log_sum


# Sparse attention


@dataclass(frozen=True)
class IndexSpec:
    """The indexer's heads, and how many keys it selects for each query."""

    num_heads: int
    head_dim: int
    top_k: int

    def check_limits(self) -> None:
        allow("index_head_dim", self.head_dim, [INDEX_HEAD_SIZE], CPU_ONLY)
        allow("the number of indexer heads", self.num_heads, INDEX_HEADS, CPU_ONLY)
        allow_index_topk("index_topk", self.top_k, CPU_ONLY)


class IndexInputs(NamedTuple):
    """The tensors from which the indexer scores the keys."""

    q: Tensor  # [T, heads, size]
    k: Tensor  # [T, 1, size]
    head_weights: Tensor  # [T, heads]


class SparseAttention(CachedLayer):
    """Absorbed MLA over only the tokens that a small indexer selects for each query.

    Its operators read their lengths on the device, so a graph needs no update. A layer without an indexer
    reuses the picks of the last layer that has one.
    """

    captures_mixed = True

    def __init__(self, spec: LatentSpec, index: IndexSpec | None, up: UpProjections, device: Device) -> None:
        if device.limited:
            spec.check_limits()
        self.spec = spec
        self.up = up
        self.device = device
        self.token_shapes = ((1, spec.latent_dim), (1, spec.rope_dim))
        if index:
            if device.limited:
                index.check_limits()
            self.top_k = index.top_k
            self.token_shapes += ((1, index.head_dim),)

    def __call__(self, queries: LatentQueries, index: IndexInputs | None, batch: Batch) -> Tensor:
        """Returns [T, N * D]."""
        scoring = []
        if index:
            slots = batch.on_device.slot_mapping
            self.device.ops.npu_scatter_nd_update_(self.cache[2].flatten(0, 1), slots, index.k)
            scoring = [index.q, index.head_weights]
        out = batch.between_graphs(self._attend, *self.up.absorb(queries), *scoring)
        return self.up.values(out.transpose(0, 1)).flatten(1)

    def absorbs_all(self, batch: Batch) -> bool:
        return True

    def _attend(self, batch: Batch, q: Tensor, q_rope: Tensor, *scoring: Tensor) -> Tensor:
        latents, k_rope = self.cache[:2]
        indices = batch.on_device
        if scoring:
            index_q, head_weights = scoring
            batch.shared["picks"], _ = self.device.ops.npu_lightning_indexer(
                index_q,
                self.cache[2],
                head_weights,
                actual_seq_lengths_query=indices.query_ends,
                actual_seq_lengths_key=indices.kv_lens,
                block_table=indices.block_table,
                layout_query="TND",
                layout_key="PA_BSND",
                sparse_count=self.top_k,
                sparse_mode=_CAUSAL,
            )
        out, _, _ = self.device.ops.npu_sparse_flash_attention(
            q,
            latents,
            latents,
            batch.shared["picks"],
            self.spec.scale,
            query_rope=q_rope,
            key_rope=k_rope,
            actual_seq_lengths_query=indices.query_ends,
            actual_seq_lengths_kv=indices.kv_lens,
            block_table=indices.block_table,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_block_size=1,  # the indexer selects single tokens
            sparse_mode=_CAUSAL,
            attention_mode=2,  # absorbed MLA
        )
        return out


# Vision towers


def full_attention(ops: Operators, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute attention with no mask and no cache. q, k and v are [T, N, D]."""
    num_tokens, num_heads, head_dim = q.shape
    padding = (0, -head_dim % 64)  # some kernels reject head sizes such as 72; zeros have no effect
    out, _ = ops.npu_fused_infer_attention_score(
        F.pad(q, padding).contiguous(),
        F.pad(k, padding).contiguous(),
        F.pad(v, padding).contiguous(),
        input_layout="TND",
        num_heads=num_heads,
        num_key_value_heads=num_heads,
        scale=head_dim**-0.5,
        actual_seq_lengths=[num_tokens],
        actual_seq_lengths_kv=[num_tokens],
    )
    return out[..., :head_dim].flatten(1)
