"""Ctrl-C in a script, held back until the step under way has ended."""

import signal
import threading


class DeferredInterrupt:
    """Notes a Ctrl-C, and raises it on leaving: a step cut in half would corrupt the engine.

    A second Ctrl-C is raised at once. A handler that the program has set is left alone.
    """

    def __init__(self) -> None:
        self.is_pending = False
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._defers = on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def __enter__(self) -> "DeferredInterrupt":
        if self._defers:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._defers:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending and error_type is None:
            raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        self.is_pending = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
