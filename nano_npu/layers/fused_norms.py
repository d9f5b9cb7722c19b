"""Norms that also quantise the input of the next layer, which saves a kernel and a pass over memory.

A mixer or an MLP enables this by setting `sole_reader` to the only linear layer that reads its input.
"""

import torch
from torch import Tensor

from nano_npu.device import Device
from nano_npu.layers.dense import RMSNorm
from nano_npu.quant import Linear, Quantized, StaticLinear


def norm_before(
    part: object, norm: RMSNorm, device: Device
) -> "RMSNorm | DynamicQuantNorm | StaticQuantNorm":
    """Return `norm`, fused with the quantisation of `part`'s input if that input is quantised."""
    reader: Linear | None = getattr(part, "sole_reader", None)
    if reader is None or type(norm) is not RMSNorm:  # a subclass may compute something else
        return norm
    if isinstance(reader, StaticLinear):
        return StaticQuantNorm(norm, reader, device)
    if reader.takes_int8:
        return DynamicQuantNorm(norm)
    return norm


class DynamicQuantNorm:
    """A norm that returns int8, with a scale for each token."""

    def __init__(self, norm: RMSNorm) -> None:
        self.norm = norm

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor | Quantized, Tensor]:
        norm = self.norm
        if residual is None:  # the first layer; its matmul quantises for itself
            return norm(x), x
        values, _, residual, scale, _ = norm.ops.npu_add_rms_norm_dynamic_quant(
            x, residual, norm.weight, beta=norm.bias, epsilon=norm.eps, output_mask=[True, False]
        )
        return Quantized(values, scale), residual


class StaticQuantNorm:
    """A norm that returns int8, with the calibrated scale and offset of the layer that reads it."""

    def __init__(self, norm: RMSNorm, reader: StaticLinear, device: Device) -> None:
        self.norm = norm
        scale_dtype = offset_dtype = device.dtype
        if device.dtype == torch.float16:  # the operator takes neither of them in float16
            scale_dtype = torch.float32
            offset_dtype = torch.int32
        scale, offset = reader.input_range
        self.scale = device.place(torch.full(norm.weight.shape, scale), scale_dtype)
        self.offset = device.place(torch.full(norm.weight.shape, offset), offset_dtype)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        norm = self.norm
        if residual is None:
            return norm(x), x
        values, _, residual = norm.ops.npu_add_rms_norm_quant(
            x, residual, norm.weight, self.scale, self.offset, norm.bias, epsilon=norm.eps
        )
        return values, residual
