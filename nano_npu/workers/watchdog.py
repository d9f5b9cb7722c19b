"""Ends a process that is stuck, or whose partner has died. A wait on a device cannot be interrupted."""

import logging
import os
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

_PERIOD = 0.25  # seconds between looks
GRACE = 3.0  # seconds that the main thread gets to report a failure itself


class Watchdog:
    """`find_death` waits the given seconds for a partner's death, and describes it."""

    def __init__(
        self, timeout: float, find_death: Callable[[float], str | None], on_failure: Callable[[], None]
    ) -> None:
        self.timeout = timeout
        self.find_death = find_death
        self.on_failure = on_failure
        self.failure: str | None = None
        self.num_calls = 0
        self.call: int | None = None  # the number of the one under way
        self.stopped = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def __enter__(self) -> None:
        """Time a call. Between calls there is no deadline, so an idle engine may wait for ever."""
        self.num_calls += 1
        self.call = self.num_calls

    def __exit__(self, *exception: object) -> None:
        self.call = None

    def stop(self) -> None:
        self.stopped.set()

    def _watch(self) -> None:
        waited = 0.0  # counted in looks, not by the clock, so that Ctrl-Z or a laptop's sleep is no hang
        while not self.failure:
            call = self.call
            failure = self.find_death(_PERIOD)
            if self.stopped.is_set():
                return
            is_same_call = call is not None and call == self.call
            waited = waited + _PERIOD if is_same_call else 0
            if not failure and waited >= self.timeout:
                failure = f"a step hung for step_timeout={self.timeout:g} s (raise it if steps are that slow)"
            self.failure = self.failure or failure
        self.on_failure()
        if not self.stopped.wait(GRACE):
            logger.error("%s, so the engine has stopped", self.failure)
            os._exit(1)
