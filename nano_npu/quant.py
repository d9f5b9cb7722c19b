"""The quantisation schemes: how a matrix is quantised, packed for its operator, and multiplied by.

Every checkpoint format is read into a `Matrix`. `make_linear` turns one into a layer, and `Grouped` turns a
`Stack` of them into a layer of experts. A matrix maps K inputs to N outputs; G counts the groups of inputs
that share a scale.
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

# The schemes, by Ascend's names. W is the bits of a weight, and A those of an input.
FLOAT = "FLOAT"
STATIC = "W8A8"  # inputs have one scale, fixed by calibration
DYNAMIC = "W8A8_DYNAMIC"  # each token's scale is found as it comes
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
    """Stands for the float matrix `(weight - offset) * scale`."""

    name: str
    scheme: str
    weight: Tensor  # [N, K], with int4 unpacked into int8
    bias: Tensor | None = None  # [N]; for STATIC in int32, with the input offset's correction folded in
    scale: Tensor | None = None  # [N, G] float32; for STATIC, times the input scale
    offset: Tensor | None = None  # [N, G]
    input_range: tuple[float, float] = (1, 0)  # STATIC's input scale and offset

    @property
    def num_groups(self) -> int:
        return 1 if self.scale is None else self.scale.shape[1]

    @property
    def kind(self) -> tuple[Any, ...]:
        """Matrices of one kind can share an operator call."""
        return self.scheme, self.weight.dtype, self.input_range, self.num_groups

    def set_offset(self, offset: Tensor) -> None:
        """Symmetric checkpoints store zeros, which no operator needs to be given."""
        assert self.scale is not None
        if offset.is_meta or offset.any():  # a dry run has no values to look at
            self.offset = offset.float().expand_as(self.scale)

    def dequantize(self) -> Tensor:
        """The float matrix, [N, K]."""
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

    Only float matrices are quantised, and a matrix too large for the operators stays float. A layer that is
    sensitive, such as a router, passes no option: see `Weights.unquantized`.
    """
    scheme = SCHEMES_AT_LOAD.get(option or "")
    if not scheme or matrix.scheme != FLOAT or max(matrix.weight.shape) > limits.MAX_MATMUL_DIM:
        return matrix
    weight = device.place(matrix.weight).to(torch.float32, copy=True)
    low = weight.amin(1, keepdim=True).clamp_(max=0)
    high = weight.amax(1, keepdim=True).clamp_(min=0)

    def as_scale(step: Tensor) -> Tensor:
        """Some operators take the scale in the activations' dtype, so round it before it is used."""
        return step.clamp_(min=1e-7).to(device.dtype).float()

    if scheme == DYNAMIC:
        scale = as_scale(high.maximum(-low) / 127)
        weight.div_(scale).round_().clamp_(-127, 127)
        return replace(matrix, scheme=scheme, weight=weight.to(torch.int8), scale=scale)

    # The weight-only operators take an offset, so their integers can span just the row's range.
    scale = as_scale((high - low) / 255)
    offset = -128 - (low / scale).round_()
    weight.div_(scale).round_().add_(offset).clamp_(-128, 127)
    return replace(matrix, scheme=scheme, weight=weight.to(torch.int8), scale=scale, offset=offset)


def fuse(matrices: Sequence[Matrix]) -> list[Matrix]:
    """One matrix with the rows of them all, or the same ones if they cannot share a call."""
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
    """The weight as the quantised and grouped operators want it: [K, N], or [K, N/2] bytes of int4."""
    weight = matrix.weight
    n, k = weight.shape
    is_int4 = matrix.scheme in INT4_SCHEMES
    if is_int4 and n % INT4_PER_WORD:
        raise ValueError(f"the int4 layer {matrix.name} needs a multiple of 8 rows a rank; lower tp_size")
    if device.limited:
        w4a8_kernel = matrix.scheme == W4A8 and operator == "npu_grouped_matmul"
        limits.check_matmul(matrix.name, n, k, matrix.num_groups, w4a8_kernel)

    if is_int4:  # two rows to a byte, the even one in the low nibble
        weight = (weight[::2] & 15) + weight[1::2] * 16
    dtype = device.weight_dtype if matrix.scheme == FLOAT else None
    weight = device.place(weight, dtype).T  # upload first: the device transposes much faster than the host
    return weight.contiguous() if is_int4 else weight


def _pack(weight: Tensor, scheme: str, device: Device, operator: str) -> Any:
    """An uploaded weight, or a stack of them, in the device's own layout."""
    if scheme in INT4_SCHEMES:  # only now: a card casts to NZ only memory that was allocated as bytes
        weight = weight.view(torch.int32)
    int8_inputs = scheme in INT8_INPUT_SCHEMES and operator != "npu_weight_quant_batchmatmul"
    return device.pack(weight, operator, int8_inputs)


def _dense_weight(matrix: Matrix, device: Device, operator: str) -> Any:
    return _pack(_upload(matrix, device, operator), matrix.scheme, device, operator)


def _dense_scales(scales: Tensor, device: Device) -> Any:
    """From [N, G] to the weight-only operator's [G, N], or [N]."""
    return device.pack_scales(device.place(scales.T.squeeze(0), device.dtype))


def _place_bias(matrix: Matrix, device: Device, dtype: torch.dtype) -> Tensor | None:
    return None if matrix.bias is None else device.place(matrix.bias, dtype)


def _scale_bits(scale: Tensor) -> Tensor:
    """Some operators want a float32's bits in the low half of an int64."""
    return scale.contiguous().view(torch.int32).to(torch.int64)


