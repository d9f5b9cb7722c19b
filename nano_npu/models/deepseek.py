"""DeepSeek V2, V3, R1 and V3.2: latent attention, grouped routing and shared experts."""

from torch import Tensor

from nano_npu.attention import (
    IndexInputs,
    IndexSpec,
    LatentAttention,
    LatentSpec,
    SparseAttention,
    UpProjections,
)
from nano_npu.batch import Batch
from nano_npu.checkpoint import Shard, Weights, read_float
from nano_npu.layers.dense import (
    MLP,
    Embedding,
    FeedForward,
    LayerNorm,
    LMHead,
    RMSNorm,
    column_parallel_linear,
    replicated_linear,
    row_parallel_linear,
)
from nano_npu.layers.dispatch import Router
from nano_npu.layers.latent import LatentInputs, Projection, Prolog
from nano_npu.layers.moe import MoE, grouped_router
from nano_npu.layers.rope import Rotation, yarn_gain
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import DraftHead, Mixer
from nano_npu.models.draft_heads import Mtp
from nano_npu.models.llama import Llama
from nano_npu.quant import FLOAT, Activations, Matrix, make_linear


class Indexer:
    """V3.2's indexer: cheap scores by which each query selects its keys. It is replicated on every rank.

    The original also applies a Hadamard rotation and constant factors, which do not change the ranking.
    """

    def __init__(self, weights: Weights, config: ModelConfig, interleaved_rope: bool = False) -> None:
        self.is_interleaved = interleaved_rope
        num_heads = config.index_n_heads
        head_dim = config.index_head_dim
        self.spec = IndexSpec(num_heads, head_dim, config.index_topk)
        self.q_proj = replicated_linear(weights / "wq_b", (num_heads * head_dim, config.q_lora_rank))
        self.k_proj = replicated_linear(weights / "wk", (head_dim, config.hidden_size))
        self.k_norm = LayerNorm(weights / "k_norm", head_dim)
        self.weights_proj = replicated_linear(
            weights.unquantized / "weights_proj", (num_heads, config.hidden_size)
        )

    def __call__(self, x: Tensor, q_latent: Activations, rotate: Rotation) -> IndexInputs:
        q = self.q_proj(q_latent).unflatten(1, (self.spec.num_heads, -1))
        k = self.k_norm(self.k_proj(x))[:, None]
        if self.is_interleaved:
            q = rotate.interleaved(q)
            k = rotate.interleaved(k)
        else:
            q, k = rotate.both(q, k)
        return IndexInputs(q, k, self.weights_proj(x))


