"""Running on `meta`, where tensors have shapes and no values, and counting the memory they would take."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nano_npu import operators

_READS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_IS_NONZERO = torch.ops.aten.is_nonzero.default


@dataclass
class Rise:
    """The most bytes that a block of code held at once, above those held before it."""

    size: int = 0


class _TensorLayout(NamedTuple):
    """All that there is to a meta tensor."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _signature(value: Any) -> Any:
    """What the layout of a result may depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


class Footprint(TorchDispatchMode):
    """While it is entered, `live` is the bytes of the meta tensors that exist."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self.sizes: dict[int, int] = {}  # by storage
        self.in_operator = False
        # torch infers many shapes slowly, in Python, and a model asks the same thousands of times.
        self.layouts: dict[Any, _TensorLayout] = {}  # of the results, by call
        self.in_place: set[Any] = set()  # the calls that return their first argument

    @contextmanager
    def rise(self) -> Iterator[Rise]:
        """The result is filled in when the block ends. Blocks may nest."""
        rise = Rise()
        start = self.live
        outer_peak = self.peak
        self.peak = start
        yield rise
        rise.size = self.peak - start
        self.peak = max(outer_peak, self.peak)

    def operators(self) -> Any:
        """Ascend's operators. Only their outputs count, since a kernel needs no definition's temporaries."""

        def fused(definition: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                self.in_operator = True
                try:
                    return definition(*args, **kwargs)
                finally:
                    self.in_operator = False
                    self.peak = max(self.peak, self.live)

            return call

        return SimpleNamespace(**{name: fused(getattr(operators, name)) for name in operators.__all__})

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Loading reads a few values: a scale reads as one, and an offset as absent.
        if function in _READS and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else False
        if function is _IS_NONZERO and args[0].is_meta:
            return False
        result = self._infer(function, args, kwargs or {})
        outputs = result if isinstance(result, list | tuple) else [result]
        for tensor in outputs:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _infer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call's result, made from memory if a call like it has been seen."""
        arguments = _signature(args)
        call = (function, arguments, _signature(tuple(kwargs.items())))
        if layout := self.layouts.get(call):
            return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
        if call in self.in_place:
            return args[0]

        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            if args and result is args[0] and _signature(result) == arguments[0]:
                self.in_place.add(call)
            elif id(result.untyped_storage()) not in self.sizes:  # not a view
                self.layouts[call] = _TensorLayout(result.shape, result.stride(), result.dtype)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.live += storage.nbytes()
            weakref.finalize(storage, self._forget, id(storage)).atexit = False
            if not self.in_operator:
                self.peak = max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self.sizes.pop(key)
