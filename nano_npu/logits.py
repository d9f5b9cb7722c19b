"""Logits processors: the interface, the built-in processors, and the chain that runs them on a batch.

If a processor raises an error, only the request that caused it fails.
"""

import logging
import sys
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nano_npu.config import MAX_DRAFTS, import_class
from nano_npu.device import Device
from nano_npu.model_config import ModelConfig
from nano_npu.request import Request, RequestError, SamplingParams

logger = logging.getLogger(__name__)

_OWN_REFERENCES = 2  # references to a `_View`'s list: the view's own, and the argument of `getrefcount`


class ProcessorInput(NamedTuple):
    """What has changed about a request, for its logits processors. Each rank remembers the rest."""

    request_id: int
    first_sample: int
    processors: tuple[int, ...]
    params: SamplingParams | None  # only the first time
    new_tokens: list[int]  # the first time, the prompt
    drafts: list[int]  # each draft adds one sample

    @classmethod
    def take_from(cls, request: Request, samples: range) -> "ProcessorInput":
        params = request.params if request.num_processed == 0 else None
        new_tokens = request.tokens[request.num_processed :]
        request.num_processed = len(request.tokens)
        drafts = request.drafts[: len(samples) - 1]
        return cls(request.id, samples.start, request.processors, params, new_tokens, drafts)


class LogitsProcessor:
    """Changes the logits of the requests that need it, all in one call.

    Every rank has its own instance, so it must be deterministic.
    """

    # The errors that fail only the request. Any other error stops the engine.
    request_errors: type[Exception] = Exception

    def __init__(self, config: ModelConfig, device: Device) -> None:
        self.config = config
        self.device = device

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        """Return whether a request needs this processor. Raise ValueError to reject its arguments."""
        return True

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> Any:
        """Return a request's state, before its first token is sampled. The state survives preemption."""
        return params

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        """Return `logits` (float32 [rows, vocabulary]), changed in place or not.

        Row i belongs to `states[i]` and follows the tokens `outputs[i]`. With speculation a request has
        several rows, and the outputs of the later ones end in drafts that may yet be rejected.
        Do not change the lists. Keeping one costs a copy of the output in the next step.
        """
        raise NotImplementedError

    def leave(self, state: Any) -> None:
        """Release a request's state. The request has finished or was aborted."""


class SparseProcessor(LogitsProcessor):
    """A built-in processor. It touches only a few tokens of a row, so it needs no copy of the logits."""

    def apply_to_rows(
        self, logits: Tensor, rows: list[int], states: list[Any], outputs: list[list[int]]
    ) -> None:
        """Like `apply`, but in place, for these rows of the whole batch's logits."""
        raise NotImplementedError

    def _flat_indices(self, logits: Tensor, rows: list[int], token_ids: Sequence[Any]) -> Tensor:
        """Return the indices of each row's `token_ids` in the flattened logits, with one upload."""
        vocab_size = logits.shape[1]
        parts = [
            np.asarray(ids, np.int64) + row * vocab_size for row, ids in zip(rows, token_ids, strict=True)
        ]
        return self.device.upload(np.concatenate(parts))

    def _write(self, logits: Tensor, indices: Tensor, values: Tensor) -> None:
        """Set the flattened logits at `indices`. On a card, torch's `scatter_` would copy all the logits."""
        self.device.ops.npu_scatter_nd_update_(logits.view(-1), indices[:, None], values)


class _SeenTokens:
    """The distinct tokens that one request is penalised for. It is updated as the output grows."""

    def __init__(self, params: SamplingParams, prompt_token_ids: list[int]) -> None:
        self.params = params
        in_prompt = set(prompt_token_ids) if params.repetition_penalty != 1 else set()
        self.token_ids = array("q", in_prompt)  # the output's tokens are appended as they first appear
        self.deductions = array("f", [0] * len(in_prompt))  # for frequency and presence
        self.places = {token: place for place, token in enumerate(self.token_ids)}
        self.num_in_prompt = len(in_prompt)
        self.output: list[int] = []
        self.counts: Counter[int] = Counter()  # in the output

    def follow(self, output: list[int]) -> None:
        """Count the new tokens of `output`, after removing any rejected drafts from the counts."""
        start = max(min(len(self.output), len(output)) - MAX_DRAFTS, 0)
        while self.output[start:] != output[start : len(self.output)]:
            self._count(self.output.pop(), -1)
        for token in output[len(self.output) :]:
            self.output.append(token)
            self._count(token, +1)

    def _count(self, token: int, change: int) -> None:
        if token not in self.places:
            self.places[token] = len(self.token_ids)
            self.token_ids.append(token)
            self.deductions.append(0)
        self.counts[token] += change
        count = self.counts[token]
        place = self.places[token]
        if count > 0:
            self.deductions[place] = self.params.frequency_penalty * count + self.params.presence_penalty
        elif place < self.num_in_prompt:
            self.deductions[place] = 0
        else:  # it is the last entry, because drafts are removed in reverse order
            del self.places[token], self.token_ids[place], self.deductions[place]


class Penalties(SparseProcessor):
    """The repetition penalty counts the prompt and the output.

    Presence and frequency count only the output.
    """

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> _SeenTokens:
        return _SeenTokens(params, prompt_token_ids)

    def apply_to_rows(
        self, logits: Tensor, rows: list[int], states: list[_SeenTokens], outputs: list[list[int]]
    ) -> None:
        token_ids = []
        deductions = array("f")
        for seen, output in zip(states, outputs, strict=True):
            seen.follow(output)
            token_ids.append(np.array(seen.token_ids))  # a copy, since the next row may be this request's too
            deductions += seen.deductions
        if not deductions:
            return
        repetitions = np.repeat(
            [seen.params.repetition_penalty for seen in states], list(map(len, token_ids))
        )
        repetition, deduction = self.device.upload(np.array([repetitions, deductions], np.float32))

        indices = self._flat_indices(logits, rows, token_ids)
        values = logits.view(-1).index_select(0, indices)
        values = torch.where(values > 0, values / repetition, values * repetition)
        self._write(logits, indices, values - deduction)


