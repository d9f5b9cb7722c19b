"""Qwen3.5, dense and MoE: mostly gated delta net layers, with gated attention in between."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint.files import Weights
from nano_npu.layers.dense import MLP, FeedForward, RMSNorm, linear
from nano_npu.layers.gated_delta import GatedDeltaRule
from nano_npu.layers.moe import MoE, softmax_router
from nano_npu.layers.rope import Rotation
from nano_npu.model_config import ModelConfig
from nano_npu.models.draft_heads import DraftHead, Mtp
from nano_npu.models.llama import Llama, Mixer, SelfAttention
from nano_npu.models.vision import VisionTower
from nano_npu.quant import Shard


class GatedDeltaNet:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        tp, hidden, self.dtype = weights.parallel.attn_tp, config.hidden_size, weights.device.dtype
        key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
        heads, size = config.linear_num_value_heads, config.linear_value_head_dim
        keys, values = key_heads * key_size, heads * size
        own_keys, own_values = tp.shard(key_heads, key_size), tp.shard(heads, size)
        own_heads = tp.shard(heads)
        # The checkpoint has all of q, then all of k, then all of v. A rank takes its heads of each.
        qkv = [
            slice(start + own.start, start + own.stop)
            for start, own in ((0, own_keys), (keys, own_keys), (2 * keys, own_values))
        ]
        channels = 2 * keys + values
        self.qkv = linear(*(Shard(weights / "in_proj_qkv", (channels, hidden), rows) for rows in qkv))
        self.gate = linear(Shard(weights / "in_proj_z", (values, hidden), own_values))
        rates = (
            Shard(weights.unquantized / name, (heads, hidden), own_heads)
            for name in ("in_proj_a", "in_proj_b")
        )
        self.rates = linear(*rates)
        self.decay_rate = -(weights / "A_log").load([heads], own_heads, dtype=torch.float32).exp()
        self.decay_bias = (weights / "dt_bias").load([heads], own_heads, dtype=torch.float32)
        self.norm = RMSNorm(weights / "norm", size, config.rms_norm_eps)
        self.out = linear(Shard(weights / "out_proj", (hidden, values), columns=own_values))

        shape = [channels, 1, config.linear_conv_kernel_dim]
        kernel = torch.cat(
            [(weights / "conv1d.weight").load(shape, rows, 0, dtype=torch.float32) for rows in qkv]
        )
        state_shape = (heads // tp.size, key_size, size)
        self.core = GatedDeltaRule(weights.device, kernel.T.contiguous(), key_heads // tp.size, state_shape)

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        decay, beta = self.rates(x).float().chunk(2, dim=1)
        log_decay = self.decay_rate * F.softplus(decay + self.decay_bias)
        out = self.core(self.qkv(x).float(), log_decay, beta.sigmoid(), batch)
        return self.out(self.norm(out.to(self.dtype)).flatten(1) * F.silu(self.gate(x)))


class Qwen3_5Text(Llama):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        if weights.has("model.language_model.norm.weight"):  # the text half, as transformers saves it
            self.prefix = "model.language_model"
        super().__init__(weights, config)
        (weights / "mtp").skip()

    def make_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps, zero_centered=True)

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        if self.config.layer_types[index : index + 1] == ["linear_attention"]:
            return GatedDeltaNet(layer / "linear_attn", self.config)
        return SelfAttention(layer / "self_attn", self.config, self.biased, self.make_norm, gated=True)

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        if not config.num_experts:
            return super().make_mlp(weights, index)
        shared = MLP(weights / "shared_expert", config.hidden_size, config.shared_expert_intermediate_size)
        gate = linear(Shard(weights.unquantized / "shared_expert_gate", (1, config.hidden_size)))
        router = softmax_router(weights / "gate", config, normalize=True)
        return MoE(weights / "experts", config, router, lambda x: shared.partial_sum(x) * gate(x).sigmoid())

    def make_mtp(self, weights: Weights) -> DraftHead:
        if not self.config.get("mtp_num_hidden_layers", 1) or self.lacks(weights, "mtp.norm.weight"):
            return super().make_mtp(weights)
        weights = weights / "mtp"
        layer = self.make_layer(weights / "layers.0", len(self.config.layer_types))
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        return Mtp(self, layer, *(weights / name for name in names))


class Qwen3_5(Qwen3_5Text):
    prefix = "model.language_model"

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self.vision = VisionTower(weights / "model.visual", config.vision_config)
