"""A checkpoint as its JSON files describe it, for planning memory before any weight is downloaded."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from nano_npu.checkpoint.files import Checkpoint, Index, read_description
from nano_npu.device import Device
from nano_npu.model_config import ModelConfig


class _Shapes(dict[str, tuple[int, ...]]):
    """Holds the weight of each layer that a `quantization_config` leaves in float."""

    def __init__(self, patterns: list[str]) -> None:
        self.float_layers = [p[3:] if p.startswith("re:") else f"{re.escape(p)}$" for p in patterns]

    def get(self, name: str, default: None = None) -> tuple[int, ...] | None:  # type: ignore[override]
        layer, _, kind = name.rpartition(".")
        is_float = kind == "weight" and any(re.match(pattern, layer) for pattern in self.float_layers)
        return super().get(name, () if is_float else None)


class MetaCheckpoint(Checkpoint):
    """Gives meta tensors of the types that the files would hold."""

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(device)
        self.description = read_description(config.folder)
        self.quantization_config = settings = config.get("quantization_config", {})
        self.stored_dtype = getattr(torch, config.dtype, torch.bfloat16)
        groups = (settings.get("config_groups") or {}).values()
        sizes = [
            self.description.get("group_size"),
            *(group["weights"].get("group_size") for group in groups),
        ]
        self.group_size = next((size for size in sizes if size and size > 0), 0)
        self.shapes = _Shapes([*(settings.get("ignore") or ()), *["lm_head"] * bool(settings)])
        self.shapes.update({name: () for name, scheme in self.description.items() if scheme == "FLOAT"})

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        layer, _, kind = name.rpartition(".")
        scheme, dtype = self.description.get(name, "FLOAT"), self.stored_dtype
        if kind == "weight_packed":
            scheme, dtype, inputs = "W4A16", torch.int32, 8 * shape[1]
        elif kind == "weight" and scheme != "FLOAT":
            dtype, inputs = torch.int8, shape[-1]
        if not dtype.is_floating_point and scheme.startswith("W4") and self.group_size:
            self.shapes[f"{layer}.weight_scale"] = shape[0], max(inputs // self.group_size, 1)
        return torch.empty(shape, dtype=dtype, device="meta")[tuple(index)].clone()
