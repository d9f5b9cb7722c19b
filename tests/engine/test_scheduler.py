"""The real engine, on an invented model whose answers depend on what its memory holds.

A wrong block, state slot, position or cache hit therefore changes a token, as it would in a real model.
"""

import pickle
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest

from nano_npu import LogitsProcessor
from nano_npu.config import EngineConfig
from nano_npu.engine import Engine
from nano_npu.kv_cache import SCRATCH, ZERO_STATE, Capacity
from nano_npu.plan import EAGER, BatchShape, GraphKey, Result, make_plan
from nano_npu.request import Image, Prompt, SamplingParams
from nano_npu.speculative import HeadPlanner
from tests.support import inside

VOCAB_SIZE, PLACEHOLDER, POISON, STOP = 23, 23, 24, 0
NAN = RuntimeError("NaN")


def activation(token, image_row, rope_offset, earlier, state):
    return hash((token, image_row, rope_offset, tuple(earlier), state))


def activations(prompt, tokens, recurrent):
    """The model without a cache. A position's activation is its KV, its state and, reduced, its sample."""
    images = {
        image.start + row: (image.digest[0], row)
        for image in prompt.images
        for row in range(image.num_tokens)
    }
    values = []
    for position, token in enumerate(tokens):
        offset = prompt.rope_offsets[min(position, len(prompt.token_ids)), 0] if prompt.images else 0
        state = values[-1] if values and recurrent else 0
        values.append(activation(token, images.get(position, ()), int(offset), values, state))
    return values


def continuation(request, recurrent, length):
    tokens = list(request.tokens)
    for _ in range(length):
        tokens.append(activations(request.prompt, tokens, recurrent)[-1] % VOCAB_SIZE)
    return tokens[len(request.tokens) :]


