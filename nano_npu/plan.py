"""What the scheduler asks of a step and what comes back: plain host data, the same on every rank.

A step's tokens lie in one flat batch of T rows, request after request. B counts the requests,
and S the draws: the rows from which a next token is sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nano_npu.request import Image, Logprobs, SamplingParams

# Padding writes to block 0 and state slot 0, which no request reads. Ascend's scatter takes no -1.
SCRATCH = 0
# State slot 1 is never written, so a request at position 0 reads zeros from it.
ZERO_STATE = 1

Filter = tuple[float, int, float, float]  # temperature, top_k, top_p, min_p


class Capacity(NamedTuple):
    """What one attention group has room for, settled at start-up."""

    max_model_len: int
    max_num_seqs: int
    max_num_tokens: int  # in one step
    num_blocks: int  # without the scratch block
    num_snapshots: int | None  # of recurrent state; None for a model that has none


class ProcessorInput(NamedTuple):
    """A request as its logits processors see it."""

    request_id: int
    first_sample: int
    processors: tuple[int, ...]
    params: SamplingParams
    prompt: list[int]  # empty after its first draw
    outputs: list[list[int]]  # the output so far, for each of its draws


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
class SamplingBatch:
    """How to sample. The dicts are keyed by draw, and empty unless a request asks."""

    filters: list[Filter] = field(default_factory=list)
    seeds: dict[int, int] = field(default_factory=dict)
    num_logprobs: dict[int, int] = field(default_factory=dict)
    processor_inputs: list[ProcessorInput] = field(default_factory=list)


@dataclass
class Plan:
    """One attention group's step."""

    token_ids: list[int]  # [T]; ~i stands for draw i of the step before, which is still on the device
    context_lens: list[int]  # [B] the position of each request's first row
    query_lens: list[int]  # [B] its number of rows
    block_table: np.ndarray  # [B, blocks of the longest request]
    logits_indices: list[int] = field(default_factory=list)  # [S]
    sampling: SamplingBatch = field(default_factory=SamplingBatch)
    prompt_logprobs_specs: list[PromptLogprobsSpec] = field(default_factory=list)
    state_reads: list[int] = field(default_factory=list)  # [B] the slot that a request's state comes from
    state_writes: list[int] = field(default_factory=list)  # [T] the slot for the state after each token
    images: list[ImageRows] = field(default_factory=list)
    rope_offsets: np.ndarray | None = None  # [T, 3]

    @classmethod
    def empty(cls) -> "Plan":
        return cls([], [], [], np.zeros((0, 0), np.int32))


class BatchShape(NamedTuple):
    """The size of a batch, padding included. Attention groups keep step by sharing one."""

    num_tokens: int
    num_requests: int
    query_len: int  # the tokens of each request in a uniform decode batch; 0 in a mixed batch
    has_images: bool = False

    @classmethod
    def covering(cls, plans: Sequence[Plan], num_drafts: int) -> "BatchShape":
        num_tokens = max(len(plan.token_ids) for plan in plans)
        has_images = any(plan.images for plan in plans)
        lengths = set().union(*(plan.query_lens for plan in plans))
        if lengths in ({1}, {1 + num_drafts}):
            (query_len,) = lengths
            return cls(num_tokens, num_tokens // query_len, query_len, has_images)
        return cls(num_tokens, max(len(plan.query_lens) for plan in plans), 0, has_images)


class Result(NamedTuple):
    """One attention group's answer to a plan. `errors` and `logprobs` are keyed by draw."""

    token_ids: list[int]  # [S]
    errors: dict[int, str]
    logprobs: dict[int, Logprobs]
    prompt_logprobs: dict[int, list[Logprobs]]  # by request id
