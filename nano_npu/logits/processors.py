"""Logits processors: the way to steer sampling, and the built-in ones."""

import importlib
from collections.abc import Sequence
from typing import Any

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
    rows = [np.asarray(ids, np.int64) + row * logits.shape[1] for row, ids in enumerate(token_ids)]
    return device.upload(np.concatenate(rows))


class Penalties(LogitsProcessor):
    """Repetition counts the prompt and the output; presence and frequency only the output."""

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> Any:
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        return penalties, np.unique(prompt_token_ids if params.repetition_penalty != 1 else [])

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        penalties, prompts = zip(*states, strict=True)
        repetition, frequency, presence = self.device.upload(np.array(penalties, np.float32)).split(1, dim=1)
        in_output, in_prompt = self._count(logits, outputs), self._count(logits, prompts)
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(in_output + in_prompt > 0, repeated, logits)
        return logits - frequency * in_output - presence * (in_output > 0)

    def _count(self, logits: Tensor, token_ids: Sequence[Any]) -> Tensor:
        indices = _flat_indices(logits, token_ids, self.device)  # bincount would wait for the device
        counts = logits.new_zeros(logits.numel()).scatter_add_(0, indices, logits.new_ones(len(indices)))
        return counts.view_as(logits)


class LogitBias(LogitsProcessor):
    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return bool(params.logit_bias)

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        indices = _flat_indices(logits, [list(params.logit_bias) for params in states], self.device)
        biases = np.array([bias for params in states for bias in params.logit_bias.values()], np.float32)
        return logits.flatten().scatter_add_(0, indices, self.device.upload(biases)).view_as(logits)


class MinTokens(LogitsProcessor):
    """Bars the tokens that would end a request too early."""

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return params.min_tokens > 0

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> Any:
        return params.min_tokens, list(params.stop_ids(self.config.eos_token_ids))

    def apply(self, logits: Tensor, states: list[Any], outputs: list[list[int]]) -> Tensor:
        barred: list[list[int]] = [
            ids if len(output) < least else [] for (least, ids), output in zip(states, outputs, strict=True)
        ]
        indices = _flat_indices(logits, barred, self.device)
        return logits.flatten().scatter_(0, indices, -torch.inf).view_as(logits)


def find_processors(extra: Sequence[type | str]) -> list[type[LogitsProcessor]]:
    """The built-in processors and then the user's, in the order in which they run."""
    return [LogitBias, Penalties, MinTokens, *map(import_processor, extra)]


def import_processor(entry: type | str) -> type[LogitsProcessor]:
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
