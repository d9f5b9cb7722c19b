"""The families that are made of other families' parts: what each adds, and what each refuses."""

import pytest

from nano_npu.model_config import ModelConfig
from nano_npu.models import find_family
from tests.support import heads, judge, tiny


@pytest.mark.parametrize("name", tiny.DERIVED_FAMILIES)
def test_a_starved_pool_small_chunks_hits_graphs_and_the_mtp_layer(name):
    has_mtp = name in heads.MTP_FAMILIES
    folder = heads.target(name) if has_mtp else tiny.build(name)
    speculation = {"method": "mtp", "num_speculative_tokens": 1} if has_mtp else None
    options = judge.STARVED | {"num_blocks": 14, "max_model_len": 40}
    with judge.engine(folder, speculative_config=speculation, **options) as llm:
        results = judge.generate(llm, judge.related_prompts()[:5], 14)
        stats = llm.stats()
    assert stats["preemptions"] and stats["cached_tokens"] and stats["graph_replays"]
    assert not has_mtp or stats["accepted_tokens"] > stats["draft_tokens"] / 4
    judge.check(folder, results)


@pytest.mark.parametrize("family", tiny.DERIVED_FAMILIES)
def test_copied_drafts_and_piecewise_graphs(family):
    folder = tiny.build(family)
    copying = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    every_byte = list(range(256))  # so whatever the model says, there is something to copy
    options = {"graph_mode": "piecewise", "graph_bs_prefill": [8]}
    with judge.engine(folder, speculative_config=copying, **options) as llm:
        results = judge.generate(llm, [every_byte, tiny.prompt(5)], 8)
        stats = llm.stats()
    assert stats["draft_tokens"] and stats["graph_replays"]
    judge.check(folder, results)


@pytest.mark.parametrize(
    "family, overrides",
    [
        ("glm4_moe", {"use_qk_norm": False}),  # as in GLM-4.5-Air
        ("glm4_moe", {"attention_bias": False, "n_group": 2}),
        ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("qwen3_next", {"layer_types": ["full_attention", "linear_attention", "linear_attention"]}),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
    ],
    ids=str,
)
def test_a_variant(family, overrides):
    folder = tiny.build(family, **overrides)
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(90)], 4, prompt_logprobs=1))


@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_a_sliding_window_must_hold_the_context(name):
    folder = tiny.build(name, sliding_window=24)
    for max_model_len in (None, 25):
        with pytest.raises(ValueError, match=r"sliding_window=24 is shorter.*max_model_len to 24 or less"):
            judge.engine(folder, max_model_len=max_model_len)
    with judge.engine(folder, max_model_len=24, graph_mode="none") as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(20)], 4))


@pytest.mark.parametrize(
    "sharing", [{"indexer_types": ["full", "shared"]}, {"index_topk_pattern": "FS"}, {"index_topk_freq": 4}]
)
def test_layers_that_share_an_indexer_are_refused(sharing, tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config("glm_moe_dsa", **sharing))
    with pytest.raises(ValueError, match="reuse another layer's indexer"):
        find_family(ModelConfig(tmp_path))
