"""The engine's ranks. Rank 0 runs in the caller's process, and the others repeat its calls."""

import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from nano_npu.config import EngineConfig, EngineError
from nano_npu.device.parallel import check_layout
from nano_npu.logits.processors import LogitsProcessor
from nano_npu.model_config import ModelConfig
from nano_npu.runner import Runner
from nano_npu.workers import channel
from nano_npu.workers.watchdog import Watchdog
from nano_npu.workers.worker import LINGER, Worker, serve

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EXIT_TIMEOUT = 10.0  # seconds that the other ranks get to leave by themselves


class Executor:
    """A failure on any rank stops them all. The caller gets an exception, or else the watchdog exits."""

    def __init__(self, config: EngineConfig, processors: Sequence[type[LogitsProcessor]]) -> None:
        model_config = ModelConfig(Path(config.model))
        check_layout(model_config, config)
        rank = channel.torchrun_rank(config.tp_size)
        if config.tp_size > 1 and dist.is_initialized():
            raise ValueError(
                "torch.distributed is already in use in this process, which can hold one engine of several "
                "ranks at a time; close the other one, or start this one in a process of its own"
            )
        self.worker = Worker(
            rank or 0, 0 if rank is None else int(os.environ["LOCAL_RANK"]), config, processors
        )
        self.width = config.tp_size // config.dp_size
        self.links: list[Connection] = []  # to ranks 1, 2, ...
        self.processes: list[subprocess.Popen[bytes]] = []  # the same, unless torchrun started them
        self.descriptors: list[int] = []  # of the links that should be open
        self.errors: dict[Connection, Exception] = {}  # that the other ranks have sent
        self.first_dead: Connection | None = None
        self.cleanup = ExitStack()
        self.stopped: str | None = None  # why no more calls are taken
        self.watchdog = Watchdog(config.step_timeout, self._find_death, self._kill)
        try:
            store_path = None
            if config.tp_size > 1 and rank is not None:
                self._meet(rank)
            elif config.tp_size > 1:
                store_path = self._spawn()
            self.descriptors = [link.fileno() for link in self.links]
            seed = random.SystemRandom().getrandbits(63) if config.seed is None else config.seed
            for stage, arguments in zip(Worker.STAGES, [(seed,), (store_path,), ()], strict=True):
                self._send(arguments)
                getattr(self.worker, stage)(*arguments)
                for link in self.links:
                    self._receive(link)
        except BaseException as error:
            self._fail(error)

    @property
    def runner(self) -> Runner:
        return self.worker.runner

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of every rank's runner, without waiting for the others. Returns rank 0's result."""
        return self._call(method, args, gathers=False)[0]

    def gather(self, method: str, *args: Any) -> list[Any]:
        """The same, returning a result from each attention group."""
        return self._call(method, args, gathers=True)

    def close(self) -> None:
        if self.stopped:
            return
        self.stopped, self.descriptors = "it is closed", []
        with suppress(OSError):
            self._send(None)
        self._release(patience=_EXIT_TIMEOUT)

    # Starting

    def _spawn(self) -> str:
        """Start the other ranks on this node. They meet through a file, whose path is returned."""
        config, num_threads = self.worker.config, torch.get_num_threads()
        names = [_importable_name(processor) for processor in self.worker.processors]
        for name in {"GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"} - os.environ.keys():
            os.environ[name] = _LOOPBACK
            self.cleanup.callback(os.environ.pop, name, None)
        torch.set_num_threads(max(num_threads // config.tp_size, 1))
        self.cleanup.callback(torch.set_num_threads, num_threads)
        for rank in range(1, config.tp_size):
            process, link = channel.spawn(rank, torch.get_num_threads())
            self.processes.append(process)
            self.links.append(link)
        self._send((replace(config, logits_processors=()), names))
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nano-npu-"))
        return os.path.join(folder, "store")

    def _meet(self, rank: int) -> None:
        """Find the ranks that torchrun started. This returns on rank 0 alone."""
        store, _, size = next(dist.rendezvous("env://"))
        # torchrun's store outlives a restart, with the keys of the attempt before.
        store = dist.PrefixStore(f"nano-npu-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        self.worker.store = store
        if rank:
            self.watchdog.stop()
            serve(self.worker, channel.reach_first_rank(store, rank))
        self.links = channel.accept_ranks(store, size - 1)

    # Calling

    def _call(self, method: str, args: tuple[Any, ...], gathers: bool) -> list[Any]:
        if self.stopped:
            raise EngineError(f"the engine has stopped: {self.stopped}")
        try:
            with self.watchdog:
                self._send((method, args, gathers))
                results = [getattr(self.runner, method)(*args)]
                if gathers:
                    results += map(self._receive, self.links[self.width - 1 :: self.width])
        except BaseException as error:
            if self.links:  # they are out of step now
                self._fail(error)
            raise
        if self.watchdog.failure:
            self._fail(EngineError(self.watchdog.failure))
        return results

    def _send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL) if self.links else b""
        for link in self.links:
            link.send_bytes(data)

    def _receive(self, link: Connection) -> Any:
        if isinstance(message := link.recv(), Exception):
            self.errors[link] = message
            raise message
        return message

    # Stopping

    def _find_death(self, wait: float) -> str | None:
        index = channel.first_closed(self.descriptors, wait)
        if index is None or not self.descriptors:
            return None
        self.first_dead, status = self.first_dead or self.links[index], 0
        if self.processes:
            with suppress(subprocess.TimeoutExpired):
                status = self.processes[index].wait(LINGER / 5)
        how = f" ({signal.strsignal(-status)})" if status < 0 else ""
        return f"rank {index + 1} died{how}"

    def _fail(self, error: BaseException) -> NoReturn:
        """Stop every rank and raise the first cause, of which `error` may be just an echo."""
        cause = error
        if isinstance(error, RuntimeError | OSError | EOFError):
            death = self.watchdog.failure or self._find_death(LINGER / 5 if self.links else 0)
            if death := self.watchdog.failure or death:
                cause = self._last_words() or EngineError(f"{death}, so the engine has stopped")
        # Given a failure, the watchdog ends the process unless `_release` is done within its grace.
        self.stopped = self.watchdog.failure = str(cause) or type(cause).__name__
        self.descriptors = []
        self._kill()
        self._release(patience=0)
        raise cause from (error.__cause__ if cause is error else None)

    def _last_words(self) -> Exception | None:
        if self.first_dead is None:
            return None
        with suppress(EOFError, OSError, ValueError, RuntimeError):
            while self.first_dead.poll():
                self._receive(self.first_dead)
        return self.errors.get(self.first_dead)

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()

    def _release(self, patience: float) -> None:
        with self.cleanup, self.watchdog:
            self.cleanup.callback(self.watchdog.stop)
            try:
                self.worker.close()
            finally:
                deadline = time.monotonic() + patience
                for link in self.links:
                    channel.first_closed([link.fileno()], max(deadline - time.monotonic(), 0))
                    link.close()
                self._kill()
                for process in self.processes:
                    process.wait()


def _importable_name(processor: type[LogitsProcessor]) -> str:
    if processor.__module__ == "__main__" or "." in processor.__qualname__:
        raise ValueError(
            f"the other ranks cannot import the logits processor {processor.__qualname__}; "
            "define it at the top level of a module other than the main script"
        )
    return f"{processor.__module__}:{processor.__qualname__}"
