"""The course's engine in one file gives the package's tokens."""

import ast
import subprocess
import sys

import pytest
import torch

from nano_npu import LLM, SamplingParams
from tests.support import one_file, tiny

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 5000.0}


def test_it_is_short_and_takes_only_the_cpus_operators_from_the_package():
    text = one_file.PATH.read_text()
    assert len(text.splitlines()) <= 400
    imports = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert [line for line in imports if "nano_npu" in line] == ["from nano_npu import cpu as ops"]


@pytest.mark.parametrize("family, changes", [("llama", {"rope_parameters": LLAMA3_ROPE}), ("qwen3", {})])
def test_it_gives_the_packages_tokens_with_cache_hits_and_preemptions(family, changes):
    folder = tiny.build(family, **changes)
    outputs, _ = one_file.strained(one_file.load().Engine(folder, **one_file.STARVED))
    params = SamplingParams(temperature=0, max_tokens=one_file.MAX_TOKENS, ignore_eos=True)
    with LLM(folder, dtype="float32", graph_mode="none", num_blocks=8) as llm:
        assert outputs == [result.outputs[0].token_ids for result in llm.generate(one_file.PROMPTS, params)]


def test_it_samples_from_the_softmax():
    torch.manual_seed(0)
    logits = torch.tensor([0.0, 1.0, 2.0])
    tokens = torch.tensor(one_file.load().sample(logits.repeat(20_000, 1), [2.0] * 20_000))
    assert (tokens.bincount() / 20_000).tolist() == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.015)


def test_it_refuses_a_family_that_it_would_get_wrong():
    with pytest.raises(ValueError, match="only Llama and Qwen3"):
        one_file.load().Engine(tiny.build("qwen2"))


def test_without_arguments_it_names_the_capital_of_france():
    assert "Paris" in subprocess.check_output([sys.executable, one_file.PATH], text=True)
