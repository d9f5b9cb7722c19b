"""Matrices, float or quantised: how checkpoints store them, and the operators that multiply by them.

Every format is read into a `Matrix`, which is sharded and fused in one way, and then packed once for its
operator. A matrix maps K inputs to N outputs; G counts the groups of inputs that share a scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from nano_npu.checkpoint.files import Shard, Weights
from nano_npu.device import Device, limits

Linear = Callable[[Tensor], Tensor]

# ModelSlim's names. "W8A8" has one fixed scale for its inputs; the dynamic schemes find one per token.
FLOAT, STATIC, DYNAMIC, W8A16, W4A8, W4A16 = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A16", "W4A8_DYNAMIC", "W4A16"
_PACKED = "compressed-tensors W4A16"
_INT8_INPUTS = (STATIC, DYNAMIC, W4A8)
_STATIC_TENSORS = ("input_scale", "input_offset", "deq_scale", "quant_bias")


@dataclass
class Matrix:
    """Stands for the float matrix `(weight - offset) * scale`."""

    name: str
    scheme: str
    weight: Tensor  # [N, K], with int4 unpacked into int8
    bias: Tensor | None = None  # [N]; for STATIC in int32, with the input offset's correction folded in
    scale: Tensor | None = None  # [N, G] float32; for STATIC, times the input scale
    offset: Tensor | None = None  # [N, G]
    input_range: tuple[float, float] = (1, 0)  # STATIC's scale and offset

    @property
    def kind(self) -> tuple[Any, ...]:
        """Matrices of one kind can share an operator call."""
        return self.scheme, self.input_range, None if self.scale is None else self.scale.shape[1]


def _refuse(name: str, problem: str) -> NoReturn:
    raise ValueError(
        f"the layer {name} {problem}. Convert the model to bfloat16, then quantise it with ModelSlim to "
        "W8A8, W8A16, W4A8 or W4A16, or load it with quantization='w8a8' or 'w8a16'"
    )


def _check_unbiased(matrix: Matrix) -> None:
    if matrix.bias is not None and matrix.bias.any():
        _refuse(matrix.name, "has a bias, which its operator cannot add")


# Reading


def _scheme(layer: Weights) -> str:
    checkpoint, name = layer.checkpoint, f"{layer.name}.weight"
    config, stored_as = checkpoint.quantization_config, checkpoint.dtypes.get(name)
    if (scheme := checkpoint.description.get(name, FLOAT)) != FLOAT:
        return str(scheme)
    if stored_as in (None, "BF16", "F16", "F32") and (layer.has("weight") or not config):
        return FLOAT
    if str(stored_as).startswith("F8"):
        return "FP8"
    if not config:
        return f"{stored_as}, with no entry in a quant_model_description.json"
    only_int4 = all(
        group["weights"]["num_bits"] == 4 and not group.get("input_activations")
        for group in (config.get("config_groups") or {}).values()
    )
    if config.get("format") == "pack-quantized" and only_int4:
        return _PACKED
    return f"{config.get('quant_method')} {config.get('format', '')}".strip()


def read_matrix(part: Shard, static_inputs: bool = True) -> Matrix:
    """Without `static_inputs`, a STATIC layer is read as a DYNAMIC one, whose weights are the same."""
    layer, (n, k) = part.weights, part.shape
    part = part._replace(rows=slice(*part.rows.indices(n)[:2]), columns=slice(*part.columns.indices(k)[:2]))
    scheme = _scheme(layer)
    if scheme not in (FLOAT, STATIC, DYNAMIC, "W8A8_MIX", W8A16, W4A8, W4A16, _PACKED):
        _refuse(layer.name, f"is quantised as {scheme}, which this engine cannot run on an Ascend A2 or A3")

    matrix = Matrix(layer.name, scheme, _read_weight(part, scheme))
    if part.needs_bias or layer.has("bias"):
        matrix.bias = (layer / "bias").read([n], part.rows)
    if scheme == FLOAT:
        matrix = from_float(matrix, layer)
    elif scheme == STATIC:
        _read_static(matrix, part, static_inputs)
    else:
        _read_scales(matrix, part)
    if part.columns.start:  # the ranks' results are summed, so only the first adds the bias
        matrix.bias = None
    return matrix


def read_float(part: Shard) -> Tensor:
    """[N, K] in floats, for a layer that is used in a way that no quantised operator covers."""
    matrix = read_matrix(part._replace(weights=part.weights.unquantized), static_inputs=False)
    _check_unbiased(matrix)
    if matrix.scale is None:
        return matrix.weight
    groups = matrix.weight.unflatten(1, (matrix.scale.shape[1], -1)).float()
    offset = 0 if matrix.offset is None else matrix.offset[..., None]
    return ((groups - offset) * matrix.scale[..., None]).flatten(1)


def _read_weight(part: Shard, scheme: str) -> Tensor:
    stored = part.weights / "weight"
    if scheme == _PACKED:
        (part.weights / "weight_shape").skip()
        return _read_nibbles(part.weights / "weight_packed", part, axis=1, per_word=8) - 8
    if scheme in (W4A8, W4A16) and stored.shape not in (None, part.shape):  # the oldest files are unpacked
        axis = int(stored.shape is not None and stored.shape[0] == part.shape[0])
        return (_read_nibbles(stored, part, axis, per_word=2) ^ 8) - 8  # two's complement
    return stored.read(part.shape, part.rows, part.columns)


def _read_nibbles(stored: Weights, part: Shard, axis: int, per_word: int) -> Tensor:
    """Values of 4 bits, packed along `axis` with the lowest nibble first."""
    shape, index = list(part.shape), [part.rows, part.columns]
    wanted = index[axis]
    shape[axis] = -(-shape[axis] // per_word)
    index[axis] = slice(wanted.start // per_word, -(-wanted.stop // per_word))
    words = stored.read(shape, *index)
    nibbles = torch.stack([(words >> 4 * place & 15).to(torch.int8) for place in range(per_word)], axis + 1)
    return nibbles.flatten(axis, axis + 1).narrow(axis, wanted.start % per_word, wanted.stop - wanted.start)


def _read_groups(part: Shard, name: str) -> Tensor:
    """The [N, G] scales or offsets that cover this rank's rows and columns."""
    stored, (n, k) = part.weights / name, part.shape
    shape = stored.shape or (n,)
    if shape == (1,):  # one for the whole matrix
        return stored.read([1]).repeat(n)[part.rows, None]
    if len(shape) == 1:
        return stored.read([n], part.rows)[:, None]
    size = k // shape[1]
    if shape[1] > 1 and (k % shape[1] or part.columns.start % size or part.columns.stop % size):
        raise ValueError(
            f"the layer {part.weights.name} has a scale for each {size} of its {k} inputs, and this layout "
            "cuts through those groups; lower tp_size or set enable_expert_parallel"
        )
    groups = slice(part.columns.start // size, -(-part.columns.stop // size))
    if name == "weight_zero_point":  # compressed-tensors' offsets, packed like its weights but along N
        return _read_nibbles(stored, part._replace(shape=(n, shape[1]), columns=groups), 0, per_word=8) - 8
    return stored.read([n, shape[1]], part.rows, groups)


def _read_static(matrix: Matrix, part: Shard, static_inputs: bool) -> None:
    layer, n = part.weights, part.shape[0]
    input_scale, input_offset = (float((layer / name).read([1])) for name in _STATIC_TENSORS[:2])
    scale = _read_groups(part, "deq_scale")
    if scale.dtype == torch.int64:  # a float16 model's: the bits of a float32
        scale = scale.to(torch.int32).view(torch.float32)
    matrix.scale = scale.float()
    for name in ("weight_scale", "weight_offset", "quant_bias"):
        (layer / name).skip()
    if static_inputs:  # quant_bias already contains the float bias
        matrix.bias = (layer / "quant_bias").read([n], part.rows)
        matrix.input_range = input_scale, input_offset
    else:
        matrix.scheme, matrix.scale = DYNAMIC, matrix.scale / input_scale


def _read_scales(matrix: Matrix, part: Shard) -> None:
    layer = part.weights
    matrix.scale = _read_groups(part, "weight_scale").float()
    if matrix.scheme == "W8A8_MIX":  # valid in both ways, and closer to the float model as a dynamic layer
        for name in _STATIC_TENSORS:
            (layer / name).skip()
    matrix.scheme = {"W8A8_MIX": DYNAMIC, _PACKED: W4A16}.get(matrix.scheme, matrix.scheme)
    if layer.has("weight_scale_second"):
        matrix.scale = matrix.scale * _read_groups(part, "weight_scale_second")
    (layer / "scale_bias").skip()  # `Grouped` derives it, for any slice of K
    for name in filter(layer.has, ("weight_offset", "weight_offset_second", "weight_zero_point")):
        if (offset := _read_groups(part, name)).any():
            matrix.offset = offset.float().expand_as(matrix.scale)
    if matrix.scheme in (DYNAMIC, W4A8) and matrix.offset is not None:
        _refuse(layer.name, f"is {matrix.scheme} with weight offsets, which no operator takes")
    if matrix.scheme == DYNAMIC and matrix.scale.shape[1] > 1:
        _refuse(layer.name, f"is {DYNAMIC} with scales per group, which no operator takes")


def from_float(matrix: Matrix, weights: Weights) -> Matrix:
    """Quantise a float matrix if the user asked for that and the operators take its size."""
    if matrix.weight.dtype not in limits.FLOAT:
        stored = "FP8" if matrix.weight.dtype.is_floating_point else matrix.weight.dtype
        _refuse(matrix.name, f"is stored as {stored}, and no description says how to run that")
    scheme = {"w8a8": DYNAMIC, "w8a16": W8A16}.get(weights.quantization or "")
    if scheme is None or max(matrix.weight.shape) > limits.MAX_MATMUL_DIM:
        return matrix
    weight = weights.device.place(matrix.weight).to(torch.float32, copy=True)
    low, high = weight.amin(1, keepdim=True).clamp_(max=0), weight.amax(1, keepdim=True).clamp_(min=0)
    # The weight-only operators take an offset, so their integers can span a row's own range.
    step = (high - low) / 255 if scheme == W8A16 else high.maximum(-low) / 127
    # Some operators take the scale in the activations' dtype, so round it before it is used.
    scale = step.clamp_(min=1e-7).to(weights.device.dtype).float()
    weight.div_(scale).round_()
    if scheme == DYNAMIC:
        return replace(matrix, scheme=scheme, weight=weight.clamp_(-127, 127).to(torch.int8), scale=scale)
    offset = -128 - (low / scale).round_()
    weight = weight.add_(offset).clamp_(-128, 127).to(torch.int8)
    return replace(matrix, scheme=scheme, weight=weight, scale=scale, offset=offset)


def fuse(matrices: Sequence[Matrix]) -> list[Matrix]:
    """One matrix with the rows of them all, or the same ones if they cannot share a call."""
    first, rows = matrices[0], [len(matrix.weight) for matrix in matrices]
    too_wide = first.scheme != FLOAT and sum(rows) > limits.MAX_MATMUL_DIM
    if len(matrices) == 1 or too_wide or any(matrix.kind != first.kind for matrix in matrices):
        return list(matrices)

    def joined(field: str) -> Any:
        parts = [getattr(matrix, field) for matrix in matrices]
        if (some := next((part for part in parts if part is not None), None)) is None:
            return None
        pairs = zip(parts, rows, strict=True)
        return torch.cat([some.new_zeros(n, *some.shape[1:]) if part is None else part for part, n in pairs])

    return [replace(first, **{field: joined(field) for field in ("weight", "bias", "scale", "offset")})]


# Multiplying


def _packed(weight: Tensor, matrix: Matrix, device: Device, operator: str) -> Any:
    """[..., N, K] as the quantised and grouped operators want it: [..., K, N], eight int4 to an int32."""
    (n, k), is_int4 = weight.shape[-2:], matrix.scheme in (W4A8, W4A16)
    if is_int4:
        if n % 8:
            raise ValueError(f"the int4 layer {matrix.name} needs a multiple of 8 rows a rank; lower tp_size")
        weight = (weight[..., ::2, :] & 15) + weight[..., 1::2, :] * 16
    if device.limited:
        groups = 1 if matrix.scale is None else matrix.scale.shape[1]
        w4a8_kernel = matrix.scheme == W4A8 and operator == "npu_grouped_matmul"
        limits.check_matmul(matrix.name, n, k, groups, w4a8_kernel)
    # Upload first: the device transposes much faster than the host.
    weight = device.place(weight, device.weight_dtype if matrix.scheme == FLOAT else None).mT
    int8_inputs = matrix.scheme in _INT8_INPUTS and operator != "npu_weight_quant_batchmatmul"
    return device.pack(weight.contiguous().view(torch.int32) if is_int4 else weight, operator, int8_inputs)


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


def _scale_bits(scale: Tensor) -> Tensor:
    """Some operators want a float32's bits in the low half of an int64."""
    return scale.contiguous().view(torch.int32).to(torch.int64)


def make_linear(matrix: Matrix, device: Device) -> Linear:
    """The function from [T, K] to [T, N]."""
    ops, dtype, k = device.ops, device.dtype, matrix.weight.shape[1]

    def placed_bias(dtype: torch.dtype) -> Tensor | None:
        return None if matrix.bias is None else device.place(matrix.bias, dtype)

    if matrix.scale is None:
        weight = device.pack(device.place(matrix.weight, device.weight_dtype), "linear")
        bias = placed_bias(dtype)
        return lambda x: device.linear(x, weight, bias)

    if matrix.scheme == STATIC:
        weight, bias = _packed(matrix.weight, matrix, device, "npu_quant_matmul"), placed_bias(torch.int32)
        # For float16 the operator would convert a float32 scale on every call.
        scale = device.place((_scale_bits(matrix.scale) if dtype == torch.float16 else matrix.scale)[:, 0])
        factor = device.place(torch.full([k], 1 / matrix.input_range[0]), dtype)
        zero = device.place(torch.full([k], matrix.input_range[1]), dtype)

        def static(x: Tensor) -> Tensor:
            x = ops.npu_quantize(x, factor, zero, torch.qint8, -1, False)
            return ops.npu_quant_matmul(x, weight, scale, bias=bias, output_dtype=dtype)

        return static

    if matrix.scheme == DYNAMIC:
        weight, bias = _packed(matrix.weight, matrix, device, "npu_quant_matmul"), placed_bias(torch.float32)
        scale = device.place(matrix.scale[:, 0])

        def dynamic(x: Tensor) -> Tensor:
            x, x_scale = ops.npu_dynamic_quant(x)
            return ops.npu_quant_matmul(
                x, weight, scale, pertoken_scale=x_scale, bias=bias, output_dtype=dtype
            )

        return dynamic

    # The inputs stay float. That goes for W4A8 too, whose own operator serves experts only.
    weight = _packed(matrix.weight, matrix, device, "npu_weight_quant_batchmatmul")
    bias = placed_bias(torch.float16 if dtype == torch.float16 else torch.float32)
    group_size = k // matrix.scale.shape[1] % k  # 0 says that a row has one scale
    scale = device.place(matrix.scale.T.squeeze(0), dtype)
    # The operators add their offset.
    offset = None if matrix.offset is None else device.place(-matrix.offset.T.squeeze(0), dtype)
    return lambda x: ops.npu_weight_quant_batchmatmul(
        x, weight, scale, offset, bias=bias, antiquant_group_size=group_size
    )


class Grouped:
    """A matrix for each of E experts, all of one kind. It multiplies rows that are sorted by expert."""

    def __init__(self, matrices: Sequence[Matrix], device: Device) -> None:
        # Only the int4 kernel takes scales per group.
        self.doubles_inputs = matrices[0].scheme == W8A16 and matrices[0].kind[-1] > 1
        if self.doubles_inputs:
            matrices = [_as_int4(matrix) for matrix in matrices]
        first, dtype = matrices[0], device.dtype
        for matrix in matrices:
            _check_unbiased(matrix)
        weight = torch.stack([matrix.weight for matrix in matrices])  # [E, N, K]
        self.ops = device.ops
        self.weight = _packed(weight, first, device, "npu_grouped_matmul")
        self.takes_int8 = first.scheme in _INT8_INPUTS
        # Type 1 says that `group_list` holds counts. It refuses just one, which is a running total too.
        self.options: dict[str, Any] = {"group_list_type": int(len(matrices) > 1), "output_dtype": dtype}
        if first.scale is None:
            return

        scale = torch.stack([matrix.scale for matrix in matrices if matrix.scale is not None])  # [E, N, G]
        if first.scheme == DYNAMIC:
            scale_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            self.options["scale"] = [device.place(scale[..., 0], scale_dtype)]
        elif first.scheme == W4A8:
            # The kernel takes 8 from each input, and this bias puts it back.
            sums = weight.unflatten(2, (scale.shape[2], -1)).sum(3, dtype=torch.int32)
            self.options["bias"] = [device.place(8 * (sums * scale).sum(2))]
            self.options["scale"] = [device.place(_scale_bits(scale.mT))]
        else:
            zeros = torch.zeros_like(first.scale)  # the offset is mandatory here
            offset = torch.stack([zeros if matrix.offset is None else -matrix.offset for matrix in matrices])
            self.options["antiquant_scale"] = [device.place(scale.mT.squeeze(1), dtype)]
            self.options["antiquant_offset"] = [device.place(offset.mT.squeeze(1), dtype)]

    def __call__(self, x: Tensor, counts: Tensor, x_scale: Tensor | None = None) -> Tensor:
        """`x` is float, or already int8 with an `x_scale`. Rows past `counts.sum()` come out as garbage."""
        if self.takes_int8 and x_scale is None:
            x, x_scale = self.ops.npu_dynamic_quant(x)
        (y,) = self.ops.npu_grouped_matmul(
            [x.repeat(1, 2) if self.doubles_inputs else x],
            [self.weight],
            per_token_scale=None if x_scale is None else [x_scale],
            group_list=counts,
            group_type=0,
            split_item=2,
            **self.options,
        )
        return y
