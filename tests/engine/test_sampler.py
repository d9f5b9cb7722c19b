"""Sampling, logits processors and log-probabilities, through `LLM` and against transformers."""

import json
import math
import re
from collections import Counter
from contextlib import ExitStack
from functools import cache
from typing import ClassVar

import pytest
import torch
import transformers

from nano_npu import LLM, LogitsProcessor, SamplingParams
from nano_npu.device import open_device
from nano_npu.sampler import Sampler, SamplingBatch
from tests.support import tiny

SETUPS = {
    "plain": {"overlap": False, "graph_mode": "none", "enable_prefix_caching": False, "max_num_seqs": 256},
    "overlapped": {},
    "starved": {"num_blocks": 20, "max_num_batched_tokens": 7},
    "drafting": {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}},
}
every_setup = pytest.mark.parametrize("setup", SETUPS)
PROMPTS = [tiny.prompt(length, seed=length) for length in (1, 9, 16, 21)]
FEW = [10, 20, 30, 40, 50]
NARROW = dict.fromkeys(FEW, 12.0)  # a logit_bias under which tokens repeat, so that n-grams find drafts


class Meddler(LogitsProcessor):
    """Does what `extra_args["meddle"]` says."""

    present: ClassVar[list] = []

    @classmethod
    def applies_to(cls, params):
        if params.extra_args == {"meddle": "refuse"}:
            raise ValueError("will not meddle")
        return bool(params.extra_args)

    def join(self, params, prompt_token_ids):
        if params.extra_args["meddle"] == "raise on joining":
            raise RuntimeError("cannot join")
        self.present.append(state := {"how": params.extra_args["meddle"], "last": prompt_token_ids[-1]})
        return state

    def apply(self, logits, states, outputs):
        for row, state, output in zip(logits, states, outputs, strict=True):
            if state["how"] == "count":
                *counted, following = [(state["last"] + 1 + index) % 256 for index in range(len(output) + 1)]
                if output != counted:
                    raise RuntimeError("lost count")
                row[following] += 1000
            elif state["how"] == "coin":
                row.fill_(-math.inf)[:2] = 0
            elif len(output) == 3 and state["how"] == "raise":
                raise RuntimeError("cannot go on")
            elif len(output) == 3:
                row[slice(None) if state["how"] == "-inf" else 7] = float(state["how"])
        return logits

    def leave(self, state):
        self.present.remove(state)


def meddle(how, **params):
    return SamplingParams(extra_args={"meddle": how}, **params)


@pytest.fixture(scope="module")
def folder():
    return tiny.build("qwen3")


@pytest.fixture(scope="module")
def engines(folder):
    common = {"dtype": "float32", "block_size": 4, "max_model_len": 64, "max_num_seqs": 8, "seed": 0}
    with ExitStack() as stack:
        yield cache(
            lambda setup: stack.enter_context(
                LLM(folder, logits_processors=[Meddler], **common | SETUPS[setup])
            )
        )


def run(llm, prompts, params):
    """Each prompt's first output."""
    return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]


def run_stressed(engines, setup, prompts, params):
    """As `run`, and checks that the setup's hazard did occur."""
    llm = engines(setup)
    before = Counter(llm.stats())
    outputs = run(llm, prompts, params)
    change = Counter(llm.stats()) - before
    assert setup != "starved" or change["preemptions"]
    assert setup != "drafting" or 0 < change["accepted_tokens"] < change["draft_tokens"]
    assert llm.stats()["used_blocks"] == 0
    return outputs


def tokens(outputs):
    return [output.token_ids for output in outputs]


# Distributions.


def fits(draws, probabilities):
    """Pearson's test, which a true sample fails once in 10,000 times. Rare outcomes share one bin."""
    seen = torch.bincount(torch.tensor(draws), minlength=len(probabilities)).double()
    due = len(draws) * probabilities.double()
    if seen[due == 0].any():
        return False
    rare = due < 5
    seen, due = (torch.cat([x[~rare], x[rare].sum(0, keepdim=True)]) for x in (seen, due))
    statistic = ((seen - due) ** 2 / due)[due > 0].sum()
    return torch.special.gammaincc(((due > 0).sum() - 1) / 2, statistic / 2) > 1e-4


def intended(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [  # in vLLM's order
        transformers.TemperatureLogitsWarper(temperature),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits[None])[0].softmax(-1)


FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.5},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.7},
    {"temperature": 0.7, "top_p": 0.8, "min_p": 0.1},
]


