"""Norms, activations, rotary embeddings, cache writes and logit filters: the work of the vector cores."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, float32, int8, int32, int64

from nano_npu.operators.common import ANY, Call, limits_of, only, operator, rounded, unwrapped
from nano_npu.operators.limits import (
    FLOAT_DTYPES,
    HALF,
    JOINT_ROPE_SIZES,
    MAX_JOINT_ROPE_HEADS,
    MAX_TOP_K,
    PARTIAL_ROPE_SIZES,
    ROPE_SIZE,
    allow,
    up_to,
)

# Norms and activations


@operator()
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalise over the trailing axes that `gamma` has. Returns (y, 1 / rms)."""
    x = input.float()
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return rounded(x * rstd * gamma.float(), input.dtype), rstd.contiguous()


@limits_of(npu_rms_norm)
def _(call: Call) -> None:
    x = call.tensor("input", FLOAT_DTYPES)
    allow("input's rank", x.dim(), range(2, 9))
    call.tensor("gamma", [x.dtype, float32], *x.shape[-call.gamma.dim() :])


@operator()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise x1 + x2. Returns (y, 1 / rms, x1 + x2): the new residual comes last."""
    total = x1.float() + x2.float()
    y, rstd = npu_rms_norm(total, gamma, epsilon)
    return rounded(y, x1.dtype), rstd, rounded(total, x1.dtype)


@limits_of(npu_add_rms_norm)
def add_norm_limits(call: Call) -> None:
    x = call.tensor("x1", FLOAT_DTYPES)
    call.tensor("x2", [x.dtype], *x.shape)
    call.tensor("gamma", [x.dtype], *x.shape[-call.gamma.dim() :])


@operator()
def npu_swiglu(input: Tensor) -> Tensor:
    """Return silu(gate) * up, where gate and up are the two halves of the last axis."""
    gate, up = input.float().unflatten(-1, (2, -1)).unbind(-2)
    return rounded(F.silu(gate) * up, input.dtype)


@limits_of(npu_swiglu)
def _(call: Call) -> None:
    allow("input's width modulo 2", call.dense("input", FLOAT_DTYPES).shape[-1] % 2, [0])


@operator()
def npu_gelu(input: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return rounded(F.gelu(input.float(), approximate=approximate), input.dtype)


@limits_of(npu_gelu)
def _(call: Call) -> None:
    call.tensor("input", FLOAT_DTYPES)


# Rotary embeddings (rope)


@operator()
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor) -> Tensor:
    """Rotate value i of each head with value i + D / 2. `r1` is cos and `r2` is sin, both D wide."""
    x = input.float()
    first, second = x.chunk(2, -1)
    return rounded(x * r1.float() + torch.cat((-second, first), -1) * r2.float(), input.dtype)


@limits_of(npu_rotary_mul)
def _(call: Call) -> None:
    # The first axis is limited to 999, so it can never be the token axis.
    x = call.tensor("input", FLOAT_DTYPES, up_to(999), ANY, ANY, range(2, 895, 2))
    allow("input's number of heads", min(x.shape[1:3]), up_to(999))
    cos = call.tensor("r1", [x.dtype], *((1, size) for size in x.shape[:3]), x.shape[3])
    call.tensor("r2", [x.dtype], *cos.shape)


@operator()
def npu_apply_rotary_pos_emb(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `npu_rotary_mul` to both query and key, in place."""
    query.copy_(npu_rotary_mul(query, cos, sin))
    key.copy_(npu_rotary_mul(key, cos, sin))
    return query, key


@limits_of(npu_apply_rotary_pos_emb)
def _(call: Call) -> None:
    query = call.dense("query", FLOAT_DTYPES, ANY, ANY, ANY, JOINT_ROPE_SIZES)
    batch, tokens, heads, size = query.shape
    key = call.dense("key", [query.dtype], batch, tokens, ANY, size)
    allow("the heads of query and key", heads + key.shape[2], up_to(MAX_JOINT_ROPE_HEADS))
    for name in ("cos", "sin"):
        call.dense(name, [query.dtype], batch, tokens, 1, size)


@operator()
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int],
) -> tuple[Tensor, Tensor]:
    """Rotate the first R values of each head of query and key, [T, heads * head_size], and copy the rest.

    The table has a row for each position: R / 2 cosines, then R / 2 sines.
    """
    only("mrope_section", mrope_section, [0, 0, 0])  # positions have one axis
    size = cos_sin_cache.shape[1]
    cos, sin = cos_sin_cache[unwrapped(positions, len(cos_sin_cache)), None].chunk(2, -1)

    def rotate(x: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, head_size))
        rotated = npu_rotary_mul(heads[..., :size], cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))
        return torch.cat((rotated, heads[..., size:]), -1).flatten(1)

    return rotate(query), rotate(key)


