"""The work that the check runs. It uses the engine's own layers and runner, so the calls match serving."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nano_npu import quant
from nano_npu.batch import Batch
from nano_npu.bench.check.audit import Finding, difference
from nano_npu.bench.check.samples import (
    DELTA_NET,
    DRAFTING,
    EQUAL_HEADS,
    FAMILIES,
    GROUPED_HEADS,
    ROUTING,
    VARIANTS,
    Sample,
)
from nano_npu.checkpoint import Weights
from nano_npu.checkpoint.files import DummyCheckpoint
from nano_npu.config import MAX_DRAFTS, EngineConfig
from nano_npu.device import CannotCapture, Device
from nano_npu.device.parallel import Group, Parallel
from nano_npu.graph_runner import FullGraph, GraphPool, Outputs
from nano_npu.kv_cache import SCRATCH, ZERO_STATE, Capacity
from nano_npu.layers.dense import RMSNorm
from nano_npu.layers.fused_norms import StaticQuantNorm
from nano_npu.memory import CacheMemory
from nano_npu.model_config import ModelConfig
from nano_npu.models.loader import load
from nano_npu.operators import limits
from nano_npu.plan import EAGER, FULL, PIECEWISE, BatchShape, GraphKey, Plan
from nano_npu.quant import STATIC, W4A8, W4A16, W8A16
from nano_npu.runner import Runner
from nano_npu.sampler import Sampler, SamplingBatch

logger = logging.getLogger(__name__)

MAX_NUM_SEQS = 32
MAX_NUM_TOKENS = 256
LONG_CONTEXT = 2500  # past the causal mask's edge and the indexer's top-k
MANY_REQUESTS = 120  # a multiple of both 20 and 24 cube cores, for which decode has a kernel of its own
_GRAPH_CASES = [  # the graph's mode, a name for the batch, and its query lengths
    (FULL, "decode", [1, 1, 1]),
    (FULL, "mixed", [1, 5, 20]),
    (PIECEWISE, "mixed", [1, 5, 20]),
]

# Schemes that occur only in quantised checkpoints, so dummy weights never use them.
_QUANTIZED = {  # the scheme, the group size, and the number of experts or 0 for a linear layer
    "W8A8 static": (STATIC, 0, 0),
    "float16 W8A8 static": (STATIC, 0, 0),
    "W8A16, groups of 128": (W8A16, 128, 0),
    "W4A16, groups of 128": (W4A16, 128, 0),
    "W4A16 experts": (W4A16, 32, 3),
    "W4A8 experts": (W4A8, 0, 3),
    **{f"W4A8 experts, groups of {size}": (W4A8, size, 3) for size in (32, 128, 256)},
    "float16 W4A8 experts": (W4A8, 0, 3),
    "W4A8, one expert a rank": (W4A8, 0, 1),
}


class Recipe(NamedTuple):
    """Work to run on the device. It may return its own findings, in addition to the audit's."""

    feature: str  # what a failure affects
    run: Callable[[Device], list[Finding] | None]
    dtype: str = "auto"
    audited: bool = True  # whether each operator call is compared with its definition


def all_recipes(tiny: bool) -> Iterator[Recipe]:
    for feature, sample in (FAMILIES | VARIANTS).items():
        yield Recipe(feature, partial(_steps, sample.tiny() if tiny else sample), sample.dtype)
    yield Recipe("shared prefixes", partial(_shared_blocks, GROUPED_HEADS.tiny()))
    decoders = [sample.tiny() if tiny else sample for sample in (GROUPED_HEADS, EQUAL_HEADS)]
    yield Recipe(f"a decode of {MANY_REQUESTS} requests", partial(_many_requests, decoders[0]))
    for sample in decoders:
        yield Recipe("a decode over 2,048 cached tokens", partial(_long_contexts, sample))
    for sample in ROUTING:
        yield Recipe("a NaN row", partial(_nan_row, sample.tiny()), audited=False)
    yield Recipe("recurrent state under drafts", partial(_drafted_states, DELTA_NET.tiny()))
    yield Recipe("top-k and top-p", partial(_sampling, 4096 if tiny else 151_936))
    shape = (64, 512) if tiny else (1536, 2048)
    for feature, layer in _QUANTIZED.items():
        dtype = "float16" if feature.startswith("float16") else "auto"
        yield Recipe(feature, partial(_quantized, shape, *layer), dtype)
    for feature, sample in FAMILIES.items():
        yield Recipe(feature, partial(_graphs, sample.tiny()), audited=False)
    for sample in DRAFTING:
        yield Recipe("draft graphs", partial(_draft_graph, sample.tiny()), audited=False)


