"""On a CPU, a decode step replays every operator in C. Only plain torch calls may replay in Python."""

import pytest

from nano_npu import LLM
from nano_npu.cpu.recording import NativeCalls
from tests.support import inside, quantized, tiny


@pytest.mark.parametrize("options", [{}, {"quantization": "w8a8", "dtype": "bfloat16"}])
def test_a_dense_models_layers_are_one_native_call(options):
    """Only the rope's angles are computed in Python."""
    for before, after in replayed(tiny.build("llama", real_heads=True), **options):
        assert [name for name in before if name != "C"] == ["mul.Tensor", "cos.default", "sin.default"]
        assert after == ["C"]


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
def test_no_operator_replays_in_python(family, options):
    assert_operators_are_native(tiny.build(family, real_heads=True), **options)


def test_int4_layers_and_experts_replay_in_c(tmp_path):
    folder, _ = quantized.modelslim(quantized.biased_moe(), tmp_path, {"_proj": "W4A16/32"})
    assert_operators_are_native(folder)


def assert_operators_are_native(folder, **options):
    for before, after in replayed(folder, **options):
        assert "C" in after
        assert [name for name in before + after if name.startswith("npu_") or name == "linear"] == []


def replayed(folder, **options):
    """For each decode graph, what it replays before its first attention call, and from that call on."""
    with LLM(folder, device="cpu", max_model_len=64, num_blocks=8, graph_bs_decode=[1, 4], **options) as llm:
        recordings = [graph.graph._recording for graph in inside.graphs(llm).values()]
    assert recordings
    for recording in recordings:
        names = [
            "C" if isinstance(entry, NativeCalls) else entry.call.func.__name__ for entry in recording.entries
        ]
        yield names[: recording.pause], names[recording.pause :]
