"""What the definitions share: refusing a mode, dtype codes and memory that the card never writes."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

# Marks an argument that torch_npu has and that is defined here only at its default.
Unsupported = Annotated[Any, "unsupported"]

WHY_EAGER_ONLY: dict[str, str] = {}  # by operator

# torch's dispatcher passes a dtype as its index in c10::ScalarType.
_DTYPE_CODES = {
    0: torch.uint8,
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    12: torch.qint8,
    13: torch.quint8,
    14: torch.qint32,
    15: torch.bfloat16,
    16: torch.quint4x2,
}


def refuses_unsupported(operator: Callable[P, R]) -> Callable[P, R]:
    """Raise NotImplementedError when an `Unsupported` argument is given, so that none is ignored."""
    parameters = inspect.signature(operator).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.annotation is Unsupported}

    @functools.wraps(operator)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if name in defaults and (isinstance(value, Tensor) or value != defaults[name]):
                raise NotImplementedError(f"{operator.__name__} is defined only for {name}={defaults[name]}")
        return operator(*args, **kwargs)

    return call


def eager_only(why: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Marks a definition that no graph can hold. Where it stands in for a kernel, graph_mode steps down."""

    def mark(operator: Callable[P, R]) -> Callable[P, R]:
        WHY_EAGER_ONLY[operator.__name__] = why
        return operator

    return mark


def only(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise NotImplementedError(f"{name}={value!r} has no definition, only {list(supported)}")


def as_dtype(dtype: Any, default: torch.dtype) -> torch.dtype:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype or default
    only("dtype", dtype, *_DTYPE_CODES)
    return _DTYPE_CODES[dtype]


def rounded(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Results are computed in float32, rounded once and stored densely."""
    return result.to(dtype).contiguous()


def uninitialised(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Memory that the card may leave as it was: zeros, or under NANO_NPU_CHECK=1 NaN and junk integers."""
    dtype = dtype or like.dtype
    if os.environ.get("NANO_NPU_CHECK") != "1":
        return like.new_zeros(shape, dtype=dtype)
    return like.new_full(shape, torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max, dtype=dtype)


def written(values: Tensor, where: Tensor) -> Tensor:
    """`values` where the card writes them, and uninitialised memory elsewhere."""
    return values.where(where, uninitialised(values, ()))


def unwrapped(indices: Tensor, size: int) -> Tensor:
    """`indices` as int64, with negative ones put past the end of an axis of `size`, which torch refuses.

    torch would wrap them around, where the card would touch memory outside the tensor.
    """
    return indices.long().masked_fill(indices < 0, size)