def _runner(sample: Sample, device: Device, num_blocks: int, max_num_seqs: int = MAX_NUM_SEQS) -> Runner:
    """Make a runner whose cache is filled with noise, so that a step can start at any position.

    Its collectives send no data. If `num_blocks` is 0, it has the small cache of a profile run.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(sample.config))
        model_config = ModelConfig(Path(folder))
    config = EngineConfig(
        folder,
        load_format="dummy",
        quantization=sample.quantization,
        graph_bs_decode=[4],
        graph_bs_prefill=[32],
    )
    parallel = Parallel(
        world=Group(size=sample.expert_ranks or sample.tp_size),
        attn_tp=Group(size=sample.tp_size),
        expert_parallel=sample.expert_ranks > 0,
    )
    loaded = load(config, model_config, device, parallel)
    capacity = Capacity(4096, max_num_seqs, MAX_NUM_TOKENS, num_blocks, num_state_slots=2 * MAX_NUM_SEQS)
    memory = CacheMemory(config, loaded)
    if num_blocks:
        memory.allocate(capacity)
    else:
        memory.allocate_stand_in(capacity)
    runner = Runner(config, loaded, (), capacity)
    caches = [cache for layer in loaded.layers for cache in layer.cache]
    for index, cache in enumerate(caches):
        cache.uniform_(-2, 2, generator=device.seeded(index))
    return runner


def _plan(context_lens: Sequence[int], query_lens: Sequence[int]) -> Plan:
    """Make a plan that can run twice: no request overwrites cache or state that any request reads."""
    num_requests = len(context_lens)
    num_tokens = sum(query_lens)

    num_blocks = -(-np.add(context_lens, query_lens) // limits.BLOCK_SIZE)
    block_table = np.zeros((num_requests, num_blocks.max()), np.int32)
    is_used = np.arange(num_blocks.max()) < num_blocks[:, None]
    block_table[is_used] = np.arange(num_blocks.sum(), 0, -1)  # backwards, so that the table matters

    state_reads = [ZERO_STATE + 1 + table_row for table_row in range(num_requests)]
    state_writes = np.full(num_tokens, SCRATCH)
    last_tokens = np.cumsum(query_lens) - 1
    state_writes[last_tokens] = np.add(state_reads, MAX_NUM_SEQS)

    # Tokens that differ, and are small enough to be in the first rank's shard of any vocabulary.
    token_ids = [(37 * row + context_lens[0]) % 251 for row in range(num_tokens)]
    return Plan(
        token_ids,
        list(context_lens),
        list(query_lens),
        block_table,
        state_reads=state_reads,
        state_writes=state_writes.tolist(),
    )


def _run_eagerly(runner: Runner, plan: Plan) -> None:
    runner.run(plan, GraphKey(EAGER, BatchShape.covering([plan], MAX_DRAFTS)))


def _steps(sample: Sample, device: Device) -> None:
    runner = _runner(sample, device, num_blocks=56)
    _run_eagerly(runner, _plan([LONG_CONTEXT, 0, 300, 0], [1, 3, 20, 130]))  # a decode, prompts and a chunk
    _run_eagerly(runner, _plan([LONG_CONTEXT, *range(0, 5 * (MAX_NUM_SEQS - 1), 5)], [1] * MAX_NUM_SEQS))
    _run_eagerly(runner, _plan([LONG_CONTEXT, 120], [1 + MAX_DRAFTS] * 2))
    if tower := runner.model.vision:
        tower(tower.noise((10, 14)))


def _shared_blocks(sample: Sample, device: Device) -> None:
    """Run block tables with more entries than the cache has blocks. Some releases of CANN reject that."""
    runner = _runner(sample, device, num_blocks=0)
    for plan in (_plan([300, 0], [20, 40]), _plan([300] * MAX_NUM_SEQS, [1] * MAX_NUM_SEQS)):
        _run_eagerly(runner, replace(plan, block_table=np.full_like(plan.block_table, SCRATCH)))


def _many_requests(sample: Sample, device: Device) -> None:
    runner = _runner(sample, device, num_blocks=2 * MANY_REQUESTS, max_num_seqs=MANY_REQUESTS)
    _run_eagerly(runner, _plan(range(20, 20 + MANY_REQUESTS), [1] * MANY_REQUESTS))


def _long_contexts(sample: Sample, device: Device) -> None:
    """Run a few long requests, for which attention splits each request's keys over the cores."""
    runner = _runner(sample, device, num_blocks=40)
    _run_eagerly(runner, _plan([2048], [1]))
    _run_eagerly(runner, _plan([2048, 2200], [1, 3]))


