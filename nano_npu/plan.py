"""The inputs and results of a step. A plan is plain host data, the same on every rank of an attention group.

A step's tokens form one flat batch of T rows, request after request. B is the number of requests. S is the
number of samples: the rows from which a next token is chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nano_npu.request import Image, Logprobs, Request

# How a batch runs. `graph_runner.py` explains the two kinds of graph.
EAGER = "eager"
PIECEWISE = "piecewise"
FULL = "full"


def pending_token(sample_index: int) -> int:
    """Return a placeholder for a sample or draft of the last step that is still on the device.

    The placeholder is negative, which no token id is. `InputBuffer.keep_samples` stores the real token, and
    `InputBuffer.token_ids` reads it. It is always from the last step, because only one step is in flight
    while the next is planned.
    """
    return ~sample_index


@dataclass(slots=True)
class Chunk:
    """A request's tokens from `start` to `end`, in one step. Prefill, decode and drafts all use chunks."""

    request: Request
    start: int
    end: int
    token_ids: list[int]  # some may be a `pending_token`
    # Its indices among the step's samples. A chunk inside a prompt has none. Any other chunk has one, plus
    # one for each draft.
    samples: range
    state_slots: tuple[int, list[int]] | None  # recurrent state: the slot to read, the slots to write


class PromptLogprobsSpec(NamedTuple):
    """Prompt tokens whose log-probabilities are wanted."""

    request_id: int
    first_row: int
    token_ids: list[int]  # the token that follows each row
    num_top: int


class ImageRows(NamedTuple):
    """The part of an image that falls in a step: its tokens `first` to `last`, from batch row `row`."""

    image: Image
    first: int
    last: int
    row: int


@dataclass
class Plan:
    """One attention group's step."""

    token_ids: list[int]  # [T]; some may be a `pending_token`
    context_lens: list[int]  # [B] the number of tokens that each request already has in the cache
    query_lens: list[int]  # [B] each request's rows in this step
    block_table: np.ndarray  # [B, blocks of the longest request]
    logits_indices: list[int] = field(default_factory=list)  # [S] the rows to sample from

    # Most steps leave the rest empty.
    prompt_logprobs_specs: list[PromptLogprobsSpec] = field(default_factory=list)
    state_reads: list[int] = field(default_factory=list)  # [B] the slot that a request's state comes from
    state_writes: list[int] = field(default_factory=list)  # [T] the slot for the state after each token
    images: list[ImageRows] = field(default_factory=list)
    rope_offsets: np.ndarray | None = None  # [T, 3]; see `Prompt`
    dirty_blocks: list[int] = field(default_factory=list)  # blocks to fill with zeros first
    # For a draft head: the token after each chunk that ends inside its prompt, by the chunk's last row.
    next_tokens: dict[int, int] = field(default_factory=dict)

    @classmethod
    def empty(cls) -> "Plan":
        return cls([], [], [], np.zeros((0, 0), np.int32))


class Step(NamedTuple):
    """Each attention group's chunks, and the plan that was made from them."""

    chunks_by_group: list[list[Chunk]]
    plans: list[Plan]


class Result(NamedTuple):
    """The result of one attention group's step."""

    token_ids: list[int]  # [S]
    errors: dict[int, Exception]  # by sample
    logprobs: dict[int, Logprobs]  # by sample
    prompt_logprobs: dict[int, list[Logprobs]]  # by request id
    failed: dict[int, Exception]  # by chunk index, for chunks whose hidden states are not finite


