"""compressed-tensors' `pack-quantized` format, with 4-bit weights and float inputs."""

import re
from math import ceil
from typing import Any

from torch import Tensor

from nano_npu.checkpoint.base import Format, Shard, TensorInfo, Weights
from nano_npu.checkpoint.unpacking import groups_of, read_groups, read_nibbles
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, W4A16, Matrix

PER_WORD = 8  # nibbles in an int32
BIAS = 8  # added to each value, to store it unsigned


class CompressedTensorsInt4(Format):
    """`weight_packed` [N, K/8], `weight_scale` [N, G] and, if asymmetric, `weight_zero_point` [N/8, G]."""

    name = "compressed-tensors"

    def __init__(self, settings: dict[str, Any]) -> None:
        sizes = [group["weights"].get("group_size") or 0 for group in _config_groups(settings)]
        self.group_size = next((size for size in sizes if size > 0), None)  # None is a scale for each row
        ignored = ["lm_head", *(settings.get("ignore") or ())]
        self.float_names = {entry for entry in ignored if not entry.startswith("re:")}
        self.float_patterns = [entry.removeprefix("re:") for entry in ignored if entry.startswith("re:")]

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        settings = config.get("quantization_config", {})
        if settings.get("format") != "pack-quantized":
            return None
        for group in _config_groups(settings):
            if group["weights"]["num_bits"] != 4 or group.get("input_activations"):
                return None
        return cls(settings)

    def stores(self, layer: Weights) -> bool:
        return not layer.has("weight")

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        layer = shard.weights
        (layer / "weight_shape").skip()
        weight = read_nibbles(layer / "weight_packed", shard, axis=1, per_word=PER_WORD) - BIAS
        scale = read_groups(shard, "weight_scale").float()
        matrix = Matrix(layer.name, W4A16, weight, scale=scale)
        if layer.has("weight_zero_point"):
            matrix.set_offset(_read_zero_points(shard))
        return matrix

    def declared_scheme(self, layer: str) -> str:
        if layer in self.float_names or any(re.match(pattern, layer) for pattern in self.float_patterns):
            return FLOAT
        return W4A16

    def expected_tensors(self, layer: str, shape: tuple[int, int]) -> dict[str, TensorInfo]:
        n, k = shape
        num_groups = max(k // (self.group_size or k), 1)
        return {
            "weight_packed": TensorInfo((n, ceil(k / PER_WORD)), "I32"),
            "weight_scale": TensorInfo((n, num_groups)),
        }


def _config_groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return list((settings.get("config_groups") or {}).values())


def _read_zero_points(shard: Shard) -> Tensor:
    """They are packed like the weights, but along N."""
    stored = shard.weights / "weight_zero_point"
    if stored.shape is None or len(stored.shape) < 2:  # one for the matrix or for each row is not packed
        return read_groups(shard, "weight_zero_point")
    num_groups = stored.shape[1]
    groups = shard._replace(shape=(shard.shape[0], num_groups), columns=groups_of(shard, num_groups))
    return read_nibbles(stored, groups, axis=0, per_word=PER_WORD) - BIAS
