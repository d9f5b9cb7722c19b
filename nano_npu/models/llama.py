"""Llama: the base decoder. Every other family overrides parts of it.

Activations are flat: [T, H] for the T tokens of a step, whichever requests they belong to.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from nano_npu.attention import Attention, AttentionSpec
from nano_npu.batch import Batch
from nano_npu.checkpoint import Shard, Weights
from nano_npu.layers.dense import MLP, Embedding, FeedForward, LMHead, RMSNorm, linear, row_parallel_linear
from nano_npu.layers.fused_norms import norm_before
from nano_npu.layers.rope import Rope, Rotation
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import DraftHead, Layer, Mixer, Model
from nano_npu.quant import Activations

MakeNorm = Callable[[Weights, int], RMSNorm]


class SelfAttention:
    """Grouped-query attention. Each rank has some of the heads, and returns a partial sum of the output."""

    vectors_per_query = 1  # how many vectors of size `head_dim` q_proj produces for each head

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        *,
        qkv_bias: bool = False,  # True requires a bias; otherwise one is used if the checkpoint has it
        o_bias: bool = False,
        qk_norm: MakeNorm | None = None,
        scale: float | None = None,
        input_size: int | None = None,
    ) -> None:
        tp = weights.parallel.attn_tp
        num_heads = config.num_attention_heads
        head_dim = config.head_dim
        spec = AttentionSpec(
            num_heads=num_heads // tp.size,
            num_kv_heads=max(config.num_key_value_heads // tp.size, 1),  # replicated if there are too few
            head_dim=head_dim,
            scale=scale or head_dim**-0.5,
        )
        self.core = Attention(spec, weights.device)
        self.head_dim = head_dim
        self.qkv_counts = [spec.num_heads * self.vectors_per_query, spec.num_kv_heads, spec.num_kv_heads]

        self.qkv_proj = linear(*self.qkv_shards(weights, config, input_size or config.hidden_size, qkv_bias))
        # Only this layer reads the input, so the previous norm may quantise it.
        self.sole_reader = self.qkv_proj
        self.o_proj = row_parallel_linear(
            weights / "o_proj",
            shape=(config.hidden_size, num_heads * head_dim),
            columns=tp.shard(num_heads, head_dim),
            bias=o_bias,
        )
        self.q_norm = qk_norm(weights / "q_norm", head_dim) if qk_norm else None
        self.k_norm = qk_norm(weights / "k_norm", head_dim) if qk_norm else None

    def qkv_shards(self, weights: Weights, config: ModelConfig, input_size: int, bias: bool) -> list[Shard]:
        """Return where the checkpoint has this rank's heads of q, k and v. They are fused into one matmul."""

        def shard(name: str, num_heads: int, width: int) -> Shard:
            rows = weights.parallel.attn_tp.shard(num_heads, width)
            return Shard(weights / name, (num_heads * width, input_size), rows, needs_bias=bias)

        return [
            shard("q_proj", config.num_attention_heads, config.head_dim * self.vectors_per_query),
            shard("k_proj", config.num_key_value_heads, config.head_dim),
            shard("v_proj", config.num_key_value_heads, config.head_dim),
        ]

    def __call__(self, x: Activations, rotate: Rotation, batch: Batch) -> Tensor:
        heads = self.qkv_proj(x).view(len(x), -1, self.head_dim)
        q, k, v = heads.split_with_sizes(self.qkv_counts, dim=1)
        return self.o_proj(self.attend(q, k, v, rotate, batch))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        """Compute the input of o_proj from the heads, each [T, heads, head_dim]."""
        if self.q_norm and self.k_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        q, k = rotate.both(q, k)
        return self.core(q, k, v, batch)


