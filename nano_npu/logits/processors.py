"""Logits processors: the way to steer sampling, and the built-in ones."""

import importlib
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nano_npu.config import MAX_DRAFTS
from nano_npu.device import Device
from nano_npu.model_config import ModelConfig
from nano_npu.request import SamplingParams


class LogitsProcessor:
    """Changes the logits of the requests that ask for it, all of them in one call.

    Every rank has its own instance, so it must be deterministic.
    """

    def __init__(self, config: ModelConfig, device: Device) -> None:
        self.config = config
        self.device = device

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        """Whether a request needs this processor. Raise ValueError to refuse its arguments."""
        return True

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> Any:
        """Make a request's state, before its first token is sampled. It outlasts preemption."""
        return params

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        """Return `logits` (float32 [rows, vocabulary]), changed in place or not.

        Row i belongs to `states[i]` and follows the tokens `outputs[i]`. With speculation a request has
        several rows, and the outputs of the later ones end in drafts that may yet be rejected.
        Do not change the lists. Keeping one costs a copy of the output in the next step.
        """
        raise NotImplementedError

    def leave(self, state: Any) -> None:
        """The request has finished or was aborted."""


class SparseProcessor(LogitsProcessor):
    """A built-in processor. It touches only a few tokens of a row, so it needs no copy of the logits."""

    def apply_to_rows(
        self, logits: Tensor, rows: list[int], states: list[Any], outputs: list[list[int]]
    ) -> None:
        """Like `apply`, but in place, for these rows of the whole batch's logits."""
        raise NotImplementedError

    def _flat_indices(self, logits: Tensor, rows: list[int], token_ids: Sequence[Any]) -> Tensor:
        """Where each row's `token_ids` are in the flattened logits. One upload serves the whole batch."""
        vocab_size = logits.shape[1]
        parts = [
            np.asarray(ids, np.int64) + row * vocab_size for row, ids in zip(rows, token_ids, strict=True)
        ]
        return self.device.upload(np.concatenate(parts))


class _SeenTokens:
    """The distinct tokens that one request is penalised for. It follows the output a token at a time."""

    def __init__(self, params: SamplingParams, prompt_token_ids: list[int]) -> None:
        self.params = params
        in_prompt = set(prompt_token_ids) if params.repetition_penalty != 1 else set()
        self.token_ids = array("q", in_prompt)  # and then the output's, as they first appear
        self.deductions = array("f", [0] * len(in_prompt))  # for frequency and presence
        self.places = {token: place for place, token in enumerate(self.token_ids)}
        self.num_in_prompt = len(in_prompt)
        self.output: list[int] = []
        self.counts: Counter[int] = Counter()  # in the output

    def follow(self, output: list[int]) -> None:
        """Count what is new in `output`, after taking back any drafts that it no longer has."""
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
        else:  # it was the last to appear, as drafts are taken back in reverse order
            del self.places[token], self.token_ids[place], self.deductions[place]


class Penalties(SparseProcessor):
    """Repetition counts the prompt and the output; presence and frequency only the output."""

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
        logits.view(-1).scatter_(0, indices, values - deduction)


class _Biases(NamedTuple):
    """One request's `logit_bias`, as arrays."""

    source: dict[int, float]  # held, so that no other dict can take its `id`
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
        logits.view(-1).scatter_add_(0, indices, values)


class _MinTokensState(NamedTuple):
    """The tokens that end one request, and how long its output must be before they may."""

    min_tokens: int
    stop_token_ids: list[int]

    def barred_after(self, output: list[int]) -> list[int]:
        if len(output) < self.min_tokens:
            return self.stop_token_ids
        return []


class MinTokens(SparseProcessor):
    """Bars the tokens that would end a request too early."""

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return params.min_tokens > 0

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> _MinTokensState:
        return _MinTokensState(params.min_tokens, list(params.stop_ids(self.config.eos_token_ids)))

    def apply_to_rows(
        self, logits: Tensor, rows: list[int], states: list[_MinTokensState], outputs: list[list[int]]
    ) -> None:
        barred = [state.barred_after(output) for state, output in zip(states, outputs, strict=True)]
        if any(barred):
            logits.view(-1).scatter_(0, self._flat_indices(logits, rows, barred), -torch.inf)


class StandInProcessor(LogitsProcessor):
    """For the profile run: takes the memory that is set aside for a grammar or a user's processor."""

    NUM_COPIES = 4  # of its logits, beside the one that it is given

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        return logits.repeat(self.NUM_COPIES, 1)[: len(logits)]


def find_processors(extra: Sequence[type | str]) -> list[type[LogitsProcessor]]:
    """The built-in processors and then the user's, in the order in which they run."""
    return [LogitBias, Penalties, MinTokens, *map(import_processor, extra)]


def import_processor(entry: type | str) -> type[LogitsProcessor]:
    """A processor's class, given as itself or as "module:Class"."""
    processor = entry
    if isinstance(entry, str):
        module, _, name = entry.partition(":")
        try:
            processor = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"cannot load the logits processor {entry!r} ({error}); "
                "write it as module:Class, with the module on PYTHONPATH"
            ) from error
    if not (isinstance(processor, type) and issubclass(processor, LogitsProcessor)):
        raise ValueError(f"the logits processor {entry!r} must be a subclass of nano_npu.LogitsProcessor")
    return processor
