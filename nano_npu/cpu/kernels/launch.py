"""What every kernel's caller does: check a tensor's layout, make room for the results, and launch."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.memory import eager_empty
from nano_npu.cpu.native import Rows
from nano_npu.cpu.streams import stream

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}  # C's `enum Format`
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
JOB_ELEMENTS = 4096  # a smaller job costs more to hand out than to do
FILL_BYTES_PER_ELEMENT = 16  # filling so many bytes costs as much as computing one element


def launch(kernel: str, items: int, item_elements: int, /, **fields: Any) -> None:
    """Runs a kernel on each of `items`, or records that in the graph being captured.

    `item_elements` is the cost of one item, by which items are gathered into jobs for the threads.
    `fields` are those of the kernel's struct, in order. C's doubles must be given as floats.
    """
    items_per_job = JOB_ELEMENTS // item_elements or 1
    call = native.encode(kernel, items, items_per_job, fields)
    if stream.capturing:
        stream.capturing.record_native(call, fields.values())
    elif not stream.warming_up:
        native.run(call)


def launch_once(kernel: str, /, **fields: Any) -> None:
    """Launches a kernel whose work is not shared among threads."""
    launch(kernel, 1, JOB_ELEMENTS, **fields)


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Room for a result. Zeros, if no kernel will run, since later torch calls need valid input."""
    if stream.capturing:
        return stream.capturing.pool.empty(shape, dtype).zero_()
    if stream.warming_up:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return eager_empty(shape, dtype)


def uninitialised(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Room for a result that is written only in part. As in the definitions, the rest is zeros, or poison."""
    if os.environ.get("NANO_NPU_CHECK") != "1":
        byte = 0
    elif dtype.is_floating_point:
        byte = 0xFF  # NaN
    else:
        byte = 0x7F  # a huge integer
    y = empty(shape, dtype)
    row_size = y.nbytes // len(y)
    launch("fill", len(y), row_size // FILL_BYTES_PER_ELEMENT + 1, y=y, row_size=row_size, byte=byte)
    return y


def is_dense(x: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> bool:
    """Whether C may read `x` as a plain array of this shape and dtype."""
    return x.dtype is dtype and x.shape == shape and x.is_contiguous() and x.is_cpu


def is_dense_or_none(x: Tensor | None, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> bool:
    return x is None or is_dense(x, shape, dtype)


def is_matrix(x: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether `x` is dense, has two axes and is not empty."""
    return x.dim() == 2 and 0 not in x.shape and is_dense(x, x.shape, dtype)


def as_rows(x: Tensor, dtype: torch.dtype = torch.float32) -> Rows | None:
    """Describes [D], [T, D], [T, N, D] or [1, T, N, D] to C. None, unless the last axis is dense."""
    shape = x.shape
    strides = x.stride()
    if x.dtype is not dtype or not x.is_cpu or 0 in shape or strides[-1:] != (1,):
        return None
    width = shape[-1]
    if len(shape) == 1:
        return Rows(1, x, token_stride=0, head_stride=0, heads=1, width=width)
    if len(shape) == 2:
        return Rows(shape[0], x, token_stride=strides[0], head_stride=0, heads=1, width=width)
    if len(shape) == 3 or (len(shape) == 4 and shape[0] == 1):
        return Rows(shape[-3], x, strides[-3], strides[-2], heads=shape[-2], width=width)
    return None


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in another dtype of floats. If `as_rows` cannot describe it, it stays as it is."""
    if x.dtype is dtype:
        return x
    rows = as_rows(x, x.dtype)
    if rows is None:
        return x
    return copy_rows(rows, empty(x.shape, dtype))


def contiguous(x: Tensor) -> Tensor | None:
    """A dense copy of floats, or None if `as_rows` cannot describe them."""
    rows = as_rows(x, x.dtype)
    if rows is None or x.dtype not in FLOATS:
        return None
    return copy_rows(rows, empty(x.shape, x.dtype))


def copy_rows(x: Rows, y: Tensor) -> Tensor:
    """Fills `y`, which is dense, and may have another dtype of floats."""
    launch(
        "convert",
        x.num_tokens,
        x.token_elements,
        x=x,
        x_format=FORMATS[x.data.dtype],
        y_format=FORMATS[y.dtype],
        y=y,
    )
    return y


def widened(x: Any) -> Any:
    """A tensor of 16-bit floats as float32, and any other tensor, or None, as it is."""
    if x is not None and x.dtype in HALVES:
        return converted(x, torch.float32)
    return x
