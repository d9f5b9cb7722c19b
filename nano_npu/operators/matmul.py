"""Quantisation, quantised matmuls and the experts' grouped matmul. Weights are [K, N]: inputs by outputs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nano_npu.operators.common import (
    Unsupported,
    as_dtype,
    eager_only,
    only,
    refuses_unsupported,
    rounded,
    uninitialised,
)

# torch_npu names a quantised type, and returns an ordinary tensor.
_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round half to even and clamp. int4 comes packed, eight to an int32, lowest nibble first."""
    if dtype == torch.quint4x2:
        x = rounded(x.round().clamp(-8, 7), torch.int8)
        return (x[..., ::2] & 15 | x[..., 1::2] << 4).view(torch.int32)
    dtype = _STORED_AS.get(dtype, dtype)
    if dtype == torch.int32:  # float32 cannot hold its largest value
        x = x.double()
    return rounded(x.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max), dtype)


def _unpacked(x: Tensor) -> Tensor:
    """An int32 tensor holds eight int4 values in each element of its last axis."""
    if x.dtype != torch.int32:
        return x
    pairs = x.contiguous().view(torch.int8)
    return torch.stack((pairs << 4 >> 4, pairs >> 4), -1).flatten(-2)


def _unpacked_weight(weight: Tensor, num_inputs: int) -> Tensor:
    """int4 weights are packed along N, or along K when they are a transposed view."""
    return _unpacked(weight) if weight.shape[-2] == num_inputs else _unpacked(weight.mT).mT


def _as_float(scale: Tensor) -> Tensor:
    """An int64 scale is no number: its low half holds the bits of a float32."""
    return scale.float() if scale.is_floating_point() else scale.to(torch.int32).view(torch.float32)


def _dequantised(weight: Tensor, scale: Tensor, offset: Tensor | None, group_size: int = 0) -> Tensor:
    """(weight + offset) * scale, with one row of scale and offset for each `group_size` inputs."""

    def per_input(x: Tensor) -> Tensor:
        x = _as_float(x)
        return x.repeat_interleave(group_size, 0)[: len(weight)] if group_size else x.reshape(1, -1)

    return (weight if offset is None else weight + per_input(offset)) * per_input(scale)


def _integer_matmul(
    x: Tensor, weight: Tensor, scale: Tensor | None, token_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """An integer bias joins the sums before they are scaled, a float one after. Without `scale`: the sums."""
    exact = torch.float64 if scale is None else torch.float32
    y = x.to(exact) @ weight.to(exact)
    if bias is not None and not bias.is_floating_point():
        y = y + bias
        bias = None
    if scale is not None:
        y = y * _as_float(scale)
    if token_scale is not None:
        y = y * token_scale[..., None]
    return y if bias is None else y + bias


def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: Any,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    """round(x / scales + zero_points), or with `div_mode=False` round(x * scales + zero_points)."""
    if not div_mode and axis != -2:  # that kernel knows only the last two axes
        axis = -1

    def along_axis(x: Tensor) -> Tensor:
        trailing = input.dim() - 1 - axis % input.dim()
        return x.float() if x.dim() > 1 else x.float().reshape(-1, *[1] * trailing)

    y = input.float() / along_axis(scales) if div_mode else input.float() * along_axis(scales)
    return _saturated(y if zero_points is None else y + along_axis(zero_points), as_dtype(dtype, torch.int8))


@refuses_unsupported
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Any = None,
    quant_mode: Unsupported = "pertoken",
    dst_type_max: Unsupported = 0.0,
) -> tuple[Tensor, Tensor]:
    """Symmetric quantisation with one scale per row. Returns (integers, float32 scales)."""
    dtype = as_dtype(dst_type, torch.int8)
    only("dst_type", dtype, torch.int8, torch.quint4x2)
    x = input.float()
    if group_index is not None:  # running totals of the rows that each row of smooth_scales serves
        if smooth_scales is None:
            raise ValueError("npu_dynamic_quant: group_index needs smooth_scales")
        rows = torch.arange(x.shape[:-1].numel(), device=x.device)
        groups = torch.bucketize(rows, group_index.long(), right=True)
        smooth_scales = smooth_scales[groups].view(x.shape)
    if smooth_scales is not None:
        x = x * smooth_scales.float()
    scale = x.abs().amax(-1) / (127 if dtype == torch.int8 else 7)
    return _saturated((x / scale[..., None]).nan_to_num(), dtype), scale.contiguous()


