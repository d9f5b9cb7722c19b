"""Each method of taking tokens to their experts gives transformers' tokens, and costs only those tokens."""

import logging

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from nano_npu import SamplingParams
from nano_npu.cli.meta_device import Meta
from nano_npu.config import EngineConfig
from nano_npu.device import DeviceOptions
from nano_npu.device.parallel import ALL_GATHER, ALL_TO_ALL, MC2, Exchange, Group, open_exchange
from nano_npu.kv_cache import Capacity
from nano_npu.layers.dispatch import Experts, rounds
from nano_npu.model_config import ModelConfig
from nano_npu.operators import limits
from nano_npu.operators.mc2 import MC2_OPERATORS
from nano_npu.plan import EAGER, FULL, PIECEWISE, BatchShape, GraphKey
from tests.support import heads, inside, judge, quantized, tiny
from tests.support.forking import forked_ranks  # noqa: F401
from tests.tools import rehearsal

METHODS = (ALL_GATHER, ALL_TO_ALL, MC2)
LAYOUTS = ((2, 2), (4, 2), (4, 4))


def engine(folder, method, tp_size, dp_size, **options):
    layout = {"tp_size": tp_size, "dp_size": dp_size, "max_num_seqs": 3 * dp_size, "graph_bs_decode": [3]}
    return judge.engine(folder, moe_dispatch=method, **judge.STARVED | layout | options)


def slow_unless(condition, *case):
    return pytest.param(*case, marks=() if condition else pytest.mark.slow)


@pytest.fixture
def methods_used(monkeypatch):
    """By rank 0, in eager steps and in captures."""
    used = set()
    method = Exchange.method

    def spy(*args, **kwargs):
        used.add(method(*args, **kwargs))
        return method(*args, **kwargs)

    monkeypatch.setattr(Exchange, "method", spy)
    return used


@pytest.mark.parametrize(
    ("method", "layout", "drafts"),
    [
        slow_unless(
            (method, layout, drafts) in ((MC2, (4, 2), True), (ALL_GATHER, (2, 2), False)),
            method,
            layout,
            drafts,
        )
        for method in METHODS
        for layout in LAYOUTS
        for drafts in (False, True)
    ],
)
def test_under_preemption_with_drafts_and_with_an_idle_group(method, layout, drafts, methods_used):
    """The model has shared experts, and its draft head has routed ones."""
    folder = heads.target("deepseek_v3")
    options = {"max_model_len": 28, "num_blocks": 9, "max_num_batched_tokens": 13}
    if drafts:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    prompts = [tiny.prompt(3 + 5 * seed % 13, seed) for seed in range(3 * layout[1])]

    def run(llm):
        alone = judge.generate(llm, prompts[2:3], None)
        return alone, llm.stats()["accepted_tokens"]

    with engine(folder, method, *layout, **options) as llm:
        alone, num_accepted = run(llm)
        crowd = judge.generate(llm, prompts, None)
        assert llm.stats()["preemptions"] and llm.stats()["graph_replays"]
    judge.check(folder, alone + crowd)
    expected = {ALL_GATHER: {ALL_GATHER}, ALL_TO_ALL: {ALL_TO_ALL, ALL_GATHER}, MC2: {MC2, ALL_TO_ALL}}
    assert methods_used == expected[method]
    if drafts:  # a fault in the head would change no token, only the number accepted
        with engine(folder, "auto", 1, 1, **options) as llm:
            assert run(llm)[1] == num_accepted > 0


@pytest.mark.parametrize(
    ("graph_mode", "layout"),
    [("piecewise", (2, 2)), slow_unless(False, "full", (4, 2)), slow_unless(False, "none", (2, 1))],
)
def test_mc2_in_the_other_graph_modes(graph_mode, layout, methods_used):
    folder = tiny.build("qwen3_moe")
    options = {"graph_mode": graph_mode, "graph_bs_prefill": [2, 6], "enable_expert_parallel": True}
    with engine(folder, MC2, *layout, **options) as llm:
        judge.check(folder, judge.generate(llm, judge.related_prompts()[:3], 5))
    assert MC2 in methods_used


