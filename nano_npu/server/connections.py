"""Clients that go quiet: one deadline for every wait on a client, and a limit on connections."""

import asyncio
import resource
import time
from typing import cast

import h11
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from nano_npu.server.errors import log_refusal

ACCEPTS_AT_ONCE = 32  # asyncio accepts a few such batches before the first can be counted
_SPARE_FILES = 256  # for those batches, for downloads and for the process's own files
_MIN_PROGRESS = 2**16  # bytes of a body that renew the deadline, so that a trickle does not
_PERIOD = 0.5  # seconds between looks


def make_room_for(num_connections: int) -> int:
    """Raise the limit on open files, as far as it may go. Returns how many connections it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    num_files = num_connections + _SPARE_FILES
    if hard != resource.RLIM_INFINITY:
        num_files = min(num_files, hard)
    if soft != resource.RLIM_INFINITY and soft < num_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (num_files, hard))
    return max(num_files - _SPARE_FILES, num_files // 4)


class Connection(H11Protocol):
    """uvicorn's HTTP connection, which also knows how long its client has kept it waiting."""

    max_connections: int  # a server's subclass sets it

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.renew_deadline()
        if len(self.connections) > self.max_connections:
            # Turning the newcomer away would let idle connections silence /health.
            connections = cast(set[Connection], self.connections)
            waiting = (connection for connection in connections if connection.waits_for_client)
            quietest = min(waiting, key=lambda connection: connection.waiting_since)
            quietest.cut("too_many_connections")

    @property
    def waits_for_client(self) -> bool:
        """For a request, for the rest of one, or to take what has been written."""
        is_reading = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_reading or self.flow.write_paused or self.transport.is_closing()

    def renew_deadline(self) -> None:
        self.waiting_since = time.monotonic()
        self.num_received = 0  # bytes, since then

    def cut(self, cause: str) -> None:
        """Close at once. An open request ends as it does when its client hangs up."""
        if self.cycle and not self.cycle.response_complete:
            log_refusal(cast(Scope, self.scope), 408, cause)
        self.connections.discard(self)
        self.transport.abort()

    # What counts as progress

    def data_received(self, data: bytes) -> None:
        was_idle = self.conn.their_state is h11.IDLE
        super().data_received(data)
        self.num_received += len(data)
        began_request = was_idle and self.conn.their_state is not h11.IDLE
        if began_request or self.num_received >= _MIN_PROGRESS:
            self.renew_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.renew_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.renew_deadline()

    def send_400_response(self, msg: str) -> None:
        log_refusal({"client": self.client}, 400, "invalid_http")
        super().send_400_response(msg)


async def cut_quiet_clients(connections: set[Connection], timeout: float) -> None:
    """For ever, cut each connection whose client has made no progress for `timeout` seconds."""
    while True:
        await asyncio.sleep(_PERIOD)
        now = time.monotonic()
        for connection in list(connections):
            if not connection.waits_for_client:
                connection.renew_deadline()
            elif now - connection.waiting_since > timeout:
                connection.cut("client_timeout")
