"""The engine as the HTTP process sees it: submit sequences, and receive their updates."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from nano_npu.request import Prompt, SamplingParams, Update
from nano_npu.server.budget import Account, price_of_prompt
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
    receive_async,
)
from nano_npu.server.errors import ApiError
from nano_npu.server.metrics import Metrics

_UPDATES_AT_ONCE = 512  # a backlog is taken in parts, and other requests have their turn between them


class RequestStream:
    """The mailbox of one HTTP request. Updates gather here, so a slow client holds nobody up."""

    def __init__(self, ids: range, params: SamplingParams, account: Account, arrival: float) -> None:
        self.ids = ids
        self.params = params
        self.account = account
        self.arrival = arrival
        self.last_token_at: dict[int, float] = {}  # by sequence id
        self.updates: deque[Update] = deque()
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    def put(self, update: Update) -> None:
        self.updates.append(update)
        self.changed.set()

    def fail(self, error: ApiError) -> None:
        if self.error is None:  # the first is the cause
            self.error = error
        self.changed.set()

    async def wait(self) -> None:
        """Wait until the engine admits the request or, after the first `take`, until there are updates."""
        await self.changed.wait()
        if self.error:
            raise self.error

    async def take(self) -> list[Update]:
        await self.wait()
        if len(self.updates) > _UPDATES_AT_ONCE:
            await asyncio.sleep(0)
        count = min(len(self.updates), _UPDATES_AT_ONCE)
        updates = [self.updates.popleft() for _ in range(count)]
        if not self.updates and not self.error:
            self.changed.clear()
        return updates


class EngineClient:
    """The HTTP process's end of the channel. It sorts the engine's reports into each request's stream."""

    def __init__(self, channel: socket.socket, ready: Ready, max_queue: int) -> None:
        self.channel = channel
        self.config = ready.config
        self.max_queue = max_queue
        self.metrics = Metrics(ready.device, ready.stats)
        self.streams: dict[int, RequestStream] = {}  # by the id of each sequence that has not ended
        self.resets: deque[asyncio.Future[bool]] = deque()  # those that the engine has yet to answer
        self.next_id = 0
        self.failure: str | None = None
        self.silence = 0.0  # seconds since the last report

    async def connect(self) -> None:
        self.reader, self.writer = await asyncio.open_connection(sock=self.channel)

    # To the engine

    def check_alive(self) -> None:
        if self.failure:
            raise ApiError(503, self.failure)

    def check_room(self, num_sequences: int) -> None:
        self.check_alive()
        if len(self.streams) + num_sequences > self.max_queue:
            message = f"the queue is full (--max-queue is {self.max_queue}); try again later"
            raise ApiError(429, message, code="queue_full")

    def submit(
        self, prompts: list[Prompt], params: SamplingParams, account: Account, arrival: float
    ) -> RequestStream:
        ids = range(self.next_id, self.next_id + len(prompts) * params.n)
        self.check_room(len(ids))
        account.charge(sum(price_of_prompt(prompt, params) for prompt in prompts))
        stream = RequestStream(ids, params, account, arrival)
        self.writer.write(frame(Add(ids.start, prompts, params)))
        self.streams |= dict.fromkeys(stream.ids, stream)
        self.next_id = ids.stop
        return stream

    def drop(self, request_ids: Iterable[int], reason: str) -> None:
        """End those of the sequences that are still in the engine."""
        remaining = [request_id for request_id in request_ids if request_id in self.streams]
        for request_id in remaining:
            self._end(request_id, reason)
        if remaining:
            self.writer.write(frame(Abort(remaining)))

    async def reset_prefix_cache(self) -> bool:
        """False if there are requests, and then nothing is forgotten."""
        self.check_alive()
        answer: asyncio.Future[bool] = asyncio.Future()
        self.resets.append(answer)
        self.writer.write(frame(ResetPrefixCache()))
        done = await asyncio.shield(answer)  # it keeps its place in line even if the caller leaves
        self.check_alive()
        return done

    async def ping_until_silent_for(self, seconds: float) -> None:
        while self.silence < seconds:
            if not self.writer.is_closing():
                self.writer.write(frame(Ping()))
            await asyncio.sleep(PING_PERIOD)
            self.silence += PING_PERIOD

    def fail(self, message: str) -> None:
        """Fail every open request, and all that follow."""
        self.failure = message
        for stream in self.streams.values():
            stream.fail(ApiError(503, message))
        self.streams.clear()
        while self.resets:
            self.resets.popleft().set_result(False)

    # From the engine

    async def listen(self) -> None:
        """Deliver the engine's reports until its process ends."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                match await receive_async(self.reader):
                    case Report() as report:
                        self._deliver(report)
                    case WasReset(done) if self.resets:  # `fail` may have answered already
                        self.resets.popleft().set_result(done)

    def _deliver(self, report: Report) -> None:
        """A request may have been dropped while the report was on its way."""
        now = time.monotonic()
        self.silence = 0
        self.metrics.stats = report.stats
        for first_id, error in report.admissions.items():
            if first_id in self.streams:
                self._deliver_admission(self.streams[first_id], error)
        for update in report.updates:
            if update.request_id in self.streams:
                self._deliver_update(self.streams[update.request_id], update, now)

    def _deliver_admission(self, stream: RequestStream, error: Exception | None) -> None:
        if error is None:
            stream.changed.set()
            return
        status = 400 if isinstance(error, ValueError) else 500
        stream.fail(ApiError(status, str(error)))
        for request_id in stream.ids:
            del self.streams[request_id]

    def _deliver_update(self, stream: RequestStream, update: Update, now: float) -> None:
        try:
            stream.account.charge_output(update, stream.params)
        except ApiError as error:
            stream.fail(error)
            self.drop(stream.ids, "error")
            return
        stream.put(update)
        last_token_at = stream.last_token_at.get(update.request_id)
        if last_token_at is None:
            self.metrics.first_token.observe(now - stream.arrival)
        else:
            self.metrics.inter_token.observe((now - last_token_at) / max(len(update.token_ids), 1))
        stream.last_token_at[update.request_id] = now
        if update.finish_reason:
            self._end(update.request_id, update.finish_reason)

    def _end(self, request_id: int, reason: str) -> None:
        stream = self.streams.pop(request_id)
        self.metrics.finished.labels(reason).inc()
        self.metrics.end_to_end.observe(time.monotonic() - stream.arrival)
