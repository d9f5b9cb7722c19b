"""How an operator is declared and checked, and the helpers that the definitions share."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from nano_npu.operators.limits import MAX_REQUESTS, LimitError, allow, up_to

Function = TypeVar("Function", bound=Callable[..., Any])
Axis = int | Sequence[int]  # the size that an axis must have, or the sizes that it may have
ANY = range(1, 2**63)  # an axis of any size

# torch's dispatcher passes a dtype as its index in c10::ScalarType.
_DTYPE_CODES = {5: torch.float16, 6: torch.float32, 12: torch.qint8, 15: torch.bfloat16}


# Declaring an operator


@dataclass
class Declaration:
    """Everything that the engine knows about one operator."""

    definition: Callable[..., Any]
    since_cann: str | None = None  # the first CANN release with the kernel; older ones run the definition
    older: Callable[..., Any] | None = None  # the same call made of older operators; takes `ops` first
    eager_only: str | None = None  # why a graph cannot capture the definition
    writes: Sequence[str] = ()  # the arguments that are caches, which the operator writes in place
    slots: str = ""  # the argument that lists the slots which the operator writes in those caches
    slot_axes: int = 2  # a slot is a flat index into this many leading axes of a cache
    limits: Callable[["Call"], None] = field(init=False)  # raises `LimitError`; set by `limits_of`

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.definition)

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return a call's arguments by name, with the defaults filled in."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


OPERATORS: dict[str, Declaration] = {}


def operator(**facts: Any) -> Callable[[Function], Function]:
    """Declare the decorated definition as an operator. `facts` are fields of `Declaration`."""

    def declare(definition: Function) -> Function:
        OPERATORS[definition.__name__] = Declaration(definition, **facts)
        return definition

    return declare


def limits_of(definition: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare the decorated function as the card's limits on calls of an operator."""

    def declare(limits: Function) -> Function:
        OPERATORS[definition.__name__].limits = limits
        return limits

    return declare


# Checking a call against the card's limits


class Call(SimpleNamespace):
    """The arguments of one call, as attributes. Each method checks the argument that it names."""

    has_values: bool  # whether tensors can be read. They cannot during a capture or a dry run
    keywords: dict[str, Any]  # as the caller passed them, without the defaults

    def allow(self, name: str, allowed: Sequence[Any], remedy: str = "") -> None:
        allow(name, vars(self)[name], allowed, remedy)

    def tensor(self, name: str, dtypes: Sequence[torch.dtype], *axes: Axis, optional: bool = False) -> Any:
        """Check a tensor's dtype, and its shape if `axes` are given. Returns the tensor.

        A weight may be a packed object, which has only a shape and a dtype.
        """
        x = vars(self)[name]
        if x is None:
            if optional:
                return None
            raise LimitError(f"{name} is missing")
        allow(f"{name}'s dtype", x.dtype, dtypes)
        allow(f"{name}'s rank", len(x.shape), [len(axes)] if axes else up_to(8))
        if 0 in x.shape:
            raise LimitError(f"{name} is empty; skip the call")
        for axis, allowed in enumerate(axes):
            allow(f"{name}.shape[{axis}]", x.shape[axis], [allowed] if isinstance(allowed, int) else allowed)
        return x

    def dense(self, name: str, dtypes: Sequence[torch.dtype], *axes: Axis) -> Tensor:
        """Like `tensor`, for a tensor that must also be contiguous."""
        x = self.tensor(name, dtypes, *axes)
        if not x.is_contiguous():
            raise LimitError(f"{name} is not contiguous; call .contiguous() on it")
        return x

    def values(self, name: str, allowed: range) -> None:
        """Check that every value of a tensor is in `allowed`, if the values can be read."""
        x = vars(self)[name]
        if x is not None and self.has_values:
            for value in x.cpu().aminmax():
                allow(f"a value in {name}", int(value), allowed)


@dataclass
class Checked:
    """Wraps a device's operators, and raises `LimitError` for a call that a card would reject or get wrong.

    `NANO_NPU_CHECK=1` and `--dry-run` turn this on.
    """

    ops: Any
    has_values: Callable[[], bool]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        unchecked = getattr(self.ops, name)
        declared = OPERATORS[name]

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                arguments = declared.bind(*args, **kwargs)
                declared.limits(Call(has_values=self.has_values(), keywords=kwargs, **arguments))
            except LimitError as error:
                raise LimitError(f"{name}: {error}") from None
            return unchecked(*args, **kwargs)

        return call


def counts_of(name: str, totals: Any, total: int) -> list[int]:
    """Check a host list of running totals that ends at `total`, and return each request's count."""
    if not isinstance(totals, list | tuple):
        raise LimitError(f"{name} must be a list on the host")
    counts = [end - start for start, end in pairwise([0, *totals])]
    allow(f"the length of {name}", len(totals), up_to(MAX_REQUESTS))
    allow(f"the smallest step of {name}", min(counts), range(total + 1), "pass running totals")
    allow(f"the last of {name}", totals[-1], [total], "every row, padding too, must belong to a request")
    return counts


# Helpers for the definitions


def only(name: str, value: object, *supported: object) -> None:
    """Raise `NotImplementedError` for a mode that the definition does not cover."""
    if value not in supported:
        raise NotImplementedError(f"{name}: got {value!r}, but the definition covers only {list(supported)}")


def as_dtype(dtype: Any, default: torch.dtype) -> torch.dtype:
    return _DTYPE_CODES.get(dtype, dtype) or default


def rounded(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a float32 result to `dtype`, and make it contiguous. A definition rounds only once."""
    return result.to(dtype).contiguous()


def uninitialised(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Return an output that the card may not write: zeros, or with NANO_NPU_CHECK=1 NaN or huge integers."""
    dtype = dtype or like.dtype
    if os.environ.get("NANO_NPU_CHECK") != "1":
        return like.new_zeros(shape, dtype=dtype)
    return like.new_full(shape, torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max, dtype=dtype)


def written(values: Tensor, where: Tensor) -> Tensor:
    """Return `values` where the card writes them, and uninitialised memory elsewhere."""
    return values.where(where, uninitialised(values, ()))


def unwrapped(indices: Tensor, size: int) -> Tensor:
    """Return `indices` as int64, with negative ones replaced by `size`, so that torch raises an error.

    torch would wrap a negative index around, but the card would access memory outside the tensor.
    """
    return indices.long().masked_fill(indices < 0, size)
