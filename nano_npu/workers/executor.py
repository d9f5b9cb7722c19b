"""The devices, as the engine sees them. Each has a process, which is called a *rank*.

Rank 0 runs in the caller's process, so with one device `Executor.launch` just calls `Runner.launch`. With
more devices, the other ranks repeat each call.

The ranks form `dp_size` data-parallel *attention groups*, usually one. Each group serves its own requests.
So a list of plans or results has one entry for each group, and a rank gets only its own group's entry.
"""

import os
import pickle
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from nano_npu.config import EngineConfig, EngineError, importable_name
from nano_npu.device import portable_device
from nano_npu.logits import LogitsProcessor
from nano_npu.model_config import ModelConfig
from nano_npu.models import check_layout
from nano_npu.plan import BatchShape, GraphKey, Plan, Result
from nano_npu.runner import Runner
from nano_npu.sampler import SamplingBatch
from nano_npu.workers import channel as channels
from nano_npu.workers.process import ONE_NODE_DEFAULTS, Watchdog, check_cluster_key, torchrun_rank
from nano_npu.workers.worker import LINGER, STEP_HUNG, Call, Worker, serve

T = TypeVar("T")

_EXIT_TIMEOUT = 10.0  # seconds that the other ranks get to exit by themselves
_CRASH_TIMEOUT = LINGER / 5  # seconds to detect a crash, before it makes other ranks exit


