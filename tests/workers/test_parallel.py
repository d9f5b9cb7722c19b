"""However a model is spread over ranks, it gives transformers' tokens and log-probabilities."""

import pytest

from nano_npu import LLM, SamplingParams
from tests.support import heads, judge, tiny
from tests.support.forking import forked_ranks  # noqa: F401

LAYOUTS = {
    "one rank": {},
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "ep2": {"tp_size": 2, "enable_expert_parallel": True},
    "tp2 dp2": {"tp_size": 2, "dp_size": 2},
    "tp4 dp2": {"tp_size": 4, "dp_size": 2},
}
WITH_EXPERTS = [family for family in tiny.FAMILIES if "num_experts_per_tok" in str(tiny.config(family))]
ODD_VOCABULARY = tiny.VOCAB_SIZE + 1


def starved(folder, layout, **options):
    seats = 4 * LAYOUTS[layout].get("dp_size", 1)
    return judge.engine(folder, **judge.STARVED | LAYOUTS[layout] | {"max_num_seqs": seats} | options)


def cases(everything, in_ci):
    return [pytest.param(*case, marks=() if in_ci(*case) else pytest.mark.slow) for case in everything]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_moe_under_preemption_and_with_an_idle_group(layout):
    folder = tiny.build("qwen3_moe")
    assert tiny.read_config(folder)["num_key_value_heads"] == 2  # so four ranks replicate them
    with starved(folder, layout, num_blocks=12, max_model_len=40) as llm:
        steps = judge.traced(llm)
        crowd = judge.generate(llm, judge.related_prompts(), 12)
        stats = llm.stats()
        alone = judge.generate(llm, [tiny.prompt(14, 3)], 5, prompt_logprobs=2)
    judge.check(folder, crowd + alone)
    assert stats["preemptions"] and stats["cached_tokens"] and not stats["used_blocks"]
    assert {step.mode for step in steps} == {"eager", "full"}


@pytest.mark.parametrize(
    ("family", "layout"),
    cases(
        [(family, layout) for family in tiny.FAMILIES for layout in ("tp2", "tp2 dp2")]
        + [(family, layout) for family in WITH_EXPERTS for layout in ("ep2", "tp4 dp2")],
        lambda family, layout: (
            layout == "tp2"
            or (layout == "tp2 dp2" and family in ("llama", "deepseek_v32", "qwen3_5_moe", "qwen3_vl_moe"))
            or (layout == "ep2" and family in ("deepseek_v2", "qwen3_5_moe"))
        ),
    ),
)
def test_every_family_with_an_odd_vocabulary(family, layout):
    folder = tiny.build(family, vocab_size=ODD_VOCABULARY)
    prompts = [
        *judge.related_prompts()[:5],
        [ODD_VOCABULARY - 1, 160, 161],
    ]  # at the edges of the ranks' parts
    images = [()] * len(prompts)
    if family in tiny.VISION_FAMILIES:
        text = [1, tiny.VISION_START, tiny.IMAGE, tiny.VISION_END, 2]
        images += [[tiny.image(seed=seed)] for seed in (0, 1)]
        prompts += [{"prompt_token_ids": text, "multi_modal_data": {"image": own}} for own in images[-2:]]
    with starved(folder, layout, num_blocks=10, max_model_len=36, graph_bs_decode=[4]) as llm:
        results = judge.generate(llm, prompts, 8)
        assert llm.stats()["graph_replays"]
    judge.check(folder, results, images)


@pytest.mark.parametrize(("graph_mode", "layout"), [("full", "tp2 dp2"), ("piecewise", "tp4 dp2")])
def test_mixed_graphs_hold_collectives_and_a_tied_head(graph_mode, layout):
    folder = tiny.build("qwen3_moe", tie_word_embeddings=True, vocab_size=ODD_VOCABULARY)
    with starved(folder, layout, graph_mode=graph_mode, graph_bs_decode=[4], graph_bs_prefill=[9]) as llm:
        results = judge.generate(llm, judge.related_prompts()[:3], 5) + judge.generate(llm, [[5, 6]], 3)
        assert llm.stats()["graph_replays"] == llm.stats()["steps"]
    judge.check(folder, results)


