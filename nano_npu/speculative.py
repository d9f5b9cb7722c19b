"""Speculative decoding: where draft tokens come from, either n-gram lookup or a draft head.

An ordinary step verifies the drafts; see `Scheduler._accept`.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nano_npu.batch import Batch, InputBuffer
from nano_npu.config import EngineConfig, SpeculativeConfig
from nano_npu.device import CannotCapture, Device
from nano_npu.graph_runner import FullGraph, GraphRunner, Outputs
from nano_npu.kv_cache import SCRATCH, Capacity
from nano_npu.models.base import DraftHead
from nano_npu.plan import EAGER, FULL, BatchShape, Chunk, GraphKey, Plan, Step, pending_token
from nano_npu.request import Request

logger = logging.getLogger(__name__)


class Proposer(ABC):
    """Sets the `drafts` of the requests of one step, for the next step to verify."""

    step: Step | None = None

    def follow(self, step: Step) -> None:
        """Note the step that has just been committed."""
        self.step = step

    def propose(self) -> None:
        """Set the drafts, before the next step is scheduled. A draft may be a `pending_token`."""
        if self.step:
            self._propose(self.step)
            self.step = None

    @abstractmethod
    def _propose(self, step: Step) -> None: ...

    def collect(self) -> None:  # noqa: B027
        """Replace any pending drafts with the real tokens, after the next step is launched."""


def make_proposer(config: EngineConfig, capacity: Capacity, executor: Any) -> Proposer | None:
    if config.has_draft_head:
        return HeadProposer(config.num_drafts, capacity, executor)
    if config.speculative_config:
        return NgramProposer(config.speculative_config, capacity)
    return None


def _wants_drafts(chunk: Chunk) -> bool:
    return len(chunk.samples) > 0 and not chunk.request.finished


def _offer(request: Request, drafts: list[int], capacity: Capacity) -> None:
    request.drafts = drafts[: capacity.max_model_len - len(request.tokens)]


# Drafts from the request's own text


class NgramProposer(Proposer):
    """Guesses that the text continues as it did after an earlier occurrence of its last few tokens."""

    def __init__(self, config: SpeculativeConfig, capacity: Capacity) -> None:
        self.num_drafts = config.num_speculative_tokens
        self.sizes = range(config.prompt_lookup_min, config.prompt_lookup_max + 1)
        self.capacity = capacity
        self.indices: WeakKeyDictionary[Request, _NgramIndex] = WeakKeyDictionary()

    def _propose(self, step: Step) -> None:
        requests = [
            chunk.request for chunks in step.chunks_by_group for chunk in chunks if _wants_drafts(chunk)
        ]
        found = [self._look_up(request) for request in requests]
        if not any(found):
            return
        # A decode graph needs drafts from all requests or from none, so those without a match get filler.
        for request, drafts in zip(requests, found, strict=True):
            request.drafts_are_filler = not drafts
            _offer(request, drafts or [request.tokens[-1]] * self.num_drafts, self.capacity)

    def _look_up(self, request: Request) -> list[int]:
        if request not in self.indices:
            self.indices[request] = _NgramIndex(self.sizes)
        start = self.indices[request].find_ending(request.tokens)
        if start is None:
            return []
        following = request.tokens[start : start + self.num_drafts]
        return (following * self.num_drafts)[: self.num_drafts]  # repeat a short match to fill the drafts


class _NgramIndex:
    """One request's n-grams, each with the position after its latest occurrence. A token is indexed once."""

    def __init__(self, sizes: range) -> None:
        self.sizes = sizes
        self.following: dict[tuple[int, ...], int] = {}
        self.num_indexed = 0

    def find_ending(self, tokens: list[int]) -> int | None:
        """Return the position after the latest earlier occurrence of the last n tokens.

        The largest n wins.
        """
        for end in range(self.num_indexed, len(tokens)):
            for size in self.sizes:
                if size <= end:
                    self.following[tuple(tokens[end - size : end])] = end
        self.num_indexed = len(tokens)

        for size in reversed(self.sizes):
            ending = tuple(tokens[-size:])
            if ending in self.following:
                return self.following[ending]
        return None


# Drafts from a draft head: planned beside the scheduler, and run on every rank


