"""Continuous batching: which tokens each step computes, and what its result means for each request.

This file decides:

- How a step spends its token budget, and how a long prompt is split into chunks: `Scheduler.schedule`.
- When a waiting request starts: `Scheduler._admit`.
- When a request is preempted: when a running request needs a cache block and none is free. The newest running
  request is preempted first. See `Scheduler._preempt_for`.
- Which draft tokens are accepted, and when a request ends: `Scheduler.commit`.
- Which data-parallel (DP) attention group gets a request, and when the groups start prefills: `Balancer`.

A step is *in flight* from its launch until its commit. With *overlap*, the next step is scheduled meanwhile.
So a request's `num_launched` tokens may be more than its `num_computed` tokens.
"""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain

from nano_npu.config import EngineConfig
from nano_npu.kv_cache import Capacity, KVCache
from nano_npu.plan import Chunk, Result, pending_token
from nano_npu.request import Request, Update

MAX_EXTRA_REQUESTS = 8  # a group gets no new request if it exceeds the least busy group by more than this
PREFILL_INTERVAL = 16  # the most steps that a request waits for the other groups to have prompts too


class Scheduler:
    """The waiting and running requests of one attention group.

    There are no separate prefill and decode phases. Each request just has tokens that are not computed yet.
    """

    def __init__(self, config: EngineConfig, capacity: Capacity) -> None:
        self.capacity = capacity
        self.cache = KVCache(config, capacity)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.totals: Counter[str] = Counter()

    @property
    def num_requests(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def is_full(self) -> bool:
        return len(self.running) == self.capacity.max_num_seqs

    def can_start(self, request: Request) -> bool:
        """Return whether there is room for this request and for all that are waiting."""
        has_seat = self.num_requests < self.capacity.max_num_seqs
        return has_seat and self.cache.has_room_for([*self.waiting, request])

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def finish(self, request: Request) -> None:
        """End a request at any moment. If the request is in the step in flight, `commit` drops its result."""
        request.finished = True
        if request.is_running:
            self.running.remove(request)
            self.cache.release(request)
        else:
            self.waiting.remove(request)

    # Before a step

    def schedule(self, may_admit: bool = True) -> list[Chunk]:
        """Choose a step's chunks.

        Running requests get the token budget first, oldest first; then waiting ones.
        """
        chunks: list[Chunk] = []
        budget = self.capacity.max_num_tokens
        long_prompts = []  # they would use the rest of the budget, so they are scheduled later

        for request in self.running:  # preemption removes requests only from the end of this list
            if budget == 0:
                break
            if request.num_launched + 1 >= request.max_len:  # the step in flight gives its last token
                continue
            if len(request.tokens) - request.num_launched > budget:
                long_prompts.append(request)
                continue
            end = self._chunk_end(request, budget)
            if not self.cache.grow(request, end):
                may_admit = False  # the cache is full, so a new request would only be preempted
                if not self._preempt_for(request, end):
                    break
            budget -= self._take(request, end, chunks)

        if long_prompts and may_admit:  # short prompts need not wait until a long prompt is finished
            budget -= self._admit(budget // 2, chunks, only_whole=True)
        for request in long_prompts:
            if budget > 0:
                budget -= self._take(request, self._chunk_end(request, budget), chunks)
        if self.waiting and may_admit:
            self._admit(budget, chunks, only_whole=False)
        return chunks

    def _chunk_end(self, request: Request, budget: int) -> int:
        """Return the position up to which this step would compute a request."""
        start = request.num_launched
        if start == len(request.tokens):  # with overlap: its input token is still being sampled on the device
            return start + 1
        end = min(len(request.tokens) + len(request.drafts), start + budget)
        return self.cache.states.cut(request, start, end) if self.cache.states else end

    def _take(self, request: Request, end: int, chunks: list[Chunk]) -> int:
        """Add a chunk with the request's tokens up to `end` to the step. Returns the number of tokens."""
        start = request.num_launched
        # The last known token and each draft give a sample. A chunk inside the prompt gives none.
        if start == len(request.tokens):  # `sample_index` still refers to the previous step
            token_ids = [pending_token(request.sample_index)]
            num_samples = 1
        elif end >= len(request.tokens):
            num_samples = end - len(request.tokens) + 1
            token_ids = request.tokens[start:] + request.drafts[: num_samples - 1]
        else:
            token_ids = request.tokens[start:end]
            num_samples = 0
        request.num_launched = end
        first_sample = request.sample_index = chunks[-1].samples.stop if chunks else 0
        chunk = Chunk(request, start, end, token_ids, range(first_sample, first_sample + num_samples), None)
        if self.cache.states:
            chunk.state_slots = self.cache.states.advance(request, start, end, max(num_samples - 1, 0))
        chunks.append(chunk)
        return end - start

    def _preempt_for(self, request: Request, num_tokens: int) -> bool:
        """Preempt the newest requests until `request` gets its blocks. Returns False if it cannot run now."""
        while not self.cache.grow(request, num_tokens):
            victim = self.running[-1]
            if victim.is_in_flight:
                # Preempting the victim now would lose its result. This step schedules neither request, so
                # the next step can preempt the victim.
                return False
            self._preempt_newest()
            if victim is request:
                return False
        return True

    def _preempt_newest(self) -> None:
        """Preempt the newest request.

        It keeps its tokens but loses its KV cache, so it needs a new prefill.
        """
        request = self.running.pop()
        self.cache.release(request)
        request.num_computed = request.num_launched = 0
        request.drafts = []
        self.waiting.appendleft(request)
        self.totals["preemptions"] += 1

    def _admit(self, budget: int, chunks: list[Chunk], only_whole: bool) -> int:
        """Start waiting requests in order, and return the number of tokens that they add to the step.

        A request starts only if the cache has room for its whole prompt. With `only_whole`, a request is
        skipped unless the rest of its prompt fits in the budget.
        """
        if self.is_full:  # true in most steps of a busy engine, so skip building the list
            return 0
        spent = 0
        num_skipped = 0
        max_num_seqs = self.capacity.max_num_seqs
        # A request whose prefix is being computed for another waits, and then reuses those blocks.
        candidates = list(self.waiting)
        for index, request in enumerate(candidates, start=1):
            if spent == budget or self.is_full or num_skipped == max_num_seqs:
                break
            if self.cache.should_wait(request):  # known from an earlier step, which saves the lookup
                continue
            hit = self.cache.lookup(request)
            if self.cache.should_wait(request):
                continue
            if only_whole and len(request.tokens) - hit.num_tokens > budget - spent:
                num_skipped += 1
                continue
            if not self.cache.admit(request, hit, queued_behind=candidates[index : index + max_num_seqs]):
                break

            self.waiting.remove(request)
            self.running.append(request)
            request.num_computed = request.num_launched = hit.num_tokens
            # Count only the first admission, not one after a preemption.
            if request.num_cached_tokens is None:
                request.num_cached_tokens = hit.num_tokens
                self.totals.update(prompt_tokens=request.prompt_len, cached_tokens=hit.num_tokens)
            spent += self._take(request, self._chunk_end(request, budget - spent), chunks)
        return spent

    # After a step

    def commit(self, chunks: list[Chunk], result: Result) -> list[Update]:
        """Apply a step's result. Only here are tokens appended, stops checked and blocks published."""
        for index in result.failed:
            chunks[index].request.is_tainted = True
        updates = []
        for index, chunk in enumerate(chunks):
            request = chunk.request
            if result.errors and result.errors.keys() & chunk.samples:
                request.is_tainted = True
            if request.finished:
                self.cache.release_held(request)
                continue
            if result.prompt_logprobs:
                request.prompt_logprobs += result.prompt_logprobs.get(request.id, ())
            request.num_computed = chunk.end
            if index in result.failed:  # this chunk's blocks must not enter the prefix cache
                update = Update(request.id, [], finish_reason="error", error=result.failed[index])
            elif chunk.samples:
                update = self._accept(chunk, result)
            else:  # a chunk inside the prompt
                self.cache.commit(request, chunk.start, num_rejected=0)
                continue
            updates.append(update)
            if update.finish_reason:
                self.finish(request)
        self.totals["output_tokens"] += sum([len(update.token_ids) for update in updates])
        return updates

    def _accept(self, chunk: Chunk, result: Result) -> Update:
        """Append a request's sampled tokens. Without speculative decoding there is exactly one.

        A draft token is a guess. The sample after a draft is valid only if that draft, and every earlier one,
        equals the token sampled at its position. This is exact rejection sampling: a draft is accepted with
        the probability that the model gives it.
        """
        request = chunk.request
        update = request.next_update()
        num_drafts = len(chunk.samples) - 1
        num_accepted = 0
        for sample in chunk.samples:
            if sample in result.errors:
                update.finish_reason = "error"
                update.error = result.errors[sample]
                return update
            token = result.token_ids[sample]
            request.tokens.append(token)
            update.token_ids.append(token)
            if update.logprobs is not None:
                update.logprobs.append(result.logprobs[sample])
            if token in request.stop_ids:
                update.finish_reason = "stop"
            elif len(request.tokens) == request.max_len:
                update.finish_reason = "length"
            if update.finish_reason or num_accepted == num_drafts or token != request.drafts[num_accepted]:
                break
            num_accepted += 1

        num_rejected = num_drafts - num_accepted
        if num_drafts:
            request.num_computed = request.num_launched = chunk.end - num_rejected
            if not request.drafts_are_filler:
                self.totals["draft_tokens"] += num_drafts
                self.totals["accepted_tokens"] += num_accepted
        request.drafts = []
        self.cache.commit(request, chunk.start, num_rejected)
        return update


class Balancer:
    """Spreads requests over the attention groups, and aligns their prefills.

    Each group has its own scheduler. With one group, the balancer has no effect.
    """

    def __init__(self, groups: Sequence[Scheduler]) -> None:
        self.groups = groups
        self.steps_since_prefill = PREFILL_INTERVAL

    def group_for(self, request: Request) -> Scheduler:
        """Choose the group with the longest cached prefix, and break ties by the fewest requests.

        A group is no candidate if it has no room for the request, or is much busier than the least busy
        group. Without any candidate, the request waits in the least busy group.
        """
        least_busy = min(self.groups, key=lambda group: group.num_requests)
        if len(self.groups) == 1:
            return least_busy
        most = least_busy.num_requests + MAX_EXTRA_REQUESTS
        candidates = [
            group for group in self.groups if group.num_requests <= most and group.can_start(request)
        ]
        return min(
            candidates,
            key=lambda group: (-_num_prefix_blocks(group, request), group.num_requests),
            default=least_busy,
        )

    def schedule(self) -> list[list[Chunk]]:
        """Return each group's chunks for the next step."""
        if len(self.groups) == 1:
            return [self.groups[0].schedule()]
        may_admit = any(group.waiting for group in self.groups) and self._may_start_prefills()
        chunks_by_group = [group.schedule(may_admit) for group in self.groups]

        self.steps_since_prefill += 1
        if any(_has_prompt_left(chunk.request, chunk.start) for chunk in chain(*chunks_by_group)):
            self.steps_since_prefill = 0
        return chunks_by_group

    def _may_start_prefills(self) -> bool:
        """Return whether the groups may admit requests in this step.

        The groups run in lockstep, so one group's prefill slows the step for all. Prompts that arrive close
        together are therefore held back, to share one step.
        """
        if self.steps_since_prefill >= PREFILL_INTERVAL:
            return True
        if all(group.waiting and not group.is_full for group in self.groups):
            return True
        running = [request for group in self.groups for request in group.running]
        # If the step in flight gives every request its last token, no decode would be slowed.
        if all(request.num_launched + 1 >= request.max_len for request in running):
            return True
        return any(_has_prompt_left(request, request.num_launched) for request in running)  # already slow


def _has_prompt_left(request: Request, position: int) -> bool:
    """Return whether the request still needs prefill from `position`, including after a preemption."""
    return position < len(request.tokens) - 1


def _num_prefix_blocks(group: Scheduler, request: Request) -> int:
    """Count the request's prefix blocks that the group has cached, or is computing for another request."""
    num_cached = len(group.cache.lookup(request).blocks)
    being_computed = [count for count, hash in enumerate(request.hashes, 1) if hash in group.cache.promised]
    return max([num_cached, *being_computed])
