"""The quantisation schemes: how a matrix is quantised, packed for its operator, and used in a matmul.

Every checkpoint format is read into a `Matrix`. This file decides:

- Which matrices are quantised at load, and how: `quantize`.
- Which matrices can share one matmul: `fuse`.
- Which operator runs each scheme: `make_linear` for a linear layer, and `Grouped` for a `Stack` of experts.
- How weights and scales are laid out for that operator: `_upload`, `_pack` and `_grouped_scales`.

Shapes: a matrix maps K inputs to N outputs. G is the number of groups of inputs that share a scale.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from nano_npu.device import Device
from nano_npu.device.base import Operators
from nano_npu.operators import limits

# The schemes, with Ascend's names. W gives the bits of a weight, and A the bits of an activation (an input).
FLOAT = "FLOAT"
STATIC = "W8A8"  # inputs have one scale, fixed by calibration
DYNAMIC = "W8A8_DYNAMIC"  # each token's scale is computed at run time
W8A16 = "W8A16"
W4A8 = "W4A8_DYNAMIC"
W4A16 = "W4A16"

INT4_SCHEMES = (W4A8, W4A16)
INT8_INPUT_SCHEMES = (STATIC, DYNAMIC, W4A8)

# The values of the `quantization` option that quantise float weights as they load.
SCHEMES_AT_LOAD = {"w8a8": DYNAMIC, "w8a16": W8A16}
INT4_PER_WORD = 8  # along N, in an int32


@dataclass
class Matrix:
    """A weight matrix, quantised or not. It represents the float matrix `(weight - offset) * scale`."""

    name: str
    scheme: str
    weight: Tensor  # [N, K], with int4 unpacked into int8
    bias: Tensor | None = None  # [N]; for STATIC in int32, and it also cancels the inputs' offset
    scale: Tensor | None = None  # [N, G] float32; for STATIC, times the input scale
    offset: Tensor | None = None  # [N, G]
    input_range: tuple[float, float] = (1, 0)  # STATIC's input scale and offset

    @property
    def num_groups(self) -> int:
        return 1 if self.scale is None else self.scale.shape[1]

    @property
    def kind(self) -> tuple[Any, ...]:
        """A key that is equal for matrices that can share one operator call."""
        return self.scheme, self.weight.dtype, self.input_range, self.num_groups

    def set_offset(self, offset: Tensor) -> None:
        """Set the offset, unless it is all zeros, as in symmetric checkpoints.

        No operator needs a zero offset.
        """
        assert self.scale is not None
        if offset.is_meta or offset.any():  # a dry run has no values to check
            self.offset = offset.float().expand_as(self.scale)

    def dequantize(self) -> Tensor:
        """Return the float matrix, [N, K]."""
        if self.scale is None:
            return self.weight
        groups = self.weight.unflatten(1, (self.num_groups, -1)).to(torch.float32, copy=True)
        if self.offset is not None:
            groups -= self.offset[..., None]
        groups *= self.scale[..., None]
        return groups.flatten(1)

    def check_unbiased(self) -> None:
        if self.bias is not None and self.bias.any():
            refuse_layer(self.name, "has a bias, which its operator cannot add")


def refuse_layer(name: str, problem: str) -> NoReturn:
    raise ValueError(
        f"the layer {name} {problem}. Convert the model to bfloat16, then quantise it with ModelSlim to "
        "W8A8, W8A16, W4A8 or W4A16, or load it with quantization='w8a8' or 'w8a16'"
    )


def refuse_scheme(name: str, scheme: str) -> NoReturn:
    refuse_layer(name, f"is quantised as {scheme}, which this engine cannot run on an Ascend A2 or A3")


# Quantising and fusing


def quantize(matrix: Matrix, option: str | None, device: Device) -> Matrix:
    """Apply the `quantization` option to a matrix as it loads, with one scale for each row.

    Only float matrices are quantised, and a matrix that is too large for the operators stays float.
    These always stay float: embeddings, routers, vision towers and draft heads with a folder of their own.
    The LM head is quantised only by w8a16. Such a layer is read with `option=None`; see `Weights.unquantized`
    in checkpoint/base.py.
    """
    scheme = SCHEMES_AT_LOAD.get(option or "")
    if not scheme or matrix.scheme != FLOAT or max(matrix.weight.shape) > limits.MAX_MATMUL_DIM:
        return matrix
    weight = device.place(matrix.weight).to(torch.float32, copy=True)
    low = weight.amin(1, keepdim=True).clamp_(max=0)
    high = weight.amax(1, keepdim=True).clamp_(min=0)

    def as_scale(step: Tensor) -> Tensor:
        """Round the scale to the activations' dtype first, because some operators take that dtype."""
        return step.clamp_(min=1e-7).to(device.dtype).float()

    if scheme == DYNAMIC:
        scale = as_scale(high.maximum(-low) / 127)
        weight.div_(scale).round_().clamp_(-127, 127)
        return replace(matrix, scheme=scheme, weight=weight.to(torch.int8), scale=scale)

    # The weight-only operators take an offset, so the integers can cover exactly the row's range.
    scale = as_scale((high - low) / 255)
    offset = -128 - (low / scale).round_()
    weight.div_(scale).round_().add_(offset).clamp_(-128, 127)
    return replace(matrix, scheme=scheme, weight=weight.to(torch.int8), scale=scale, offset=offset)


