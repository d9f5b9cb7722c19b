"""Draft heads: a few layers with their own KV cache, which propose tokens from the model's hidden states.

- `Mtp` and `Eagle3` run once for each draft.
- `DFlash` and `DSpark` make block drafts: all the drafts in one pass.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.attention import Attention
from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.config import SpeculativeConfig, check_number
from nano_npu.layers.dense import MLP, Embedding, LMHead, RMSNorm, replicated_linear
from nano_npu.layers.rope import Rope, Rotation
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import DraftHead, Layer, Model
from nano_npu.models.llama import DecoderLayer, Llama, SelfAttention
from nano_npu.quant import Linear

TensorFunction = Callable[[Tensor], Tensor]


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


# Heads that are published apart from their model


class SeparateHead(DraftHead):
    """A head with a checkpoint of its own, which reads the model's states at several depths.

    `unrotate` restores the model's states and embeddings, if a quantiser has rotated them.
    """

    title: str  # for messages
    cached_layers: list[Attention]

    def __init__(self, weights: Weights, config: ModelConfig, model: Model, unrotate: TensorFunction) -> None:
        size = config.hidden_size
        model_size = model.config.hidden_size
        vocab_size = model.config.vocab_size
        depth = len(model.layers)
        self.aux_layers = _named_layers(config) or [2, depth // 2, depth - 3]

        self.fc_width = len(self.aux_layers) * model_size
        fc_shape = (size, self.fc_width)
        has_the_width = (weights / "fc.weight").shape in (fc_shape, None)  # dummy weights have no shapes
        has_the_layers = all(index in range(depth + 1) for index in self.aux_layers)
        if not (config.vocab_size == vocab_size and has_the_width and has_the_layers):
            raise ValueError(
                f"{config.folder} is not {self.title} for this model, which has {vocab_size} tokens and "
                f"{depth} layers of width {model_size}; give one that was trained for it"
            )

        self.config = config
        self.unrotate = unrotate
        self.make_norm = partial(RMSNorm, eps=config.rms_norm_eps)
        self.fc = replicated_linear(weights / "fc", fc_shape)
        rope_size = int(config.head_dim * config.rope["partial_rotary_factor"])
        self.rope = Rope.from_config(weights.device, config.rope, rope_size)
        self.norm = self.make_norm(weights / "norm", size)

        # A head that lacks an embedding or an LM head uses the model's.
        self.embed: TensorFunction = lambda token_ids: unrotate(model.embed(token_ids))
        if weights.has("embed_tokens.weight") or size != model_size:
            self.embed = Embedding(weights / "embed_tokens", (vocab_size, size))
        draft_vocab_size = config.get("draft_vocab_size", vocab_size)
        self.lm_head = model.lm_head
        if weights.has("lm_head.weight") or (draft_vocab_size, size) != (vocab_size, model_size):
            self.lm_head = LMHead(weights / "lm_head", (draft_vocab_size, size))
        elif isinstance(unrotate, Linear):
            raise ValueError(
                f"{config.folder} needs the model's lm_head, into which the quantiser has folded a rotation "
                "and a norm; add the unquantised model's lm_head.weight to the head's checkpoint"
            )

        # A head may score only the most frequent tokens. Its token i is the model's token i + d2t[i].
        token_ids = torch.arange(draft_vocab_size)
        is_dummy = not weights.has("lm_head.weight")
        needs_mapping = draft_vocab_size < vocab_size and not is_dummy
        if needs_mapping or weights.has("d2t"):
            token_ids += (weights / "d2t").read([draft_vocab_size])
        self.model_token_ids = weights.device.place(token_ids)
        weights.skip_each("t2d", "verifier_norm", "verifier_lm_head")  # only training reads them

        self.build(weights)
        for index, core in enumerate(self.cached_layers):
            slides = config.layer_is("layer_types", index, "sliding_attention", default=False)
            # By default the rows of a block all see each other, except in a layer with a sliding window.
            causal = config.get("is_causal", config.get("causal", slides or self.first_pass_attends))
            if slides and (config.get("sliding_window_non_causal") or not causal):
                raise ValueError(
                    f"{config.folder} has a sliding window that is not causal (sliding_window_non_causal, "
                    "is_causal or causal); use a head with causal windows, or with none"
                )
            core.spec = replace(core.spec, causal=causal, window=config.sliding_window if slides else None)

    def build(self, weights: Weights) -> None:
        """Build the layers, and whatever else this kind of head has."""
        raise NotImplementedError

    def rotation(self, batch: Batch) -> Rotation:
        return self.rope(batch.on_device.positions[:, :1])  # one position axis, even if the model has M-RoPE

    def best_tokens(self, logits: Tensor) -> Tensor:
        """Return the model's id of the best token in each row of the head's logits."""
        return self.model_token_ids.index_select(0, logits.argmax(1))


class _Eagle3Layer:
    """A decoder layer whose attention reads a token's embedding concatenated with a hidden state."""

    def __init__(self, weights: Weights, head: SeparateHead) -> None:
        config = head.config
        size = config.hidden_size
        self.tp = weights.parallel.attn_tp
        qk_norm = head.make_norm if weights.has("self_attn.q_norm.weight") else None
        self.mixer = SelfAttention(weights / "self_attn", config, qk_norm=qk_norm, input_size=2 * size)
        self.mlp = MLP(weights / "mlp", size, config.intermediate_size)
        self.token_norm = head.make_norm(weights / "input_layernorm", size)
        self.state_norm = head.make_norm(weights / "hidden_norm", size)
        self.mlp_norm = head.make_norm(weights / "post_attention_layernorm", size)
        self.norm_before_residual = config.get("norm_before_residual")

    def __call__(
        self, tokens: Tensor, state: Tensor, rotate: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Only the state is added back after attention. The output is `x + residual`, as in a `Layer`."""
        normed = self.state_norm(state)
        x = torch.cat([self.token_norm(tokens), normed], dim=1)
        x = self.tp.all_reduce(self.mixer(x, rotate, batch))
        x, residual = self.mlp_norm.add(x, normed if self.norm_before_residual else state)
        return self.mlp(x, batch), residual


class Eagle3(SeparateHead):
    """An EAGLE3 head: one layer, which continues from its own state after the first draft."""

    title = "an EAGLE3 head"

    def build(self, weights: Weights) -> None:
        config = self.config
        layer_name = "layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer"
        self.layer = _Eagle3Layer(weights / layer_name, self)
        self.cached_layers = [self.layer.mixer.core]

        # Some heads normalise the model's states: each by itself, or all as one vector.
        count = len(self.aux_layers)
        self.fc_norms = []
        if config.get("fc_norm"):
            size = self.fc_width // count
            self.fc_norms = [self.make_norm(weights / "fc_norm" / index, size) for index in range(count)]
        self.input_norm = None
        if config.get("norm_before_fc"):
            self.input_norm = self.make_norm(weights / "input_norm", self.fc_width)

    def first_state(self, hidden: Tensor, aux_states: list[Tensor]) -> Tensor:
        states = [self.unrotate(state) for state in aux_states]
        for index, norm in enumerate(self.fc_norms):
            states[index] = norm(states[index])
        x = torch.cat(states, dim=1)
        return self.fc(self.input_norm(x) if self.input_norm else x)

    def __call__(self, token_ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.layer(self.embed(token_ids), state, self.rotation(batch), batch)
        normed, state = self.norm.add(x, residual)
        return normed, normed if self.config.get("norm_output") else state

    def propose(self, hidden: Tensor) -> Tensor:
        return self.model_token_ids.index_select(0, super().propose(hidden))


# Block drafts


class _BlockAttention(SelfAttention):
    """Attention from a block to itself and to its context, whose keys and values come from the model."""

    def write_context(self, states: Tensor, rotate: Rotation, batch: Batch) -> None:
        assert self.k_norm
        heads = self.qkv_proj(states).view(len(states), -1, self.head_dim)
        _, k, v = heads.split_with_sizes(self.qkv_counts, dim=1)
        self.core.write(rotate(self.k_norm(k)), v, batch)


class DFlash(SeparateHead):
    """A DFlash head: a few Qwen3 layers, which fill in a block of mask tokens after the newest token.

    The head never runs over the earlier tokens. Each layer projects their keys and values from the model's
    states. The block's own keys and values go after those in the cache, and the next step overwrites them.

        tokens   ... the cat sat   on   MASK  MASK  MASK
                 --- context ---   -------- block ------
        drafts                          the   mat   .

    With `sample_from_anchor`, each row predicts the token after it instead, so the block is one row shorter.
    """

    title = "a DFlash head"
    first_pass_attends = False

    def build(self, weights: Weights) -> None:
        config = self.config
        size = config.hidden_size
        check_number("the head's mask_token_id", config.mask_token_id, 0, config.vocab_size - 1, whole=True)
        self.state_norm = self.make_norm(weights / "hidden_norm", size)
        self.mixers = []
        self.layers = []
        for index in range(config.num_hidden_layers):
            layer = weights / "layers" / index
            mixer = _BlockAttention(layer / "self_attn", config, qk_norm=self.make_norm)
            mlp = MLP(layer / "mlp", size, config.intermediate_size)
            self.mixers.append(mixer)
            self.layers.append(DecoderLayer(layer, size, self.make_norm, mixer, mlp))
        self.cached_layers = [mixer.core for mixer in self.mixers]
        self.first_draft_row = _first_draft_row(config)

    def later_passes(self, num_drafts: int) -> list[int]:
        return [self.first_draft_row + num_drafts]

    def first_state(self, hidden: Tensor, aux_states: list[Tensor]) -> Tensor:
        return self.state_norm(self.fc(torch.cat([self.unrotate(state) for state in aux_states], dim=1)))

    def draft(self, states: Tensor, first: Batch, *later: Batch) -> Tensor:
        rotate = self.rotation(first)
        for mixer in self.mixers:
            mixer.write_context(states, rotate, first)

        (block,) = later
        last_rows = first.on_device.logits_indices[: len(block.kv_lens)]
        newest = first.on_device.token_ids.index_select(0, last_rows)
        token_ids = F.pad(newest[:, None], (0, block.query_len - 1), value=self.config.mask_token_id)

        rotate = self.rotation(block)
        x = self.embed(token_ids.flatten())
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual, rotate, block)
        x, _ = self.norm.add(x, residual)

        x = x.unflatten(0, token_ids.shape)[:, self.first_draft_row :]
        logits = self.lm_head(x.flatten(0, 1).contiguous())
        return self.choose(logits.unflatten(0, x.shape[:2]), newest)

    def choose(self, logits: Tensor, newest: Tensor) -> Tensor:
        """Return the drafts [B, K], given their logits [B, K, vocabulary] and the tokens before them [B]."""
        return self.best_tokens(logits.flatten(0, 1)).view(len(logits), -1)


class DSpark(DFlash):
    """A DSpark head: DFlash, with a low-rank bias on each draft's logits from the token before it."""

    title = "a DSpark head"

    def build(self, weights: Weights) -> None:
        super().build(weights)
        rank = self.config.markov_rank
        # Both matrices are replicated, so that the loop in `choose` has no communication.
        markov = weights / "markov_head"
        self.markov_table = (markov / "markov_w1.weight").load([self.config.vocab_size, rank])
        self.markov_proj = replicated_linear(markov / "markov_w2", (len(self.model_token_ids), rank))
        weights.skip_each("confidence_head")  # it could shorten a block, but a step verifies all the drafts

    def choose(self, logits: Tensor, newest: Tensor) -> Tensor:
        tokens = [newest]
        for unbiased in logits.unbind(1):
            bias = self.markov_proj(F.embedding(tokens[-1], self.markov_table))
            tokens.append(self.best_tokens(unbiased + bias))
        return torch.stack(tokens[1:], dim=1)


# A head's config.json, as EAGLE, SpecForge and the speculators library write it

_HEADS: dict[str, type[SeparateHead]] = {"eagle3": Eagle3, "dflash": DFlash, "dspark": DSpark}
# The only value that these heads compute, for settings that have no tensor of their own to be rejected by.
_REQUIRED = {
    "hidden_act": "silu",
    "markov_head_type": "vanilla",
    "use_aux_hidden_state": True,
    "is_neox_style": True,
    "use_swa": False,
    "attention_value_scale": 1,
    "logit_scale": 1,
}


def read_head_config(speculative: SpeculativeConfig) -> ModelConfig:
    """Read and check the config of a head that has its own folder. Its sections are lifted to the top."""
    folder = Path(str(speculative.model))
    values = ModelConfig(folder).values
    for section in ("transformer_layer_config", "eagle_config", "dflash_config"):
        values = values.get(section, {}) | values
    config = ModelConfig(folder, values)
    config.check_numbers()

    method = _method_of(config)
    if method != speculative.method:
        remedy = f", or the method {method}" if method in _HEADS else ""
        raise ValueError(
            f"{folder} holds a {config.architecture}; "
            f"give speculative_config {_HEADS[speculative.method].title}{remedy}"
        )
    for key, value in _REQUIRED.items():
        if config.get(key, value) != value:
            raise ValueError(f"{folder} has {key}={config.get(key)!r}; use a draft head with {value!r}")
    if method == "eagle3":
        return config

    max_drafts = config.block_size - _first_draft_row(config)
    if speculative.num_speculative_tokens > max_drafts:
        raise ValueError(f"the block of {folder} holds {max_drafts} drafts; lower num_speculative_tokens")
    if not _named_layers(config):
        raise ValueError(f"{folder} does not say which layers it reads; add target_layer_ids to its config")
    if (folder / "mask_embedding.pt").exists():
        raise ValueError(f"{folder} has a mask_embedding.pt; move it into the head's embed_tokens.weight")
    return config


def _method_of(config: ModelConfig) -> str | None:
    if declared := config.get("speculators_model_type"):
        return declared
    if "mask_token_id" in config.values:
        return "dspark" if "markov_rank" in config.values else "dflash"
    # EAGLE's own trainer names the architecture LlamaForCausalLM.
    if "draft_vocab_size" in config.values or "Eagle3" in str(config.architecture):
        return "eagle3"
    return None


def _first_draft_row(config: ModelConfig) -> int:
    """Return the first row of a block that gives a draft."""
    return 0 if config.get("sample_from_anchor", _method_of(config) == "dspark") else 1


def _named_layers(config: ModelConfig) -> list[int]:
    """Return the layers whose inputs the head reads. Some spellings list the layers before those."""
    key = "eagle_aux_hidden_state_layer_ids"
    inputs = config.get(key) or config.get("aux_hidden_state_layer_ids") or config.get("layer_ids")
    outputs = config.get("target_layer_ids", [])
    # In `eagle_config`, both meanings are in use. A head first reads the input of layer 2, which tells them
    # apart.
    if inputs and inputs == config.get("eagle_config", {}).get(key) and inputs[0] != 2:
        outputs = inputs
    return [index + 1 for index in outputs] or inputs


def make_head(
    speculative: SpeculativeConfig,
    weights: Weights,
    config: ModelConfig,
    model: Model,
    unrotate: TensorFunction,
) -> DraftHead:
    return _HEADS[speculative.method](weights, config, model, unrotate)
