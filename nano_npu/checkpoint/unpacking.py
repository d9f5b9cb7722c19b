"""What quantised formats have in common: integers packed into words, and scales for groups of inputs."""

from collections.abc import Sequence
from math import ceil, gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor

from nano_npu.checkpoint.base import Shard, Weights
from nano_npu.quant import W4A16, W8A16

WORD_BITS = 32
WEIGHT_ONLY = {4: W4A16, 8: W8A16}  # the schemes, by the bits of a weight
_GROUP_MULTIPLE = 32  # the operators' group sizes are multiples of this


def covering(wanted: slice, size: int) -> slice:
    """Return the runs of `size` values that cover `wanted`, which may start or end inside a run."""
    return slice(wanted.start // size, ceil(wanted.stop / size))


def spread(per_run: Tensor, axis: int, wanted: slice, size: int, step: int = 1) -> Tensor:
    """Expand one value for each `covering` run to one value for each `step` of the wanted values."""
    per_step = per_run.repeat_interleave(size // step, axis)
    return per_step.narrow(axis, wanted.start % size // step, (wanted.stop - wanted.start) // step)


class Packing(NamedTuple):
    """How a matrix's integers are packed into words. Each is stored unsigned, with half its range added."""

    bits: int
    axis: int  # along which neighbours share a word
    fields: Sequence[int]  # the field that holds each of the neighbours; 0 is a word's lowest bits
    correction: int = 0  # added to each whole word before it is taken apart

    @classmethod
    def in_order(cls, bits: int, axis: int) -> "Packing":
        return cls(bits, axis, range(WORD_BITS // bits))

    def read(self, stored: Weights, shape: Sequence[int], *index: slice) -> Tensor:
        """Return `matrix[index]` as signed int8. The whole matrix has this shape after unpacking."""
        axis = self.axis
        per_word = len(self.fields)
        wanted = index[axis]
        word_index = list(index)
        word_index[axis] = covering(wanted, per_word)
        stored_shape = list(shape)
        stored_shape[axis] = ceil(shape[axis] / per_word)
        words = stored.read(stored_shape, *word_index) + self.correction

        mask = 2**self.bits - 1
        half = 2 ** (self.bits - 1)
        fields = [(((words >> self.bits * field) & mask) - half).to(torch.int8) for field in self.fields]
        values = torch.stack(fields, axis + 1).flatten(axis, axis + 1)
        return values.narrow(axis, wanted.start % per_word, wanted.stop - wanted.start)


class ScaleGroups:
    """The groups of inputs that share a scale, as seen by one shard. Without `size` there is one group."""

    def __init__(self, shard: Shard, size: int | None) -> None:
        k = shard.shape[1]
        self.columns = shard.columns
        self.size = size if size and size > 0 else k
        self.count = ceil(k / self.size)  # in the whole layer, whose last group may be short
        self.covered = covering(self.columns, self.size)

        # The operators take only equal groups. If a shard boundary splits a group, all are split the same
        # way.
        self.split_size = gcd(self.size, self.columns.start, self.columns.stop)
        self.is_split = self.split_size < self.size and self.covered.stop - self.covered.start > 1
        is_cut_by_layout = self.is_split and self.split_size < gcd(self.size, k)
        if is_cut_by_layout and self.split_size % _GROUP_MULTIPLE:
            raise ValueError(
                f"the layer {shard.weights.name} has a scale for each {self.size} of its {k} inputs, and "
                f"this layout cuts those groups at no multiple of {_GROUP_MULTIPLE}; lower tp_size or set "
                "enable_expert_parallel"
            )

    def equalize(self, values: Tensor) -> Tensor:
        """Convert [N, covered groups] to [N, G], where all groups have the same size."""
        if not self.is_split:
            return values
        return spread(values, 1, self.columns, self.size, self.split_size)


def read_groups(shard: Shard, name: str, group_size: int | None = None) -> Tensor:
    """Read the shard's [N, G] scales or offsets. They may be stored per matrix, per row or per group."""
    stored = shard.weights / name
    n, k = shard.shape
    shape = (n,) if stored.shape is None else stored.shape
    if prod(shape) == 1:
        return stored.read(shape).reshape(1).repeat(n)[shard.rows, None]
    if len(shape) == 1:
        return stored.read([n], shard.rows)[:, None]
    groups = ScaleGroups(shard, group_size or k // shape[1])
    return groups.equalize(stored.read([n, groups.count], shard.rows, groups.covered))
