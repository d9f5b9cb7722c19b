"""Drafts change how many steps an answer takes, and nothing else."""

import itertools
import math
from collections import Counter

import pytest
import torch

from nano_npu import SamplingParams
from nano_npu.config import HEAD_METHODS, SpeculativeConfig
from nano_npu.models.base import DraftHead
from nano_npu.models.draft_heads import DFlash, DSpark
from nano_npu.request import Prompt
from tests.support import heads, inside, judge, tiny

NUM_DRAFTS = 3
KINDS_OF_ATTENTION = ("qwen3_moe", "deepseek_v3", "deepseek_v32", "qwen3_5")
HEADS = [("mtp", family) for family in heads.MTP_FAMILIES] + [("eagle3", f) for f in KINDS_OF_ATTENTION]
CRAMPED = judge.STARVED | {"max_model_len": 40, "num_blocks": 13}
PROPOSERS = [("ngram", family) for family in KINDS_OF_ATTENTION] + HEADS
PROPOSERS += [("dspark", "qwen3_5")]


def drafting(method, folder, head=None, num_drafts=NUM_DRAFTS, **options):
    speculative = SpeculativeConfig(method, num_drafts, str(head) if method in HEAD_METHODS else None)
    return judge.engine(folder, speculative_config=speculative, **options)


def models(method, family):
    """The folders of a target and of its head, if that has a folder."""
    if method not in HEAD_METHODS:
        return heads.target(family), None
    folder = heads.target(family, num_hidden_layers=4)
    if method != "eagle3":
        return folder, heads.block_head(method, folder)
    return folder, heads.eagle3(folder, [1, 0, 2], "layers.0", own_embedding=True)


def echoing(folder, seed):
    """A prompt that holds an earlier answer, and ends where that answer began."""
    start = tiny.prompt(2, seed)
    return [*start, *tiny.greedy(folder, start, 14), *start]


def admissions(llm):
    """Counts, from now on, how many drafts each full verification accepts."""
    counts, scheduler = Counter(), inside.schedulers(llm)[0]
    commit = scheduler.commit

    def spy(chunks, result):
        updates = commit(chunks, result)
        verified = {chunk.request.id for chunk in chunks if len(chunk.samples) == 1 + NUM_DRAFTS}
        counts.update(
            len(u.token_ids) - 1 for u in updates if u.request_id in verified and not u.finish_reason
        )
        return updates

    scheduler.commit = spy
    return counts


@pytest.mark.parametrize("method, family", PROPOSERS)
def test_greedy_output_is_unchanged_in_a_starved_pool_up_to_max_model_len(method, family):
    folder, head = models(method, family)
    prompts = [echoing(folder, seed) for seed in (0, 1, 2, 0)] + [[7], tiny.prompt(38), tiny.prompt(39)]
    options = CRAMPED | {"num_blocks": 16, "max_num_batched_tokens": 13}
    with drafting(method, folder, head, **options) as llm:
        accepted, steps = admissions(llm), judge.traced(llm)
        results = judge.generate(llm, prompts, None)
        stats = llm.stats()
    assert {len(result.prompt_token_ids + result.outputs[0].token_ids) for result in results} == {40}
    judge.check(folder, results)
    assert accepted[0] and accepted[1] + accepted[2] and accepted[3], accepted
    assert stats["preemptions"] and stats["cached_tokens"] and stats["used_blocks"] == 0
    assert any(step.mode == "full" and step.shape.query_len == 1 + NUM_DRAFTS for step in steps)


# A head that is wired wrongly only gets its drafts rejected, so its logits are checked.


@pytest.fixture
def head_logits(monkeypatch):
    """[drafts, requests, vocabulary] for the latest proposal. A graph records the copy too."""
    logits, passes, guess = torch.zeros(NUM_DRAFTS, 8, tiny.VOCAB_SIZE), itertools.count(), DraftHead.propose

    def spy(head, hidden):
        own = head.lm_head(hidden)
        logits[next(passes) % NUM_DRAFTS, : len(own), : own.shape[1]].copy_(own)
        return guess(head, hidden)

    def spy_on_blocks(choose):
        def spy(head, own, newest):
            logits[:, : len(own)].copy_(own.transpose(0, 1))
            return choose(head, own, newest)

        return spy

    monkeypatch.setattr(DraftHead, "propose", spy)
    for kind in (DFlash, DSpark):
        monkeypatch.setattr(kind, "choose", spy_on_blocks(kind.choose))
    return logits


