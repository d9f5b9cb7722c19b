"""Reading the experts of one MoE layer, which are stored one by one or stacked in two tensors."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from nano_npu.checkpoint.base import Shard, Weights
from nano_npu.checkpoint.matrices import read_matrix
from nano_npu.quant import FLOAT, Matrix, Stack, fuse, quantize


class ExpertNames(NamedTuple):
    """What a family calls the three layers of an expert."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class ExpertSizes(NamedTuple):
    """The sizes of the whole layer, before it is sharded over ranks."""

    num_experts: int
    hidden_size: int
    width: int


class ExpertMatrices(NamedTuple):
    """This rank's shard of one expert."""

    gate_up: list[Matrix]  # fused into one, unless the two are quantised differently
    down: Matrix
    copies: int = 1  # in a dry run, one expert stands for several

    @property
    def kind(self) -> list[object]:
        """A key that is equal for experts that can share one operator call."""
        return [matrix.kind for matrix in (*self.gate_up, self.down)]


class ExpertStacks(NamedTuple):
    """Consecutive experts of one kind."""

    ids: range
    gate_up: list[Stack]
    down: Stack


def read_experts(
    weights: Weights, sizes: ExpertSizes, names: ExpertNames, local_ids: range, local_width: slice
) -> Iterator[ExpertStacks]:
    """Read the slice `local_width` of each expert in `local_ids`. Each is stacked before the next is read."""
    weights.skip_each(*(str(id) for id in range(sizes.num_experts) if id not in local_ids))
    experts = _read_each(weights, sizes, names, local_ids, local_width)
    start = local_ids.start
    for _, run in groupby(experts, key=lambda expert: expert.kind):
        stacks: list[Stack] = []
        for expert in run:
            matrices = [*expert.gate_up, expert.down]
            if not stacks:  # reserve room for all remaining experts, since most runs include them all
                stacks = [Stack(local_ids.stop - start, weights.device) for _ in matrices]
            for stack, matrix in zip(stacks, matrices, strict=True):
                stack.add(matrix, expert.copies)
        *gate_up, down = stacks
        yield ExpertStacks(range(start, start + down.count), gate_up, down)
        start += down.count


def _read_each(
    weights: Weights, sizes: ExpertSizes, names: ExpertNames, local_ids: range, local_width: slice
) -> Iterator[ExpertMatrices]:
    def read(id: int) -> ExpertMatrices:
        if weights.has("gate_up_proj"):
            return _read_stacked(weights, sizes, id, local_width)
        _, hidden_size, width = sizes
        shards = [
            Shard(weights / id / names.gate, (width, hidden_size), rows=local_width),
            Shard(weights / id / names.up, (width, hidden_size), rows=local_width),
            Shard(weights / id / names.down, (hidden_size, width), columns=local_width),
        ]
        # The grouped matmul has no fixed input scale.
        gate, up, down = (read_matrix(shard, static_inputs=False) for shard in shards)
        return ExpertMatrices(fuse([gate, up]), down)

    if weights.device.holds_values:
        yield from map(read, local_ids)
        return

    # A dry run needs only shapes. To save time, it reads one expert for each run with the same schemes.
    def schemes(id: int) -> list[str]:
        return [weights.checkpoint.format.declared_scheme(f"{weights.name}.{id}.{name}") for name in names]

    for _, run in groupby(local_ids, schemes):
        ids = list(run)
        yield read(ids[0])._replace(copies=len(ids))


def _read_stacked(weights: Weights, sizes: ExpertSizes, id: int, local_width: slice) -> ExpertMatrices:
    """Read one expert from two tensors that hold all experts.

    Some checkpoints store each matrix transposed.
    """
    num_experts, hidden_size, width = sizes
    shapes = {
        "gate_up_proj": (num_experts, 2 * width, hidden_size),
        "down_proj": (num_experts, hidden_size, width),
    }
    is_transposed = any((weights / name).shape != shape for name, shape in shapes.items())

    def read(name: str, rows: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        stored = weights / name
        _, n, k = shapes[name]
        shard = (
            Shard(stored, (k, n), columns, rows) if is_transposed else Shard(stored, (n, k), rows, columns)
        )
        weight = weights.checkpoint.format.read_stacked(shard.with_bounds(), num_experts, id)
        if is_transposed:
            weight = weight.T
        return quantize(Matrix(stored.name, FLOAT, weight), weights.quantization, weights.device)

    gate = read("gate_up_proj", rows=local_width)
    up = read("gate_up_proj", rows=slice(width + local_width.start, width + local_width.stop))
    down = read("down_proj", columns=local_width)
    return ExpertMatrices(fuse([gate, up]), down)
