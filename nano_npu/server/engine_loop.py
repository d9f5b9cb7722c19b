"""The engine's end of the channel: take in requests, step, and report."""

import logging
import socket
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import cast

from nano_npu.config import EngineError
from nano_npu.engine import Engine
from nano_npu.request import Logprobs, Update
from nano_npu.server.channel import (
    PING_PERIOD,
    Abort,
    Add,
    Ping,
    Ready,
    Report,
    ResetPrefixCache,
    WasReset,
    frame,
    max_silence,
    receive,
)
from nano_npu.server.grammar_queue import GrammarQueue
from nano_npu.server.packed_logprobs import PackedLogprobs
from nano_npu.workers.process import portable

logger = logging.getLogger(__name__)

_COMPILE_POLL = 0.002  # seconds between an idle engine's looks at the grammars being compiled

Message = Add | Abort | ResetPrefixCache | Ping | None  # None once the channel has closed


class EngineLoop:
    """Steps the engine on the calling thread. Two others wait on the channel, so that a step never does."""

    def __init__(self, engine: Engine, channel: socket.socket) -> None:
        self.engine = engine
        self.channel = channel
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.outbox: SimpleQueue[bytes] = SimpleQueue()
        self.grammars = GrammarQueue(engine.executor.order_grammars)

    def run(self) -> None:
        """Returns when the HTTP process has gone, and raises EngineError if it hangs."""
        engine = self.engine
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()
        ready = Ready(engine.config, engine.capacity.max_model_len, engine.device.name, engine.stats())
        self.outbox.put(frame(ready))
        while self._take_messages():
            self._admit_compiled()
            if engine.busy:
                self._report(admissions={}, updates=engine.step())

    def _take_messages(self) -> bool:
        """Act on the messages that have come. False once the channel has closed."""
        num_messages = self.inbox.qsize()
        if num_messages == 0 and self.engine.busy:
            return True
        if num_messages == 0 and self.grammars.waiting:
            time.sleep(_COMPILE_POLL)
            return True

        admissions = {}
        for _ in range(max(num_messages, 1)):  # an idle engine sleeps until one comes
            match self._next_message():
                case Add() as add if add.params.structured_outputs is not None:
                    self.grammars.put(add)
                case Add() as add:
                    admissions[add.first_id] = self._add(add)
                case Abort(request_ids):
                    self.grammars.abort(request_ids)
                    for request_id in request_ids:
                        self.engine.abort(request_id)
                case ResetPrefixCache():
                    self.outbox.put(frame(WasReset(self.engine.reset_prefix_cache())))
                case None:
                    return False
        self._report(admissions, updates=[])
        return True

    def _next_message(self) -> Message:
        """A hung HTTP process sends no work, so the engine is sure to end up waiting here."""
        limit = max_silence(self.engine.config)
        silence = 0.0
        while silence < limit:
            with suppress(Empty):
                return self.inbox.get(timeout=PING_PERIOD)
            silence += PING_PERIOD
        raise EngineError(f"the HTTP process hung for {limit:g} s, so the engine has stopped")

    def _admit_compiled(self) -> None:
        admissions = {}
        for add, problem in self.grammars.take_compiled(self.engine.requests.keys()):
            admissions[add.first_id] = ValueError(problem) if problem else self._add(add)
        if admissions:
            self._report(admissions, updates=[])

    def _add(self, add: Add) -> Exception | None:
        """Queue all the choices, or none of them and return the reason."""
        try:
            self.engine.add_choices(add.first_id, add.prompts, add.params)
        except Exception as error:  # a user's logits processor may raise anything
            if not isinstance(error, ValueError):
                logger.exception("a request could not be queued")
            return portable(error, "queueing the request failed")
        return None

    def _report(self, admissions: dict[int, Exception | None], updates: list[Update]) -> None:
        for update in updates:
            if update.prompt_logprobs:
                update.prompt_logprobs = cast(list[Logprobs | None], PackedLogprobs(update.prompt_logprobs))
        self.outbox.put(frame(Report(admissions, updates, self.engine.stats())))

    def _read(self) -> None:
        try:
            with suppress(OSError):
                while True:
                    self.inbox.put(receive(self.channel))
        finally:
            self.inbox.put(None)

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                self.channel.sendall(self.outbox.get())
