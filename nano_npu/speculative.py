"""Speculative decoding: where draft tokens come from, either n-gram lookup or a draft head.

An ordinary step verifies the drafts; see `Scheduler._accept`.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from nano_npu.batch import Batch, InputBuffer
from nano_npu.config import EngineConfig, SpeculativeConfig
from nano_npu.device import CannotCapture
from nano_npu.graph_runner import FullGraph, GraphRunner, Outputs
from nano_npu.kv_cache import Capacity
from nano_npu.models.base import DraftHead
from nano_npu.plan import EAGER, FULL, BatchShape, GraphKey, Plan, Result, Step, pending_token
from nano_npu.request import Request

logger = logging.getLogger(__name__)


CollectDrafts = Callable[[], list[list[int]]]  # waits for a draft head, and returns each group's drafts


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


def make_proposer(config: EngineConfig, capacity: Capacity, collect_drafts: CollectDrafts) -> Proposer | None:
    if config.has_draft_head:
        return HeadProposer(config.num_drafts, capacity, collect_drafts)
    if config.speculative_config:
        return NgramProposer(config.speculative_config, capacity)
    return None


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
            chunk.request
            for chunks in step.chunks_by_group
            for chunk in chunks
            if chunk.samples and not chunk.request.finished
        ]
        found = [self._look_up(request) for request in requests]
        if not any(found):
            return
        # A decode graph needs drafts from all requests or from none, so those without a match get filler.
        for request, drafts in zip(requests, found, strict=True):
            request.drafts_are_filler = not drafts
            room = self.capacity.max_model_len - len(request.tokens)
            request.drafts = (drafts or [request.tokens[-1]] * self.num_drafts)[:room]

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
    """Gives the requests the drafts that each rank's `Drafter` is already making."""

    def __init__(self, num_drafts: int, capacity: Capacity, collect_drafts: CollectDrafts) -> None:
        self.num_drafts = num_drafts
        self.capacity = capacity
        self.collect_drafts = collect_drafts
        self.uncollected: Step | None = None
        # Where each request's drafts will be on the device, by its index in the step.
        self.pending = [
            [pending_token(index * num_drafts + draft) for draft in range(num_drafts)]
            for index in range(capacity.max_num_seqs)
        ]

    def _propose(self, step: Step) -> None:
        self.uncollected = step
        for chunks in step.chunks_by_group:
            for chunk, drafts in zip(chunks, self.pending, strict=False):
                if chunk.samples:
                    chunk.request.drafts = drafts[: self.capacity.max_model_len - len(chunk.request.tokens)]

    def collect(self) -> None:
        if self.uncollected is None:
            return
        for chunks, drafts in zip(self.uncollected.chunks_by_group, self.collect_drafts(), strict=True):
            for index, chunk in enumerate(chunks):
                first = index * self.num_drafts
                chunk.request.drafts = drafts[first : first + len(chunk.request.drafts)]
        self.uncollected = None


