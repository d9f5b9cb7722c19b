"""Definitions (reference implementations) of the functions that a device has besides Ascend's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """Return x [T, K] @ weight [N, K] transposed + bias, summed in float32 and rounded to x's dtype."""
    if bias is not None:
        bias = bias.float()
    return F.linear(x.float(), weight.float(), bias).to(x.dtype)


def gumbel(seeds: Sequence[int], width: int) -> Tensor:
    """Return standard Gumbel noise, float32 [len(seeds), width]. A row depends only on its 63-bit seed."""
    halves = np.array(seeds, np.int64).view(np.uint32).reshape(-1, 2, 1)
    low = halves[:, 0]
    high = halves[:, 1]
    # Hash the seeds, so that similar seeds give unrelated keys.
    first_key = _scramble(low ^ _scramble(high + 1))
    second_key = _scramble(high ^ _scramble(first_key + 1))
    columns = np.arange(width, dtype=np.uint32)
    bits = _scramble(_scramble(columns + first_key) ^ second_key)
    uniform = torch.from_numpy(((bits >> 1).astype(np.float32) + 0.5) * 2.0**-31)
    uniform.clamp_(max=1 - 2.0**-24)  # rounding may have reached 1
    # The largest noise comes from values near 0, where float32 is most precise.
    return -torch.log(-torch.log1p(-uniform))


def _scramble(x: np.ndarray) -> np.ndarray:
    """Hash uint32 values one to one. Each input bit flips each output bit about half of the time."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def argmax(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest value, or its first NaN, and the first index of that value."""
    return x.max(-1)
