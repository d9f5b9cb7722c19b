"""How every rank starts, and the loop in which the other ranks repeat the calls of rank 0."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from nano_npu.config import EngineConfig, import_class
from nano_npu.device import open_device
from nano_npu.device.host_memory import refusing_what_does_not_fit
from nano_npu.device.parallel import Parallel, open_exchange
from nano_npu.logits import LogitsProcessor
from nano_npu.memory import CacheMemory, make_runner, start_runner, wanted_capacity
from nano_npu.model_config import ModelConfig
from nano_npu.models.loader import check_replacement, load
from nano_npu.workers.channel import first_closed
from nano_npu.workers.process import GRACE, Watchdog, portable, start_logging

logger = logging.getLogger(__name__)

# Seconds that a failed rank waits before it exits. The first channel to close then belongs to the rank that
# caused the failure, and not to one that failed because of it.
LINGER = 0.5

STEP_HUNG = "a step hung for step_timeout={:g} s (raise it if steps are that slow)"


class Call(NamedTuple):
    """A message from rank 0: a method of `Worker` during the start, and of `Runner` after it."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    wants_results: bool = False  # from the first rank of each attention group
    is_for_worker: bool = False  # a method of `Worker` after start-up; every rank answers


class Worker:
    """One rank. It starts in three stages: `open`, `load` and `prepare`."""

    def __init__(
        self,
        rank: int,
        local_rank: int,
        config: EngineConfig,
        model_config: ModelConfig,
        processor_types: Sequence[type | str],
    ) -> None:
        self.rank = rank
        self.local_rank = local_rank  # which of this node's devices it has
        self.config = config
        self.model_config = model_config
        self.processor_types = processor_types
        self.store: dist.Store | None = None  # torchrun's
        self.connected = False

    def open(self, seed: int) -> None:
        config = self.config
        # The ranks of an attention group each sample, and must choose the same tokens.
        seed = (seed + self.rank // config.attn_tp_size) % 2**64
        index = config.first_device + self.local_rank
        self.device = open_device(
            config.device, config.dtype, self.model_config.dtype, index, seed, config.fallback_ops
        )

    @torch.inference_mode()
    @refusing_what_does_not_fit()
    def load(self, store_path: str | None) -> None:
        config = self.config
        if config.tp_size > 1:
            store = dist.FileStore(store_path, config.tp_size) if store_path else self.store
            timeout = timedelta(days=7)  # the watchdog detects hangs instead
            dist.init_process_group(
                self.device.backend, store=store, rank=self.rank, world_size=config.tp_size, timeout=timeout
            )
            self.connected = True
        # Import these before the weights load, so that a failure shows early.
        types = [import_class(entry, LogitsProcessor, "logits processor") for entry in self.processor_types]
        self.wanted = wanted_capacity(config, self.model_config, self.device)
        exchange = open_exchange(config, self.model_config, self.device, self.wanted, self.connected)
        parallel = Parallel.of(config, self.rank, self.connected, exchange)
        self.loaded = load(config, self.model_config, self.device, parallel)
        self.processors = [make(self.model_config, self.device) for make in types]

    @refusing_what_does_not_fit()
    def prepare(self) -> None:
        # HCCL creates a communicator, and allocates its buffers, at its first collective. So the profile run
        # creates exactly the communicators that serving will use, before the cache is sized.
        self.runner = start_runner(self.config, self.loaded, self.processors, self.wanted)

    # New weights, in three stages. All ranks finish a stage before the next, so none waits for a failed rank.

    @torch.inference_mode()
    def check_weights(self, model_config: ModelConfig, adapter: str | None) -> None:
        """Reject weights with a missing, unexpected or misshapen tensor. The old model keeps running."""
        self.config = replace(self.runner.config, adapter=adapter, load_format="auto")
        self.model_config = model_config  # these two are for `reload`
        check_replacement(self.config, model_config, self.loaded)

    @torch.inference_mode()
    def reload(self) -> None:
        """Load the checked weights. The old model and its cache go first, so this fits as the start did."""
        parallel = self.loaded.parallel
        self.wanted = self.runner.capacity  # the scheduler keeps its blocks and slots
        self._drop_model()
        self.loaded = load(self.config, self.model_config, self.device, parallel)

    def recapture(self) -> None:
        self.runner = make_runner(CacheMemory(self.config, self.loaded), self.processors, self.wanted)

    def run(self, call: Call) -> Any:
        if call.is_for_worker:
            return call.method(self, *call.arguments)
        with self.device.torch_limits:  # this does nothing without NANO_NPU_CHECK=1
            return call.method(self.runner, *call.arguments)

    def attempt(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
        """Return the result of `function(self, *arguments)`, or its error, which does not stop the rank."""
        try:
            return function(self, *arguments), None
        except Exception as error:
            return None, portable(error, f"rank {self.rank} failed")

    def close(self) -> None:
        """Release everything that start-up created.

        Graphs are freed before the communicators that they use.
        """
        self._drop_model()
        if self.connected:
            self.connected = False
            dist.destroy_process_group()

    def _drop_model(self) -> None:
        if hasattr(self, "runner"):
            del self.runner.graphs  # it refers back to the runner, which would keep the weights alive
        for name in ("runner", "loaded"):
            vars(self).pop(name, None)
        if hasattr(self, "device"):
            self.device.release_memory()


def serve(worker: Worker, channel: Connection, parent: int | None = None) -> NoReturn:
    """Run the calls from rank 0 until it sends None, and then end the process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("nano_npu").setLevel(logging.WARNING)
    descriptors = [channel.fileno()]

    def find_crash(wait: float) -> str | None:
        is_closed = first_closed(descriptors, wait) is not None
        is_orphan = parent not in (None, os.getppid())  # a child that rank 0 forked keeps the channel open
        return "rank 0 has gone" if is_closed or is_orphan else None

    timeout = worker.config.step_timeout + GRACE  # so that rank 0 is the one to report a hang
    watchdog = Watchdog(timeout, STEP_HUNG, lambda: None, find_crash)
    try:
        _follow_start(worker, channel)
        _follow_calls(worker, channel, watchdog)
    except (EOFError, ConnectionError):
        _exit(1)
    except Exception as error:
        with suppress(OSError):
            channel.send(portable(error, f"rank {worker.rank} failed"))
        time.sleep(LINGER)
        if not isinstance(error, ValueError):
            logger.exception("rank %d failed", worker.rank)
        _exit(1)
    _exit(0)


def _follow_start(worker: Worker, channel: Connection) -> None:
    while not hasattr(worker, "runner"):
        call = channel.recv()
        try:
            call.method(worker, *call.arguments)
        except Exception as error:
            # In this stage rank 0 may be waiting in a collective, which ends only if this rank exits.
            if call.method is Worker.prepare:
                raise
            channel.send(portable(error, f"rank {worker.rank} failed"))
        else:
            channel.send(None)


def _follow_calls(worker: Worker, channel: Connection, watchdog: Watchdog) -> None:
    leads_its_group = worker.loaded.parallel.attn_tp.rank == 0
    while call := channel.recv():
        with watchdog:
            result = worker.run(call)
        if call.is_for_worker or (call.wants_results and leads_its_group):
            channel.send(result)
    with watchdog:
        worker.close()


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    os._exit(status)  # the exit handlers would wait for the device


def main() -> None:
    """Run a rank that rank 0 has started. The arguments are its number and its channel's descriptor."""
    os.setpgrp()  # a signal to the whole job reaches only rank 0, which finishes its requests first
    rank, descriptor = map(int, sys.argv[1:])
    start_logging(prefix=f"rank {rank}: ")
    channel = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        serve(Worker(rank, rank, *channel.recv()), channel, os.getppid())
