"""`torch.npu`'s graphs on a CPU, with the card's hazards.

A graph replays its calls on the same buffers and with the same host arguments. Where a card would hang
or race, this module raises an error. The results of a capture are meaningless, because it runs no C kernel.
"""

import weakref
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from nano_npu.cpu.build import has_kernels
from nano_npu.cpu.kernels.launch import NoKernel, converted, copy_rows, dense, empty, launch, require, rows_of
from nano_npu.cpu.recording import (
    Event,
    GraphPool,
    Recording,
    RecordTorch,
    RefuseHostReads,
    aten,
    stream,
    synchronize,
)
from nano_npu.operators.limits import FLOAT_DTYPES

# The operators that update() reaches, and the arguments that it can change.
UPDATABLE = ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2")
LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")


class NPUGraph:
    """A captured sequence of calls.

    With `auto_dispatch_capture`, replay() stops before the first attention call. update() then gives
    every attention call its lengths, and runs the rest.
    """

    def __init__(self) -> None:
        self._recording: Recording | None = None  # set by a capture that succeeds

    def replay(self) -> None:
        recording = self._recording
        if not recording or stream.capturing:
            raise RuntimeError("replay() needs a finished capture, and cannot run during a capture.")
        stream.queue.refuse_if_waiting("Another replay")
        recording.run(slice(recording.pause))
        if recording.attention_kwargs:
            stream.queue.waiting = weakref.ref(recording)
            stream.queue.num_started += 1

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Give the attention calls their lengths, which lets the waiting replay finish."""
        recording = self._recording
        if not recording or not recording.is_updatable:
            raise RuntimeError("update() needs a graph captured with auto_dispatch_capture=True.")
        calls = recording.attention_kwargs
        if not calls:
            return
        if stream.queue.waiting != weakref.ref(recording):
            raise RuntimeError("No replay waits for this update(): call replay() first, once for each.")
        stream.queue.waiting = None
        previous = recording.pool.last_update
        recording.pool.last_update = Event()
        recording.pool.last_update.record()
        if not previous.is_fenced:
            raise RuntimeError(
                "This update() would race with the previous replay on a card. "
                "Fence it: record an Event after each replay, and synchronize it before the next."
            )

        updates = cpu_update_input
        if len(updates) == 1:  # one dict serves every call
            updates = updates * len(calls)
        if len(updates) != len(calls):
            raise RuntimeError(f"update() takes 1 or {len(calls)} dicts, not {len(updates)}.")
        for kwargs, update in zip(calls, updates, strict=True):
            _patch(kwargs, update)
        recording.run(slice(recording.pause, None))


graph_pool_handle = GraphPool


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: GraphPool | None = None, auto_dispatch_capture: bool = False
) -> Iterator[None]:
    """Capture the calls that are made inside this context into `npu_graph`."""
    if stream.capturing or npu_graph._recording:
        raise RuntimeError("A graph is captured once, and only one at a time.")
    synchronize()
    recording = Recording(pool or GraphPool(), is_updatable=auto_dispatch_capture)
    stream.capturing = recording
    try:
        with RefuseHostReads(), RecordTorch(recording, _copy_in_c):
            yield
    finally:
        stream.capturing = None
    npu_graph._recording = recording


def _copy_in_c(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Record a torch copy as a C kernel, or return None. Otherwise each copy would replay in Python."""
    with suppress(NoKernel):
        require(has_kernels(), not kwargs)
        match func, args:
            case aten.to.dtype, (x, dtype):
                require(dtype in FLOAT_DTYPES)
                return converted(x, dtype)
            case aten.contiguous.default, (x,):
                return copy_rows(rows_of(x), empty(x.shape, x.dtype))
            case aten.copy_.default, (y, x):
                require(
                    y.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
                )  # they could overlap
                return copy_rows(rows_of(x), dense(y, x.shape, *FLOAT_DTYPES))
            case (aten.embedding.default, (x, indices)) | (aten.index_select.default, (x, 0, indices)):
                require(x.is_contiguous(), x.dim(), x.numel())
                dense(indices, (indices.numel(),), torch.int32)
                # No C runs during a capture, and later torch calls may use these values as indices.
                y = empty((len(indices), *x.shape[1:]), x.dtype).copy_(x[indices])
                size = x[0].nbytes
                launch("gather_rows", len(y), size, x=x, y=y, indices=indices, x_rows=len(x), row_size=size)
                return y
    return None


def record_operator(
    recording: Recording,
    operator: Callable[..., Any],
    kernel: Callable[..., Any] | None,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Record an operator's call, as the C calls that `kernel` launches or else as one Python call."""
    # The calls to torch inside an operator are not recorded one by one.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if operator.__name__ in UPDATABLE:
            # Both C and Python can read an array on each replay, and update() can change it in place.
            kwargs = kwargs | {key: array("q", kwargs[key]) for key in LENGTHS if kwargs.get(key) is not None}
            if recording.is_updatable:
                recording.expect_update(kwargs)
        if kernel:
            with suppress(NoKernel):
                return kernel(*args, **kwargs)
        stream.capturing = None  # run the operator once now, to get its results' shapes
        try:
            return recording.record_call(operator, args, kwargs, operator(*args, **kwargs))
        finally:
            stream.capturing = recording


def _patch(kwargs: dict[str, Any], update: dict[str, Any]) -> None:
    """Overwrite one attention call's lengths."""
    for key, value in update.items():
        old = kwargs.get(key)
        if old is None:
            continue  # as on the card, a key that the call was not given is ignored
        if not isinstance(old, array):
            raise NotImplementedError(f"On a CPU, update() changes only lengths, not {key}.")
        if len(value) != len(old):
            raise RuntimeError(
                f"{key} had {len(old)} entries at capture, but has {len(value)} in the update."
            )
        old[:] = array("q", value)
