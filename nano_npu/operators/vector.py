"""Norms, activations, rotary embeddings, cache writes and logit filters: the vector cores' work."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.operators.common import Unsupported, only, refuses_unsupported, rounded, unwrapped


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalise over the trailing axes that `gamma` has. Returns (y, 1 / rms)."""
    x = input.float()
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return rounded(x * rstd * gamma.float(), input.dtype), rstd.contiguous()


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (y, 1 / rms, x1 + x2): the new residual comes last."""
    total = x1.float() + x2.float()
    y, rstd = npu_rms_norm(total, gamma, epsilon)
    return rounded(y, x1.dtype), rstd, rounded(total, x1.dtype)


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    if input.shape[dim] % 2:
        raise ValueError(f"npu_swiglu halves an axis, but its size is {input.shape[dim]}")
    gate, up = input.float().chunk(2, dim)
    return rounded(F.silu(gate) * up, input.dtype)


def npu_gelu(input: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return rounded(F.gelu(input.float(), approximate=approximate), input.dtype)


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """x * cos + turned(x) * sin, where `r1` is cos and `r2` is sin, both as wide as x."""
    only("rotary_mode", rotary_mode, "half", "interleave")
    x = input.float()
    if rotate is not None:
        turned = x @ rotate.float()
    elif rotary_mode == "half":
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return rounded(x * r1.float() + turned * r2.float(), input.dtype)


def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """`npu_rotary_mul` of both query and key, in place."""
    only("layout", layout, "BSND", "TND")
    query.copy_(npu_rotary_mul(query, cos, sin, rotary_mode))
    key.copy_(npu_rotary_mul(key, cos, sin, rotary_mode))
    return query, key


@refuses_unsupported
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: Unsupported = "half",
    cache_mode: Unsupported = "default",
) -> tuple[Tensor, Tensor]:
    """Rotate the first R values of each head of query and key, [T, heads * head_size], and copy the rest.

    The table has a row for each position: R / 2 cosines, then R / 2 sines.
    """
    only("mrope_section", list(mrope_section or [0, 0, 0]), [0, 0, 0])  # positions have one axis
    size = cos_sin_cache.shape[1]
    cos, sin = cos_sin_cache[unwrapped(positions, len(cos_sin_cache)), None].chunk(2, -1)

    def rotate(x: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, head_size))
        rotated = npu_rotary_mul(heads[..., :size], cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))
        return torch.cat((rotated, heads[..., size:]), -1).flatten(1)

    return rotate(query), rotate(key)


def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Reads adjacent pairs, but writes all the even results and then all the odd ones."""
    return npu_rotary_mul(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """input[indices[i]] = updates[i], in place. The last axis of `indices` holds one index per axis."""
    if indices.dim() < 2 or updates.shape != indices.shape[:-1] + input.shape[indices.shape[-1] :]:
        raise ValueError(
            f"npu_scatter_nd_update_ cannot write updates {list(updates.shape)} "
            f"at indices {list(indices.shape)} of {list(input.shape)}"
        )
    axes = tuple(unwrapped(index, size) for index, size in zip(indices.unbind(-1), input.shape, strict=False))
    return input.index_put_(axes, updates.to(input.dtype))


def write_slots(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Each token's values go to the row `block * block_size + offset` of a cache [P, block_size, ...]."""
    npu_scatter_nd_update_(cache.view(-1, *cache.shape[2:]), slots[:, None], values)


@refuses_unsupported
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Unsupported = None,
    compress_seq_offsets: Unsupported = None,
    seq_lens: Unsupported = None,
    cache_mode: str = "PA_NZ",
) -> None:
    """Write keys and values [T, N, D] to their slots in two caches [P, block_size, N, D]."""
    only("cache_mode", cache_mode, "Norm")  # the default writes tiles
    write_slots(key_cache, slot_mapping, key)
    write_slots(value_cache, slot_mapping, value)


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    """Logits [B, V] with rejected entries at -inf. Top-k keeps ties; top-p then keeps at least one."""
    if p is None and k is None:
        raise ValueError("npu_top_k_top_p needs p, k or both")
    ascending, order = logits.float().sort(dim=-1, stable=True)
    if k is not None:
        vocab_size = logits.shape[-1]
        kth = ascending.gather(-1, (vocab_size - k.long().clamp(max=vocab_size))[:, None])
        ascending.masked_fill_(ascending < kth, -torch.inf)
    if p is not None:
        rejected = ascending.softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        rejected[:, -1] = False
        ascending.masked_fill_(rejected, -torch.inf)
    return rounded(torch.empty_like(ascending).scatter_(-1, order, ascending), logits.dtype)