def test_frequencies_match_the_intended_distribution(folder, engines):
    # The settings take turns, so that every batch mixes them.
    params = [
        SamplingParams(n=10, max_tokens=1, seed=turn, **filters) for turn in range(100) for filters in FILTERS
    ]
    results = engines("plain").generate(len(params) * [PROMPTS[0]], params, use_tqdm=False)
    logits = tiny.logits(folder, PROMPTS[0])[-1]
    distributions = [intended(logits, **filters) for filters in FILTERS]
    for index, own in enumerate(distributions):
        draws = [
            output.token_ids[0] for result in results[index :: len(FILTERS)] for output in result.outputs
        ]
        assert [other is own for other in distributions] == [fits(draws, other) for other in distributions]
        assert set(draws) >= set((own > 0.01).nonzero().flatten().tolist())  # no filter cuts one too many


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("setup", ["overlapped", "drafting"])
def test_successive_draws_are_independent(engines, setup, seed):
    (result,) = engines(setup).generate(
        [PROMPTS[0]], meddle("coin", n=8, max_tokens=60, seed=seed), use_tqdm=False
    )
    flips = torch.tensor(tokens(result.outputs))
    triples = (flips.view(-1, 3) * torch.tensor([4, 2, 1])).sum(-1)
    assert fits(triples.tolist(), torch.full([8], 1 / 8))


@pytest.mark.parametrize("device", ["cpu", "tests.support.plain_device:Plain"])  # a kernel; sort and mask
def test_both_ways_to_filter_keep_the_same_tokens_and_give_the_operator_no_whole_row(device, monkeypatch):
    device = open_device(device, "float32", "float32", 0, 0)
    logits = (torch.randn(6, 500, generator=torch.Generator().manual_seed(0)) * 4).round() / 2  # with ties
    filters = [(0.0, 0, 1, 0), (1, 9, 1, 0), (0.7, 40, 0.8, 0), (2, 60, 0.9, 0.1), (1, 5, 1e-30, 0)]
    widths, operator = [], device.ops.npu_top_k_top_p
    monkeypatch.setattr(
        device.ops, "npu_top_k_top_p", lambda x, *rest: widths.append(x.shape[1]) or operator(x, *rest)
    )
    logits[2:5] += torch.linspace(0, 0.01, 500)  # top-p may cut through equal tokens

    def picks(rows, seed):
        sampling = SamplingBatch(rows, seeds=dict.fromkeys(range(len(rows)), seed))
        return Sampler(device, ()).sample(logits[: len(rows)].clone(), sampling)[0].tolist()

    for seed in range(50):
        among_top_k = picks(filters, seed)
        assert among_top_k == picks([*filters, (1.0, 0, 1, 0)], seed)[:5]
        assert [among_top_k[row] for row in (0, 4)] == logits[[0, 4]].argmax(1).tolist()
    assert device.name == "CPU" or set(widths) == {60 + 32}


def test_extreme_settings_are_greedy(folder, engines):
    extremes = [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}]
    extremes += [{"temperature": 0, "top_k": 10**12}, {"temperature": 100, "top_k": 1}]
    params = [SamplingParams(max_tokens=8, **extreme) for extreme in extremes]
    outputs = run(engines("overlapped"), len(params) * [PROMPTS[1]], params)
    assert tokens(outputs) == len(params) * [tiny.greedy(folder, PROMPTS[1], 8)]


# Seeds.


@pytest.mark.parametrize("bias", [None, NARROW], ids=["bare", "biased"])
def test_a_seeded_request_is_the_same_in_any_company(engines, bias):
    filters = [{}, {"top_k": 4}, {"top_p": 0.9, "temperature": 0.3}, {"min_p": 0.02}]
    common = {"max_tokens": 30, "ignore_eos": True, "logit_bias": bias}
    params = [SamplingParams(seed=seed, **common, **own) for seed, own in enumerate(filters, -1)]
    alone = [run(engines("plain"), [prompt], own)[0] for prompt, own in zip(PROMPTS, params, strict=True)]
    company = [SamplingParams(temperature=0, **common), SamplingParams()]
    for setup in SETUPS:
        assert run_stressed(engines, setup, PROMPTS[:2] + PROMPTS, company + params)[2:] == alone, setup