def check_head(llm, reference, head_logits, is_ever_right=True):
    """Hold every proposal against the reference, across chunks, hits, rejections and preemptions."""
    proposals, proposer, accepted = [], inside.proposer(llm), admissions(llm)
    collect = proposer.collect

    def spy():
        step = proposer.uncollected
        collect()
        for row, chunk in enumerate(step.chunks_by_group[0] if step else ()):
            request = chunk.request
            if chunk.samples and request.is_running:
                proposals.append((list(request.tokens), request.drafts, head_logits[:, row].clone()))

    proposer.collect = spy
    stem = tiny.prompt(18, seed=1)
    (first,) = judge.generate(llm, [stem], 7)
    answered = stem + first.outputs[0].token_ids
    # The second prompt shares two whole blocks, but not the token after them, which the head's KV depends on.
    results = judge.generate(llm, [[*answered, 5], [*stem[:8], 1, 2], [9]], 9)
    assert [result.num_cached_tokens for result in results] in ([24, 4, 0], [16, 0, 0])  # or with snapshots
    for token in range(10, 40):  # until a first draft has been rejected too
        if not accepted[0]:
            judge.generate(llm, [[token]], 6)
    assert accepted[0] and llm.stats()["preemptions"]
    assert accepted[1] + accepted[2] + accepted[3] or not is_ever_right
    assert proposals
    for tokens, drafts, logits in proposals:
        expected_drafts, expected = reference.draft(tokens, NUM_DRAFTS)
        torch.testing.assert_close(logits[:, : expected.shape[1]], expected, atol=2e-4, rtol=0)
        assert drafts == expected_drafts


@pytest.mark.parametrize("method, family", HEADS[:5] + HEADS[-1:])
def test_a_heads_logits_match_its_definition(method, family, head_logits):
    folder, head = models(method, family)
    reference = heads.Eagle3(folder, head) if head else heads.Mtp(folder)
    with drafting(method, folder, head, **CRAMPED) as llm:
        check_head(llm, reference, head_logits)


@pytest.mark.parametrize(
    "method, family, settings",
    [
        ("dflash", "qwen3_moe", {}),
        ("dspark", "qwen3_5", {}),
        ("dspark", "deepseek_v3", {"sample_from_anchor": False}),
        ("dspark", "qwen3", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}),
    ],
    ids=str,
)
def test_a_block_heads_logits_match_its_definition(method, family, settings, head_logits):
    folder = heads.target(family, num_hidden_layers=4)
    head = heads.block_head(method, folder, **settings)
    with drafting(method, folder, head, **CRAMPED) as llm:
        check_head(llm, heads.BlockHead(folder, head), head_logits, is_ever_right=method == "dspark")


def test_an_eagle3_head_with_default_layers_and_the_targets_embedding(head_logits):
    folder = heads.target("qwen3", num_hidden_layers=8)
    head = heads.eagle3(folder)
    with drafting("eagle3", folder, head, **CRAMPED, graph_mode="none") as llm:
        check_head(llm, heads.Eagle3(folder, head), head_logits)


@pytest.mark.parametrize("num_drafts", [1, 15])
def test_the_shortest_and_longest_chains(num_drafts):
    folder = heads.target("qwen3_5")
    with drafting("mtp", folder, num_drafts=num_drafts, max_model_len=40, block_size=4, num_blocks=24) as llm:
        judge.check(folder, judge.generate(llm, judge.related_prompts()[:3], None))
        assert llm.stats()["accepted_tokens"]