class Drafter:
    """Runs a draft head on one rank. After a decode graph, all the head's passes are one graph.

    The head starts as soon as the step's samples reach this rank. It does not wait for the scheduler, so the
    device drafts while the host commits the step and plans the next one.

    The first pass covers the step's own rows, to fill the head's KV cache. The later passes continue each
    request after its last accepted token. Attention needs those lengths as host values, so acceptance is
    decided on the host, with a few array operations.
    """

    def __init__(self, head: DraftHead, num_drafts: int, inputs: InputBuffer, max_model_len: int) -> None:
        self.head = head
        self.later_lens = head.later_passes(num_drafts)
        self.inputs = inputs
        self.max_model_len = max_model_len
        self.graphs: dict[GraphKey, FullGraph] = {}  # by the key of the model's graph
        self.drafts: list[int] = []  # the latest that have reached the host

    def follow(self, batch: Batch, states: Tensor) -> None:
        """Remember what the head needs of the model's batch, and the states [T, H] that its step produced."""
        self.key = batch.step  # not the batch itself, which would keep its image features on the device
        self.on_host = batch.on_host
        self.states = states

    def run(self, plan: Plan, wait_for_result: Callable[[], Result]) -> Result:
        """Wait for the step's result, start the head, and return the result."""
        planner = HeadPlanner(plan, self.on_host, self.drafts)
        result = wait_for_result()
        passes = planner.passes(result.token_ids, self.later_lens, self.max_model_len)

        if self.key in self.graphs:
            outputs = self.graphs[self.key].replay(*self._upload(passes, FULL, self.key.shape))
        else:
            outputs = self._forward(self.states, *self._upload(passes, EAGER, self.key.shape))
        # Like samples, the drafts stay on the device for the next step, and the host gets a copy.
        drafts = outputs["drafts"][: len(plan.query_lens)].flatten()
        self.inputs.keep_samples(drafts)
        self.download = self.inputs.device.download([drafts])
        return result

    def wait(self) -> list[int]:
        """Return the drafts, request after request."""
        (self.drafts,) = self.download.wait()
        return self.drafts

    def capture(self, model_graphs: GraphRunner) -> None:
        head = self.head
        first_attending = 0 if head.first_pass_attends else 1
        for key, graph in reversed(model_graphs.graphs.items()):  # largest first
            if isinstance(graph, FullGraph) and key.shape.is_uniform:
                self.inputs.upload(Plan.empty(), key)  # for the address of its block table
                batches = self._upload([Plan.empty()] * (1 + len(self.later_lens)), FULL, key.shape)
                forward = partial(self._forward, graph.outputs["draft_states"])
                try:
                    self.graphs[key] = FullGraph(
                        graph.pool, forward, batches, head.cached_layers, first_attending
                    )
                except CannotCapture as error:  # the head may call an operator that the model does not
                    logger.warning("%s, so the draft head runs eagerly", error)
                    return

    def _upload(self, passes: Sequence[Plan], mode: str, shape: BatchShape) -> list[Batch]:
        # A full graph of a mixed batch may count more requests than tokens.
        num_requests = min(shape.num_requests, shape.num_tokens)
        shapes = [shape, *(BatchShape.uniform(num_requests, length) for length in self.later_lens)]
        return self.inputs.upload_passes(passes, [GraphKey(mode, each) for each in shapes])

    def _forward(self, states: Tensor, first: Batch, *later: Batch) -> Outputs:
        return {"drafts": self.head.draft(states[: len(first.on_host.token_ids)], first, *later)}


class HeadPlanner:
    """Plans a draft head's passes after one step of the model. See `DraftHead.draft`.

    The constructor does all that needs no samples, since it runs while the device is still busy. `host` is
    the step's `Batch.on_host`, which already has the plan's lists as arrays.
    """

    def __init__(self, plan: Plan, host: Any, drafts: list[int]) -> None:
        num_requests = len(plan.query_lens)
        self.sampled_rows = host.logits_indices[: len(plan.logits_indices)]
        ends = host.query_ends[:num_requests]
        self.starts = ends - host.query_lens[:num_requests]
        self.position_offsets = host.kv_lens[:num_requests] - ends  # from a row to its position

        # The token after each row, if all the drafts are accepted.
        following = np.roll(host.token_ids[: len(plan.token_ids)], -1)
        is_pending = following < 0
        following[is_pending] = np.array(drafts, int)[~following[is_pending]]
        following[list(plan.next_tokens)] = list(plan.next_tokens.values())
        self.first: Any = replace(plan, token_ids=following.copy())
        following[ends - 1] = -1  # no draft follows a request's last row, so no token can match
        self.following = following

    def passes(self, samples: list[int], later_lens: list[int], max_model_len: int) -> list[Plan]:
        first = self.first
        first.token_ids[self.sampled_rows] = samples
        # A request's last accepted row is its first whose sample is not the next draft.
        (candidates,) = np.nonzero(first.token_ids != self.following)
        last_rows = candidates[candidates.searchsorted(self.starts)]
        first.logits_indices = last_rows
        passes = [first]

        positions = last_rows + self.position_offsets + 1
        for length in later_lens:
            # A request that does not fit writes to the scratch block, and gets poor drafts.
            fits = positions + length <= max_model_len
            later = Plan(
                token_ids=np.zeros(length * len(fits), int),  # type: ignore[arg-type]  # they are on the device
                context_lens=positions * fits,
                query_lens=[length] * len(fits),
                block_table=first.block_table * fits[:, None],  # block 0 is the scratch block
            )
            if length > max_model_len:  # no request fits, and the table is too narrow for this many rows
                later.block_table = np.zeros((len(fits), length), int)
            if first.rope_offsets is not None:
                later.rope_offsets = first.rope_offsets[last_rows].repeat(length, axis=0)
            passes.append(later)
            positions += length
        return passes
