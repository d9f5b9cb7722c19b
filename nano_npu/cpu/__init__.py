"""A complete example of a port: this package stands in for `torch_npu` and `torch.npu` on a CPU.

Only the first step is needed for right answers. Each later step adds speed.

1. The device, device.py. Its operators start as the definitions (reference implementations) in
   `nano_npu.operators` and extras.py.
2. Graphs, graphs.py. recording.py keeps the calls of a capture, in buffers from memory.py.
3. Kernels, csrc/. build.py compiles them, and self_check.py tests the build. kernels/ says which calls they
   cover, native.py makes the calls, and packing.py lays out their weights.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

# ruff: noqa: F401
from nano_npu.cpu import extras, kernels
from nano_npu.cpu.build import has_kernels
from nano_npu.cpu.graphs import NPUGraph, graph, graph_pool_handle, record_operator
from nano_npu.cpu.kernels.launch import NoKernel
from nano_npu.cpu.memory import empty_cache
from nano_npu.cpu.packing import PACKED_DTYPES, Packed, PackedScales, can_pack
from nano_npu.cpu.recording import Event, stream, synchronize, warm_up
from nano_npu.operators.common import OPERATORS

_READ_PACKED = (*PACKED_DTYPES, "npu_mla_prolog_v3")  # the prolog shares npu_quant_matmul's weights


def pack(weight: Tensor, operator: str, exact: bool = False) -> Tensor | Packed:
    """Lay `weight` out as `operator` reads it fastest. The result is opaque, but has a shape and a dtype."""
    if can_pack(weight, operator) and has_kernels():
        return Packed(weight.detach(), transposed=operator == "linear", exact=exact)
    return weight.contiguous()


def _operator(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Make an operator that tries the kernel of its name first, and then the definition."""
    name = definition.__name__
    kernel = getattr(kernels, name, None)

    @functools.wraps(definition)
    def operator(*args: Any, **kwargs: Any) -> Any:
        usable = kernel if kernel and has_kernels() else None
        if stream.capturing:
            return record_operator(stream.capturing, operator, usable, args, kwargs)
        if usable:
            with suppress(NoKernel):
                return usable(*args, **kwargs)
        if name in _READ_PACKED:  # a definition needs plain weights
            args, kwargs = tree_map_only((Packed, PackedScales), lambda x: x.unpack(), (args, kwargs))
        return definition(*args, **kwargs)

    return operator


linear = _operator(extras.linear)
gumbel = _operator(extras.gumbel)
argmax = _operator(extras.argmax)
globals().update({name: _operator(declared.definition) for name, declared in OPERATORS.items()})
