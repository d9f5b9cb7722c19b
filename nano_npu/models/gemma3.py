"""Gemma 3's text model. Most layers have a sliding window, and a rope of their own."""

from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.layers.dense import MLP, RMSNorm
from nano_npu.layers.rope import Rope, Rotation
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import Layer, Mixer
from nano_npu.models.llama import Llama, SelfAttention


class GeGLU(MLP):
    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return self.ops.npu_gelu(gate.contiguous(), approximate="tanh") * up


class GemmaLayer:
    """A decoder layer with a norm both before and after each half."""

    def __init__(self, weights: Weights, model: Llama, local_rope: Rope | None) -> None:
        config = model.config
        self.tp = weights.parallel.attn_tp
        self.local_rope = local_rope
        self.mixer: Mixer = SelfAttention(
            weights / "self_attn", config, qk_norm=model.make_norm, scale=config.query_pre_attn_scalar**-0.5
        )
        self.mlp = GeGLU(weights / "mlp", config.hidden_size, config.intermediate_size)
        self.norms = [
            model.make_norm(weights / f"{name}_layernorm", config.hidden_size)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        ]

    def __call__(
        self, x: Tensor, residual: Tensor | None, rotate: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        if self.local_rope:
            if "local rope" not in batch.shared:
                batch.shared["local rope"] = self.local_rope(batch.on_device.positions)
            rotate = batch.shared["local rope"]

        before_mixer, after_mixer, before_mlp, after_mlp = self.norms
        x, residual = before_mixer.add(x, residual)
        x = after_mixer(self.tp.all_reduce(self.mixer(x, rotate, batch)))
        x, residual = before_mlp.add(x, residual)
        return after_mlp(self.mlp(x, batch)), residual


class Gemma3(Llama):
    activations = ("gelu_pytorch_tanh",)
    defaults = Llama.defaults | {
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        config.values["hidden_act"] = config.get("hidden_activation")  # Gemma's name for that key
        super().check_config(config)
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
            if config.get(key):
                raise ValueError(f"{key} is not supported; use a model without it")

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.get("sliding_window_pattern", 6) != 0

    def embed_inputs(self, token_ids: Tensor, batch: Batch) -> Tensor:
        return self.embed(token_ids) * self.config.hidden_size**0.5

    def make_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps, zero_centered=True)

    def make_layer(self, weights: Weights, index: int) -> Layer:
        config = self.config
        settings = {"rope_type": "default", "rope_theta": config.rope_local_base_freq}
        settings |= config.get("rope_parameters", {}).get("sliding_attention", {})  # transformers 5's format
        local_rope = Rope.from_config(weights.device, settings, config.head_dim)
        return GemmaLayer(weights, self, local_rope if self.window(index) else None)