@limits_of(npu_mrope)
def _(call: Call) -> None:
    call.allow("head_size", PARTIAL_ROPE_SIZES)
    size = call.head_size
    positions = call.tensor("positions", [int64], ANY)
    table = call.dense("cos_sin_cache", FLOAT_DTYPES, ANY, range(32, size + 1, 32))
    for name in ("query", "key"):
        call.dense(name, [table.dtype], len(positions), range(size, 2**31, size))
    call.values("positions", range(len(table)))


@operator()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent pairs. The output has all the even results first, and then all the odd ones."""
    return npu_rotary_mul(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


@limits_of(npu_interleave_rope)
def _(call: Call) -> None:
    x = call.dense("x", HALF, ANY, ANY, ANY, ROPE_SIZE)
    cos = call.dense("cos", [x.dtype], len(x), 1, (1, x.shape[2]), ROPE_SIZE)
    call.dense("sin", [x.dtype], *cos.shape)


# Cache writes


@operator(writes=["input"], slots="indices", slot_axes=1)
def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Set input[indices[i, 0]] = updates[i], in place."""
    if indices.shape != (len(updates), 1) or updates.shape[1:] != input.shape[1:]:
        raise ValueError(
            f"npu_scatter_nd_update_ cannot write updates {list(updates.shape)} "
            f"at indices {list(indices.shape)} of {list(input.shape)}"
        )
    return input.index_put_((unwrapped(indices[:, 0], len(input)),), updates.to(input.dtype))


@limits_of(npu_scatter_nd_update_)
def _(call: Call) -> None:
    cache = call.tensor("input", (*FLOAT_DTYPES, int8, int64, torch.bool))
    indices = call.tensor("indices", [int32, int64], ANY, 1)
    call.tensor("updates", [cache.dtype], len(indices), *cache.shape[1:])
    call.values("indices", range(len(cache)))


def write_slots(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Write each token's values to the row `block * block_size + offset` of a cache [P, block_size, ...]."""
    npu_scatter_nd_update_(cache.view(-1, *cache.shape[2:]), slots[:, None], values)


def check_slots(call: Call, name: str, dtypes: list[torch.dtype], num_tokens: int, cache: Tensor) -> None:
    call.dense(name, dtypes, num_tokens)
    call.values(name, range(len(cache) * cache.shape[1]))


def two_scatters(
    ops: Any,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    cache_mode: str,
) -> None:
    only("cache_mode", cache_mode, "Norm")
    ops.npu_scatter_nd_update_(key_cache.flatten(0, 1), slots[:, None], key)
    ops.npu_scatter_nd_update_(value_cache.flatten(0, 1), slots[:, None], value)


# Older releases have this operator too, but it writes only a tiled cache there.
@operator(since_cann="9.0", older=two_scatters, writes=["key_cache", "value_cache"], slots="slot_mapping")
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    """Write keys and values [T, N, D] to their slots in two caches [P, block_size, N, D]."""
    only("cache_mode", cache_mode, "Norm")
    write_slots(key_cache, slot_mapping, key)
    write_slots(value_cache, slot_mapping, value)


@limits_of(npu_scatter_pa_kv_cache)
def _(call: Call) -> None:
    call.allow("cache_mode", ["Norm"], "the default writes tiles")
    key = call.dense("key", FLOAT_DTYPES, ANY, ANY, ANY)
    value = call.dense("value", [key.dtype], *key.shape[:2], ANY)
    cache = call.dense("key_cache", [key.dtype], ANY, ANY, *key.shape[1:])
    call.dense("value_cache", [key.dtype], *cache.shape[:2], *value.shape[1:])
    check_slots(call, "slot_mapping", [int32, int64], len(key), cache)


# Sampling


@operator()
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    """Set rejected logits of [B, V] to -inf. Top-k runs first and keeps ties; top-p keeps at least one."""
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


@limits_of(npu_top_k_top_p)
def _(call: Call) -> None:
    logits = call.tensor("logits", FLOAT_DTYPES, ANY, ANY)
    call.tensor("p", [logits.dtype], len(logits), optional=call.k is not None)
    call.tensor("k", [int32], len(logits), optional=True)
    call.values("k", up_to(min(MAX_TOP_K, logits.shape[1])))