def test_choices_and_seeds_differ(engines):
    params = [SamplingParams(n=3, seed=seed) for seed in (0, 1, 2, -1, -2, 2**32, 2**61 - 1, None, None)]
    results = engines("plain").generate(len(params) * [PROMPTS[1]], params, use_tqdm=False)
    assert len({tuple(output.token_ids) for result in results for output in result.outputs}) == 3 * len(
        params
    )
    assert run(engines("plain"), [PROMPTS[1]], SamplingParams(seed=0))[0] == results[0].outputs[0]


# The built-in processors.


def assert_greedy_under_the_rules(folder, prompt, params, output):
    """Each token must be the best after the bias and the penalties, applied here one token at a time."""
    rows = tiny.logits(folder, prompt + output)[len(prompt) - 1 : -1].tolist()
    for count, row in enumerate(rows):
        for token, bias in (params.logit_bias or {}).items():
            row[token] += bias
        for token in set(prompt + output[:count]):
            row[token] *= 1 / params.repetition_penalty if row[token] > 0 else params.repetition_penalty
        for token, times in Counter(output[:count]).items():
            row[token] -= params.frequency_penalty * times + params.presence_penalty
        assert row[output[count]] > max(row) - 1e-4


@every_setup
def test_penalties_and_bias(folder, engines, setup):
    rules = [
        {"frequency_penalty": 0.7, "logit_bias": NARROW},
        {"presence_penalty": 2.0, "logit_bias": NARROW},
        {"repetition_penalty": 1.8, "logit_bias": NARROW},
        {"repetition_penalty": 0.6},
        {"repetition_penalty": 3.0, "logit_bias": dict.fromkeys(range(tiny.VOCAB_SIZE), -20.0)},
        {"presence_penalty": -1.5, "frequency_penalty": 0.4, "repetition_penalty": 1.1},
        {"logit_bias": {tiny.greedy(folder, PROMPTS[2], 1)[0]: -100, 3: 4.5}},
        {},
    ]
    params = [SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, **rule) for rule in rules]
    outputs = run_stressed(engines, setup, 2 * PROMPTS, params)
    for prompt, own, output in zip(2 * PROMPTS, params, tokens(outputs), strict=True):
        assert len(output) == 30
        assert_greedy_under_the_rules(folder, prompt, own, output)


@every_setup
def test_min_tokens_and_stop_tokens(engines, setup):
    eager = {"temperature": 0, "max_tokens": 12, "logit_bias": {tiny.EOS: 100, 5: 70, 6: 40}}
    cases = [
        ({}, [tiny.EOS], "stop"),
        ({"min_tokens": 7}, [5] * 7 + [tiny.EOS], "stop"),
        ({"min_tokens": 7, "stop_token_ids": [5]}, [6] * 7 + [tiny.EOS], "stop"),
        ({"min_tokens": 12}, [5] * 12, "length"),
        ({"ignore_eos": True}, [tiny.EOS] * 12, "length"),
    ]
    params = [SamplingParams(**eager, **own) for own, _, _ in cases]
    outputs = run(engines(setup), len(cases) * [PROMPTS[1]], params)
    assert [(output.token_ids, output.finish_reason) for output in outputs] == [case[1:] for case in cases]


@pytest.mark.parametrize(
    "steering",
    [{"frequency_penalty": 0.5}, {"logit_bias": NARROW}, {"structured_outputs": {"regex": "[ab]{60}"}}],
    ids=["penalty", "bias", "grammar"],
)
def test_every_step_but_the_first_overlaps_with_processors(engines, steering):
    llm = engines("overlapped")
    before = Counter(llm.stats())
    run(llm, PROMPTS, SamplingParams(max_tokens=40, ignore_eos=True, **steering))
    change = Counter(llm.stats()) - before
    assert change["overlapped_steps"] == change["steps"] - 1 >= 39


# Log-probabilities.


def assert_logprobs(found, token_ids, expected, count):
    for position, token, row in zip(found, token_ids, expected, strict=True):
        assert list(position) == list(dict.fromkeys([*row.topk(count).indices.tolist(), token]))
        for other, (logprob, rank, _) in position.items():
            assert logprob == pytest.approx(row[other].item(), abs=2e-4)
            assert (row > logprob + 2e-4).sum() < rank <= (row > logprob - 2e-4).sum()


