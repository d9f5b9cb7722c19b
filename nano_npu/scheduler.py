"""Continuous batching: which tokens each step computes, and what its result means for each request."""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain, islice

from nano_npu.config import EngineConfig
from nano_npu.kv_cache import Capacity, KVCache
from nano_npu.plan import Chunk, Result, pending_token
from nano_npu.request import Request, Update


class Scheduler:
    """The queues of one attention group. There is no prefill or decode phase: only tokens yet to compute."""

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

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def finish(self, request: Request) -> None:
        """End a request at any moment. If it has a step in flight, `commit` drops the result."""
        request.finished = True
        if request.is_running:
            self.running.remove(request)
            self.cache.release(request)
        else:
            self.waiting.remove(request)

    # Before a step

    def schedule(self, may_admit: bool = True) -> list[Chunk]:
        """Spend the token budget on running requests, oldest first, and then on waiting ones."""
        chunks: list[Chunk] = []
        budget = self.capacity.max_num_tokens
        long_prompts = []  # they would take all that is left, so they come after the others

        for request in self.running:  # preemption only takes requests off the end
            if budget == 0:
                break
            if request.final_token_is_in_flight:
                continue
            if len(request.tokens) - request.num_launched > budget:
                long_prompts.append(request)
                continue
            end = self._chunk_end(request, budget)
            if not self.cache.grow(request, end):
                may_admit = False  # a newcomer would only be preempted in turn
                if not self._preempt_for(request, end):
                    break
            budget -= self._take(request, end, chunks)

        if long_prompts and may_admit:  # a short prompt need not wait for the whole of a long one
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
        if start == len(request.tokens):  # its input token is still being sampled on the device
            return start + 1
        end = min(len(request.tokens) + len(request.drafts), start + budget)
        return self.cache.states.cut(request, start, end) if self.cache.states else end

    def _take(self, request: Request, end: int, chunks: list[Chunk]) -> int:
        """Add a request's tokens up to `end` to the step. Returns how many they are."""
        start = request.num_launched
        if start == len(request.tokens):  # `sample_index` is still that of the step before
            token_ids = [pending_token(request.sample_index)]
            num_drafts = 0
            num_samples = 1
        else:
            # The last known token and each draft give a sample. A chunk inside the prompt gives none.
            num_samples = max(end - len(request.tokens) + 1, 0)
            num_drafts = max(num_samples - 1, 0)
            token_ids = request.tokens[start:end] + request.drafts[:num_drafts]
        request.num_launched = end
        request.sample_index = chunks[-1].samples.stop if chunks else 0
        samples = range(request.sample_index, request.sample_index + num_samples)
        state_slots = (
            self.cache.states.advance(request, start, end, num_drafts) if self.cache.states else None
        )
        chunks.append(Chunk(request, start, end, token_ids, samples, state_slots))
        return end - start

    def _preempt_for(self, request: Request, num_tokens: int) -> bool:
        """Preempt the youngest requests until this one has its blocks. False if it cannot run."""
        while not self.cache.grow(request, num_tokens):
            victim = self.running[-1]
            if victim.is_in_flight:
                # Its result would be lost. It sits this step out too, and so can be preempted in the next.
                return False
            self._preempt_youngest()
            if victim is request:
                return False
        return True

    def _preempt_youngest(self) -> None:
        """It keeps its tokens and loses its cache, so it will be computed again like a prompt."""
        request = self.running.pop()
        self.cache.release(request)
        request.num_computed = request.num_launched = 0
        request.drafts = []
        self.waiting.appendleft(request)
        self.totals["preemptions"] += 1

    def _admit(self, budget: int, chunks: list[Chunk], only_whole: bool) -> int:
        """Start waiting requests in order, and return their cost. `only_whole` passes over the long ones."""
        if self.is_full:  # as a busy engine is in most steps, which then need no list of candidates
            return 0
        spent = 0
        candidates = list(islice(self.waiting, self.capacity.max_num_seqs))
        for index, request in enumerate(candidates):
            if spent == budget or self.is_full:
                break
            hit = self.cache.lookup(request)
            if hit.will_grow:  # a running request is computing more of this prompt, and once is enough
                continue
            if only_whole and len(request.tokens) - hit.num_tokens > budget - spent:
                continue
            if not self.cache.admit(request, hit, queued_behind=candidates[index + 1 :]):
                break

            self.waiting.remove(request)
            self.running.append(request)
            request.num_computed = request.num_launched = hit.num_tokens
            if request.num_cached_tokens is None:  # not after a preemption
                request.num_cached_tokens = hit.num_tokens
                self.totals.update(prompt_tokens=request.prompt_len, cached_tokens=hit.num_tokens)
            spent += self._take(request, self._chunk_end(request, budget - spent), chunks)
        return spent

    # After a step

    def commit(self, chunks: list[Chunk], result: Result) -> list[Update]:
        """Apply a step's result. Only here are tokens appended, stops checked and blocks published."""
        updates = []
        for index, (request, start, end, _, samples, _) in enumerate(chunks):
            if index in result.failed or (result.errors and result.errors.keys() & samples):
                request.is_tainted = True
            if request.finished:
                self.cache.release_held(request)
                continue
            if request.id in result.prompt_logprobs:
                request.prompt_logprobs += result.prompt_logprobs[request.id]
            request.num_computed = end
            if index in result.failed:  # nothing of this chunk is published
                updates.append(Update(request.id, [], finish_reason="error", error=result.failed[index]))
                self.finish(request)
            elif samples:
                updates.append(self._commit_samples(request, start, samples, result))
            else:  # a chunk inside the prompt
                self.cache.commit(request, start, num_rejected=0)
        self.totals["output_tokens"] += sum(len(update.token_ids) for update in updates)
        return updates

    def _commit_samples(self, request: Request, start: int, samples: range, result: Result) -> Update:
        update = self._accept(request, samples, result)
        num_rejected = len(samples) - len(update.token_ids)  # of its drafts, so usually 0
        request.num_computed -= num_rejected
        request.num_launched -= num_rejected
        if not update.error:
            self.cache.commit(request, start, num_rejected)
        if update.finish_reason:
            self.finish(request)
        return update

    def _accept(self, request: Request, samples: range, result: Result) -> Update:
        """Append a request's samples. Without speculation there is one, and there are no drafts.

        Drafts are guessed tokens, and a sample counts only if those before it were right. This is exact
        rejection sampling: a draft is accepted with the probability that the model gives it.
        """
        update = request.next_update()
        num_drafts = len(samples) - 1
        num_accepted = 0
        for sample in samples:
            if sample in result.errors:
                update.finish_reason = "error"
                update.error = result.errors[sample]
                break
            token = result.token_ids[sample]
            update.token_ids.append(token)
            if update.logprobs is not None:
                update.logprobs.append(result.logprobs[sample])
            update.finish_reason = request.append(token)
            if update.finish_reason or num_accepted == num_drafts or token != request.drafts[num_accepted]:
                break
            num_accepted += 1

        if num_drafts and not request.drafts_are_filler:
            self.totals["draft_tokens"] += num_drafts
            self.totals["accepted_tokens"] += num_accepted
        request.drafts = []
        return update


