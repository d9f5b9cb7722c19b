"""`torch.npu`'s graphs on a CPU, with the card's hazards.

A graph replays its calls on the same buffers and with the same host arguments. Where a card would hang
or race, this raises. A capture's results mean nothing: it runs no C, and torch only for shapes.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nano_npu.cpu.kernels import aten
from nano_npu.cpu.loader import has_kernels
from nano_npu.cpu.recording import Recording
from nano_npu.cpu.streams import GraphPool, stream, synchronize

# The operators that update() reaches, and the arguments that it can change.
UPDATABLE = ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2")
LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")


class NPUGraph:
    """A captured run of calls.

    With `auto_dispatch_capture`, replay() stops before the first attention call. update() then gives
    every attention call its lengths, and runs the rest.
    """

    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self.pool = GraphPool()
        self._recording = Recording(self.pool)
        self._watching: ExitStack | None = None  # during the capture
        self._captured = False

    def capture_begin(self, pool: GraphPool | None = None) -> None:
        if stream.capturing or self._recording.entries or self._captured:
            raise RuntimeError("A graph is captured once, and only one at a time.")
        self.pool = pool or self.pool
        self._recording = Recording(self.pool, is_updatable=self.auto_dispatch_capture)
        self._watching = ExitStack()
        self._watching.enter_context(self._recording.watching_torch(_torch_in_c))
        stream.capturing = self._recording

    def capture_end(self) -> None:
        if self._watching is None:
            raise RuntimeError("capture_end() needs a capture_begin() before it.")
        self._watching.close()
        self._watching = None
        stream.capturing = None
        self._captured = True

    def replay(self) -> None:
        if not self._captured or stream.capturing:
            raise RuntimeError("replay() needs a finished capture, and none under way.")
        self.pool.refuse_if_waiting("Another replay")
        self._recording.run_until_pause()
        if self._recording.attention_kwargs:
            self.pool.begin_wait(self._recording)
            stream.pools.add(self.pool)

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Gives the attention calls their lengths, which lets the waiting replay finish."""
        if not self.auto_dispatch_capture:
            raise RuntimeError("update() needs a graph captured with auto_dispatch_capture=True.")
        if not self._recording.attention_kwargs:
            return
        if self.pool.waiting is not self._recording:
            raise RuntimeError("No replay waits for this update(): call replay() first, once for each.")
        self.pool.end_wait()
        num_earlier_replays = self.pool.num_started - 1
        if self.pool.num_fenced < num_earlier_replays:
            raise RuntimeError(
                "This update() would race with the previous replay on a card. "
                "Fence it: record an Event after each replay, and synchronize it before the next."
            )

        calls = self._recording.attention_kwargs
        updates = cpu_update_input
        if len(updates) == 1:  # one dict serves every call
            updates = updates * len(calls)
        if len(updates) != len(calls):
            raise RuntimeError(f"update() takes 1 or {len(calls)} dicts, not {len(updates)}.")
        for kwargs, update in zip(calls, updates, strict=True):
            _patch(kwargs, update)
        self._recording.run_from_pause()


@contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: GraphPool | None = None,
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


def graph_pool_handle() -> GraphPool:
    return GraphPool()


def record_operator(
    recording: Recording,
    operator: Callable[..., Any],
    kernel: Callable[..., Any] | None,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Records an operator's call whole: as the C calls that `kernel` launches, or else as one Python call."""
    # The calls to torch inside an operator are not recorded one by one.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if operator.__name__ in UPDATABLE:
            kwargs = _lengths_as_arrays(kwargs)
            if recording.is_updatable:
                recording.expect_update(kwargs)
        result = kernel(*args, **kwargs) if kernel else None
        if result is not None:
            return result
        stream.capturing = None  # it runs once now, to give its results' shapes
        try:
            return recording.record_call(operator, args, kwargs, operator(*args, **kwargs))
        finally:
            stream.capturing = recording


def _torch_in_c(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    return aten.launch_for(func, args, kwargs) if has_kernels() else None


def _lengths_as_arrays(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Both C and Python can read an array on each replay, and update() can change it in place."""
    return kwargs | {key: array("q", kwargs[key]) for key in LENGTHS if kwargs.get(key) is not None}


def _patch(kwargs: dict[str, Any], update: dict[str, Any]) -> None:
    """Overwrites one attention call's lengths."""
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