@refuses_unsupported
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Any = None,
    x1_dtype: Unsupported = None,
    x2_dtype: Unsupported = None,
    pertoken_scale_dtype: Unsupported = None,
    scale_dtype: Unsupported = None,
    group_sizes: Unsupported = None,
    y_scale: Unsupported = None,
) -> Tensor:
    """(x1 @ x2) * scale * pertoken_scale + offset, on integers. An int32 output is the unscaled sum."""
    dtype = as_dtype(output_dtype, torch.int8)
    only("the inputs' dtypes", (x1.dtype, x2.dtype), (torch.int8, torch.int8), (torch.int32, torch.int32))
    only("the scale's rank", scale.dim(), 1)
    x1 = _unpacked(x1)
    x2 = _unpacked_weight(x2, x1.shape[-1])
    y = _integer_matmul(x1, x2, None if dtype == torch.int32 else scale, pertoken_scale, bias)
    if offset is None and scale.dtype == torch.int64 and dtype == torch.int8:
        offset = scale << 18 >> 55  # npu_trans_quant_param puts it in bits 37 to 45
    if offset is not None:
        y = y + offset
    return rounded(y, dtype) if dtype.is_floating_point else _saturated(y, dtype)


@refuses_unsupported
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Unsupported = None,
    quant_offset: Unsupported = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Unsupported = None,
) -> Tensor:
    """x @ ((weight + offset) * scale) + bias: float activations on int8 or int4 weights."""
    only("the weight's dtype", weight.dtype, torch.int8, torch.int32)
    only("the scale's dtype", antiquant_scale.dtype, torch.bfloat16, torch.float16, torch.float32)
    only("inner_precise", inner_precise, 0, 1)  # 1 trades away precision that float32 keeps
    weight = _unpacked_weight(weight, x.shape[-1])
    y = x.float() @ _dequantised(weight, antiquant_scale, antiquant_offset, antiquant_group_size)
    return rounded(y if bias is None else y + bias, x.dtype)


def _as_int4_halves(x: Tensor) -> Tensor:
    """What the W4A8 kernel leaves of its int8 input: each row's high nibbles, then its low ones less 8."""
    halves = torch.cat((x >> 4, (x & 15) - 8), -1)
    return halves[..., ::2] & 15 | halves[..., 1::2] << 4


