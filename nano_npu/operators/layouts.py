"""How the attention operators find each request's tokens, as [S, N, D], in a batch or a paged cache.

A layout lists axes: B requests, S tokens of one request, T tokens of all, N heads, D head size, H = N*D.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import Tensor

from nano_npu.operators.common import unwrapped

Lengths = Sequence[int] | Tensor | None


def token_major(x: Tensor, layout: str, num_heads: int) -> Tensor:
    """A view of `x` as [T, N, D] or [B, S, N, D]."""
    if x.dim() != len(layout):
        raise ValueError(f"a tensor of shape {list(x.shape)} is not in layout {layout}")
    if layout == "BSH":
        return x.unflatten(-1, (num_heads, -1))
    x = x.permute([layout.index(axis) for axis in ("TND" if "T" in layout else "BSND")])
    if x.shape[-2] != num_heads:
        raise ValueError(f"a {layout} tensor has {x.shape[-2]} heads, but the call says {num_heads}")
    return x


def in_layout(x: Tensor, layout: str) -> Tensor:
    """The inverse of `token_major`, stored densely."""
    if layout == "BSH":
        return x.flatten(-2)
    return x.permute([("TND" if "T" in layout else "BSND").index(axis) for axis in layout]).contiguous()


def split_requests(x: Tensor, lengths: Lengths) -> list[Tensor]:
    """Views of a token-major batch. Lengths are running totals for [T, N, D] and plain for [B, S, N, D]."""
    if x.dim() == 4:
        sizes = _per_request(lengths, len(x), limit=x.shape[1])
        return [rows[:size] for rows, size in zip(x, sizes, strict=True)]
    ends = [0, *_on_host(lengths)]
    if ends != sorted(ends) or ends[-1] != len(x):
        raise ValueError(f"TND lengths must be running totals that end at {len(x)}, not {ends[1:]}")
    return [x[start:end] for start, end in pairwise(ends)]


def gather_requests(cache: Tensor, block_table: Tensor, lengths: Lengths) -> Iterator[Tensor]:
    """Copies of each request's tokens from a [P, block, N, D] cache. Lengths are never running totals."""
    if lengths is None:
        raise ValueError("paged attention needs each request's KV length")
    num_blocks, block_size = cache.shape[:2]
    sizes = _per_request(lengths, len(block_table), limit=block_table.shape[1] * block_size)
    for row, size in zip(block_table, sizes, strict=True):
        blocks = unwrapped(row[: math.ceil(size / block_size)], num_blocks)
        yield cache[blocks].flatten(0, 1)[:size]


def _on_host(lengths: Lengths) -> list[int]:
    return lengths.tolist() if isinstance(lengths, Tensor) else list(lengths or ())


def _per_request(lengths: Lengths, num_requests: int, limit: int) -> list[int]:
    """No length means `limit`, one length serves every request, and surplus ones are dropped."""
    sizes = _on_host(lengths) or [limit]
    sizes = sizes * num_requests if len(sizes) == 1 else sizes[:num_requests]
    if len(sizes) != num_requests or not all(0 <= size <= limit for size in sizes):
        raise ValueError(f"expected {num_requests} lengths of at most {limit}, not {sizes}")
    return sizes