@every_setup
def test_logprobs_are_the_models_own(folder, engines, setup):
    counts = [(0, 3), (5, 0), (2, None), (None, 1)]
    steered = {"temperature": 0.5, "top_k": 3, "seed": 0, "logit_bias": NARROW, "max_tokens": 30}
    params = [SamplingParams(logprobs=own, prompt_logprobs=prompt, **steered) for own, prompt in counts]
    run_stressed(engines, setup, PROMPTS, params)  # from now on, the prompts are in the cache
    for shift in (0, 1):
        prompts = PROMPTS[shift:] + PROMPTS[:shift]
        results = engines(setup).generate(prompts, params, use_tqdm=False)
        for prompt, (count, prompt_count), result in zip(prompts, counts, results, strict=True):
            (output,) = result.outputs
            expected = tiny.logits(folder, prompt + output.token_ids)[:-1].log_softmax(-1)
            if count is None:
                assert output.logprobs is None
            else:
                assert_logprobs(output.logprobs, output.token_ids, expected[len(prompt) - 1 :], count)
            if prompt_count is None:
                assert result.prompt_logprobs is None
                assert result.num_cached_tokens or setup in ("plain", "starved")
            else:
                assert result.prompt_logprobs[0] is None
                assert_logprobs(
                    result.prompt_logprobs[1:], prompt[1:], expected[: len(prompt) - 1], prompt_count
                )


def test_logprobs_of_the_whole_vocabulary(engines):
    params = SamplingParams(max_tokens=1, logprobs=tiny.VOCAB_SIZE, prompt_logprobs=tiny.VOCAB_SIZE)
    (result,) = engines("overlapped").generate([[1, 2]], params, use_tqdm=False)
    for position in (result.prompt_logprobs[1], result.outputs[0].logprobs[0]):
        assert len(position) == tiny.VOCAB_SIZE
        assert sum(math.exp(entry.logprob) for entry in position.values()) == pytest.approx(1, abs=1e-4)


# The user's processors, and failures.


@every_setup
def test_a_processors_state_follows_its_request(folder, engines, setup):
    params = [meddle("count", max_tokens=30), meddle("count", max_tokens=35), meddle("count", max_tokens=5)]
    outputs = run(engines(setup), PROMPTS, [*params, SamplingParams(temperature=0, max_tokens=30)])
    counted = [
        [(prompt[-1] + 1 + i) % 256 for i in range(own.max_tokens)]
        for prompt, own in zip(PROMPTS[:3], params, strict=True)
    ]
    assert tokens(outputs) == [*counted, tiny.greedy(folder, PROMPTS[3], 30)]
    assert Meddler.present == []
    with pytest.raises(ValueError, match="will not meddle"):
        run(engines(setup), PROMPTS, meddle("refuse"))


@pytest.mark.parametrize("setup", ["overlapped", "drafting"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {}, {"top_k": 9, "top_p": 0.9}], ids=str)
def test_a_failure_ends_only_its_own_request(engines, setup, sampling):
    failures = {
        "nan": (3, "not finite"),
        "inf": (3, "not finite"),
        "-inf": (3, "not finite"),
        "raise": (3, "cannot go on"),
        "raise on joining": (0, "cannot join"),
    }
    sampling = sampling | {"seed": 0, "max_tokens": 8}
    bystanders = [SamplingParams(**sampling), meddle("count", **sampling)]
    params = [*(meddle(how, **sampling) for how in failures), *bystanders]
    outputs = run(engines(setup), len(params) * [PROMPTS[1]], params)
    for failed, (length, message) in zip(outputs[:-2], failures.values(), strict=True):
        assert (failed.finish_reason, len(failed.token_ids)) == ("error", length)
        assert message in failed.error
    assert outputs[-2:] == run(engines("plain"), 2 * [PROMPTS[1]], bystanders)
    assert (Meddler.present, engines(setup).stats()["used_blocks"]) == ([], 0)


def test_a_processor_that_raises_on_a_rejected_draft_fails_nothing(engines):
    before = engines("drafting").stats()["draft_tokens"]
    (output,) = run(engines("drafting"), [[11, 99, 99, 10]], meddle("count", max_tokens=6))
    assert (output.token_ids, output.finish_reason) == ([11, 12, 13, 14, 15, 16], "length")
    assert engines("drafting").stats()["draft_tokens"] > before


