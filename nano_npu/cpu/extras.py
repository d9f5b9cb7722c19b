"""Definitions of what a device supplies beside Ascend's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """x [T, K] @ weight [N, K] transposed + bias, summed in float32 and rounded to x's dtype."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def gumbel(seeds: Sequence[int], width: int) -> Tensor:
    """Standard Gumbel noise, float32 [len(seeds), width]. A row depends on its 63-bit seed alone."""
    halves = np.array(seeds, np.int64).view(np.uint32).reshape(-1, 2, 1)
    first = _scramble(
        halves[:, 0] ^ _scramble(halves[:, 1] + 1)
    )  # seeds that are close give keys that are not
    second = _scramble(halves[:, 1] ^ _scramble(first + 1))
    bits = _scramble(_scramble(np.arange(width, dtype=np.uint32) + first) ^ second)
    uniform = torch.from_numpy(((bits >> 1).astype(np.float32) + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _scramble(x: np.ndarray) -> np.ndarray:
    """A bijection of uint32 in which each input bit flips each output bit about half of the time."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def argmax(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest value, or its first NaN, and the first index of that."""
    values, indices = x.max(-1)
    return values, indices
