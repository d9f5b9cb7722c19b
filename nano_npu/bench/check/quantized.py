"""Single layers in the schemes that only a checkpoint can bring, so that dummy weights never reach them."""

from dataclasses import replace

import torch

from nano_npu import quant
from nano_npu.checkpoint import Weights
from nano_npu.checkpoint.dummy import DummyCheckpoint
from nano_npu.device import Device
from nano_npu.device.parallel import Parallel
from nano_npu.layers.dense import RMSNorm
from nano_npu.layers.fused_norms import StaticQuantNorm


def _matrix(shape: tuple[int, int], scheme: str, group_size: int) -> quant.Matrix:
    n, k = shape
    bound = 8 if scheme in (quant.W4A8, quant.W4A16) else 128
    scale = (1 + torch.rand(n, k // (group_size or k))) / bound / k**0.5
    matrix = quant.Matrix(scheme, scheme, torch.randint(-bound, bound, shape, dtype=torch.int8), scale=scale)
    if scheme in (quant.W8A16, quant.W4A16):
        matrix.offset = torch.randint(-3, 4, scale.shape).float()
    return matrix


def linear(shape: tuple[int, int], scheme: str, group_size: int, device: Device) -> None:
    matrix = replace(_matrix(shape, scheme, group_size), bias=torch.randn(shape[0]))
    if scheme == quant.STATIC:
        matrix.bias = torch.randint(-(2**15), 2**15, shape[:1])
        matrix.input_range = (0.03, 5)
    layer = quant.make_linear(matrix, device)
    for rows in (1, 150):
        x = device.place(torch.randn(rows, shape[1]), device.dtype)
        layer(x)
        if isinstance(layer, quant.StaticLinear):
            _norm_before(layer, shape[1], device).add(x, x.flip(1))


def _norm_before(layer: quant.StaticLinear, size: int, device: Device) -> StaticQuantNorm:
    """With a bias, as outlier suppression leaves one."""
    norm = RMSNorm(Weights(DummyCheckpoint(device), device, Parallel()) / "norm", size, eps=1e-6)
    norm.bias = device.place(torch.randn(size), device.dtype)
    return StaticQuantNorm(norm, layer, device)


def experts(shape: tuple[int, int], scheme: str, group_size: int, count: int, device: Device) -> None:
    """Among the rows are some of no expert, as under expert parallelism."""
    stack = quant.Stack(count, device)
    for _ in range(count):
        stack.add(_matrix(shape, scheme, group_size))
    layer = quant.Grouped(stack)
    rows = device.place(torch.randn(64, shape[1]), device.dtype)
    counts = device.place(torch.tensor([9, 0, 40][:count]))
    layer(rows, counts)