def _nan_row(sample: Sample, device: Device) -> list[Finding]:
    """Check that a NaN stays in its own request's row, and does not change the other rows."""
    runner = _runner(sample, device, num_blocks=8)
    plans = [_plan([130, 7, 40], [1, 1, 1]), _plan([130, 7, 40], [1, 5, 20])]
    keys = [GraphKey(EAGER, BatchShape.covering([plan], 0)) for plan in plans]
    clean = [_hidden_states(runner, plan, key) for plan, key in zip(plans, keys, strict=True)]

    runner.model.embed.table[plans[0].token_ids[0]] = torch.nan  # only the first row has this token
    findings = []
    for plan, key, expected in zip(plans, keys, clean, strict=True):
        hidden = _hidden_states(runner, plan, key)
        findings.append(Finding.measured("the other rows", difference(hidden[1:], expected[1:])))
        findings.append(Finding("the row itself", "fail" if hidden[0].isfinite().all() else "pass", 0.0))
    return findings


def _drafted_states(sample: Sample, device: Device) -> None:
    """Save a state for each token. Each request starts from a state after a different number of drafts."""
    length = limits.MAX_RECURRENT_TOKENS
    slots = list(range(ZERO_STATE + 1, ZERO_STATE + 1 + 2 * length))
    plan = replace(_plan([9, 40], [length] * 2), state_reads=[slots[2], slots[length]], state_writes=slots)
    _run_eagerly(_runner(sample, device, num_blocks=2), plan)


def _sampling(vocab_size: int, device: Device) -> None:
    for top_ks, top_p in (((1, 50, limits.MAX_TOP_K), 0.9), ((0, 0, 0), 0.8), ((2, 20, 200), 1.0)):
        samples = SamplingBatch([(0.7, top_k, top_p, 0.0) for top_k in top_ks])
        Sampler(device, ()).sample(device.place(2 * torch.randn(3, vocab_size)), samples)


def _graphs(sample: Sample, device: Device) -> list[Finding]:
    """Replay each graph twice with a padded batch. The lengths differ from the capture's, and each other."""
    if not device.graphs:
        return []
    runner = _runner(sample, device, num_blocks=8)
    findings = []
    for mode, batch, query_lens in _GRAPH_CASES:
        check = f"{mode} graph, {batch}"
        plans = [_plan([130, 7, 0], query_lens), _plan([3, 260, 40], query_lens[::-1])]
        shape = BatchShape.covering(plans, 0)
        runner.graphs.mode = mode
        keys = runner.graphs.wanted_keys()
        keys = [key for key in keys if key.mode == mode and key.shape.is_uniform == shape.is_uniform]
        if not keys:  # the model has no such graph
            continue
        try:
            runner.graphs.capture(keys[-1:])
            key = runner.graphs.choose(shape)
            for plan in plans:
                replayed = _hidden_states(runner, plan, key)
                eager = _hidden_states(runner, plan, key._replace(mode=EAGER))
                findings.append(Finding.measured(check, difference(replayed, eager), "against eager"))
        except CannotCapture as reason:
            logger.warning("%s is left out, as the engine would leave it out: %s", check, reason)
        except Exception as failure:
            findings.append(Finding.raised(check, failure))
    return findings


