"""The families that are made of other families' parts: what each adds, and what each refuses."""

import pytest
import torch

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
        ("glm_moe_dsa", {"num_hidden_layers": 3, "index_topk_pattern": "FSF"}),
        ("glm_moe_dsa", {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "v_head_dim": 48}),
        ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5}),
        ("mixtral", {"sliding_window": 1}),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
    ],
    ids=str,
)
def test_a_variant(family, overrides):
    folder = tiny.build(family, **overrides)
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(90)], 4, prompt_logprobs=1))


WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
SHARED_PICKS = {"num_hidden_layers": 5, "index_topk_freq": 3, "index_topk": 8}  # layers 2 and 3 reuse picks
COPYING = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
PER_LAYER = {
    "mistral": {},
    "gemma3_text": {},
    "qwen2": WINDOW,
    "qwen3": WINDOW,
    "qwen3_moe": WINDOW,
    "smollm3": WINDOW,
    "glm4_moe_lite": {},
    "glm_moe_dsa": SHARED_PICKS,
}
QUICK = [("qwen2", "full", 1), ("glm_moe_dsa", "full_and_piecewise", 1)]


@pytest.mark.parametrize(
    "name, graph_mode, tp_size",
    [
        pytest.param(name, *run, marks=() if (name, *run) in QUICK else pytest.mark.slow)
        for name in PER_LAYER
        for run in (("full", 1), ("full_and_piecewise", 1), ("full_decode_only", 2))
    ],
)
def test_layers_that_differ_under_a_starved_pool_chunks_hits_and_drafts(name, graph_mode, tp_size):
    folder = heads.target(name, **PER_LAYER[name])
    speculation = {"method": "mtp", "num_speculative_tokens": 2} if name in heads.MTP_FAMILIES else COPYING
    options = judge.STARVED | {"graph_mode": graph_mode, "graph_bs_prefill": [4, 8], "tp_size": tp_size}
    with judge.engine(folder, speculative_config=speculation, **options) as llm:
        results = judge.generate(llm, judge.related_prompts()[:5], 24)
        stats = llm.stats()
    assert (
        stats["preemptions"] and stats["cached_tokens"] and stats["graph_replays"] and stats["draft_tokens"]
    )
    judge.check(folder, results)


def test_a_stored_indexer_is_not_used_by_a_layer_that_reuses_picks(tmp_path):
    folder = tiny.copy(tiny.build("glm_moe_dsa"), tmp_path)
    tiny.write_json(folder / "config.json", tiny.read_config(folder) | {"index_topk_pattern": "FS"})
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(40)], 2))


def test_modelslims_rot_weight_is_applied_to_the_state_that_the_mtp_layer_reads(tmp_path):
    """A matrix that permutes the state is undone by permuting the layer's own weights."""
    plain = tiny.copy(heads.target("glm_moe_dsa"), tmp_path / "plain")
    weights = tiny.read_weights(plain)
    mix, norm = weights["model.layers.2.eh_proj.weight"], weights["model.layers.2.hnorm.weight"]
    mix[:, 64:] *= 10  # the drafts then depend on the state
    tiny.write_weights(plain, weights)

    rotated = tiny.copy(plain, tmp_path / "rotated")
    order = torch.arange(64).roll(1)
    mix[:, 64:], norm[:] = mix[:, 64:][:, order], norm[order]
    tiny.write_weights(rotated, weights)
    tiny.write_weights(rotated, {"rot.weight": torch.eye(64)[order]}, "rot.safetensors")

    accepted = []
    for folder in (plain, rotated):
        speculation = {"method": "mtp", "num_speculative_tokens": 1}
        with judge.engine(folder, speculative_config=speculation, graph_mode="none") as llm:
            judge.generate(llm, [tiny.prompt(9, seed) for seed in range(4)], 24)
            accepted.append(llm.stats()["accepted_tokens"])
    assert accepted[0] == accepted[1] > 5


@pytest.mark.parametrize("keeps_tower", [True, False])
def test_qwen3_5_without_images(keeps_tower, tmp_path):
    source = tiny.build("qwen3_5")
    folder = tiny.copy(source, tmp_path)
    overrides = {"language_model_only": keeps_tower}
    if not keeps_tower:
        text = {name: x for name, x in tiny.read_weights(folder).items() if ".visual." not in name}
        tiny.write_weights(folder, text)
        with pytest.raises(ValueError, match=r"no vision tower.*max_images to 0"):
            judge.engine(folder)
        judge.engine(folder, graph_mode="none", max_images=0).close()
        (folder / "preprocessor_config.json").unlink()
    with judge.engine(folder, graph_mode="none", hf_overrides=overrides) as llm:
        judge.check(source, judge.generate(llm, [tiny.prompt(9)], 2))
        picture = {"prompt_token_ids": [tiny.IMAGE], "multi_modal_data": {"image": [tiny.image()]}}
        with pytest.raises(ValueError, match=r"image|preprocessor"):
            judge.generate(llm, [picture], 1)