class MLA:
    """The projections around multi-head latent attention, which is sparse if the model has indexers.

    Each rank has some of the heads, and returns a partial sum of the output. The latent is replicated.
    """

    def __init__(self, weights: Weights, config: ModelConfig, indexer: Indexer | None = None) -> None:
        tp = weights.parallel.attn_tp
        hidden_size = config.hidden_size
        num_heads = config.num_attention_heads
        latent_dim = config.kv_lora_rank
        rope_dim = config.qk_rope_head_dim
        query_dim = config.qk_nope_head_dim + rope_dim  # a part that is not rotated, then one that is
        scale = query_dim**-0.5
        if config.rope["rope_type"] == "yarn":
            # The gain is applied here, for both queries and keys, so that it reaches their unrotated parts.
            scale *= yarn_gain(config.rope, config.rope.get("mscale_all_dim", 0)) ** 2
        spec = LatentSpec(num_heads // tp.size, latent_dim, rope_dim, scale)

        # In the larger models, queries pass through a latent too.
        q_rank = config.get("q_lora_rank")
        q_down = None
        # The latents' norms use the config's epsilon, as in vLLM and SGLang. transformers always uses 1e-6.
        if q_rank:
            q_down = Projection(
                replicated_linear(weights / "q_a_proj", (q_rank, hidden_size)),
                RMSNorm(weights / "q_a_layernorm", q_rank, config.rms_norm_eps),
            )
        q_up = column_parallel_linear(
            weights / ("q_b_proj" if q_rank else "q_proj"),
            shape=(num_heads * query_dim, q_rank or hidden_size),
            rows=tp.shard(num_heads, query_dim),
        )
        kv_down = Projection(
            replicated_linear(weights / "kv_a_proj_with_mqa", (latent_dim + rope_dim, hidden_size)),
            RMSNorm(weights / "kv_a_layernorm", latent_dim, config.rms_norm_eps),
        )
        self.o_proj = row_parallel_linear(
            weights / "o_proj",
            shape=(hidden_size, num_heads * config.v_head_dim),
            columns=tp.shard(num_heads, config.v_head_dim),
        )

        up = _read_up_projections(weights / "kv_b_proj", config)
        self.indexer = indexer  # None in a layer that reuses picks
        self.core: LatentAttention | SparseAttention
        if config.get("index_head_dim"):
            self.core = SparseAttention(spec, indexer.spec if indexer else None, up, weights.device)
        else:
            self.core = LatentAttention(spec, up, weights.device)

        inputs = LatentInputs(self.core, q_down, q_up, kv_down, config.get("rope_interleave", True))
        self.inputs: LatentInputs | Prolog = inputs
        indexer_takes_int8 = indexer is None or indexer.q_proj.takes_int8  # the prolog's query latent is int8
        if Prolog.fits(inputs) and indexer_takes_int8:
            self.inputs = Prolog(inputs)

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        queries, q_latent = self.inputs(x, rotate, batch)
        if isinstance(self.core, LatentAttention):
            return self.o_proj(self.core(queries, batch))
        index = self.indexer(x, q_latent, rotate) if self.indexer else None
        return self.o_proj(self.core(queries, index, batch))


def _read_up_projections(weights: Weights, config: ModelConfig) -> UpProjections:
    """Read the up-projections as floats.

    The absorbed form multiplies by this small matrix transposed, which no quantised operator can do.
    """
    device = weights.device
    num_heads = config.num_attention_heads
    sizes = [config.qk_nope_head_dim, config.v_head_dim]  # each head has its key's rows, then its value's
    width = sum(sizes)
    rows = weights.parallel.attn_tp.shard(num_heads, width)
    matrix = read_float(Shard(weights, (num_heads * width, config.kv_lora_rank), rows))
    to_keys, to_values = matrix.unflatten(0, (-1, width)).split(sizes, dim=1)
    return UpProjections(
        device.ops, device.place(to_keys, device.dtype), device.place(to_values.mT, device.dtype)
    )


class DeepseekV2(Llama):
    """MLA in every layer. After the first few layers, the MLP is routed experts beside shared ones."""

    def rope_size(self) -> int:
        return self.config.qk_rope_head_dim

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        return MLA(layer / "self_attn", self.config, self.make_indexer(layer / "self_attn.indexer", index))

    def make_indexer(self, weights: Weights, index: int) -> Indexer | None:
        return Indexer(weights, self.config) if self.config.get("index_head_dim") else None

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        is_early = index < config.get("first_k_dense_replace", 0)
        if config.layer_is("mlp_layer_types", index, "dense", is_early) or not config.num_experts:
            return super().make_mlp(weights, index)
        router = self.make_router(weights / "gate")
        shared_width = config.get("n_shared_experts", 0) * config.moe_intermediate_size
        shared = None
        if shared_width:
            shared = MLP(weights / "shared_experts", config.hidden_size, shared_width).partial_sum
        return MoE(weights / "experts", config, router, shared)

    def make_router(self, weights: Weights) -> Router:
        config = self.config
        is_grouped = config.get("topk_method") == "group_limited_greedy"
        num_groups = config.n_group if is_grouped else 1
        top_groups = config.topk_group if is_grouped else 1
        return grouped_router(weights, config, sigmoid=False, num_groups=num_groups, top_groups=top_groups)


class DeepseekV3(DeepseekV2):
    """Routes by sigmoid scores, and stores its MTP layers as layers after the last."""

    defaults = Llama.defaults | {
        "routed_scaling_factor": 2.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
    }

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self.num_mtp_layers = config.get("num_nextn_predict_layers", 1)
        for offset in range(self.num_mtp_layers):  # they are read only if drafts are asked for
            (weights / "model.layers" / (config.num_hidden_layers + offset)).skip()
        (weights / "rot.weight").skip()  # so is this

    def make_router(self, weights: Weights) -> Router:
        config = self.config
        return grouped_router(
            weights, config, sigmoid=True, num_groups=config.n_group, top_groups=config.topk_group
        )

    def make_mtp(self, weights: Weights) -> DraftHead:
        config = self.config
        index = config.num_hidden_layers
        if not self.num_mtp_layers or self.was_dropped(weights, f"model.layers.{index}.enorm.weight"):
            return super().make_mtp(weights)

        layer = weights / "model.layers" / index
        mtp = Mtp(
            self,
            self.make_layer(layer, index),
            token_norm=layer / "enorm",
            state_norm=layer / "hnorm",
            input_proj=layer / "eh_proj",
            final_norm=layer / "shared_head.norm",
        )
        # These two are copies of the model's, unless a quantiser has rotated the model's.
        shape = (config.vocab_size, config.hidden_size)
        if layer.has("embed_tokens.weight"):
            mtp.embed = Embedding(layer / "embed_tokens", shape)
        if layer.has("shared_head.head.weight"):
            mtp.lm_head = LMHead(layer / "shared_head.head", shape)

        # ModelSlim's rotated GLM-5 has a matrix that restores the state which the layer was trained on.
        if (config.folder / "rot.safetensors").exists():
            matrix = weights.checkpoint.read_side_file("rot.safetensors", "rot.weight")
            if matrix is not None:  # dummy weights read no files
                restore = make_linear(Matrix("rot", FLOAT, matrix), weights.device)
                norm = mtp.state_norm
                mtp.state_norm = lambda state: norm(restore(state))  # type: ignore[assignment]
        return mtp