@pytest.mark.parametrize("method", METHODS)
def test_experts_compute_the_real_tokens_choices_and_no_more(method, monkeypatch):
    """Every token chooses every expert here, so rank 0's rows are known: one a token for each of its four."""
    folder = tiny.build("qwen3_moe", num_experts_per_tok=8, num_hidden_layers=1)
    computed, batch_rows = [], []
    activate = Experts.activate

    def counting(experts, rows, layout):
        computed.append(int(layout.counts.sum()))
        return activate(experts, rows, layout)

    with engine(folder, method, 2, 2, graph_mode="none", max_num_batched_tokens=40, overlap=False) as llm:
        monkeypatch.setattr(Experts, "activate", counting)
        steps = judge.traced(llm)
        embed = inside.model(llm).embed_inputs
        monkeypatch.setattr(
            inside.model(llm),
            "embed_inputs",
            lambda ids, batch: batch_rows.append(len(ids)) or embed(ids, batch),
        )
        # Group 0 decodes while group 1 prefills, and then it is idle.
        llm.generate(
            [[5], tiny.prompt(60)], [SamplingParams(max_tokens=count, ignore_eos=True) for count in (2, 3)]
        )
    tokens = [sum(chunk.end - chunk.start for chunk in step.chunks) for step in steps]
    assert tokens == [1 + 40, 1 + 20, 1, 1]
    assert computed == [4 * count for count in tokens]
    assert batch_rows == [1, 1, 1, 1]


@pytest.mark.parametrize("method", [MC2, slow_unless(False, ALL_TO_ALL), slow_unless(False, ALL_GATHER)])
def test_a_request_full_of_nans_fails_alone(method, tmp_path):
    folder = tiny.copy(tiny.build("qwen3_moe"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][9] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    with engine(folder, method, 2, 2) as llm:
        bad, *good = judge.generate(llm, [[9, 9], [1, 2, 3], [4]], 6)
    assert bad.outputs[0].error
    judge.check(tiny.build("qwen3_moe"), good)


def test_a_step_whose_tokens_all_choose_the_same_experts_takes_rounds(monkeypatch):
    folder = tiny.build("qwen3_moe", num_hidden_layers=1)
    received = []
    all_to_all = Group.all_to_all

    def counting(group, output, x, output_sizes, sizes):
        received.append(sum(output_sizes))
        all_to_all(group, output, x, output_sizes, sizes)

    monkeypatch.setattr(Group, "all_to_all", counting)
    # A prompt of one repeated token gives every row the same state. Some token's two experts share a rank.
    with engine(folder, ALL_TO_ALL, 4, 4, enable_prefix_caching=False) as llm:
        round_rows = inside.loaded(llm).parallel.exchange.round_rows
        num_calls = []
        for token in range(1, 30):
            received.clear()
            judge.check(folder, judge.generate(llm, [[token] * 9] * 4, 1))
            assert max(received) <= round_rows == 2 * 9 * 2
            num_calls.append(len(received))
    assert set(num_calls) == {2, 4}  # there and back, in one round or in two


def test_rounds_hold_every_source_once_and_never_too_many_rows():
    rng = np.random.default_rng(0)
    for skew in (100, 1, 0.01):
        counts = rng.multinomial(64, rng.dirichlet([skew] * 32), size=8).reshape(8, 8, 4)
        tables = list(rounds(counts, max_rows=128))
        assert (sum(tables) == counts).all() and sum(table.any((1, 2)).sum() for table in tables) == 8
        assert max(table.sum((0, 2)).max() for table in tables) <= 128
        assert (len(tables) == 1) == (counts.sum((0, 2)).max() <= 128)


@pytest.mark.parametrize("method", [MC2, slow_unless(False, ALL_GATHER)])
def test_experts_that_are_quantised_in_several_ways(method, tmp_path):
    folder, floats = quantized.modelslim(quantized.biased_moe(), tmp_path, quantized.MIXED)
    quantized.assert_near(quantized.answers(folder, tp_size=2, dp_size=2, moe_dispatch=method), floats)


# The choice, for the 235B's sizes


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})

    def choose(chip=limits.A3, changes=None, max_num_seqs=27, **options):
        tiny.write_json(tmp_path / "config.json", rehearsal.MODEL | (changes or {}))
        config = EngineConfig.from_options(tmp_path, **{"tp_size": 16, "dp_size": 16} | options)
        device = Meta("npu", DeviceOptions(fallback_ops=config.fallback_ops), memory=0)
        device.chip = chip
        capacity = Capacity(8192, max_num_seqs, max_num_tokens=5888)
        return open_exchange(config, ModelConfig(tmp_path), device, capacity, connected=False)

    return choose


