"""Continuous batching: which tokens each step computes, and what its result means for each request."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from nano_npu.config import EngineConfig
from nano_npu.kv_cache import KVCache
from nano_npu.plan import Capacity, ImageRows, Plan, ProcessorInput, PromptLogprobsSpec, Result, SamplingBatch
from nano_npu.request import Request, Update


class Chunk(NamedTuple):
    """One request's rows in a step. Prompts, decodes and drafts differ only in size."""

    request: Request
    start: int
    end: int
    num_samples: int  # 0 inside a prompt; otherwise one for the next token and one for each draft


class Scheduler:
    def __init__(self, config: EngineConfig, capacity: Capacity) -> None:
        self.capacity = capacity
        self.cache = KVCache(config, capacity)
        # A draft head writes its cache ahead of the tokens that the step itself computes.
        self.lookahead = config.num_drafts - 1 if config.has_draft_head else 0
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.totals: Counter[str] = Counter()

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def finish(self, request: Request) -> None:
        """End a request at any moment. If it has a step in flight, `commit` drops the result."""
        request.finished = True
        if request.num_blocks:
            self.running.remove(request)
            self.cache.release(request)
        else:
            self.waiting.remove(request)

    def schedule(self) -> list[Chunk]:
        """Spend the step's token budget, first on running requests and then on waiting ones."""
        chunks: list[Chunk] = []
        budget, index = self.capacity.max_num_tokens, 0
        may_admit = True
        while budget and (index < len(self.running) or (may_admit and self._admit())):
            request = self.running[index]
            start, known = request.num_launched, len(request.tokens)
            index += 1
            if start + 1 >= request.max_len:
                continue  # its last token is in flight
            # With nothing known to do, its next token is being drawn, and that is this step's input.
            end = min(known + len(request.drafts), start + budget) if start < known else start + 1
            if self.cache.states:
                end = self.cache.states.cut(request, start, end)
            has_room = end + self.lookahead <= request.num_blocks * self.cache.block_size
            if not has_room and not self.cache.grow(request, self._room(end)):
                may_admit = False
                if not self._preempt_for(request, self._room(end)):
                    break
            chunks.append(Chunk(request, start, end, 1 if start == known else max(end - known + 1, 0)))
            request.num_launched = end
            budget -= end - start
        return chunks

    def _room(self, num_tokens: int) -> int:
        return min(num_tokens + self.lookahead, self.capacity.max_model_len)

    def _admit(self) -> bool:
        """Start the next request if its whole prompt fits, so that it is not preempted halfway through."""
        if not self.waiting:
            return False
        request = self.waiting[0]
        num_cached = self.cache.admit(request, self._room(len(request.tokens)))
        if num_cached is None:
            return False
        request.num_computed = request.num_launched = num_cached
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_cached
            self.totals.update(prompt_tokens=request.prompt_len, cached_tokens=num_cached)
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_for(self, request: Request, num_tokens: int) -> bool:
        """Send the youngest requests back to be recomputed until `request` fits. False if it does not."""
        while not self.cache.grow(request, num_tokens):
            victim = self.running[-1]
            if victim.num_launched > victim.num_computed:
                return False  # it sits this step out, so the next one finds it with nothing in flight
            self.cache.release(self.running.pop())
            victim.num_computed = victim.num_launched = 0
            victim.drafts = []
            self.waiting.appendleft(victim)
            self.totals["preemptions"] += 1
            if victim is request:
                return False
        return True

    def plan(self, chunks: list[Chunk]) -> Plan:
        """Lay the chunks out as one flat batch."""
        width = max((chunk.request.num_blocks for chunk in chunks), default=0)
        table = self.cache.table[[chunk.request.table_row for chunk in chunks], :width]
        plan = Plan(
            [], [chunk.start for chunk in chunks], [end - start for _, start, end, _ in chunks], table
        )
        for chunk in chunks:
            request, start, end, num_samples = chunk
            row = len(plan.token_ids)
            plan.token_ids += request.tokens[start:end] or [~request.sample_index]
            if num_samples > 1:
                plan.token_ids += request.drafts[: num_samples - 1]
            if num_samples:
                request.sample_index, last = len(plan.logits_indices), row + end - start
                plan.logits_indices += range(last - num_samples, last)
                _plan_draws(plan.sampling, chunk)
            if request.params.prompt_logprobs is not None:
                _plan_scoring(plan, chunk, row)
            if request.prompt.images:
                _plan_images(plan, chunk, row)
            if self.cache.states:
                read, writes = self.cache.states.advance(request, start, end, max(num_samples - 1, 0))
                plan.state_reads.append(read)
                plan.state_writes += writes
        return plan

    def commit(self, chunks: list[Chunk], result: Result) -> list[Update]:
        """Take in a step's result. Only here are tokens appended, stops judged and blocks published."""
        updates = []
        next_sample = 0
        for request, start, end, num_samples in chunks:
            draws = range(next_sample, next_sample + num_samples)
            next_sample += num_samples
            if request.finished:
                continue
            if request.id in result.prompt_logprobs:
                request.prompt_logprobs += result.prompt_logprobs[request.id]
            if not num_samples:
                request.num_computed = end
                self.cache.commit(request, start, 0)
                continue

            update = self._accept(request, draws, result)
            updates.append(update)
            request.num_computed = len(request.tokens) - 1
            num_rejected = end - request.num_computed
            request.num_launched -= num_rejected
            if not update.error:
                self.cache.commit(request, start, num_rejected)
            if update.finish_reason:
                self.finish(request)
        self.totals["output_tokens"] += sum(len(update.token_ids) for update in updates)
        return updates

    def _accept(self, request: Request, draws: range, result: Result) -> Update:
        """Append a request's draws, up to the first that ends it or differs from its draft.

        This is exact rejection sampling, as a draft is one token and not a distribution: it is accepted
        with the probability that the model gives it, and otherwise the draw is its replacement.
        """
        update = Update(request.id, [], None if request.params.logprobs is None else [])
        if len(request.tokens) == request.prompt_len:
            update.num_cached_tokens = request.num_cached_tokens or 0
            if request.params.prompt_logprobs is not None:
                update.prompt_logprobs = request.prompt_logprobs
        for index, draw in enumerate(draws):
            if draw in result.errors:
                update.finish_reason, update.error = "error", result.errors[draw]
                break
            token = result.token_ids[draw]
            request.tokens.append(token)
            update.token_ids.append(token)
            if update.logprobs is not None:
                update.logprobs.append(result.logprobs[draw])
            if token in request.stop_ids or len(request.tokens) == request.max_len:
                update.finish_reason = "stop" if token in request.stop_ids else "length"
                break
            if draw == draws[-1] or token != request.drafts[index]:
                break
        if request.drafts and not request.drafts_are_filler:
            self.totals.update(draft_tokens=len(draws) - 1, accepted_tokens=index)
        request.drafts = []
        return update


