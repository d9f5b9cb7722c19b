"""What a port hands to `Device`. The names are those of `torch_npu` and `torch.npu`, so both fit."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Operators(Protocol):
    """A function for each name in `nano_npu.operators`, with the signature of its definition there."""

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


class Event(Protocol):
    """A mark in the device's queue of work."""

    def record(self) -> None: ...

    def synchronize(self) -> None:
        """Wait for the work that was queued before the last `record`."""


class Runtime(Protocol):
    """The device's queue and memory, as in `torch.cuda`. A device in host memory needs only the queue."""

    def Event(self) -> Event: ...

    def synchronize(self) -> None: ...

    def empty_cache(self) -> None: ...

    def mem_get_info(self) -> tuple[int, int]:
        """Free and total bytes."""


class Graph(Protocol):
    """Recorded launches, which replay on the same buffers."""

    def replay(self) -> None: ...

    def update(self, cpu_update_input: list[dict[str, list[int]]]) -> None:
        """Give each attention call of the replay under way its lengths. It follows every `replay`."""


class Graphs(Protocol):
    """How graphs are made. A device without them runs every step eagerly."""

    def NPUGraph(self) -> Graph: ...

    def graph_pool_handle(self) -> Any:
        """Memory for several graphs to share."""

    def graph(self, graph: Any, /, *, pool: Any, auto_dispatch_capture: bool) -> AbstractContextManager[Any]:
        """Record into `graph`. With `auto_dispatch_capture`, its attention calls wait for `update`."""
