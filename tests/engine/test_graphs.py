"""The dispatcher, every graph mode, and the order of replay, update and fence, on the CPU's graph."""

import random
import weakref

import pytest
import torch

from nano_npu import LLM, SamplingParams, cpu
from nano_npu.attention import Attention
from nano_npu.config import GRAPH_MODES, EngineConfig
from nano_npu.graph_runner import FullGraph, choose_graph, graph_keys
from nano_npu.kv_cache import Capacity
from nano_npu.plan import BatchShape, GraphKey
from nano_npu.request import Prompt
from tests.support import inside, tiny
from tests.support.workloads import GRAPH_SIZES, grow_and_shrink, poison_padding

SMALL = {
    "dtype": "float32",
    "block_size": 4,
    "num_blocks": 128,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
}


class Dispatcher:
    """The graphs of a mode, and the choice among them."""

    def __init__(self, mode, captures_mixed=True, max_piecewise=99, **options):
        config = EngineConfig.from_options("model", **options)
        self.graphs = graph_keys(mode, config, Capacity(512, 20, 300, 100), captures_mixed, max_piecewise)

    def __call__(self, shape):
        return choose_graph(shape, self.graphs, max_num_seqs=20)


@pytest.mark.parametrize(
    ("mode", "captures_mixed", "decode", "mixed"),
    [
        ("none", True, "eager", "eager"),
        ("piecewise", True, "piecewise", "piecewise"),
        ("full", True, "full", "full"),
        ("full", False, "full", "piecewise"),
        ("full_decode_only", True, "full", "eager"),
        ("full_and_piecewise", True, "full", "piecewise"),
    ],
)
def test_each_mode_captures_what_it_names(mode, captures_mixed, decode, mixed):
    dispatch = Dispatcher(mode, captures_mixed)
    assert dispatch(BatchShape(3, 3, 1)).mode == decode
    assert dispatch(BatchShape(50, 3, 0)).mode == mixed
    assert dispatch(BatchShape(50, 3, 0, has_images=True)).mode == "eager"


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_the_dispatcher_returns_exactly_the_graphs_that_it_lists(mode):
    dispatch = Dispatcher(mode, speculative_config={"method": "ngram"})
    shapes = [BatchShape(count * length, count, length) for count in range(1, 21) for length in (1, 4)]
    shapes += [BatchShape(tokens, count, 0) for tokens in range(2, 301) for count in (1, min(tokens - 1, 20))]
    returned = set()
    for shape in shapes:
        choice = dispatch(shape)
        assert choice.shape.num_tokens >= shape.num_tokens
        assert choice.shape.num_requests >= shape.num_requests
        assert choice.shape.query_len in (0, shape.query_len)
        if choice.mode == "piecewise":  # pieces know nothing of requests
            choice = GraphKey("piecewise", BatchShape.mixed(choice.shape.num_tokens, 1))
        returned |= {choice} if choice.is_graph else set()
    assert returned == set(dispatch.graphs)


def test_a_batch_gets_the_smallest_size_that_holds_it():
    dispatch = Dispatcher("full", graph_bs_decode=[8, 2, 64], graph_bs_prefill=[40, 100])
    assert [dispatch(BatchShape(n, n, 1)).shape.num_requests for n in (1, 2, 3, 9)] == [2, 2, 8, 20]
    assert [dispatch(BatchShape(n, 2, 0)).shape.num_tokens for n in (3, 41, 101)] == [40, 100, 101]


def test_piecewise_sizes_are_cut_to_the_streams_and_keep_the_largest():
    sizes = [choice.shape.num_tokens for choice in Dispatcher("piecewise", max_piecewise=3).graphs]
    assert len(sizes) == 3 and sizes[-1] == 300 and sizes[0] <= 16


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_every_mode_gives_the_references_tokens(mode, overlap):
    folder = tiny.build("qwen3")
    with LLM(folder, graph_mode=mode, overlap=overlap, **GRAPH_SIZES, **SMALL) as llm:
        for prompt, tokens, _ in grow_and_shrink(llm, mode):
            assert tokens == tiny.logits(folder, prompt + tokens).argmax(1)[len(prompt) - 1 : -1].tolist()


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "deepseek_v32", "qwen3_5"])
def test_padding_full_of_nan_changes_no_live_cache_entry(family, monkeypatch):
    def caches():
        with LLM(tiny.build(family), graph_mode="full", **GRAPH_SIZES, **SMALL) as llm:
            tokens = [tokens for _, tokens, _ in grow_and_shrink(llm)]
            return tokens, [cache for layer in inside.loaded(llm).layers for cache in layer.cache]

    tokens, clean = caches()
    poison_padding(monkeypatch)
    poisoned_tokens, poisoned = caches()
    assert poisoned_tokens == tokens
    for expected, cache in zip(clean, poisoned, strict=True):
        assert cache[0].isnan().any()
        torch.testing.assert_close(cache[1:], expected[1:])


