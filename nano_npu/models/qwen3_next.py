"""Qwen3-Next: Qwen3.5's forerunner, for text alone, which stores a delta net's inputs in another order."""

from nano_npu.checkpoint import Shard, Weights
from nano_npu.model_config import ModelConfig
from nano_npu.models.qwen3_5 import DeltaShards, GatedDeltaNet, Qwen3_5Text


class GroupedDeltaNet(GatedDeltaNet):
    """Its two input matrices are grouped by key head: each is followed by the value heads that share it."""

    def input_shards(self, weights: Weights, config: ModelConfig) -> DeltaShards:
        key_dim = config.linear_key_head_dim
        group_size = config.linear_num_value_heads // config.linear_num_key_heads
        value_width = group_size * config.linear_value_head_dim
        widths = [key_dim, key_dim, value_width, value_width]
        q, k, v, gate = _ungrouped(weights / "in_proj_qkvz", config, widths)
        beta, decay = _ungrouped(weights.unquantized / "in_proj_ba", config, [group_size, group_size])
        return DeltaShards(q + k + v, gate, decay, beta)


def _ungrouped(weights: Weights, config: ModelConfig, widths: list[int]) -> list[list[Shard]]:
    """Each group of rows has parts of these widths. For each part, its rows in this rank's groups."""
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
    """Its other layers and its MTP layer are those of Qwen3.5-MoE."""

    delta_net = GroupedDeltaNet
