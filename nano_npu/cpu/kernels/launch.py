"""Helpers for calling a kernel: launch it, allocate its results, and check and convert its arguments."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.memory import eager_empty
from nano_npu.cpu.native import Rows
from nano_npu.cpu.recording import stream
from nano_npu.operators.limits import FLOAT_DTYPES, HALF

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}  # C's `enum Format`

INDICES = (torch.int32, torch.int64)
JOB_ELEMENTS = 4096  # a smaller job costs more to schedule than to run
FILL_BYTES_PER_ELEMENT = 16  # filling this many bytes costs as much as computing one element


class NoKernel(Exception):
    """No kernel covers this call. It must be raised before the call has changed any of its arguments."""


def launch(
    kernel: str, items: int, item_elements: int, /, prefetch: Tensor | None = None, **fields: Any
) -> None:
    """Run a kernel on each of `items`, or record the call in the graph that is being captured.

    `item_elements` is the cost of one item. It decides how many items make one job for a thread.
    `prefetch` is a weight that idle threads may start to read during the calls before this one.
    `fields` are those of the kernel's struct, in order. C's doubles must be given as floats.
    """
    items_per_job = JOB_ELEMENTS // item_elements or 1
    call = native.encode(kernel, items, items_per_job, fields, prefetch)
    if stream.capturing:
        stream.capturing.record_native(call, fields.values())
    elif not stream.warming_up:
        native.run(call)


def launch_once(kernel: str, /, **fields: Any) -> None:
    """Launch a kernel whose work is not shared among threads."""
    launch(kernel, 1, JOB_ELEMENTS, **fields)


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate a result. If no kernel will run, it is zeroed, because later torch calls need valid input."""
    if stream.capturing:
        return stream.capturing.pool.empty(shape, dtype).zero_()
    if stream.warming_up:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return eager_empty(shape, dtype)


def unwritten(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a result that is only partly written. The rest is zeros or invalid, as in `uninitialised`."""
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


# Checking arguments. Each function raises `NoKernel` if C cannot read the tensor.


def require(*conditions: Any) -> None:
    if not all(conditions):
        raise NoKernel


def dense(x: Any, shape: Sequence[int], *dtypes: torch.dtype) -> Any:
    """Return `x` as a plain array of this shape, in one of `dtypes` or else widened to float32.

    None stays None.
    """
    if x is not None:
        if not dtypes:
            x = widened(x)
        require(x.dtype in (dtypes or [torch.float32]), x.shape == shape, x.is_contiguous(), x.is_cpu)
    return x


def matrix(x: Tensor, *dtypes: torch.dtype) -> Tensor:
    """Like `dense`, for any two axes that are not empty."""
    require(x.dim() == 2, x.numel())
    return dense(x, x.shape, *dtypes)


def float_rows(x: Tensor) -> Rows:
    """Like `rows_of`, widened to float32."""
    return rows_of(converted(x, torch.float32))


def rows_of(x: Tensor) -> Rows:
    """Describe floats [D], [T, D], [T, N, D] or [1, T, N, D] to C. Only the last axis must be dense."""
    shape = x.shape
    strides = x.stride()
    require(x.dtype in FLOAT_DTYPES, x.is_cpu, 0 not in shape, strides[-1:] == (1,))
    width = shape[-1]
    if len(shape) == 1:
        return Rows(1, x, token_stride=0, head_stride=0, heads=1, width=width)
    if len(shape) == 2:
        return Rows(shape[0], x, token_stride=strides[0], head_stride=0, heads=1, width=width)
    require(shape[:-3] in ((), (1,)))
    return Rows(shape[-3], x, strides[-3], strides[-2], heads=shape[-2], width=width)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the floats `x` in another float dtype."""
    return x if x.dtype is dtype else copy_rows(rows_of(x), empty(x.shape, dtype))


def widened(x: Tensor) -> Tensor:
    """Return 16-bit floats as float32, and any other tensor unchanged."""
    return converted(x, torch.float32) if x.dtype in HALF else x


def copy_rows(x: Rows, y: Tensor) -> Tensor:
    """Copy `x` into `y`, which is contiguous and may have another float dtype."""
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