class _Biases(NamedTuple):
    """One request's `logit_bias`, as arrays."""

    source: dict[int, float]  # kept alive, so that no other dict can reuse its `id`
    token_ids: np.ndarray
    values: np.ndarray


class LogitBias(SparseProcessor):
    """Adds a request's `logit_bias` to the tokens that it names."""

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(config, device)
        self.converted: dict[int, _Biases] = {}  # by the dict's `id`, since a prompt's choices share one

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return bool(params.logit_bias)

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> _Biases:
        biases = params.logit_bias or {}
        if id(biases) not in self.converted:
            values = np.array(list(biases.values()), np.float32)
            self.converted[id(biases)] = _Biases(biases, np.array(list(biases), np.int64), values)
        return self.converted[id(biases)]

    def leave(self, state: _Biases) -> None:
        self.converted.pop(id(state.source), None)  # a script may change the dict before its next call

    def apply_to_rows(
        self, logits: Tensor, rows: list[int], states: list[_Biases], outputs: list[list[int]]
    ) -> None:
        indices = self._flat_indices(logits, rows, [biases.token_ids for biases in states])
        values = self.device.upload(np.concatenate([biases.values for biases in states]))
        self._write(logits, indices, logits.view(-1).index_select(0, indices) + values)


class MinTokens(SparseProcessor):
    """Masks the stop tokens until a request has `min_tokens` output tokens."""

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return params.min_tokens > 0

    def apply_to_rows(
        self, logits: Tensor, rows: list[int], states: list[SamplingParams], outputs: list[list[int]]
    ) -> None:
        masked = [
            list(params.stop_ids(self.config.eos_token_ids)) if len(output) < params.min_tokens else []
            for params, output in zip(states, outputs, strict=True)
        ]
        if any(masked):
            indices = self._flat_indices(logits, rows, masked)
            self._write(logits, indices, self.device.upload(np.full(len(indices), -np.inf, np.float32)))


class StandInProcessor(LogitsProcessor):
    """For the profile run: uses as much memory as is reserved for a grammar or a user's processor."""

    NUM_COPIES = 4  # of its logits, in addition to its input

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        return logits.repeat(self.NUM_COPIES, 1)[: len(logits)]


def find_processors(extra: Sequence[type | str]) -> list[type[LogitsProcessor]]:
    """List the built-in processors and then the user's, in the order in which they run."""
    custom = [import_class(entry, LogitsProcessor, "logits processor") for entry in extra]
    return [LogitBias, Penalties, MinTokens, *custom]


class _View:
    """The list in which processors receive one row's output. To avoid a copy, a step updates only its end."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.num_committed = 0
        self.num_drafts = 0

    def show(self, output: list[int], drafts: list[int]) -> list[int]:
        """Return `output + drafts`, reusing the last step's list if possible.

        If a processor kept or resized that list, build a new one. The reference count shows if it was kept.
        """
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
        self.views: list[_View] = []  # view i holds the output plus i drafts

    def outputs(self, drafts: list[int]) -> list[list[int]]:
        """Return the output that comes before each of the step's samples."""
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

    def apply(self, logits: Tensor, inputs: list[ProcessorInput]) -> dict[int, Exception]:
        """Change `logits` in place. Returns the errors, by sample."""
        rows_by_processor: dict[int, list[_Row]] = {}
        for change in inputs:
            if change.params is None:
                member = self.members[change.request_id]
                member.output += change.new_tokens
            else:
                member = _Member(change.request_id, change.params, change.new_tokens)
                self.members[change.request_id] = member
            outputs = enumerate(member.outputs(change.drafts), start=change.first_sample)
            rows = [_Row(sample, member, output) for sample, output in outputs]
            for index in change.processors:
                rows_by_processor.setdefault(index, []).extend(rows)

        errors: dict[int, Exception] = {}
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

    def _apply_safely(
        self, index: int, logits: Tensor, rows: list[_Row], errors: dict[int, Exception]
    ) -> None:
        """Run a processor on a copy of its rows, so that it can be retried row by row if it raises."""
        processor = self.processors[index]
        samples = self.device.upload(np.array([row.sample for row in rows]))
        given = logits.index_select(0, samples)
        try:
            result = processor.apply(given, *self._arguments(index, rows))
            _check_result(result, given)
        except processor.request_errors as error:
            if len(rows) == 1:
                errors[rows[0].sample] = _report_failure(processor, rows[0].member.request_id, error)
                return
            for row in rows:  # find the rows that fail; an error after a rejected draft is ignored later
                self._apply_safely(index, logits, [row], errors)
        else:
            logits.index_copy_(0, samples, result)

    def _arguments(self, index: int, rows: list[_Row]) -> tuple[list[Any], list[list[int]]]:
        """Return a processor's `states` and `outputs` arguments."""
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


def _report_failure(processor: LogitsProcessor, request_id: int, error: Exception) -> Exception:
    """Return the error that ends the request. It is logged, unless the request itself caused it."""
    message = f"the logits processor {type(processor).__name__} failed: {error!r}"
    if isinstance(error, RequestError):
        return RequestError(message)
    logger.error("a logits processor failed for request %d", request_id, exc_info=error)
    return RuntimeError(message)
