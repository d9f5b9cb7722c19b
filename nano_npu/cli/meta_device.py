"""A device and a checkpoint for `--dry-run`. Their tensors have shapes and no values.

The device counts the memory that the tensors would take.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nano_npu import cpu, operators
from nano_npu.checkpoint.base import Checkpoint, Index, TensorInfo
from nano_npu.checkpoint.matrices import find_format
from nano_npu.cpu.device import Cpu
from nano_npu.device.base import Device, DeviceOptions, Download, Graph, Runtime, modest_cache
from nano_npu.model_config import ModelConfig
from nano_npu.operators import limits
from nano_npu.operators.common import OPERATORS
from nano_npu.quant import FLOAT

_READS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_IS_NONZERO = torch.ops.aten.is_nonzero.default

_DTYPES = {  # by safetensors' names
    "I8": torch.int8,
    "I32": torch.int32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F16": torch.float16,
    "F32": torch.float32,
}


@dataclass
class Rise:
    """The peak bytes that a block of code allocated, above the bytes in use before it."""

    size: int = 0


def _signature(value: Any) -> Any:
    """Return the properties of an argument that can affect the layout of a result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


class Footprint(TorchDispatchMode):
    """Counts memory and work. Inside this context, `live` is the total bytes of the existing meta tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self.sizes: dict[int, int] = {}  # by storage
        self.in_operator = False
        self.num_kernels = 0
        self.weight_bytes: Counter[str] = Counter()  # that the calls have been given, by operator
        # torch infers many shapes slowly, in Python, and a model repeats the same call thousands of times.
        self.layouts: dict[Any, Any] = {}  # the shape, strides and dtype of the result, by call
        self.in_place: set[Any] = set()  # the calls that return their first argument

    @contextmanager
    def rise(self) -> Iterator[Rise]:
        """Measure a block's peak memory. The result is set when the block ends. Blocks may nest."""
        rise = Rise()
        start = self.live
        outer_peak = self.peak
        self.peak = start
        yield rise
        rise.size = self.peak - start
        self.peak = max(outer_peak, self.peak)

    def operators(self) -> Any:
        """Return Ascend's operators, as their definitions (reference implementations).

        Only their outputs count as memory, because a real kernel does not allocate a definition's
        temporaries.
        """

        def fused(definition: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                self.num_kernels += 1
                name = definition.__name__
                for key, value in OPERATORS[name].bind(*args, **kwargs).items():
                    if key.startswith(("weight", "x2")):  # `x2` is the weight of the int8 matmul
                        self.weight_bytes[name] += sum(getattr(x, "nbytes", 0) for x in tree_leaves(value))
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
        num_storages = len(self.sizes)
        result = self._infer(function, args, kwargs or {})
        outputs = result if isinstance(result, list | tuple) else [result]
        for tensor in outputs:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        writes = function._schema.is_mutable or len(self.sizes) > num_storages  # a view does not
        if writes and not self.in_operator and "empty" not in function.name():
            self.num_kernels += 1
        return result

    def _infer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the call's result, built from a cached layout if a similar call has been seen."""
        arguments = _signature(args)
        call = (function, arguments, _signature(tuple(kwargs.items())))
        if layout := self.layouts.get(call):
            shape, strides, dtype = layout
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if call in self.in_place:
            return args[0]

        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            if args and result is args[0] and _signature(result) == arguments[0]:
                self.in_place.add(call)
            elif id(result.untyped_storage()) not in self.sizes:  # not a view
                self.layouts[call] = result.shape, result.stride(), result.dtype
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


class MetaCheckpoint(Checkpoint):
    """A checkpoint known only from its JSON files, so no weights are downloaded. It returns meta tensors."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(find_format(config))
        self.float_dtype = getattr(torch, config.dtype, torch.bfloat16)
        self.tensors = dict.fromkeys(self.format.declared_floats(), TensorInfo())

    def expect_layer(self, layer: str, shape: tuple[int, int]) -> None:
        if self.format.declared_scheme(layer) == FLOAT:
            tensors = {"weight": TensorInfo(shape)}
        else:
            tensors = self.format.expected_tensors(layer, shape)
        for name, info in tensors.items():
            self.tensors[f"{layer}.{name}"] = info

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        stored_as = self.tensors.get(name, TensorInfo()).dtype
        dtype = _DTYPES[stored_as] if stored_as else self.float_dtype
        return torch.empty(shape, dtype=dtype, device="meta")[tuple(index)].clone()


class Meta(Device):
    """Simulates a `chip` with `memory` bytes, or the CPU if `name` is "cpu"."""

    name = "meta"
    holds_values = False

    def __init__(self, name: str, options: DeviceOptions, memory: int, chip: str = limits.A3) -> None:
        if name not in ("auto", "npu", "cpu"):
            raise ValueError(f"--dry-run plans for the devices npu and cpu, not for {name!r}")
        self.footprint = Footprint()
        self.memory = memory
        self.activations = 0  # bytes, like the next three
        self.buffers = 0  # outside the allocator
        self.graph_pool = 0
        self.room = memory  # for the KV cache: the smallest budget so far
        kernels = self.footprint.operators()
        super().__init__(
            options, torch.device("meta"), kernels=kernels, runtime=cast(Runtime, cpu), graphs=cpu
        )
        if name == "cpu":
            real = Cpu(options)
            for fact in (
                "default_max_num_seqs",
                "default_max_num_tokens",
                "dtype",
                "cache_dtype",
                "weight_dtype",
            ):
                setattr(self, fact, getattr(real, fact))
        else:
            self.limited = True
            self.chip = chip
            self.has_mc2 = True
            self.check_every_call()

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        self.footprint.num_kernels += 1
        self.footprint.weight_bytes["linear"] += weight.nbytes
        return x.new_empty(*x.shape[:-1], len(weight))

    def seeded(self, seed: int) -> None:
        return None

    def gumbel(self, shape: Sequence[int], seeds: dict[int, int]) -> Tensor:
        return self.zeros(shape, torch.float32)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return super().download([torch.zeros(x.shape, dtype=x.dtype) for x in tensors])

    @contextmanager
    def capture(self, graph: Graph, pool: Any, updatable: bool) -> Iterator[None]:
        with self.footprint.rise() as rise:
            yield
        self.graph_pool = max(self.graph_pool, rise.size)

    def cache_budget(self, utilization: float, wanted: int, profile_run: Callable[[], Any]) -> int:
        weights = self.footprint.live
        with self.footprint.rise() as rise:
            profile_run()
        # Graphs have a private memory pool, so it adds to the memory of the largest step.
        self.activations = rise.size + self.graph_pool + self.buffers
        self.room = min(self.room, int(utilization * self.memory) - weights - self.activations)
        return self.room if self.limited else modest_cache(wanted, self.room)