@pytest.mark.parametrize(
    "method, family", [("mtp", "qwen3_5"), ("eagle3", "qwen3_vl"), ("dspark", "qwen3_vl")]
)
def test_drafts_after_a_picture(method, family):
    folder, head = models(method, family)
    picture, text = tiny.image(), [1, tiny.VISION_START, tiny.IMAGE, tiny.VISION_END, 2]
    with drafting(method, folder, head, **judge.STARVED) as llm:
        prompt = {"prompt_token_ids": text, "multi_modal_data": {"image": picture}}
        judge.check(folder, judge.generate(llm, [prompt, prompt, [3]], 24), [[picture], [picture], []])
        assert llm.stats()["accepted_tokens"]


# Drafts and the rest of a request


@pytest.fixture(scope="module")
def folder():
    return heads.target("deepseek_v3")


@pytest.fixture(scope="module")
def plain(folder):
    with judge.engine(folder, max_num_seqs=64, num_blocks=64, graph_bs_decode=[8, 64]) as llm:
        yield llm


@pytest.fixture(scope="module")
def mtp(folder):
    with drafting("mtp", folder, max_num_seqs=64, num_blocks=64, graph_bs_decode=[8, 64]) as llm:
        yield llm


def runs(llm, prompt, max_tokens):
    """The tokens that each step gives a request, as the steps are taken."""
    llm.engine.add(-1, Prompt(prompt), SamplingParams(temperature=0, max_tokens=max_tokens))
    while llm.engine.busy:
        yield from (update.token_ids for update in llm.engine.step())


def test_a_stop_inside_an_accepted_run_cuts_tokens_text_and_logprobs(folder, plain, mtp):
    def second_of_a_full_run():
        for prompt in ([token] for token in range(256)):
            output = []
            for run in list(runs(mtp, prompt, 12)):
                if len(run) == 1 + NUM_DRAFTS and run[1] < 128 and run[1] not in [*output, run[0]]:
                    return prompt, output + run[:2]
                output += run

    prompt, expected = second_of_a_full_run()
    stops = [
        ({"stop_token_ids": expected[-1:]}, "stop"),
        ({"stop": chr(expected[-1])}, "stop"),
        ({}, "length"),
    ]
    for stop, reason in stops:
        results = [
            judge.generate(llm, [prompt], 12 if stop else len(expected), **stop) for llm in (mtp, plain)
        ]
        drafted, undrafted = (result.outputs[0] for (result,) in results)
        assert (drafted.token_ids, drafted.finish_reason, drafted.text) == (expected, reason, undrafted.text)
        judge.check(folder, results[0])


@pytest.mark.parametrize(
    "params",
    [
        {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "presence_penalty": 0.5},
        {"logit_bias": {tiny.EOS: 100}, "min_tokens": 14, "ignore_eos": False},
        {"structured_outputs": {"regex": "([ -~][ -~]?[0-9]){9}"}, "ignore_eos": False},
        {"temperature": 0.5, "top_k": 20, "top_p": 0.9, "seed": 3},
    ],
    ids=["penalties", "min_tokens", "grammar", "seed"],
)
def test_sampling_options_give_the_same_tokens_with_drafts(plain, mtp, params):
    prompts, before = judge.related_prompts(), mtp.stats()["accepted_tokens"]
    drafted, undrafted = (
        [result.outputs[0].token_ids for result in judge.generate(llm, prompts, 30, **params)]
        for llm in (mtp, plain)
    )
    assert drafted == undrafted
    assert mtp.stats()["accepted_tokens"] > before


def test_the_sampled_distribution_is_the_models_own(folder, mtp):
    assert 0.25 < check_distribution(folder, mtp) < 1.5


@pytest.mark.parametrize("method", HEAD_METHODS)
def test_the_sampled_distribution_with_a_separate_head(method):
    folder, head = models(method, "qwen3")
    with drafting(method, folder, head, max_num_seqs=64, num_blocks=64, graph_bs_decode=[64]) as llm:
        assert check_distribution(folder, llm) > 0.25 or method == "dflash"  # whose tiny head is random
        assert llm.stats()["draft_tokens"]


