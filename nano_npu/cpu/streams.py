"""The CPU's one stream, and `torch.npu`'s events on it.

Work is done by the time a call returns, so nothing ever waits. What is kept here is only enough to tell
when a card would hang or race.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from nano_npu.cpu.memory import Allocator
from nano_npu.cpu.recording import Recording


class GraphPool(Allocator):
    """The memory that some graphs share, and how far their replays have come."""

    def __init__(self) -> None:
        super().__init__()
        self.num_started = 0  # replays that need an update()
        self.num_fenced = 0  # those of them that the host has waited for
        self._waiting: weakref.ref[Recording] | None = None

    @property
    def waiting(self) -> Recording | None:
        """The replay that has stopped before attention, until its update()."""
        return self._waiting() if self._waiting else None

    def begin_wait(self, recording: Recording) -> None:
        self._waiting = weakref.ref(recording)
        self.num_started += 1

    def end_wait(self) -> None:
        self._waiting = None

    def refuse_if_waiting(self, action: str) -> None:
        if self.waiting is not None:
            self.end_wait()  # given up, so that one fault is reported once
            raise RuntimeError(f"{action} while a replay waits for its update() would hang a card.")


class Stream(threading.local):
    """What becomes of a thread's calls: they run, or are recorded, or, in a warm-up, kernels are skipped."""

    def __init__(self) -> None:
        self.capturing: Recording | None = None
        self.warming_up = False
        self.pools: weakref.WeakSet[GraphPool] = weakref.WeakSet()  # those with replays that need updates


stream = Stream()


@contextmanager
def warm_up() -> Iterator[None]:
    """For the run before a capture. The kernels have nothing to set up, so they are skipped."""
    stream.warming_up = True
    try:
        yield
    finally:
        stream.warming_up = False


class Event:
    """Notes which replays a card would wait for, so that `synchronize` can count them as fenced."""

    def __init__(self) -> None:
        self._num_started: list[tuple[weakref.ref[GraphPool], int]] = []  # for each pool

    def record(self) -> None:
        self._num_started = [(weakref.ref(pool), pool.num_started) for pool in stream.pools]

    def synchronize(self) -> None:
        if stream.capturing:
            raise RuntimeError("A graph cannot capture a synchronize().")
        for pool in stream.pools:
            pool.refuse_if_waiting("A synchronize()")
        for pool_ref, num_started in self._num_started:
            if recorded_pool := pool_ref():
                recorded_pool.num_fenced = max(recorded_pool.num_fenced, num_started)


def synchronize() -> None:
    event = Event()
    event.record()
    event.synchronize()
