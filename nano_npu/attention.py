"""Attention over the paged cache, with Ascend's fused operators.

A rank has N query heads and Nkv KV heads of size D, and the cache has P blocks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.config import EngineError
from nano_npu.device import Device, limits


class CachedLayer:
    """A layer that remembers. It says what it needs, and the runner sets `cache` to match."""

    token_shapes: tuple[tuple[int, ...], ...] = ()  # each becomes a paged tensor, [P, block_size, *shape]
    state_shapes: tuple[tuple[int, ...], ...] = ()  # each becomes a float32 tensor, [slots, *shape]
    captures_mixed = False  # whether one whole graph can serve any mix of request lengths
    cache: list[Tensor]

    def host_lengths(self, batch: Batch) -> dict[str, list[int]]:
        """The host lists that a graph freezes, under the names by which `update` replaces them."""
        return {}


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int  # in MLA a key is a value, the latent, followed by a rotated part
    scale: float
    index_head_dim: int = 0  # sparse attention's indexer
    index_heads: int = 0
    index_topk: int = 0

    @property
    def rope_dim(self) -> int:
        return self.head_dim - self.v_head_dim


class Attention(CachedLayer):
    """MHA and GQA. One paged call serves prompts, chunks, decodes and drafts, in any mix."""

    captures_mixed = True

    def __init__(self, spec: AttentionSpec, device: Device) -> None:
        if device.limited:
            sizes = (spec.head_dim, spec.v_head_dim, spec.rope_dim, spec.index_head_dim)
            limits.check_attention(
                spec.num_heads, spec.num_kv_heads, *sizes, spec.index_heads, spec.index_topk
            )
        self.spec, self.device, self.ops = spec, device, device.ops
        # MLA's parts get a tensor each, since the operators refuse slices of a wider one.
        widths = (spec.v_head_dim, spec.rope_dim or spec.head_dim, spec.index_head_dim)
        self.token_shapes = tuple((spec.num_kv_heads, width) for width in widths if width)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """q is [T, N, D], and k and v are [T, Nkv, D]. Returns [T, N * D]."""
        self._store(batch, k, v)
        return batch.between_graphs(self._attend, q).flatten(1)

    def _store(self, batch: Batch, *values: Tensor) -> None:
        for cache, value in zip(self.cache, values, strict=True):
            self.ops.npu_scatter_nd_update_(cache.flatten(0, 1), batch.on_device.slot_mapping, value)

    def _masking(self, causal: bool) -> dict[str, Any]:
        # Mode 3 aligns the mask to the last key, which is right with a cached prefix too.
        return {"sparse_mode": 3, "atten_mask": self.device.causal_mask} if causal else {"sparse_mode": 0}

    def _attend(self, batch: Batch, q: Tensor) -> Tensor:
        keys, values = self.cache
        out, _ = self.ops.npu_fused_infer_attention_score(
            q,
            keys.flatten(2),  # with four axes, the operator would take the heads to come before the tokens
            values.flatten(2),
            input_layout="TND",
            num_heads=self.spec.num_heads,
            num_key_value_heads=self.spec.num_kv_heads,
            scale=self.spec.scale,
            actual_seq_lengths=batch.query_ends,
            actual_seq_lengths_kv=batch.kv_lens,
            block_table=batch.on_device.block_table,
            block_size=keys.shape[1],
            **self._masking(batch.query_len != 1),  # only without a mask does decode get its own kernel
        )
        return out

    def host_lengths(self, batch: Batch) -> dict[str, list[int]]:
        queries = {} if batch.query_len else {"actual_seq_lengths": batch.query_ends}
        return queries | {"actual_seq_lengths_kv": batch.kv_lens}


class _Piece(NamedTuple):
    """Some of a step's queries, and some of their keys."""

    rows: slice
    query_ends: list[int]
    key_ends: list[int]
    slots: Tensor


