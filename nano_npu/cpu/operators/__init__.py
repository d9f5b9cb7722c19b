"""Ascend's operators in plain torch, under torch_npu's names, argument names and defaults.

Each is the definition of what the card computes: a documented call gives the documented result or raises
NotImplementedError. Unlike the card they also take float32 activations, strided inputs and any block or head
size; `nano_npu.limits` states what the card refuses.
"""

from .attention import (
    npu_attention_update,
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
)
from .vector import (
    npu_add_rms_norm,
    npu_gelu,
    npu_interleave_rope,
    npu_rms_norm,
    npu_rotary_mul,
    npu_scatter_nd_update_,
    npu_swiglu,
    npu_top_k_top_p,
)

__all__ = [
    "npu_add_rms_norm",
    "npu_attention_update",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_gelu",
    "npu_interleave_rope",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update_",
    "npu_swiglu",
    "npu_top_k_top_p",
]