def check_distribution(folder, llm):
    """Pearson's test on whole answers, whose second and third tokens are drawn beside drafts.

    Returns the accepted drafts for each answer.
    """
    prompt, count, before = tiny.prompt(3), 640, llm.stats()
    shares = {(): 1.0}
    for _ in range(3):
        tops = {answer: tiny.logits(folder, [*prompt, *answer])[-1].topk(2) for answer in shares}
        shares = {
            (*answer, token): shares[answer] * share
            for answer, top in tops.items()
            for token, share in zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
        }
    (result,) = judge.generate(llm, [prompt], 3, n=count, temperature=1.0, top_k=2, seed=0, logprobs=None)
    seen = Counter(tuple(output.token_ids) for output in result.outputs)
    assert seen.keys() <= shares.keys()
    statistic = math.fsum((seen[one] - count * share) ** 2 / (count * share) for one, share in shares.items())
    assert statistic < 24.3  # with 7 degrees of freedom, exceeded by one sample in a thousand
    return (llm.stats()["accepted_tokens"] - before["accepted_tokens"]) / count


def test_the_head_starts_before_its_step_is_committed(mtp, monkeypatch):
    """So the device drafts while the host commits and plans."""
    events, head, (scheduler,) = [], inside.runner(mtp).drafter, inside.schedulers(mtp)
    upload, commit = head._upload, scheduler.commit
    monkeypatch.setattr(head, "_upload", lambda *args: events.append("drafts") or upload(*args))
    monkeypatch.setattr(scheduler, "commit", lambda *args: events.append("commit") or commit(*args))
    for _ in runs(mtp, tiny.prompt(5), 12):
        events.append("tokens")
    assert len(events) > 3 and events == ["drafts", "commit", "tokens"] * (len(events) // 3)


def test_a_step_without_drafts_is_a_plain_decode():
    folder = heads.target("qwen3_moe")
    with drafting("ngram", folder) as llm:
        steps = judge.traced(llm)
        (result,) = judge.generate(llm, [[1, 2, 3]], 5)
        pairs = list(itertools.pairwise(result.prompt_token_ids + result.outputs[0].token_ids))
        assert len(set(pairs)) == len(pairs) and llm.stats()["draft_tokens"] == 0
    assert [(step.mode, step.shape.query_len) for step in steps[1:]] == [("full", 1)] * 4


# Refusals


@pytest.mark.parametrize(
    "method, family, message",
    [
        ("mtp", "qwen3", "no MTP layer; use the method ngram or eagle3 in speculative_config$"),
        ("mtp", "deepseek_v3", "no MTP layer; use the method ngram or eagle3"),
        ("mtp", "qwen3_5", "no MTP layer; use the method ngram or eagle3"),
        ("eagle3", "qwen3", "holds a LlamaForCausalLM; give speculative_config an EAGLE3 head"),
    ],
    ids=["no such layer", "dropped from DeepSeek", "dropped from Qwen3.5", "not a head"],
)
def test_a_checkpoint_without_the_head_is_refused(method, family, message):
    with pytest.raises(ValueError, match=message):
        drafting(method, tiny.build(family), head=tiny.build("llama"))


@pytest.mark.parametrize("target", [{"num_hidden_layers": 2}, {"num_hidden_layers": 4, "hidden_size": 32}])
def test_another_models_eagle3_head_is_refused(target):
    _, head = models("eagle3", "qwen3_moe")
    with pytest.raises(ValueError, match=r"is not an EAGLE3 head for this model.*trained for it"):
        drafting("eagle3", tiny.build("llama", **target), head)


def test_a_block_of_drafts_that_is_longer_than_the_context():
    folder = heads.target("qwen3")
    head = heads.block_head("dflash", folder)
    drafts = {"method": "dflash", "model": str(head), "num_speculative_tokens": 7}
    sizes = {"block_size": 4, "max_model_len": 4, "max_num_batched_tokens": 4}
    with judge.engine(folder, speculative_config=drafts, **sizes) as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(2)], 2))
