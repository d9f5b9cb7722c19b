"""Kernels for the plain torch calls between Ascend's operators, which a graph's capture launches.

None of these is faster than torch. But each such call would bring a replay back to Python, and a gated delta
layer makes a dozen.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu.kernels.launch import (
    FLOATS,
    as_rows,
    contiguous,
    converted,
    empty,
    is_dense,
    is_matrix,
    launch,
    widened,
)
from nano_npu.cpu.native import Rows
from nano_npu.cpu.streams import stream

aten = torch.ops.aten


class Operation(IntEnum):
    """C's `enum Operation`."""

    ADD = 0
    MULTIPLY = 1
    SIGMOID = 2
    SILU = 3
    SOFTPLUS = 4
    COSINE = 5
    SINE = 6
    FROM_INT32 = 7  # the input's bits are integers


def launch_for(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call that reached torch's dispatcher, or None if no kernel covers it."""
    kernel = _KERNELS.get(func)
    return kernel(*args, **kwargs) if kernel else None


def _has_elements(x: Any) -> bool:
    """Whether it is a tensor in host memory, with at least one axis and one element."""
    return isinstance(x, Tensor) and x.is_cpu and x.dim() > 0 and x.numel() > 0


def _is_floats(x: Any) -> bool:
    return _has_elements(x) and x.dtype in FLOATS


def _rows(x: Tensor) -> Rows | None:
    """As `as_rows`, and also a decode's [B, 1, heads, width]."""
    return as_rows(x.squeeze(1) if x.dim() == 4 else x)


def pointwise(operation: Operation, a: Tensor, b: Tensor, y: Tensor | None = None) -> Tensor | None:
    a_rows = _rows(a)
    b_rows = _rows(b)
    if a_rows is None or b_rows is None:
        return None
    if y is None:
        y = empty(a.shape)
    launch(
        "pointwise",
        a_rows.num_tokens,
        a_rows.token_elements,
        a=a_rows,
        b=b_rows,
        operation=int(operation),
        y=y,
    )
    return y


def _unary(operation: Operation, x: Tensor, *more: Any, **others: Any) -> Tensor | None:
    if more or others or not _is_floats(x):
        return None
    wide = widened(x)
    y = pointwise(operation, wide, wide)
    return None if y is None else converted(y, x.dtype)


def _silu_(x: Tensor) -> Tensor | None:
    if not is_dense(x, x.shape):
        return None
    return pointwise(Operation.SILU, x, x, y=x)


def _binary(operation: Operation, a: Any, b: Any, **others: Any) -> Tensor | None:
    if others or not _is_floats(a) or not _is_floats(b):
        return None
    dtype = torch.promote_types(a.dtype, b.dtype)
    if a.shape[-1] == 1:  # both operations commute
        a, b = b, a
    is_one_wide = b.shape[-1] == 1
    a, b = torch.broadcast_tensors(widened(a), widened(b))
    if is_one_wide:
        b = b[..., 0].unsqueeze(-1)
    y = pointwise(operation, a, b)
    return None if y is None else converted(y, dtype)


def _multiply(a: Any, b: Any) -> Tensor | None:
    """Also rope's positions, which are int32, by its frequencies."""
    are_positions = isinstance(a, Tensor) and is_matrix(a, torch.int32)
    if are_positions and _is_floats(b) and b.dtype is torch.float32:
        bits = a.view(torch.float32)
        a = pointwise(Operation.FROM_INT32, bits, bits)
    return _binary(Operation.MULTIPLY, a, b)


def _sum(x: Tensor, dim: Sequence[int] | None, *more: Any, **others: Any) -> Tensor | None:
    """Over the last axis but one."""
    if more or others or x.dim() < 3 or dim != [x.dim() - 2]:
        return None
    rows = _rows(x)
    if rows is None:
        return None
    y = empty((*x.shape[:-2], rows.width))
    launch("sum_heads", rows.num_tokens, rows.token_elements, x=rows, y=y)
    return y


def _has_dense_rows(x: Tensor) -> bool:
    return _has_elements(x) and x.dtype in (*FLOATS, torch.int32) and not x.is_neg() and x[0].is_contiguous()


def _gather(x: Tensor, y: Tensor, indices: Tensor | None = None) -> Tensor:
    """y[i] = x[indices[i]], or x[i]."""
    if stream.capturing and not x.is_floating_point():  # no C runs, and later torch calls may index by these
        y.copy_(x if indices is None else x[indices])
    row_elements = math.prod(x.shape[1:])
    launch(
        "gather_rows",
        len(y),
        row_elements,
        x=x,
        y=y,
        x_stride=x.stride(0) * x.itemsize,
        y_stride=y.stride(0) * y.itemsize,
        row_size=row_elements * x.itemsize,
        x_rows=len(x),
        indices=indices,
        index_width=0 if indices is None else indices.itemsize,
    )
    return y


def _index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    if dim != 0 or not _has_dense_rows(x) or indices.dtype not in (torch.int32, torch.int64):
        return None
    if indices.numel() == 0 or not is_dense(indices, (indices.numel(),), indices.dtype):
        return None
    return _gather(x, empty((len(indices), *x.shape[1:]), x.dtype), indices)


def _embedding(table: Tensor, indices: Tensor, *for_training: Any) -> Tensor | None:
    return _index_select(table, 0, indices)


def _copy_(y: Tensor, x: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not _has_dense_rows(x) or not is_dense(y, x.shape, x.dtype):
        return None
    if y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():  # they may overlap
        return None
    return _gather(x, y)


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """Along the second axis."""
    first = parts[0]
    if dim != 1 or not all(_has_dense_rows(part) and part.dim() > 1 for part in parts):
        return None
    if len({(part.dtype, len(part), part.shape[2:]) for part in parts}) > 1:
        return None
    widths = [part.shape[1] for part in parts]
    y = empty((len(first), sum(widths), *first.shape[2:]), first.dtype)
    for part, target in zip(parts, y.split(widths, dim=1), strict=True):
        _gather(part, target)
    return y


def _arange(end: Any, **options: Any) -> Tensor | None:
    """A constant. Each replay gets a fresh copy, since later calls may write into it."""
    values = torch.arange(end, **options)
    if not values.is_cpu or values.numel() == 0:
        return None
    y = empty(values.shape, values.dtype).copy_(values)
    _gather(values[None], y[None])
    return y


def _to(x: Tensor, dtype: torch.dtype, *more: Any, **others: Any) -> Tensor | None:
    if more or others or dtype not in FLOATS or not _is_floats(x):
        return None
    y = converted(x, dtype)
    return None if y is x else y


def _contiguous(x: Tensor, **others: Any) -> Tensor | None:
    return None if others else contiguous(x)


def _clone(x: Tensor, memory_format: Any = None) -> Tensor | None:
    """Outside inference mode, `contiguous()` of a strided tensor arrives as this."""
    return contiguous(x) if memory_format is torch.contiguous_format else None


_KERNELS: dict[Any, Callable[..., Tensor | None]] = {
    aten.add.Tensor: partial(_binary, Operation.ADD),
    aten.mul.Tensor: _multiply,
    aten.sigmoid.default: partial(_unary, Operation.SIGMOID),
    aten.silu.default: partial(_unary, Operation.SILU),
    aten.silu_.default: _silu_,
    aten.softplus.default: partial(_unary, Operation.SOFTPLUS),
    aten.cos.default: partial(_unary, Operation.COSINE),
    aten.sin.default: partial(_unary, Operation.SINE),
    aten.sum.dim_IntList: _sum,
    aten.index_select.default: _index_select,
    aten.embedding.default: _embedding,
    aten.copy_.default: _copy_,
    aten.cat.default: _cat,
    aten.arange.default: _arange,
    aten.to.dtype: _to,
    aten.contiguous.default: _contiguous,
    aten.clone.default: _clone,
}
