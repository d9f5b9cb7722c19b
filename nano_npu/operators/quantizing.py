"""Norms and activations that quantise their result, for the int8 matmul that follows.

They do not round to 16 bits in between, so they differ from the unfused pair by an int8 step here and there.
A result that the card leaves unwritten is None.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nano_npu.operators.common import Unsupported, only, refuses_unsupported, rounded, written
from nano_npu.operators.matmul import npu_dynamic_quant, npu_quantize
from nano_npu.operators.vector import npu_add_rms_norm, npu_swiglu


def _add_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The norm in float32, and the sum in x1's dtype."""
    y, _, total = npu_add_rms_norm(x1.float(), x2, gamma, epsilon)
    if beta is not None:
        y = y + beta
    return y, rounded(total, x1.dtype)


@refuses_unsupported
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Unsupported = None,
    smooth_scale2: Unsupported = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] | None = None,
    y_dtype: Unsupported = None,
) -> tuple[Tensor, None, Tensor, Tensor, None]:
    """Quantises each row of rms_norm(x1 + x2) * gamma + beta. Returns (int8, -, x1 + x2, scales, -)."""
    only("output_mask", list(output_mask or ()), [], [True, False])
    y, total = _add_norm(x1, x2, gamma, beta, epsilon)
    values, scale = npu_dynamic_quant(y)
    return values, None, total, scale, None


@refuses_unsupported
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Unsupported = None,
    zero_points2: Unsupported = None,
    *,
    axis: Unsupported = -1,
    epsilon: float = 1e-6,
    div_mode: Unsupported = True,
    dst_type: Unsupported = None,
) -> tuple[Tensor, None, Tensor]:
    """The same norm, as round(y / scales1 + zero_points1). Returns (int8, -, x1 + x2)."""
    y, total = _add_norm(x1, x2, gamma, beta, epsilon)
    return npu_quantize(y, scales1, zero_points1, torch.int8, axis=-1), None, total


@refuses_unsupported
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Unsupported = None,
    activation_scale: Unsupported = None,
    bias: Unsupported = None,
    quant_scale: Unsupported = None,
    quant_offset: Unsupported = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: Unsupported = None,
    round_mode: Unsupported = None,
    activate_dim: Unsupported = None,
    swiglu_mode: Unsupported = 0,
    clamp_limit: Unsupported = 7.0,
    glu_alpha: Unsupported = 1.702,
    glu_bias: Unsupported = 1.0,
) -> tuple[Tensor, Tensor]:
    """SwiGLU of float rows [M, 2I], each then quantised. Returns (int8, scales).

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
