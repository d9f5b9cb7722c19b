"""The engine as the HTTP process sees it: submit sequences, and receive their updates."""

import asyncio
import pickle
import socket
import time
from collections.abc import Iterable
from contextlib import suppress

from nano_npu.request import Prompt, SamplingParams, Update
from nano_npu.server.channel import HEADER_SIZE, Abort, Add, Ready, Report, frame
from nano_npu.server.metrics import Metrics
from nano_npu.server.protocol import ApiError


class RequestStream:
    """The mailbox of one HTTP request. Updates gather here, so a slow client holds nobody up."""

    def __init__(self, first_id: int, count: int, arrival: float) -> None:
        self.ids = range(first_id, first_id + count)
        self.arrival = arrival
        self.last_token_at: dict[int, float] = {}
        self.updates: list[Update] = []
        self.error: ApiError | None = None
        self.news = asyncio.Event()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.news.set()

    async def wait(self) -> None:
        """Wait for the engine's verdict, and after the first `take` for updates."""
        await self.news.wait()
        if self.error:
            raise self.error

    async def take(self) -> list[Update]:
        await self.wait()
        self.news.clear()
        updates, self.updates = self.updates, []
        return updates


class EngineClient:
    def __init__(self, link: socket.socket, ready: Ready, max_queue: int) -> None:
        self.link = link
        self.max_queue = max_queue
        self.metrics = Metrics(ready.device, ready.stats)
        self.tickets: dict[int, RequestStream] = {}  # by the id of each sequence that has not ended
        self.next_id = 0
        self.failure: str | None = None

    async def connect(self) -> None:
        self.reader, self.writer = await asyncio.open_connection(sock=self.link)

    def check_alive(self) -> None:
        if self.failure:
            raise ApiError(503, self.failure)

    def check_room(self, count: int) -> None:
        self.check_alive()
        if len(self.tickets) + count > self.max_queue:
            raise ApiError(429, f"the queue is full (--max-queue is {self.max_queue}); try again later")

    def submit(self, prompts: list[Prompt], params: SamplingParams, arrival: float) -> RequestStream:
        choices = [(prompt, params, choice) for prompt in prompts for choice in range(params.n)]
        self.check_room(len(choices))
        ticket = RequestStream(self.next_id, len(choices), arrival)
        self.writer.write(frame(Add(self.next_id, choices)))
        self.tickets |= dict.fromkeys(ticket.ids, ticket)
        self.next_id += len(choices)
        return ticket

    def drop(self, request_ids: Iterable[int], reason: str) -> None:
        """End those of the sequences that are still in the engine."""
        if remaining := [request_id for request_id in request_ids if request_id in self.tickets]:
            for request_id in remaining:
                self._end(request_id, reason)
            self.writer.write(frame(Abort(remaining)))

    def fail(self, message: str) -> None:
        """Fail every open request, and all that follow."""
        self.failure = message
        for ticket in self.tickets.values():
            ticket.fail(ApiError(503, message))
        self.tickets.clear()

    async def listen(self) -> None:
        """Deliver the engine's reports until its process ends."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self.reader.readexactly(HEADER_SIZE), "big")
                self._deliver(pickle.loads(await self.reader.readexactly(size)))

    def _deliver(self, report: Report) -> None:
        now = time.monotonic()
        self.metrics.stats = report.stats
        for first_id, error in report.admissions.items():
            if ticket := self.tickets.get(first_id):
                ticket.news.set()
                if error:
                    ticket.fail(ApiError(400 if isinstance(error, ValueError) else 500, str(error)))
                    for request_id in ticket.ids:
                        del self.tickets[request_id]
        for update in report.updates:
            if ticket := self.tickets.get(update.request_id):
                ticket.updates.append(update)
                ticket.news.set()
                if last := ticket.last_token_at.get(update.request_id):
                    self.metrics.inter_token.observe((now - last) / max(len(update.token_ids), 1))
                else:
                    self.metrics.first_token.observe(now - ticket.arrival)
                ticket.last_token_at[update.request_id] = now
                if update.finish_reason:
                    self._end(update.request_id, update.finish_reason)

    def _end(self, request_id: int, reason: str) -> None:
        ticket = self.tickets.pop(request_id)
        self.metrics.finished.labels(reason).inc()
        self.metrics.end_to_end.observe(time.monotonic() - ticket.arrival)
