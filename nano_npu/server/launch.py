"""The engine's process: start the HTTP process, load the engine, and run steps until either process exits."""

import gc
import logging
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

from nano_npu.config import EngineConfig, EngineError
from nano_npu.hub import with_folders
from nano_npu.server.channel import (
    Call,
    PackedLogprobs,
    Ready,
    Report,
    Setup,
    Stop,
    frame,
    max_silence,
    receive,
)
from nano_npu.server.config import ServerConfig
from nano_npu.workers.process import Watchdog, portable, start_logging, start_process, torchrun_rank

logger = logging.getLogger(__name__)

# All in seconds.
_START_TIMEOUT = 600  # for the HTTP process to load the tokenizer
_EXIT_TIMEOUT = 5  # for the HTTP process to exit by itself
_DUPLICATE_SIGNAL_WINDOW = 1  # a second signal within this time is a duplicate, forwarded by another process


def run_server(config: EngineConfig, server: ServerConfig) -> int:
    start_logging(libraries=True)
    if torchrun_rank() not in (None, 0):  # only rank 0 serves
        _load_engine(with_folders(config))  # never returns

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # there is nothing to drain yet
    with closing(HttpProcess(server)) as http:
        config = with_folders(config)
        http.send(Setup(config, server))
        with closing(_load_engine(config, before_weights=http.wait_for_tokenizer)) as engine:
            gc.freeze()  # otherwise each full collection would scan all of torch's objects, stalling streams
            max_num_seqs = engine.capacity.max_num_seqs * config.dp_size
            ready = Ready(engine.capacity.max_model_len, max_num_seqs, engine.device.name, engine.stats())
            http.begin(ready, max_silence(config))
            try:
                _serve_calls(engine, http)
            finally:
                status = http.close()  # before the engine, which may close slowly, so that requests fail now
            if status:
                raise http.failure("ended")
    return 0


def _load_engine(config: EngineConfig, before_weights: Callable[[], None] = lambda: None) -> Any:
    # These imports come late, so that torch loads here while the tokenizer loads in the HTTP process.
    from nano_npu.llm import start_engine
    from nano_npu.text.grammar_processor import PreparedGrammar

    before_weights()
    return start_engine(config, PreparedGrammar)


def _serve_calls(engine: Any, http: "HttpProcess") -> None:
    """Answer the calls that have arrived, run a step, and repeat.

    Returns when the HTTP process has exited.
    """
    while True:
        answers = {}
        for _ in range(max(http.inbox.qsize(), 0 if engine.busy else 1)):  # an idle engine waits for a call
            call = http.inbox.get()
            if call is None:
                return
            answers[call.number] = _answer(engine, call)
        if answers:
            http.send(Report(answers, [], engine.stats()))
        if engine.busy:
            updates = engine.step()
            for update in updates:
                if update.prompt_logprobs:
                    update.prompt_logprobs = PackedLogprobs(update.prompt_logprobs)
            http.send(Report({}, updates, engine.stats()))


def _answer(engine: Any, call: Call) -> Any:
    """Return the call's result, or its error. The error is raised instead if it has stopped the engine."""
    try:
        return getattr(engine, call.method)(*call.arguments)
    except Exception as error:  # a user's logits processor may raise anything
        if engine.executor.stopped or engine.guard.failure:
            raise
        if not isinstance(error, ValueError):
            logger.exception("%s failed", call.method)
        return portable(error, f"{call.method} failed")


class HttpProcess:
    """The engine's handle on the HTTP process. Two threads read and write the channel, so no step blocks."""

    def __init__(self, server: ServerConfig) -> None:
        self.drain_timeout = server.drain_timeout
        self.channel, far_end = socket.socketpair()
        with far_end, _bind(server.host, server.port) as listener:
            descriptors = [far_end.fileno(), listener.fileno()]
            self.process = start_process("nano_npu.server", *descriptors, descriptors=descriptors)
        self.watchdog = Watchdog(_START_TIMEOUT, "the HTTP process hung for {:g} s", self.process.kill)
        self.is_serving = False  # while True, each message restarts the watchdog
        self.signal_times: list[float] = []
        self.inbox: SimpleQueue[Any] = SimpleQueue()  # None means that the channel has closed
        self.outbox: SimpleQueue[bytes] = SimpleQueue()
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: Any) -> None:
        self.outbox.put(frame(message))

    def wait_for_tokenizer(self) -> None:
        with self.watchdog:
            answer = self.inbox.get()
        if answer is None:
            raise self.failure("failed to start")
        if isinstance(answer, Exception):
            raise answer

    def begin(self, ready: Ready, max_silence: float) -> None:
        self.send(ready)
        self.is_serving = True
        self._set_deadline(max_silence)
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGINT, self._stop)

    def close(self) -> int:
        """Return the exit status, once the process has exited or been killed."""
        self.watchdog.stop()
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_TIMEOUT)
        self.process.kill()
        return self.process.wait()

    def failure(self, what: str) -> EngineError:
        cause = f"the HTTP process {what} with status {self.close()}"
        if self.watchdog.failure:
            cause = f"{self.watchdog.failure}; {cause}"
        return EngineError(f"{cause}, so the engine has stopped")

    def _stop(self, *_: object) -> None:
        """On a signal, tell the HTTP process to drain. Its exit then ends the engine's loop."""
        times = self.signal_times
        if not times or (len(times) == 1 and time.monotonic() - times[0] > _DUPLICATE_SIGNAL_WINDOW):
            self.is_serving = False
            self._set_deadline(_EXIT_TIMEOUT if times else self.drain_timeout + _EXIT_TIMEOUT)
            times.append(time.monotonic())
            self.send(Stop())

    def _set_deadline(self, seconds: float) -> None:
        self.watchdog.restart()
        self.watchdog.timeout = seconds

    def _read(self) -> None:
        try:
            with suppress(OSError):
                while True:
                    self.inbox.put(receive(self.channel))
                    if self.is_serving:
                        self.watchdog.restart()
        finally:
            self.inbox.put(None)

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                self.channel.sendall(self.outbox.get())


def _bind(host: str, port: int) -> socket.socket:
    """Bind the port before the weights load. The socket refuses connections until the engine is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ValueError(
            f"cannot listen on {host} port {port} ({error.strerror}); choose another --host or --port"
        ) from None
    return listener