def _draft_graph(sample: Sample, device: Device) -> list[Finding]:
    """Check a graph of several passes with different lengths, like a draft head's. The first verifies."""
    if not device.graphs:
        return []
    runner = _runner(sample, device, num_blocks=8)
    query_lens = (3, 1, 1)
    # A large batch, because `Device.prepare_update` converts only long lists.
    keys = [GraphKey(FULL, BatchShape.uniform(MAX_NUM_SEQS, query_len)) for query_len in query_lens]

    def upload(plans: list[Plan]) -> list[Batch]:
        for plan in plans:  # the passes share one block table
            plan.block_table = plans[-1].block_table
        runner.inputs.upload(plans[-1], keys[-1])
        return runner.inputs.upload_passes(plans, keys)

    def forward(*batches: Batch) -> Outputs:
        return {
            f"pass {index}": runner.graphs.forward(batch)["hidden"] for index, batch in enumerate(batches)
        }

    try:
        padding = upload([Plan.empty()] * len(keys))
        graph = FullGraph(GraphPool(device), forward, padding, runner.cached_layers)
    except CannotCapture as reason:
        logger.warning("draft graphs are left out, as the engine would leave them out: %s", reason)
        return []

    findings = []
    for context_lens in ([130, 7, 0], [3, 260, 40]):
        plans = []
        for query_len in query_lens:
            plans.append(_plan(context_lens, [query_len] * len(context_lens)))
            context_lens = [length + query_len for length in context_lens]
        batches = upload(plans)
        replayed = [x.to("cpu", copy=True) for x in graph.replay(*batches).values()]
        for plan, ours, eager in zip(plans, replayed, forward(*batches).values(), strict=True):
            rows = slice(len(plan.token_ids))
            error = difference(ours[rows], eager[rows].cpu())
            findings.append(Finding.measured("full graph, drafts", error, "against eager"))
    return findings


def _hidden_states(runner: Runner, plan: Plan, key: GraphKey) -> Tensor:
    _, outputs = runner.run(plan, key)
    return outputs["hidden"][: len(plan.token_ids)].to("cpu", copy=True)


def _quantized(
    shape: tuple[int, int], scheme: str, group_size: int, num_experts: int, device: Device
) -> None:
    """Run one quantised linear layer, or one layer of experts."""
    n, k = shape

    def random_matrix() -> quant.Matrix:
        bound = 8 if scheme in quant.INT4_SCHEMES else 128
        scale = (1 + torch.rand(n, k // (group_size or k))) / bound / k**0.5
        weight = torch.randint(-bound, bound, shape, dtype=torch.int8)
        offset = torch.randint(-3, 4, scale.shape).float() if scheme in (W8A16, W4A16) else None
        return quant.Matrix(scheme, scheme, weight, scale=scale, offset=offset)

    x = device.place(torch.randn(150, k), device.dtype)
    if num_experts:  # some rows belong to no expert, as under expert parallelism
        stack = quant.Stack(num_experts, device)
        for _ in range(num_experts):
            stack.add(random_matrix())
        quant.Grouped(stack)(x[:64], device.place(torch.tensor([9, 0, 40][:num_experts])))
        return

    matrix = replace(random_matrix(), bias=torch.randn(n))
    if scheme == STATIC:
        matrix.bias = torch.randint(-(2**15), 2**15, [n])
        matrix.input_range = (0.03, 5)
    layer = quant.make_linear(matrix, device)
    for rows in (x[:1], x):
        layer(rows)
        if isinstance(layer, quant.StaticLinear):  # quantisation tools give the norm before it a bias
            norm = RMSNorm(Weights(DummyCheckpoint(device), device, Parallel()) / "norm", k, eps=1e-6)
            norm.bias = device.place(torch.randn(k), device.dtype)
            StaticQuantNorm(norm, layer, device).add(rows, rows.flip(1))
