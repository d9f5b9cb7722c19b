"""The life of the HTTP process: wait for the engine, serve, and end with it or on a signal."""

import asyncio
import gc
import logging
import socket
from pathlib import Path
from types import FrameType

import uvicorn

from nano_npu.model_config import ModelConfig
from nano_npu.server.app import create_app
from nano_npu.server.channel import Setup, frame, receive
from nano_npu.server.engine_client import EngineClient
from nano_npu.server.jobs import JobMaker
from nano_npu.server.service import Service
from nano_npu.text.prompts import PromptBuilder
from nano_npu.workers.process import portable, start_logging

logger = logging.getLogger(__name__)

# All in seconds.
_KEEP_ALIVE = 65  # clients keep idle connections for 5, and closing ours at that moment would lose requests
_SIGNAL_ECHO = 1  # a signal sent to the whole process group arrives twice within this time
_GRACE = 2  # for clients to take an error before their connections are cut


def main(channel: socket.socket, listener: socket.socket) -> int:
    start_logging(libraries=True)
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
    return asyncio.run(_serve(listener, Service(engine, jobs, config)))


def _load_prompt_builder(setup: Setup) -> PromptBuilder:
    model_config = ModelConfig(Path(setup.engine.model))
    builder = PromptBuilder(model_config, setup.engine.max_image_tokens, setup.server.allowed_media_domains)
    _ = builder.tokenizer  # a corrupt one fails now, before the weights load
    return builder


class HttpServer(uvicorn.Server):
    """Says when it is ready, and on a signal only sets `stopping`, so that `_serve` decides what follows."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        app = create_app(service)
        super().__init__(
            uvicorn.Config(
                app, log_level="error", access_log=False, timeout_keep_alive=_KEEP_ALIVE, ws="none"
            )
        )
        self.loop = asyncio.get_running_loop()
        self.stopping = asyncio.Event()
        self.model_name = service.model_name(None)
        self.url = _url(service.config.host, port=listener.getsockname()[1])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.loop.call_soon_threadsafe(self.stopping.set)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        logger.info("serving %s at %s", self.model_name, self.url)


def _url(host: str, port: int) -> str:
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}"


async def _serve(listener: socket.socket, service: Service) -> int:
    engine = service.engine
    drain_timeout = service.config.drain_timeout
    await engine.connect()
    server = HttpServer(service, listener)
    gc.freeze()  # full collections would otherwise walk every imported module while streams wait
    serving = asyncio.create_task(server.serve([listener]))
    listening = asyncio.create_task(engine.listen())  # it ends when the engine does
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
    logging.disable()  # cutting off a stalled client is not worth a traceback
    for task in (serving, listening):
        if task.done():
            task.result()  # raises what it raised
    return 1 if listening.done() else 0
