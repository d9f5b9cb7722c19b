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
from nano_npu.server.channel import frame, receive, start_logging
from nano_npu.server.config import ServerConfig
from nano_npu.server.engine_client import EngineClient
from nano_npu.server.jobs import JobMaker
from nano_npu.text.prompts import PromptBuilder

logger = logging.getLogger(__name__)

_GRACE = 2  # seconds for clients to take an error before their connections are cut


def main(link: socket.socket, listener: socket.socket) -> int:
    start_logging()
    try:
        engine, config = receive(link)
        try:
            model = ModelConfig(Path(engine.model))
            prompt_builder = PromptBuilder(model, engine.max_image_tokens, config.allowed_media_domains)
            _ = prompt_builder.tokenizer  # a corrupt one fails now, before the weights load
        except ValueError as error:
            link.sendall(frame(ValueError(str(error))))
            return 1
        link.sendall(frame(None))
        ready = receive(link)
    except ConnectionError:
        return 1  # the engine did not start, and says why
    try:
        listener.listen()
    except OSError as error:
        logger.error("another server took the port while the model loaded (%s); choose another --port", error)
        return 1
    jobs = JobMaker(prompt_builder, ready.max_model_len, config)
    return asyncio.run(_serve(listener, EngineClient(link, ready, config.max_queue), jobs, config))


async def _serve(listener: socket.socket, engine: EngineClient, jobs: JobMaker, config: ServerConfig) -> int:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            loop.call_soon_threadsafe(stopping.set)

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            host = f"[{config.host}]" if ":" in config.host else config.host
            port = listener.getsockname()[1]
            logger.info("serving %s at http://%s:%d", config.served_model_name[0], host, port)

    await engine.connect()
    app = create_app(engine, jobs, config)
    # Clients keep idle connections for 5 s. Closing ours at the same moment would lose requests.
    server = Server(
        uvicorn.Config(app, log_level="error", access_log=False, timeout_keep_alive=65, ws="none")
    )
    gc.freeze()  # full collections would otherwise walk every imported module while streams wait
    serving = loop.create_task(server.serve([listener]))
    listening = loop.create_task(engine.listen())
    status_lines = loop.create_task(engine.metrics.log_every(config.log_interval))

    async def until_stopped(timeout: float | None = None) -> None:
        tasks = [serving, listening, loop.create_task(stopping.wait())]
        await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    await until_stopped()
    server.should_exit = True
    if not listening.done():
        logger.info("stopping; open requests have %g s to finish", config.drain_timeout)
        # A second signal cuts the wait short, but one sent to the whole process group arrives twice.
        await asyncio.wait([serving], timeout=min(1, config.drain_timeout))
        stopping.clear()
        await until_stopped(timeout=max(config.drain_timeout - 1, 0))
    engine.fail(
        "the engine has stopped; see the server's log" if listening.done() else "the server is stopping"
    )
    await asyncio.wait([serving], timeout=_GRACE)
    status_lines.cancel()
    logging.disable()  # cutting off a stalled client is not worth a traceback
    for task in (serving, listening):
        if task.done():
            task.result()
    return int(listening.done())
