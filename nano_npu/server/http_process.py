"""The HTTP process: its life cycle, the Starlette application, and the limits on client connections.

The process waits for the engine to load, and then serves until the engine exits or tells it to stop.
"""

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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import cast

import h11
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from nano_npu.model_config import ModelConfig
from nano_npu.server import routes  # noqa: F401  # this import fills `ROUTES`
from nano_npu.server.channel import Ready, Setup, frame, max_silence, receive
from nano_npu.server.engine_client import EngineClient
from nano_npu.server.jobs import JobMaker
from nano_npu.server.service import ERROR_BODIES, ROUTES, Service
from nano_npu.server.transport import Accounting, ApiError, client_has_gone, json_response, log_refusal
from nano_npu.text.prompts import PromptBuilder
from nano_npu.workers.process import Watchdog, start_logging

logger = logging.getLogger(__name__)

_IDLE_CONNECTIONS = 4096  # in addition to one for each sequence that the queue holds
_BACKLOG = 2048  # connections that the kernel holds until they are accepted
# Both in seconds.
_SWITCH_INTERVAL = 0.001  # at each system call, the event loop may wait this long for the GIL
_GRACE = 2  # for clients to read an error before their connections are closed

_ACCEPTS_AT_ONCE = 32  # asyncio accepts a few such batches before the first batch can be counted
_RESERVED_FILES = 256  # for those batches, for downloads and for the process's own files
_MIN_PROGRESS = 2**16  # bytes that renew the deadline; a very slow upload does not renew it
_TIMEOUT_POLL = 0.5  # seconds between checks for idle connections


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
        return 1  # the engine did not start, and its own process reports why
    try:
        listener.listen()
    except OSError as error:
        logger.error("another server took the port while the model loaded (%s); choose another --port", error)
        return 1

    def signal_engine(sig: int) -> None:
        if os.getppid() == engine_pid:  # otherwise the engine has exited, and its id may have been reused
            os.kill(engine_pid, sig)

    def kill_engine() -> None:
        logger.error("%s (see --step-timeout), so it has been stopped", watchdog.failure)
        signal_engine(signal.SIGKILL)  # the other ranks exit with it

    watchdog = Watchdog(max_silence(setup.engine), "the engine hung for {:g} s", kill_engine)
    jobs.prompt_builder.max_model_len = ready.max_model_len
    sys.setswitchinterval(_SWITCH_INTERVAL)
    if setup.server.max_waiting is not None:
        jobs.config = replace(setup.server, max_queue=setup.server.max_waiting + ready.max_num_seqs)
    service = Service(EngineClient(setup.engine, jobs.config.max_queue, ready, watchdog), jobs, jobs.config)
    return asyncio.run(_serve(channel, HttpServer(service, listener, signal_engine)))


def _load_job_maker(setup: Setup) -> JobMaker:
    """Load and check everything that needs no weights, so that a mistake is reported before they load.

    Nothing reads the model's folder after this, since it may be moved or replaced while the server runs.
    """
    builder = PromptBuilder(
        ModelConfig.of(setup.engine),
        setup.engine.max_image_tokens,
        setup.server.allowed_media_domains,
        escape_special_tokens=setup.engine.escape_special_tokens,
        max_images=setup.engine.max_images,
    )
    _ = builder.model_config.eos_token_ids
    if builder.takes_images:
        with suppress(ValueError):  # the model can still serve text; a request with an image gets the error
            _ = builder.image_processor
    if setup.server.chat_template is not None:
        builder.tokenizer.use_chat_template(setup.server.chat_template)
    return JobMaker(builder, setup.server)


async def _serve(channel: socket.socket, server: "HttpServer") -> int:
    engine = server.service.engine
    config = server.service.config
    await engine.connect(channel)
    gc.freeze()  # otherwise each full collection would scan every imported module while streams wait
    connections = cast(set[Connection], server.server_state.connections)
    # This future is never awaited. Its tasks run until the process ends.
    _background = asyncio.gather(
        engine.ping(),
        engine.metrics.log_every(config.log_interval),
        _close_idle_connections(connections, config.client_timeout),
        return_exceptions=True,
    )
    serving = asyncio.create_task(server.serve([server.listener]))
    listening = asyncio.create_task(engine.listen())

    async def until_stopped(timeout: float | None = None) -> None:
        told_to_stop = asyncio.create_task(engine.stops.acquire())
        await asyncio.wait(
            [serving, listening, told_to_stop], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )

    await until_stopped()
    server.should_exit = True  # accept no new connection, and exit after the last open one closes
    if not listening.done():
        logger.info("stopping; open requests have %g s to finish", config.drain_timeout)
        await until_stopped(config.drain_timeout)
    engine.fail(
        "the engine has stopped; see the server's log" if listening.done() else "the server is stopping"
    )
    await asyncio.wait([serving], timeout=_GRACE)
    logging.disable()  # closing a stalled client's connection should not log a traceback
    for task in (serving, listening):
        if task.done():
            task.result()  # raises the task's exception, if it had one
    return int(listening.done())


