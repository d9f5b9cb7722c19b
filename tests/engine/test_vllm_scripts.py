"""What scripts written for vLLM use, beside `generate` and `chat`."""

import pickle

import numpy as np
import pytest
from transformers import AutoTokenizer

from nano_npu import CompletionOutput, Logprob, RequestOutput, SamplingParams
from nano_npu.config import EngineConfig
from tests.support import judge, tiny

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm():
    with judge.engine(tiny.build("llama"), graph_mode="none", block_size=4, max_model_len=32) as llm:
        yield llm


def test_the_tokenizer_answers_as_transformers_does(llm):
    ours = llm.get_tokenizer()
    theirs = AutoTokenizer.from_pretrained(tiny.build("llama"))
    for options in (
        {},
        {"tokenize": False},
        {"add_generation_prompt": True},
        {"continue_final_message": True},
    ):
        for chat in (CHAT, [CHAT, 2 * CHAT]):
            expected = theirs.apply_chat_template(chat, return_dict=False, **options)
            assert ours.apply_chat_template(chat, **options) == expected
    for name in ("bos_token", "eos_token", "pad_token", "bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.convert_tokens_to_ids(["<|im_end|>", "a"]) == theirs.convert_tokens_to_ids(
        ["<|im_end|>", "a"]
    )
    ids = np.array([[72, 105], [33, tiny.EOS]])
    assert ours.batch_decode(ids, skip_special_tokens=True) == ["Hi", "!"]
    assert ours.decode(ids[1, 1]) == "<|im_end|>"
    with pytest.raises(ValueError, match="remove return_tensors"):
        ours.apply_chat_template(CHAT, return_tensors="pt")


def test_results_and_their_logprobs(llm):
    params = SamplingParams(max_tokens=1, logprobs=1, prompt_logprobs=0, logit_bias={65: 100})
    (result,) = pickle.loads(pickle.dumps(llm.generate("ab", params, use_tqdm=False)))
    (output,) = result.outputs
    entry = output.logprobs[0][65]
    assert [type(result), type(output), type(entry)] == [RequestOutput, CompletionOutput, Logprob]
    assert entry.decoded_token == "A"
    assert result.prompt_logprobs[1][98].decoded_token == "b"


def test_reset_prefix_cache(llm):
    def num_cached():
        return judge.generate(llm, [tiny.prompt(9)], 1)[0].num_cached_tokens

    assert [num_cached(), num_cached()] == [0, 8]
    assert llm.reset_prefix_cache()
    assert num_cached() == 0


def test_numpy_numbers_inside_lists_and_dicts():
    state = {"seen": []}
    params = SamplingParams(logit_bias={np.int64(5): np.float32(2)}, extra_args=state)
    assert repr(params.logit_bias) == "{5: 2.0}"
    assert params.extra_args is state
    config = EngineConfig.from_options(
        "model",
        graph_bs_decode=[np.int64(2)],
        graph_bs_prefill=np.array([4, 8]),
        speculative_config={"method": "ngram", "num_speculative_tokens": np.int32(2)},
    )
    assert repr([config.graph_bs_decode, config.graph_bs_prefill, config.num_drafts]) == "[[2], [4, 8], 2]"
