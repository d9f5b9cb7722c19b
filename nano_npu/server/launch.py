"""The life of the launched process: start the HTTP process, load the engine, and end with either."""

import gc
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from nano_npu.config import EngineConfig, EngineError
from nano_npu.hub import find_folder
from nano_npu.server.channel import Setup, frame, receive
from nano_npu.server.config import ServerConfig
from nano_npu.workers.process import start_logging, start_process, torchrun_rank

# All in seconds.
_START_TIMEOUT = 600  # for the HTTP process to load the tokenizer
_EXIT_TIMEOUT = 5  # for the HTTP process to leave by itself
_SIGNAL_ECHO = 2  # the HTTP process may take a second signal within this time for the first one's echo


def run_server(config: EngineConfig, server: ServerConfig) -> int:
    start_logging(libraries=True)
    if torchrun_rank() not in (None, 0):  # rank 0 alone serves
        from nano_npu.llm import start_engine

        start_engine(config)  # never returns
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # there is nothing to drain yet

    with _http_process(server) as (process, channel):
        folder = find_folder(config.model, config.revision, weights=config.load_format != "dummy")
        config = replace(config, model=str(folder))
        with _expecting_to_start(process):
            channel.sendall(frame(Setup(config, server)))

        # Only now, so that torch loads here while the tokenizer loads there.
        from nano_npu.llm import start_engine
        from nano_npu.server.engine_loop import EngineLoop

        with _expecting_to_start(process):
            channel.settimeout(_START_TIMEOUT)
            error = receive(channel)
            channel.settimeout(None)
        if error:
            raise error

        with closing(start_engine(config)) as engine:
            gc.freeze()  # or each full collection would walk all of torch's objects, and stall every stream
            _pass_signals_to(process, server.drain_timeout)
            try:
                EngineLoop(engine, channel).run()
            finally:
                channel.shutdown(socket.SHUT_RDWR)  # open requests fail now, however slowly the engine closes
            status = _end(process)
            if status not in (0, -signal.SIGTERM):
                raise EngineError(f"the HTTP process ended with status {status}, so the engine has stopped")
    return 0


def _pass_signals_to(process: subprocess.Popen[bytes], drain_timeout: float) -> None:
    """The HTTP process drains, and its exit ends the engine's loop. An alarm kills it if it is late."""

    def stop(*arguments: object) -> None:
        process.terminate()
        remaining, _ = signal.getitimer(signal.ITIMER_REAL)
        full_time = drain_timeout + _EXIT_TIMEOUT
        if not remaining:
            signal.setitimer(signal.ITIMER_REAL, full_time)
        elif full_time - remaining > _SIGNAL_ECHO:  # a second signal cuts the drain short
            signal.setitimer(signal.ITIMER_REAL, min(remaining, _EXIT_TIMEOUT))

    signal.signal(signal.SIGALRM, lambda *_: process.kill())
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)


def _end(process: subprocess.Popen[bytes]) -> int:
    """Its exit status, once it has left or been killed."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT)
    process.kill()
    return process.wait()


@contextmanager
def _http_process(server: ServerConfig) -> Iterator[tuple[subprocess.Popen[bytes], socket.socket]]:
    """The process, and the channel to it."""
    channel, far_end = socket.socketpair()
    with far_end, _bind(server.host, server.port) as listener:
        descriptors = [far_end.fileno(), listener.fileno()]
        process = start_process("nano_npu.server", *descriptors, descriptors=descriptors)
    try:
        yield process, channel
    finally:
        channel.close()
        _end(process)


@contextmanager
def _expecting_to_start(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Explain a channel that closes before the HTTP process has answered."""
    try:
        yield
    except ConnectionError:
        raise EngineError(f"the HTTP process failed to start (status {_end(process)})") from None
    except TimeoutError:
        raise EngineError(f"the HTTP process did not start within {_START_TIMEOUT} s") from None


def _bind(host: str, port: int) -> socket.socket:
    """Claim the port before the weights load. It refuses connections until the engine is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ValueError(
            f"cannot listen on {host} port {port} ({error.strerror}); choose another --host or --port"
        ) from None
    return listener
