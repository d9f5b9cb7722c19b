"""Runs the logits processors over a batch, so that one that fails ends only the request that it failed on."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nano_npu.device import Device
from nano_npu.logits.processors import LogitsProcessor, SparseProcessor
from nano_npu.plan import ProcessorInput
from nano_npu.request import SamplingParams
from nano_npu.text.grammars import BREAKDOWN

logger = logging.getLogger(__name__)


class _Member:
    """What a rank remembers of a request that has processors."""

    def __init__(self, request_id: int, params: SamplingParams, prompt: list[int]) -> None:
        self.request_id = request_id
        self.params = params
        self.prompt = prompt
        self.states: dict[int, Any] = {}  # by processor
        self.output: list[int] = []
        self.views: list[list[int]] = []  # the i-th is the output and i drafts, as processors get it
        self.view_lens: list[int] = []  # how much of each is committed output

    def outputs(self, drafts: list[int]) -> list[list[int]]:
        """The output before each of the step's samples. The lists are kept, and only their ends change."""
        while len(self.views) <= len(drafts):
            self.views.append([])
            self.view_lens.append(0)
        for num_drafts in range(len(drafts) + 1):
            start = self.view_lens[num_drafts]
            self.views[num_drafts][start:] = self.output[start:] + drafts[:num_drafts]
            self.view_lens[num_drafts] = len(self.output)
        return self.views[: len(drafts) + 1]


class _Row(NamedTuple):
    """One row of logits that a processor gets."""

    sample: int
    member: _Member
    output: list[int]


class ProcessorChain:
    """A rank's processors, in the order in which they run, and what each keeps for each request."""

    def __init__(self, device: Device, processors: Sequence[LogitsProcessor]) -> None:
        self.device = device
        self.processors = processors
        self.members: dict[int, _Member] = {}  # by request id

    def apply(self, logits: Tensor, inputs: list[ProcessorInput]) -> dict[int, str]:
        """Change `logits` in place. Returns what went wrong, by sample."""
        rows_by_processor: dict[int, list[_Row]] = {}
        for news in inputs:
            member = self._updated_member(news)
            outputs = enumerate(member.outputs(news.drafts), start=news.first_sample)
            rows = [_Row(sample, member, output) for sample, output in outputs]
            for index in news.processors:
                rows_by_processor.setdefault(index, []).extend(rows)

        errors: dict[int, str] = {}
        for index in sorted(rows_by_processor):
            self._apply_safely(index, logits, rows_by_processor[index], errors)
        return errors

    def forget(self, request_id: int) -> None:
        if request_id not in self.members:
            return
        for index, state in self.members.pop(request_id).states.items():
            try:
                self.processors[index].leave(state)
            except Exception:
                logger.exception("a logits processor failed as request %d left", request_id)

    def _updated_member(self, news: ProcessorInput) -> _Member:
        if news.params is not None:
            self.members[news.request_id] = _Member(news.request_id, news.params, news.new_tokens)
        else:
            self.members[news.request_id].output += news.new_tokens
        return self.members[news.request_id]

    def _apply_safely(self, index: int, logits: Tensor, rows: list[_Row], errors: dict[int, str]) -> None:
        try:
            self._apply(index, logits, rows)
        except Exception as error:  # a user's code may raise anything
            if len(rows) > 1:  # find the rows at fault; one that follows a rejected draft will fail nothing
                for row in rows:
                    self._apply_safely(index, logits, [row], errors)
                return
            (row,) = rows
            if BREAKDOWN not in str(error):  # that one is the request's own fault
                logger.exception("a logits processor failed for request %d", row.member.request_id)
            name = type(self.processors[index]).__name__
            errors[row.sample] = f"the logits processor {name} failed: {error!r}"

    def _apply(self, index: int, logits: Tensor, rows: list[_Row]) -> None:
        processor = self.processors[index]
        samples = [row.sample for row in rows]
        states = [self._state(index, row.member) for row in rows]
        outputs = [row.output for row in rows]
        if isinstance(processor, SparseProcessor):
            processor.apply_to_rows(logits, samples, states, outputs)
            return
        # It gets a copy, so that it can be tried again if it fails halfway.
        indices = self.device.upload(np.array(samples))
        logits.index_copy_(0, indices, processor.apply(logits.index_select(0, indices), states, outputs))

    def _state(self, index: int, member: _Member) -> Any:
        if index not in member.states:
            member.states[index] = self.processors[index].join(member.params, member.prompt)
        return member.states[index]
