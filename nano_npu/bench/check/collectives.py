"""Checks the collectives and MC2, eager and in graphs.

Each rank is a process, so a hung one can be killed.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nano_npu import operators
from nano_npu.bench.check.audit import Finding, difference, worst
from nano_npu.device import Device, open_device, portable_device
from nano_npu.device.ascend import graph_group_options
from nano_npu.device.parallel import Group, Mc2Communicator, connect_mc2
from nano_npu.operators.limits import LimitError
from nano_npu.operators.mc2 import check_mc2, mc2_buffer_mib
from nano_npu.workers.process import ONE_NODE_DEFAULTS, start_process

TIMEOUT = 300  # seconds; the first collective builds the communicator

_HIDDEN_SIZE = 4096
_MC2_TOKENS = 8  # of each rank
_LOCAL_EXPERTS = 4
_TOP_K = 8


class Case(NamedTuple):
    """One rank's inputs, and the result that it should get."""

    inputs: list[Tensor]
    expected: Tensor


def compare_collectives(device_name: str, size: int, fallback_ops: Sequence[str] = ()) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        name = portable_device(device_name)
        ranks = [
            start_process("nano_npu.bench.check", name, folder, rank, size, *fallback_ops)
            for rank in range(size)
        ]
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
    """Wait for the ranks. Returns what went wrong, or ""."""
    deadline = time.monotonic() + TIMEOUT
    while (statuses := [rank.poll() for rank in ranks]) != [0] * len(ranks):
        for rank, status in enumerate(statuses):
            if status:
                return f"rank {rank} ended with status {status}; its error is printed above"
        if time.monotonic() > deadline:
            return (
                f"timed out after {TIMEOUT} s; try HCCL_OP_EXPANSION_MODE=HOST, or if only the rows "
                "for mc2 are absent, serve with --moe-dispatch all_to_all"
            )
        time.sleep(0.1)
    return ""


@torch.inference_mode()
def run_rank(device_name: str, folder: str, rank: int, size: int, fallback_ops: Sequence[str]) -> None:
    device = open_device(device_name, "auto", "bfloat16", rank, seed=0, fallback_ops=fallback_ops)
    for name, value in ONE_NODE_DEFAULTS.items():
        os.environ.setdefault(name, value)
    dist.init_process_group(device.backend, f"file://{folder}/store", rank=rank, world_size=size)
    group = Group(rank, size, dist.group.WORLD)
    # Flush each line, so that a hang loses none.
    with open(f"{folder}/{rank}.json", "w", buffering=1) as report:
        for finding in chain(_check_collectives(device, group), _check_mc2(device, group)):
            print(json.dumps(finding), file=report)
    dist.destroy_process_group()


def _compare(
    device: Device, name: str, function: Callable[..., Tensor], eager: Case, replayed: Case | None = None
) -> Iterator[Finding]:
    """Run `function` on one case's inputs, and then replay its graph on the other's."""
    check = name
    try:
        inputs = [device.place(x.clone()) for x in eager.inputs]
        yield Finding.measured(check, difference(function(*inputs).cpu(), eager.expected))
        if replayed and device.graphs:
            check = f"{name} in a graph"
            graph = device.graphs.NPUGraph()
            with device.capture(graph, None, updatable=False):
                y = function(*inputs)
            for buffer, x in zip(inputs, replayed.inputs, strict=True):
                buffer.copy_(x)
            graph.replay()
            yield Finding.measured(check, difference(y.cpu(), replayed.expected))
    except Exception as error:
        yield Finding.raised(check, error)


