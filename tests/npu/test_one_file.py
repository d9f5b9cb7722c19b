"""The course's engine in one file, on the real torch_npu with values, within the card's limits."""

import pytest
import torch
import torch_npu
from null_device import count_calls

from nano_npu import LLM, SamplingParams
from nano_npu.operators.common import Checked
from tests.support import one_file, tiny


@pytest.mark.usefixtures("values")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_it_gives_the_packages_tokens_with_one_replay_for_each_decode(family):
    folder, module = tiny.build(family, real_heads=True), one_file.load()
    assert module.ops is torch_npu
    module.ops = Checked(torch_npu, lambda: not torch.npu.is_current_stream_capturing())
    engine = module.Engine(folder, **one_file.STARVED)
    with count_calls() as calls:
        outputs, steps = one_file.strained(engine)
    num_decodes = sum(all(end - start == 1 for start, end in step) for step in steps)
    assert calls.replays == num_decodes > one_file.MAX_TOKENS

    # In bfloat16 two logits are often equal, and either is greedy. So the package scores these outputs.
    texts = [prompt + output for prompt, output in zip(one_file.PROMPTS, outputs, strict=True)]
    with LLM(folder, device="npu", graph_mode="none", num_blocks=8, max_num_seqs=4) as llm:
        results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1))
    gaps = []
    for output, result in zip(outputs, results, strict=True):
        for token, position in zip(output, result.prompt_logprobs[-len(output) :], strict=True):
            gaps.append(max(entry.logprob for entry in position.values()) - position[token].logprob)
    assert gaps == [0] * len(outputs) * one_file.MAX_TOKENS
