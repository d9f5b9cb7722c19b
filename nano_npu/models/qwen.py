"""Qwen2, Qwen3 and Qwen3-VL, dense and MoE."""

from torch import Tensor

from nano_npu.checkpoint import Weights
from nano_npu.layers.dense import FeedForward
from nano_npu.layers.moe import MoE, softmax_router
from nano_npu.layers.rope import interleaved_axes
from nano_npu.models.base import Mixer
from nano_npu.models.llama import Llama, SelfAttention
from nano_npu.models.vision import VisionLanguageModel


class Qwen(Llama):
    """The base of all Qwen generations."""

    def rope_axes(self) -> Tensor:
        return interleaved_axes(self.config.rope.get("mrope_section", ()), self.rope_size())

    def has_experts(self, index: int) -> bool:
        config = self.config
        if not config.num_experts or index in config.get("mlp_only_layers", ()):
            return False
        return (index + 1) % config.get("decoder_sparse_step", 1) == 0


class Qwen2(Qwen):
    """Llama with a bias on q, k and v, though no key of its config says so."""

    defaults = Llama.defaults | {"use_sliding_window": False, "sliding_window": 4096}

    def slides(self, index: int) -> bool:
        config = self.config
        return config.num_experts > 0 or index >= config.get("max_window_layers", 28)  # MoE ignores that key

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        return SelfAttention(layer / "self_attn", self.config, qkv_bias=True)


class Qwen3(Qwen2):
    """Llama with a norm on each query and key head, and with experts if the config has any."""

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        bias = self.config.get("attention_bias", False)
        return SelfAttention(
            layer / "self_attn", self.config, qkv_bias=bias, o_bias=bias, qk_norm=self.make_norm
        )

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        if not self.has_experts(index):
            return super().make_mlp(weights, index)
        normalize = self.config.get("norm_topk_prob", False)
        router = softmax_router(weights / "gate", self.config, normalize)
        return MoE(weights / "experts", self.config, router)


class Qwen3VL(VisionLanguageModel, Qwen3):
    """Qwen3 with images."""

    defaults = Llama.defaults | {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "norm_topk_prob": True}
    slides = Llama.slides