class LatentAttention(Attention):
    """MLA. A token caches one latent of size C, from which each head's key and value are linear maps.

    Short queries absorb those maps and attend to the latents. Long ones expand the latents instead,
    which takes a third of the arithmetic.
    """

    captures_mixed = False
    MAX_ABSORBED = limits.MAX_DRAFTS + 1  # queries of one request
    PIECE = 4096  # cached tokens that are expanded at once

    def __init__(self, spec: AttentionSpec, device: Device, to_keys: Tensor, to_values: Tensor) -> None:
        super().__init__(spec, device)
        self.to_keys, self.to_values = to_keys, to_values  # [N, D, C]
        self.padded_heads = 1 << (spec.num_heads - 1).bit_length()  # the operators want a power of two

    def __call__(self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        self._store(batch, latent, k_rope)
        return batch.between_graphs(self._attend_latents, q, q_rope).flatten(1)

    def _attend_latents(self, batch: Batch, q: Tensor, q_rope: Tensor) -> Tensor:
        # Running requests come first in a batch, so the short ones are at its head.
        lengths = batch.query_lens
        num_short = next((i for i, length in enumerate(lengths) if length > self.MAX_ABSORBED), len(lengths))
        cut, parts = sum(lengths[:num_short]), []
        if cut:
            parts.append(self._absorbed(batch, q[:cut], q_rope[:cut], num_short))
        if cut < len(q):
            parts.append(self._expanded(batch, q[cut:].contiguous(), q_rope[cut:], num_short))
        return torch.cat(parts) if parts[1:] else parts[0]

    def _absorb(self, q: Tensor, q_rope: Tensor) -> tuple[Tensor, Tensor]:
        q = torch.bmm(q.transpose(0, 1), self.to_keys).transpose(0, 1)
        if surplus := self.padded_heads - self.spec.num_heads:
            q, q_rope = F.pad(q, (0, 0, 0, surplus)), F.pad(q_rope, (0, 0, 0, surplus))
        return q.contiguous(), q_rope

    def _values(self, latents: Tensor) -> Tensor:
        """From each head's mix of latents, [N, T, C], to its mix of values, [T, N, D]."""
        return torch.bmm(latents[: self.spec.num_heads], self.to_values.mT).transpose(0, 1)

    def _absorbed(self, batch: Batch, q: Tensor, q_rope: Tensor, num_requests: int) -> Tensor:
        q, q_rope = self._absorb(q, q_rope)
        latents, k_rope = (cache.view(len(cache), 1, -1, cache.shape[-1]) for cache in self.cache)
        out, _ = self.ops.npu_fused_infer_attention_score_v2(
            q,
            latents,
            latents,
            query_rope=q_rope,
            key_rope=k_rope,
            input_layout="TND_NTD",
            num_query_heads=self.padded_heads,
            num_key_value_heads=1,
            softmax_scale=self.spec.scale,
            actual_seq_qlen=batch.query_ends[:num_requests],
            actual_seq_kvlen=batch.kv_lens[:num_requests],
            block_table=batch.on_device.block_table[:num_requests],
            block_size=latents.shape[2],
            **self._masking(True),
        )
        return self._values(out)

    def _expanded(self, batch: Batch, q: Tensor, q_rope: Tensor, first: int) -> Tensor:
        """Attend to the new tokens, then to the cached ones a piece at a time, so that memory is bounded."""
        if "pieces" not in batch.shared:
            batch.shared["pieces"] = self._pieces(batch, first)
        new, *cached = batch.shared["pieces"]
        out, log_sum = self._attend_piece(q, q_rope, new, causal=True)
        for piece in cached:
            part, part_log_sum = self._attend_piece(q, q_rope, piece, causal=False)
            out[piece.rows].lerp_(part, torch.sigmoid(part_log_sum - log_sum[piece.rows]))
            log_sum[piece.rows] = torch.logaddexp(log_sum[piece.rows], part_log_sum)
        return out.to(q.dtype)

    def _pieces(self, batch: Batch, first: int) -> list[_Piece]:
        """The new tokens of the requests from `first` on, followed by their cached ones."""
        lengths, block_size = batch.query_lens[first:], self.cache[0].shape[1]
        ends = np.cumsum(lengths).tolist()
        pieces = [_Piece(slice(None), ends, ends, batch.on_device.slot_mapping[-ends[-1] :, 0])]
        for request, (length, end) in enumerate(zip(lengths, ends, strict=True), first):
            num_cached = batch.kv_lens[request] - length
            for start in range(0, num_cached, self.PIECE):
                blocks, offsets = np.divmod(np.arange(start, min(start + self.PIECE, num_cached)), block_size)
                slots = self.device.upload(batch.on_host.block_table[request][blocks] * block_size + offsets)
                pieces.append(_Piece(slice(end - length, end), [length], [len(slots)], slots))
        return pieces

    def _attend_piece(self, q: Tensor, q_rope: Tensor, piece: _Piece, causal: bool) -> tuple[Tensor, Tensor]:
        heads = self.spec.num_heads
        latents, k_rope = (
            cache.flatten(0, 1).index_select(0, piece.slots).to(q.dtype) for cache in self.cache
        )
        k, v = (
            F.linear(latents[:, 0], weight.flatten(0, 1)).unflatten(1, (heads, -1))
            for weight in (self.to_keys, self.to_values)
        )
        out, log_sum = self.ops.npu_fused_infer_attention_score(
            q[piece.rows],
            k,
            v,
            query_rope=q_rope[piece.rows],
            key_rope=k_rope.expand(-1, heads, -1).contiguous(),
            input_layout="TND",
            num_heads=heads,
            num_key_value_heads=heads,
            scale=self.spec.scale,
            actual_seq_lengths=piece.query_ends,
            actual_seq_lengths_kv=piece.key_ends,
            softmax_lse_flag=True,
            **self._masking(causal),
        )
        return out.float(), log_sum

    def host_lengths(self, batch: Batch) -> dict[str, list[int]]:
        return {"actual_seq_kvlen": batch.kv_lens}


class SparseAttention(LatentAttention):
    """MLA over the few tokens that a small indexer picks for each query.

    Its operators read their lengths on the device, so a graph needs no update.
    """

    captures_mixed = True

    def __init__(self, spec: AttentionSpec, device: Device, to_keys: Tensor, to_values: Tensor) -> None:
        if not hasattr(device.ops, "npu_lightning_indexer"):
            raise EngineError("sparse attention needs torch_npu 2.8.0.post2 or later; upgrade it")
        super().__init__(spec, device, to_keys, to_values)

    def __call__(  # type: ignore[override]
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch, *index: Tensor
    ) -> Tensor:
        """`index` is the indexer's queries [T, heads, size], keys [T, 1, size] and weights [T, heads]."""
        index_q, index_k, index_weights = index
        self._store(batch, latent, k_rope, index_k)
        inputs = (*self._absorb(q, q_rope), index_q, index_weights)
        return self._values(batch.between_graphs(self._attend_picks, *inputs).transpose(0, 1)).flatten(1)

    def _attend_picks(
        self, batch: Batch, q: Tensor, q_rope: Tensor, index_q: Tensor, weights: Tensor
    ) -> Tensor:
        latents, k_rope, index_keys = self.cache
        indices = batch.on_device
        common = {
            "actual_seq_lengths_query": indices.query_ends,
            "block_table": indices.block_table,
            "layout_query": "TND",
            "sparse_mode": 3,
        }
        picks, _ = self.ops.npu_lightning_indexer(
            index_q,
            index_keys,
            weights,
            actual_seq_lengths_key=indices.kv_lens,
            layout_key="PA_BSND",
            sparse_count=self.spec.index_topk,
            **common,
        )
        out, _, _ = self.ops.npu_sparse_flash_attention(
            q,
            latents,
            latents,
            picks,
            self.spec.scale,
            query_rope=q_rope,
            key_rope=k_rope,
            actual_seq_lengths_kv=indices.kv_lens,
            layout_kv="PA_BSND",
            sparse_block_size=1,
            attention_mode=2,
            **common,
        )
        return out

    def host_lengths(self, batch: Batch) -> dict[str, list[int]]:
        return {}


def full_attention(ops: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Every token sees every other and nothing is cached, as in a vision tower. All three are [T, N, D]."""
    num_tokens, num_heads, size = q.shape
    padding = (0, -size % 64)  # zeros change nothing, and some kernels refuse sizes such as 72
    out, _ = ops.npu_fused_infer_attention_score(
        *(F.pad(x, padding).contiguous() for x in (q, k, v)),
        input_layout="TND",
        num_heads=num_heads,
        num_key_value_heads=num_heads,
        scale=size**-0.5,
        actual_seq_lengths=[num_tokens],
        actual_seq_lengths_kv=[num_tokens],
        sparse_mode=0,
    )
    return out[..., :size].flatten(1)
