"""GLM-4.5 to 4.7, and GLM-5. Their routing, shared experts and MTP layer are DeepSeek-V3's."""

from nano_npu.checkpoint import Weights
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import Mixer
from nano_npu.models.deepseek import DeepseekV3, Indexer
from nano_npu.models.llama import Llama, SelfAttention


class Glm4Moe(DeepseekV3):
    """Grouped-query attention in place of MLA, with a bias on q, k and v but never on the output."""

    def rope_size(self) -> int:
        return Llama.rope_size(self)  # a fraction of the head size; MLA reads a config key instead

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        config = self.config
        qk_norm = self.make_norm if config.get("use_qk_norm") else None
        bias = config.get("attention_bias", False)
        return SelfAttention(layer / "self_attn", config, qkv_bias=bias, qk_norm=qk_norm)


class Glm5(DeepseekV3):
    """DeepSeek-V3.2's sparse attention, with an indexer that uses interleaved rope."""

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        super().check_config(config)
        if _shares_picks(config):
            raise ValueError(
                "layers that reuse another layer's indexer (indexer_types, index_topk_pattern or "
                "index_topk_freq) are not supported; use a model with an indexer in every layer"
            )

    def make_indexer(self, weights: Weights) -> Indexer:
        interleaved = self.config.get("indexer_rope_interleave", True)
        return Indexer(weights, self.config, interleaved_rope=interleaved)


def _shares_picks(config: ModelConfig) -> bool:
    """Return whether layers share an indexer.

    A config says so by a list, a pattern such as "FSSF" or a period.
    """
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if kinds:
        return any(kind in ("shared", "S") for kind in kinds)
    return config.get("index_topk_freq", 1) > 1
