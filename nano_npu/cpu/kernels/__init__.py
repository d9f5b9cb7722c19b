"""Calls into csrc/. Each function takes its operator's arguments and returns the operator's result,
or None for a call that the kernel does not cover, which then goes to the definition.

C trusts what it is given, so shapes, dtypes and strides are checked here, and indices there. Nothing here
computes with torch: a graph replays the launches alone. Kernels compute in float32, so 16-bit activations
are widened before a launch and its results rounded after it, as in the definitions.
"""

from nano_npu.cpu.kernels.attention import npu_fused_infer_attention_score
from nano_npu.cpu.kernels.delta import npu_recurrent_gated_delta_rule
from nano_npu.cpu.kernels.elementwise import (
    npu_add_rms_norm,
    npu_dynamic_quant,
    npu_quantize,
    npu_rms_norm,
    npu_rotary_mul,
    npu_scatter_nd_update_,
    npu_swiglu,
)
from nano_npu.cpu.kernels.fused import (
    npu_add_rms_norm_dynamic_quant,
    npu_add_rms_norm_quant,
    npu_apply_rotary_pos_emb,
    npu_dequant_swiglu_quant,
    npu_mrope,
    npu_scatter_pa_kv_cache,
)
from nano_npu.cpu.kernels.matmul import (
    linear,
    npu_grouped_matmul,
    npu_quant_matmul,
    npu_weight_quant_batchmatmul,
)
from nano_npu.cpu.kernels.moe import (
    npu_moe_gating_top_k,
    npu_moe_gating_top_k_softmax,
    npu_moe_gating_top_k_softmax_v2,
    npu_moe_init_routing_v2,
    npu_moe_token_unpermute,
)
from nano_npu.cpu.kernels.sampling import argmax, gumbel, npu_top_k_top_p

__all__ = [
    "argmax",
    "gumbel",
    "linear",
    "npu_add_rms_norm",
    "npu_add_rms_norm_dynamic_quant",
    "npu_add_rms_norm_quant",
    "npu_apply_rotary_pos_emb",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_quant",
    "npu_fused_infer_attention_score",
    "npu_grouped_matmul",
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
    "npu_swiglu",
    "npu_top_k_top_p",
    "npu_weight_quant_batchmatmul",
]
