"""New weights on the real torch_npu, with values: the graphs are captured again, and replay the new model."""

import pytest

from nano_npu import LLM, SamplingParams
from tests.support import tiny
from tests.support.quantized import usually
from tests.support.rounding import assert_close

pytestmark = pytest.mark.usefixtures("values")


@pytest.mark.parametrize("family", usually(["qwen3", "qwen3_moe", "deepseek_v3", "qwen3_next"], "qwen3"))
def test_the_graphs_replay_the_new_weights(family):
    old, new = (tiny.build(family, real_heads=True, seed=seed) for seed in (1, 0))
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    with LLM(old, device="npu", num_blocks=4, max_model_len=256, max_num_seqs=2, graph_bs_decode=[2]) as llm:
        llm.update_weights(new)
        (result,) = llm.generate([tiny.prompt(9)], params)
        assert llm.stats()["graph_replays"] > 0
    (output,) = result.outputs
    assert_close(new, result.prompt_token_ids, output.token_ids, output.logprobs)
