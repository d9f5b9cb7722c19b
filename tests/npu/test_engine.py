"""The engine on the real torch_npu, with values: bfloat16, real head sizes and the card's limits."""

import pytest
import torch

from nano_npu import LLM, SamplingParams
from nano_npu.attention import Attention, LatentAttention
from nano_npu.batch import InputBuffer
from nano_npu.config import GRAPH_MODES
from nano_npu.operators.limits import LimitError
from tests.support import heads, inside, tiny
from tests.support.rounding import assert_close
from tests.support.workloads import GRAPH_SIZES, grow_and_shrink, poison_padding

pytestmark = pytest.mark.usefixtures("values")

SMALL = {
    "device": "npu",
    "num_blocks": 12,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
    "max_model_len": 512,
}


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_every_mode_gives_the_references_logits(mode, overlap):
    folder = tiny.build("qwen3", real_heads=True)
    with LLM(folder, graph_mode=mode, overlap=overlap, **GRAPH_SIZES, **SMALL) as llm:
        for result in grow_and_shrink(llm, mode, logprobs=tiny.VOCAB_SIZE):
            assert_close(folder, *result)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_eager_and_replayed(family, monkeypatch):
    monkeypatch.setattr(LatentAttention, "PIECE", 50)
    folder = tiny.build(family, real_heads=True, **({"index_topk": 128} if family == "deepseek_v32" else {}))
    prompts = [{"prompt_token_ids": tiny.prompt(length)} for length in (3, 140)]
    images = [tiny.image()] if family in tiny.VISION_FAMILIES else []
    if images:
        prompts[0] = {
            "prompt_token_ids": [1, tiny.VISION_START, tiny.IMAGE, tiny.VISION_END, 2],
            "multi_modal_data": {"image": images},
        }
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    options = SMALL | {"max_num_batched_tokens": 96}
    with LLM(
        folder, graph_mode="full_and_piecewise", graph_bs_decode=[4], graph_bs_prefill=[16], **options
    ) as llm:
        results = llm.generate(prompts, params) + llm.generate(prompts[1], params)
        assert 0 < llm.stats()["graph_replays"] < llm.stats()["steps"]
    assert results[2].num_cached_tokens == 128
    for result, own in zip(results, (images, (), ()), strict=True):
        (output,) = result.outputs
        assert_close(folder, result.prompt_token_ids, output.token_ids, output.logprobs, own)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
        ("glm_moe_dsa", {"num_hidden_layers": 3, "index_topk_pattern": "FSS"}),
    ],
    ids=["window", "shared_picks"],
)
def test_layers_that_differ_with_drafts_in_full_graphs(family, changes):
    folder = heads.target(family, real_heads=True, **changes)
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    if family in heads.MTP_FAMILIES:
        speculation = {"method": "mtp", "num_speculative_tokens": 2}
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    graphs = {"graph_mode": "full", "graph_bs_decode": [2], "graph_bs_prefill": [32]}
    with LLM(folder, speculative_config=speculation, **graphs, **SMALL) as llm:
        (result,) = llm.generate({"prompt_token_ids": list(range(256))}, params)
        stats = llm.stats()
    assert stats["draft_tokens"] and stats["graph_replays"] == stats["steps"]
    assert_close(folder, result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs)


@pytest.mark.parametrize(
    ("method", "family"), [("eagle3", "qwen3"), ("mtp", "deepseek_v3"), ("mtp", "qwen3_5")]
)
def test_drafts_and_their_verification_are_replayed(method, family):
    folder = heads.target(family, real_heads=True)
    speculation = {"method": method, "num_speculative_tokens": 2}
    if method == "eagle3":
        speculation["model"] = str(heads.eagle3(folder, [0, 0, 1]))
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    with LLM(folder, speculative_config=speculation, graph_bs_decode=[2], **SMALL) as llm:
        (result,) = llm.generate({"prompt_token_ids": tiny.prompt(9, seed=4)}, params)
        stats = llm.stats()
    assert stats["accepted_tokens"] > 0 and stats["graph_replays"] == stats["steps"] - 1
    assert_close(folder, result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs)


