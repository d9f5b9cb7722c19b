"""The life of the HTTP process: wait for the engine, serve, and end with it or on a signal."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import sys
from types import FrameType
from typing import cast

import uvicorn

from nano_npu.model_config import ModelConfig
from nano_npu.server.app import create_app
from nano_npu.server.channel import Setup, frame, max_silence, receive
from nano_npu.server.connections import ACCEPTS_AT_ONCE, Connection, cut_quiet_clients, make_room_for
from nano_npu.server.engine_client import EngineClient
from nano_npu.server.jobs import JobMaker
from nano_npu.server.service import Service
from nano_npu.text.prompts import PromptBuilder, template_variables
from nano_npu.workers.process import portable, start_logging

logger = logging.getLogger(__name__)

_IDLE_CONNECTIONS = 4096  # beside one for each sequence that the queue holds
_BACKLOG = 2048  # connections that the kernel holds until they are accepted

# All in seconds.
_SWITCH_INTERVAL = 0.001  # the event loop waits this long for a busy worker, at each of its system calls
_SIGNAL_ECHO = 1  # a signal sent to the whole process group arrives twice within this time
_GRACE = 2  # for clients to take an error before their connections are cut


def main(channel: socket.socket, listener: socket.socket) -> int:
    start_logging(libraries=True)
    engine_pid = os.getppid()
    try:
        setup: Setup = receive(channel)
        try:
            prompt_builder = _load_prompt_builder(setup)
        except ValueError as error:
            channel.sendall(frame(portable(error, "loading the tokenizer failed")))
            return 1
        channel.sendall(frame(None))
        ready = receive(channel)
    except ConnectionError:
        return 1  # the engine did not start, and says why

    try:
        listener.listen()
    except OSError as error:
        logger.error("another server took the port while the model loaded (%s); choose another --port", error)
        return 1

    config = setup.server
    engine = EngineClient(channel, ready, config.max_queue)
    jobs = JobMaker(prompt_builder, ready.max_model_len, config)
    sys.setswitchinterval(_SWITCH_INTERVAL)
    service = Service(engine, jobs, config)
    return asyncio.run(_serve(listener, service, engine_pid, max_silence(setup.engine)))


def _load_prompt_builder(setup: Setup) -> PromptBuilder:
    builder = PromptBuilder(
        ModelConfig.of(setup.engine),
        setup.engine.max_image_tokens,
        setup.server.allowed_media_domains,
        escape_special_tokens=setup.engine.escape_special_tokens,
    )
    _ = builder.tokenizer  # a corrupt one fails now, before the weights load
    if setup.server.chat_template is not None:
        builder.tokenizer.use_chat_template(setup.server.chat_template)
    template_variables(setup.server.default_chat_template_kwargs)  # or every chat would be refused
    return builder


class HttpServer(uvicorn.Server):
    """Says when it is ready, and on a signal only sets `stopping`, so that `_serve` decides what follows."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        class LimitedConnection(Connection):
            max_connections = make_room_for(service.config.max_queue + _IDLE_CONNECTIONS)

        config = uvicorn.Config(
            create_app(service),
            http=LimitedConnection,
            ws="none",
            backlog=ACCEPTS_AT_ONCE,
            timeout_keep_alive=math.ceil(service.config.client_timeout),
            log_level="error",
            access_log=False,
        )
        super().__init__(config)
        self.listener = listener
        self.loop = asyncio.get_running_loop()
        self.stopping = asyncio.Event()
        self.model_name = service.model_name(None)
        self.url = _url(service.config.host, port=listener.getsockname()[1])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.loop.call_soon_threadsafe(self.stopping.set)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listener.listen(_BACKLOG)  # asyncio has only one number for this and for its batches
        logger.info("serving %s at %s", self.model_name, self.url)


def _url(host: str, port: int) -> str:
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}"


async def _follow_engine(engine: EngineClient, pid: int, max_silence: float) -> None:
    """Returns when the engine's process has ended, or has hung and been killed. Its ranks end with it."""
    listening = asyncio.create_task(engine.listen())
    pinging = asyncio.create_task(engine.ping_until_silent_for(max_silence))
    await asyncio.wait([listening, pinging], return_when=asyncio.FIRST_COMPLETED)
    if listening.done():
        return listening.result()  # raises what it raised
    logger.error("the engine hung for %g s (see --step-timeout), so it has been stopped", max_silence)
    if os.getppid() == pid:  # or it has gone, and the id may be another's by now
        os.kill(pid, signal.SIGKILL)


async def _serve(listener: socket.socket, service: Service, engine_pid: int, max_silence: float) -> int:
    engine = service.engine
    drain_timeout = service.config.drain_timeout
    await engine.connect()
    server = HttpServer(service, listener)
    gc.freeze()  # full collections would otherwise walk every imported module while streams wait
    serving = asyncio.create_task(server.serve([listener]))
    listening = asyncio.create_task(_follow_engine(engine, engine_pid, max_silence))
    connections = cast(set[Connection], server.server_state.connections)
    deadlines = asyncio.create_task(cut_quiet_clients(connections, service.config.client_timeout))
    status_lines = asyncio.create_task(engine.metrics.log_every(service.config.log_interval))

    async def until_stopped(timeout: float | None = None) -> None:
        signalled = asyncio.create_task(server.stopping.wait())
        await asyncio.wait(
            [serving, listening, signalled], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )

    await until_stopped()
    server.should_exit = True  # it takes no new connection, and ends after the last open one

    if not listening.done():
        logger.info("stopping; open requests have %g s to finish", drain_timeout)
        # A second signal cuts the wait short, unless it is only the first one's echo.
        await asyncio.wait([serving], timeout=min(_SIGNAL_ECHO, drain_timeout))
        server.stopping.clear()
        await until_stopped(timeout=max(drain_timeout - _SIGNAL_ECHO, 0))

    if listening.done():
        engine.fail("the engine has stopped; see the server's log")
    else:
        engine.fail("the server is stopping")
    await asyncio.wait([serving], timeout=_GRACE)

    status_lines.cancel()
    deadlines.cancel()
    logging.disable()  # cutting off a stalled client is not worth a traceback
    for task in (serving, listening):
        if task.done():
            task.result()  # raises what it raised
    return 1 if listening.done() else 0
