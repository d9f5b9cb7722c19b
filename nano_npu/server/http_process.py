"""The HTTP process: wait for the engine, serve, and end when the engine ends or tells it to stop."""

import asyncio
import gc
import logging
import math
import os
import resource
import signal
import socket
import sys
import time
from typing import cast

import h11
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from nano_npu.model_config import ModelConfig
from nano_npu.server import routes  # noqa: F401  # importing them fills `ROUTES`
from nano_npu.server.channel import Ready, Setup, frame, max_silence, receive
from nano_npu.server.engine_client import EngineClient
from nano_npu.server.jobs import JobMaker
from nano_npu.server.service import ROUTES, Service
from nano_npu.server.transport import Accounting, ApiError, client_has_gone, json_response, log_refusal
from nano_npu.text.prompts import PromptBuilder
from nano_npu.workers.process import Watchdog, start_logging

logger = logging.getLogger(__name__)

_IDLE_CONNECTIONS = 4096  # in addition to one for each sequence that the queue holds
_BACKLOG = 2048  # connections that the kernel holds until they are accepted
# Both in seconds.
_SWITCH_INTERVAL = 0.001  # the event loop waits this long for a busy worker, at each of its system calls
_GRACE = 2  # for clients to read an error before their connections are cut


def main(channel: socket.socket, listener: socket.socket) -> int:
    start_logging(libraries=True)
    engine_pid = os.getppid()
    try:
        setup: Setup = receive(channel)
        try:
            jobs = _load_job_maker(setup)
        except ValueError as error:
            channel.sendall(frame(ValueError(str(error))))
            return 1
        channel.sendall(frame(True))
        ready: Ready = receive(channel)
    except ConnectionError:
        return 1  # the engine did not start, and its process says why
    try:
        listener.listen()
    except OSError as error:
        logger.error("another server took the port while the model loaded (%s); choose another --port", error)
        return 1

    def kill_engine() -> None:
        """Its ranks end with it."""
        logger.error("%s (see --step-timeout), so it has been stopped", watchdog.failure)
        if os.getppid() == engine_pid:  # otherwise it has gone, and the id may be another process's by now
            os.kill(engine_pid, signal.SIGKILL)

    watchdog = Watchdog(max_silence(setup.engine), "the engine hung for {:g} s", kill_engine)
    jobs.prompt_builder.max_model_len = ready.max_model_len
    sys.setswitchinterval(_SWITCH_INTERVAL)
    service = Service(EngineClient(setup, ready, watchdog), jobs, setup.server)
    return asyncio.run(_serve(channel, listener, service))


def _load_job_maker(setup: Setup) -> JobMaker:
    """Check everything that needs no weights, so that a mistake is reported before they load."""
    builder = PromptBuilder(
        ModelConfig.of(setup.engine),
        setup.engine.max_image_tokens,
        setup.server.allowed_media_domains,
        escape_special_tokens=setup.engine.escape_special_tokens,
    )
    if setup.server.chat_template is not None:
        builder.tokenizer.use_chat_template(setup.server.chat_template)
    return JobMaker(builder, setup.server)


async def _serve(channel: socket.socket, listener: socket.socket, service: Service) -> int:
    engine = service.engine
    config = service.config
    await engine.connect(channel)
    server = HttpServer(service, listener)
    gc.freeze()  # or each full collection would walk every imported module while streams wait
    connections = cast(set[Connection], server.server_state.connections)
    # This future is never awaited. Its tasks run until the process ends.
    _background = asyncio.gather(
        engine.ping(),
        engine.metrics.log_every(config.log_interval),
        cut_quiet_clients(connections, config.client_timeout),
        return_exceptions=True,
    )
    serving = asyncio.create_task(server.serve([listener]))
    listening = asyncio.create_task(engine.listen())

    async def until_stopped(timeout: float | None = None) -> None:
        told_to_stop = asyncio.create_task(engine.stops.acquire())
        await asyncio.wait(
            [serving, listening, told_to_stop], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )

    await until_stopped()
    server.should_exit = True  # it takes no new connection, and ends after the last open one
    if not listening.done():
        logger.info("stopping; open requests have %g s to finish", config.drain_timeout)
        await until_stopped(config.drain_timeout)
    engine.fail(
        "the engine has stopped; see the server's log" if listening.done() else "the server is stopping"
    )
    await asyncio.wait([serving], timeout=_GRACE)
    logging.disable()  # cutting off a stalled client is not worth a traceback
    for task in (serving, listening):
        if task.done():
            task.result()  # raises the task's exception, if it had one
    return int(listening.done())


class HttpServer(uvicorn.Server):
    """uvicorn's server. It logs when it is ready, and leaves signals to the engine's process."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        Connection.max_connections = make_room_for(service.config.max_queue + _IDLE_CONNECTIONS)
        config = uvicorn.Config(
            create_app(service),
            http=Connection,
            ws="none",
            backlog=ACCEPTS_AT_ONCE,
            timeout_keep_alive=math.ceil(service.config.client_timeout),
            log_level="error",
            access_log=False,
        )
        super().__init__(config)
        self.service = service
        self.listener = listener

    def handle_exit(self, sig: int, frame: object) -> None:
        """Ignore the signal."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listener.listen(_BACKLOG)  # asyncio has only one number for this and for its batches
        host = self.service.config.host
        url = f"http://{f'[{host}]' if ':' in host else host}:{self.listener.getsockname()[1]}"
        logger.info("serving %s at %s", self.service.model_name(None), url)


def create_app(service: Service) -> Starlette:
    # Starlette logs a traceback for errors that only `Exception` catches, so the expected ones are listed too.
    failures = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=ROUTES, exception_handlers=dict.fromkeys(failures, _error_response))
    app.state.service = service
    app.add_middleware(Accounting, budget=service.budget)
    if origins := service.config.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, ClientDisconnect):
        error = client_has_gone()
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    log_refusal(request.scope, error.status, error.cause)
    return json_response(error.body, error.status)


# Clients that go quiet: one deadline for every wait on a client, and a limit on connections.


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

    max_connections: int  # the server sets it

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
