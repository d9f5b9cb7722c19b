"""Graph capture and replay, as with CUDA graphs.

A graph records the kernel launches of a forward pass for one batch size. A replay runs none of the model's
Python code. A *full* graph holds the whole pass. A *piecewise* graph is split at each attention call, and
attention runs eagerly. On a first reading, follow the eager branch of `GraphRunner.run`.

A batch is *uniform* if all its requests have the same number of rows: one, or one and their draft tokens. Any
other batch, such as one with a prefill, is *mixed*.

This file decides:

- Which graphs are captured: `graph_keys`.
- Which graph a batch gets: the smallest that holds it, and a full graph before a piecewise one. A batch that
  fits no graph, or that has images, runs eagerly. See `choose_graph`.
- What happens if a capture fails: `GraphRunner.capture_all`.
- In which order a graph is replayed and updated: `FullGraph.replay`.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from nano_npu.attention import CachedLayer
from nano_npu.batch import Batch, InputBuffer
from nano_npu.config import EngineConfig, EngineError
from nano_npu.device import CannotCapture, Device
from nano_npu.kv_cache import ZERO_STATE, Capacity
from nano_npu.models.loader import LoadedModel
from nano_npu.plan import EAGER, FULL, PIECEWISE, BatchShape, GraphKey, Plan

logger = logging.getLogger(__name__)

GRAPH_KINDS = {  # graph_mode: how a uniform batch runs, and how a mixed batch does
    "none": (EAGER, EAGER),
    "piecewise": (PIECEWISE, PIECEWISE),
    "full_decode_only": (FULL, EAGER),
    "full_and_piecewise": (FULL, PIECEWISE),
    "full": (FULL, FULL),
}
DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, 513, 32))  # requests
PREFILL_SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512)  # tokens

_MAX_REPLAY_ERROR = 0.05  # relative; the same kernels should differ by rounding alone

Outputs = dict[str, Tensor]
Forward = Callable[..., Outputs]  # takes one batch, or one for each pass of a draft head


class GraphRunner:
    """Runs `forward` on a batch with the best captured graph, or eagerly if no graph fits."""

    def __init__(
        self,
        config: EngineConfig,
        capacity: Capacity,
        loaded: LoadedModel,
        inputs: InputBuffer,
        forward: Forward,
    ) -> None:
        self.config = config
        self.capacity = capacity
        self.loaded = loaded
        self.inputs = inputs
        self.forward = forward
        self.recurrent_layers = [layer for layer in loaded.layers if layer.state_shapes]
        self.mode = config.graph_mode if loaded.device.graphs else "none"
        self.graphs: dict[GraphKey, FullGraph | PiecewiseGraph] = {}  # the best come first

    # In a step

    def choose(self, shape: BatchShape) -> GraphKey:
        return choose_graph(shape, self.graphs, self.capacity.max_num_seqs)

    def run(self, key: GraphKey, batch: Batch) -> Outputs:
        for layer in self.recurrent_layers:
            layer.before_step(batch)
        if key.mode == EAGER:
            return self.forward(batch)
        if key.mode == PIECEWISE:
            key = _piecewise_key(key.shape.num_tokens)
        return self.graphs[key].replay(batch)

    # At start-up

    def wanted_keys(self) -> list[GraphKey]:
        layers = self.loaded.layers
        captures_mixed = all(layer.captures_mixed for layer in layers)
        num_communicators = self.loaded.parallel.num_communicators
        max_piecewise = self.loaded.device.max_piecewise_sizes(len(layers) + 1, num_communicators)
        return graph_keys(self.mode, self.config, self.capacity, captures_mixed, max_piecewise)

    def capture_all(self, only_largest: bool = False) -> None:
        """Capture the graphs of the current mode.

        If a call cannot be captured, fall back to a simpler mode.
        """
        keys = self.wanted_keys()
        try:
            self.capture(_last_of_each_kind(keys) if only_largest else keys, show_progress=not only_largest)
        except CannotCapture as error:
            self.mode = "none" if self.mode == "piecewise" else "piecewise"
            logger.warning("%s, so graph_mode steps down to %s", error, self.mode)
            self.capture_all(only_largest)

    def capture(self, keys: Sequence[GraphKey], show_progress: bool = False) -> None:
        """Replace the graphs with those for `keys`.

        Each is captured on a batch that has only padding rows.
        """
        self.graphs = {}
        if not keys:
            return
        pool = GraphPool(self.loaded.device)
        captured: dict[GraphKey, FullGraph | PiecewiseGraph] = {}
        # Capture the largest graph first, so that the others can reuse its memory.
        largest_first = sorted(keys, key=lambda key: -key.shape.num_tokens)
        is_shown = show_progress and self.loaded.parallel.world.rank == 0
        for key in tqdm(largest_first, "Capturing graphs", unit="graph", disable=not is_shown):
            batch = self.inputs.upload(Plan.empty(), key)
            if key.mode == FULL:
                captured[key] = FullGraph(pool, self.forward, [batch], self.loaded.layers)
            else:
                captured[key] = PiecewiseGraph(pool, self.forward, batch)
        self.graphs = {key: captured[key] for key in keys}

    def check(self) -> None:
        """Compare the smallest graph of each kind with eager execution.

        A graph whose update has no effect gives wrong results without raising an error.
        """
        for key in _last_of_each_kind(list(reversed(self.graphs))):
            if self.loaded.parallel.world.any(self._differs_from_eager(key)):
                raise EngineError(
                    f"a replayed graph ({key.mode}, {key.shape.num_tokens} tokens) does not match eager "
                    "execution; serve with graph_mode='none' (--enforce-eager), and find the cause with "
                    "`nano-npu bench check`"
                )

    def _differs_from_eager(self, key: GraphKey) -> bool:
        """Run one request both ways. It has a few tokens in the cache, because the capture had none."""
        query_len = max(key.shape.query_len, 1)
        context_len = min(7, self.capacity.max_model_len - query_len, self.capacity.max_num_tokens)
        if context_len < 1:
            return False
        num_blocks = -(-(context_len + query_len) // self.config.block_size)
        block_table = 1 + np.arange(num_blocks)[None]
        vocab_size = self.loaded.model.config.vocab_size

        def hidden_states(key: GraphKey, start: int, count: int) -> Tensor:
            token_ids = [37 * (position + 1) % vocab_size for position in range(start, start + count)]
            plan = Plan(token_ids, [start], [count], block_table)
            plan.state_reads = [ZERO_STATE]
            plan.state_writes = [ZERO_STATE + 1] * count  # not the scratch slot, which padding changes
            batch = self.inputs.upload(plan, key)
            hidden = self.run(key, batch)["hidden"][:count]
            # NaN from a broken model fails its requests later, not this check.
            return hidden.float().nan_to_num()

        hidden_states(GraphKey(EAGER, BatchShape.mixed(context_len, 1)), 0, context_len)
        eager = hidden_states(GraphKey(EAGER, key.shape), context_len, query_len)
        replayed = hidden_states(key, context_len, query_len)
        return bool((eager - replayed).square().sum() > _MAX_REPLAY_ERROR**2 * eager.square().sum())


# The two kinds of graph


class GraphPool:
    """What all graphs share: a memory pool, the buffers for their outputs, and a fence (a device event)."""

    def __init__(self, device: Device) -> None:
        assert device.graphs
        self.device = device
        self.new_graph = device.graphs.NPUGraph
        self.handle = device.graphs.graph_pool_handle()
        self.fence = device.new_event()
        self.buffers: dict[Any, Tensor] = {}

    def keep(self, name: Any, x: Tensor) -> Tensor:
        """Copy `x` to a buffer outside the pool, so that the next graph can reuse the whole pool."""
        key = (name, x.shape[1:], x.dtype)
        # Happens in the largest size's warm-up.
        if key not in self.buffers or len(self.buffers[key]) < len(x):
            self.buffers[key] = x.new_empty(x.shape)
        return self.buffers[key][: len(x)].copy_(x)

    def run(self, forward: Forward, batches: Sequence[Batch]) -> Outputs:
        for batch in batches:
            batch.shared.clear()  # the capture must recompute what the warm-up cached here
        return {name: self.keep(name, x) for name, x in forward(*batches).items()}


class FullGraph:
    """A graph of a whole forward pass.

    Attention's lengths are host values, so each replay must update them. `layers` attend to the batches from
    `first_attending` on.
    """

    def __init__(
        self,
        pool: GraphPool,
        forward: Forward,
        batches: Sequence[Batch],
        layers: Sequence[CachedLayer],
        first_attending: int = 0,
    ) -> None:
        self.pool = pool
        self.first_attending = first_attending
        self.graph = pool.new_graph()
        self.layers_to_update = [layer for layer in layers if layer.host_lengths(batches[0])]
        # Kernels and communicators initialise on first use, which a graph cannot record.
        with pool.device.warm_up():
            pool.run(forward, batches)
        with pool.device.capture(self.graph, pool.handle, updatable=bool(self.layers_to_update)):
            self.outputs = pool.run(forward, batches)

    def replay(self, *batches: Batch) -> Outputs:
        if not self.layers_to_update:
            self.graph.replay()
            return self.outputs
        lengths = [
            layer.host_lengths(batch)
            for batch in batches[self.first_attending :]
            for layer in self.layers_to_update
        ]
        if len(self.layers_to_update) > 1:  # for a single layer, preparing would only delay the replay
            lengths = self.pool.device.prepare_update(lengths)
        # An update changes the graph in place, so the previous replay must have finished.
        self.pool.device.wait(self.pool.fence)
        # The replay waits before each attention call until that call has been updated. So start the replay
        # first: the device runs the early layers while the host updates the late ones. Synchronising between
        # these two lines would hang.
        try:
            self.graph.replay()
            self.graph.update(cpu_update_input=lengths)
        except BaseException:  # such as from a signal handler
            # Without its update, the device would wait forever.
            with suppress(RuntimeError):
                self.graph.update(cpu_update_input=lengths)
            raise
        self.pool.fence.record()
        return self.outputs


class _EagerCall(NamedTuple):
    """A call that runs eagerly between two pieces.

    Its tensors are pool buffers that the pieces write and read.
    """

    function: Callable[..., Tensor]
    inputs: list[Tensor]
    output: Tensor


class PiecewiseGraph:
    """A sequence of graphs: one for each part of the forward pass between two attention calls."""

    def __init__(self, pool: GraphPool, forward: Forward, batch: Batch) -> None:
        self.pieces: list[Any] = []

        def capture_piece() -> AbstractContextManager[Any]:
            self.pieces.append(pool.new_graph())
            return pool.device.capture(self.pieces[-1], pool.handle, updatable=False)

        _run_in_pieces(pool, forward, batch, around_piece=pool.device.warm_up)
        self.outputs, self.calls = _run_in_pieces(pool, forward, batch, around_piece=capture_piece)

    def replay(self, batch: Batch) -> Outputs:
        for piece, call in zip(self.pieces, self.calls, strict=False):
            piece.replay()
            call.output.copy_(call.function(batch, *call.inputs))
        self.pieces[-1].replay()
        return self.outputs


def _run_in_pieces(
    pool: GraphPool, forward: Forward, batch: Batch, around_piece: Callable[[], AbstractContextManager[Any]]
) -> tuple[Outputs, list[_EagerCall]]:
    """Run `forward` inside the context `around_piece`, except during each `Batch.between_graphs` call."""
    calls = []
    piece = ExitStack()

    def split(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        inputs = [pool.keep(index, x) for index, x in enumerate(tensors)]
        piece.close()
        output = pool.keep("attention", function(batch, *inputs))
        calls.append(_EagerCall(function, inputs, output))
        piece.enter_context(around_piece())
        return output

    batch.split = split
    with piece:
        piece.enter_context(around_piece())
        outputs = pool.run(forward, [batch])
    batch.split = None
    return outputs, calls


# Which graphs there are, and which one a batch gets


def graph_keys(
    mode: str, config: EngineConfig, capacity: Capacity, captures_mixed: bool, max_piecewise: int | None
) -> list[GraphKey]:
    """List the graphs of a mode, ordered so that the first graph that holds a batch is the best for it."""
    for_uniform, for_mixed = GRAPH_KINDS[mode]
    if for_mixed == FULL and not captures_mixed:
        logger.info("this model's attention cannot be in a full graph of a mixed batch; those run piecewise")
        for_mixed = PIECEWISE

    uniform_shapes = []
    for query_len in {1, 1 + config.num_drafts}:
        max_requests = min(capacity.max_num_seqs, capacity.max_num_tokens // query_len)
        sizes = _sizes(config.graph_bs_decode, DECODE_SIZES, max_requests)
        uniform_shapes += [BatchShape.uniform(size, query_len) for size in sizes]
    token_sizes = _sizes(config.graph_bs_prefill, PREFILL_SIZES, capacity.max_num_tokens)

    keys = []
    if for_uniform == FULL:
        keys += [GraphKey(FULL, shape) for shape in sorted(uniform_shapes)]
    if for_mixed == FULL:
        for size in token_sizes:
            num_requests = min(size, capacity.max_num_seqs) + 1  # the padding rows form one more request
            keys.append(GraphKey(FULL, BatchShape.mixed(size, num_requests)))
    if for_mixed == PIECEWISE:
        if for_uniform == PIECEWISE:
            token_sizes = sorted({*token_sizes, *(shape.num_tokens for shape in uniform_shapes)})
        keys += map(_piecewise_key, _evenly_spread(token_sizes, max_piecewise))
    return keys


def choose_graph(shape: BatchShape, keys: Iterable[GraphKey], max_num_seqs: int) -> GraphKey:
    """Return the first graph that holds a batch of this shape, or an eager key if there is none."""
    if shape.has_images:  # Python code inserts the image features, and a replay would skip it
        return GraphKey(EAGER, shape)
    for key in keys:
        if key.shape.num_tokens < shape.num_tokens:
            continue
        if key.shape.is_uniform and key.shape.query_len != shape.query_len:
            continue
        if key.mode == FULL:
            return key
        return GraphKey(PIECEWISE, _padded(shape, key.shape.num_tokens, max_num_seqs))
    return GraphKey(EAGER, shape)


def _padded(shape: BatchShape, num_tokens: int, max_num_seqs: int) -> BatchShape:
    """Pad a shape to `num_tokens`. Keep it uniform if possible, because eager attention is then faster."""
    if shape.is_uniform:
        num_requests, remainder = divmod(num_tokens, shape.query_len)
        if remainder == 0 and num_requests <= max_num_seqs:
            return BatchShape.uniform(num_requests, shape.query_len)
    return BatchShape.mixed(num_tokens, shape.num_requests)


def _piecewise_key(num_tokens: int) -> GraphKey:
    """Return a piecewise graph's key. Pieces do not depend on requests, so only the token count matters."""
    return GraphKey(PIECEWISE, BatchShape.mixed(num_tokens, 1))


def _sizes(given: Sequence[int] | None, default: Sequence[int], largest: int) -> list[int]:
    sizes = default if given is None else given
    return sorted({min(size, largest) for size in sizes} - {0})


def _evenly_spread(sizes: list[int], count: int | None) -> list[int]:
    """Keep at most `count` of the sizes, evenly spread and including the largest."""
    if count is None or len(sizes) <= count:
        return sizes
    logger.info("the device has streams for %d of the %d piecewise sizes", count, len(sizes))
    return [sizes[(index + 1) * len(sizes) // count - 1] for index in range(count)]


def _last_of_each_kind(keys: Sequence[GraphKey]) -> list[GraphKey]:
    """Return the last key for each mode and query length."""
    by_kind = {(key.mode, key.shape.query_len): key for key in keys}
    return list(by_kind.values())
