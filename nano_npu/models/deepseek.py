"""DeepSeek V2, V3, R1 and V3.2: latent attention, grouped routing and shared experts."""

from dataclasses import replace

from torch import Tensor

from nano_npu.attention import AttentionSpec, LatentAttention, SparseAttention
from nano_npu.batch import Batch
from nano_npu.checkpoint.files import Weights
from nano_npu.layers.dense import MLP, Embedding, FeedForward, LayerNorm, LMHead, RMSNorm, linear
from nano_npu.layers.moe import MoE, grouped_router
from nano_npu.layers.rope import Rotation, yarn_gain
from nano_npu.model_config import ModelConfig
from nano_npu.models.draft_heads import DraftHead, Mtp
from nano_npu.models.llama import Llama, Mixer
from nano_npu.quant import Shard, read_float

_INNER_EPS = 1e-6  # whatever the config says


class Indexer:
    """V3.2's cheap scores, by which each query picks its keys. Every rank has all of it, and picks alike.

    The original also applies a Hadamard rotation and constant factors, which change no ranking.
    """

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.heads, size, hidden = config.index_n_heads, config.index_head_dim, config.hidden_size
        self.q = linear(Shard(weights / "wq_b", (self.heads * size, config.q_lora_rank)))
        self.k = linear(Shard(weights / "wk", (size, hidden)))
        self.k_norm = LayerNorm(weights / "k_norm", size)
        self.head_weights = linear(Shard(weights.unquantized / "weights_proj", (self.heads, hidden)))

    def __call__(self, x: Tensor, q_latent: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        q, k = self.q(q_latent).unflatten(1, (self.heads, -1)), self.k_norm(self.k(x))[:, None]
        return rotate(q), rotate(k), self.head_weights(x)


class MLA:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        tp, device = weights.parallel.attn_tp, weights.device
        hidden, heads = config.hidden_size, config.num_attention_heads
        latent_size, q_rank = config.kv_lora_rank, config.get("q_lora_rank")
        self.key_size, rope_size = config.qk_nope_head_dim, config.qk_rope_head_dim
        q_size, value_size = self.key_size + rope_size, config.v_head_dim
        self.num_heads, self.kv_sizes = heads // tp.size, [latent_size, rope_size]
        self.interleaved = config.get("rope_interleave", True)

        self.q_down = q_rank and linear(Shard(weights / "q_a_proj", (q_rank, hidden)))
        self.q_norm = q_rank and RMSNorm(weights / "q_a_layernorm", q_rank, _INNER_EPS)
        q_weights = weights / ("q_b_proj" if q_rank else "q_proj")
        self.q = linear(Shard(q_weights, (heads * q_size, q_rank or hidden), tp.shard(heads, q_size)))
        self.kv = linear(Shard(weights / "kv_a_proj_with_mqa", (latent_size + rope_size, hidden)))
        self.kv_norm = RMSNorm(weights / "kv_a_layernorm", latent_size, _INNER_EPS)
        self.out = linear(
            Shard(weights / "o_proj", (hidden, heads * value_size), columns=tp.shard(heads, value_size))
        )

        # Absorbing multiplies by this small matrix from the other side, which no quantised operator can.
        kv_size = self.key_size + value_size
        up = read_float(
            Shard(weights / "kv_b_proj", (heads * kv_size, latent_size), tp.shard(heads, kv_size))
        )
        halves = up.unflatten(0, (-1, kv_size)).split([self.key_size, value_size], dim=1)
        to_keys, to_values = (device.place(half, device.dtype) for half in halves)

        rope = config.rope
        gain = yarn_gain(rope, rope.get("mscale_all_dim", 0)) if rope["rope_type"] == "yarn" else 1
        spec = AttentionSpec(self.num_heads, 1, latent_size + rope_size, latent_size, q_size**-0.5 * gain**2)
        self.indexer = Indexer(weights / "indexer", config) if config.get("index_head_dim") else None
        if self.indexer:
            spec = replace(
                spec,
                index_head_dim=config.index_head_dim,
                index_heads=config.index_n_heads,
                index_topk=config.index_topk,
            )
        self.core = (SparseAttention if self.indexer else LatentAttention)(spec, device, to_keys, to_values)

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        q_latent = self.q_norm(self.q_down(x)) if self.q_down else x
        q = self.q(q_latent).unflatten(1, (self.num_heads, -1))
        q, q_rope = q[..., : self.key_size], q[..., self.key_size :]
        latent, k_rope = self.kv(x)[:, None].split(self.kv_sizes, dim=2)
        turn = rotate.interleaved if self.interleaved else rotate
        index = self.indexer(x, q_latent, rotate) if self.indexer else ()
        return self.out(self.core(q, turn(q_rope), self.kv_norm(latent), turn(k_rope), batch, *index))


class DeepseekV2(Llama):
    sigmoid_routing = False

    def rope_size(self) -> int:
        return self.config.qk_rope_head_dim

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        return MLA(layer / "self_attn", self.config)

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        if index < config.get("first_k_dense_replace", 0) or not config.num_experts:
            return super().make_mlp(weights, index)
        is_grouped = self.sigmoid_routing or config.get("topk_method") == "group_limited_greedy"
        groups = (config.n_group, config.topk_group) if is_grouped else (1, 1)
        router = grouped_router(weights / "gate", config, self.sigmoid_routing, *groups)
        width = config.get("n_shared_experts", 0) * config.moe_intermediate_size
        shared = MLP(weights / "shared_experts", config.hidden_size, width).partial_sum if width else None
        return MoE(weights / "experts", config, router, shared)


class DeepseekV3(DeepseekV2):
    sigmoid_routing = True

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        for extra in range(config.get("num_nextn_predict_layers", 1)):
            (weights / "model.layers" / (config.num_hidden_layers + extra)).skip()

    def make_mtp(self, weights: Weights) -> DraftHead:
        config, index = self.config, self.config.num_hidden_layers
        is_dropped = self.lacks(weights, f"model.layers.{index}.enorm.weight")
        if is_dropped or not config.get("num_nextn_predict_layers", 1):
            return super().make_mtp(weights)
        weights = weights / "model.layers" / index
        names = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        mtp = Mtp(self, self.make_layer(weights, index), *(weights / name for name in names))
        # Copies of the model's own, unless a quantiser has rotated those.
        shape = (config.vocab_size, config.hidden_size)
        if weights.has("embed_tokens.weight"):
            mtp.embed = Embedding(weights / "embed_tokens", shape)
        if weights.has("shared_head.head.weight"):
            mtp.lm_head = LMHead(weights / "shared_head.head", shape)
        return mtp
