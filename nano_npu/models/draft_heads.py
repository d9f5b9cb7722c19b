"""Draft heads: one layer, with KV of its own, that guesses tokens from the model's hidden states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint.files import Weights
from nano_npu.layers.dense import MLP, Embedding, LMHead, RMSNorm, linear
from nano_npu.layers.rope import Rope
from nano_npu.model_config import ModelConfig
from nano_npu.models.llama import DecoderLayer, Llama, SelfAttention
from nano_npu.quant import Linear, Shard


class DraftHead:
    """Given the state at one position and the token at the next, it guesses the token after that."""

    aux_layers: Sequence[int] = ()  # the model's layers whose inputs it reads
    layer: DecoderLayer
    lm_head: LMHead

    def first_state(self, hidden: Tensor, aux_states: list[Tensor]) -> Tensor:
        """The states [T, H] to start from, given what the model returned."""
        return hidden

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The hidden states to guess from, and the states for the next draft."""
        raise NotImplementedError

    def propose(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).argmax(1)


class Mtp(DraftHead):
    """A layer of the model's own kind, trained with it."""

    def __init__(
        self,
        model: Llama,
        layer: DecoderLayer,
        token_norm: Weights,
        state_norm: Weights,
        mix: Weights,
        norm: Weights,
    ) -> None:
        size = model.config.hidden_size
        self.embed, self.lm_head, self.rope, self.layer = model.embed, model.lm_head, model.rope, layer
        self.token_norm = model.make_norm(token_norm, size)
        self.state_norm = model.make_norm(state_norm, size)
        self.mix = linear(Shard(mix.unquantized, (size, 2 * size)))
        self.norm = model.make_norm(norm, size)

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x = self.mix(torch.cat([self.token_norm(self.embed(token_ids)), self.state_norm(state)], dim=1))
        x, _ = self.norm.add(*self.layer(x, None, self.rope(batch.on_device.positions), batch))
        return x, x


class Eagle3(DraftHead):
    """A Llama layer in a checkpoint of its own, which reads three depths of the model."""

    ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")

    def __init__(self, weights: Weights, config: ModelConfig, model: Llama, unrotate: Linear) -> None:
        if (architecture := (config.get("architectures") or [None])[0]) not in self.ARCHITECTURES:
            raise ValueError(
                f"{config.folder} holds a {architecture}; give speculative_config an EAGLE3 head, "
                f"whose architecture is {' or '.join(self.ARCHITECTURES)}"
            )
        size, depth, vocab_size = config.hidden_size, len(model.layers), model.config.vocab_size
        outputs = config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
        self.aux_layers = [index + 1 for index in outputs] if outputs else [2, depth // 2, depth - 3]
        mix_shape = (size, len(self.aux_layers) * model.config.hidden_size)
        fits = config.vocab_size == vocab_size and ((weights / "fc.weight").shape or mix_shape) == mix_shape
        if not fits or not all(0 <= tap <= depth for tap in self.aux_layers):
            raise ValueError(
                f"{config.folder} is not an EAGLE3 head for this model, which has {vocab_size} tokens and "
                f"{depth} layers of width {model.config.hidden_size}; give one that was trained for it"
            )

        def norm(weights: Weights, size: int) -> RMSNorm:
            return RMSNorm(weights, size, config.rms_norm_eps)

        has_embedding = weights.has("embed_tokens.weight") or size != model.config.hidden_size
        self.unrotate = unrotate  # of the model's states and embeddings, if a quantiser has rotated them
        self.embed: Linear = lambda token_ids: unrotate(model.embed(token_ids))
        if has_embedding:
            self.embed = Embedding(weights / "embed_tokens", (vocab_size, size))
        self.mix = linear(Shard(weights / "fc", mix_shape))
        self.rope = Rope.from_config(weights.device, config.rope, config.head_dim)
        layer = weights / ("layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer")
        attention = SelfAttention(layer / "self_attn", config, input_size=2 * size)
        mlp = MLP(layer / "mlp", size, config.intermediate_size)
        self.layer = DecoderLayer(layer, size, norm, attention, mlp)
        self.state_norm, self.norm = norm(layer / "hidden_norm", size), norm(weights / "norm", size)

        # It scores only the commoner tokens. Its token i is the model's i + d2t[i].
        count = config.get("draft_vocab_size", vocab_size)
        self.lm_head = LMHead(weights / "lm_head", (count, size))
        token_ids = torch.arange(count)
        if weights.has("d2t") or (count < vocab_size and weights.has("lm_head.weight")):
            token_ids += (weights / "d2t").read([count])
        self.token_ids = weights.device.place(token_ids)
        (weights / "t2d").skip()

    def first_state(self, hidden: Tensor, aux_states: list[Tensor]) -> Tensor:
        return self.mix(torch.cat([self.unrotate(x) for x in aux_states], dim=1))

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x = torch.cat([self.layer.mixer_norm(self.embed(token_ids)), self.state_norm(state)], dim=1)
        rotate = self.rope(batch.on_device.positions[:, :1])
        return self.norm.add(*self.layer.after_norm(x, state, rotate, batch))

    def propose(self, hidden: Tensor) -> Tensor:
        return self.token_ids.index_select(0, super().propose(hidden))