def _plan_draws(draws: SamplingBatch, chunk: Chunk) -> None:
    request, params, num_samples = chunk.request, chunk.request.params, chunk.num_samples
    draws.filters += [(params.temperature, params.top_k, params.top_p, params.min_p)] * num_samples
    if params.seed is not None:
        # A draw depends on the seed and its position alone, so batching and preemption cannot move it.
        for index, position in enumerate(range(chunk.end - num_samples, chunk.end)):
            key = (*divmod(params.seed % 2**64, 2**32), request.choice, position)
            draws.seeds[request.sample_index + index] = hash(key) % 2**63
    if params.logprobs is not None:
        draws.num_logprobs |= dict.fromkeys(
            range(request.sample_index, request.sample_index + num_samples), params.logprobs
        )
    if request.processors:
        output = request.tokens[request.prompt_len :]
        outputs = [output + request.drafts[:index] for index in range(num_samples)]
        prompt = [] if output else request.prompt.token_ids  # only the first draw needs it, to join
        draws.processor_inputs.append(
            ProcessorInput(request.id, request.sample_index, request.processors, params, prompt, outputs)
        )


def _plan_scoring(plan: Plan, chunk: Chunk, row: int) -> None:
    request = chunk.request
    first = max(chunk.start, len(request.prompt_logprobs) - 1)  # after a preemption, some are known
    if following := request.prompt.token_ids[first + 1 : chunk.end + 1]:
        num_top = request.params.prompt_logprobs or 0
        plan.prompt_logprobs_specs.append(
            PromptLogprobsSpec(request.id, row + first - chunk.start, following, num_top)
        )


def _plan_images(plan: Plan, chunk: Chunk, row: int) -> None:
    prompt, start, end = chunk.request.prompt, chunk.start, chunk.end
    for image in prompt.images:
        first, last = max(start, image.start), min(end, image.start + image.num_tokens)
        if first < last:
            plan.images.append(ImageRows(image, first - image.start, last - image.start, row + first - start))
    if prompt.rope_offsets is not None:
        if plan.rope_offsets is None:
            plan.rope_offsets = np.zeros((sum(plan.query_lens), 3), np.int32)
        offsets = prompt.rope_offsets.take(range(start, end), axis=0, mode="clip")
        plan.rope_offsets[row : row + end - start] = offsets
