"""On a CPU, a decode step's replay stays in C from the token ids to the logits, but to get its update."""

import pytest

from nano_npu import LLM
from nano_npu.cpu.recording import NativeCalls
from tests.support import inside, quantized, tiny


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"quantization": "w8a8", "dtype": "bfloat16"}),
        ("qwen3_moe", {"quantization": "w8a8"}),
        ("qwen3_5_moe", {}),
        pytest.param("qwen3_5", {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("glm4_moe", {}, marks=pytest.mark.slow),
    ],
)
def test_the_layers_are_one_native_call(family, options):
    assert_native(tiny.build(family, real_heads=True), **options)


def test_int4_layers_and_experts_are_one_native_call(tmp_path):
    folder, _ = quantized.modelslim(quantized.biased_moe(), tmp_path, {"_proj": "W4A16/32"})
    assert_native(folder)


def assert_native(folder, **options):
    with LLM(folder, device="cpu", max_model_len=64, num_blocks=8, graph_bs_decode=[1, 4], **options) as llm:
        num_axes = inside.model(llm).rope.num_axes
        for graph in inside.graphs(llm).values():
            recording = graph.graph._recording
            names = [
                "C" if isinstance(entry, NativeCalls) else entry.call.func.__name__
                for entry in recording.entries
            ]
            assert names[recording.pause :] == ["C"]
            # A rope with several axes picks each frequency's position in torch.
            assert names[: recording.pause] == (["C", "index_select.default", "C"] if num_axes > 1 else ["C"])
