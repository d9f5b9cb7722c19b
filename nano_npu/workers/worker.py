"""What every rank does to start, and the loop in which all but rank 0 repeat its calls."""

import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from nano_npu.config import EngineConfig
from nano_npu.device import open_device
from nano_npu.device.parallel import Parallel
from nano_npu.logits.processors import LogitsProcessor, import_processor
from nano_npu.model_config import ModelConfig
from nano_npu.runner import Runner
from nano_npu.startup import prepare
from nano_npu.workers.channel import first_closed
from nano_npu.workers.watchdog import GRACE, Watchdog

logger = logging.getLogger("nano_npu.workers.worker")

# A rank that fails stays this long, so that the first link to close is the cause and not a consequence.
LINGER = 0.5


class Worker:
    """One rank. Rank 0 waits for all after each stage of the start, so none waits for one that has failed."""

    STAGES = ("open", "load", "prepare")

    def __init__(
        self, rank: int, local_rank: int, config: EngineConfig, processors: Sequence[type[LogitsProcessor]]
    ) -> None:
        self.rank, self.local_rank, self.config, self.processors = rank, local_rank, config, processors
        self.store: dist.Store | None = None  # torchrun's
        self.connected = False

    def open(self, seed: int) -> None:
        config = self.config
        self.model_config = ModelConfig(Path(config.model))
        # The ranks of an attention group each sample, and must draw the same tokens.
        seed = (seed + self.rank // (config.tp_size // config.dp_size)) % 2**64
        self.device = open_device(config.device, config.dtype, self.model_config.dtype, self.local_rank, seed)

    def load(self, store_path: str | None) -> None:
        config = self.config
        if config.tp_size > 1:
            store = dist.FileStore(store_path, config.tp_size) if store_path else self.store
            timeout = timedelta(days=7)  # the watchdog is the judge of hangs
            dist.init_process_group(
                self.device.backend, store=store, rank=self.rank, world_size=config.tp_size, timeout=timeout
            )
            self.connected = True
        parallel = Parallel.of(config, self.rank, self.connected)
        self.runner = Runner(config, self.model_config, self.processors, self.device, parallel)

    def prepare(self) -> None:
        # A communicator takes its buffers at its first collective, so that precedes sizing the cache.
        parallel = self.runner.parallel
        for group in (parallel.attn_tp, parallel.dp, parallel.world):
            if group.handle:
                group.all_reduce(self.device.zeros((1,), torch.float32))
        prepare(self.runner)

    def close(self) -> None:
        vars(self).pop("runner", None)  # graphs go before the communicators that they use
        if device := vars(self).pop("device", None):
            device.release_memory()
        if self.connected:
            self.connected = False
            dist.destroy_process_group()


def serve(worker: Worker, link: Connection, parent: int | None = None) -> NoReturn:
    """Follow rank 0 until it says None, and then end the process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("nano_npu").setLevel(logging.WARNING)
    descriptors = [link.fileno()]

    def find_death(wait: float) -> str | None:
        # A child that rank 0 forked would keep the link open.
        gone = first_closed(descriptors, wait) is not None or parent not in (None, os.getppid())
        return "rank 0 has gone" if gone else None

    watchdog = Watchdog(worker.config.step_timeout + GRACE, find_death, lambda: None)  # rank 0 speaks first
    try:
        for stage in Worker.STAGES:
            arguments = link.recv()
            try:
                getattr(worker, stage)(*arguments)
            except Exception as error:
                if stage == "prepare":
                    raise
                link.send(_portable(error, worker.rank))  # no rank is in a collective, so rank 0 will read it
            else:
                link.send(None)
        leads = worker.runner.parallel.attn_tp.rank == 0
        while call := link.recv():
            method, arguments, gathers = call
            with watchdog:
                result = getattr(worker.runner, method)(*arguments)
            if gathers and leads:
                link.send(result)
        with watchdog:
            worker.close()
    except (EOFError, ConnectionError):
        _exit(1)
    except Exception as error:
        with suppress(OSError):
            link.send(_portable(error, worker.rank))
        time.sleep(LINGER)
        if not isinstance(error, ValueError):
            logger.exception("rank %d failed", worker.rank)
        _exit(1)
    _exit(0)


def _portable(error: Exception, rank: int) -> Exception:
    """A built-in exception, which rank 0 is sure to unpickle."""
    if isinstance(error, ValueError):
        return ValueError(str(error))
    return RuntimeError(f"rank {rank} failed with {type(error).__name__}: {error}")


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    os._exit(status)  # the exit handlers would wait for the device


def main() -> None:
    os.setpgrp()  # a signal to the whole job reaches rank 0 alone, which finishes its requests first
    rank, descriptor = map(int, sys.argv[1:])
    logging.basicConfig(format=f"%(asctime)s %(levelname)s rank {rank}: %(message)s", datefmt="%H:%M:%S")
    link = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        config, names = link.recv()
        try:
            processors = [import_processor(name) for name in names]
        except ValueError as error:
            link.send(error)
            return
        serve(Worker(rank, rank, config, processors), link, os.getppid())


if __name__ == "__main__":
    main()
