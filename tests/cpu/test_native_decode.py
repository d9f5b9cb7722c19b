"""On a CPU, a decode step's replay stays in C from the first layer to the logits, but to get its update."""

import pytest

from nano_npu import LLM
from nano_npu.cpu.recording import NativeCalls
from tests.support import tiny


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"quantization": "w8a8", "dtype": "bfloat16"}),
        ("qwen3_moe", {"quantization": "w8a8"}),
    ],
)
def test_the_layers_are_one_native_call(family, options):
    folder = tiny.build(family, real_heads=True)
    with LLM(folder, device="cpu", max_model_len=64, num_blocks=8, graph_bs_decode=[1, 4], **options) as llm:
        for graph in llm.engine.executor.runner.graphs.graphs.values():
            recording = graph.graph._recording
            native = [
                index for index, entry in enumerate(recording.entries) if isinstance(entry, NativeCalls)
            ]
            assert native == [recording.pause - 1, recording.pause]  # before the update, and after it
