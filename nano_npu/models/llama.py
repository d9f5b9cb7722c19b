"""Llama: the decoder that every other family changes a part of."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from nano_npu.attention import Attention, AttentionSpec, CachedLayer
from nano_npu.batch import Batch
from nano_npu.checkpoint.files import Weights
from nano_npu.layers.dense import MLP, Embedding, FeedForward, LMHead, RMSNorm, linear
from nano_npu.layers.rope import Rope, Rotation
from nano_npu.model_config import ModelConfig
from nano_npu.quant import Shard

if TYPE_CHECKING:
    from nano_npu.models.draft_heads import DraftHead
    from nano_npu.models.vision import VisionTower

MakeNorm = Callable[[Weights, int], RMSNorm]


class Mixer(Protocol):
    """The half of a layer that looks at other tokens. It returns this rank's term of a sum."""

    @property
    def core(self) -> CachedLayer: ...

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor: ...


class SelfAttention:
    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        biased: str = "",  # which of "qkvo" must have a bias
        qk_norm: MakeNorm | None = None,
        gated: bool = False,  # each query head is followed by a gate on its output
        input_size: int = 0,
    ) -> None:
        tp, size, hidden = weights.parallel.attn_tp, config.head_dim, config.hidden_size
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        spec = AttentionSpec(heads // tp.size, max(kv_heads // tp.size, 1), size, size, size**-0.5)
        self.core = Attention(spec, weights.device)

        def part(name: str, count: int, width: int) -> Shard:
            shape = (count * width, input_size or hidden)
            return Shard(weights / f"{name}_proj", shape, tp.shard(count, width), needs_bias=name in biased)

        query_size = 2 * size if gated else size
        self.qkv = linear(part("q", heads, query_size), part("k", kv_heads, size), part("v", kv_heads, size))
        shape, own = (hidden, heads * size), tp.shard(heads, size)
        self.out = linear(Shard(weights / "o_proj", shape, columns=own, needs_bias="o" in biased))
        self.norms = qk_norm and (qk_norm(weights / "q_norm", size), qk_norm(weights / "k_norm", size))
        self.gated, self.size = gated, size
        self.head_counts = [spec.num_heads * query_size // size, spec.num_kv_heads, spec.num_kv_heads]

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        q, k, v = self.qkv(x).view(len(x), -1, self.size).split_with_sizes(self.head_counts, dim=1)
        if self.gated:
            q, gate = q[:, ::2], q[:, 1::2]
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        out = self.core(rotate(q), rotate(k), v, batch)
        return self.out(out * gate.sigmoid().flatten(1) if self.gated else out)


class DecoderLayer:
    """The residual travels beside x, so that each norm's kernel can do the addition."""

    def __init__(self, weights: Weights, size: int, norm: MakeNorm, mixer: Mixer, mlp: FeedForward) -> None:
        self.tp, self.mixer, self.mlp = weights.parallel.attn_tp, mixer, mlp
        self.mixer_norm = norm(weights / "input_layernorm", size)
        self.mlp_norm = norm(weights / "post_attention_layernorm", size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, rotate: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return self.after_norm(*self.mixer_norm.add(x, residual), rotate, batch)

    def after_norm(
        self, x: Tensor, residual: Tensor, rotate: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x = self.tp.all_reduce(self.mixer(x, rotate, batch))
        x, residual = self.mlp_norm.add(x, residual)
        return self.mlp(x, batch), residual


class Llama:
    """A family overrides the `make_` methods that differ."""

    prefix = "model"
    vision: "VisionTower | None" = None

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.config, body = config, weights / self.prefix
        shape = (config.vocab_size, config.hidden_size)
        self.embed = Embedding(body / "embed_tokens", shape)
        self.lm_head = LMHead(
            weights / "lm_head", shape, self.embed if config.get("tie_word_embeddings") else None
        )
        self.rope = Rope.from_config(weights.device, config.rope, self.rope_size())
        self.layers = [
            self.make_layer(body / "layers" / index, index) for index in range(config.num_hidden_layers)
        ]
        self.norm = self.make_norm(body / "norm", config.hidden_size)

    @property
    def biased(self) -> str:
        return "qkvo" if self.config.get("attention_bias") else ""

    def rope_size(self) -> int:
        return int(self.config.head_dim * self.config.rope["partial_rotary_factor"])

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        mixer, mlp = self.make_mixer(weights, index), self.make_mlp(weights / "mlp", index)
        return DecoderLayer(weights, self.config.hidden_size, self.make_norm, mixer, mlp)

    def make_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps)

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        return SelfAttention(layer / "self_attn", self.config, self.biased)

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        return MLP(weights, config.hidden_size, config.intermediate_size, config.get("mlp_bias", False))

    def make_mtp(self, weights: Weights) -> "DraftHead":
        """The multi-token prediction layer that some checkpoints carry."""
        raise ValueError("this model has no MTP layer; use the method ngram or eagle3 in speculative_config")

    def lacks(self, weights: Weights, name: str) -> bool:
        """Fine-tunes often drop a part that their config still lists. Dummy weights have every part."""
        return weights.has(f"{self.prefix}.norm.weight") and not weights.has(name)

    def __call__(
        self, token_ids: Tensor, batch: Batch, aux_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden states, and the inputs of the layers in `aux_layers`."""
        x, residual, aux_states = self.embed(token_ids), None, {}
        for row, features in batch.images:
            x[row : row + features.shape[1]] = features[0]
        rotate = self.rope(batch.on_device.positions)
        for index, layer in enumerate(self.layers):
            if index in aux_layers:
                aux_states[index] = x if residual is None else x + residual
            x, residual = layer(x, residual, rotate, batch)
            for row, features in batch.images:
                if index + 1 < len(features):  # deepstack: early layers get more of the picture
                    x[row : row + features.shape[1]] += features[index + 1]
        x, aux_states[len(self.layers)] = self.norm.add(x, residual)
        return x, [aux_states[index] for index in aux_layers]
