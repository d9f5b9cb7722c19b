"""Draft heads on the real torch_npu, with values."""

import pytest

from nano_npu import LLM, SamplingParams
from nano_npu.config import HEAD_METHODS, SpeculativeConfig
from nano_npu.request import Prompt
from tests.support import heads, tiny
from tests.support.rounding import assert_close

pytestmark = pytest.mark.usefixtures("values")

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}

SMALL = {
    "device": "npu",
    "num_blocks": 12,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
    "max_model_len": 512,
}


@pytest.mark.parametrize(
    "method, family, settings",
    [*((method, "qwen3", {}) for method in HEAD_METHODS), ("dspark", "qwen3_5", SLIDING)],
    ids=str,
)
def test_a_step_is_two_replays(method, family, settings):
    from null_device import count_calls

    folder = heads.target(family, real_heads=True)
    if method == "eagle3":
        speculative = SpeculativeConfig(method, 3, str(heads.eagle3(folder, [0, 0, 1])))
    else:
        speculative = SpeculativeConfig(method, 7, str(heads.block_head(method, folder, True, **settings)))
    prompt = tiny.prompt(9, seed=4)
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    with LLM(folder, speculative_config=speculative, graph_bs_decode=[2], **SMALL) as llm:
        (result,) = llm.generate([prompt], params)
        assert llm.stats()["accepted_tokens"] or method == "dflash"  # whose tiny head is random

        llm.engine.add(-1, Prompt(prompt), SamplingParams(temperature=0, max_tokens=64, ignore_eos=True))
        for _ in range(2):
            llm.engine.step()
        with count_calls() as calls:
            for _ in range(3):
                llm.engine.step()
        assert calls.replays == 2 * 3
    assert_close(folder, prompt, result.outputs[0].token_ids, result.outputs[0].logprobs)
