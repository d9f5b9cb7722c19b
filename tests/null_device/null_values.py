"""Real values on the null device: `with computing(): ...`.

Each operator first goes through the real torch_npu, which checks it and allocates its outputs.
Device memory is host memory, so the operator then runs again on CPU views of the same bytes
and fills those outputs. For `torch.ops.npu` operators, the CPU kernels are `nano_npu.operators`.

A captured graph keeps addresses and host arguments and nothing else, as on a card, so a replay
sees stale values wherever the caller forgot to write into the captured buffers or to update.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from null_device import drain
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_map
from torch_npu.npu import graphs

from nano_npu import operators

Task = Callable[[], Any]
_NO_VALUES = ("empty", "new_empty", "record_stream", "is_pinned", "get_npu_format", "_local_scalar_dense")
_NO_VALUES += ("npu_convert_weight_to_int4pack",)  # torch_npu's own C++ fills the result
_SIZE_QUERIES = ("_get_max_workspace", "_infer_output")

# Looked up at each call, so that a test can plant a fault on the device's side.
KERNELS = {name: getattr(operators, name) for name in operators.__all__}


def _run_kernel(name: str, *args: Any, **kwargs: Any) -> Any:
    return KERNELS[name](*args, **kwargs)


_LIBRARY = torch.library.Library("npu", "IMPL")
for _name in KERNELS:
    _LIBRARY.impl(_name, partial(_run_kernel, _name), "CPU")
_LIBRARY.impl("npu_grouped_matmul.List", partial(_run_kernel, "npu_grouped_matmul"), "CPU")


def _leaves(value: Any) -> list[Any]:
    """torch's own `tree_leaves` and `tree_map` would take most of a small model's time."""
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _on_npu(value: Any) -> list[torch.Tensor]:
    return [
        leaf
        for leaf in _leaves(value)
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu and not leaf.is_meta
    ]


def _to_host(value: Any) -> Any:
    """A CPU view of a device tensor's bytes. It does not keep them alive."""
    if isinstance(value, (list, tuple)):
        return [_to_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "npu":  # the real call moved its offset
        return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())))
    if not isinstance(value, torch.Tensor) or value.is_cpu or value.is_meta:
        return value
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(storage, value.storage_offset(), value.shape, value.stride())


