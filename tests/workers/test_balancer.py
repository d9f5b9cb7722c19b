"""Which attention group gets a request, and when prefills start: the real engine, with no model."""

import random
from types import SimpleNamespace

import pytest

from nano_npu.config import EngineConfig
from nano_npu.engine import Engine
from nano_npu.kv_cache import Capacity
from nano_npu.plan import EAGER, BatchShape, GraphKey, Result
from nano_npu.request import Prompt, SamplingParams
from nano_npu.scheduler import MAX_EXTRA_REQUESTS, PREFILL_INTERVAL
from tests.support import inside

VOCAB_SIZE = 1000
REPLY_TOKEN = 7


class Executor:
    def __init__(self, capacity):
        self.capacity = capacity
        self.processors, self.device, self.collect_drafts = [], SimpleNamespace(), None
        self.prefilling = []  # for each step, the groups that ran a prompt

    def launch(self, plans):
        self.prefilling.append({group for group, plan in enumerate(plans) if set(plan.query_lens) - {1}})
        return GraphKey(EAGER, BatchShape.covering(plans, 0))

    def sample(self, samplings):
        self.counts = [len(sampling.filters) for sampling in samplings]

    def collect(self):
        return [Result([REPLY_TOKEN] * count, {}, {}, {}, {}) for count in self.counts]


def make_engine(num_groups, max_num_tokens=512):
    config = EngineConfig("", tp_size=num_groups, dp_size=num_groups, block_size=4)
    capacity = Capacity(1024, 64 // num_groups, max_num_tokens, num_blocks=8192 // num_groups)
    return Engine(
        config, SimpleNamespace(eos_token_ids=frozenset(), vocab_size=VOCAB_SIZE), Executor(capacity)
    )


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def add(engine, id, tokens, max_tokens=900):
    """Returns the number of the request's group."""
    engine.add(id, Prompt(tokens), SamplingParams(max_tokens=max_tokens))
    return inside.schedulers(engine).index(inside.requests(engine)[id][1])


def chat(num_groups, system_prompt):
    """24 chats of 6 turns, each of which goes on when it likes. Returns the hits of the later turns."""
    engine = make_engine(num_groups)
    rng = random.Random(0)
    histories = [list(system_prompt) for _ in range(24)]
    turns = [0] * len(histories)
    later_turns = []
    while min(turns) < 6 or engine.busy:
        for id, history in enumerate(histories):
            if id not in inside.requests(engine) and turns[id] < 6 and rng.random() < 0.2:
                history += text(10, f"{id} {turns[id]}")
                add(engine, id, list(history), max_tokens=5 + id)
                if turns[id]:
                    later_turns.append(inside.requests(engine)[id][0])
                turns[id] += 1
        for update in engine.step():
            histories[update.request_id] += update.token_ids
    assert all(scheduler.totals["output_tokens"] for scheduler in inside.schedulers(engine))
    return [request.num_cached_tokens for request in later_turns]


def test_later_turns_hit_the_cache_on_four_groups_as_on_one():
    hits = chat(4, system_prompt=[])
    assert len(hits) == 24 * 5 and min(hits) >= 12
    assert sorted(hits) == sorted(chat(1, system_prompt=[]))


def test_chats_with_one_system_prompt_keep_their_hits_and_use_every_group():
    assert sum(chat(4, text(20, "system"))) == sum(chat(1, text(20, "system")))


def test_a_prefix_attracts_requests_while_it_is_computed_until_its_group_is_much_busier():
    engine = make_engine(4, max_num_tokens=8)
    add(engine, 0, text(3, "other"))
    assert add(engine, 1, text(40, "shared")) == 1
    engine.step()
    assert not inside.schedulers(engine)[1].cache.pool.by_hash
    groups = [add(engine, id, [*text(40, "shared"), id]) for id in range(2, 4 + MAX_EXTRA_REQUESTS)]
    assert groups == [1] * MAX_EXTRA_REQUESTS + [2, 3]


def run_arrivals(engine, arrivals, num_steps=60):
    """`arrivals` has the step before which each request comes. Returns the step that starts each."""
    starts = {}
    for step in range(num_steps):
        for id, arrival in enumerate(arrivals):
            if arrival == step:
                add(engine, id, text(10, id))
        engine.step()
        starts = {
            id: step for id, (request, _) in inside.requests(engine).items() if request.is_running
        } | starts
    return [starts[id] for id in range(len(arrivals))]


@pytest.mark.parametrize(
    ("num_groups", "arrivals", "starts"),
    [
        (4, [0, 2, 5, 9], [0, *[PREFILL_INTERVAL + 1] * 3]),  # together, and after a bounded wait
        (4, [0, 30], [0, 30]),  # a rare prompt waits for nothing
        (2, [0, 0, 2, 5], [0, 0, 5, 5]),  # nor does any, once every group has one
        (1, [0, 2, 5, 9], [0, 2, 5, 9]),
    ],
)
def test_groups_start_their_prefills_together(num_groups, arrivals, starts):
    engine = make_engine(num_groups)
    assert run_arrivals(engine, arrivals) == starts
    assert sum(map(bool, inside.executor(engine).prefilling)) == len(set(starts))


def test_a_prompt_joins_a_prefill_that_is_under_way():
    engine = make_engine(4, max_num_tokens=4)
    assert run_arrivals(engine, [0, 1]) == [0, 1]
    assert inside.executor(engine).prefilling[:4] == [{0}, {0, 1}, {0, 1}, {1}]


@pytest.mark.parametrize("num_blocks, count", [(4096, 8), (32, 2)], ids=["seats", "blocks"])
def test_a_cached_prefix_draws_no_request_to_a_group_without_room(num_blocks, count):
    config = EngineConfig("", tp_size=2, dp_size=2, block_size=4)
    model_config = SimpleNamespace(eos_token_ids=frozenset(), vocab_size=VOCAB_SIZE)
    engine = Engine(config, model_config, Executor(Capacity(128, 4, 512, num_blocks)))
    system_prompt = text(9, seed=0)
    add(engine, 0, system_prompt, max_tokens=1)
    while engine.busy:
        engine.step()
    groups = [add(engine, id, system_prompt + text(90, seed=id)) for id in range(1, count + 1)]
    assert groups == [0] * (count // 2) + [1] * (count // 2)
