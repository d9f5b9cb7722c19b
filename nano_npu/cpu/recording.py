"""`torch.npu`'s graphs and events on a CPU, with the card's hazards.

A graph replays its calls on the same buffers and with the same host arguments. Where a card would hang
or race, this raises. A capture's results mean nothing: it runs torch's calls, for their shapes, but no C.
"""

import threading
import weakref
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nano_npu.cpu import native
from nano_npu.cpu.memory import Allocator

aten = torch.ops.aten

UPDATABLE = ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2")
LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")


class MemoryPool(Allocator):
    """The memory that some graphs share, and how far their replays have come."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: weakref.ref[NPUGraph] | None = None  # stopped before attention, until update()
        self.started = 0  # replays that need an update
        self.fenced = 0  # those of them that the host has waited for

    def refuse_if_waiting(self, action: str) -> None:
        waiting, self.waiting = self.waiting, None  # given up, so that one fault is reported once
        if waiting and waiting():
            raise RuntimeError(f"{action} while a replay waits for its update() would hang a card.")


class _Stream(threading.local):
    def __init__(self) -> None:
        self.capturing: NPUGraph | None = None
        self.warming_up = False
        self.pools: weakref.WeakSet[MemoryPool] = weakref.WeakSet()


stream = _Stream()


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self.pool = MemoryPool()
        self._entries: list[Callable[[], Any] | bytearray] = []  # a bytearray is consecutive C calls
        self._held: list[Any] = []  # what the C calls point to
        self._attention: list[dict[str, Any]] = []  # the keywords of each call that update() changes
        self._stop: int | None = None  # the entry that a replay stops before
        self._modes: ExitStack | None = None
        self._captured = False

    def capture_begin(self, pool: MemoryPool | None = None) -> None:
        if stream.capturing or self._entries or self._captured:
            raise RuntimeError("A graph is captured once, and only one at a time.")
        self.pool = pool or self.pool
        self._modes = ExitStack()
        self._modes.enter_context(_RefuseHostReads())
        self._modes.enter_context(_RecordTorch(self))
        stream.capturing = self

    def capture_end(self) -> None:
        if self._modes is None:
            raise RuntimeError("capture_end() needs a capture_begin() before it.")
        self._modes.close()
        self._modes = stream.capturing = None
        self._entries = [
            partial(native.run, bytes(entry)) if isinstance(entry, bytearray) else entry
            for entry in self._entries
        ]
        self._captured = True

    def replay(self) -> None:
        if not self._captured or stream.capturing:
            raise RuntimeError("replay() needs a finished capture, and none under way.")
        self.pool.refuse_if_waiting("Another replay")
        self._run(self._entries[: self._stop])
        if self._attention:
            self.pool.waiting = weakref.ref(self)
            self.pool.started += 1
            stream.pools.add(self.pool)

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Gives the attention calls their lengths, which lets the waiting replay finish."""
        if not self.auto_dispatch_capture:
            raise RuntimeError("update() needs a graph captured with auto_dispatch_capture=True.")
        if not self._attention:
            return
        if self.pool.waiting is None or self.pool.waiting() is not self:
            raise RuntimeError("No replay waits for this update(): call replay() first, once for each.")
        self.pool.waiting = None
        if self.pool.fenced < self.pool.started - 1:
            raise RuntimeError(
                "This update() would race with the previous replay on a card. "
                "Fence it: record an Event after each replay, and synchronize it before the next."
            )
        updates = [
            {key: array("q", value) if key in LENGTHS else value for key, value in values.items()}
            for values in cpu_update_input
        ]
        if len(updates) == 1:
            updates *= len(self._attention)
        if len(updates) != len(self._attention):
            raise RuntimeError(f"update() takes 1 or {len(self._attention)} dicts, not {len(updates)}.")
        for keywords, values in zip(self._attention, updates, strict=True):
            _patch(keywords, values)
        self._run(self._entries[self._stop :])

    @staticmethod
    def _run(entries: list[Any]) -> None:
        with torch.inference_mode():
            for entry in entries:
                entry()

    def record_operator(
        self, eager: Callable[..., Any], kernel: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Records an `npu_*` call whole: as the C calls that `kernel` launches, else as one Python call."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if eager.__name__ in UPDATABLE:
                # Arrays, which both kinds of entry read on each replay and update() changes in place.
                kwargs |= {key: array("q", kwargs[key]) for key in LENGTHS if kwargs.get(key) is not None}
                if self.auto_dispatch_capture:
                    self._stop = len(self._entries) if self._stop is None else self._stop
                    self._attention.append(_map(self.pool.alias, kwargs))
            if kernel and (result := kernel(*args, **kwargs)) is not None:
                return result
            stream.capturing = None
            try:
                return self.record_call(eager, args, kwargs, eager(*args, **kwargs))
            finally:
                stream.capturing = self

    def record_native(self, call: bytes, arguments: tuple[Any, ...]) -> None:
        self._held += [self.pool.storage(a) if isinstance(a, Tensor) else a for a in arguments]
        last = self._entries[-1] if self._entries else None
        if isinstance(last, bytearray) and self._stop != len(self._entries):
            last.extend(call)
        else:
            self._entries.append(bytearray(call))

    def record_call(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Any:
        """Records a call that has just given `result`, whose new tensors move to the pool."""
        inputs = _addresses((args, kwargs))
        buffers: list[tuple[int, Tensor]] = []
        position = -1

        def move(tensor: Tensor) -> Tensor:
            nonlocal position
            position += 1
            if _addresses(tensor) <= inputs:
                return tensor
            tensor = self.pool.clone(tensor)
            buffers.append((position, self.pool.alias(tensor)))
            return tensor

        result = _map(move, result)
        args, kwargs = _map(self.pool.alias, (args, kwargs))

        def entry() -> None:
            outputs = _tensors(function(*args, **kwargs))
            for index, buffer in buffers:
                buffer.copy_(outputs[index])

        self._entries.append(entry)
        return result


def _patch(keywords: dict[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        old = keywords.get(key)
        if old is None:
            continue  # as on the card, a key that the call was not given is ignored
        if not isinstance(old, array):
            raise NotImplementedError(f"On a CPU, update() changes only lengths, not {key}.")
        if len(value) != len(old):
            raise RuntimeError(
                f"{key} had {len(old)} entries at capture, but has {len(value)} in the update."
            )
        old[:] = value


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with `function` applied to their tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    return value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in _tensors(item)]


def _addresses(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(value)}


def _refuse_host_read(name: str) -> None:
    raise RuntimeError(f"{name} makes the host read a tensor's values, which a graph cannot capture.")


class _RefuseHostReads(TorchFunctionMode):
    """Catches the reads that never reach torch's dispatcher."""

    READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.READS:
            _refuse_host_read(func.__name__)
        return func(*args, **(kwargs or {}))


class _RecordTorch(TorchDispatchMode):
    def __init__(self, graph: NPUGraph) -> None:
        super().__init__()
        self.graph = graph

    def record(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_values(func, args, kwargs):
            _refuse_host_read(str(func))
        if func is aten.lift_fresh.default:  # a constant, which later calls may write into
            func = aten.clone.default
        elif func.namespace == "c10d":
            func = partial(_collective, func)
            return self.graph.record_call(func, args, kwargs, func(*args, **kwargs))
        result = func(*args, **kwargs)
        is_view = not func._schema.is_mutable and _addresses(result) <= _addresses((args, kwargs))
        if is_view or torch.Tag.inplace_view in func.tags:
            return result
        return self.graph.record_call(func, args, kwargs, result)


# Set afterwards: torch wraps a method of this name in a guard that imports its compiler, which takes seconds.
_RecordTorch.__torch_dispatch__ = _RecordTorch.record  # type: ignore[method-assign, assignment]


def _reads_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator returns a number, or a tensor whose shape depends on values."""
    operator = func.overloadpacket
    if operator is aten.index:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.repeat_interleave:
        return func is not aten.repeat_interleave.self_int and kwargs.get("output_size") is None
    if operator is aten.one_hot:
        return len(args) < 2 or args[1] < 0
    if operator in (aten.is_nonzero, aten.nonzero_numpy) or func is aten.where.default:
        return True
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _collective(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs to its end. gloo makes some copies in each wait(), so the caller gets a work with none to make."""
    result = func(*args, **kwargs)
    (result[-1] if isinstance(result, tuple) else result).wait()
    finished: Any = torch.futures.Future()
    finished.set_result(None)
    c10d: Any = torch._C._distributed_c10d
    work = c10d._create_work_from_future(finished).boxed()
    return (*result[:-1], work) if isinstance(result, tuple) else work


@contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: MemoryPool | None = None,
    stream: Any = None,
    auto_dispatch_capture: bool = False,
) -> Iterator[None]:
    """Captures the calls made inside it. There is one stream, so `stream` changes nothing."""
    synchronize()
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    npu_graph.capture_begin(pool)
    try:
        yield
    except BaseException:
        npu_graph.capture_end()
        npu_graph._captured = False
        raise
    npu_graph.capture_end()


@contextmanager
def warm_up() -> Iterator[None]:
    """For the run before a capture. The kernels have nothing to set up, so they are skipped."""
    stream.warming_up = True
    try:
        yield
    finally:
        stream.warming_up = False


def graph_pool_handle() -> MemoryPool:
    return MemoryPool()


class Event:
    """Work is done by the time a call returns, so an event only notes which replays it would wait for."""

    def __init__(self) -> None:
        self._started: list[tuple[weakref.ref[MemoryPool], int]] = []

    def record(self) -> None:
        self._started = [(weakref.ref(pool), pool.started) for pool in stream.pools]

    def synchronize(self) -> None:
        if stream.capturing:
            raise RuntimeError("A graph cannot capture a synchronize().")
        for pool in stream.pools:
            pool.refuse_if_waiting("A synchronize()")
        for reference, started in self._started:
            if recorded := reference():
                recorded.fenced = max(recorded.fenced, started)


def synchronize() -> None:
    event = Event()
    event.record()
    event.synchronize()
