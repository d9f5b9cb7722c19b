"""Rotary position embeddings. Angles are computed once per step, so there is no table to outgrow."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_npu.device import Device


class Rotation(NamedTuple):
    """One step's angles. Each rotates a pair, so the R / 2 of them are repeated as two halves."""

    ops: Any
    cos: Tensor  # [1, T, 1, R]; the operator refuses 1,000 or more on its first axis
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate the first R values of each head of [T, N, D], pairing value i with value i + R / 2."""
        size = self.cos.shape[-1]
        if size < x.shape[-1]:
            return torch.cat([self(x[..., :size].contiguous()), x[..., size:]], dim=-1)
        return self.ops.npu_rotary_mul(x[None], self.cos, self.sin)[0]

    def interleaved(self, x: Tensor) -> Tensor:
        """Pair neighbours instead. The results come out reordered, alike for queries and keys."""
        cos, sin = self.cos[0, :, None], self.sin[0, :, None]
        return self.ops.npu_interleave_rope(x.contiguous()[:, :, None], cos, sin)[:, :, 0]


class Rope:
    """Positions are [T, A]: one coordinate for text, and more for pictures. Each frequency follows one."""

    def __init__(self, device: Device, frequencies: Tensor, axes: Tensor, gain: float = 1) -> None:
        self.device, self.gain = device, gain
        self.num_axes = int(axes.max()) + 1
        self.frequencies, self.axes = device.place(frequencies.repeat(2)), device.place(axes.repeat(2))

    @classmethod
    def from_config(cls, device: Device, settings: dict[str, Any], size: int) -> "Rope":
        frequencies, gain = _scaled(base_frequencies(settings["rope_theta"], size), settings)
        axes = torch.zeros(size // 2, dtype=torch.int32)
        for axis, count in list(enumerate(settings.get("mrope_section", ())))[1:]:
            axes[axis : 3 * count : 3] = axis  # interleaved M-RoPE: time, row, column, time, ...
        return cls(device, frequencies, axes, gain)

    def __call__(self, positions: Tensor) -> Rotation:
        if self.num_axes > 1:
            positions = positions.index_select(1, self.axes)
        angles = (positions * self.frequencies)[None, :, None]
        cos, sin = angles.cos(), angles.sin()
        if self.gain != 1:
            cos, sin = cos * self.gain, sin * self.gain
        return Rotation(self.device.ops, cos.to(self.device.dtype), sin.to(self.device.dtype))


def base_frequencies(theta: float, size: int) -> Tensor:
    return 1 / theta ** (torch.arange(0, size, 2) / size)


def yarn_gain(settings: dict[str, Any], strength: float = 1) -> float:
    """YaRN sharpens attention by this much, to make up for the longer context."""
    return 1 + 0.1 * strength * math.log(max(settings["factor"], 1))


def _scaled(frequencies: Tensor, settings: dict[str, Any]) -> tuple[Tensor, float]:
    """Stretch a model's context by slowing its low frequencies. Also returns a gain for cos and sin."""
    kind, gain = settings["rope_type"], 1.0
    if kind == "default":
        return frequencies, gain
    trained_len = settings["original_max_position_embeddings"]
    if kind == "linear":
        slowed = torch.ones_like(frequencies)
    elif kind == "llama3":
        turns, low, high = (
            frequencies * trained_len / math.tau,
            settings["low_freq_factor"],
            settings["high_freq_factor"],
        )
        slowed = (high - turns) / (high - low)
    elif kind == "yarn":
        count = len(frequencies)
        # The indices of the frequencies that turn so many times within the trained context.
        first, last = (
            count * math.log(trained_len / (turns * math.tau), settings["rope_theta"])
            for turns in (settings.get("beta_fast", 32), settings.get("beta_slow", 1))
        )
        if settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        slowed = (torch.arange(count) - first) / (last - first or 1e-3)
        gain = yarn_gain(settings)
        if settings.get("mscale") and settings.get("mscale_all_dim"):
            gain = yarn_gain(settings, settings["mscale"]) / yarn_gain(settings, settings["mscale_all_dim"])
        gain = settings.get("attention_factor", gain)
    else:
        raise ValueError(f"the rope scaling {kind!r} is not supported; use linear, llama3 or yarn")
    return torch.lerp(frequencies, frequencies / settings["factor"], slowed.clamp(0, 1)), gain