def test_every_sampling_stage_runs_on_the_card():
    folder = tiny.build("qwen3", real_heads=True)
    prompt, common = {"prompt_token_ids": tiny.prompt(6)}, {"max_tokens": 6, "ignore_eos": True}
    narrow = [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"top_k": 1, "top_p": 0.5, "prompt_logprobs": 2}]
    steered = {"logit_bias": {7: 100}, "repetition_penalty": 1.2, "frequency_penalty": 0.1, "min_tokens": 2}
    with LLM(folder, graph_bs_decode=[8], **SMALL) as llm:

        def run(*settings):
            results = llm.generate(
                [prompt] * len(settings), [SamplingParams(**own, **common) for own in settings]
            )
            return [result.outputs[0].token_ids for result in results]

        greedy, seeded, other, biased, *narrowed = run(
            {"temperature": 0}, {"seed": 1}, {"seed": 2}, steered, *narrow
        )
        assert narrowed == [greedy] * len(narrow) and biased == [7] * 6
        assert run(narrow[0]) == [greedy]  # alone, top-k is the operator's
        assert run({"seed": 1}) == [seeded] != [other]


def test_padding_full_of_nan_changes_no_live_cache_entry(monkeypatch):
    def caches():
        with LLM(tiny.build("qwen3", real_heads=True), graph_mode="full", **GRAPH_SIZES, **SMALL) as llm:
            grow_and_shrink(llm)
            return [cache.cpu() for layer in inside.loaded(llm).layers for cache in layer.cache]

    clean = caches()
    poison_padding(monkeypatch)
    for expected, cache in zip(clean, caches(), strict=True):
        assert cache[0].isnan().any() and torch.equal(cache[1:], expected[1:])


def test_a_wrong_update_key_is_caught(monkeypatch):
    monkeypatch.setattr(Attention, "host_lengths", lambda _, batch: {"actual_seq_kvlen": batch.kv_lens})
    with pytest.raises(RuntimeError, match="does not match eager"):
        LLM(tiny.build("qwen3", real_heads=True), graph_bs_decode=[2], **SMALL)


def test_slot_minus_one_is_caught(monkeypatch):
    fill = InputBuffer._fill

    def pad_with_minus_one(self, host, plan, *args):
        fill(self, host, plan, *args)
        host.slot_mapping[len(plan.token_ids) :] = -1

    monkeypatch.setattr(InputBuffer, "_fill", pad_with_minus_one)
    with pytest.raises(LimitError, match="npu_scatter_pa_kv_cache: a value in slot_mapping is -1"):
        LLM(tiny.build("qwen3", real_heads=True), graph_bs_decode=[2], **SMALL)


def test_a_float32_query_is_caught(monkeypatch):
    attend = Attention._attend
    monkeypatch.setattr(Attention, "_attend", lambda self, batch, q: attend(self, batch, q.float()))
    with pytest.raises(LimitError, match=r"query's dtype is torch\.float32"):
        LLM(tiny.build("qwen3", real_heads=True), graph_bs_decode=[2], **SMALL)


@pytest.mark.parametrize(("option", "value"), [("dtype", "float32"), ("block_size", 16)])
def test_what_only_a_cpu_can_do_is_refused(option, value):
    with pytest.raises(ValueError, match=f"{option} is .*but an Ascend card needs"):
        LLM(tiny.build("qwen3", real_heads=True), **SMALL, **{option: value})


def test_running_out_of_streams_names_the_options(monkeypatch):
    def capture(*_, **__):
        raise RuntimeError("capture_begin failed, error code is 207008")

    # From `capture_begin` itself, the error would leave torch_npu's modes on for the later tests.
    monkeypatch.setattr(torch.npu.graph, "__enter__", capture)
    with pytest.raises(RuntimeError, match=r"out of streams.*graph_bs_decode"):
        LLM(tiny.build("qwen3", real_heads=True), **SMALL)