def methods(exchange):
    """For a decode graph, a small eager step, a large piecewise graph and a prefill."""
    steps = [(FULL, 27), (EAGER, 20), (PIECEWISE, 512), (EAGER, 5888)]
    return [exchange.method(GraphKey(mode, BatchShape.mixed(size, 1))) for mode, size in steps]


WITH_MC2 = [MC2, MC2, ALL_GATHER, ALL_TO_ALL]
WITHOUT_MC2 = [ALL_GATHER, ALL_TO_ALL, ALL_GATHER, ALL_TO_ALL]


@pytest.mark.parametrize(
    ("options", "expected", "logged"),
    [
        ({}, WITH_MC2, "by mc2 in steps of up to 27 tokens a group, all_to_all in other eager steps"),
        ({"chip": limits.A2}, WITH_MC2, "by mc2"),
        ({"chip": limits.A2, "tp_size": 8, "dp_size": 8}, WITHOUT_MC2, "the default from 16 devices"),
        ({"chip": limits.A2, "tp_size": 8, "dp_size": 8, "moe_dispatch": MC2}, WITH_MC2, "by mc2"),
        (
            {"changes": {"hidden_size": 512}},
            WITHOUT_MC2,
            "MC2 is not used: for MC2 on an A3, the hidden size",
        ),
        ({"fallback_ops": MC2_OPERATORS[:1]}, WITHOUT_MC2, "as its definition"),
        ({"moe_dispatch": ALL_TO_ALL}, WITHOUT_MC2, "by all_to_all in eager steps, all_gather in graphs"),
        ({"moe_dispatch": ALL_GATHER}, [ALL_GATHER] * 4, "by all_gather in every step"),
        ({"dp_size": 1, "moe_dispatch": MC2}, [ALL_GATHER] * 4, "moe_dispatch=mc2 has no effect"),
        ({"dp_size": 1, "enable_expert_parallel": True}, [ALL_GATHER] * 4, "by all_gather in every step"),
    ],
)
def test_the_choice_and_its_log(options, expected, logged, choose, caplog):
    caplog.set_level(logging.INFO, "nano_npu")
    assert methods(choose(**options)) == expected
    assert logged in caplog.text


def test_the_buffer_holds_what_cann_asks_and_is_capped(choose):
    drafts = {"speculative_config": {"method": "ngram"}}
    mc2 = choose(**drafts).mc2
    assert mc2.max_tokens == 108 and 243 <= mc2.buffer_mib <= 250
    assert choose(limits.A2, **drafts).mc2.buffer_mib == 2 * (13824 * 8192 // 2**20 + 2)
    assert choose(dp_size=4, **drafts).mc2 == mc2._replace(buffer_mib=choose().mc2.buffer_mib)
    capped = choose(max_num_seqs=256, **drafts).mc2
    assert capped.max_tokens < 512 and 1020 < capped.buffer_mib <= 1024


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes": {"hidden_size": 512}}, "the hidden size is 512.*use another moe_dispatch"),
        ({"fallback_ops": MC2_OPERATORS[1:]}, "both or neither"),
    ],
)
def test_mc2_is_refused_where_it_cannot_serve(options, message, choose):
    with pytest.raises(ValueError, match=message):
        choose(moe_dispatch=MC2, **options)