@cache
def _has_values(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return not (
        name.startswith(_NO_VALUES) or name.endswith(_SIZE_QUERIES) or torch.Tag.inplace_view in op.tags
    )


def _writes_values(op: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    if op.namespace == "aten" and outputs and not op._schema.is_mutable:  # a view writes nothing
        storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        return any(tensor.untyped_storage().data_ptr() not in storages for tensor in outputs)
    return bool(inputs or outputs)


def _compute(op: Any, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
    if op.namespace == "npu" and "format_cast" in op.name():  # bytes stay in logical order
        return outputs.copy_(args[0])
    if op.namespace == "npu" and op._overloadname == "out":
        op, kwargs = (
            op.overloadpacket.default,
            {k: v for k, v in kwargs.items() if k not in ("out", "workspace")},
        )
    if op.name() in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_"):  # gloo refuses stacked shapes
        args = (args[0].view(-1), args[1].reshape(-1), *args[2:])
    results = op(*args, **kwargs)
    if op.namespace == "c10d":  # ran in place on the group's CPU backend; the last result is the work
        return _leaves(results)[-1].wait()
    for index, (output, result) in enumerate(zip(_leaves(outputs), _leaves(results), strict=True)):
        if isinstance(output, torch.Tensor) and result is not None and output.numel():
            if (result.shape, result.dtype) != (output.shape, output.dtype):
                raise RuntimeError(
                    f"{op} output {index}: torch_npu allocates {output.dtype} {tuple(output.shape)}, "
                    f"the CPU kernel returns {result.dtype} {tuple(result.shape)}"
                )
            output.copy_(result)
    return results


@dataclass
class _Group:
    """Captured operators that `update` replaces. Each replay waits for one update of each group."""

    tasks: list[Task] = field(default_factory=list)
    updated: bool = False


class _Computing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph: list[Task | _Group] | None = None  # being captured
        self.groups: dict[Any, _Group] = {}
        self.replaying: deque[Task | _Group] = deque()
        self.lock = threading.Lock()
        self.local = threading.local()  # .group: the group that this thread is filling

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.npu.npu_format_cast_.acl_format:  # it swaps the tensor's storage
            values = args[0].cpu()
            _to_host(op(*args, **kwargs)).copy_(values)
            return args[0]
        outputs = op(*args, **kwargs)
        if not (_has_values(op) and _writes_values(op, _on_npu((*args, *kwargs.values())), _on_npu(outputs))):
            return outputs
        drain()
        args, kwargs = _to_host(args), {name: _to_host(value) for name, value in kwargs.items()}
        task = partial(_compute, op, args, kwargs, _to_host(outputs))
        if group := getattr(self.local, "group", None):
            group.tasks.append(task)
        elif self.graph is not None:
            self.graph.append(task)
        elif self.replaying:
            raise RuntimeError("a replay is still waiting for NPUGraph.update()")
        elif torch.Tag.dynamic_output_shape in op.tags and not op._schema.is_mutable:
            return tree_map(
                lambda true, null: true.contiguous().to(null.device), op(*args, **kwargs), outputs
            )
        else:
            results = task()
            return results if isinstance(outputs, bool | int | float) else outputs
        return outputs

    def advance(self) -> None:
        """Run the replay up to the first group that still lacks its update."""
        drain()
        with self.lock, _disable_current_modes(), torch.inference_mode():
            while self.replaying:
                step = self.replaying[0]
                if isinstance(step, _Group):
                    if not step.updated:
                        return
                    step.updated = False
                for task in step.tasks if isinstance(step, _Group) else [step]:
                    task()
                self.replaying.popleft()

    # Hooks, each called after its namesake in torch_npu with (result, *arguments).

    def capture_begin(self, _: None, graph: Any, *__: Any) -> None:
        self.graph = graph.null_steps = []

    def capture_end(self, *_: Any) -> None:
        self.graph = None

    def replay(self, _: None, graph: Any) -> None:
        with self.lock:
            self.replaying.extend(graph.null_steps)
        self.advance()

    def _graph_task_group_begin(self, *_: Any) -> None:
        assert self.graph is not None
        self.local.group = _Group()
        self.graph.append(self.local.group)

    def _graph_task_group_end(self, handle: Any, *_: Any) -> None:
        self.groups[handle], self.local.group = self.local.group, None

    def _graph_task_update_begin(self, _: None, stream: Any, handle: Any) -> None:
        self.local.group = self.groups[handle]
        self.local.group.tasks = []
        self.local.borrowed = not torch._C._len_torch_dispatch_stack()  # modes are per thread
        if self.local.borrowed:
            torch._C._push_on_torch_dispatch_stack(self)

    def _graph_task_update_end(self, *_: Any) -> None:
        if self.local.borrowed:
            torch._C._pop_torch_dispatch_stack(None)
        self.local.group.updated, self.local.group = True, None
        self.advance()


# Set afterwards: torch wraps a method of this name in a guard that imports its compiler, which takes seconds.
_Computing.__torch_dispatch__ = _Computing.dispatch


def _followed_by(original: Callable[..., Any], hook: Callable[..., None]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args)
        return result

    return call


@contextmanager
def computing() -> Iterator[None]:
    """Give this thread's `npu` tensors real values. It may be nested."""
    if any(isinstance(mode, _Computing) for mode in _get_current_dispatch_mode_stack()):
        yield
        return
    mode = _Computing()
    hooks = [(graphs.NPUGraph, name) for name in ("capture_begin", "capture_end", "replay")]
    hooks += [
        (graphs, f"_graph_task_{what}_{end}") for what in ("group", "update") for end in ("begin", "end")
    ]
    # torch_npu runs some operators (one_hot, casts) in the autograd layer, where a mode cannot see them.
    with ExitStack() as stack, torch._C._AutoDispatchBelowAutograd(), mode:
        for owner, name in hooks:
            stack.enter_context(
                patch.object(owner, name, _followed_by(getattr(owner, name), getattr(mode, name)))
            )
        yield
