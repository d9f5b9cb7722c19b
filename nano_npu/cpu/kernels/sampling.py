"""Filtering logits, noise, and the choice of a token. An item of work is a row."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu import native
from nano_npu.cpu.kernels.launch import (
    as_rows,
    converted,
    empty,
    is_dense_or_none,
    is_matrix,
    launch,
    widened,
)


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Any:
    x = widened(logits)
    p = widened(p)
    if not is_matrix(x) or (p is None and k is None):
        return None
    num_rows, width = x.shape
    if not is_dense_or_none(p, (num_rows,)) or not is_dense_or_none(k, (num_rows,), torch.int32):
        return None
    y = empty(x.shape)
    launch("top_k_top_p", num_rows, width, x=x, p=p, k=k, y=y, width=width)
    return converted(y, logits.dtype)


def gumbel(seeds: Sequence[int], width: int) -> Any:
    if not seeds or not width:
        return None
    noise = empty((len(seeds), width))
    launch("gumbel", len(seeds), width, seeds=array("q", seeds), noise=noise, width=width)
    return noise


def argmax(x: Tensor) -> Any:
    rows = as_rows(x)
    if rows is None or x.dim() != 2:
        return None
    num_rows, width = x.shape
    values = empty((num_rows,))
    indices = empty((num_rows,), torch.int64)
    row_cost = width // native.loaded().lanes + 1  # one comparison for each vector
    launch(
        "argmax",
        num_rows,
        row_cost,
        x=x,
        stride=rows.token_stride,
        width=width,
        values=values,
        indices=indices,
    )
    return values, indices
