"""What quantised formats have in common: integers packed into words, and scales for groups of inputs."""

from math import ceil

import torch
from torch import Tensor

from nano_npu.checkpoint.base import Shard, Weights


def read_nibbles(stored: Weights, shard: Shard, axis: int, per_word: int) -> Tensor:
    """The shard's values from 0 to 15, as int8. Each stored word holds some along `axis`, lowest first."""
    index = [shard.rows, shard.columns]
    wanted = index[axis]
    index[axis] = slice(wanted.start // per_word, ceil(wanted.stop / per_word))
    packed_shape = list(shard.shape)
    packed_shape[axis] = ceil(packed_shape[axis] / per_word)
    words = stored.read(packed_shape, *index)

    nibbles = [((words >> 4 * position) & 15).to(torch.int8) for position in range(per_word)]
    values = torch.stack(nibbles, axis + 1).flatten(axis, axis + 1)
    # A shard may begin or end inside a word.
    return values.narrow(axis, wanted.start % per_word, wanted.stop - wanted.start)


def groups_of(shard: Shard, num_groups: int) -> slice:
    """Which of the layer's equal groups of inputs the shard's columns cover."""
    if num_groups == 1:
        return slice(0, 1)
    k = shard.shape[1]
    size = k // num_groups
    if k % num_groups or shard.columns.start % size or shard.columns.stop % size:
        raise ValueError(
            f"the layer {shard.weights.name} has a scale for each {size} of its {k} inputs, and this layout "
            "cuts through those groups; lower tp_size or set enable_expert_parallel"
        )
    return slice(shard.columns.start // size, shard.columns.stop // size)


def read_groups(shard: Shard, name: str) -> Tensor:
    """The shard's [N, G] scales or offsets. They may be stored for the matrix, each row or each group."""
    stored = shard.weights / name
    n = shard.shape[0]
    shape = stored.shape or (n,)
    if shape == (1,):
        return stored.read([1]).repeat(n)[shard.rows, None]
    if len(shape) == 1:
        return stored.read([n], shard.rows)[:, None]
    num_groups = shape[1]
    return stored.read([n, num_groups], shard.rows, groups_of(shard, num_groups))
