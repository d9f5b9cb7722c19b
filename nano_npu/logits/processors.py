"""Logits processors: the way to steer sampling, and the built-in ones."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
        """
        raise NotImplementedError

    def leave(self, state: Any) -> None:
        """The request has finished or was aborted."""


def _flat_indices(logits: Tensor, token_ids: Sequence[Any], device: Device) -> Tensor:
    """Where each row's `token_ids` are in the flattened logits. One upload serves the whole batch."""
    vocab_size = logits.shape[1]
    rows = [np.asarray(ids, np.int64) + row * vocab_size for row, ids in enumerate(token_ids)]
    return device.upload(np.concatenate(rows))


class _PenaltyState(NamedTuple):
    """One request's penalties, and the prompt's tokens that count as repeated."""

    penalties: tuple[float, float, float]  # repetition, frequency, presence
    prompt_token_ids: np.ndarray


class Penalties(LogitsProcessor):
    """Repetition counts the prompt and the output; presence and frequency only the output."""

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> _PenaltyState:
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        if params.repetition_penalty == 1:  # the other two do not look at the prompt
            prompt_token_ids = []
        return _PenaltyState(penalties, np.unique(prompt_token_ids))

    def apply(self, logits: Tensor, states: list[_PenaltyState], outputs: list[list[int]]) -> Tensor:
        penalties = self.device.upload(np.array([state.penalties for state in states], np.float32))
        repetition, frequency, presence = penalties.split(1, dim=1)  # each [rows, 1]
        output_counts = self._count(logits, outputs)
        prompt_counts = self._count(logits, [state.prompt_token_ids for state in states])

        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(output_counts + prompt_counts > 0, penalized, logits)
        return logits - frequency * output_counts - presence * (output_counts > 0)

    def _count(self, logits: Tensor, token_ids: Sequence[Any]) -> Tensor:
        """[rows, vocabulary]: how often each token occurs in each row's `token_ids`."""
        indices = _flat_indices(logits, token_ids, self.device)
        counts = logits.new_zeros(logits.numel())
        counts.scatter_add_(0, indices, logits.new_ones(len(indices)))  # bincount would wait for the device
        return counts.view_as(logits)


class LogitBias(LogitsProcessor):
    """Adds a request's `logit_bias` to the tokens that it names."""

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return bool(params.logit_bias)

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        indices = _flat_indices(logits, [list(params.logit_bias) for params in states], self.device)
        biases = np.array([bias for params in states for bias in params.logit_bias.values()], np.float32)
        return logits.flatten().scatter_add_(0, indices, self.device.upload(biases)).view_as(logits)


class _MinTokensState(NamedTuple):
    """The tokens that end one request, and how long its output must be before they may."""

    min_tokens: int
    stop_token_ids: list[int]

    def barred_after(self, output: list[int]) -> list[int]:
        if len(output) < self.min_tokens:
            return self.stop_token_ids
        return []


class MinTokens(LogitsProcessor):
    """Bars the tokens that would end a request too early."""

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return params.min_tokens > 0

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> _MinTokensState:
        return _MinTokensState(params.min_tokens, list(params.stop_ids(self.config.eos_token_ids)))

    def apply(self, logits: Tensor, states: list[_MinTokensState], outputs: list[list[int]]) -> Tensor:
        barred = [state.barred_after(output) for state, output in zip(states, outputs, strict=True)]
        indices = _flat_indices(logits, barred, self.device)
        return logits.flatten().scatter_(0, indices, -torch.inf).view_as(logits)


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
