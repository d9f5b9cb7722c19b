"""The launched process: it starts the HTTP process, then steps the engine until that one ends."""

import gc
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING

from nano_npu.config import EngineConfig, EngineError
from nano_npu.model_config import find_folder
from nano_npu.server.channel import Abort, Add, Ready, Report, Setup, frame, receive, start_logging
from nano_npu.server.config import ServerConfig

if TYPE_CHECKING:
    from nano_npu.engine import Engine

logger = logging.getLogger(__name__)


def run_server(config: EngineConfig, server: ServerConfig) -> int:
    start_logging()
    # Under torchrun, rank 0 alone serves.
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0":
        from nano_npu.llm import start_engine

        start_engine(config)  # never returns
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # there is nothing to drain yet

    with ExitStack() as stack:
        process, link = stack.enter_context(_http_process(server))
        config = replace(config, model=str(find_folder(config.model, weights=config.load_format != "dummy")))
        try:
            link.sendall(frame(Setup(config, server)))
            from nano_npu.llm import start_engine  # torch loads here while the tokenizer loads there

            if error := receive(link):
                raise error
        except ConnectionError:
            raise EngineError(f"the HTTP process failed to start (status {process.wait()})") from None
        engine = stack.enter_context(closing(start_engine(config)))
        gc.freeze()  # or each full collection would walk all of torch's objects, and stall every stream

        # The HTTP process drains, and its exit ends the loop.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: process.terminate())
        try:
            _loop(engine, link)
        finally:
            link.shutdown(socket.SHUT_RDWR)  # open requests fail now, however long the engine takes to close
        if (status := process.wait()) not in (0, -signal.SIGTERM):
            raise EngineError(f"the HTTP process ended with status {status}, so the engine has stopped")
    return 0


@contextmanager
def _http_process(server: ServerConfig) -> Iterator[tuple[subprocess.Popen[bytes], socket.socket]]:
    link, far_end = socket.socketpair()
    with far_end, _bind(server.host, server.port) as listener:
        descriptors = [far_end.fileno(), listener.fileno()]
        command = [sys.executable, "-m", "nano_npu.server", *map(str, descriptors)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        process = subprocess.Popen(command, pass_fds=descriptors, env=env, stdin=subprocess.DEVNULL)
    try:
        yield process, link
    finally:
        link.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()


def _bind(host: str, port: int) -> socket.socket:
    """Claim the port before the weights load. It refuses connections until the engine is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ValueError(
            f"cannot listen on {host} port {port} ({error.strerror}); choose another --host or --port"
        ) from None
    return listener


def _loop(engine: "Engine", link: socket.socket) -> None:
    from nano_npu.logits.grammar import precompile

    # A thread waits on each direction of the link, so a step never does.
    inbox: SimpleQueue[Add | Abort | None] = SimpleQueue()
    outbox: SimpleQueue[bytes] = SimpleQueue()

    def read() -> None:
        try:
            with suppress(OSError):
                while True:
                    if isinstance(message := receive(link), Add):
                        _, params, _ = message.choices[0]
                        precompile(engine.executor.processors, params)
                    inbox.put(message)
        finally:
            inbox.put(None)

    def write() -> None:
        with suppress(OSError):
            while True:
                link.sendall(outbox.get())

    for target in (read, write):
        threading.Thread(target=target, daemon=True).start()
    outbox.put(frame(Ready(engine.capacity.max_model_len, engine.device.name, engine.stats())))

    while True:
        admissions = {}
        num_messages = inbox.qsize() or int(not engine.busy)  # an idle engine sleeps until one comes
        for _ in range(num_messages):
            match inbox.get():
                case Add() as add:
                    admissions[add.first_id] = _add(engine, add)
                case Abort(request_ids):
                    for request_id in request_ids:
                        engine.abort(request_id)
                case None:
                    return
        if num_messages:
            outbox.put(frame(Report(admissions, [], engine.stats())))
        if engine.busy:
            outbox.put(frame(Report({}, engine.step(), engine.stats())))


def _add(engine: "Engine", add: Add) -> Exception | None:
    """Queue all the choices or none. A refusal is a built-in exception, which the HTTP process can load."""
    try:
        for request_id, choice in enumerate(add.choices, add.first_id):
            engine.add(request_id, *choice)
    except Exception as error:  # a user's logits processor may raise anything
        for added in range(add.first_id, request_id):
            engine.abort(added)
        if isinstance(error, ValueError):
            return ValueError(str(error))
        logger.exception("a request could not be queued")
        return RuntimeError(f"the request could not be queued: {error!r}")
    return None
