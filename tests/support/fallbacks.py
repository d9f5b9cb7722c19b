"""For each operator, a tiny model that calls it, and the graphs that remain once its definition stands in."""

import pytest

from nano_npu import operators

_FAMILIES = {
    "npu_fused_infer_attention_score_v2": "deepseek_v3",
    "npu_interleave_rope": "deepseek_v3",
    "npu_kv_rmsnorm_rope_cache": "deepseek_v3",
    "npu_transpose_batchmatmul": "deepseek_v3",
    "npu_scatter_nd_update_": "deepseek_v32",
    "npu_mrope": "qwen3_5",
    "npu_moe_gating_top_k": "deepseek_v3",
    "npu_lightning_indexer": "deepseek_v32",
    "npu_sparse_flash_attention": "deepseek_v32",
    "npu_recurrent_gated_delta_rule": "qwen3_5",
    "npu_chunk_gated_delta_rule": "qwen3_5",
    "npu_gelu": "qwen3_vl",
}
_SETTINGS = {
    "npu_moe_gating_top_k_softmax": {"norm_topk_prob": False},
    "npu_rotary_mul": {"head_dim": 32},
    "npu_apply_rotary_pos_emb": {"head_dim": 64},
    "npu_mrope": {"head_dim": 256},
}
QUANTISED = {  # with a ModelSlim checkpoint that calls each
    "npu_quantize": "dense-w8a8",
    "npu_quant_matmul": "dense-w8a8",
    "npu_dynamic_quant": "dense-w8a8-dynamic",
    "npu_add_rms_norm_quant": "dense-w8a8",
    "npu_add_rms_norm_dynamic_quant": "dense-w8a8-dynamic",
    "npu_dequant_swiglu_quant": "moe-w4a8",
    "npu_weight_quant_batchmatmul": None,
}
# Without the prolog, a model calls the operators that it fuses, and never its definition.
FLOAT = [
    name
    for name in operators.__all__
    if name not in (*QUANTISED, *operators.MC2_OPERATORS, "npu_mla_prolog_v3")
]
_MODES = {
    "npu_fused_infer_attention_score": "piecewise",
    "npu_fused_infer_attention_score_v2": "piecewise",
    "npu_lightning_indexer": "piecewise",
    "npu_sparse_flash_attention": "piecewise",
    "npu_grouped_matmul": "none",
}


def family_for(name):
    return _FAMILIES.get(name, "qwen3_moe")


def settings_for(name):
    """Changes to that family's config, without which it would call another operator."""
    return _SETTINGS.get(name, {})


def slow_but(names, *usual):
    return [name if name in usual else pytest.param(name, marks=pytest.mark.slow) for name in names]


def assert_logged(caplog, name):
    """The fallback is said once, and so is each step down of the graph mode."""
    assert sum(message.startswith(f"{name} runs as its definition") for message in caplog.messages) == 1
    steps = [message for message in caplog.messages if "steps down to" in message]
    expected = {None: [], "piecewise": ["piecewise"], "none": ["piecewise", "none"]}[_MODES.get(name)]
    assert [message.split()[-1] for message in steps] == expected
    assert all(name in message for message in steps)