class Model:
    """The same model as an executor. It computes from plans alone, and looks at the cache to audit it."""

    def __init__(self, loop):
        self.loop, self.capacity, self.processors = loop, loop.capacity, []
        self.kv, self.head_kv, self.states = {}, {}, {ZERO_STATE: 0}
        self.poisoned = set()
        self.samples, self.results, self.samplings = [], deque(), []
        self.num_computed = 0
        self.device, self.drafts = SimpleNamespace(seconds_waited=0), []

    @property
    def cache(self):
        return self.loop.cache

    def launch(self, plans):
        (plan,) = plans
        assert len(plan.token_ids) <= self.capacity.max_num_tokens and min(plan.query_lens) > 0
        self.loop.audit()
        self.plan, self.unsampled = plan, self.run(plan)
        return GraphKey(EAGER, BatchShape.covering(plans, 0))

    def sample(self, samplings):
        assert not self.results and len(samplings[0].filters) == len(self.unsampled.token_ids)
        self.samplings += samplings
        self.results.append(self.unsampled)

    def collect_drafts(self):
        return [self.drafts]

    def collect(self):
        if self.loop.config.has_draft_head:
            later_lens = [1] * (self.loop.config.num_drafts - 1)
            plan = self.plan
            on_host = SimpleNamespace(
                token_ids=np.array(plan.token_ids),
                logits_indices=np.array(plan.logits_indices, int),
                query_lens=np.array(plan.query_lens),
                query_ends=np.cumsum(plan.query_lens),
                kv_lens=np.add(plan.context_lens, plan.query_lens),
            )
            planner = HeadPlanner(plan, on_host, self.drafts)
            self.passes = planner.passes(self.samples, later_lens, self.capacity.max_model_len)
        return [self.results.popleft()]

    def forget(self, request_id):
        pass

    def slots(self, blocks, end):
        size = self.cache.block_size
        assert SCRATCH not in blocks[: -(-end // size)]
        return [(blocks[position // size], position % size) for position in range(end)]

    def run(self, plan):
        tokens = [token if token >= 0 else self.samples[~token] for token in plan.token_ids]
        images = {
            row + index: (image.digest[0], first + index)
            for image, first, last, row in plan.images
            for index in range(last - first)
        }
        values, failed = [], {}
        self.poisoned -= set(plan.dirty_blocks)
        for index, (start, length) in enumerate(zip(plan.context_lens, plan.query_lens, strict=True)):
            slots = self.slots(plan.block_table[index].tolist(), start + length)
            earlier = [self.kv[slot] for slot in slots[:start]]
            if POISON in tokens[len(values) : len(values) + length] or self.poisoned & {
                block for block, _ in slots
            }:
                failed[index] = NAN  # it spreads over the chunk, and from any part of a block
                self.poisoned |= {block for block, _ in slots[start:]}
            state = self.states[plan.state_reads[index]] if self.cache.states else 0
            for block, offset in slots[start:]:
                row = len(values)
                rope_offset = 0 if plan.rope_offsets is None else int(plan.rope_offsets[row, 0])
                value = activation(tokens[row], images.get(row, ()), rope_offset, earlier, state)
                assert self.cache.pool.refs[block] == 1 and block not in self.cache.pool.hash_of
                self.kv[block, offset] = value
                earlier.append(value)
                values.append(value)
                if self.cache.states:
                    assert plan.state_writes[row] not in (ZERO_STATE, *self.cache.states.pool.hash_of)
                    self.states[plan.state_writes[row]] = state = value
        assert len(values) == len(tokens)
        self.samples = [values[row] % VOCAB_SIZE for row in plan.logits_indices]
        scores = {
            request_id: list(zip(values[first_row:], following, strict=False))
            for request_id, first_row, following, _ in plan.prompt_logprobs_specs
        }
        self.num_computed += len(tokens)
        return Result(self.samples, {}, {}, scores, failed)

    def draft(self, chunks):
        """A draft head's KV is made from the next token too, and its guesses are written further ahead."""
        first, *later = self.passes
        tokens = iter(first.token_ids)
        for chunk, blocks in zip(chunks, first.block_table.tolist(), strict=True):
            request, start, end = chunk.request, chunk.start, chunk.end
            slots = self.slots(blocks, end)
            self.head_kv |= {slot: (self.kv[slot], next(tokens)) for slot in slots[start:]}
            known = slots[: request.num_computed]
            right = [(self.kv[slot], token) for slot, token in zip(known, request.tokens[1:], strict=False)]
            assert request.is_tainted or [self.head_kv[slot] for slot in known] == right
        for ahead, plan in enumerate(later):
            for chunk, position, blocks in zip(
                chunks, plan.context_lens, plan.block_table.tolist(), strict=True
            ):
                if any(blocks):
                    assert position == chunk.request.num_computed + ahead or chunk.request.finished
                    self.head_kv[self.slots(blocks, position + 1)[position]] = None
        self.samples = self.drafts = [token for chunk in chunks for token in self.loop.guess(chunk.request)]


class Loop:
    """An engine on that model, whose pools are audited in each step and after it."""

    def __init__(
        self,
        method=None,
        num_drafts=3,
        overlap=False,
        block_size=4,
        caching=True,
        num_snapshots=None,
        **sizes,
    ):
        speculative = method and {
            "method": method,
            "num_speculative_tokens": num_drafts,
            "prompt_lookup_min": 1,
        }
        self.config = EngineConfig.from_options(
            "",
            block_size=block_size,
            enable_prefix_caching=caching,
            speculative_config=speculative,
            overlap=overlap,
        )
        self.capacity = Capacity(48, 4, 64, 48)._replace(**sizes)
        self.recurrent = num_snapshots is not None
        if self.recurrent:
            num_slots = self.capacity.max_num_seqs * (1 + self.config.num_drafts) + num_snapshots
            self.capacity = self.capacity._replace(num_state_slots=num_slots)
        self.model = Model(self)
        model_config = SimpleNamespace(vocab_size=POISON + 1, eos_token_ids=frozenset())
        self.engine = Engine(self.config, model_config, self.model)
        (self.scheduler,) = inside.schedulers(self.engine)
        self.cache = self.scheduler.cache
        self.requests, self.updates, self.traces = [], defaultdict(list), []
        self.engine.tracers.append(self.traces.append)
        self.guess = lambda request: continuation(request, self.recurrent, num_drafts)

    def add(self, prompt, max_tokens=4, stop_ids=(), **params):
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
        params = SamplingParams(max_tokens=max_tokens, stop_token_ids=stop_ids, **params)
        self.engine.add(len(self.requests), prompt, params)
        self.requests.append(inside.requests(self.engine)[len(self.requests)][0])
        return self.requests[-1]

    @property
    def busy(self):
        return self.engine.busy

    def step(self):
        """Returns the rows launched, as (request, start, end)."""
        self.traces.clear()
        had_work = inside.in_flight(self.engine)
        for update in self.engine.step():
            self.updates[update.request_id].append(update)
        if self.config.has_draft_head and self.traces:
            inside.executor(self.engine).draft(inside.proposer(self.engine).step.chunks_by_group[0])
        assert self.traces or had_work or not self.busy, "requests wait, but nothing runs"
        self.audit()
        chunks = [chunk for trace in self.traces for chunk in trace.chunks]
        return [(self.requests[chunk.request_id], chunk.start, chunk.end) for chunk in chunks]

    def drain(self):
        steps = []
        while self.busy:
            steps.append(self.step())
            assert len(steps) < 5000, "the requests preempt each other for ever"
        return steps

    def audit(self):
        cache, running = self.cache, self.scheduler.running
        table_rows = [request.table_row for request in running]
        assert sorted(table_rows + cache.free_table_rows) == list(range(self.capacity.max_num_seqs))
        blocks = [block for one in running for block in cache.table[one.table_row, : one.num_blocks].tolist()]
        assert np.count_nonzero(cache.table) == len(blocks)
        audit_pool(cache.pool, blocks + [block for held in cache.held.values() for block in held])
        assert set(cache.promised.values()) <= set(running)
        for request in running:
            assert request.num_computed <= request.num_launched <= request.num_blocks * cache.block_size
        for request in self.scheduler.waiting:
            assert request.num_blocks == request.num_launched == request.num_computed == 0
        if cache.states:
            progress = cache.states.progress
            assert progress.keys() == set(running)
            audit_pool(cache.states.pool, [s for one in progress.values() for s in one.snapshots.values()])

    def check(self, request, aborted=False):
        """Its updates are the model's own answer, and say once why it ended."""
        updates, length = self.updates[request.id], request.prompt_len
        if POISON in request.tokens:
            assert [(update.error, update.token_ids) for update in updates] == [(NAN, [])] * (not aborted)
            return
        output = [token for update in updates for token in update.token_ids]
        values = activations(request.prompt, request.prompt.token_ids + output, self.recurrent)
        assert output == [value % VOCAB_SIZE for value in values[length - 1 : -1]]
        assert request.stop_ids.isdisjoint(output[:-1])
        reasons = [update.finish_reason for update in updates]
        if not aborted:
            assert reasons.pop() == ("stop" if output[-1] in request.stop_ids else "length")
            assert output[-1] in request.stop_ids or length + len(output) == request.max_len
        assert not any(reasons)
        if updates and request.params.prompt_logprobs is not None:
            assert updates[0].prompt_logprobs == [None, *zip(values, request.tokens[1:length], strict=False)]


def audit_pool(pool, held):
    assert Counter(pool.refs) == Counter(held)
    assert pool.free.keys() == pool.refs.keys() - set(held)
    assert pool.by_hash == {hash: id for id, hash in pool.hash_of.items()}


def random_prompt(rng, stem, earlier):
    """Prompts share beginnings, go on from earlier answers, and hold different images under one text."""
    kind = rng.random()
    if kind < 0.2 and (texts := [request.tokens for request in earlier if not request.prompt.images]):
        return Prompt(rng.choice(texts)[: len(stem)])
    tokens = stem[: rng.randrange(len(stem))] + rng.choices(range(3), k=rng.randrange(2))
    if kind < 0.3:
        tokens.insert(rng.randrange(len(tokens) + 1), POISON)
        return Prompt(tokens[: len(stem)])
    if kind < 0.7 or len(tokens) < 9:
        return Prompt(tokens or [1])
    tokens[4:9] = [PLACEHOLDER] * 5
    image = Image(4, 5, bytes([rng.randrange(2)]), (2, 10), np.empty(0), np.empty(0))
    offsets = -np.clip(np.arange(len(tokens) + 1) - 4, 0, 5)
    return Prompt(tokens, [image], np.stack([offsets] * 3, axis=1))


def random_run(seed, method, overlap, recurrent):
    rng = random.Random(seed)
    block_size, max_model_len = rng.choice([1, 2, 4, 4, 8]), rng.randrange(16, 41)
    least_blocks = -(-max_model_len // block_size)
    loop = Loop(
        method,
        rng.randint(1, 4),
        overlap,
        block_size,
        caching=rng.random() < 0.85,
        max_model_len=max_model_len,
        max_num_seqs=rng.randint(1, 6),
        max_num_tokens=rng.choice([1, 3, 5, 16, 64]),
        num_blocks=int(least_blocks * rng.choice([1, 1, 1.5, 4])),
        num_snapshots=rng.choice([0, 1, 3, 16]) if recurrent else None,
    )

    def guess(request):
        right = continuation(request, recurrent, loop.config.num_drafts)
        return [token if rng.random() < 0.7 else (token + 1) % VOCAB_SIZE for token in right]

    loop.guess = guess
    stem, aborted = rng.choices(range(3), k=max_model_len - 1), []
    while len(loop.requests) < 16:
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            prompt = random_prompt(rng, stem, loop.requests)
            scored = 0 if rng.random() < 0.2 else None
            loop.add(prompt, rng.choice([1, 2, 8, 40]), rng.choice([(), [STOP]]), prompt_logprobs=scored)
        if rng.random() < 0.1 and (alive := [request for request in loop.requests if not request.finished]):
            aborted.append(rng.choice(alive))
            loop.engine.abort(aborted[-1].id)
        loop.step()
    loop.drain()
    for request in loop.requests:
        loop.check(request, request in aborted)
    assert len(loop.cache.pool.free) == loop.capacity.num_blocks
    failures = sum(request.is_tainted for request in loop.requests)
    return loop.scheduler.totals + Counter(aborts=len(aborted), failures=failures)


@pytest.mark.parametrize("recurrent", [False, True], ids=["attention", "recurrent"])
@pytest.mark.parametrize("method, overlap", [(None, False), (None, True), ("ngram", False), ("mtp", False)])
def test_random_traffic_gets_the_models_own_answers(method, overlap, recurrent):
    totals = Counter()
    for seed in range(40):
        totals += random_run(seed, method, overlap, recurrent)
    assert totals["preemptions"] and totals["cached_tokens"] and totals["aborts"] and totals["failures"]
    assert method is None or 0 < totals["accepted_tokens"] < totals["draft_tokens"]


def test_a_prompt_is_chunked_behind_the_decodes_of_the_same_step():
    loop = Loop(max_num_tokens=8)
    short = loop.add([1, 2], max_tokens=8)
    loop.step()
    long = loop.add(range(10))
    assert loop.step() == [(short, 2, 3), (long, 0, 7)]
    assert loop.updates[long.id] == []
    assert loop.step() == [(short, 3, 4), (long, 7, 10)]


@pytest.mark.parametrize("length, num_cached", [(4, 0), (5, 4), (8, 4), (9, 8)])
@pytest.mark.parametrize("num_snapshots", [None, 2])
def test_a_repeated_prompt_hits_whole_blocks_and_leaves_a_token(length, num_cached, num_snapshots):
    loop = Loop(num_snapshots=num_snapshots)
    for expected in (0, num_cached):
        request = loop.add(range(length))
        assert loop.drain()[0][0][1] == loop.updates[request.id][0].num_cached_tokens == expected


def test_a_shared_beginning_gets_a_snapshot_once_two_prompts_have_parted_there():
    loop = Loop(num_snapshots=8)
    for ending in range(3):
        loop.add([*range(8), *[ending] * 6])
        loop.drain()
    assert [request.num_cached_tokens for request in loop.requests] == [0, 0, 8]


@pytest.mark.parametrize("num_snapshots", [None, 2])
def test_the_prefix_cache_is_reset_only_when_idle(num_snapshots):
    loop = Loop(num_snapshots=num_snapshots)
    for _ in range(2):
        request = loop.add(range(9))
        assert not loop.engine.reset_prefix_cache()
        loop.drain()
        assert loop.engine.reset_prefix_cache() and request.num_cached_tokens == 0


def test_eviction_takes_tails_before_heads():
    loop = Loop(max_model_len=20, num_blocks=5)
    for prompt in (range(17), [7] * 7, range(17)):
        request = loop.add(prompt, max_tokens=1)
        loop.drain()
    assert request.num_cached_tokens == 12


def test_the_youngest_request_is_preempted_and_resumes_before_newcomers():
    loop = Loop(max_model_len=16, num_blocks=4, max_num_seqs=2)
    old, young, newcomer = (loop.add([token] * 7, max_tokens=9) for token in range(3))
    while not loop.scheduler.totals["preemptions"]:
        loop.step()
    assert loop.scheduler.running == [old] and list(loop.scheduler.waiting) == [young, newcomer]


def test_overlap_launches_nothing_past_max_tokens():
    loop = Loop(overlap=True)
    request = loop.add([1, 2, 3], max_tokens=2)
    assert loop.drain() == [[(request, 0, 3)], [(request, 3, 4)], []]


def test_accepted_drafts_save_steps():
    loop = Loop("mtp")
    request = loop.add([1, 2, 3], max_tokens=9)
    loop.drain()
    assert [len(update.token_ids) for update in loop.updates[request.id]] == [1, 4, 4]
    assert loop.scheduler.totals["draft_tokens"] == loop.scheduler.totals["accepted_tokens"] == 6


def test_a_failed_sample_ends_its_request_alone_and_publishes_nothing(monkeypatch):
    loop = Loop()
    bad, good = loop.add(range(9)), loop.add([5] * 9)
    with monkeypatch.context() as patch:
        patch.setattr(
            loop.model, "collect", lambda: [loop.model.results.popleft()._replace(errors={0: "NaN"})]
        )
        loop.step()
    again = loop.add(range(9))
    loop.drain()
    assert [(update.finish_reason, update.token_ids) for update in loop.updates[bad.id]] == [("error", [])]
    assert again.num_cached_tokens == 0
    loop.check(good)


def test_processors_are_sent_each_token_once_and_still_overlap():
    loop = Loop(overlap=True)
    loop.model.processors.append(LogitsProcessor)
    request = loop.add([5, 6, 7], max_tokens=3)
    loop.drain()
    inputs = [news for sampling in loop.model.samplings for news in sampling.processor_inputs]
    assert [news.new_tokens for news in inputs] == [[5, 6, 7], request.tokens[3:4], request.tokens[4:5]]
    assert [news.params for news in inputs] == [request.params, None, None]
    assert loop.engine.stats()["overlapped_steps"] == 2


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("num_snapshots", [None, 4])
@pytest.mark.parametrize(("ending", "expected"), [(0, 640), (200, 600 + 15 * 216)])
def test_a_shared_prompt_is_computed_once(ending, expected, num_snapshots, overlap):
    sizes = {"max_model_len": 640, "max_num_seqs": 16, "max_num_tokens": 8192, "num_blocks": 80}
    loop = Loop(block_size=128, num_snapshots=num_snapshots, overlap=overlap, **sizes)
    for index in range(16):  # choices of one prompt, or few-shot prompts with endings of their own
        loop.add([1] * 400 + [2 + index] * ending, max_tokens=1)
    loop.drain()
    assert loop.model.num_computed == expected


@pytest.mark.parametrize("num_snapshots", [None, 32])
def test_prompts_share_their_stem_though_others_queue_between_them(num_snapshots):
    loop = Loop(num_snapshots=num_snapshots, max_num_seqs=12, max_num_tokens=256, num_blocks=96)
    for index in range(12):
        loop.add([index % 6] * 16 + [6 + index] * 6, max_tokens=1)
    loop.drain()
    assert loop.model.num_computed == 6 * 16 + 12 * 6


def test_a_short_prompt_overtakes_a_long_one_that_keeps_at_least_half_of_the_budget():
    loop = Loop(max_num_tokens=8)
    long, second_long = loop.add([1] * 21), loop.add([2] * 20)
    short, other = loop.add([3] * 3, max_tokens=1), loop.add([4] * 3, max_tokens=1)
    assert loop.drain()[:4] == [
        [(long, 0, 8)],
        [(short, 0, 3), (long, 8, 13)],
        [(long, 13, 21)],
        [(long, 21, 22), (second_long, 0, 7)],
    ]
    assert loop.updates[other.id]


@pytest.mark.parametrize("where", ["launch", "sample", "collect"])
def test_a_step_that_is_cut_short_stops_the_engine(where, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    loop = Loop()
    request = loop.add([1, 2, 3])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.model, where, interrupt)
        loop.step()
    loop.engine.abort(request.id)
    for call in (loop.step, lambda: loop.add([1])):
        with pytest.raises(RuntimeError, match=r"the engine has stopped.*KeyboardInterrupt"):
            call()


@pytest.mark.parametrize("recurrent", [False, True], ids=["attention", "recurrent"])
@pytest.mark.parametrize("method, overlap", [(None, True), ("ngram", False)])
def test_make_plan_changes_nothing_and_gives_the_same_plan_twice(method, overlap, recurrent, monkeypatch):
    plans = []

    def twice(*arguments):
        """The arguments include each chunk's request, and the block table."""
        before = pickle.dumps(arguments)
        plans.append(make_plan(*arguments))
        assert pickle.dumps(make_plan(*arguments)) == pickle.dumps(plans[-1])
        assert pickle.dumps(arguments) == before
        return plans[-1]

    monkeypatch.setattr("nano_npu.engine.make_plan", twice)
    for seed in range(8):
        random_run(seed, method, overlap, recurrent)
    for part in ("images", "prompt_logprobs_specs", "dirty_blocks"):
        assert any(getattr(plan, part) for plan in plans)
    assert any(plan.state_writes for plan in plans) == recurrent
    assert any(min(plan.token_ids) < 0 for plan in plans) == overlap


@pytest.mark.parametrize("num_snapshots", [None, 4])
def test_only_prompts_with_the_same_salt_share_blocks(num_snapshots):
    loop = Loop(num_snapshots=num_snapshots)
    hits = []
    for salt in (b"", b"a", b"b", b"a", b""):
        request = loop.add(Prompt([1] * 9, cache_salt=salt))
        loop.drain()
        hits.append(request.num_cached_tokens)
    assert hits == [0, 0, 0, 8, 8]


def test_requests_that_wait_for_a_shared_prefill_hide_no_short_prompt():
    loop = Loop(max_num_tokens=8)
    for _ in range(3 * loop.capacity.max_num_seqs):
        loop.add([1] * 40)
    loop.step()
    short = loop.add([2, 3])
    assert (short, 0, 2) in loop.step()