class Executor:
    """Runs each call on all ranks.

    A failure on any rank stops them all. The caller gets an exception; if it is stuck, the watchdog ends the
    process.
    """

    def __init__(
        self, config: EngineConfig, model_config: ModelConfig, processors: Sequence[type[LogitsProcessor]]
    ) -> None:
        check_layout(model_config, config)
        _check_launch(config)
        rank = torchrun_rank()
        local_rank = 0 if rank is None else int(os.environ["LOCAL_RANK"])
        self.config = config
        self.processor_types = processors
        self.worker = Worker(rank or 0, local_rank, config, model_config, processors)

        self.channels: list[Connection] = []  # to ranks 1, 2, ...
        # The processes of the same ranks. The list is empty if torchrun started them.
        self.processes: list[subprocess.Popen[bytes]] = []
        self.descriptors: list[int] = []  # of the channels that should be open
        self.errors: dict[Connection, Exception] = {}  # that the other ranks have sent
        self.first_crashed: Connection | None = None
        self.stopped: str | None = None  # why no more calls are taken
        self.cleanup = ExitStack()
        self.watchdog = Watchdog(config.step_timeout, STEP_HUNG, self._kill, self._find_crash)
        try:
            self._start(under_torchrun=rank is not None)
        except BaseException as error:
            self._fail(error)
        self.capacity = self.runner.capacity
        self.device = self.worker.device
        self.processors: Sequence[LogitsProcessor] = self.worker.processors

    @property
    def runner(self) -> Runner:
        return self.worker.runner

    def launch(self, plans: list[Plan]) -> GraphKey:
        shape = BatchShape.covering(plans, self.config.num_drafts)
        return self._scatter(Runner.launch, plans, shape)

    def sample(self, samplings: list[SamplingBatch]) -> None:
        self._scatter(Runner.sample, samplings)

    def collect(self) -> list[Result]:
        return self._gather(Runner.collect)

    def collect_drafts(self) -> list[list[int]]:
        return self._gather(Runner.collect_drafts)

    def forget(self, request_id: int) -> None:
        self._call(Call(Runner.forget, (request_id,)))

    def on_every_rank(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        outcomes = self._call(Call(Worker.attempt, (function, *arguments), is_for_worker=True))
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]

    def close(self) -> None:
        if self.stopped:
            return
        self.stopped = "it is closed"
        self.descriptors = []
        with suppress(OSError):
            self._send(None)
        self._release(patience=_EXIT_TIMEOUT)

    # Starting

    def _start(self, under_torchrun: bool) -> None:
        store_path = None
        if self.config.tp_size > 1:
            if under_torchrun:
                self._join_torchrun()
            else:
                store_path = self._spawn()
        self.descriptors = [channel.fileno() for channel in self.channels]

        seed = self.config.seed
        if seed is None:
            seed = random.SystemRandom().getrandbits(63)
        self._run_stage(Worker.open, seed)
        self._run_stage(Worker.load, store_path)
        self._run_stage(Worker.prepare)

    def _run_stage(self, stage: Callable[..., None], *arguments: Any) -> None:
        """Run a start-up stage on every rank.

        All finish it before the next, so none waits for a failed rank.
        """
        self._send(Call(stage, arguments))
        stage(self.worker, *arguments)
        for channel in self.channels:
            self._receive(channel)

    def _spawn(self) -> str:
        """Start the other ranks on this node. They meet through a file, whose path is returned."""
        names = [importable_name(processor, "logits processor") for processor in self.processor_types]
        config = replace(self.config, device=portable_device(self.config.device), logits_processors=())
        for name in ONE_NODE_DEFAULTS.keys() - os.environ.keys():
            os.environ[name] = ONE_NODE_DEFAULTS[name]
            self.cleanup.callback(os.environ.pop, name, None)
        self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(torch.get_num_threads() // self.config.tp_size, 1))

        for rank in range(1, self.config.tp_size):
            process, channel = channels.spawn(rank, torch.get_num_threads())
            self.processes.append(process)
            self.channels.append(channel)
        self._send((config, self.worker.model_config, names))
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nano-npu-"))
        return os.path.join(folder, "store")

    def _join_torchrun(self) -> None:
        """Connect to the ranks that torchrun started. This returns only on rank 0."""
        if not channels.is_one_node():
            check_cluster_key()
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun's store survives a restart, and still has the keys of the previous attempt.
        store = dist.PrefixStore(f"nano-npu-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        self.worker.store = store
        if rank > 0:
            self.watchdog.stop()
            channel = channels.reach_first_rank(store, rank)
            if rank == self.worker.local_rank:  # on rank 0's node, where torchrun signals every rank
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 finishes its requests first
            serve(self.worker, channel)
        self.channels = channels.accept_ranks(store, size - 1)

    # Calling

    def _scatter(self, method: Callable[..., T], parts: Sequence[Any], *arguments: Any) -> T:
        """Call a method of every rank's runner with its group's part. Only rank 0's result is waited for."""
        (result,) = self._call(*[Call(method, (part, *arguments)) for part in parts])
        return result

    def _gather(self, method: Callable[..., T]) -> list[T]:
        """Call a method of every rank's runner, and wait for the result of each group's first rank."""
        return self._call(Call(method, (), wants_results=True))

    def _call(self, *calls: Call) -> list[Any]:
        """Send and run the calls: either one for all ranks, or one for each attention group."""
        call = calls[0]  # rank 0's
        if self.stopped:
            raise EngineError(f"the engine has stopped: {self.stopped}")
        try:
            with self.watchdog:
                self._send(*calls)
                results = [self.worker.run(call)]
                if call.is_for_worker:
                    results += map(self._receive, self.channels)
                elif call.wants_results:
                    group_size = self.config.attn_tp_size
                    to_group_leaders = self.channels[group_size - 1 :: group_size]  # rank 0 has no channel
                    results += map(self._receive, to_group_leaders)
        except BaseException as error:
            self.watchdog.pause()  # in case a signal handler has raised just as the call ended
            if self.channels:  # the ranks are no longer synchronised
                self._fail(error)
            raise
        if self.watchdog.failure:
            self._fail(EngineError(self.watchdog.failure))
        return results

    def _send(self, *messages: Any) -> None:
        if self.channels:
            pickles = [pickle.dumps(message, pickle.HIGHEST_PROTOCOL) for message in messages]
            ranks_per_message = self.config.tp_size // len(messages)
            for rank, channel in enumerate(self.channels, start=1):
                channel.send_bytes(pickles[rank // ranks_per_message])

    def _receive(self, channel: Connection) -> Any:
        message = channel.recv()
        if isinstance(message, Exception):
            self.errors[channel] = message
            raise message
        return message

    # Stopping

    def _find_crash(self, wait: float) -> str | None:
        """Return a description of a rank that crashes within `wait` seconds, or None."""
        index = channels.first_closed(self.descriptors, wait)
        if index is None or not self.descriptors:
            return None
        self.first_crashed = self.first_crashed or self.channels[index]
        status = 0
        if self.processes:
            with suppress(subprocess.TimeoutExpired):
                status = self.processes[index].wait(_CRASH_TIMEOUT)
        how = f" ({signal.strsignal(-status)})" if status < 0 else ""
        return f"rank {index + 1} died{how}"

    def _fail(self, error: BaseException) -> NoReturn:
        """Stop every rank, and raise the error that caused the failure."""
        cause = self._first_cause(error)
        self.stopped = str(cause) or type(cause).__name__
        # With a failure set, the watchdog ends the process unless `_release` finishes within `GRACE` seconds.
        self.watchdog.failure = self.stopped
        self.descriptors = []
        self._kill()
        self._release(patience=0)
        if cause is error:
            raise error
        raise cause from None

    def _first_cause(self, error: BaseException) -> BaseException:
        """Return the error to report.

        If a collective or channel broke because a rank crashed, report the crash.
        """
        if not isinstance(error, RuntimeError | OSError | EOFError):
            return error
        crash = self.watchdog.failure or self._find_crash(_CRASH_TIMEOUT if self.channels else 0)
        crash = self.watchdog.failure or crash  # the watchdog kills the ranks, so prefer its reason
        if not crash:
            return error
        return self._error_of_first_crashed() or EngineError(f"{crash}, so the engine has stopped")

    def _error_of_first_crashed(self) -> Exception | None:
        """Return the error that the first crashed rank sent, if it sent one."""
        if self.first_crashed is None:
            return None
        with suppress(EOFError, OSError, ValueError, RuntimeError):
            while self.first_crashed.poll():
                self._receive(self.first_crashed)
        return self.errors.get(self.first_crashed)

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()

    def _release(self, patience: float) -> None:
        """Close this rank, give the others `patience` seconds to exit, and then kill them."""
        with self.cleanup, self.watchdog:
            self.cleanup.callback(self.watchdog.stop)
            try:
                self.worker.close()
            finally:
                deadline = time.monotonic() + patience
                for channel in self.channels:
                    channels.first_closed([channel.fileno()], max(deadline - time.monotonic(), 0))
                    channel.close()
                self._kill()
                for process in self.processes:
                    process.wait()


def _check_launch(config: EngineConfig) -> None:
    if torchrun_rank() is not None and os.environ["WORLD_SIZE"] != str(config.tp_size):
        raise ValueError(
            f"torchrun started {os.environ['WORLD_SIZE']} processes (WORLD_SIZE) "
            f"but tp_size={config.tp_size}; tp_size counts the devices of all the nodes, so make them equal"
        )
    if config.tp_size > 1 and dist.is_initialized():
        raise ValueError(
            "torch.distributed is already in use in this process, which can hold one engine of several "
            "ranks at a time; close the other one, or start this one in a process of its own"
        )
