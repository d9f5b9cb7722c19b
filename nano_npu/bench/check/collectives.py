"""The collectives, eager and replayed. Each rank is a process of its own, so that a hang can be ended."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nano_npu.bench.check.findings import Finding, difference, worst
from nano_npu.device import Device, open_device
from nano_npu.device.parallel import Group
from nano_npu.device.registry import importable_name
from nano_npu.workers.process import start_process

TIMEOUT = 300  # seconds; the first collective builds the communicator


def compare_collectives(device_name: str, size: int) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        name = importable_name(device_name)
        ranks = [start_process("nano_npu.bench.check", name, folder, rank, size) for rank in range(size)]
        try:
            problem = _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        lines = [line for path in Path(folder).glob("*.json") for line in path.read_text().splitlines()]
    findings = [Finding(*json.loads(line)) for line in lines]
    if problem:
        findings.append(Finding("ranks", "fail", None, problem))
    return worst(findings)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> str:
    """What went wrong, if anything."""
    deadline = time.monotonic() + TIMEOUT
    while (statuses := [rank.poll() for rank in ranks]) != [0] * len(ranks):
        for rank, status in enumerate(statuses):
            if status:
                return f"rank {rank} ended with status {status}; its error is printed above"
        if time.monotonic() > deadline:
            return f"no end after {TIMEOUT} s; try without HCCL_OP_EXPANSION_MODE=AIV"
        time.sleep(0.1)
    return ""


@torch.inference_mode()
def run_rank(device_name: str, folder: str, rank: int, size: int) -> None:
    device = open_device(device_name, "auto", "bfloat16", rank, seed=0)
    for name in ("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"):  # as the engine does on one node
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(device.backend, f"file://{folder}/store", rank=rank, world_size=size)
    group = Group(rank, size, dist.group.WORLD)
    definitions: dict[str, Callable[[Tensor], Tensor]] = {  # of every rank's input, stacked
        "all_reduce": lambda inputs: inputs.sum(0),
        "all_gather": lambda inputs: inputs.flatten(0, 1),
        "reduce_scatter": lambda inputs: inputs.sum(0).chunk(size)[rank],
    }
    with open(f"{folder}/{rank}.json", "w", buffering=1) as report:  # by the line, so that a hang loses none
        for name, definition in definitions.items():
            for finding in _compare(device, group, name, definition):
                print(json.dumps(finding), file=report)
    dist.destroy_process_group()


def _compare(
    device: Device, group: Group, name: str, definition: Callable[[Tensor], Tensor]
) -> list[Finding]:
    # Small whole numbers, whose sums are exact in any order.
    shape = (2, group.size, 8 * group.size, 4096)
    first, second = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(0)).to(device.dtype)
    x = device.place(first[group.rank].clone())
    collective = getattr(group, name)
    findings = []
    check = name
    try:
        findings.append(Finding.measured(check, difference(collective(x.clone()).cpu(), definition(first))))
        if device.graphs:
            check = f"{name} in a graph"
            graph = device.graphs.NPUGraph()
            with device.capture(graph, None, updatable=False):
                y = collective(x.clone())
            x.copy_(second[group.rank])
            graph.replay()
            findings.append(Finding.measured(check, difference(y.cpu(), definition(second))))
    except Exception as error:
        findings.append(Finding.raised(check, error))
    return findings
