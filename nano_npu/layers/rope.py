"""Rotary position embeddings (RoPE). Angles are computed in each step, so no table limits the length.

The first R values of a head are rotated, in R / 2 pairs that each have a frequency.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nano_npu.device import Device
from nano_npu.operators import limits

Settings = dict[str, Any]  # `ModelConfig.rope`


@dataclass
class Rotation:
    """One step's angles, which every layer shares. The R / 2 angles are repeated, as two halves."""

    ops: Any
    cos: Tensor  # [1, T, 1, R]; the operator rejects a first axis of 1,000 or more
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate each head of [T, N, D], pairing value i with value i + R / 2."""
        size = self.cos.shape[-1]
        if size < x.shape[-1]:
            rotated = self(x[..., :size].contiguous())
            return torch.cat([rotated, x[..., size:]], dim=-1)
        return self.ops.npu_rotary_mul(x[None], self.cos, self.sin)[0]

    def both(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate queries and keys, with one kernel if one supports their sizes. It may overwrite them."""
        size = self.cos.shape[-1]
        head_dim = q.shape[-1]
        num_heads = q.shape[1] + k.shape[1]
        if size == head_dim and size in limits.JOINT_ROPE_SIZES and num_heads <= limits.MAX_JOINT_ROPE_HEADS:
            q, k = self.ops.npu_apply_rotary_pos_emb(
                q.contiguous()[None], k.contiguous()[None], self.cos, self.sin
            )
            return q[0], k[0]
        if size < head_dim and size in limits.PARTIAL_ROPE_SIZES and head_dim in limits.PARTIAL_ROPE_SIZES:
            rows, table = self._as_table
            flat_q, flat_k = self.ops.npu_mrope(
                rows,
                q.contiguous().flatten(1),
                k.contiguous().flatten(1),
                table,
                head_dim,
                mrope_section=[0, 0, 0],  # the angles of M-RoPE are in the table already
            )
            return flat_q.view(q.shape), flat_k.view(k.shape)
        return self(q), self(k)

    @cached_property
    def _as_table(self) -> tuple[Tensor, Tensor]:
        """`npu_mrope` looks up each token's cosines and sines by position, so give each token a row."""
        half = self.cos.shape[-1] // 2
        table = torch.cat([self.cos[0, :, 0, :half], self.sin[0, :, 0, :half]], dim=1)
        return torch.arange(len(table), device=table.device), table

    def interleaved(self, x: Tensor) -> Tensor:
        """Rotate pairs of neighbouring values instead.

        The results are reordered, equally for queries and keys.
        """
        size = self.cos.shape[-1]
        if size < x.shape[-1]:
            return torch.cat([self.interleaved(x[..., :size]), x[..., size:]], dim=-1)
        cos = self.cos[0, :, None]
        sin = self.sin[0, :, None]
        return self.ops.npu_interleave_rope(x.contiguous()[:, :, None], cos, sin)[:, :, 0]


class Rope:
    """From positions [T, A] to a `Rotation`.

    Text has one axis. With images a position has several (M-RoPE), and `axes` says which one each
    frequency follows. `gain` multiplies cos and sin.
    """

    def __init__(
        self, device: Device, frequencies: Tensor, axes: Tensor | None = None, gain: float = 1
    ) -> None:
        if axes is None:
            axes = torch.zeros(len(frequencies), dtype=torch.int32)
        self.device = device
        self.gain = gain
        self.num_axes = int(axes.max()) + 1
        self.frequencies = device.place(frequencies.repeat(2))
        self.axes = device.place(axes.repeat(2))

    @classmethod
    def from_config(cls, device: Device, settings: Settings, size: int, axes: Tensor | None = None) -> "Rope":
        frequencies, gain = _scaled(base_frequencies(settings["rope_theta"], size), settings)
        return cls(device, frequencies, axes, gain)

    def __call__(self, positions: Tensor) -> Rotation:
        if self.num_axes > 1:
            positions = positions.index_select(1, self.axes)
        angles = (positions * self.frequencies)[None, :, None]
        cos = angles.cos()
        sin = angles.sin()
        if self.gain != 1:
            cos = cos * self.gain
            sin = sin * self.gain
        return Rotation(self.device.ops, cos.to(self.device.dtype), sin.to(self.device.dtype))


def base_frequencies(theta: float, size: int) -> Tensor:
    return 1 / theta ** (torch.arange(0, size, 2) / size)


def interleaved_axes(sections: Sequence[int], size: int) -> Tensor:
    """Return the axes for interleaved M-RoPE: time, row, column, time, ...

    `sections` counts each axis's share.
    """
    axes = torch.zeros(size // 2, dtype=torch.int32)
    period = len(sections)
    for axis in range(1, period):  # time keeps the rest
        axes[axis : period * sections[axis] : period] = axis
    return axes


# Longer contexts than the model was trained on


def _scaled(frequencies: Tensor, settings: Settings) -> tuple[Tensor, float]:
    """Extend the context by lowering the low frequencies. Also returns a gain for cos and sin."""
    kind = settings["rope_type"]
    gain = 1.0
    if kind == "default":
        return frequencies, gain

    # The ramp is 0 or less for an unchanged frequency, and 1 or more for a fully scaled one.
    if kind == "linear":
        ramp = torch.ones_like(frequencies)
    elif kind == "llama3":
        # It is linear in the number of turns that a frequency makes within the trained context.
        turns = frequencies * settings["original_max_position_embeddings"] / math.tau
        high = settings["high_freq_factor"]
        ramp = (high - turns) / (high - settings["low_freq_factor"])
    elif kind == "yarn":
        ramp = _yarn_ramp(len(frequencies), settings)
        gain = yarn_gain(settings)
        if settings.get("mscale") and settings.get("mscale_all_dim"):  # the model's softmax gets the rest
            gain = yarn_gain(settings, settings["mscale"]) / yarn_gain(settings, settings["mscale_all_dim"])
        gain = settings.get("attention_factor", gain)
    else:
        raise ValueError(f"the rope scaling {kind!r} is not supported; use linear, llama3 or yarn")
    slowed = frequencies / settings["factor"]
    return torch.lerp(frequencies, slowed, ramp.clamp(0, 1)), gain


def _yarn_ramp(num_frequencies: int, settings: Settings) -> Tensor:
    """Return a ramp that is linear in a frequency's index, from `beta_fast` turns to `beta_slow` turns."""
    trained_len = settings["original_max_position_embeddings"]

    def index_with(turns: float) -> float:
        return num_frequencies * math.log(trained_len / (turns * math.tau), settings["rope_theta"])

    first = index_with(settings.get("beta_fast", 32))
    last = index_with(settings.get("beta_slow", 1))
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * num_frequencies - 1)
    width = (last - first) or 1e-3  # with no width, the ramp is a step
    return (torch.arange(num_frequencies) - first) / width


def yarn_gain(settings: Settings, strength: float = 1) -> float:
    """Return the factor by which YaRN sharpens attention, to compensate for the longer context."""
    return 1 + 0.1 * strength * math.log(max(settings["factor"], 1))
