"""Ranks that start at once: forked from a server that has imported torch, instead of importing it each."""

import multiprocessing
import subprocess
import sys

import pytest
import torch

from nano_npu.workers import channel, worker

_CONTEXT = multiprocessing.get_context("forkserver")


def _run(rank, link, num_threads):
    torch.set_num_threads(num_threads)
    sys.argv[1:] = [str(rank), str(link.fileno())]
    worker.main()


class _Process(_CONTEXT.Process):
    """With the one method of `Popen` that it lacks."""

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.exitcode


def _spawn(rank, num_threads):
    link, far_end = _CONTEXT.Pipe()
    with far_end:
        process = _Process(target=_run, args=(rank, far_end, num_threads), daemon=True)
        process.start()
    return process, link


@pytest.fixture(autouse=True)
def forked_ranks(monkeypatch):
    """Import this into a test module. The ranks see the environment of the first test that used it."""
    _CONTEXT.set_forkserver_preload([__name__, "nano_npu.cpu", "nano_npu.llm", "torch._dynamo"])
    monkeypatch.setattr(channel, "spawn", _spawn)