class BatchShape(NamedTuple):
    """The size of a batch.

    A batch is *uniform* if every request has one row, or if every request has one row plus all its drafts.
    Any other batch is *mixed*.
    """

    num_tokens: int
    num_requests: int
    query_len: int  # of each request in a uniform batch; 0 in a mixed one
    has_images: bool = False

    @classmethod
    def uniform(cls, num_requests: int, query_len: int) -> "BatchShape":
        return cls(num_requests * query_len, num_requests, query_len)

    @classmethod
    def mixed(cls, num_tokens: int, num_requests: int) -> "BatchShape":
        return cls(num_tokens, num_requests, query_len=0)

    @classmethod
    def covering(cls, plans: Sequence[Plan], num_drafts: int) -> "BatchShape":
        """Return the smallest shape that holds each plan.

        All attention groups use it, to stay in lockstep.
        """
        num_tokens = max(len(plan.token_ids) for plan in plans)
        num_requests = max(len(plan.query_lens) for plan in plans)
        has_images = any(plan.images for plan in plans)
        query_lens = set().union(*(plan.query_lens for plan in plans))
        is_uniform = query_lens in ({1}, {1 + num_drafts})
        return cls(num_tokens, num_requests, query_lens.pop() if is_uniform else 0, has_images)

    @property
    def is_uniform(self) -> bool:
        return self.query_len > 0


class GraphKey(NamedTuple):
    """How a batch runs, and the shape that it is padded to."""

    mode: str  # EAGER, PIECEWISE or FULL
    shape: BatchShape

    @property
    def is_graph(self) -> bool:
        return self.mode != EAGER


def make_plan(chunks: list[Chunk], block_table: np.ndarray, dirty_blocks: list[int]) -> Plan:
    """Lay the chunks out as one flat batch. This changes nothing: the scheduler has made every decision."""
    table_rows = [chunk.request.table_row for chunk in chunks]
    table_width = max([chunk.request.num_blocks for chunk in chunks], default=0)
    plan = Plan(
        token_ids=[],
        context_lens=[chunk.start for chunk in chunks],
        query_lens=[chunk.end - chunk.start for chunk in chunks],
        block_table=block_table[table_rows, :table_width],
        dirty_blocks=dirty_blocks,
    )
    for chunk in chunks:
        request = chunk.request
        first_row = len(plan.token_ids)
        plan.token_ids += chunk.token_ids
        if request.params.prompt_logprobs is not None:
            _add_prompt_logprobs(plan, chunk, first_row)
        if request.prompt.images:
            _add_images(plan, chunk, first_row)
        if chunk.state_slots:
            read, writes = chunk.state_slots
            plan.state_reads.append(read)
            plan.state_writes += writes

    if chunks and chunks[-1].samples.stop == len(plan.token_ids):  # in a decode, every row is sampled
        plan.logits_indices += range(len(plan.token_ids))
        return plan
    for chunk, end_row in zip(chunks, accumulate(plan.query_lens), strict=True):
        plan.logits_indices += range(end_row - len(chunk.samples), end_row)  # the chunk's last rows
        if not chunk.samples:
            plan.next_tokens[end_row - 1] = chunk.request.tokens[chunk.end]
    return plan


def _add_prompt_logprobs(plan: Plan, chunk: Chunk, first_row: int) -> None:
    request = chunk.request
    start = max(chunk.start, len(request.prompt_logprobs) - 1)  # after a preemption, some are known
    following = request.prompt.token_ids[start + 1 : chunk.end + 1]
    if following:
        row = first_row + start - chunk.start
        num_top = request.params.prompt_logprobs or 0
        plan.prompt_logprobs_specs.append(PromptLogprobsSpec(request.id, row, following, num_top))


def _add_images(plan: Plan, chunk: Chunk, first_row: int) -> None:
    prompt = chunk.request.prompt
    for image in prompt.images:
        start = max(chunk.start, image.start)
        end = min(chunk.end, image.start + image.num_tokens)
        if start < end:
            row = first_row + start - chunk.start
            plan.images.append(ImageRows(image, start - image.start, end - image.start, row))

    if prompt.rope_offsets is not None:
        if plan.rope_offsets is None:
            plan.rope_offsets = np.zeros((sum(plan.query_lens), 3), np.int32)
        offsets = prompt.rope_offsets.take(range(chunk.start, chunk.end), axis=0, mode="clip")
        plan.rope_offsets[first_row : first_row + len(offsets)] = offsets
