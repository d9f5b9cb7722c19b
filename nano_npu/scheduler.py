"""Continuous batching: which tokens each step computes, and what its result means for each request."""

from collections import Counter, deque

from nano_npu.config import EngineConfig
from nano_npu.kv_cache import Capacity, KVCache
from nano_npu.plan import Chunk, Result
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

    def schedule(self) -> list[Chunk]:
        """Spend the token budget on running requests, oldest first, and then on waiting ones."""
        chunks: list[Chunk] = []
        budget = self.capacity.max_num_tokens
        num_running = len(self.running)

        for request in self.running:  # preemption only takes requests off the end
            if budget == 0:
                break
            if request.final_token_is_in_flight:
                continue
            chunk = self._next_chunk(request, budget)
            if not self._make_room(request, chunk.end):
                return chunks
            budget -= self._take(chunk, chunks)

        preempted = len(self.running) < num_running  # then a newcomer would only be preempted in turn
        while budget > 0 and not preempted and self._admit():
            chunk = self._next_chunk(self.running[-1], budget)
            budget -= self._take(chunk, chunks)
        return chunks

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        start = request.num_launched
        num_known = len(request.tokens)
        if start == num_known:  # its input token is still being sampled on the device
            return Chunk(request, start, start + 1, num_samples=1)
        end = min(num_known + len(request.drafts), start + budget)
        if self.cache.states:
            end = self.cache.states.cut(request, start, end)
        # The last known token and each draft give a sample. A chunk inside the prompt gives none.
        return Chunk(request, start, end, num_samples=max(end - num_known + 1, 0))

    def _take(self, chunk: Chunk, chunks: list[Chunk]) -> int:
        """Put a chunk in the step. Returns its cost in tokens."""
        chunks.append(chunk)
        chunk.request.num_launched = chunk.end
        return chunk.end - chunk.start

    def _make_room(self, request: Request, num_tokens: int) -> bool:
        """Get a request its blocks, preempting the youngest requests if need be. False if it cannot run."""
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

    def _admit(self) -> bool:
        """Start the next request if its whole prompt fits, so that it is not preempted halfway through."""
        if not self.waiting:
            return False
        request = self.waiting[0]
        num_cached = self.cache.admit(request)
        if num_cached is None:
            return False
        request.num_computed = request.num_launched = num_cached
        if request.num_cached_tokens is None:  # not after a preemption
            request.num_cached_tokens = num_cached
            self.totals.update(prompt_tokens=request.prompt_len, cached_tokens=num_cached)
        self.running.append(self.waiting.popleft())
        return True

    # After a step

    def commit(self, chunks: list[Chunk], result: Result) -> list[Update]:
        """Take in a step's result. Only here are tokens appended, stops judged and blocks published."""
        updates = []
        next_sample = 0
        for request, start, end, num_samples in chunks:
            samples = range(next_sample, next_sample + num_samples)
            next_sample += num_samples
            if request.finished:
                continue
            if request.id in result.prompt_logprobs:
                request.prompt_logprobs += result.prompt_logprobs[request.id]
            if not samples:  # a chunk inside the prompt
                request.num_computed = end
                self.cache.commit(request, start, num_rejected=0)
                continue

            update = self._accept(request, samples, result)
            updates.append(update)
            request.num_computed = len(request.tokens) - 1  # the newest token has no KV yet
            num_rejected = end - request.num_computed  # of its drafts, so usually 0
            request.num_launched -= num_rejected
            if not update.error:
                self.cache.commit(request, start, num_rejected)
            if update.finish_reason:
                self.finish(request)
        self.totals["output_tokens"] += sum(len(update.token_ids) for update in updates)
        return updates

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
            self.totals.update(draft_tokens=num_drafts, accepted_tokens=num_accepted)
        request.drafts = []
        return update
