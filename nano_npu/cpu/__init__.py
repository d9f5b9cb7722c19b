"""Stands in for `torch_npu` and `torch.npu` on a CPU.

operators/ and extras.py define each operator in plain torch. kernels.c does the hot ones fast, built by
native.py, called by kernels.py, on weights laid out by packing.py. recording.py is the graph.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nano_npu import operators
from nano_npu.cpu import extras, kernels, native
from nano_npu.cpu.memory import empty_cache
from nano_npu.cpu.packing import PACKED_DTYPES, Packed, pack
from nano_npu.cpu.recording import Event, NPUGraph, graph, graph_pool_handle, stream, synchronize, warm_up

if TYPE_CHECKING:
    from nano_npu.operators import *  # noqa: F403

__all__ = [
    "Event",
    "NPUGraph",
    "argmax",
    "empty_cache",
    "graph",
    "graph_pool_handle",
    "gumbel",
    "linear",
    "pack",
    "synchronize",
    "warm_up",
]
__all__ += operators.__all__


def _operator(
    definition: Callable[..., Any], fallback: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Runs the kernel where one applies and the definition otherwise; a graph records either whole."""
    kernel = getattr(kernels, definition.__name__, None)
    otherwise = fallback or (_unpacking(definition) if definition.__name__ in PACKED_DTYPES else definition)

    @functools.wraps(definition)
    def call(*args: Any, **kwargs: Any) -> Any:
        fast = kernel if kernel and native.library() else None
        if capturing := stream.capturing:
            return capturing.record_operator(call, fast, args, kwargs)
        if fast and (result := fast(*args, **kwargs)) is not None:
            return result
        return otherwise(*args, **kwargs)

    return call


def _unpacking(definition: Callable[..., Any]) -> Callable[..., Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.unpack() if isinstance(value, Packed) else value

    return lambda *args, **kwargs: definition(*plain(args), **{k: plain(v) for k, v in kwargs.items()})


def _converted_linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """The kernel takes dense float32 rows; converting to those costs far less than unpacking a weight."""
    y = kernels.linear(x.float().contiguous(), weight, None if bias is None else bias.float().contiguous())
    return _unpacking(extras.linear)(x, weight, bias) if y is None else y.to(x.dtype)


linear = _operator(extras.linear, _converted_linear)
gumbel = _operator(extras.gumbel)
argmax = _operator(extras.argmax)
globals().update({name: _operator(getattr(operators, name)) for name in operators.__all__})
