"""From a loaded model to a runner that is ready: size the cache, capture the graphs, and check them."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from nano_npu.config import EngineError
from nano_npu.device import GIB, limits
from nano_npu.graph_runner import GraphKey
from nano_npu.plan import BatchShape, Capacity, Plan, SamplingBatch
from nano_npu.runner import Runner

logger = logging.getLogger(__name__)

_MAX_REPLAY_ERROR = 0.05  # relative; the same kernels should differ by rounding alone


@torch.inference_mode()
def prepare(runner: Runner) -> None:
    capacity = size_cache(runner)
    runner.resize(capacity)
    logger.info(
        "cache: %d blocks of %d tokens, %.2f GiB; max_model_len %d; a step takes %d requests and %d tokens",
        *(capacity.num_blocks, runner.config.block_size, runner.memory.size_of(capacity) / GIB),
        *(capacity.max_model_len, capacity.max_num_seqs, capacity.max_num_tokens),
    )
    for note in runner.dispatcher.notes:
        logger.info(note)
    graphs = runner.dispatcher.graphs
    _capture(runner, graphs, show_progress=runner.parallel.world.rank == 0)
    for choice in _one_of_each_kind(graphs[::-1]):
        _check_replay(runner, choice)


def size_cache(runner: Runner) -> Capacity:
    """What fits beside the weights, the graphs and the largest step, on the rank that has least room."""
    config, wanted = runner.config, runner.capacity

    def find_budget(asked: int) -> int:
        largest_step = (lambda: None) if config.num_blocks else (lambda: profile_run(runner, wanted))
        budget = runner.device.cache_budget(config.gpu_memory_utilization, asked, largest_step)
        return runner.parallel.world.smallest(budget)

    capacity = runner.memory.fit(wanted, find_budget)
    runner.resize(wanted)  # lets go of the rehearsal's graphs before the real cache is made
    runner.device.release_memory()
    return capacity


def profile_run(runner: Runner, wanted: Capacity) -> Any:
    """Take as much memory as serving ever will, apart from the cache. All of it runs on the scratch block."""
    runner.resize(wanted)
    _capture(runner, _one_of_each_kind(runner.dispatcher.graphs), show_progress=False)
    held = runner.encoder and runner.encoder.profile_run()

    # A full step, with some context cached, and the most draws with the dearest options.
    max_len, _, budget, *_ = wanted
    lengths = [min(max_len, budget - start) for start in range(0, budget, max_len)]
    starts = [min(max_len - length, budget) for length in lengths]
    table = np.zeros((len(lengths), runner.inputs.full_width), np.int32)
    rows = list(range(min(wanted.max_num_seqs * (1 + runner.config.num_drafts), budget)))
    draws = SamplingBatch([(1.0, 0, 0.9, 0.1)] * len(rows), num_logprobs=dict.fromkeys(rows, 1))
    plan = Plan([0] * budget, starts, lengths, table, rows, draws)
    runner.sample(plan, *runner.run(plan, GraphKey("eager", BatchShape(budget, len(lengths), 0))))
    return held


def _one_of_each_kind(graphs: Sequence[GraphKey]) -> list[GraphKey]:
    """The last of each."""
    return list({(choice.mode, choice.shape.query_len): choice for choice in graphs}.values())


def _capture(runner: Runner, graphs: Sequence[GraphKey], show_progress: bool) -> None:
    # Largest first, so that the rest fit in the memory that it took.
    ordered = sorted(graphs, key=lambda choice: -choice.shape.num_tokens)
    try:
        for choice in tqdm(ordered, "Capturing graphs", unit="graph", disable=not (show_progress and graphs)):
            runner.capture(choice)
    except RuntimeError as error:
        if not limits.is_out_of_streams(error):
            raise
        raise EngineError(
            "the card ran out of streams for graphs; list fewer sizes in graph_bs_decode and "
            "graph_bs_prefill, or use graph_mode='full_decode_only'"
        ) from error


def _check_replay(runner: Runner, choice: GraphKey) -> None:
    """A graph that misses its update raises nothing, so compare one with eager, at lengths new to it."""
    capacity, vocab_size = runner.capacity, runner.model.config.vocab_size
    length = choice.shape.query_len or 1
    context = min(7, capacity.max_model_len - length, capacity.max_num_tokens)
    if context < 1:
        return
    table = 1 + np.arange(-(-(context + length) // runner.config.block_size))[None]

    def hidden(start: int, count: int, choice: GraphKey) -> torch.Tensor:
        token_ids = [37 * (position + 1) % vocab_size for position in range(start, start + count)]
        _, outputs = runner.run(Plan(token_ids, [start], [count], table), choice)
        return outputs["hidden"][:count].float().nan_to_num()  # a broken model fails its requests instead

    hidden(0, context, GraphKey("eager", BatchShape(context, 1, 0)))
    eager, replayed = (hidden(context, length, own) for own in (choice._replace(mode="eager"), choice))
    differs = (eager - replayed).square().sum() > _MAX_REPLAY_ERROR**2 * eager.square().sum()
    if runner.parallel.world.smallest(-int(differs)):
        raise EngineError(
            f"a replayed graph ({choice.mode}, {choice.shape.num_tokens} tokens) does not match eager "
            "execution; serve with graph_mode='none' (--enforce-eager), and find the cause with "
            "`nano-npu bench check`"
        )
