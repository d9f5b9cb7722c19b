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
from torch.utils._python_dispatch import TorchDispatchMode

from nano_npu.operators import limits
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


class TorchLimits(TorchDispatchMode):
    """Like `Checked`, for plain torch. It sees the calls that reach torch's dispatcher, after workarounds."""

    def __init__(self, is_before_cann_9: bool) -> None:
        super().__init__()
        self.is_before_cann_9 = is_before_cann_9

    def check(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        remedy = "use npu_scatter_nd_update_"
        if name == "index_fill_":
            raise LimitError(f"index_fill_ copies the whole tensor twice on an Ascend card; {remedy}")
        if name.startswith("scatter") and function.namespace == "aten" and args[0].is_floating_point():
            allow(f"the axis of {name}", args[0].shape[args[1]], up_to(limits.MAX_SCATTER_AXIS), remedy)
        if name == "npu_transpose_batchmatmul" and self.is_before_cann_9:
            for side in args[1].shape[1:]:
                allow(f"before CANN 9.0, a side of {name}'s weight", side, limits.OLD_MATMUL_SIDES)
        if name == "alltoall_base_" and os.environ.get(limits.EXPANSION_MODE) == "AIV":
            _, rows, _, _, sizes, *_ = args
            message_bytes = max(sizes) * rows[:1].nbytes
            allow(
                "an all-to-all's bytes", message_bytes, range(limits.MIB + 1), "unset HCCL_OP_EXPANSION_MODE"
            )
        return function(*args, **kwargs or {})


# Set afterwards: torch wraps a method of this name in a guard that imports its compiler, which takes seconds.
TorchLimits.__torch_dispatch__ = TorchLimits.check  # type: ignore[method-assign, assignment]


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