@pytest.mark.parametrize(
    ("method", "family", "layout"),
    cases(
        [
            (method, family, layout)
            for method, family in [
                ("ngram", "qwen3_moe"),
                ("ngram", "qwen3_5"),
                ("eagle3", "qwen3_moe"),
                *(("mtp", family) for family in heads.MTP_FAMILIES),
            ]
            for layout in ("tp2", "tp2 dp2", "tp4 dp2")
        ],
        lambda _, family, layout: family in ("qwen3_moe", "deepseek_v3") and layout != "tp4 dp2",
    ),
)
def test_speculation_drafts_as_on_one_rank(method, family, layout):
    speculation = {"method": method, "num_speculative_tokens": 3}
    folder = heads.target(family, **({"num_hidden_layers": 4} if method == "eagle3" else {}))
    if method == "eagle3":
        speculation["model"] = str(heads.eagle3(folder, [1, 0, 2], "layers.0", own_embedding=True))
    starts = [tiny.prompt(2, seed) for seed in range(4)]
    prompts = [[*start, *tiny.greedy(folder, start, 10), *start] for start in starts]
    options = {"max_model_len": 28, "num_blocks": 11, "max_num_batched_tokens": 13, "graph_bs_decode": [3]}

    def run(layout, crowd):
        with starved(folder, layout, speculative_config=speculation, **options) as llm:
            results = judge.generate(llm, prompts[:1], None)  # any other group is idle
            drafts = llm.stats()["draft_tokens"], llm.stats()["accepted_tokens"]
            return results + judge.generate(llm, crowd, None), drafts

    results, drafts = run(layout, prompts)
    judge.check(folder, results)
    # A head that is sharded wrongly would change no token, only the number accepted.
    assert drafts == run("one rank", [])[1] and drafts[1]


@pytest.mark.parametrize("layout", ["tp2", "tp4 dp2"])
def test_the_ranks_of_a_group_draw_alike_and_the_groups_do_not(layout):
    folder, prompt = tiny.build("qwen3_moe"), tiny.prompt(5)
    steered = {"top_p": 0.95, "frequency_penalty": 0.5, "structured_outputs": {"regex": "[a-z]{20}"}}
    seeded = [SamplingParams(seed=1, max_tokens=8), SamplingParams(seed=2, max_tokens=8, **steered)]

    def tokens(results):
        return [result.outputs[0].token_ids for result in results]

    with starved(folder, "one rank") as llm:
        expected = tokens(llm.generate([prompt] * 2, seeded, use_tqdm=False))
    with starved(folder, layout, seed=0) as llm:
        unseeded = judge.generate(llm, [prompt] * 2, 8, temperature=1.5)
        assert tokens(llm.generate([prompt] * 2, seeded, use_tqdm=False)) == expected
    assert tokens(unseeded)[0] != tokens(unseeded)[1]
    for result in unseeded:  # each rank feeds its own draw to its part of the embedding
        (output,) = result.outputs
        logits = tiny.logits(folder, prompt + output.token_ids[:-1])[len(prompt) - 1 :]
        judge.check_logprobs(output.logprobs, logits.log_softmax(1))


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        (
            "llama",
            {},
            {"tp_size": 3},
            "num_attention_heads=4.*tp_size 1, 2, 4 with dp_size=1; or dp_size 3 with",
        ),
        ("llama", {}, {"tp_size": 8}, "tp_size 1, 2, 4 with dp_size=1; or dp_size 2, 4, 8 with tp_size=8"),
        (
            "qwen3",
            {"num_attention_heads": 6, "num_key_value_heads": 3},
            {"tp_size": 2},
            "3 KV heads.*1, 3, 6 with",
        ),
        (
            "qwen3_moe",
            {"num_experts": 6},
            {"tp_size": 4, "dp_size": 2},
            "6 experts.*tp_size 2 with dp_size=2; or dp_size 1",
        ),
        ("qwen3_5", {}, {"tp_size": 4}, "linear_num_key_heads=2.*tp_size 1, 2 with"),
        ("llama", {}, {"tp_size": 2, "dp_size": 4}, "dp_size=4 must divide tp_size=2"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_naming_those_that_do(
    family, changes, options, message, tmp_path
):
    tiny.write_json(tmp_path / "config.json", tiny.config(family, **changes))
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, load_format="dummy", **options)
