"""Weights for `load_format="dummy"`: a model can be run from its config.json alone."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from nano_npu.checkpoint.base import Checkpoint, Index
from nano_npu.checkpoint.plain import PlainFloat
from nano_npu.device import Device


class DummyCheckpoint(Checkpoint):
    """Random floats of whatever shape is asked for, made on the device. It holds no optional tensor."""

    def __init__(self, device: Device) -> None:
        super().__init__(PlainFloat())
        self.device = device

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        wanted_shape = torch.empty(shape, device="meta")[tuple(index)].shape
        dtype = self.device.weight_dtype or torch.bfloat16
        values = torch.empty(wanted_shape, dtype=dtype, device=self.device.where)

        is_norm = len(shape) == 1 and name.endswith(".weight")
        centre = 1.0 if is_norm else 0.0
        bound = (3 / shape[-1]) ** 0.5  # so that a matmul keeps the variance of its input
        # Seeded by name, so that ranks agree on what they replicate.
        generator = self.device.seeded(zlib.crc32(name.encode()))
        return values.uniform_(centre - bound, centre + bound, generator=generator)
