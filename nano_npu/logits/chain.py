"""Runs the logits processors over a batch, so that one that fails ends only the request that it failed on."""

import logging
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nano_npu.device import Device
from nano_npu.logits.grammar import Grammar
from nano_npu.logits.processors import LogitsProcessor, SparseProcessor
from nano_npu.plan import ProcessorInput
from nano_npu.request import SamplingParams
from nano_npu.text.grammars import BREAKDOWN

logger = logging.getLogger(__name__)

_OWN_REFERENCES = 2  # to a view's list: the view's, and the argument of `getrefcount`


class _View:
    """The list in which processors get one row's output. Each step changes only its end, to save a copy."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.num_committed = 0
        self.num_drafts = 0

    def show(self, output: list[int], drafts: list[int]) -> list[int]:
        """A list that a processor has kept, or has cut or extended, is left to it."""
        is_kept = sys.getrefcount(self.tokens) > _OWN_REFERENCES
        if is_kept or len(self.tokens) != self.num_committed + self.num_drafts:
            self.tokens = output + drafts
        else:
            self.tokens[self.num_committed :] = output[self.num_committed :] + drafts
        self.num_committed = len(output)
        self.num_drafts = len(drafts)
        return self.tokens


class _Member:
    """What a rank remembers of a request that has processors."""

    def __init__(self, request_id: int, params: SamplingParams, prompt: list[int]) -> None:
        self.request_id = request_id
        self.params = params
        self.prompt = prompt
        self.states: dict[int, Any] = {}  # by processor
        self.output: list[int] = []
        self.views: list[_View] = []  # the i-th shows the output and i drafts

    def outputs(self, drafts: list[int]) -> list[list[int]]:
        """The output before each of the step's samples."""
        while len(self.views) <= len(drafts):
            self.views.append(_View())
        return [self.views[count].show(self.output, drafts[:count]) for count in range(len(drafts) + 1)]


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
        for index, rows in sorted(rows_by_processor.items()):
            processor = self.processors[index]
            if isinstance(processor, SparseProcessor):  # no request can make it raise
                processor.apply_to_rows(logits, [row.sample for row in rows], *self._arguments(index, rows))
            else:
                self._apply_safely(index, logits, rows, errors)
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
        """The processor gets a copy of its rows, so that it can be tried again if it fails halfway."""
        processor = self.processors[index]
        samples = self.device.upload(np.array([row.sample for row in rows]))
        given = logits.index_select(0, samples)
        # A user's code may raise anything. In ours, any other error is a signal handler's, say: it leaves
        # the states half changed, so it must stop the engine.
        request_errors = ValueError if isinstance(processor, Grammar) else Exception
        try:
            result = processor.apply(given, *self._arguments(index, rows))
            _check_result(result, given)
        except request_errors as error:
            if len(rows) == 1:
                errors[rows[0].sample] = _report_failure(processor, rows[0].member.request_id, error)
                return
            for row in rows:  # find the rows at fault; one that follows a rejected draft will fail nothing
                self._apply_safely(index, logits, [row], errors)
        else:
            logits.index_copy_(0, samples, result)

    def _arguments(self, index: int, rows: list[_Row]) -> tuple[list[Any], list[list[int]]]:
        """A processor's `states` and `outputs`."""
        return [self._state(index, row.member) for row in rows], [row.output for row in rows]

    def _state(self, index: int, member: _Member) -> Any:
        if index not in member.states:
            member.states[index] = self.processors[index].join(member.params, member.prompt)
        return member.states[index]


def _check_result(result: Any, given: Tensor) -> None:
    if not isinstance(result, Tensor):
        raise TypeError(f"apply must return the logits, not {result!r:.80}")
    if (result.shape, result.dtype, result.device) != (given.shape, given.dtype, given.device):
        raise TypeError("apply must return logits of the shape, dtype and device that it was given")


def _report_failure(processor: LogitsProcessor, request_id: int, error: Exception) -> str:
    """Log it, and return what the request is told."""
    if BREAKDOWN not in str(error):  # that one is the request's own fault
        logger.error("a logits processor failed for request %d", request_id, exc_info=error)
    return f"the logits processor {type(processor).__name__} failed: {error!r}"
