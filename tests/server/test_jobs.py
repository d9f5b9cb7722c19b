"""Lists that are too long are refused by their length, before any item is read."""

import json

import pytest

from nano_npu.model_config import ModelConfig
from nano_npu.request import PromptTooLong
from nano_npu.server.config import ServerConfig
from nano_npu.server.jobs import JobMaker
from nano_npu.server.protocol import ChatBody, parse
from nano_npu.text.prompts import PromptBuilder
from tests.support import tiny

MAX_MODEL_LEN = 64


@pytest.fixture(scope="module")
def jobs():
    builder = PromptBuilder(ModelConfig(tiny.build("llama")), 64)
    builder.max_model_len = MAX_MODEL_LEN
    return JobMaker(builder, ServerConfig())


def test_too_many_token_ids(jobs):
    assert jobs.prompt([1] * MAX_MODEL_LEN).token_ids == [1] * MAX_MODEL_LEN
    with pytest.raises(PromptTooLong, match=f"too long: it has {MAX_MODEL_LEN + 1} tokens"):
        jobs.prompt(["not an id"] * (MAX_MODEL_LEN + 1))


def test_too_many_biases(jobs):
    def params_with(num_biases):
        biases = dict.fromkeys(range(num_biases), 1)
        body = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": biases}
        parsed = parse(ChatBody, json.dumps(body).encode())
        return jobs.sampling_params(parsed, num_prompts=1, max_tokens=1, logprobs=None)

    vocab_size = jobs.model_config.vocab_size
    assert len(params_with(vocab_size).logit_bias) == vocab_size
    with pytest.raises(ValueError, match=f"more entries than the {vocab_size} tokens"):
        params_with(vocab_size + 1)