class DecoderLayer:
    """`h += mixer(norm(h))`, then `h += mlp(norm(h))`.

    h is passed as two tensors, `x` and `residual`, so that the next norm's kernel can do each addition.
    """

    def __init__(self, weights: Weights, size: int, norm: MakeNorm, mixer: Mixer, mlp: FeedForward) -> None:
        self.tp = weights.parallel.attn_tp
        self.mixer_norm = norm_before(mixer, norm(weights / "input_layernorm", size), weights.device)
        self.mixer = mixer
        self.mlp_norm = norm_before(mlp, norm(weights / "post_attention_layernorm", size), weights.device)
        self.mlp = mlp

    def __call__(
        self, x: Tensor, residual: Tensor | None, rotate: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        normed: Any  # floats, or int8 for a layer that asks for it
        normed, residual = self.mixer_norm.add(x, residual)
        x = self.tp.all_reduce(self.mixer(normed, rotate, batch))
        normed, residual = self.mlp_norm.add(x, residual)
        return self.mlp(normed, batch), residual


class Llama(Model):
    """The embedding, the layers and a final norm. A family overrides the hooks below where it differs."""

    prefix = "model"  # of the checkpoint's names, apart from the LM head's
    mlp_name = "mlp"
    # For keys that config.json lacks, where the family's config class in transformers differs from Llama's.
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        body = weights / self.prefix
        self.embed = self.make_embedding(weights)
        self.lm_head = self.make_lm_head(weights / "lm_head")
        self.rope = self.make_rope(weights)
        self.layers = [
            self.make_layer(body / "layers" / index, index) for index in range(config.num_hidden_layers)
        ]
        self.norm = self.make_norm(body / "norm", config.hidden_size)
        # Windows are set here, so that no override of `make_layer` or `make_mixer` can lose them.
        for index, layer in enumerate(self.layers):
            core = layer.mixer.core
            if isinstance(core, Attention) and (window := self.window(index)):
                core.spec = replace(core.spec, window=window)

    def __call__(
        self, token_ids: Tensor, batch: Batch, aux_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        layer_inputs = {}  # only a draft head wants any
        rotate = self.rope(batch.on_device.positions)

        x = self.embed_inputs(token_ids, batch)
        residual = None
        for index, layer in enumerate(self.layers):
            if index in aux_layers:
                layer_inputs[index] = x if residual is None else x + residual
            x, residual = layer(x, residual, rotate, batch)
            x = self.after_layer(index, x, batch)
        x, residual = self.norm.add(x, residual)

        layer_inputs[len(self.layers)] = residual
        return x, [layer_inputs[index] for index in aux_layers]

    # Hooks in the forward pass

    def embed_inputs(self, token_ids: Tensor, batch: Batch) -> Tensor:
        return self.embed(token_ids)

    def after_layer(self, index: int, x: Tensor, batch: Batch) -> Tensor:
        return x

    # Hooks that build the parts

    def make_embedding(self, checkpoint: Weights) -> Embedding:
        config = self.config
        table = checkpoint / self.prefix / "embed_tokens"
        head = checkpoint / "lm_head"
        if config.get("tie_word_embeddings") and head.has("weight") and not table.has("weight"):
            table = head  # some tools keep the other name of a shared tensor
        return Embedding(table, (config.vocab_size, config.hidden_size))

    def make_layer(self, weights: Weights, index: int) -> Layer:
        mixer = self.make_mixer(weights, index)
        mlp = self.make_mlp(weights / self.mlp_name, index)
        return DecoderLayer(weights, self.config.hidden_size, self.make_norm, mixer, mlp)

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        bias = self.config.get("attention_bias", False)
        return SelfAttention(layer / "self_attn", self.config, qkv_bias=bias, o_bias=bias)

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        return MLP(weights, config.hidden_size, config.intermediate_size, config.get("mlp_bias", False))

    def make_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps)

    def window(self, index: int) -> int | None:
        """Return the size of this layer's sliding window, or None if the layer sees all earlier tokens."""
        config = self.config
        slides = config.layer_is("layer_types", index, "sliding_attention", self.slides(index))
        return config.get("sliding_window") if slides and config.get("use_sliding_window", True) else None

    def slides(self, index: int) -> bool:
        """Return whether this layer has the sliding window, in a config without `layer_types`."""
        return False

    def make_rope(self, weights: Weights) -> Rope:
        return Rope.from_config(weights.device, self.config.rope, self.rope_size(), self.rope_axes())

    def rope_size(self) -> int:
        """Return how many of a head's values are rotated."""
        return int(self.config.head_dim * self.config.rope["partial_rotary_factor"])

    def rope_axes(self) -> Tensor | None:
        """For M-RoPE, return the position axis that each frequency uses."""
        return None

    def make_lm_head(self, weights: Weights) -> LMHead:
        config = self.config
        tied = self.embed if config.get("tie_word_embeddings") else None
        return LMHead(weights, (config.vocab_size, config.hidden_size), tied)

    def make_mtp(self, weights: Weights) -> DraftHead:
        message = "this model has no MTP layer; use the method ngram or eagle3 in speculative_config"
        files = self.config.folder.glob("*.safetensors")
        if extras := [path.name for path in files if path.stem != "model" and "-of-" not in path.stem]:
            message += f". If one of {extras} holds the layer, list its tensors in the weights' index"
        raise ValueError(message)

    def was_dropped(self, weights: Weights, name: str) -> bool:
        """Return whether a tensor is missing. Fine-tunes often drop a part that their config still lists."""
        # Dummy weights list no tensors, but supply any.
        is_dummy = not weights.has(f"{self.prefix}.norm.weight")
        return not is_dummy and not weights.has(name)
