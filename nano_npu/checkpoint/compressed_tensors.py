"""compressed-tensors, as llm-compressor writes it: int4, int8 or FP8, chosen for each set of layers."""

import re
from collections.abc import Iterable
from dataclasses import replace
from math import ceil
from typing import Any

import torch

from nano_npu.checkpoint.base import Format, Shard, TensorInfo, Weights
from nano_npu.checkpoint.fp8 import Fp8
from nano_npu.checkpoint.unpacking import WEIGHT_ONLY, Packing, ScaleGroups, read_groups
from nano_npu.model_config import ModelConfig
from nano_npu.quant import DYNAMIC, FLOAT, STATIC, W8A16, Matrix, refuse_layer, refuse_scheme


class LayerNames:
    """A list of layers: each entry is a name, or "re:" and a pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names = set(entries)
        self.patterns = sorted(name for name in self.names if name.startswith("re:"))

    def find(self, layer: str) -> str | None:
        """Return the entry for a layer. As in the library, its name wins, and then the patterns, sorted."""
        if layer in self.names:
            return layer
        return next((entry for entry in self.patterns if re.match(entry.removeprefix("re:"), layer)), None)


class ConfigGroup:
    """How one set of layers is quantised."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        weights = settings["weights"]
        self.name = name
        self.targets = settings.get("targets") or ["Linear"]
        self.bits = weights.get("num_bits", 8)
        self.type = weights.get("type", "int")
        self.is_fp8 = (self.type, self.bits) == ("float", 8)
        self.is_symmetric = weights.get("symmetric", True)
        self.group_size = max(weights.get("group_size") or 0, 0)  # 0 is a scale for each row
        self.fp8 = Fp8([1, self.group_size] if self.group_size else weights.get("block_structure"))
        inputs = settings.get("input_activations") or {}
        self.has_int8_inputs = inputs and inputs.get("type", "int") == "int"
        self.has_static_inputs = not inputs.get("dynamic")  # it matters only for int8 inputs


class CompressedTensors(Format):
    """`weight` [N, K], or `weight_packed` along K; `weight_scale` [N, G]; perhaps `weight_zero_point`."""

    name = "compressed-tensors"

    def __init__(self, settings: dict[str, Any]) -> None:
        for name, transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
            if not all(str(use.get("location")).startswith("weight_") for use in transform.get("apply", ())):
                raise ValueError(
                    f"this checkpoint's transform {name} rotates activations at run time, which this engine "
                    "does not do; quantise the model again with rotations that fold into the weights"
                )
        self.layout = settings.get("format")
        groups = [
            ConfigGroup(name, each) for name, each in settings["config_groups"].items() if each.get("weights")
        ]
        self.groups = {target: group for group in groups for target in group.targets}  # the last group wins
        self.targets = LayerNames(self.groups)
        self.ignored = LayerNames(settings.get("ignore") or ())
        self.gives_floats = all(group.is_fp8 for group in groups)

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        settings = config.get("quantization_config", {})
        is_ours = settings.get("quant_method", cls.name) == cls.name
        return cls(settings) if is_ours and settings.get("config_groups") else None

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        layer = shard.weights
        group = self._group_of(layer.name)
        if group is None:
            refuse_layer(layer.name, "has no float weight, and is the target of none of the config_groups")
        layer.skip_each("weight_shape", "input_scale", "input_zero_point")
        if group.is_symmetric:  # older versions store zeros
            layer.skip_each("weight_zero_point")
        if group.is_fp8 and group.fp8.stores(layer):
            return group.fp8.read(shard, static_inputs)

        is_dense = layer.has("weight") or layer.has("weight_packed")
        if group.type != "int" or group.bits not in WEIGHT_ONLY or not is_dense:
            refuse_scheme(layer.name, f"{group.type}{group.bits} in compressed-tensors' {self.layout} format")
        matrix = _read_integers(shard, group)
        # The operators for int8 inputs take neither offsets nor groups. Such layers keep their inputs float.
        is_plain_int8 = matrix.scheme == W8A16 and group.is_symmetric and not group.group_size
        if not (group.has_int8_inputs and is_plain_int8):
            return matrix
        if group.has_static_inputs and static_inputs:
            return _with_static_inputs(matrix, shard)
        return replace(matrix, scheme=DYNAMIC)

    def declared_scheme(self, layer: str) -> str:
        group = self._group_of(layer)
        if group is None or self.ignored.find(layer) or (layer == "lm_head" and not self.targets.find(layer)):
            return FLOAT
        return group.name

    def expected_tensors(self, layer: str, shape: tuple[int, int]) -> dict[str, TensorInfo]:
        group = self._group_of(layer)
        assert group
        if group.is_fp8:
            return group.fp8.expected_tensors(layer, shape)
        n, k = shape
        scale = TensorInfo((n, ceil(k / (group.group_size or k))))
        return {"weight": TensorInfo(shape, "I8"), "weight_scale": scale, "weight_zero_point": scale}

    def _group_of(self, layer: str) -> ConfigGroup | None:
        """Return a layer's config group. A target that names the layer wins over one that names its class."""
        return self.groups.get(self.targets.find(layer) or "Linear")


def _read_integers(shard: Shard, group: ConfigGroup) -> Matrix:
    layer = shard.weights
    if layer.has("weight_packed"):
        packing = Packing.in_order(group.bits, axis=1)
        weight = packing.read(layer / "weight_packed", shard.shape, shard.rows, shard.columns)
    else:
        weight = (layer / "weight").read(shard.shape, shard.rows, shard.columns)
    scale = read_groups(shard, "weight_scale", group.group_size).float()
    matrix = Matrix(layer.name, WEIGHT_ONLY[group.bits], weight, scale=scale)
    if group.is_symmetric:
        return matrix
    zeros = layer / "weight_zero_point"
    if zeros.info and zeros.info.dtype == "I32":  # beside packed weights they are packed too, but along N
        groups = ScaleGroups(shard, group.group_size)
        packing = Packing.in_order(group.bits, axis=0)
        unpacked = packing.read(zeros, (shard.shape[0], groups.count), shard.rows, groups.covered)
        matrix.set_offset(groups.equalize(unpacked))
    else:
        matrix.set_offset(read_groups(shard, "weight_zero_point", group.group_size))
    return matrix


def _with_static_inputs(matrix: Matrix, shard: Shard) -> Matrix:
    """Convert a matrix to STATIC. Its integer bias also cancels the effect of the input offset."""
    assert matrix.scale is not None
    layer = shard.weights
    input_scale = _read_number(layer / "input_scale")
    input_offset = _read_number(layer / "input_zero_point") if layer.has("input_zero_point") else 0.0
    scale = matrix.scale * input_scale
    bias = -round(input_offset) * matrix.weight.sum(1, dtype=torch.int32)
    if layer.has("bias") and shard.adds_bias:
        bias = bias + ((layer / "bias").read(shard.shape[:1], shard.rows) / scale[:, 0]).round().int()
    return Matrix(layer.name, STATIC, matrix.weight, bias, scale, input_range=(input_scale, input_offset))


def _read_number(stored: Weights) -> float:
    return float(stored.read(() if stored.shape == () else [1]))