# Policy among attention groups: which of them gets a request, and when they start their prefills.


MAX_EXTRA_REQUESTS = 8  # a group with more than this above the least busy is not worth its cached prefix
PREFILL_INTERVAL = 16  # the most steps that a request waits for other groups to have prompts too


class Balancer:
    """It has a scheduler for each group. With one group it changes nothing."""

    def __init__(self, groups: Sequence[Scheduler]) -> None:
        self.groups = groups
        self.steps_since_prefill = PREFILL_INTERVAL

    def group_for(self, request: Request) -> Scheduler:
        """The group with most of the request's prefix, unless it is much busier; of equals, the idlest."""
        if len(self.groups) == 1:
            return self.groups[0]
        fewest = min(group.num_requests for group in self.groups)
        candidates = [group for group in self.groups if group.num_requests <= fewest + MAX_EXTRA_REQUESTS]
        return min(candidates, key=lambda group: (-_num_prefix_blocks(group, request), group.num_requests))

    def schedule(self) -> list[list[Chunk]]:
        """Each group's chunks for the next step."""
        if len(self.groups) == 1:
            return [self.groups[0].schedule()]
        may_admit = any(group.waiting for group in self.groups) and self._may_start_prefills()
        chunks_by_group = [group.schedule(may_admit) for group in self.groups]

        self.steps_since_prefill += 1
        if any(_has_prompt_left(chunk.request, chunk.start) for chunk in chain(*chunks_by_group)):
            self.steps_since_prefill = 0
        return chunks_by_group

    def _may_start_prefills(self) -> bool:
        """One group's prefill makes the step slow for all, so prompts that come close together share one."""
        if self.steps_since_prefill >= PREFILL_INTERVAL:
            return True
        if all(group.waiting and not group.is_full for group in self.groups):
            return True
        running = [request for group in self.groups for request in group.running]
        if all(request.final_token_is_in_flight for request in running):  # there is no one to slow down
            return True
        return any(_has_prompt_left(request, request.num_launched) for request in running)  # slow anyway


def _has_prompt_left(request: Request, position: int) -> bool:
    """Whether there is more to compute from here than a decode step would. After a preemption too."""
    return position < len(request.tokens) - 1


def _num_prefix_blocks(group: Scheduler, request: Request) -> int:
    """How many of the request's blocks the group has cached, or is computing for another request."""
    num_cached = len(group.cache.lookup(request).blocks)
    being_computed = [count for count, hash in enumerate(request.hashes, 1) if hash in group.cache.promised]
    return max([num_cached, *being_computed])
