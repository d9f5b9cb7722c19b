"""The interfaces of a model and of a draft head. `llama.py` is the first implementation to read."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from nano_npu.attention import CachedLayer
from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.layers.dense import Embedding, LMHead
from nano_npu.layers.rope import Rope, Rotation
from nano_npu.model_config import ModelConfig


class Mixer(Protocol):
    """The half of a layer that looks at other tokens.

    It returns a partial sum; the caller must all-reduce it.
    """

    @property
    def core(self) -> CachedLayer:
        """The part of the mixer that has a cache."""

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor: ...


class Layer(Protocol):
    """A decoder layer. In both its input and its output, the hidden state is `x + residual`."""

    mixer: Mixer

    def __call__(
        self, x: Tensor, residual: Tensor | None, rotate: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]: ...


class Model:
    """One rank's part of a language model. It takes its weights from the checkpoint as it is built."""

    embed: Embedding
    rope: Rope
    layers: Sequence[Layer]
    lm_head: LMHead
    vision: Any = None  # a `vision.VisionTower`, in a model that takes images

    activations: tuple[str, ...] = ("silu",)  # the values of `hidden_act` that its MLPs compute
    # The config's counts of heads that must divide evenly over the ranks of an attention group.
    head_count_keys: tuple[str, ...] = ("num_attention_heads",)

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.config = config

    def __call__(
        self, token_ids: Tensor, batch: Batch, aux_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the final hidden states [T, H], and the inputs of the layers in `aux_layers`.

        Only a draft head needs those inputs. The index `len(layers)` means the final norm's input.
        """
        raise NotImplementedError

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        """Reject settings that the family would compute wrongly. This runs before any weight is read."""
        activation = config.get("hidden_act")
        if activation is not None and activation not in cls.activations:
            raise ValueError(
                f"hidden_act={activation!r} is not supported; use a model with {' or '.join(cls.activations)}"
            )

    @classmethod
    def check_context(cls, config: ModelConfig, max_model_len: int) -> None:
        """Reject a context longer than the family can compute correctly.

        This runs before any weight is read.
        """

    def make_mtp(self, weights: Weights) -> "DraftHead":
        """Build the multi-token prediction (MTP) layer that some checkpoints include."""
        raise ValueError("this model has no MTP layer; use the method ngram or eagle3 in speculative_config")


class DraftHead:
    """Proposes a draft token, from the hidden state at one position and the token at the next."""

    aux_layers: Sequence[int] = ()  # the model's layers whose inputs it reads
    cached_layers: Sequence[CachedLayer]  # in the order in which a pass calls them
    first_pass_attends = True  # if not, that pass only writes keys and values
    lm_head: LMHead

    def later_passes(self, num_drafts: int) -> list[int]:
        """Return the rows of each request in each pass after the first: at most `num_drafts + 1` in all."""
        return [1] * (num_drafts - 1)

    def draft(self, states: Tensor, first: Batch, *later: Batch) -> Tensor:
        """Return the drafts [B, num_drafts]. A graph captures this.

        `first` has the rows of the model's step, with their `states`. Each row has the token that follows it.
        Its `logits_indices` are each request's last accepted row. The later passes continue after that row.
        """
        hidden, states = self(first.on_device.token_ids, states, first)
        last_rows = first.on_device.logits_indices[: len(first.kv_lens)]
        states = states.index_select(0, last_rows)
        drafts = [self.propose(hidden.index_select(0, last_rows))]
        for batch in later:
            hidden, states = self(drafts[-1], states, batch)
            drafts.append(self.propose(hidden))
        return torch.stack(drafts, dim=1)

    def first_state(self, hidden: Tensor, aux_states: list[Tensor]) -> Tensor:
        """Return the states [T, H] for the first pass, given the model's outputs."""
        return hidden

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the hidden states to propose from, and the states for the next pass."""
        raise NotImplementedError

    def propose(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).argmax(1)
