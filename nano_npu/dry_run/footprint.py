"""Running on `meta`, where tensors have shapes and no values, and counting the memory they would take."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nano_npu import operators

_READS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_TESTS = (torch.ops.aten.is_nonzero.default,)
_IN_PLACE = "in place"


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


class Footprint(TorchDispatchMode):
    """While it is entered, `live` is the bytes of the meta tensors that exist."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.sizes: dict[int, int] = {}  # by storage
        self.fused = False
        # torch infers many shapes slowly, in Python, and a model asks the same thousands of times.
        self.known: dict[Any, Any] = {}

    @contextmanager
    def rise(self) -> Iterator[SimpleNamespace]:
        """When the block ends, `size` is the most bytes that it held at once, above those held before."""
        start, peak, self.peak = self.live, self.peak, self.live
        yield (result := SimpleNamespace())
        result.size, self.peak = self.peak - start, max(peak, self.peak)

    def operators(self) -> Any:
        """Ascend's operators. Only their outputs count, since a kernel needs no definition's temporaries."""

        def fused(definition: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                self.fused = True
                try:
                    return definition(*args, **kwargs)
                finally:
                    self.fused, self.peak = False, max(self.peak, self.live)

            return call

        return SimpleNamespace(**{name: fused(getattr(operators, name)) for name in operators.__all__})

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS + _TESTS and args[0].is_meta:  # a scale is one, and an offset is absent
            return 1.0 if function in _READS and args[0].is_floating_point() else False
        result = self._infer(function, args, kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _infer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = function, _signature(args), _signature(tuple(kwargs.items()))
        if layout := self.known.get(key):
            return args[0] if layout is _IN_PLACE else torch.empty_strided(*layout[:2], **layout[2])
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            if args and result is args[0] and _signature(result) == key[1][0]:
                self.known[key] = _IN_PLACE
            elif id(result.untyped_storage()) not in self.sizes:  # not a view
                self.known[key] = result.shape, result.stride(), {"dtype": result.dtype, "device": "meta"}
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.live += storage.nbytes()
            weakref.finalize(storage, self._forget, id(storage)).atexit = False
            if not self.fused:
                self.peak = max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self.sizes.pop(key)
