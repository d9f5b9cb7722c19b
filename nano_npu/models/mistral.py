"""Mistral, and Mixtral, whose every MLP is a mixture of experts."""

from nano_npu.checkpoint import ExpertNames, Weights
from nano_npu.layers.dense import FeedForward
from nano_npu.layers.moe import MoE, softmax_router
from nano_npu.models.llama import Llama


class Mistral(Llama):
    """Llama with a sliding window in every layer."""

    defaults = Llama.defaults | {"sliding_window": 4096}

    def slides(self, index: int) -> bool:
        return True


class Mixtral(Mistral):
    """Mistral with experts. They have the width of a dense MLP, and their own tensor names."""

    defaults = Llama.defaults | {"rope_theta": 1e6}
    mlp_name = "block_sparse_moe"

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        router = softmax_router(weights / "gate", config, normalize=True)
        names = ExpertNames(gate="w1", up="w3", down="w2")
        return MoE(weights / "experts", config, router, expert_names=names, width=config.intermediate_size)
