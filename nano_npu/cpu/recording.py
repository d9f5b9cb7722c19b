"""Records the calls of a capture so that they can run again on the same buffers, and tracks their replays.

There are two kinds of call. C kernels are kept as encoded calls, joined end to end. torch's calls, and the
operators that have no kernel, are kept as Python calls.

The second part of the file stands in for `torch.npu`'s stream and events.
"""

import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from nano_npu.cpu import native
from nano_npu.cpu.memory import Allocator

aten = torch.ops.aten
# Launches a kernel for a torch call and returns the result, or returns None if there is no kernel.
InC = Callable[[Any, Any, dict[str, Any]], Tensor | None]


class NativeCalls(bytearray):
    """Consecutive encoded calls into C, which replay as one."""

    def __call__(self) -> None:
        native.run(bytes(self))


class PythonCall(NamedTuple):
    """A call whose new results are copied to the buffers that later calls read."""

    call: Callable[[], Any]
    buffers: dict[int, Tensor]  # by position among the tensors that the call returns

    def __call__(self) -> None:
        outputs = _tensors(self.call())
        for position, buffer in self.buffers.items():
            buffer.copy_(outputs[position])


class Recording:
    """The calls of one capture, in order. Their results live in `pool`."""

    def __init__(self, pool: "GraphPool", is_updatable: bool) -> None:
        self.pool = pool
        self.is_updatable = is_updatable
        self.entries: list[NativeCalls | PythonCall] = []
        self.attention_kwargs: list[dict[str, Any]] = []  # of each attention call, for update() to change
        self.pause: int | None = None  # the entry before which a replay waits for its update()
        self._held: list[torch.UntypedStorage | array[int]] = []  # what the C calls point to

    def record_native(self, call: bytes, arguments: Iterable[Any]) -> None:
        """Record an encoded call, and keep alive the memory that it points to."""
        for argument in arguments:
            if isinstance(argument, native.Rows):
                argument = argument.data
            if isinstance(argument, Tensor):
                self._held.append(self.pool.storage(argument))
            elif isinstance(argument, array):
                self._held.append(argument)

        last = self.entries[-1] if self.entries else None
        follows_pause = self.pause == len(self.entries)
        if not isinstance(last, NativeCalls) or follows_pause:
            last = NativeCalls()
            self.entries.append(last)
        last.extend(call)

    def record_call(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Any:
        """Record a call that has just run. Returns its `result`, with new tensors moved to the pool."""
        inputs = _addresses((args, kwargs))
        outputs = _tensors(result)
        buffers = {}
        for position, output in enumerate(outputs):
            is_new = not _addresses(output) <= inputs
            if is_new:
                outputs[position] = self.pool.clone(output)
                buffers[position] = self.pool.alias(outputs[position])

        call = partial(function, *_map(self.pool.alias, args), **_map(self.pool.alias, kwargs))
        self.entries.append(PythonCall(call, buffers))
        moved = iter(outputs)
        return _map(lambda _: next(moved), result)

    def expect_update(self, kwargs: dict[str, Any]) -> None:
        """Note that the next call is attention, whose lengths update() will set."""
        if self.pause is None:
            self.pause = len(self.entries)
        self.attention_kwargs.append(_map(self.pool.alias, kwargs))

    @torch.inference_mode()
    def run(self, part: slice) -> None:
        for entry in self.entries[part]:
            entry()


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copy nested lists, tuples and dicts, with `function` applied to their tensors."""
    return tree_map_only(Tensor, function, value)


def _tensors(value: Any) -> list[Tensor]:
    """List the tensors in nested lists, tuples and dicts, in the order in which `_map` meets them.

    A capture calls this for every view, and torch's `tree_leaves` would be several times slower.
    """
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _addresses(value: Any) -> set[int]:
    """Return the storage address of each tensor in `value`. A view has the address of its base."""
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(value)}


def _refuse_host_read(name: str) -> None:
    raise RuntimeError(f"{name} makes the host read a tensor's values, which a graph cannot capture.")


class RefuseHostReads(TorchFunctionMode):
    """Catches the reads that never reach torch's dispatcher."""

    READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.READS:
            _refuse_host_read(func.__name__)
        return func(*args, **(kwargs or {}))


class RecordTorch(TorchDispatchMode):
    """Runs each call that reaches torch's dispatcher, and records those that compute something."""

    def __init__(self, recording: Recording, in_c: InC) -> None:
        super().__init__()
        self.recording = recording
        self.in_c = in_c

    def record(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_values(func, args, kwargs):
            _refuse_host_read(str(func))
        if (result := self.in_c(func, args, kwargs)) is not None:
            return result
        if func is aten.lift_fresh.default:  # a constant, which later calls may write into
            func = aten.clone.default
        elif func.namespace == "c10d":
            func = partial(_collective, func)
            return self.recording.record_call(func, args, kwargs, func(*args, **kwargs))
        result = func(*args, **kwargs)
        is_view = not func._schema.is_mutable and _addresses(result) <= _addresses((args, kwargs))
        if is_view or torch.Tag.inplace_view in func.tags:  # later calls hold the view itself
            return result
        return self.recording.record_call(func, args, kwargs, result)


# Set afterwards: torch wraps a method of this name in a guard that imports its compiler, which takes seconds.
RecordTorch.__torch_dispatch__ = RecordTorch.record  # type: ignore[method-assign, assignment]


def _reads_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator returns a number, or a tensor whose shape depends on values."""
    operator = func.overloadpacket
    if operator is aten.index:  # by a mask
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.repeat_interleave:  # by a tensor of counts, whose sum is not given
        return func is not aten.repeat_interleave.self_int and kwargs.get("output_size") is None
    if operator is aten.one_hot:  # without the number of classes
        return len(args) < 2 or args[1] < 0
    if operator in (aten.is_nonzero, aten.nonzero_numpy) or func is aten.where.default:
        return True
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _collective(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a collective to its end. gloo copies data in each wait(), so the caller gets a finished work."""
    result = func(*args, **kwargs)
    *outputs, work = result if isinstance(result, tuple) else [result]
    work.wait()
    future: Any = torch.futures.Future()
    future.set_result(None)
    c10d: Any = torch._C._distributed_c10d
    finished = c10d._create_work_from_future(future).boxed()
    return (*outputs, finished) if outputs else finished


# The CPU's one stream, and `torch.npu`'s events on it.
#
# A call's work is done when the call returns, so nothing ever waits. This state exists only to detect
# when a card would hang or race.


class Queue:
    """Counts one thread's replays that need an update()."""

    num_started = 0
    num_fenced = 0  # those of them that the host has waited for
    waiting: "weakref.ref[Recording] | None" = None  # the replay that needs its update() now

    def refuse_if_waiting(self, action: str) -> None:
        if self.waiting and self.waiting():
            self.waiting = None  # abandon that replay, so that the error is reported only once
            raise RuntimeError(f"{action} while a replay waits for its update() would hang a card.")


class Stream(threading.local):
    """A thread's mode: its calls run, or a capture records them, or a warm-up skips the kernels."""

    def __init__(self) -> None:
        self.capturing: Recording | None = None
        self.warming_up = False
        self.queue = Queue()


stream = Stream()


@contextmanager
def warm_up() -> Iterator[None]:
    """Wrap the run before a capture. The kernels have nothing to set up, so they are skipped."""
    stream.warming_up = True
    try:
        yield
    finally:
        stream.warming_up = False


class Event:
    """An event: it remembers which replays a card would wait for, and `synchronize` counts them as fenced."""

    # Until it is recorded, an event counts as fenced.
    queue = Queue()
    position = 0

    def record(self) -> None:
        self.queue = stream.queue
        self.position = self.queue.num_started

    def synchronize(self) -> None:
        if stream.capturing:
            raise RuntimeError("A graph cannot capture a synchronize().")
        stream.queue.refuse_if_waiting("A synchronize()")
        self.queue.num_fenced = max(self.queue.num_fenced, self.position)

    @property
    def is_fenced(self) -> bool:
        return self.position <= self.queue.num_fenced


class GraphPool(Allocator):
    """The memory that some graphs share."""

    last_update = Event()  # each update replaces it


def synchronize() -> None:
    event = Event()
    event.record()
    event.synchronize()