class HttpServer(uvicorn.Server):
    """uvicorn's server. It logs when it is ready, and forwards SIGTERM and SIGINT to the engine's process."""

    def __init__(
        self, service: Service, listener: socket.socket, signal_engine: Callable[[int], None]
    ) -> None:
        Connection.max_connections = _raise_file_limit(service.config.max_queue + _IDLE_CONNECTIONS)
        config = uvicorn.Config(
            create_app(service),
            http=Connection,
            ws="none",
            lifespan="off",
            backlog=_ACCEPTS_AT_ONCE,
            timeout_keep_alive=math.ceil(service.config.client_timeout),
            log_level="error",
            access_log=False,
        )
        super().__init__(config)
        self.service = service
        self.listener = listener
        self.signal_engine = signal_engine

    def handle_exit(self, sig: int, frame: object) -> None:
        self.signal_engine(sig)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listener.listen(_BACKLOG)  # asyncio uses one number for both the backlog and its accept batches
        host = self.service.config.host
        url = f"http://{f'[{host}]' if ':' in host else host}:{self.listener.getsockname()[1]}"
        logger.info("serving %s at %s", self.service.model_name(None), url)


def create_app(service: Service) -> Starlette:
    # Starlette logs a traceback if only the `Exception` handler matches, so list the expected errors too.
    failures = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=ROUTES, exception_handlers=dict.fromkeys(failures, _error_response))
    app.state.service = service
    app.add_middleware(Accounting, budget=service.budget)
    origins = service.config.allowed_origins
    app.add_middleware(_OriginCheck, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app


class _OriginCheck(CORSMiddleware):
    """Rejects other origins' requests. CORS alone would run them, and only hide the reply from the page."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        origin = request.headers.get("origin")
        # When a page loads a URL as an image or a frame, the browser sends this header, but no origin.
        is_from_page = origin or request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_from_page and not self.is_allowed_origin(origin or ""):
            error = ApiError(403, "this page's origin is not in --allowed-origins", code="origin_not_allowed")
            response = await _error_response(request, error)
            return await response(scope, receive, send)
        await super().__call__(scope, receive, send)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, ClientDisconnect):
        error = client_has_gone()
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    log_refusal(request.scope, error.status, error.cause)
    for path, error_body in ERROR_BODIES.items():
        if request.scope["path"].startswith(path):
            return json_response(error_body(error), error.status)
    return json_response(error.body, error.status)


# Connections: one timeout for every wait on a client, and a limit on their number.


def _raise_file_limit(num_connections: int) -> int:
    """Raise the limit on open files to fit `num_connections`, if possible.

    Returns how many connections fit.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    num_files = num_connections + _RESERVED_FILES
    if hard != resource.RLIM_INFINITY:
        num_files = min(num_files, hard)
    if soft != resource.RLIM_INFINITY and soft < num_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (num_files, hard))
    return max(num_files - _RESERVED_FILES, num_files // 4)


class Connection(H11Protocol):
    """uvicorn's HTTP connection, which also tracks how long it has been waiting for its client."""

    max_connections: int  # the server sets it

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Otherwise the kernel buffers megabytes of a reply, and a slow reader appears to be idle.
        link = transport.get_extra_info("socket")
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MIN_PROGRESS)
        self.renew_deadline()
        if len(self.connections) > self.max_connections:
            # If new connections were rejected instead, idle connections could block /health.
            connections = cast(set[Connection], self.connections)
            waiting = (connection for connection in connections if connection.waits_for_client)
            longest_idle = min(waiting, key=lambda connection: connection.waiting_since)
            longest_idle.drop("too_many_connections")

    @property
    def waits_for_client(self) -> bool:
        """Whether the client must send a request, send the rest of one, or read the reply."""
        is_reading = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_reading or self.flow.write_paused or self.transport.is_closing()

    def renew_deadline(self) -> None:
        self.waiting_since = time.monotonic()
        self.num_received = 0  # bytes since `waiting_since`
        self.num_unsent = self.transport.get_write_buffer_size()  # bytes, at `waiting_since`

    def drop(self, cause: str) -> None:
        """Close the connection at once. An open request ends as if its client had disconnected."""
        if self.cycle and not self.cycle.response_complete:
            log_refusal(cast(Scope, self.scope), 408, cause)
        self.connections.discard(self)
        self.transport.abort()

    # These events count as progress, and renew the deadline.

    def data_received(self, data: bytes) -> None:
        was_idle = self.conn.their_state is h11.IDLE
        super().data_received(data)
        self.num_received += len(data)
        began_request = was_idle and self.conn.their_state is not h11.IDLE
        if began_request or self.num_received >= _MIN_PROGRESS:
            self.renew_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.renew_deadline()

    def send_400_response(self, msg: str) -> None:
        log_refusal({"client": self.client}, 400, "invalid_http")
        super().send_400_response(msg)


async def _close_idle_connections(connections: set[Connection], timeout: float) -> None:
    """Close each connection whose client has made no progress for `timeout` seconds. Never returns."""
    while True:
        await asyncio.sleep(_TIMEOUT_POLL)
        now = time.monotonic()
        for connection in list(connections):
            has_sent = connection.transport.get_write_buffer_size() != connection.num_unsent
            if has_sent or not connection.waits_for_client:
                connection.renew_deadline()
            elif now - connection.waiting_since > timeout:
                connection.drop("client_timeout")
