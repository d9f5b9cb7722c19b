"""Quantising activations to int8, alone or fused with the norm or the activation before it.

The fused operators do not round to 16 bits in between. So they can differ from the unfused pair by one int8
step. An output that the card leaves unwritten is None here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, float32, int8, int32, int64

from nano_npu.operators.common import ANY, Call, as_dtype, limits_of, only, operator, rounded, written
from nano_npu.operators.limits import COUNTED_SWIGLU_WIDTHS, FLOAT_DTYPES, HALF, allow
from nano_npu.operators.vector import add_norm_limits, npu_add_rms_norm, npu_swiglu


def to_int8(x: Tensor) -> Tensor:
    """Round half to even, and saturate."""
    return rounded(x.round().clamp(-128, 127), int8)


@operator()
def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Tensor:
    """Return round(x / scales + zero_points), or with `div_mode=False` round(x * scales + zero_points)."""
    only("dtype", as_dtype(dtype, int8), torch.qint8)  # the result is an ordinary int8 tensor
    only("axis", axis, -1, input.dim() - 1)
    x = input.float()
    return to_int8((x / scales if div_mode else x * scales) + zero_points)


@limits_of(npu_quantize)
def _(call: Call) -> None:
    call.allow("div_mode", [False])  # dividing takes other dtypes, and the engine never does it
    x = call.tensor("input", FLOAT_DTYPES)
    scales = call.tensor("scales", [x.dtype], (1, x.shape[-1]))
    call.tensor("zero_points", [x.dtype], *scales.shape)


@operator()
def npu_dynamic_quant(input: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise symmetrically, with one scale for each row. Returns (int8, float32 scales)."""
    x = input.float()
    scale = x.abs().amax(-1) / 127
    return to_int8((x / scale[..., None]).nan_to_num()), scale.contiguous()


@limits_of(npu_dynamic_quant)
def _(call: Call) -> None:
    allow("input's rank", call.tensor("input", HALF).dim(), range(2, 9))


def _add_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return the norm in float32, and the sum in x1's dtype."""
    y, _, total = npu_add_rms_norm(x1.float(), x2, gamma, epsilon)
    if beta is not None:
        y = y + beta
    return y, rounded(total, x1.dtype)


@operator()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] | None = None,
) -> tuple[Tensor, None, Tensor, Tensor, None]:
    """Quantise each row of rms_norm(x1 + x2) * gamma + beta. Returns (int8, -, x1 + x2, scales, -)."""
    only("output_mask", output_mask, None, [True, False])
    y, total = _add_norm(x1, x2, gamma, beta, epsilon)
    values, scale = npu_dynamic_quant(y)
    return values, None, total, scale, None


@limits_of(npu_add_rms_norm_dynamic_quant)
def _quantizing_norm_limits(call: Call) -> None:
    x = call.tensor("x1", HALF, ANY, ANY)
    add_norm_limits(call)
    call.tensor("beta", [x.dtype], x.shape[1], optional=True)


@operator()
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor,
    beta: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Tensor, None, Tensor]:
    """Quantise the same norm as round(y / scales1 + zero_points1). Returns (int8, -, x1 + x2)."""
    y, total = _add_norm(x1, x2, gamma, beta, epsilon)
    return to_int8(y / scales1 + zero_points1), None, total


@limits_of(npu_add_rms_norm_quant)
def _(call: Call) -> None:
    _quantizing_norm_limits(call)
    scales, zero_points = (bfloat16, bfloat16) if call.x1.dtype == bfloat16 else (float32, int32)
    call.tensor("scales1", [scales], call.x1.shape[1])
    call.tensor("zero_points1", [zero_points], call.x1.shape[1])


@operator()
def npu_dequant_swiglu_quant(
    x: Tensor, *, group_index: Tensor | None = None, activate_left: bool = False, quant_mode: int = 0
) -> tuple[Tensor, Tensor]:
    """Apply SwiGLU to float rows [M, 2I], and quantise each row. Returns (int8, scales).

    SiLU goes to the right half, unless `activate_left`. With the experts' counts as `group_index`, the rows
    after the last expert's are left unwritten.
    """
    only("quant_mode", quant_mode, 1)  # a scale for each row
    only("floating-point x", x.is_floating_point(), True)
    if not activate_left:
        x = x.roll(x.shape[-1] // 2, -1)
    values, scale = npu_dynamic_quant(npu_swiglu(x.float()))
    if group_index is None:
        return values, scale
    is_counted = torch.arange(len(x), device=x.device) < group_index.sum()
    return written(values, is_counted[:, None]), written(scale, is_counted)


@limits_of(npu_dequant_swiglu_quant)
def _(call: Call) -> None:
    x = call.dense("x", HALF, ANY, ANY)
    allow("x's width modulo 2", x.shape[1] % 2, [0])
    counts = call.tensor("group_index", [int64], ANY, optional=True)
    if counts is not None:
        allow("with group_index, x's dtype", x.dtype, [bfloat16])
        allow("with group_index, x's width", x.shape[1], COUNTED_SWIGLU_WIDTHS)
        if call.has_values:
            allow("the rows in group_index", int(counts.cpu().sum()), range(len(x) + 1))
