"""Qwen3.5 (dense and MoE) and Qwen3-Next: mostly gated delta net layers, with gated attention in between."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import Shard, Weights
from nano_npu.layers.dense import MLP, FeedForward, RMSNorm, linear, replicated_linear, row_parallel_linear
from nano_npu.layers.gated_delta import GatedDeltaRule
from nano_npu.layers.moe import MoE, softmax_router
from nano_npu.layers.rope import Rotation
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import DraftHead, Mixer
from nano_npu.models.draft_heads import Mtp
from nano_npu.models.llama import SelfAttention
from nano_npu.models.qwen import Qwen
from nano_npu.models.vision import VisionLanguageModel


class GatedAttention(SelfAttention):
    """Attention in which each query head is followed by a gate on that head's output."""

    vectors_per_query = 2

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        gate = q[:, 1::2]
        out = super().attend(q[:, ::2], k, v, rotate, batch)
        return out * gate.sigmoid().flatten(1)


class DeltaShards(NamedTuple):
    """Where a checkpoint has one rank's part of a delta net's inputs. Each list becomes one matmul."""

    qkv: list[Shard]  # its query heads, then its key heads, then its value heads
    gate: list[Shard]
    decay: list[Shard]  # one row for each value head, as in `beta`
    beta: list[Shard]


class GatedDeltaNet:
    """The projections around the gated delta rule. A rank has some heads, and returns a partial sum."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        tp = weights.parallel.attn_tp
        self.dtype = weights.device.dtype
        num_heads = config.linear_num_value_heads
        value_dim = config.linear_value_head_dim
        local_heads = tp.shard(num_heads)

        shards = self.input_shards(weights, config)
        self.qkv_proj = linear(*shards.qkv)
        self.gate_proj = linear(*shards.gate)
        self.decay_proj = linear(*shards.decay)
        self.beta_proj = linear(*shards.beta)
        self.decay_rate = -(weights / "A_log").load([num_heads], local_heads, dtype=torch.float32).exp()
        self.decay_bias = (weights / "dt_bias").load([num_heads], local_heads, dtype=torch.float32)
        self.norm = RMSNorm(weights / "norm", value_dim, config.rms_norm_eps)
        self.out_proj = row_parallel_linear(
            weights / "out_proj",
            shape=(config.hidden_size, num_heads * value_dim),
            columns=tp.shard(num_heads, value_dim),
        )

        num_channels, local_channels = _qkv_channels(weights, config)
        conv = weights / "conv1d.weight"
        conv_shape = [num_channels, 1, config.linear_conv_kernel_dim]
        kernel = torch.cat([conv.load(conv_shape, rows, 0, dtype=torch.float32) for rows in local_channels])
        self.core = GatedDeltaRule(
            weights.device,
            kernel.T.contiguous(),
            num_key_heads=config.linear_num_key_heads // tp.size,
            state_shape=(num_heads // tp.size, value_dim, config.linear_key_head_dim),
        )

    def input_shards(self, weights: Weights, config: ModelConfig) -> DeltaShards:
        tp = weights.parallel.attn_tp
        hidden_size = config.hidden_size
        num_heads = config.linear_num_value_heads
        value_dim = config.linear_value_head_dim
        num_channels, local_channels = _qkv_channels(weights, config)
        gate_shape = (num_heads * value_dim, hidden_size)
        return DeltaShards(
            qkv=[
                Shard(weights / "in_proj_qkv", (num_channels, hidden_size), rows) for rows in local_channels
            ],
            gate=[Shard(weights / "in_proj_z", gate_shape, tp.shard(num_heads, value_dim))],
            decay=[Shard(weights.unquantized / "in_proj_a", (num_heads, hidden_size), tp.shard(num_heads))],
            beta=[Shard(weights.unquantized / "in_proj_b", (num_heads, hidden_size), tp.shard(num_heads))],
        )

    def __call__(self, x: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        log_decay = self.decay_rate * F.softplus(self.decay_proj(x) + self.decay_bias)
        out = self.core(self.qkv_proj(x), log_decay, self.beta_proj(x).sigmoid(), batch)
        out = self.norm(out.to(self.dtype)).flatten(1)
        return self.out_proj(out * F.silu(self.gate_proj(x)))


def _qkv_channels(weights: Weights, config: ModelConfig) -> tuple[int, list[slice]]:
    """Return the number of channels, and this rank's slices of them. They are ordered q, then k, then v."""
    key_heads = (config.linear_num_key_heads, config.linear_key_head_dim)
    value_heads = (config.linear_num_value_heads, config.linear_value_head_dim)
    start = 0
    local_channels = []
    for num_heads, head_dim in (key_heads, key_heads, value_heads):
        rows = weights.parallel.attn_tp.shard(num_heads, head_dim)
        local_channels.append(slice(start + rows.start, start + rows.stop))
        start += num_heads * head_dim
    return start, local_channels


