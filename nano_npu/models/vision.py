"""The vision tower of Qwen3-VL and Qwen3.5. It is small, so every rank has all of it.

An image is a grid of patches, listed in squares of `merge` x `merge` that each become one token.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.attention import full_attention
from nano_npu.checkpoint.files import Weights
from nano_npu.layers.dense import LayerNorm, linear
from nano_npu.layers.rope import Rope, Rotation, base_frequencies
from nano_npu.quant import FLOAT, Linear, Matrix, Shard, make_linear
from nano_npu.request import Image


def _linear(weights: Weights, outputs: int, inputs: int) -> Linear:
    return linear(Shard(weights, (outputs, inputs), needs_bias=True))


def _mlp(weights: Weights, inputs: int, width: int, outputs: int, approximate: str) -> Linear:
    up, down = _linear(weights / "linear_fc1", width, inputs), _linear(weights / "linear_fc2", outputs, width)
    ops = weights.device.ops
    return lambda x: down(ops.npu_gelu(up(x), approximate=approximate))  # on a card, F.gelu is always tanh


class _Block:
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        size, self.num_heads, self.ops = config["hidden_size"], config["num_heads"], weights.device.ops
        self.norm1, self.norm2 = LayerNorm(weights / "norm1", size), LayerNorm(weights / "norm2", size)
        self.qkv, self.out = (
            _linear(weights / "attn.qkv", 3 * size, size),
            _linear(weights / "attn.proj", size, size),
        )
        approximate = "none" if config.get("hidden_act") == "gelu" else "tanh"
        self.mlp = _mlp(weights / "mlp", size, config["intermediate_size"], size, approximate)

    def __call__(self, x: Tensor, rotate: Rotation) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).view(len(x), 3, self.num_heads, -1).unbind(1)
        x = x + self.out(full_attention(self.ops, rotate(q), rotate(k), v))
        return x + self.mlp(self.norm2(x))


class _Merger:
    """From a square of patches to one token. The norm sees a patch, or for deepstack the whole square."""

    def __init__(self, weights: Weights, config: dict[str, Any], deepstack: bool) -> None:
        self.width = config["hidden_size"] * config["spatial_merge_size"] ** 2
        self.norm_size = self.width if deepstack else config["hidden_size"]
        self.norm = LayerNorm(weights / "norm", self.norm_size)
        self.mlp = _mlp(weights, self.width, self.width, config["out_hidden_size"], "none")

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.view(-1, self.norm_size)).view(-1, self.width))


class VisionTower:
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        weights, self.device = weights.unquantized, weights.device
        size, side, self.merge = config["hidden_size"], config["patch_size"], config["spatial_merge_size"]
        patch = (config.get("in_channels", 3), config["temporal_patch_size"], side, side)
        self.channels, self.frames, self.patch_pixels = patch[0], patch[1], side * side
        # A convolution that steps by its own size is a linear layer.
        projection = weights / "patch_embed.proj"
        kernel, bias = (projection / "weight").read([size, *patch]), (projection / "bias").read([size])
        self.embed = make_linear(Matrix(projection.name, FLOAT, kernel.flatten(1), bias), self.device)
        self.pos_embed = (weights / "pos_embed.weight").load([config["num_position_embeddings"], size])

        theta = (config.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        frequencies = base_frequencies(theta, size // config["num_heads"] // 2)
        self.rope = Rope(
            self.device, frequencies.repeat(2), torch.arange(2).repeat_interleave(len(frequencies))
        )
        self.blocks = [_Block(weights / "blocks" / index, config) for index in range(config["depth"])]
        self.merger = _Merger(weights / "merger", config, deepstack=False)
        self.deepstack = {
            block: _Merger(weights / "deepstack_merger_list" / index, config, deepstack=True)
            for index, block in enumerate(config.get("deepstack_visual_indexes") or ())
        }

    def __call__(self, image: Image) -> Tensor:
        """[1 + deepstack levels, tokens, H]: the tokens' embeddings, then what the first layers add."""
        grid = image.grid
        squares = (2, grid[0] // self.merge, self.merge, grid[1] // self.merge, self.merge)
        positions = np.indices(grid, np.int32).reshape(squares).transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        x = self.embed(self._patches(image)) + self._place_embedding(positions, grid)
        rotate, deepstack = self.rope(self.device.upload(positions)), []
        for index, block in enumerate(self.blocks):
            x = block(x, rotate)
            if index in self.deepstack:
                deepstack.append(self.deepstack[index](x))
        return torch.stack([self.merger(x), *deepstack])

    def noise(self, grid: tuple[int, int]) -> Image:
        """A picture to try the tower on."""
        count, chance = grid[0] * grid[1], np.random.default_rng(0)
        pixels = chance.integers(256, size=(count, self.channels, self.patch_pixels), dtype=np.uint8)
        levels = np.tile(np.linspace(-1, 1, 256, dtype=np.float32), (self.channels, 1))
        return Image(0, count // self.merge**2, b"", grid, pixels, levels)

    def _patches(self, image: Image) -> Tensor:
        """Normalised, and with each channel once per frame, since the tower was made for video."""
        pixels, levels = self.device.upload(image.pixels), self.device.upload(image.levels)
        channels = [own[pixels[:, channel].int()] for channel, own in enumerate(levels.to(self.device.dtype))]
        return torch.cat([channel for channel in channels for _ in range(self.frames)], dim=1)

    def _place_embedding(self, positions: np.ndarray, grid: tuple[int, int]) -> Tensor:
        """Stretch the learned square table over the grid, mixing the four entries around each patch."""
        side = math.isqrt(len(self.pos_embed))
        exact = positions * (side - 1) / np.maximum(np.array(grid) - 1, 1)
        corners = exact.astype(np.int64)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]
        shares = (1 - abs(exact[:, None] - corners)).prod(-1, keepdims=True).astype(np.float32)
        entries = F.embedding(self.device.upload(corners.clip(max=side - 1) @ [side, 1]), self.pos_embed)
        return (entries * self.device.upload(shares)).sum(1).to(self.device.dtype)