def test_the_largest_graph_is_captured_first_and_all_share_a_pool(monkeypatch):
    sizes, capture = [], FullGraph.__init__

    def noting_capture(self, pool, forward, batches, layers):
        sizes.append(batches[0].query_ends[-1])
        capture(self, pool, forward, batches, layers)

    monkeypatch.setattr(FullGraph, "__init__", noting_capture)
    with LLM(tiny.build("qwen3"), graph_mode="full", **GRAPH_SIZES, **SMALL) as llm:
        graphs = inside.graphs(llm)
        assert sizes == sorted(sizes, reverse=True) and len(sizes) == 6
        assert len({graph.graph._recording.pool for graph in graphs.values()}) == 1


def test_a_replay_that_differs_from_eager_stops_the_start(monkeypatch):
    monkeypatch.setattr(Attention, "host_lengths", lambda _, batch: {"actual_seq_kvlen": batch.kv_lens})
    with pytest.raises(RuntimeError, match=r"does not match eager.*--enforce-eager"):
        LLM(tiny.build("qwen3"), **SMALL)


def test_each_step_fences_then_replays_then_updates(monkeypatch):
    order = []

    def note(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (order.append(name), original(*a, **k))[1])

    with LLM(tiny.build("qwen3"), graph_bs_decode=[1], **SMALL) as llm:
        (graph,) = inside.graphs(llm).values()
        fence = graph.pool.fence
        for owner, name in (
            (fence, "synchronize"),
            (cpu.NPUGraph, "replay"),
            (cpu.NPUGraph, "update"),
            (fence, "record"),
        ):
            note(owner, name)
        llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=4, ignore_eos=True))
    assert order == ["synchronize", "replay", "update", "record"] * 3


@pytest.mark.parametrize(("fault", "message"), [("update first", "replay.. first"), ("no fence", "race")])
def test_a_wrong_order_is_caught(fault, message, monkeypatch):
    def replay(self, batch):
        lengths = [layer.host_lengths(batch) for layer in self.layers_to_update]
        if fault == "update first":
            self.graph.update(cpu_update_input=lengths)
        self.graph.replay()
        self.graph.update(cpu_update_input=lengths)
        return self.outputs

    with LLM(tiny.build("qwen3"), graph_bs_decode=[1], **SMALL) as llm:
        monkeypatch.setattr(FullGraph, "replay", replay)
        with pytest.raises(RuntimeError, match=message):
            llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=8, ignore_eos=True))


def test_an_interrupt_between_replay_and_update_leaves_the_device_usable(monkeypatch):
    def interrupted_replay(graph):
        replay(graph)
        raise KeyboardInterrupt

    replay, params = cpu.NPUGraph.replay, SamplingParams(temperature=0, max_tokens=4)
    with LLM(tiny.build("qwen3"), graph_bs_decode=[1], **SMALL) as stopped:
        expected = stopped.generate([[1, 2, 3]], params)[0].outputs
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(cpu.NPUGraph, "replay", interrupted_replay)
            stopped.generate([[1, 2, 3]], params)
        with LLM(tiny.build("qwen3"), graph_bs_decode=[1], **SMALL) as llm:
            assert llm.generate([[1, 2, 3]], params)[0].outputs == expected


def test_closing_frees_the_model_without_the_garbage_collector():
    with LLM(tiny.build("qwen3"), graph_bs_decode=[1], **SMALL) as llm:
        llm.generate([[1, 2, 3]])
        model = weakref.ref(inside.model(llm))
    assert model() is None


def test_the_next_step_is_launched_before_the_last_one_is_read():
    with LLM(tiny.build("qwen3"), graph_bs_decode=[1], **SMALL) as llm:
        engine = llm.engine
        engine.add(0, Prompt([1, 2, 3]), SamplingParams(max_tokens=5, ignore_eos=True))
        assert engine.step() == []
        assert len(engine.step()) == 1
        (plan,) = inside.in_flight(engine).plans
        assert plan.token_ids == [~0]  # its input never came to the host


def test_endings_with_a_step_in_flight_free_once_and_repeat_no_token():
    folder, chance = tiny.build("qwen3"), random.Random(0)
    prompts = [tiny.prompt(chance.randint(1, 20), seed) for seed in range(16)]
    expected = [tiny.greedy(folder, prompt, 16) for prompt in prompts]
    outputs, aborted, overlapped = [[] for _ in prompts], set(), 0
    with LLM(folder, **GRAPH_SIZES, **SMALL | {"num_blocks": 14}) as llm:
        engine = llm.engine
        for id, prompt in enumerate(prompts):
            stop = expected[id][9:10] if id % 2 else []
            params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, stop_token_ids=stop)
            engine.add(id, Prompt(prompt), params)
            expected[id] = expected[id][: expected[id].index(stop[0]) + 1] if stop else expected[id]
        while engine.busy:
            for update in engine.step():
                assert update.request_id not in aborted
                outputs[update.request_id] += update.token_ids
                if update.request_id % 4 == 0 and len(outputs[update.request_id]) == 5:
                    overlapped += bool(inside.in_flight(engine))
                    engine.abort(update.request_id)
                    aborted.add(update.request_id)
        assert overlapped >= 2 and llm.stats()["preemptions"] and not llm.stats()["used_blocks"]
        assert set(inside.schedulers(engine)[0].cache.pool.refs.values()) == {0}
    assert outputs == [tokens[:5] if id % 4 == 0 else tokens for id, tokens in enumerate(expected)]