class Qwen3_5Text(Qwen):
    """The language model alone. Its config says which layers are delta nets."""

    defaults = Qwen.defaults | {"head_dim": 256, "partial_rotary_factor": 0.25}
    head_count_keys = ("num_attention_heads", "linear_num_key_heads")
    delta_net = GatedDeltaNet

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        # The text half, as transformers saves it. Release 5.5 nested the name.
        for prefix in ("model.language_model", "model.language_model.language_model.language_model"):
            if weights.has(f"{prefix}.norm.weight"):
                self.prefix = prefix
        super().__init__(weights, config)
        (weights / "mtp").skip()  # it is read only if drafts are asked for

    def make_norm(self, weights: Weights, size: int) -> RMSNorm:
        return RMSNorm(weights, size, self.config.rms_norm_eps, zero_centered=True)

    def make_mixer(self, layer: Weights, index: int) -> Mixer:
        if self.is_delta_layer(index):
            return self.delta_net(layer / "linear_attn", self.config)
        bias = self.config.get("attention_bias", False)
        return GatedAttention(
            layer / "self_attn", self.config, qkv_bias=bias, o_bias=bias, qk_norm=self.make_norm
        )

    def is_delta_layer(self, index: int) -> bool:
        config = self.config
        period = config.get("full_attention_interval", 4)
        is_between = index < config.num_hidden_layers and (index + 1) % period != 0  # never the MTP layer
        return config.layer_is("layer_types", index, "linear_attention", is_between)

    def make_mlp(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        if not self.has_experts(index):
            return super().make_mlp(weights, index)
        shared = MLP(weights / "shared_expert", config.hidden_size, config.shared_expert_intermediate_size)
        shared_gate = replicated_linear(weights.unquantized / "shared_expert_gate", (1, config.hidden_size))

        def gated_shared_expert(x: Tensor) -> Tensor:
            return shared.partial_sum(x) * shared_gate(x).sigmoid()

        router = softmax_router(weights / "gate", config, config.get("norm_topk_prob", True))
        return MoE(weights / "experts", config, router, gated_shared_expert)

    def make_mtp(self, weights: Weights) -> DraftHead:
        if not self.config.get("mtp_num_hidden_layers", 1) or self.was_dropped(weights, "mtp.norm.weight"):
            return super().make_mtp(weights)
        mtp = weights / "mtp"
        return Mtp(
            self,
            self.make_layer(mtp / "layers.0", index=self.config.num_hidden_layers),
            token_norm=mtp / "pre_fc_norm_embedding",
            state_norm=mtp / "pre_fc_norm_hidden",
            input_proj=mtp / "fc",
            final_norm=mtp / "norm",
        )


class Qwen3_5(VisionLanguageModel, Qwen3_5Text):
    """Qwen3.5 as it is published, with images."""

    defaults = Qwen3_5Text.defaults | {"mrope_section": [11, 11, 10]}


# Qwen3-Next, the text-only predecessor of Qwen3.5, stores a delta net's inputs in another order.


class GroupedDeltaNet(GatedDeltaNet):
    """A delta net whose two input matrices are grouped by key head: each key head, then its value heads."""

    def input_shards(self, weights: Weights, config: ModelConfig) -> DeltaShards:
        key_dim = config.linear_key_head_dim
        group_size = config.linear_num_value_heads // config.linear_num_key_heads
        value_width = group_size * config.linear_value_head_dim
        widths = [key_dim, key_dim, value_width, value_width]
        q, k, v, gate = _ungrouped(weights / "in_proj_qkvz", config, widths)
        beta, decay = _ungrouped(weights.unquantized / "in_proj_ba", config, [group_size, group_size])
        return DeltaShards(q + k + v, gate, decay, beta)


def _ungrouped(weights: Weights, config: ModelConfig, widths: list[int]) -> list[list[Shard]]:
    """Split rows that are stored in groups, each with parts of these widths.

    Returns this rank's rows by part.
    """
    num_groups = config.linear_num_key_heads
    shape = (num_groups * sum(widths), config.hidden_size)
    parts: list[list[Shard]] = [[] for _ in widths]
    start = weights.parallel.attn_tp.shard(num_groups, sum(widths)).start
    for _ in range(num_groups // weights.parallel.attn_tp.size):
        for shards, width in zip(parts, widths, strict=True):
            shards.append(Shard(weights, shape, rows=slice(start, start + width)))
            start += width
    return parts


class Qwen3Next(Qwen3_5Text):
    """Qwen3-Next. Apart from the delta nets, its layers and its MTP layer are those of Qwen3.5-MoE."""

    delta_net = GroupedDeltaNet
