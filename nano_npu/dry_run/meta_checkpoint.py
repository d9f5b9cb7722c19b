"""A checkpoint as its JSON files describe it, for planning memory before any weight is downloaded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nano_npu.checkpoint.base import Checkpoint, Index, TensorInfo
from nano_npu.checkpoint.matrices import find_format
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT

_DTYPES = {  # by safetensors' names
    "I8": torch.int8,
    "I32": torch.int32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F16": torch.float16,
    "F32": torch.float32,
}


class MetaCheckpoint(Checkpoint):
    """Gives meta tensors of the types that the files would hold. Its format says what those are."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(find_format(config))
        self.float_dtype = getattr(torch, config.dtype, torch.bfloat16)
        self.tensors = dict.fromkeys(self.format.declared_floats(), TensorInfo())

    def expect_layer(self, layer: str, shape: tuple[int, int]) -> None:
        if self.format.declared_scheme(layer) == FLOAT:
            tensors = {"weight": TensorInfo(shape)}
        else:
            tensors = self.format.expected_tensors(layer, shape)
        for name, info in tensors.items():
            self.tensors[f"{layer}.{name}"] = info

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        stored_as = self.tensors.get(name, TensorInfo()).dtype
        dtype = _DTYPES[stored_as] if stored_as else self.float_dtype
        return torch.empty(shape, dtype=dtype, device="meta")[tuple(index)].clone()
