"""The format of msModelSlim, Ascend's own quantiser. A JSON description gives each tensor's scheme."""

from typing import Any

import torch
from torch import Tensor

from nano_npu.checkpoint.base import Checkpoint, Format, Shard, TensorInfo, Weights
from nano_npu.checkpoint.unpacking import Packing, read_groups
from nano_npu.model_config import ModelConfig, read_json
from nano_npu.quant import (
    DYNAMIC,
    FLOAT,
    INT4_SCHEMES,
    STATIC,
    W4A8,
    W4A16,
    W8A16,
    Matrix,
    refuse_layer,
    refuse_scheme,
)

MIXED = "W8A8_MIX"  # stored as both static and dynamic; dynamic is closer to the float model
SCHEMES = {STATIC: STATIC, DYNAMIC: DYNAMIC, MIXED: DYNAMIC, W8A16: W8A16, W4A8: W4A8, W4A16: W4A16}


class ModelSlim(Format):
    """A layer is `weight` in int8, and either `weight_scale` or the tensors of a static layer."""

    name = "modelslim"
    file_stems = ("quant_model_weight*",)
    unused_suffixes = (
        *Format.unused_suffixes,
        *(".module.weight", ".module.bias"),  # a second copy of each norm
        *(".kv_cache_scale", ".kv_cache_offset"),
        *(f".{op}_{x}.{role}" for op in ("fa", "fa3") for x in "qkv" for role in ("scale", "offset")),
    )
    run_time_suffixes = (
        *Format.run_time_suffixes,
        ".heads_rotation",
        ".kronecker_rotation_m",
        ".kronecker_rotation_n",
        ".clip_ratio",
        ".mul_scale",
    )

    def __init__(self, description: dict[str, Any]) -> None:
        if "quarot" in (description.get("metadata") or {}):
            raise ValueError("this checkpoint needs QuaRot's online rotations; quantise it with offline ones")
        self.description = description

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        paths = sorted(config.folder.glob("quant_model_description*.json"))
        description = read_json(paths[0]) if paths else {}
        return cls(description) if description else None

    def stores(self, layer: Weights) -> bool:
        return self.declared_scheme(layer.name) != FLOAT

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        layer = shard.weights
        declared = self.declared_scheme(layer.name)
        if declared not in SCHEMES:
            refuse_scheme(layer.name, declared)
        if declared == MIXED:
            layer.skip_each("input_scale", "input_offset", "deq_scale", "quant_bias")
        if declared == STATIC:
            return _read_static(shard, static_inputs)
        return _read_scaled(shard, SCHEMES[declared])

    def read_rotation(self, checkpoint: Checkpoint) -> Tensor | None:
        quarot = (self.description.get("optional") or {}).get("quarot")
        if not quarot:
            return None
        return checkpoint.read_side_file(quarot["rotation_map"]["global_rotation"], "global_rotation")

    def declared_scheme(self, layer: str) -> str:
        return str(self.description.get(f"{layer}.weight", FLOAT))

    def expected_tensors(self, layer: str, shape: tuple[int, int]) -> dict[str, TensorInfo]:
        tensors = {"weight": TensorInfo(shape, "I8")}  # int4 too is unpacked as it is read
        group_size = self.description.get("group_size") or 0
        if self.declared_scheme(layer) in INT4_SCHEMES and group_size > 0:
            n, k = shape
            tensors["weight_scale"] = TensorInfo((n, max(k // group_size, 1)))
        return tensors

    def declared_floats(self) -> list[str]:
        return [name for name, scheme in self.description.items() if scheme == FLOAT]


def _read_weight(shard: Shard, scheme: str) -> Tensor:
    stored = shard.weights / "weight"
    # The oldest files give each int4 a byte. Later ones pack two to a byte, along whichever axis is halved.
    if scheme not in INT4_SCHEMES or not stored.shape or stored.shape == shard.shape:
        return stored.read(shard.shape, shard.rows, shard.columns)
    axis = 1 if stored.shape[0] == shard.shape[0] else 0
    values = Packing(4, axis, fields=(0, 1)).read(stored, shard.shape, shard.rows, shard.columns)
    return values ^ -8  # these are in two's complement, which differs in the sign bit


def _read_static(shard: Shard, static_inputs: bool) -> Matrix:
    layer = shard.weights
    weight = _read_weight(shard, STATIC)
    input_scale = float((layer / "input_scale").read([1]))
    input_offset = float((layer / "input_offset").read([1]))
    scale = read_groups(shard, "deq_scale")  # the weights' scale times the inputs'
    if scale.dtype == torch.int64:  # a float16 model stores the bits of a float32
        scale = scale.to(torch.int32).view(torch.float32)
    scale = scale.float()
    layer.skip_each("weight_scale", "weight_offset", "quant_bias")

    if not static_inputs:
        return Matrix(layer.name, DYNAMIC, weight, scale=scale / input_scale)
    bias = (layer / "quant_bias").read(shard.shape[:1], shard.rows) if shard.adds_bias else None
    return Matrix(layer.name, STATIC, weight, bias, scale, input_range=(input_scale, input_offset))


def _read_scaled(shard: Shard, scheme: str) -> Matrix:
    """Read a layer of any scheme whose inputs have no fixed scale."""
    layer = shard.weights
    weight = _read_weight(shard, scheme)
    scale = read_groups(shard, "weight_scale").float()
    if layer.has("weight_scale_second"):  # each group's, on top of each row's
        scale = scale * read_groups(shard, "weight_scale_second")
    layer.skip_each("scale_bias")  # `Stack` derives it, for any slice of K

    matrix = Matrix(layer.name, scheme, weight, scale=scale)
    for name in ("weight_offset", "weight_offset_second"):
        if layer.has(name):
            matrix.set_offset(read_groups(shard, name))
    # When only shapes are loaded, `set_offset` cannot drop an offset of zeros, so check for one here too.
    if scheme in (DYNAMIC, W4A8) and matrix.offset is not None and matrix.offset.any():
        refuse_layer(layer.name, f"is {scheme} with weight offsets, which no operator takes")
    if scheme == DYNAMIC and matrix.num_groups > 1:
        refuse_layer(layer.name, f"is {DYNAMIC} with scales per group, which no operator takes")
    return matrix
