"""Running the engine in float32, and holding its results against transformers."""

import torch

from nano_npu import LLM, SamplingParams
from tests.support import tiny

# Everything at once: small blocks, a pool for one and a half requests, small chunks and padded graphs.
STARVED = {
    "block_size": 4,
    "num_blocks": 20,
    "max_model_len": 64,
    "max_num_batched_tokens": 9,
}


def engine(folder, **options):
    defaults = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 4, "graph_bs_decode": [4]}
    return LLM(folder, **{"num_blocks": 16} | defaults | options)


def generate(llm, prompts, max_tokens, **params):
    """Greedy by default, with the log-probabilities that `check` reads."""
    defaults = {"temperature": 0, "logprobs": 3, "ignore_eos": True}
    return llm.generate(prompts, SamplingParams(max_tokens=max_tokens, **defaults | params), use_tqdm=False)


def related_prompts():
    """Prompts that begin alike, repeat each other, and end before, on and after the edge of a block."""
    stem = tiny.prompt(24)
    return [stem[:21], stem[:13] + tiny.prompt(6, 1), [7], stem[:21], stem, tiny.prompt(4, 2), stem[:17]]


def check(folder, results, images=None):
    """Every token is transformers' greedy choice. Log-probabilities show faults too small to flip one."""
    for result, own_images in zip(results, images or [()] * len(results), strict=True):
        prompt, output = result.prompt_token_ids, result.outputs[0]
        assert output.error is None
        expected = tiny.logits(folder, prompt + output.token_ids[:-1], own_images).log_softmax(1)
        assert output.token_ids == expected[len(prompt) - 1 :].argmax(1).tolist()
        check_logprobs(output.logprobs, expected[len(prompt) - 1 :])
        if result.prompt_logprobs:
            check_logprobs(result.prompt_logprobs[1:], expected[: len(prompt) - 1])


def check_logprobs(positions, expected):
    pairs = [
        (entry.logprob, float(row[token]))
        for entries, row in zip(positions, expected, strict=True)
        for token, entry in entries.items()
    ]
    torch.testing.assert_close(*torch.tensor(pairs).T, atol=5e-4, rtol=0)


def traced(llm):
    """A list that gains the trace of each step."""
    steps = []
    llm.engine.tracers.append(steps.append)
    return steps
