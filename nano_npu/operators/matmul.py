"""Quantised matmuls, and the experts' grouped matmul. Weights are [K, N]: inputs by outputs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64

from nano_npu.operators.common import (
    ANY,
    Axis,
    Call,
    as_dtype,
    counts_of,
    limits_of,
    only,
    operator,
    rounded,
    uninitialised,
)
from nano_npu.operators.limits import (
    FLOAT_DTYPES,
    HALF,
    MAX_MATMUL_DIM,
    W4A8_INPUTS,
    LimitError,
    allow,
    up_to,
)

_SIDE = up_to(MAX_MATMUL_DIM)


def _unpacked(weight: Tensor) -> Tensor:
    """Unpack int4. An int32 holds eight values along the last axis, the first in its lowest four bits."""
    if weight.dtype != int32:
        return weight
    pairs = weight.contiguous().view(int8)
    return torch.stack((pairs << 4 >> 4, pairs >> 4), -1).flatten(-2)


def _num_outputs(weight: Any) -> int:
    return weight.shape[-1] * (8 if weight.dtype == int32 else 1)


def _as_float(scale: Tensor) -> Tensor:
    """Return a scale as float32. An int64 scale holds the bits of a float32 in its low half."""
    return scale.float() if scale.is_floating_point() else scale.to(int32).view(float32)


def _dequantised(weight: Tensor, scale: Tensor, offset: Tensor | None, group_size: int) -> Tensor:
    """Return (weight + offset) * scale. Scale and offset have a row for each `group_size` inputs."""

    def per_input(x: Tensor) -> Tensor:
        x = _as_float(x)
        return x.repeat_interleave(group_size, 0)[: len(weight)] if group_size else x.reshape(1, -1)

    weight = _unpacked(weight)
    return (weight if offset is None else weight + per_input(offset)) * per_input(scale)


@operator()
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Any = None,
) -> Tensor:
    """Return (x1 @ x2) * scale * pertoken_scale, for int8 inputs.

    An int32 bias is added before the scales, and a float bias after them.
    """
    dtype = as_dtype(output_dtype, int8)
    only("the inputs' dtypes", (x1.dtype, x2.dtype), (int8, int8))
    only("the scale's rank", scale.dim(), 1)
    only("output_dtype", dtype, *FLOAT_DTYPES)
    y = x1.float() @ x2.float()
    if bias is not None and not bias.is_floating_point():
        y = y + bias
        bias = None
    y = y * _as_float(scale)
    if pertoken_scale is not None:
        y = y * pertoken_scale[:, None]
    if bias is not None:
        y = y + bias
    return rounded(y, dtype)


@limits_of(npu_quant_matmul)
def _(call: Call) -> None:
    m, k = call.tensor("x1", [int8], ANY, _SIDE).shape
    _, n = call.tensor("x2", [int8], k, _SIDE).shape
    call.allow("output_dtype", HALF)
    scales = [float32, bfloat16]
    biases = [int32, call.output_dtype, float32]
    if call.output_dtype == float16:
        scales = [float32]
        if call.pertoken_scale is None:
            scales = [int64, float32]
            biases = [int32]
    call.tensor("scale", scales, (1, n))
    call.tensor("pertoken_scale", [float32], m, optional=True)
    call.tensor("bias", biases, n, optional=True)


@operator()
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: None = None,
    quant_offset: None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
) -> Tensor:
    """Return x @ ((weight + offset) * scale) + bias, for float activations and int8 or int4 weights."""
    only("a quantised output", quant_scale is not None or quant_offset is not None, False)
    only("the weight's dtype", weight.dtype, int8, int32)
    only("the scale's dtype", antiquant_scale.dtype, *FLOAT_DTYPES)
    y = x.float() @ _dequantised(weight, antiquant_scale, antiquant_offset, antiquant_group_size)
    return rounded(y if bias is None else y + bias, x.dtype)


@limits_of(npu_weight_quant_batchmatmul)
def _(call: Call) -> None:
    x = call.tensor("x", HALF, ANY, _SIDE)
    k = x.shape[1]
    n = _num_outputs(call.tensor("weight", [int8, int32], k, ANY))
    allow("weight's number of outputs", n, _SIDE)
    call.allow("antiquant_group_size", range(0, k, 32))
    axes = [-(-k // call.antiquant_group_size), n] if call.antiquant_group_size else [n]
    call.tensor("antiquant_scale", [x.dtype], *axes)
    call.tensor("antiquant_offset", [x.dtype], *axes, optional=True)
    call.tensor("bias", [float32 if x.dtype == bfloat16 else float16], optional=True)


@operator(eager_only="reads the experts' counts on the host")
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    output_dtype: Any = None,
) -> list[Tensor]:
    """Multiply each group of x's rows by its own weight. Rows after the last group are left unwritten.

    Each list holds one tensor. The weights, and their biases and scales, are stacks [E, ...]. `group_list`
    holds running totals (type 0) or counts (type 1). W4A8 overwrites the rows of x that it reads.
    """
    if group_type is None:
        raise ValueError("npu_grouped_matmul needs group_type")
    only("group_type and split_item", (group_type, split_item), (0, 2))
    only("group_list_type", group_list_type, None, 0, 1)  # None means 0
    (rows,) = x
    (stack,) = weight
    is_int8 = rows.dtype == int8
    if any((antiquant_scale, antiquant_offset) if is_int8 else (scale, per_token_scale)):
        raise NotImplementedError("use scale and per_token_scale with int8 x, and antiquant_* with float x")
    out = uninitialised(rows, (len(rows), _num_outputs(stack)), as_dtype(output_dtype, rows.dtype))
    if out.is_meta:
        return [out]

    are_counts = group_list_type == 1 or (is_int8 and stack.dtype == int32)  # W4A8 ignores the type
    ends = [0, *(group_list.cumsum(0) if are_counts else group_list).tolist()]
    if len(group_list) != len(stack) or ends != sorted(ends) or ends[-1] > len(out):
        raise ValueError(f"group_list does not split {len(out)} rows into {len(stack)} groups: {ends}")
    for expert, (start, end) in enumerate(pairwise(ends)):
        if start < end:
            terms = (term and term[0][expert] for term in (bias, scale or antiquant_scale, antiquant_offset))
            token_scale = per_token_scale and per_token_scale[0][start:end]
            out[start:end] = _one_expert(rows[start:end], stack[expert], token_scale, *terms)
    return [out]


def _one_expert(x: Tensor, weight: Tensor, token_scale: Any, bias: Any, scale: Any, offset: Any) -> Tensor:
    if x.dtype == weight.dtype == int8:
        return npu_quant_matmul(x, weight, scale, pertoken_scale=token_scale, bias=bias, output_dtype=float32)
    if not weight.is_floating_point():
        weight = _dequantised(weight, scale, offset, len(weight) // len(scale) if scale.dim() == 2 else 0)
        if x.dtype == int8:  # W4A8: the kernel subtracts 8 from x, and `bias` has to undo that
            y = ((x.float() - 8) @ weight + bias) * token_scale[:, None]
            # The kernel leaves each row's high nibbles in x, followed by its low nibbles minus 8.
            nibbles = torch.cat((x >> 4, (x & 15) - 8), -1)
            x.copy_(nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4)
            return y
        weight = weight.to(x.dtype)  # the kernel rounds the dequantised weights before it multiplies
    y = x.float() @ weight.float()
    return y if bias is None else y + bias


@limits_of(npu_grouped_matmul)
def _(call: Call) -> None:
    """Allow only the form that a graph can capture: single tensors, and a `group_list` on the device."""
    for name in ("x", "weight", "bias", "scale", "antiquant_scale", "antiquant_offset", "per_token_scale"):
        (vars(call)[name],) = vars(call)[name] or [None]
    call.allow("split_item", [2, 3])
    call.allow("group_type", [0])
    x = call.dense("x", (*FLOAT_DTYPES, int8), ANY, _SIDE)
    m, k = x.shape
    stack = call.tensor("weight", [x.dtype, int8, int32], up_to(1024), k, ANY)
    experts = stack.shape[0]
    n = _num_outputs(stack)
    allow("weight's number of outputs", n, _SIDE)
    is_int4 = stack.dtype == int32
    is_w4a8 = is_int4 and x.dtype == int8
    groups = [count for count in up_to(k // 32) if k % count == 0] or [1]  # the allowed numbers of scales

    if x.dtype == int8:
        call.allow("output_dtype", HALF)
        call.tensor("per_token_scale", [float32], m, optional=not is_w4a8)
        if is_w4a8:
            allow("with int4 weights, x's width", k, W4A8_INPUTS)
            call.tensor("scale", [int64], experts, groups, n)
            call.tensor("bias", [float32], experts, n)
        else:
            call.tensor("scale", [bfloat16 if call.output_dtype == bfloat16 else float32], experts, n)
            call.tensor("bias", [int32], experts, n, optional=True)
    else:
        call.allow("output_dtype", [x.dtype, None])
        call.tensor("bias", [float16 if x.dtype == float16 else float32], experts, n, optional=True)
        if stack.dtype != x.dtype:
            call.tensor("x", HALF)
            scale = call.tensor("antiquant_scale", [x.dtype])
            axes: list[Axis] = [experts, groups, n] if is_int4 and scale.dim() == 3 else [experts, n]
            for name in ("antiquant_scale", "antiquant_offset"):
                call.tensor(name, [x.dtype], *axes)

    if not isinstance(call.group_list, Tensor):
        raise LimitError("group_list must be a tensor")
    counts = call.tensor("group_list", [int64], experts)
    call.allow("group_list_type", [0, 1] if experts > 1 else [0])
    if call.has_values:
        totals = (counts.cpu().cumsum(0) if call.group_list_type == 1 or is_w4a8 else counts).tolist()
        allow("the rows in group_list", totals[-1], range(m + 1))
        counts_of("group_list", totals, totals[-1])