def fuse(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Concatenate the matrices' rows into one matrix. Return them unchanged if they cannot share a call."""
    first = matrices[0]
    row_counts = [len(matrix.weight) for matrix in matrices]
    are_alike = all(matrix.kind == first.kind for matrix in matrices)
    too_wide = first.scheme != FLOAT and sum(row_counts) > limits.MAX_MATMUL_DIM
    if len(matrices) == 1 or not are_alike or too_wide:
        return list(matrices)
    fused = replace(
        first,
        weight=torch.cat([matrix.weight for matrix in matrices]),
        bias=_cat_or_zeros([matrix.bias for matrix in matrices], row_counts),
        scale=_cat_or_zeros([matrix.scale for matrix in matrices], row_counts),
        offset=_cat_or_zeros([matrix.offset for matrix in matrices], row_counts),
    )
    return [fused]


def _cat_or_zeros(tensors: list[Tensor | None], row_counts: list[int]) -> Tensor | None:
    """Join the tensors' rows, with zeros for a missing tensor. Returns None if all are missing."""
    like = next((tensor for tensor in tensors if tensor is not None), None)
    if like is None:
        return None
    pairs = zip(tensors, row_counts, strict=True)
    return torch.cat([like.new_zeros(count, *like.shape[1:]) if x is None else x for x, count in pairs])


# Packing


def _upload(matrix: Matrix, device: Device, operator: str) -> Tensor:
    """Upload the weight for a quantised or grouped operator: [K, N], or [K, N/2] bytes of int4."""
    weight = matrix.weight
    n, k = weight.shape
    is_int4 = matrix.scheme in INT4_SCHEMES
    if is_int4 and n % INT4_PER_WORD:
        raise ValueError(f"the int4 layer {matrix.name} needs a multiple of 8 rows per rank; lower tp_size")
    if device.limited:
        w4a8_kernel = matrix.scheme == W4A8 and operator == "npu_grouped_matmul"
        limits.check_matmul(matrix.name, n, k, matrix.num_groups, w4a8_kernel)

    if is_int4:  # two rows to a byte, the even one in the low four bits
        weight = (weight[::2] & 15) + weight[1::2] * 16
    dtype = device.weight_dtype if matrix.scheme == FLOAT else None
    weight = device.place(weight, dtype).T  # upload first: the device transposes much faster than the host
    return weight.contiguous() if is_int4 else weight


def _pack(weight: Tensor, scheme: str, device: Device, operator: str) -> Any:
    """Convert an uploaded weight, or a stack of weights, to the device's own layout."""
    # View as int32 only now: an NPU converts to its tiled (NZ) layout only memory that was allocated as
    # bytes.
    if scheme in INT4_SCHEMES:
        weight = weight.view(torch.int32)
    int8_inputs = scheme in INT8_INPUT_SCHEMES and operator != "npu_weight_quant_batchmatmul"
    return device.pack(weight, operator, int8_inputs)


def _dense_weight(matrix: Matrix, device: Device, operator: str) -> Any:
    return _pack(_upload(matrix, device, operator), matrix.scheme, device, operator)


def _dense_scales(scales: Tensor, device: Device) -> Any:
    """Convert scales from [N, G] to the weight-only operator's [G, N], or [N] if G is 1."""
    return device.pack_scales(device.place(scales.T.squeeze(0), device.dtype))


def _place_bias(matrix: Matrix, device: Device, dtype: torch.dtype) -> Tensor | None:
    return None if matrix.bias is None else device.place(matrix.bias, dtype)


def _scale_bits(scale: Tensor) -> Tensor:
    """Put each float32's bits in the low half of an int64, as some operators expect."""
    return scale.contiguous().view(torch.int32).to(torch.int64)


def _as_int4(matrix: Matrix) -> Matrix:
    """Rewrite a W8A16 matrix as an equal W4A16 matrix with twice the inputs.

    The high 4 bits of the weights come first, then the low 4 bits. The caller must pass each input twice.
    """
    assert matrix.scale is not None
    offset = torch.zeros_like(matrix.scale) if matrix.offset is None else matrix.offset
    return replace(
        matrix,
        scheme=W4A16,
        weight=torch.cat([matrix.weight >> 4, (matrix.weight & 15) - 8], dim=1),
        scale=torch.cat([16 * matrix.scale, matrix.scale], dim=1),
        offset=torch.cat([torch.zeros_like(offset), offset - 8], dim=1),
    )


# Multiplying


@dataclass(frozen=True)
class Quantized:
    """int8 activations that represent `values * scale`. Only a layer with `takes_int8` receives them."""

    values: Tensor  # [T, K]
    scale: Tensor  # [T], float32

    def __len__(self) -> int:
        return len(self.values)


Activations = Tensor | Quantized


def as_int8(ops: Operators, x: Activations) -> Quantized:
    """Quantise `x` with a scale for each token, unless the operator that produced it has already done so."""
    if isinstance(x, Quantized):
        return x
    return Quantized(*ops.npu_dynamic_quant(x))


class Linear(ABC):
    """A linear layer, from [T, K] to [T, N] in the activations' dtype."""

    takes_int8 = False  # whether the previous operator may quantise this layer's input, token by token

    @abstractmethod
    def __call__(self, x: Any) -> Tensor:
        """`x` is a float tensor. For a layer that `takes_int8` it may be `Quantized`."""


class FloatLinear(Linear):
    """An ordinary matmul."""

    def __init__(self, matrix: Matrix, device: Device) -> None:
        self.device = device
        self.weight = device.pack(device.place(matrix.weight, device.weight_dtype), "linear")
        self.bias = _place_bias(matrix, device, device.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.device.linear(x, self.weight, self.bias)


class StaticLinear(Linear):
    """int8 inputs times int8 weights. Every input is quantised as `x * input_factor + input_offset`."""

    def __init__(self, matrix: Matrix, device: Device) -> None:
        assert matrix.scale is not None
        self.ops = device.ops
        self.dtype = device.dtype
        self.weight = _dense_weight(matrix, device, "npu_quant_matmul")
        self.bias = _place_bias(matrix, device, torch.int32)
        scale = matrix.scale[:, 0]
        if self.dtype == torch.float16:  # the operator would convert a float32 scale on every call
            scale = _scale_bits(scale)
        self.scale = device.place(scale)

        k = matrix.weight.shape[1]
        self.input_range = matrix.input_range
        input_scale, input_offset = self.input_range
        self.input_factor = device.place(torch.full([k], 1 / input_scale), self.dtype)
        self.input_offset = device.place(torch.full([k], input_offset), self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` may also be int8, if it was quantised with this layer's `input_range`."""
        if x.dtype != torch.int8:
            x = self.ops.npu_quantize(x, self.input_factor, self.input_offset, torch.qint8, -1, False)
        return self.ops.npu_quant_matmul(x, self.weight, self.scale, bias=self.bias, output_dtype=self.dtype)


class DynamicLinear(Linear):
    """int8 inputs times int8 weights, with a scale for each token."""

    takes_int8 = True

    def __init__(self, matrix: Matrix, device: Device) -> None:
        assert matrix.scale is not None
        self.ops = device.ops
        self.dtype = device.dtype
        self.weight = _dense_weight(matrix, device, "npu_quant_matmul")
        self.bias = _place_bias(matrix, device, torch.float32)
        self.scale = device.place(matrix.scale[:, 0])

    def __call__(self, x: Activations) -> Tensor:
        x = as_int8(self.ops, x)
        return self.ops.npu_quant_matmul(
            x.values, self.weight, self.scale, pertoken_scale=x.scale, bias=self.bias, output_dtype=self.dtype
        )


class WeightOnlyLinear(Linear):
    """Float inputs times int8 or int4 weights, which the operator dequantises during the matmul."""

    def __init__(self, matrix: Matrix, device: Device) -> None:
        # Too few rows to pack, as in a small gate: store each value in a byte.
        if len(matrix.weight) % INT4_PER_WORD:
            matrix = replace(matrix, scheme=W8A16)
        assert matrix.scale is not None
        self.ops = device.ops
        self.weight = _dense_weight(matrix, device, "npu_weight_quant_batchmatmul")
        bias_dtype = torch.float16 if device.dtype == torch.float16 else torch.float32
        self.bias = _place_bias(matrix, device, bias_dtype)

        self.group_size = 0  # 0 means one scale for each row
        if matrix.num_groups > 1:
            self.group_size = matrix.weight.shape[1] // matrix.num_groups
        self.scale = _dense_scales(matrix.scale, device)
        self.offset = None
        if matrix.offset is not None:  # the operator adds its offset, while `Matrix` subtracts it
            self.offset = _dense_scales(-matrix.offset, device)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.npu_weight_quant_batchmatmul(
            x, self.weight, self.scale, self.offset, bias=self.bias, antiquant_group_size=self.group_size
        )


class ConcatLinear(Linear):
    """Layers that read the same input but cannot share a matmul, such as two of different schemes."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers = layers
        self.takes_int8 = all(layer.takes_int8 for layer in layers)

    def __call__(self, x: Activations) -> Tensor:
        return torch.cat([layer(x) for layer in self.layers], dim=1)


_LINEARS: dict[str, Callable[[Matrix, Device], Linear]] = {
    FLOAT: FloatLinear,
    STATIC: StaticLinear,
    DYNAMIC: DynamicLinear,
    W8A16: WeightOnlyLinear,
    W4A16: WeightOnlyLinear,
    W4A8: WeightOnlyLinear,  # the int8 x int4 operator exists only for experts
}


def make_linear(matrix: Matrix, device: Device) -> Linear:
    return _LINEARS[matrix.scheme](matrix, device)


def make_fused_linear(matrices: Sequence[Matrix], device: Device) -> Linear:
    """Make one layer from several that read the same input. Their outputs are concatenated."""
    layers = [make_linear(matrix, device) for matrix in fuse(matrices)]
    return layers[0] if len(layers) == 1 else ConcatLinear(layers)


# Experts


class Stack:
    """Collects up to `room` experts' matrices of one kind on the device, so the host holds one at a time."""

    def __init__(self, room: int, device: Device) -> None:
        self.room = room
        self.device = device
        self.count = 0
        self.scheme = FLOAT
        self.doubles_inputs = False  # see `_as_int4`
        self.tensors: dict[str, Tensor] = {}  # [room, ...], by the operator's names for them

    def add(self, matrix: Matrix, copies: int = 1) -> None:
        matrix.check_unbiased()
        # Only the int4 kernel takes scales per group.
        self.doubles_inputs = matrix.scheme == W8A16 and matrix.num_groups > 1
        if self.doubles_inputs:
            matrix = _as_int4(matrix)
        self.scheme = matrix.scheme

        tensors = _grouped_scales(matrix, self.device)
        tensors["weight"] = _upload(matrix, self.device, "npu_grouped_matmul")
        for name, tensor in tensors.items():
            if name not in self.tensors:
                self.tensors[name] = self._room_for(tensor)
            self.tensors[name][self.count : self.count + copies] = tensor
        self.count += copies

    def take(self, name: str) -> Tensor:
        """Remove a tensor [E, ...] from the stack and return it. Any unused room is freed."""
        tensor = self.tensors.pop(name)
        return tensor if self.count == self.room else tensor[: self.count].clone()

    def _room_for(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor.new_empty(self.room, *tensor.shape)
        return tensor.new_empty(self.room, *tensor.T.shape).mT  # keep a transposed weight's memory layout


class Grouped:
    """A grouped matmul: one matrix for each of E experts, all of one kind.

    Input rows are sorted by expert.
    """

    def __init__(self, stack: Stack) -> None:
        device = stack.device
        self.ops = device.ops
        self.doubles_inputs = stack.doubles_inputs
        self.takes_int8 = stack.scheme in INT8_INPUT_SCHEMES
        # Its kernel splits the inputs into 4-bit halves, in place.
        self.overwrites_int8 = stack.scheme == W4A8
        self.weight = _pack(stack.take("weight"), stack.scheme, device, "npu_grouped_matmul")
        self.options = {
            # Type 1 means that `group_list` holds counts, and type 0 running totals. The operator rejects
            # type 1 for a single expert, whose count is also its running total.
            "group_list_type": 1 if stack.count > 1 else 0,
            "output_dtype": device.dtype,
            **{name: [stack.take(name)] for name in list(stack.tensors)},
        }

    def __call__(self, x: Activations, counts: Tensor) -> Tensor:
        """Multiply each expert's rows by its matrix.

        Output rows after `counts.sum()` hold undefined values.
        """
        row_scales = None
        if self.takes_int8:
            rows = as_int8(self.ops, x)
            x = rows.values
            row_scales = [rows.scale]
        assert isinstance(x, Tensor)
        if self.doubles_inputs:
            x = x.repeat(1, 2)
        (y,) = self.ops.npu_grouped_matmul(
            [x],
            [self.weight],
            per_token_scale=row_scales,
            group_list=counts,
            group_type=0,  # each group is a range of x's rows
            split_item=2,  # return all groups' results in one tensor
            **self.options,
        )
        return y


def _grouped_scales(matrix: Matrix, device: Device) -> dict[str, Tensor]:
    """Return one expert's part of the dequantisation arguments of `npu_grouped_matmul`."""
    scale = matrix.scale
    if scale is None:
        return {}

    if matrix.scheme == DYNAMIC:
        scale_dtype = torch.bfloat16 if device.dtype == torch.bfloat16 else torch.float32
        return {"scale": device.place(scale[:, 0], scale_dtype)}

    if matrix.scheme == W4A8:
        # The kernel subtracts 8 from each input, and this bias compensates for that.
        group_sums = matrix.weight.unflatten(1, (matrix.num_groups, -1)).sum(2, dtype=torch.int32)
        bias = 8 * (group_sums * scale).sum(1)
        return {"bias": device.place(bias), "scale": device.place(_scale_bits(scale.T))}

    # The offset is mandatory here, and the operator adds it.
    offset = torch.zeros_like(scale) if matrix.offset is None else -matrix.offset
    return {
        "antiquant_scale": device.place(scale.T.squeeze(0), device.dtype),
        "antiquant_offset": device.place(offset.T.squeeze(0), device.dtype),
    }