def _as_int4(matrix: Matrix) -> Matrix:
    """W8A16 as the same bits in W4A16, for inputs that are given twice: the high nibbles, then the low."""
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
    """Activations as int8, which stand for `values * scale`. Only a layer that `takes_int8` is given them."""

    values: Tensor  # [T, K]
    scale: Tensor  # [T], float32

    def __len__(self) -> int:
        return len(self.values)


Activations = Tensor | Quantized


def as_int8(ops: Operators, x: Activations) -> Quantized:
    """Quantise each token, unless the operator that made `x` already has."""
    if isinstance(x, Quantized):
        return x
    return Quantized(*ops.npu_dynamic_quant(x))


class Linear(ABC):
    """A linear layer, from [T, K] to [T, N] in the activations' dtype."""

    takes_int8 = False  # whether the operator before it may quantise each token for it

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
    """int8 by int8. Every input is quantised alike, as `x * input_factor + input_offset`."""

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
        """`x` may be int8 too, if it was quantised to this layer's `input_range`."""
        if x.dtype != torch.int8:
            x = self.ops.npu_quantize(x, self.input_factor, self.input_offset, torch.qint8, -1, False)
        return self.ops.npu_quant_matmul(x, self.weight, self.scale, bias=self.bias, output_dtype=self.dtype)


class DynamicLinear(Linear):
    """int8 by int8, with a scale for each token."""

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
    """Float inputs by int8 or int4 weights, which the operator dequantises as it goes."""

    def __init__(self, matrix: Matrix, device: Device) -> None:
        if len(matrix.weight) % INT4_PER_WORD:  # such as a small gate: its values take a byte each
            matrix = replace(matrix, scheme=W8A16)
        assert matrix.scale is not None
        self.ops = device.ops
        self.weight = _dense_weight(matrix, device, "npu_weight_quant_batchmatmul")
        bias_dtype = torch.float16 if device.dtype == torch.float16 else torch.float32
        self.bias = _place_bias(matrix, device, bias_dtype)

        self.group_size = 0  # says that a row has one scale
        if matrix.num_groups > 1:
            self.group_size = matrix.weight.shape[1] // matrix.num_groups
        self.scale = _dense_scales(matrix.scale, device)
        self.offset = None
        if matrix.offset is not None:  # the operator adds its offset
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
    W4A8: WeightOnlyLinear,  # the operator for int8 by int4 serves experts only
}


def make_linear(matrix: Matrix, device: Device) -> Linear:
    return _LINEARS[matrix.scheme](matrix, device)


def make_fused_linear(matrices: Sequence[Matrix], device: Device) -> Linear:
    """Make one layer of several that read the same input. Their outputs lie side by side."""
    layers = [make_linear(matrix, device) for matrix in fuse(matrices)]
    return layers[0] if len(layers) == 1 else ConcatLinear(layers)


# Experts


class Stack:
    """Gathers up to `room` experts' matrices of one kind on the device, so the host holds only one."""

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
        """[E, ...]. The stack lets go of it, and of the room that was not needed."""
        tensor = self.tensors.pop(name)
        return tensor if self.count == self.room else tensor[: self.count].clone()

    def _room_for(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor.new_empty(self.room, *tensor.shape)
        return tensor.new_empty(self.room, *tensor.T.shape).mT  # a transposed weight is copied as it lies


class Grouped:
    """A matrix for each of E experts, all of one kind. It multiplies rows that are sorted by expert."""

    def __init__(self, stack: Stack) -> None:
        device = stack.device
        self.ops = device.ops
        self.doubles_inputs = stack.doubles_inputs
        self.takes_int8 = stack.scheme in INT8_INPUT_SCHEMES
        self.overwrites_int8 = stack.scheme == W4A8  # its kernel splits them into nibbles, in place
        self.weight = _pack(stack.take("weight"), stack.scheme, device, "npu_grouped_matmul")
        self.options = {
            # Type 1 says that `group_list` holds counts, and type 0 running totals. The operator refuses
            # type 1 for a single expert, whose count is a running total too.
            "group_list_type": 1 if stack.count > 1 else 0,
            "output_dtype": device.dtype,
            **{name: [stack.take(name)] for name in list(stack.tensors)},
        }

    def __call__(self, x: Activations, counts: Tensor) -> Tensor:
        """Rows past `counts.sum()` come out as garbage."""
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
            group_type=0,  # the groups are runs of x's rows
            split_item=2,  # and their results are one tensor
            **self.options,
        )
        return y


def _grouped_scales(matrix: Matrix, device: Device) -> dict[str, Tensor]:
    """One expert's part of the arguments by which `npu_grouped_matmul` dequantises."""
    scale = matrix.scale
    if scale is None:
        return {}

    if matrix.scheme == DYNAMIC:
        scale_dtype = torch.bfloat16 if device.dtype == torch.bfloat16 else torch.float32
        return {"scale": device.place(scale[:, 0], scale_dtype)}

    if matrix.scheme == W4A8:
        # The kernel takes 8 from each input, and this bias puts it back.
        group_sums = matrix.weight.unflatten(1, (matrix.num_groups, -1)).sum(2, dtype=torch.int32)
        bias = 8 * (group_sums * scale).sum(1)
        return {"bias": device.place(bias), "scale": device.place(_scale_bits(scale.T))}

    # The offset is mandatory here, and the operator adds it.
    offset = torch.zeros_like(scale) if matrix.offset is None else -matrix.offset
    return {
        "antiquant_scale": device.place(scale.T.squeeze(0), device.dtype),
        "antiquant_offset": device.place(offset.T.squeeze(0), device.dtype),
    }
