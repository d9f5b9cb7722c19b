"""Graphs: which batches have one, and how they are captured and replayed."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from nano_npu.attention import CachedLayer
from nano_npu.batch import Batch
from nano_npu.config import EngineConfig
from nano_npu.device import Device
from nano_npu.plan import BatchShape, Capacity

DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, 513, 32))  # requests
PREFILL_SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512)  # tokens

Outputs = dict[str, Tensor]
Forward = Callable[..., Outputs]  # takes one batch, or one for each pass of a draft head


class GraphKey(NamedTuple):
    mode: str  # "eager", "piecewise" or "full"
    shape: BatchShape  # padded

    @property
    def graph(self) -> "GraphKey":
        """The graph that serves it. Pieces know nothing of requests, so only the tokens count."""
        return (
            GraphKey(self.mode, BatchShape(self.shape.num_tokens, 1, 0)) if self.mode == "piecewise" else self
        )


class Dispatcher:
    """The one place that knows which graphs exist. It returns no other, and eager always works."""

    def __init__(
        self, config: EngineConfig, capacity: Capacity, captures_mixed: bool, max_piecewise: int
    ) -> None:
        mode, self.max_num_seqs = config.graph_mode, capacity.max_num_seqs
        decodes = [
            BatchShape(size * query_len, size, query_len)
            for query_len in {1, 1 + config.num_drafts}
            for size in _sizes(
                config.graph_bs_decode,
                DECODE_SIZES,
                min(self.max_num_seqs, capacity.max_num_tokens // query_len),
            )
        ]
        tokens = _sizes(config.graph_bs_prefill, PREFILL_SIZES, capacity.max_num_tokens)
        self.notes: list[str] = []  # where it differs from what was asked
        if mode == "full" and not captures_mixed:
            self.notes.append(
                "this model's attention cannot capture mixed batches whole, so they run piecewise"
            )
            mode = "full_and_piecewise"

        self.graphs: list[GraphKey] = []  # the first that fits a batch is the best
        if mode.startswith("full"):
            self.graphs += [GraphKey("full", shape) for shape in sorted(decodes)]
        if mode == "full":  # with a request to spare, for the padding
            self.graphs += [
                GraphKey("full", BatchShape(size, min(size, self.max_num_seqs) + 1, 0)) for size in tokens
            ]
        if mode == "piecewise":
            tokens = sorted({*tokens, *(shape.num_tokens for shape in decodes)})
        if mode.endswith("piecewise"):
            if len(tokens) > max_piecewise:
                self.notes.append(
                    f"a card has streams for {max_piecewise} of the {len(tokens)} piecewise sizes"
                )
            self.graphs += [
                GraphKey("piecewise", BatchShape(size, 1, 0)) for size in _thinned(tokens, max_piecewise)
            ]

    def __call__(self, shape: BatchShape) -> GraphKey:
        for choice in () if shape.has_images else self.graphs:  # pictures are pasted in by the host
            size, _, query_len, _ = choice.shape
            if size < shape.num_tokens or query_len not in (0, shape.query_len):
                continue
            if choice.mode == "full":
                return choice
            # Attention runs eagerly, and faster on a batch that stays uniform.
            if (
                shape.query_len
                and size % shape.query_len == 0
                and size // shape.query_len <= self.max_num_seqs
            ):
                return GraphKey("piecewise", BatchShape(size, size // shape.query_len, shape.query_len))
            return GraphKey("piecewise", BatchShape(size, shape.num_requests, 0))
        return GraphKey("eager", shape)


def _sizes(given: Sequence[int] | None, default: Sequence[int], largest: int) -> list[int]:
    return sorted({min(size, largest) for size in (default if given is None else given)} - {0})


def _thinned(sizes: list[int], count: int) -> list[int]:
    """At most `count` sizes, evenly spread, with the largest among them."""
    if len(sizes) <= count:
        return sizes
    return [sizes[(index + 1) * len(sizes) // count - 1] for index in range(count)]


class GraphPool:
    """What all graphs share: their memory, the buffers that values leave them by, and the fence."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.handle = device.runtime.graph_pool_handle()
        self.fence = device.runtime.Event()
        self.buffers: dict[Any, Tensor] = {}

    def keep(self, name: Any, x: Tensor) -> Tensor:
        """Copy `x` out of the pool, so that the next graph can reuse all of that."""
        key = (name, x.shape[1:], x.dtype)
        if key not in self.buffers or len(self.buffers[key]) < len(x):  # in the largest size's warm-up
            self.buffers[key] = x.new_empty(x.shape)
        return self.buffers[key][: len(x)].copy_(x)

    def run(self, forward: Forward, batches: Sequence[Batch]) -> Outputs:
        return {name: self.keep(name, x) for name, x in forward(*batches).items()}

    def warm_up(self, forward: Forward, batches: Sequence[Batch]) -> None:
        """Kernels and communicators are set up on first use, which no graph can hold."""
        with self.device.warm_up():
            self.run(forward, batches)


class FullGraph:
    """A whole forward pass, attention included."""

    def __init__(
        self, pool: GraphPool, forward: Forward, batches: Sequence[Batch], layers: Iterable[CachedLayer]
    ) -> None:
        self.pool, self.graph = pool, pool.device.runtime.NPUGraph()
        # The layers of a model all take the same lengths, so one speaks for the rest.
        self.attention = next((layer for layer in layers if layer.host_lengths(batches[0])), None)
        pool.warm_up(forward, batches)
        with pool.device.capture(self.graph, pool.handle, updatable=self.attention is not None):
            self.outputs = pool.run(forward, batches)

    def replay(self, *batches: Batch) -> Outputs:
        if self.attention is None:
            self.graph.replay()
            return self.outputs
        lengths = [self.attention.host_lengths(batch) for batch in batches]
        # An update patches the graph in place, so the replay before this one must be over.
        self.pool.fence.synchronize()
        # The replay stops before each attention call until that call has its update. So it goes first, and
        # the device runs the early layers while the host patches the late ones. A sync in between would hang.
        self.graph.replay()
        self.graph.update(cpu_update_input=lengths)
        self.pool.fence.record()
        return self.outputs


class PiecewiseGraph:
    """A graph for each stretch between two attention calls. Those run eagerly, on shared buffers."""

    def __init__(self, pool: GraphPool, forward: Forward, batch: Batch) -> None:
        self.graphs: list[Any] = []
        self.calls: list[tuple[Callable[..., Tensor], list[Tensor], Tensor]] = []
        capture = ExitStack()

        def begin_piece() -> None:
            self.graphs.append(pool.device.runtime.NPUGraph())
            capture.enter_context(pool.device.capture(self.graphs[-1], pool.handle, updatable=False))

        def split(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
            inputs = [pool.keep(index, x) for index, x in enumerate(tensors)]
            capture.close()
            output = pool.keep("attention", function(batch, *inputs))
            if self.graphs:  # not the warm-up
                self.calls.append((function, inputs, output))
                begin_piece()
            return output

        batch.split = split
        pool.warm_up(forward, [batch])
        with capture:
            begin_piece()
            self.outputs = pool.run(forward, [batch])
        batch.split = None

    def replay(self, batch: Batch) -> Outputs:
        for graph, (function, inputs, output) in zip(self.graphs, self.calls, strict=False):
            graph.replay()
            output.copy_(function(batch, *inputs))
        self.graphs[-1].replay()
        return self.outputs
