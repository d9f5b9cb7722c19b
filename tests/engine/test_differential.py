"""Random engines with random traffic: each request gets what it would get alone, eagerly and uncached."""

import math
import random
from collections import Counter

import pytest

from nano_npu import LLM, SamplingParams
from nano_npu.config import GRAPH_MODES, HEAD_METHODS, SpeculativeConfig
from tests.support import heads, tiny
from tests.support.forking import forked_ranks  # noqa: F401

POISON = 300  # its embedding is NaN
MAX_LEN = 48
FAMILIES = ["qwen3", "qwen3_moe", "deepseek_v3", "deepseek_v32", "qwen3_5"]
WITH_MTP = ["deepseek_v3", "deepseek_v32", "qwen3_5"]
ALONE = {"graph_mode": "none", "overlap": False, "enable_prefix_caching": False, "max_num_seqs": 1}


def poisoned_copy(family, folder):
    tiny.copy(heads.target(family), folder)
    weights = tiny.read_weights(folder)
    for name, tensor in weights.items():
        if "embed_tokens" in name:
            tensor[POISON] = math.nan
    tiny.write_weights(folder, weights)
    return folder


def random_options(rng, family):
    block_size = rng.choice([1, 4, 8, 16])
    options = {
        "block_size": block_size,
        "num_blocks": math.ceil(MAX_LEN / block_size * rng.choice([1, 1, 1.5, 4])),
        "max_num_seqs": rng.choice([2, 4, 8]),
        "max_num_batched_tokens": rng.choice([5, 9, 32]),
        "graph_mode": rng.choice(GRAPH_MODES),
        "graph_bs_decode": [rng.choice([2, 8])],
        "graph_bs_prefill": [12],
        "overlap": rng.random() < 0.8,
    }
    method = rng.choice([None, None, "ngram", "mtp" if family in WITH_MTP else None])
    if method:
        options["speculative_config"] = {"method": method, "num_speculative_tokens": rng.randint(1, 3)}
    return options


def random_request(rng, stem):
    prompt = stem[: rng.randint(1, len(stem))] + rng.choices(range(9), k=rng.randrange(3))
    if rng.random() < 0.25:
        prompt.insert(rng.randint(len(prompt) // 2, len(prompt)), POISON)
    extras = [
        {},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"logit_bias": dict.fromkeys(range(5), 9.0), "presence_penalty": 0.4, "stop_token_ids": [3]},
        {"structured_outputs": {"regex": "([ab]{2}-){3}"}},
        {"logit_bias": {POISON: 4.0}},  # it may sample its own undoing
    ]
    filters = [{"temperature": 0}, {}, {"top_k": 8, "top_p": 0.9}, {"top_p": 0.7, "min_p": 0.05}]
    common = {"n": rng.choice([1, 1, 3]), "max_tokens": rng.randint(1, 14), "seed": rng.randrange(99)}
    return prompt, SamplingParams(**common, **rng.choice(filters), **rng.choice(extras))


def answers(llm, prompts, params):
    results = llm.generate(list(prompts), list(params), use_tqdm=False)
    return [[(output.token_ids, output.finish_reason) for output in result.outputs] for result in results]


def compare(folder, family, seeds, common, spread=None):
    """`common` holds for both engines, and `spread` only for the random ones."""
    common = {"dtype": "float32", "max_model_len": MAX_LEN} | common
    seen = Counter()
    with LLM(folder, num_blocks=1, **ALONE, **common) as alone:
        for seed in seeds:
            rng = random.Random(f"{family} {seed}")
            options = random_options(rng, family) | (spread or {})
            stem = rng.choices(range(9), k=30)
            with LLM(folder, **options, **common) as llm:
                for _ in range(2):  # the second time, it has the cache and the dirt of the first
                    requests = [random_request(rng, stem) for _ in range(7)]
                    expected = [answers(alone, [prompt], [params])[0] for prompt, params in requests]
                    assert answers(llm, *zip(*requests, strict=True)) == expected, (seed, options)
                    seen.update(reason for choices in expected for _, reason in choices)
                assert llm.stats()["used_blocks"] == 0
                seen.update(llm.stats())
    assert all(seen[name] for name in ("error", "length", "cached_tokens")), seen
    return seen


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 23), marks=pytest.mark.slow)], ids=str)
def test_random_engines(family, seeds, tmp_path):
    seen = compare(poisoned_copy(family, tmp_path), family, seeds, {})
    assert seen["graph_replays"]


@pytest.mark.parametrize("method", HEAD_METHODS)
@pytest.mark.parametrize(
    ("family", "spread"),
    [
        ("qwen3", {}),
        pytest.param("qwen3_5", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5", {"tp_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"tp_size": 2, "dp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_random_engines_with_a_separate_head(method, family, spread, tmp_path):
    target = heads.target(family)
    head = heads.eagle3(target, [0, 0, 1]) if method == "eagle3" else heads.block_head(method, target)
    drafts = {"speculative_config": SpeculativeConfig(method, 3 if method == "eagle3" else 7, str(head))}
    seen = compare(poisoned_copy(family, tmp_path), family, range(3), {}, spread | drafts)
    assert seen["graph_replays"] and seen["accepted_tokens" if method != "dflash" else "draft_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize(
    ("common", "spread"),
    [({}, {"tp_size": 2}), ({}, {"tp_size": 2, "dp_size": 2}), ({"quantization": "w8a16"}, {})],
    ids=["tp", "dp", "w8a16"],
)
def test_random_engines_with_ranks_and_quantised_weights(family, common, spread, tmp_path):
    compare(poisoned_copy(family, tmp_path), family, range(4), common, spread)