class HeadProposer(Proposer):
    """Plans a draft head's passes, one for each draft.

    The first pass covers the step's own rows, to fill the head's cache. It pairs the hidden state at each
    position with the token at the next position. Each later pass has one row for each request, whose input is
    the draft from the previous pass.
    """

    def __init__(self, num_drafts: int, capacity: Capacity, executor: Any) -> None:
        self.num_drafts = num_drafts
        self.capacity = capacity
        self.executor = executor
        self.uncollected: Step | None = None
        # Where each request's drafts will be on the device, by its place in the step.
        self.pending = [
            [pending_token(index * num_drafts + draft) for draft in range(num_drafts)]
            for index in range(capacity.max_num_seqs)
        ]

    def _propose(self, step: Step) -> None:
        self.executor.draft(list(map(self._passes, step.chunks_by_group, step.plans)))
        self.uncollected = step
        for chunks in step.chunks_by_group:
            for chunk, drafts in zip(chunks, self.pending, strict=False):
                if _wants_drafts(chunk):
                    _offer(chunk.request, drafts, self.capacity)

    def collect(self) -> None:
        if self.uncollected is None:
            return
        drafts_by_group = self.executor.collect_drafts()
        for chunks, drafts in zip(self.uncollected.chunks_by_group, drafts_by_group, strict=True):
            for index, chunk in enumerate(chunks):
                first = index * self.num_drafts
                chunk.request.drafts = drafts[first : first + len(chunk.request.drafts)]
        self.uncollected = None

    def _passes(self, chunks: list[Chunk], plan: Plan) -> list[Plan]:
        first = Plan([], plan.context_lens, plan.query_lens, plan.block_table, rope_offsets=plan.rope_offsets)
        for request, start, end, *_ in chunks:
            following = request.tokens[start + 1 : end + 1]  # shorter than the chunk if drafts were rejected
            first.logits_indices.append(len(first.token_ids) + max(len(following) - 1, 0))
            first.token_ids += following + [0] * (end - start - len(following))
        return [first, *(self._later_pass(chunks, first, ahead) for ahead in range(self.num_drafts - 1))]

    def _later_pass(self, chunks: list[Chunk], first: Plan, ahead: int) -> Plan:
        positions = [chunk.request.num_computed + ahead for chunk in chunks]
        block_table = first.block_table
        max_len = self.capacity.max_model_len
        idle = [
            row for row, chunk in enumerate(chunks) if not _wants_drafts(chunk) or positions[row] >= max_len
        ]
        if idle:  # they run as padding
            block_table = block_table.copy()
            for row in idle:
                positions[row] = 0
                block_table[row] = SCRATCH
        return Plan(
            token_ids=[0] * len(chunks),  # the real ones never leave the device
            context_lens=positions,
            query_lens=[1] * len(chunks),
            block_table=block_table,
            rope_offsets=None if first.rope_offsets is None else first.rope_offsets[first.logits_indices],
        )


class Drafter:
    """Runs a draft head's passes without returning to the host. After a decode graph, they are one graph."""

    def __init__(self, head: DraftHead, num_drafts: int, inputs: InputBuffer, device: Device) -> None:
        self.head = head
        self.num_drafts = num_drafts
        self.inputs = inputs
        self.device = device
        self.graphs: dict[GraphKey, FullGraph] = {}  # by the key of the model's graph

    def follow(self, key: GraphKey, states: Tensor) -> None:
        """Remember the model's graph key, and the states [T, H] that its step produced for the head."""
        self.key = key
        self.states = states

    def run(self, passes: Sequence[Plan]) -> None:
        """Run the passes.

        Like samples, the drafts stay on the device for the next step, and the host gets a copy.
        """
        shape = self.key.shape
        if self.key in self.graphs:
            outputs = self.graphs[self.key].replay(*self._upload(passes, FULL, shape))
        else:
            outputs = self._forward(self.states, *self._upload(passes, EAGER, shape))
        num_requests = len(passes[0].query_lens)
        drafts = outputs["drafts"][:num_requests].flatten()
        self.inputs.keep_samples(drafts)
        self.download = self.device.download([drafts])

    def wait(self) -> list[int]:
        """Wait for the drafts and return them, request after request."""
        (drafts,) = self.download.wait()
        return drafts

    def capture(self, model_graphs: GraphRunner) -> None:
        for key, graph in reversed(model_graphs.graphs.items()):  # largest first
            if isinstance(graph, FullGraph) and key.shape.is_uniform:
                batches = self._upload([Plan.empty()] * self.num_drafts, FULL, key.shape)
                forward = partial(self._forward, graph.outputs["draft_states"])
                try:
                    self.graphs[key] = FullGraph(graph.pool, forward, batches, [self.head.layer.mixer.core])
                except CannotCapture as error:  # the head may call an operator that the model does not
                    logger.warning("%s, so the draft head runs eagerly", error)
                    return

    def _upload(self, passes: Sequence[Plan], mode: str, shape: BatchShape) -> list[Batch]:
        # A full graph of a mixed batch may count more requests than tokens.
        later = GraphKey(mode, BatchShape.uniform(min(shape.num_requests, shape.num_tokens), query_len=1))
        return self.inputs.upload(passes, [GraphKey(mode, shape)] + [later] * (len(passes) - 1))

    def _forward(self, states: Tensor, first: Batch, *later: Batch) -> Outputs:
        token_ids = first.on_device.token_ids
        hidden, states = self.head(token_ids, states[: len(token_ids)], first)
        last_rows = first.on_device.logits_indices[: len(first.kv_lens)]
        states = states.index_select(0, last_rows)
        drafts = [self.head.propose(hidden.index_select(0, last_rows))]
        for batch in later:
            hidden, states = self.head(drafts[-1], states, batch)
            drafts.append(self.head.propose(hidden))
        return {"drafts": torch.stack(drafts, dim=1)}
