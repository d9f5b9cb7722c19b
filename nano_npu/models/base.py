"""What the engine asks of a model and of a draft head. `llama.py` is the first answer."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from nano_npu.attention import CachedLayer
from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.layers.dense import Embedding, LMHead
from nano_npu.layers.rope import Rope, Rotation
from nano_npu.model_config import ModelConfig


class Mixer(Protocol):
    """The half of a layer that looks at other tokens. It returns this rank's term of a sum."""

    @property
    def core(self) -> CachedLayer:
        """The part of it that has a cache."""

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor: ...


class Layer(Protocol):
    """A decoder layer. The hidden state is `x + residual`, before it and after it."""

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
        """The final hidden states [T, H], and for a draft head the inputs of the layers in `aux_layers`."""
        raise NotImplementedError

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        """Refuse settings that the family would compute wrongly. It runs before any weight is read."""
        activation = config.get("hidden_act")
        if activation is not None and activation not in cls.activations:
            raise ValueError(
                f"hidden_act={activation!r} is not supported; use a model with {' or '.join(cls.activations)}"
            )

    @classmethod
    def check_context(cls, config: ModelConfig, max_model_len: int) -> None:
        """Refuse a context longer than the family computes rightly. It too runs before the weights load."""

    def make_mtp(self, weights: Weights) -> "DraftHead":
        """The multi-token prediction layer that some checkpoints carry."""
        raise ValueError("this model has no MTP layer; use the method ngram or eagle3 in speculative_config")


class DraftHead:
    """Given the state at one position and the token at the next, it proposes the token after that."""

    aux_layers: Sequence[int] = ()  # the model's layers whose inputs it reads
    layer: Layer
    lm_head: LMHead

    def first_state(self, hidden: Tensor, aux_states: list[Tensor]) -> Tensor:
        """The states [T, H] to start from, given what the model returned."""
        return hidden

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The hidden states to propose from, and the states for the next draft."""
        raise NotImplementedError

    def propose(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).argmax(1)
