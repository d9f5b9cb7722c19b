"""Reading the experts of one MoE layer, which are stored one by one or stacked in two tensors."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from nano_npu.checkpoint.base import Shard, Weights
from nano_npu.checkpoint.matrices import quantize_if_asked, read_matrix
from nano_npu.checkpoint.plain import check_is_float
from nano_npu.quant import FLOAT, Matrix, fuse


class ExpertNames(NamedTuple):
    """What a family calls the three layers of an expert."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class ExpertSizes(NamedTuple):
    """Of the whole layer, before it is split over ranks."""

    num_experts: int
    hidden_size: int
    width: int


class ExpertMatrices(NamedTuple):
    """This rank's shard of one expert."""

    id: int
    gate_up: list[Matrix]  # fused into one, unless the two are quantised differently
    down: Matrix

    @property
    def kind(self) -> list[object]:
        """Experts of one kind can share an operator call."""
        return [matrix.kind for matrix in (*self.gate_up, self.down)]


def read_experts(
    weights: Weights, sizes: ExpertSizes, names: ExpertNames, local_ids: range, local_width: slice
) -> Iterator[ExpertMatrices]:
    """The slice `local_width` of each expert in `local_ids`."""
    for id in range(sizes.num_experts):
        if id not in local_ids:
            (weights / id).skip()

    def read(id: int) -> ExpertMatrices:
        if weights.has("gate_up_proj"):
            return _read_stacked(weights, sizes, id, local_width)
        return _read_separate(weights, sizes, names, id, local_width)

    if weights.device.holds_values:
        yield from map(read, local_ids)
        return

    # A dry run needs shapes alone. To save time, it reads one expert for each run with the same schemes.
    def schemes(id: int) -> list[str]:
        return [weights.checkpoint.format.declared_scheme(f"{weights.name}.{id}.{name}") for name in names]

    for _, run in groupby(local_ids, schemes):
        ids = list(run)
        first = read(ids[0])
        yield from (first._replace(id=id) for id in ids)


def _read_separate(
    weights: Weights, sizes: ExpertSizes, names: ExpertNames, id: int, local_width: slice
) -> ExpertMatrices:
    expert = weights / id
    _, hidden_size, width = sizes
    shards = [
        Shard(expert / names.gate, (width, hidden_size), rows=local_width),
        Shard(expert / names.up, (width, hidden_size), rows=local_width),
        Shard(expert / names.down, (hidden_size, width), columns=local_width),
    ]
    # The grouped matmul has no fixed input scale.
    gate, up, down = (read_matrix(shard, static_inputs=False) for shard in shards)
    return ExpertMatrices(id, fuse([gate, up]), down)


def _read_stacked(weights: Weights, sizes: ExpertSizes, id: int, local_width: slice) -> ExpertMatrices:
    """From two float tensors that hold all the experts. Some checkpoints store each matrix transposed."""
    num_experts, hidden_size, width = sizes
    shapes = {
        "gate_up_proj": (num_experts, 2 * width, hidden_size),
        "down_proj": (num_experts, hidden_size, width),
    }
    is_transposed = any((weights / name).shape != shape for name, shape in shapes.items())

    def read(name: str, rows: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        stored = weights / name
        check_is_float(stored.name, stored)
        _, n, k = shapes[name]
        if is_transposed:
            weight = stored.read((num_experts, k, n), id, columns, rows).T
        else:
            weight = stored.read((num_experts, n, k), id, rows, columns)
        return quantize_if_asked(Matrix(stored.name, FLOAT, weight), weights)

    gate = read("gate_up_proj", rows=local_width)
    up = read("gate_up_proj", rows=slice(width + local_width.start, width + local_width.stop))
    down = read("down_proj", columns=local_width)
    return ExpertMatrices(id, fuse([gate, up]), down)