def test_a_model_that_overflows_fails_only_that_request(folder, tmp_path):
    weights = tiny.read_weights(tiny.copy(folder, tmp_path))
    weights["model.embed_tokens.weight"][300] = math.inf
    tiny.write_weights(tmp_path, weights)
    poisoned, params = [*PROMPTS[3], 300, *PROMPTS[1]], SamplingParams(temperature=0, max_tokens=8)
    expected = [tiny.greedy(folder, prompt, 8) for prompt in PROMPTS]
    with LLM(tmp_path, dtype="float32", block_size=4, num_blocks=16, max_num_seqs=4) as llm:
        for _ in range(2):  # the second time, the others inherit its blocks
            first, failed, *others = run(llm, [PROMPTS[0], poisoned, *PROMPTS[1:]], params)
            assert (failed.finish_reason, failed.token_ids) == ("error", [])
            assert "finite" in failed.error
            assert tokens([first, *others]) == expected


def test_a_processor_cannot_hide_an_overflow(folder, tmp_path):
    weights = tiny.read_weights(tiny.copy(folder, tmp_path))
    weights["model.embed_tokens.weight"][:2] = math.inf  # the two sides of the coin
    tiny.write_weights(tmp_path, weights)
    with LLM(tmp_path, dtype="float32", num_blocks=2, enforce_eager=True, logits_processors=[Meddler]) as llm:
        (output,) = run(llm, [[5, 6]], meddle("coin"))
    assert (output.finish_reason, len(output.token_ids)) == ("error", 1)


# Structured output.


@every_setup
def test_structured_output(engines, setup):
    schema = {"type": "array", "items": {"enum": ["ab", 7]}, "minItems": 6, "maxItems": 9}
    pattern = r"([ab]{3}-){6}é"
    kinds = [{"json": schema}, {"regex": pattern}, {"choice": ["yes", "no"]}, {"json_object": True}]
    params = [SamplingParams(seed=0, max_tokens=None, structured_outputs=kind) for kind in kinds]
    params[2].min_tokens = 10  # the grammar has the last word
    params[3].logit_bias = {ord(" "): 100, ord("}"): 50}  # and leaves no room for whitespace
    prompts = [*PROMPTS[:2], [*b"yeah, nope"], [*b"{ } {"]]  # the last two suggest illegal drafts
    outputs = run_stressed(engines, setup, 2 * prompts, 2 * params)
    assert outputs == 2 * run(engines("plain"), prompts, params)
    assert {output.finish_reason for output in outputs} == {"stop"}
    items = json.loads(outputs[0].text)
    assert 6 <= len(items) <= 9
    assert set(items) <= {"ab", 7}
    assert re.fullmatch(pattern, outputs[1].text)
    assert outputs[2].text in ("yes", "no")
    assert outputs[3].text == "{}"


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logprobs", "processed_logits"])
def test_each_logprobs_mode_against_transformers_warpers(folder, mode):
    def warped(scores, params):
        scores[:, FEW[0]] += 2
        if params.temperature:
            scores = transformers.TemperatureLogitsWarper(params.temperature)(None, scores)
            scores = transformers.TopKLogitsWarper(params.top_k or 999)(None, scores)
            scores = transformers.TopPLogitsWarper(params.top_p)(None, scores)
        return scores

    shared = {"logprobs": 2, "max_tokens": 3, "logit_bias": {FEW[0]: 2.0}, "ignore_eos": True}
    with LLM(folder, dtype="float32", graph_mode="none", num_blocks=8, logprobs_mode=mode) as llm:
        for filters in ({"top_k": 5}, {"top_p": 0.8}, {}):
            batch = [SamplingParams(temperature=value, **filters, **shared) for value in (0.6, 0)]
            for params, result in zip(batch, llm.generate([PROMPTS[1]] * 2, batch), strict=True):
                (output,) = result.outputs
                expected = tiny.logits(folder, PROMPTS[1] + output.token_ids)[-4:-1].clone()
                if mode.startswith("processed"):
                    expected = warped(expected, params)
                if mode.endswith("logprobs"):
                    expected = expected.log_softmax(1)
                for row, position in zip(expected, output.logprobs, strict=True):
                    actual = [entry.logprob for entry in position.values()]
                    assert actual == pytest.approx(row[list(position)].tolist(), abs=1e-3)


def test_the_trace_gives_each_steps_host_time_and_wait(folder, caplog):
    with caplog.at_level("INFO", "nano_npu"), LLM(folder, graph_mode="none", num_blocks=8, trace=True) as llm:
        llm.generate([PROMPTS[1]], SamplingParams(max_tokens=3, ignore_eos=True))
    times = re.findall(r"step \d .* \| host ([\d.]+) ms, wait ([\d.]+) ms", caplog.text)
    assert len(times) == 3 and all(float(host) > 0 for host, _ in times)
