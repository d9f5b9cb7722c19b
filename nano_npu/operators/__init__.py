"""Ascend's operators in plain torch, under torch_npu's names, argument names and defaults.

Each is the definition of what the card computes: a documented call gives the documented result or raises
NotImplementedError. Unlike the card they also take float32 activations, strided inputs and any block or head
size; `nano_npu.device.limits` states what the card refuses.

A definition also runs in place of a kernel that a device lacks. So it makes every tensor on its inputs'
device, and is marked `eager_only` if it reads values on the host.
"""

from nano_npu.operators.attention import (
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
)
from nano_npu.operators.delta import npu_chunk_gated_delta_rule, npu_recurrent_gated_delta_rule
from nano_npu.operators.latent import npu_kv_rmsnorm_rope_cache, npu_mla_prolog_v3, npu_transpose_batchmatmul
from nano_npu.operators.matmul import (
    npu_dynamic_quant,
    npu_grouped_matmul,
    npu_quant_matmul,
    npu_quantize,
    npu_weight_quant_batchmatmul,
)
from nano_npu.operators.mc2 import npu_moe_distribute_combine_v2, npu_moe_distribute_dispatch_v2
from nano_npu.operators.quantizing import (
    npu_add_rms_norm_dynamic_quant,
    npu_add_rms_norm_quant,
    npu_dequant_swiglu_quant,
)
from nano_npu.operators.routing import (
    npu_moe_gating_top_k,
    npu_moe_gating_top_k_softmax,
    npu_moe_gating_top_k_softmax_v2,
    npu_moe_init_routing_v2,
    npu_moe_token_unpermute,
)
from nano_npu.operators.sparse import npu_lightning_indexer, npu_sparse_flash_attention
from nano_npu.operators.vector import (
    npu_add_rms_norm,
    npu_apply_rotary_pos_emb,
    npu_gelu,
    npu_interleave_rope,
    npu_mrope,
    npu_rms_norm,
    npu_rotary_mul,
    npu_scatter_nd_update_,
    npu_scatter_pa_kv_cache,
    npu_swiglu,
    npu_top_k_top_p,
)

__all__ = [
    "npu_add_rms_norm",
    "npu_add_rms_norm_dynamic_quant",
    "npu_add_rms_norm_quant",
    "npu_apply_rotary_pos_emb",
    "npu_chunk_gated_delta_rule",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_quant",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_gelu",
    "npu_grouped_matmul",
    "npu_interleave_rope",
    "npu_kv_rmsnorm_rope_cache",
    "npu_lightning_indexer",
    "npu_mla_prolog_v3",
    "npu_moe_distribute_combine_v2",
    "npu_moe_distribute_dispatch_v2",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_gating_top_k_softmax_v2",
    "npu_moe_init_routing_v2",
    "npu_moe_token_unpermute",
    "npu_mrope",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_recurrent_gated_delta_rule",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update_",
    "npu_scatter_pa_kv_cache",
    "npu_sparse_flash_attention",
    "npu_swiglu",
    "npu_top_k_top_p",
    "npu_transpose_batchmatmul",
    "npu_weight_quant_batchmatmul",
]

# These two need several ranks, and work only as a pair.
MC2 = ("npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2")
