"""The work around MLA's attention call: making and caching the latents, and a matmul for each head.

A token has a latent of size C and a rotated key of size R. The caches are [P, block_size, 1, C or R].
"""

import torch
from torch import Tensor, bfloat16, float32, int8, int64

from nano_npu.operators.common import ANY, Call, limits_of, only, operator, rounded
from nano_npu.operators.limits import (
    FLOAT_DTYPES,
    HALF,
    LATENT_BLOCK_SIZES,
    LATENT_HEADS,
    LATENT_SIZE,
    MAX_MATMUL_DIM,
    MAX_TOKEN_MAJOR_WIDTH,
    ROPE_SIZE,
    allow,
    up_to,
)
from nano_npu.operators.matmul import npu_quant_matmul
from nano_npu.operators.quantizing import npu_dynamic_quant
from nano_npu.operators.vector import check_slots, npu_interleave_rope, npu_rms_norm, write_slots

_PROLOG_HIDDEN_SIZES = (*range(1024, 8193, 1024), 7680)
_PROLOG_QUERY_RANK = 1536  # CANN 9.0 also takes 2,048, which no model with keys of 128 has
_PROLOG_KEY_SIZE = 128


@operator(writes=["k_cache", "ckv_cache"], slots="index")
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
) -> tuple[Tensor, Tensor, None, None]:
    """Normalise the first part of kv [T, 1, 1, C + R], rotate the second, and cache both at slots `index`.

    The cache of the rotated keys comes first. Returns the caches, and two outputs that are left unwritten.
    """
    only("cache_mode", cache_mode, "PA")
    latent, k_rope = kv.split([len(gamma), cos.shape[-1]], -1)
    latent, _ = npu_rms_norm(latent, gamma, epsilon)
    write_slots(ckv_cache, index, latent[:, 0])
    write_slots(k_cache, index, npu_interleave_rope(k_rope, cos, sin)[:, 0])
    return k_cache, ckv_cache, None, None


@limits_of(npu_kv_rmsnorm_rope_cache)
def _(call: Call) -> None:
    call.allow("cache_mode", ["PA"], "the default is not paged")
    kv = call.tensor("kv", HALF, ANY, 1, 1, LATENT_SIZE + ROPE_SIZE)
    call.tensor("gamma", [kv.dtype], LATENT_SIZE)
    for name in ("cos", "sin"):
        call.tensor(name, [kv.dtype], len(kv), 1, 1, ROPE_SIZE)
    check_slots(call, "index", [int64], len(kv), _check_caches(call, "ckv_cache", "k_cache", kv.dtype))


def _check_caches(call: Call, latents: str, rotated_keys: str, dtype: torch.dtype) -> Tensor:
    cache = call.dense(latents, [dtype], ANY, LATENT_BLOCK_SIZES, 1, LATENT_SIZE)
    return call.dense(rotated_keys, [dtype], *cache.shape[:3], ROPE_SIZE)


@operator()
def npu_transpose_batchmatmul(
    input: Tensor, weight: Tensor, *, perm_x1: list[int], perm_y: list[int] | None = None
) -> Tensor:
    """Multiply each head by its own matrix of `weight` [N, K, F]. Returns [T, N, F].

    `input` is [N, T, K] with `perm_x1=[0, 1, 2]`, and [T, N, K] with `perm_x1=[1, 0, 2]`.
    """
    only("perm_x1", perm_x1, [0, 1, 2], [1, 0, 2])
    only("perm_y", perm_y, None, [1, 0, 2])
    y = torch.bmm(input.permute(perm_x1).float(), weight.float())
    return rounded(y.transpose(0, 1), input.dtype)


@limits_of(npu_transpose_batchmatmul)
def _(call: Call) -> None:
    sizes = range(16, MAX_MATMUL_DIM, 16)  # `TorchLimits` has the stricter rule of CANN 8.5
    weight = call.dense("weight", FLOAT_DTYPES, ANY, sizes, sizes)
    heads, size, _ = weight.shape
    if call.perm_x1 == [1, 0, 2]:
        call.tensor("input", [weight.dtype], ANY, heads, size)
        allow("heads times their size", heads * size, up_to(MAX_TOKEN_MAJOR_WIDTH), "put the heads first")
    else:
        call.tensor("input", [weight.dtype], heads, ANY, size)


