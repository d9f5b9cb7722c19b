"""GLM-4.5 to 4.7, and GLM-5 to 5.3. Their routing, shared experts and MTP layer are DeepSeek-V3's."""

from nano_npu.checkpoint import Weights
from nano_npu.models.base import Mixer
from nano_npu.models.deepseek import DeepseekV3, Indexer
from nano_npu.models.llama import Llama, SelfAttention


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash: DeepSeek-V3 with other sizes."""

    defaults = DeepseekV3.defaults | {"routed_scaling_factor": 1.8, "first_k_dense_replace": 1}


class Glm4Moe(DeepseekV3):
    """Grouped-query attention in place of MLA, with a bias on q, k and v but never on the output."""

    defaults = Glm4MoeLite.defaults | {"routed_scaling_factor": 1.0, "partial_rotary_factor": 0.5}

    rope_size = Llama.rope_size  # a fraction of the head size; MLA reads a config key instead

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        config = self.config
        qk_norm = self.make_norm if config.get("use_qk_norm") else None
        bias = config.get("attention_bias", False)
        return SelfAttention(layer / "self_attn", config, qkv_bias=bias, qk_norm=qk_norm)


class Glm5(DeepseekV3):
    """DeepSeek-V3.2's sparse attention, with an indexer that uses interleaved rope."""

    defaults = DeepseekV3.defaults | {"index_head_dim": 128}

    def make_indexer(self, weights: Weights, index: int) -> Indexer | None:
        if not self.reuses_picks(index):
            return Indexer(weights, self.config, self.config.get("indexer_rope_interleave", True))
        if index == 0:
            raise ValueError("the first layer has no picks to reuse; make it a full one in indexer_types")
        weights.skip()  # some checkpoints keep an indexer that is not used
        return None

    def reuses_picks(self, index: int) -> bool:
        """Return whether the layer has no indexer, by a list, a pattern such as "FSSF" or a period."""
        config = self.config
        steps = index + 1 - config.get("index_skip_topk_offset", 2)
        is_mtp = index == config.num_hidden_layers  # that layer always has an indexer
        by_period = not is_mtp and steps > 0 and steps % (config.get("index_topk_freq") or 1) != 0
        shared = "S" if isinstance(config.get("index_topk_pattern"), str) else "shared"
        by_pattern = config.layer_is("index_topk_pattern", index, shared, by_period)
        return config.layer_is("indexer_types", index, "shared", by_pattern)
