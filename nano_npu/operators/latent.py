"""The work around MLA's attention call: making and caching the latents, and each head's own matmul.

A token has a latent of size C and a rotated key of size R. The caches are [P, block, 1, C or R].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nano_npu.operators.common import Unsupported, only, refuses_unsupported, rounded
from nano_npu.operators.matmul import npu_dynamic_quant, npu_quant_matmul
from nano_npu.operators.vector import npu_interleave_rope, npu_rms_norm, write_slots


@refuses_unsupported
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Unsupported = None,
    c_kv_scale: Unsupported = None,
    k_rope_offset: Unsupported = None,
    c_kv_offset: Unsupported = None,
    v: Unsupported = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: Unsupported = False,
) -> tuple[Tensor, Tensor, None, None]:
    """Of kv [T, 1, 1, C + R], normalise the first part and rotate the second. Cache both at slots `index`.

    The rotated keys' cache comes first. Returns the caches, and two results that the card leaves unwritten.
    """
    only("cache_mode", cache_mode, "PA", "PA_BNSD")  # two names for a plain paged cache
    latent, k_rope = kv.split([len(gamma), cos.shape[-1]], -1)
    latent, _ = npu_rms_norm(latent, gamma, epsilon)
    write_slots(ckv_cache, index, latent[:, 0])
    write_slots(k_cache, index, npu_interleave_rope(k_rope, cos, sin)[:, 0])
    return k_cache, ckv_cache, None, None


@refuses_unsupported
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Unsupported = None,
    scale: Unsupported = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Unsupported = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: Unsupported = 1,
) -> Tensor:
    """Multiply each head by its own matrix of [N, K, F], giving [T, N, F].

    `input` is [N, T, K], or with `perm_x1=[1, 0, 2]` it is [T, N, K].
    """
    axes = list(perm_x1 or [0, 1, 2])
    only("perm_x1", axes, [0, 1, 2], [1, 0, 2])
    only("perm_y", list(perm_y or [1, 0, 2]), [1, 0, 2])
    y = torch.bmm(input.permute(axes).float(), weight.float())
    return rounded(y.transpose(0, 1), input.dtype)


def _project(x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None) -> Tensor:
    """x @ weight in float32. If they are int8, both come with their scales."""
    if x_scale is None or weight_scale is None:
        are_floats = x.is_floating_point() and weight.is_floating_point()
        only("without scales, floating-point inputs", are_floats, True)
        return x.float() @ weight.float()
    return npu_quant_matmul(
        x, weight, weight_scale.flatten(), pertoken_scale=x_scale.flatten(), output_dtype=torch.float32
    )


@refuses_unsupported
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
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Unsupported = None,
    quant_scale_ckr: Unsupported = None,
    smooth_scales_cq: Unsupported = None,
    actual_seq_len: Unsupported = None,
    k_nope_clip_alpha: Unsupported = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: Unsupported = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: Unsupported = 0,
    query_quant_mode: Unsupported = 0,
    ckvkr_repo_mode: Unsupported = 0,
    quant_scale_repo_mode: Unsupported = 0,
    tile_size: Unsupported = 128,
    qc_qr_scale: Unsupported = 1.0,
    kc_scale: Unsupported = 1.0,
    token_x_dtype: Unsupported = None,
    weight_dq_dtype: Unsupported = None,
    weight_uq_qr_dtype: Unsupported = None,
    weight_dkv_kr_dtype: Unsupported = None,
    kv_cache_dtype: Unsupported = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """All of absorbed MLA before attention, from hidden states [T, H]. sin comes before cos, both [T, R].

    It caches the tokens' latents, and returns (q [T, N, C], q_rope [T, N, R], -, the query latent, its
    scales [T, 1]). The last two need `query_norm_flag`. With `weight_quant_mode` 1 the query latent and its
    weight are int8; with 2, so are the input and the other two matrices that read it.
    """
    only("weight_quant_mode", weight_quant_mode, 0, 1, 2)
    if cache_index is None:
        raise ValueError("npu_mla_prolog_v3 needs cache_index for a paged cache")
    dtype = weight_uk.dtype
    cos = rope_cos[:, None, None]
    sin = rope_sin[:, None, None]

    kv = _project(token_x, dequant_scale_x, weight_dkv_kr, dequant_scale_w_dkv_kr)[:, None, None]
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

    q_latent = _project(token_x, dequant_scale_x, weight_dq, dequant_scale_w_dq)
    q_latent, _ = npu_rms_norm(q_latent, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)
    q_scale = None
    if weight_quant_mode:
        q_latent, q_scale = npu_dynamic_quant(q_latent)
    else:
        q_latent = rounded(q_latent, dtype)

    num_heads, key_dim, _ = weight_uk.shape
    queries = _project(q_latent, q_scale, weight_uq_qr, dequant_scale_w_uq_qr).unflatten(1, (num_heads, -1))
    q = npu_transpose_batchmatmul(rounded(queries[..., :key_dim], dtype), weight_uk, perm_x1=[1, 0, 2])
    q_rope = rounded(npu_interleave_rope(queries[:, :, None, key_dim:], cos, sin)[:, :, 0], dtype)

    nothing = queries.new_empty(0)
    if not query_norm_flag:
        return q, q_rope, nothing, q_latent.new_empty(0), nothing
    return q, q_rope, nothing, q_latent, nothing if q_scale is None else q_scale[:, None]