@operator(since_cann="8.5", writes=["kv_cache", "kr_cache"], slots="cache_index")
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor,
    dequant_scale_x: Tensor,
    dequant_scale_w_dq: Tensor,
    dequant_scale_w_uq_qr: Tensor,
    dequant_scale_w_dkv_kr: Tensor,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Do all of absorbed MLA before attention, from int8 hidden states [T, H], and cache the tokens' latents.

    sin comes before cos, and both are [T, R]. Returns (q [T, N, C], q_rope [T, N, R], -, the query latent in
    int8, its scales [T, 1]).
    """
    only("weight_quant_mode", weight_quant_mode, 2)  # the input and three of the matrices are int8
    only("query_norm_flag", query_norm_flag, True)
    dtype = weight_uk.dtype
    cos = rope_cos[:, None, None]
    sin = rope_sin[:, None, None]

    def project(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return npu_quant_matmul(x, weight, scale[0], pertoken_scale=x_scale.flatten(), output_dtype=float32)

    kv = project(token_x, dequant_scale_x, weight_dkv_kr, dequant_scale_w_dkv_kr)[:, None, None]
    npu_kv_rmsnorm_rope_cache(
        kv,
        rmsnorm_gamma_ckv,
        cos,
        sin,
        cache_index,
        kr_cache,
        kv_cache,
        epsilon=rmsnorm_epsilon_ckv,
        cache_mode="PA",
    )

    q_latent = project(token_x, dequant_scale_x, weight_dq, dequant_scale_w_dq)
    q_latent, _ = npu_rms_norm(q_latent, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)
    q_latent, q_scale = npu_dynamic_quant(q_latent)
    num_heads, key_dim, _ = weight_uk.shape
    queries = project(q_latent, q_scale, weight_uq_qr, dequant_scale_w_uq_qr).unflatten(1, (num_heads, -1))
    q = npu_transpose_batchmatmul(rounded(queries[..., :key_dim], dtype), weight_uk, perm_x1=[1, 0, 2])
    q_rope = rounded(npu_interleave_rope(queries[:, :, None, key_dim:], cos, sin)[:, :, 0], dtype)
    return q, q_rope, queries.new_empty(0), q_latent, q_scale[:, None]


@limits_of(npu_mla_prolog_v3)
def _(call: Call) -> None:
    call.allow("weight_quant_mode", [2])
    tokens, hidden_size = call.dense("token_x", [int8], ANY, _PROLOG_HIDDEN_SIZES).shape
    heads = len(call.dense("weight_uk", [bfloat16], LATENT_HEADS, _PROLOG_KEY_SIZE, LATENT_SIZE))
    _, q_rank = call.tensor("weight_dq", [int8], hidden_size, _PROLOG_QUERY_RANK).shape
    _, q_width = call.tensor("weight_uq_qr", [int8], q_rank, heads * (_PROLOG_KEY_SIZE + ROPE_SIZE)).shape
    _, kv_width = call.tensor("weight_dkv_kr", [int8], hidden_size, LATENT_SIZE + ROPE_SIZE).shape
    call.dense("dequant_scale_x", [float32], tokens, 1)
    call.dense("dequant_scale_w_dq", [float32], 1, q_rank)
    call.dense("dequant_scale_w_uq_qr", [float32], 1, q_width)
    call.dense("dequant_scale_w_dkv_kr", [float32], 1, kv_width)
    call.tensor("rmsnorm_gamma_cq", [bfloat16], q_rank)
    call.tensor("rmsnorm_gamma_ckv", [bfloat16], LATENT_SIZE)
    for name in ("rope_sin", "rope_cos"):
        call.dense(name, [bfloat16], tokens, ROPE_SIZE)
    check_slots(call, "cache_index", [int64], tokens, _check_caches(call, "kv_cache", "kr_cache", bfloat16))


def fits_mla_prolog(dtype: torch.dtype, hidden_size: int, q_rank: int, num_heads: int, key_dim: int) -> bool:
    """Whether the card's `npu_mla_prolog_v3` takes a layer of these sizes."""
    has_sizes = hidden_size in _PROLOG_HIDDEN_SIZES and q_rank == _PROLOG_QUERY_RANK
    has_heads = num_heads in LATENT_HEADS and key_dim == _PROLOG_KEY_SIZE
    return dtype == bfloat16 and has_sizes and has_heads