def _one_group(
    x: Tensor,
    weight: Tensor,
    token_scale: Tensor | None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
) -> Tensor:
    is_int4 = weight.dtype == torch.int32
    weight = _unpacked_weight(weight, x.shape[-1])
    if x.dtype == torch.int8 and not is_int4:
        return _integer_matmul(x, weight, scale, token_scale, bias)
    if x.dtype == torch.int8:  # W4A8: the kernel shifts x by 8, and `bias` has to undo that
        if scale is None or scale.dim() != 2 or bias is None or token_scale is None:
            raise ValueError("a W4A8 grouped matmul needs scale [E, G, N], bias and per_token_scale")
        weight = _dequantised(weight, scale, None, len(weight) // len(scale))
        y = ((x.float() - 8) @ weight + bias) * token_scale[:, None]
        x.copy_(_as_int4_halves(x))
        return y
    if antiquant_scale is not None:
        group_size = len(weight) // len(antiquant_scale) if antiquant_scale.dim() == 2 else 0
        # The kernel writes the weights out in x's dtype, and then multiplies by those.
        weight = _dequantised(weight, antiquant_scale, antiquant_offset, group_size).to(x.dtype)
    elif not weight.is_floating_point():
        raise ValueError("a grouped matmul of float x with integer weights needs antiquant_scale")
    y = x.float() @ weight.float()
    return y if bias is None else y + bias


@eager_only("reads the experts' counts on the host")
@refuses_unsupported
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    offset: Sequence[Tensor] | None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    activation_input: Unsupported = None,
    activation_quant_scale: Unsupported = None,
    activation_quant_offset: Unsupported = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: Unsupported = 0,
    tuning_config: Unsupported = None,
    output_dtype: Any = None,
    x_dtype: Unsupported = None,
    weight_dtype: Unsupported = None,
    scale_dtype: Unsupported = None,
    per_token_scale_dtype: Unsupported = None,
) -> list[Tensor]:
    """Multiply each group of x's rows by its own weight; rows past the last group are left uninitialised.

    Weights, and what goes with them, are one tensor per group or a single stack [E, ...]. `group_list` holds
    running totals (type 0) or counts (type 1). `split_item` 2 or 3 joins the results into one tensor.
    With int8 x and int4 weights, the counted rows of x are overwritten.
    """
    if group_type is None and not isinstance(group_list, list | tuple):  # a list selects an older overload
        raise ValueError("npu_grouped_matmul needs group_type, unless group_list is a list")
    only("group_type", group_type, None, -1, 0)
    only("group_list_type", group_list_type, None, 0, 1)  # None means 0
    only("split_item", split_item, 0, 1, 2, 3)
    only("x's dtype", x[0].dtype, torch.int8, torch.bfloat16, torch.float16, torch.float32)
    is_int8 = x[0].dtype == torch.int8
    is_int4 = weight[0].dtype == torch.int32
    misplaced = (antiquant_scale, antiquant_offset) if is_int8 else (scale, per_token_scale)
    if offset or any(misplaced):
        raise NotImplementedError("offset is not defined; scales go with int8 x, antiquant ones with float x")
    dtype = as_dtype(output_dtype, x[0].dtype)
    store = rounded if dtype.is_floating_point else _saturated
    optional = {
        "bias": bias,
        "scale": scale,
        "antiquant_scale": antiquant_scale,
        "antiquant_offset": antiquant_offset,
    }
    is_stack = weight[0].dim() == 3
    weights = weight[0] if is_stack else weight
    extras = {name: tensors[0] if is_stack else tensors for name, tensors in optional.items() if tensors}

    def multiply(group: int, part: int, rows: slice = slice(None)) -> Tensor:
        of_group = {name: tensors[group] for name, tensors in extras.items()}
        token_scale = per_token_scale[part][rows] if per_token_scale else None
        return store(_one_group(x[part][rows], weights[group], token_scale, **of_group), dtype)

    if len(x) > 1 or group_list is None:
        if len(x) != len(weights):
            raise ValueError(f"{len(x)} inputs for {len(weights)} weights need a group_list")
        ys = [multiply(group, group) for group in range(len(x))]
        return [torch.cat(ys)] if split_item > 1 else ys

    packed_along_n = is_int4 and weights[0].shape[0] == x[0].shape[1]
    out = uninitialised(x[0], (len(x[0]), weights[0].shape[1] * (8 if packed_along_n else 1)), dtype)
    if out.is_meta and split_item > 1:
        return [out]
    totals = torch.as_tensor(group_list)
    if group_list_type == 1 or (is_int8 and is_int4):  # the W4A8 kernel reads counts whatever the type says
        totals = totals.cumsum(0)
    ends = [0, *totals.tolist()]
    if len(totals) != len(weights) or ends != sorted(ends) or ends[-1] > len(out):
        raise ValueError(f"group_list does not split {len(out)} rows into {len(weights)} groups: {ends}")
    groups = [slice(start, end) for start, end in pairwise(ends)]
    if split_item < 2:  # then the weights may differ in width
        return [multiply(group, 0, rows) for group, rows in enumerate(groups)]
    for group, rows in enumerate(groups):
        if rows.stop > rows.start:
            out[rows] = multiply(group, 0, rows)
    return [out]
