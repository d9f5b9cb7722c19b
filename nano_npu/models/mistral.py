"""Mistral, and Mixtral, whose every MLP is a mixture of experts."""

from nano_npu.checkpoint import ExpertNames, Weights
from nano_npu.layers.dense import FeedForward
from nano_npu.layers.moe import MoE, softmax_router
from nano_npu.model_config import ModelConfig
from nano_npu.models.llama import Llama


class Mistral(Llama):
    """Llama with a sliding window, which masks nothing as long as the whole context fits in it."""

    @classmethod
    def check_context(cls, config: ModelConfig, max_model_len: int) -> None:
        window = config.get("sliding_window")
        if window and window < max_model_len:
            raise ValueError(
                f"sliding-window attention is not supported, and this model's sliding_window={window} is "
                f"shorter than the context of {max_model_len} tokens; set max_model_len to {window} or less"
            )


class Mixtral(Mistral):
    """Mistral with experts. They have the width of a dense MLP, and their own tensor names."""

    mlp_name = "block_sparse_moe"

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        router = softmax_router(weights / "gate", config, normalize=True)
        names = ExpertNames(gate="w1", up="w3", down="w2")
        return MoE(weights / "experts", config, router, expert_names=names, width=config.intermediate_size)
