"""The worked example of a port: this package stands in for `torch_npu` and `torch.npu` on a CPU.

Only the first step is needed for right answers. Each later one adds speed.

1. The device, device.py. Its operators start as the definitions: `nano_npu.operators` and extras.py.
2. Graphs, graphs.py. A capture is kept by recording.py, in buffers from memory.py; streams.py has events.
3. Kernels, csrc/. loader.py chooses a build, which build.py compiles and self_check.py checks. kernels/ says
   which calls they cover, native.py makes the calls, and packing.py lays out their weights.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nano_npu import operators
from nano_npu.cpu import extras, kernels
from nano_npu.cpu.graphs import NPUGraph, graph, graph_pool_handle, record_operator
from nano_npu.cpu.loader import has_kernels
from nano_npu.cpu.memory import empty_cache
from nano_npu.cpu.packing import PACKED_DTYPES, Packed, PackedScales, can_pack
from nano_npu.cpu.streams import Event, stream, synchronize, warm_up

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

_READ_PACKED = (*PACKED_DTYPES, "npu_mla_prolog_v3")  # the prolog borrows npu_quant_matmul's weights


def pack(weight: Tensor, operator: str, exact: bool = False) -> Tensor | Packed:
    """`weight` as `operator` reads it fastest. The result is opaque, apart from its shape and dtype."""
    if can_pack(weight, operator) and has_kernels():
        return Packed(weight.detach(), transposed=operator == "linear", exact=exact)
    return weight.contiguous()


def _operator(
    definition: Callable[..., Any], fallback: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """An operator that tries the kernel of its name. Other calls go to `fallback`, or else the definition."""
    name = definition.__name__
    own_kernel = getattr(kernels, name, None)
    if fallback is None:
        fallback = _on_plain_weights(definition) if name in _READ_PACKED else definition

    @functools.wraps(definition)
    def operator(*args: Any, **kwargs: Any) -> Any:
        kernel = own_kernel if own_kernel and has_kernels() else None
        if stream.capturing:
            return record_operator(stream.capturing, operator, kernel, args, kwargs)
        result = kernel(*args, **kwargs) if kernel else None
        if result is None:
            return fallback(*args, **kwargs)
        return result

    return operator


def _on_plain_weights(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a definition take packed weights, by unpacking them on each call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        plain_kwargs = {name: _unpacked(value) for name, value in kwargs.items()}
        return definition(*_unpacked(args), **plain_kwargs)

    return call


def _unpacked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unpacked(item) for item in value]
    if isinstance(value, Packed | PackedScales):
        return value.unpack()
    return value


def _converted_linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """The kernel takes dense float32 rows; converting to those costs far less than unpacking a weight."""
    dense_bias = None if bias is None else bias.float().contiguous()
    y = kernels.linear(x.float().contiguous(), weight, dense_bias)
    if y is None:
        return extras.linear(x, _unpacked(weight), bias)
    return y.to(x.dtype)


linear = _operator(extras.linear, _converted_linear)
gumbel = _operator(extras.gumbel)
argmax = _operator(extras.argmax)
globals().update({name: _operator(getattr(operators, name)) for name in operators.__all__})
