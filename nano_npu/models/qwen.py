"""Qwen2, Qwen3 and Qwen3-VL, dense and MoE."""

from nano_npu.checkpoint.files import Weights
from nano_npu.layers.dense import FeedForward
from nano_npu.layers.moe import MoE, softmax_router
from nano_npu.model_config import ModelConfig
from nano_npu.models.llama import Llama, Mixer, SelfAttention
from nano_npu.models.vision import VisionTower


class Qwen2(Llama):
    biased = "qkv"  # no key of its config says so


class Qwen3(Llama):
    normalizes_topk_weights = False  # unless the config says otherwise

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        return SelfAttention(layer / "self_attn", self.config, self.biased, qk_norm=self.make_norm)

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        dense_layers, period = config.get("mlp_only_layers", ()), config.get("decoder_sparse_step", 1)
        if not config.num_experts or index in dense_layers or (index + 1) % period:
            return super().make_mlp(weights, index)
        normalize = config.get("norm_topk_prob", self.normalizes_topk_weights)
        return MoE(weights / "experts", config, softmax_router(weights / "gate", config, normalize))


class Qwen3VL(Qwen3):
    prefix = "model.language_model"
    normalizes_topk_weights = True

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self.vision = VisionTower(weights / "model.visual", config.vision_config)
