"""Proposers: where drafts come from. Verifying them is an ordinary step, which the scheduler judges."""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from nano_npu.config import SpeculativeConfig
from nano_npu.plan import SCRATCH, Capacity, Plan
from nano_npu.request import Request
from nano_npu.scheduler import Chunk


class Proposer(Protocol):
    def propose(self, groups: list[list[Chunk]], plans: list[Plan]) -> None:
        """Set the `drafts` of the requests in the step that was committed last."""


def _wants_drafts(chunk: Chunk) -> bool:
    return chunk.num_samples > 0 and not chunk.request.finished


def _offer(request: Request, drafts: list[int], capacity: Capacity) -> None:
    request.drafts = drafts[: capacity.max_model_len - len(request.tokens)]


class _Ngrams:
    """One request's n-grams, each with the position that followed it last. A token is indexed once."""

    def __init__(self) -> None:
        self.following: dict[tuple[int, ...], int] = {}
        self.num_indexed = 0

    def continuation(self, tokens: list[int], sizes: range, count: int) -> list[int]:
        for end in range(self.num_indexed, len(tokens)):
            self.following.update({tuple(tokens[end - size : end]): end for size in sizes if size <= end})
        self.num_indexed = len(tokens)
        for size in reversed(sizes):
            if start := self.following.get(tuple(tokens[-size:])):
                return (tokens[start : start + count] * count)[:count]  # a short loop goes round again
        return []


class NgramProposer:
    """Guesses that the text goes on as it did when its last few tokens came up before."""

    def __init__(self, config: SpeculativeConfig, capacity: Capacity) -> None:
        self.count, self.capacity = config.num_speculative_tokens, capacity
        self.sizes = range(config.prompt_lookup_min, config.prompt_lookup_max + 1)
        self.ngrams: WeakKeyDictionary[Request, _Ngrams] = WeakKeyDictionary()

    def propose(self, groups: list[list[Chunk]], plans: list[Plan]) -> None:
        found = {}
        for request in (chunk.request for chunks in groups for chunk in chunks if _wants_drafts(chunk)):
            ngrams = self.ngrams.setdefault(request, _Ngrams())
            found[request] = ngrams.continuation(request.tokens, self.sizes, self.count)
        if any(found.values()):  # a graph needs drafts from all or none, so those without one guess blindly
            for request, drafts in found.items():
                request.drafts_are_filler = not drafts
                _offer(request, drafts or request.tokens[-1:] * self.count, self.capacity)


class HeadProposer:
    """Plans a draft head's passes, which the runner then makes without returning to the host.

    The first pass covers the step's own rows, to fill the head's cache: the state at each position with the
    token at the next. Each later pass has one row per request, for the draft that the pass before made.
    """

    def __init__(self, count: int, capacity: Capacity, run: Callable[..., list[Any]]) -> None:
        self.count, self.capacity, self.run = count, capacity, run

    def propose(self, groups: list[list[Chunk]], plans: list[Plan]) -> None:
        passes = [self._passes(chunks, plan) for chunks, plan in zip(groups, plans, strict=True)]
        for chunks, drafts in zip(groups, self.run("draft", passes), strict=True):
            for chunk, own in zip(chunks, drafts, strict=False):  # the rest is padding
                if _wants_drafts(chunk):
                    _offer(chunk.request, own, self.capacity)

    def _passes(self, chunks: list[Chunk], plan: Plan) -> list[Plan]:
        first = Plan([], plan.context_lens, plan.query_lens, plan.block_table, rope_offsets=plan.rope_offsets)
        for request, start, end, _ in chunks:
            following = request.tokens[start + 1 : end + 1]  # shorter than the chunk if drafts were rejected
            first.logits_indices.append(len(first.token_ids) + max(len(following) - 1, 0))
            first.token_ids += following + [0] * (end - start - len(following))

        passes = [first]
        offsets = None if plan.rope_offsets is None else plan.rope_offsets[first.logits_indices]
        for ahead in range(self.count - 1):
            positions = np.array([chunk.request.num_computed + ahead for chunk in chunks], int)
            live = np.array([*map(_wants_drafts, chunks)], bool) & (positions < self.capacity.max_model_len)
            starts, table = (positions * live).tolist(), np.where(live[:, None], plan.block_table, SCRATCH)
            passes.append(Plan([0] * len(chunks), starts, [1] * len(chunks), table, rope_offsets=offsets))
        return passes
