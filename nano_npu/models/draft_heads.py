"""Draft heads: one layer with its own KV cache, which proposes tokens from the model's hidden states."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.config import SpeculativeConfig
from nano_npu.layers.dense import MLP, Embedding, LMHead, RMSNorm, replicated_linear
from nano_npu.layers.rope import Rope, Rotation
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import DraftHead, Layer, Mixer, Model
from nano_npu.models.llama import Llama, SelfAttention


class Mtp(DraftHead):
    """Multi-token prediction: a layer of the model's own kind, trained with it.

    The family builds the layer, and says where its checkpoint has the other four parts.
    """

    def __init__(
        self,
        model: Llama,
        layer: Layer,
        *,
        token_norm: Weights,
        state_norm: Weights,
        input_proj: Weights,
        final_norm: Weights,
    ) -> None:
        size = model.config.hidden_size
        self.embed = model.embed
        self.lm_head = model.lm_head
        self.rope = model.rope
        self.layer = layer
        self.cached_layers = [layer.mixer.core]
        self.token_norm = model.make_norm(token_norm, size)
        self.state_norm = model.make_norm(state_norm, size)
        self.input_proj = replicated_linear(input_proj.unquantized, (size, 2 * size))
        self.norm = model.make_norm(final_norm, size)

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        tokens = self.token_norm(self.embed(token_ids))
        x = self.input_proj(torch.cat([tokens, self.state_norm(state)], dim=1))
        x, residual = self.layer(x, None, self.rope(batch.on_device.positions), batch)
        x, _ = self.norm.add(x, residual)
        return x, x


class _Eagle3Layer:
    """A Llama layer whose attention reads a token's embedding concatenated with a hidden state."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        size = config.hidden_size
        self.tp = weights.parallel.attn_tp
        self.mixer: Mixer = SelfAttention(weights / "self_attn", config, input_size=2 * size)
        self.mlp = MLP(weights / "mlp", size, config.intermediate_size)
        self.token_norm = RMSNorm(weights / "input_layernorm", size, config.rms_norm_eps)
        self.state_norm = RMSNorm(weights / "hidden_norm", size, config.rms_norm_eps)
        self.mlp_norm = RMSNorm(weights / "post_attention_layernorm", size, config.rms_norm_eps)

    def __call__(
        self, x: Tensor, residual: Tensor | None, rotate: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """`x` is the embedding and `residual` the state. Only the state is added back after attention."""
        assert residual is not None
        x = torch.cat([self.token_norm(x), self.state_norm(residual)], dim=1)
        x = self.tp.all_reduce(self.mixer(x, rotate, batch))
        x, residual = self.mlp_norm.add(x, residual)
        return self.mlp(x, batch), residual


class Eagle3(DraftHead):
    """An EAGLE3 head: a layer in its own checkpoint, which reads the model's states at three depths.

    `unrotate` restores the model's states and embeddings, if a quantiser has rotated them.
    """

    ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")

    def __init__(
        self, weights: Weights, config: ModelConfig, model: Model, unrotate: Callable[[Tensor], Tensor]
    ) -> None:
        if config.architecture not in self.ARCHITECTURES:
            raise ValueError(
                f"{config.folder} holds a {config.architecture}; give speculative_config an EAGLE3 head, "
                f"whose architecture is {' or '.join(self.ARCHITECTURES)}"
            )
        size = config.hidden_size
        depth = len(model.layers)
        # The head reads the inputs of these layers. Its config lists the layers before them.
        named = config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
        self.aux_layers = [index + 1 for index in named] if named else [2, depth // 2, depth - 3]

        fc_shape = (size, len(self.aux_layers) * model.config.hidden_size)
        vocab_size = model.config.vocab_size
        has_the_width = (weights / "fc.weight").shape in (fc_shape, None)  # dummy weights have no shapes
        has_the_layers = all(0 <= index <= depth for index in self.aux_layers)
        if not (config.vocab_size == vocab_size and has_the_width and has_the_layers):
            raise ValueError(
                f"{config.folder} is not an EAGLE3 head for this model, which has {vocab_size} tokens and "
                f"{depth} layers of width {model.config.hidden_size}; give one that was trained for it"
            )

        self.unrotate = unrotate
        self.embed: Callable[[Tensor], Tensor]
        if weights.has("embed_tokens.weight") or size != model.config.hidden_size:
            self.embed = Embedding(weights / "embed_tokens", (config.vocab_size, size))
        else:
            self.embed = lambda token_ids: unrotate(model.embed(token_ids))
        self.fc = replicated_linear(weights / "fc", fc_shape)
        self.rope = Rope.from_config(weights.device, config.rope, config.head_dim)
        layer_name = "layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer"
        self.layer = _Eagle3Layer(weights / layer_name, config)
        self.cached_layers = [self.layer.mixer.core]
        self.norm = RMSNorm(weights / "norm", size, config.rms_norm_eps)

        # The head scores only the most frequent tokens. Its token i is the model's token i + d2t[i].
        draft_vocab_size = config.get("draft_vocab_size", config.vocab_size)
        self.lm_head = LMHead(weights / "lm_head", (draft_vocab_size, size))
        token_ids = torch.arange(draft_vocab_size)
        is_dummy = not weights.has("lm_head.weight")
        needs_mapping = draft_vocab_size < config.vocab_size and not is_dummy
        if needs_mapping or weights.has("d2t"):
            token_ids += (weights / "d2t").read([draft_vocab_size])
        self.model_token_ids = weights.device.place(token_ids)
        (weights / "t2d").skip()

    def first_state(self, hidden: Tensor, aux_states: list[Tensor]) -> Tensor:
        return self.fc(torch.cat([self.unrotate(state) for state in aux_states], dim=1))

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        # The head uses one position axis, even with M-RoPE.
        rotate = self.rope(batch.on_device.positions[:, :1])
        x, residual = self.layer(self.embed(token_ids), state, rotate, batch)
        return self.norm.add(x, residual)

    def propose(self, hidden: Tensor) -> Tensor:
        return self.model_token_ids.index_select(0, super().propose(hidden))


def read_head_config(speculative: SpeculativeConfig) -> ModelConfig:
    """Read the config of a head that has a folder of its own."""
    return ModelConfig(Path(str(speculative.model)))


def make_head(
    speculative: SpeculativeConfig,
    weights: Weights,
    config: ModelConfig,
    model: Model,
    unrotate: Callable[[Tensor], Tensor],
) -> DraftHead:
    return Eagle3(weights, config, model, unrotate)
