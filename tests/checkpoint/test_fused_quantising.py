"""Which operator quantises for each int8 layer, and that the answers survive it."""

from nano_npu.layers.fused_norms import DynamicQuantNorm, StaticQuantNorm
from tests.support import inside, quantized


def test_w4a8_gate_leaves_the_input_of_an_unfused_up_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", "1")
    schemes = {r"experts.*gate_proj": "W4A8_DYNAMIC", r"experts.*(up|down)_proj": "W8A8_DYNAMIC"}
    folder, floats = quantized.modelslim(quantized.real_heads("qwen3_moe"), tmp_path, schemes)
    quantized.assert_near(quantized.answers(folder, dtype="bfloat16"), floats)


def test_a_norm_quantises_as_the_layer_after_it_would(tmp_path):
    schemes = {r"self_attn\.[qkv]_proj": "W8A8", r"mlp": "W8A8_DYNAMIC"}
    folder, floats = quantized.modelslim(quantized.real_heads("qwen3"), tmp_path, schemes)
    with quantized.engine(folder) as llm:
        layer = inside.model(llm).layers[1]
        assert (type(layer.mixer_norm), type(layer.mlp_norm)) == (StaticQuantNorm, DynamicQuantNorm)
    quantized.assert_near(quantized.answers(folder), floats)
