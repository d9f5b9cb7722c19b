"""Ends a process that is stuck, or whose partner has died. A wait on a device cannot be interrupted."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_PERIOD = 0.25  # seconds between looks
GRACE = 3.0  # seconds that the main thread gets to report a failure itself


class Watchdog:
    """`find_death` waits the given seconds for a partner's death, and describes it."""

    def __init__(
        self, timeout: float, find_death: Callable[[float], str | None], on_failure: Callable[[], None]
    ) -> None:
        self.timeout, self.find_death, self.on_failure = timeout, find_death, on_failure
        self.failure: str | None = None
        self.deadline = math.inf
        self.stopped = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def __enter__(self) -> None:
        """Time a call. Between calls there is no deadline, so an idle engine may wait for ever."""
        self.deadline = time.monotonic() + self.timeout

    def __exit__(self, *exception: object) -> None:
        self.deadline = math.inf

    def stop(self) -> None:
        self.stopped.set()

    def _watch(self) -> None:
        while not self.failure:
            failure = self.find_death(_PERIOD)
            if self.stopped.is_set():
                return
            if not failure and time.monotonic() > self.deadline:
                failure = f"a step hung for step_timeout={self.timeout:g} s (raise it if steps are that slow)"
            self.failure = self.failure or failure
        self.on_failure()
        if not self.stopped.wait(GRACE):
            logger.error("%s, so the engine has stopped", self.failure)
            os._exit(1)