def _check_collectives(device: Device, world: Group) -> Iterator[Finding]:
    # As in the engine, graphs use a group of their own, and all-to-all uses the world group.
    group = Group(world.rank, world.size, dist.new_group(pg_options=graph_group_options()))
    # Two sets of every rank's input. They are small whole numbers, whose sums are exact in any order.
    shape = (2, group.size, 8 * group.size, _HIDDEN_SIZE)
    input_sets = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(0)).to(device.dtype)

    def cases(definition: Callable[[Tensor], Tensor]) -> list[Case]:
        return [Case([inputs[group.rank]], definition(inputs)) for inputs in input_sets]

    sums = cases(lambda inputs: inputs.sum(0))
    yield from _compare(device, "all_reduce", lambda x: group.all_reduce(x.clone()), *sums)
    yield from _compare(device, "all_gather", group.all_gather, *cases(lambda inputs: inputs.flatten(0, 1)))
    parts = cases(lambda inputs: inputs.sum(0).chunk(group.size)[group.rank])
    yield from _compare(device, "reduce_scatter", group.reduce_scatter, *parts)

    # Unequal sizes, some of them zero. The sizes come from the host, so this call is never in a graph.
    sizes = [(group.rank + other) % 3 for other in range(group.size)]

    def all_to_all(x: Tensor) -> Tensor:
        output = x.new_empty(sum(sizes), _HIDDEN_SIZE)
        world.all_to_all(output, x, sizes, sizes)
        return output

    def rows_from(source: int) -> Tensor:
        start = sum((source + other) % 3 for other in range(group.rank))
        return input_sets[0, source, start : start + sizes[source]]

    arriving = torch.cat([rows_from(source) for source in range(group.size)])
    yield from _compare(device, "all_to_all", all_to_all, Case([input_sets[0, group.rank]], arriving))


def _check_mc2(device: Device, group: Group) -> Iterator[Finding]:
    num_experts = _LOCAL_EXPERTS * group.size
    sizes = (_HIDDEN_SIZE, num_experts, _TOP_K)
    try:
        if device.limited:
            check_mc2(device.chip, group.size, *sizes, device.is_before_cann_9)
        buffer_mib = mc2_buffer_mib(device.chip, group.size, _MC2_TOKENS, *sizes)
        communicator = connect_mc2(Mc2Communicator(_MC2_TOKENS, buffer_mib), device)
    except LimitError as reason:
        print(f"MC2 is left out, as the engine would leave it out: {reason}")
        return
    except Exception as error:
        yield Finding.raised("mc2", error)
        return

    options = communicator.options(device, group) | {"moe_expert_num": num_experts}
    # In the replay, the ranks have unequal numbers of tokens, and the first is idle.
    cases = []
    torch.default_generator.manual_seed(group.rank)
    for num_tokens in (_MC2_TOKENS, 3 * group.rank % _MC2_TOKENS):
        x = torch.randn(_MC2_TOKENS, _HIDDEN_SIZE).to(device.dtype)
        topk_weights, topk_ids = torch.rand(_MC2_TOKENS, num_experts).topk(_TOP_K)
        mask = torch.arange(_MC2_TOKENS) < num_tokens
        gain = (topk_weights * (topk_ids + 1)).sum(1) * mask
        cases.append(Case([x, topk_ids.int(), topk_weights, mask], (x * gain[:, None]).to(device.dtype)))
    for name, as_int8 in (("mc2", False), ("mc2 with int8 rows", True)):
        yield from _compare(device, name, partial(_scale_by_expert, device, options, as_int8), *cases)
    for name in device.table.missing.keys() & operators.MC2_OPERATORS:  # its definition has run
        yield Finding("mc2", "missing", None, f"{name}: {device.table.missing[name]}")


def _scale_by_expert(
    device: Device,
    options: dict[str, Any],
    as_int8: bool,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    mask: Tensor,
) -> Tensor:
    """Run a layer in which expert e multiplies its rows by e + 1, so that a misrouted row is detected."""
    rows, scale, assist, counts, ep_counts, tp_counts, expand_scales = (
        device.ops.npu_moe_distribute_dispatch_v2(
            x, topk_ids, x_active_mask=mask, quant_mode=2 if as_int8 else 0, **options
        )
    )
    row_numbers = torch.arange(len(rows), device=rows.device)
    local_ids = (row_numbers[:, None] >= counts.cumsum(0)).sum(1)
    gain = (options["ep_rank_id"] * _LOCAL_EXPERTS + local_ids + 1).float()
    if as_int8:
        gain = gain * scale
    y = device.ops.npu_moe_distribute_combine_v2(
        (rows.float() * gain[:, None]).to(x.dtype),
        topk_ids,
        assist,
        ep_counts,
        topk_weights,
        tp_send_counts=tp_counts,
        expand_scales=expand_scales,
        x_active_mask=mask,
        **options,
    )
    return y.masked_fill(~mask[:, None], 0)
