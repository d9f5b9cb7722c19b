"""Images in Qwen3-VL and Qwen3.5: the vision tower, how the model uses its features, and their cache.

An image is a grid of patches, listed in squares of `merge` x `merge` that each become one token.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.attention import full_attention
from nano_npu.batch import Batch
from nano_npu.checkpoint import Weights
from nano_npu.layers.dense import LayerNorm, replicated_linear
from nano_npu.layers.rope import Rope, Rotation, base_frequencies
from nano_npu.model_config import ModelConfig
from nano_npu.models.llama import Llama
from nano_npu.plan import ImageRows
from nano_npu.quant import FLOAT, Matrix, make_linear
from nano_npu.request import Image


class VisionLanguageModel(Llama):
    """Adds images to a family of text models. List it before that family among a class's bases."""

    prefix = "model.language_model"

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        tower = weights / "model.visual"
        if weights.has("model.language_model.visual.pos_embed.weight"):  # as transformers 5.5 saved it
            tower = weights / "model.language_model.visual"
        if not config.get("vision_config"):
            tower.skip()
        elif not self.was_dropped(weights, f"{tower.name}.pos_embed.weight"):
            self.vision = VisionTower(tower, config.vision_config)
        elif any(config.folder.glob("*processor_config.json")):  # without that file, no image is accepted
            raise ValueError(f"{config.folder} has no vision tower; for text alone, set max_images to 0")

    def embed_inputs(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Replace the embeddings of each image's placeholder tokens with its features."""
        x = super().embed_inputs(token_ids, batch)
        for row, features in batch.images:
            x[row : row + features.shape[1]] = features[0]
        return x

    def after_layer(self, index: int, x: Tensor, batch: Batch) -> Tensor:
        """Deepstack: add features from the tower's intermediate blocks after each of the first layers."""
        for row, features in batch.images:
            if index + 1 < len(features):
                x[row : row + features.shape[1]] += features[index + 1]
        return x


class VisionTower:
    """A transformer over one image's patches. It is small, so it is replicated on every rank."""

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        weights = weights.unquantized
        self.device = weights.device
        size = config["hidden_size"]
        side = config["patch_size"]
        self.merge: int = config["spatial_merge_size"]
        self.num_channels = config.get("in_channels", 3)
        self.num_frames = config["temporal_patch_size"]
        self.pixels_per_patch = side**2

        # A convolution whose stride equals its kernel size is a linear layer.
        conv = weights / "patch_embed.proj"
        kernel = (conv / "weight").read([size, self.num_channels, self.num_frames, side, side])
        bias = (conv / "bias").read([size])
        self.patch_embed = make_linear(Matrix(conv.name, FLOAT, kernel.flatten(1), bias), self.device)
        self.pos_embed = (weights / "pos_embed.weight").load([config["num_position_embeddings"], size])

        # Half of a head follows the patch's row, and half its column, at the same frequencies.
        theta = (config.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        head_dim = size // config["num_heads"]
        frequencies = base_frequencies(theta, head_dim // 2)
        axes = torch.arange(2).repeat_interleave(len(frequencies))
        self.rope = Rope(self.device, frequencies.repeat(2), axes)

        self.blocks = [_Block(weights / "blocks" / index, config) for index in range(config["depth"])]
        self.merger = _Merger(weights / "merger", config, deepstack=False)
        self.deepstack_mergers = {  # by the block that they follow
            block: _Merger(weights / "deepstack_merger_list" / index, config, deepstack=True)
            for index, block in enumerate(config.get("deepstack_visual_indexes") or ())
        }

    def __call__(self, image: Image) -> Tensor:
        """Return [1 + deepstack levels, tokens, H]: the embeddings, then what the first layers add."""
        positions = self._positions(image.grid)
        x = self.patch_embed(self._patches(image)) + self._position_embedding(positions, image.grid)
        rotate = self.rope(self.device.upload(positions))
        deepstack = []
        for index, block in enumerate(self.blocks):
            x = block(x, rotate)
            if index in self.deepstack_mergers:
                deepstack.append(self.deepstack_mergers[index](x))
        return torch.stack([self.merger(x), *deepstack])

    def noise(self, grid: tuple[int, int]) -> Image:
        """Return a random image, for running the tower without a request."""
        num_patches = grid[0] * grid[1]
        shape = (num_patches, self.num_channels, self.pixels_per_patch)
        return Image(
            start=0,
            num_tokens=num_patches // self.merge**2,
            digest=b"",
            grid=grid,
            pixels=np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8),
            levels=np.tile(np.linspace(-1, 1, 256, dtype=np.float32), (self.num_channels, 1)),
        )

    def _positions(self, grid: tuple[int, int]) -> np.ndarray:
        """Return each patch's row and column, [patches, 2], ordered square by square."""
        down, across = grid
        merge = self.merge
        positions = np.indices(grid, np.int32).reshape(2, down // merge, merge, across // merge, merge)
        # To [square's row, square's column, row within it, column within it, 2].
        return positions.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def _patches(self, image: Image) -> Tensor:
        """Return the normalised patches.

        Each channel is repeated per frame, because the tower was made for video.
        """
        pixels = self.device.upload(image.pixels)
        levels = self.device.upload(image.levels).to(self.device.dtype)
        planes = []
        for channel, channel_levels in enumerate(levels):
            normalized = channel_levels[pixels[:, channel].int()]
            planes += [normalized] * self.num_frames
        return torch.cat(planes, dim=1)

    def _position_embedding(self, positions: np.ndarray, grid: tuple[int, int]) -> Tensor:
        """Stretch the learned square table over the grid, by bilinear interpolation."""
        side = math.isqrt(len(self.pos_embed))
        in_table = positions * (side - 1) / np.maximum(np.array(grid) - 1, 1)  # [patches, 2], fractional
        corners = in_table.astype(np.int64)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]  # [patches, 4, 2]
        nearness = 1 - abs(in_table[:, None] - corners)
        corner_weights = nearness.prod(-1, keepdims=True).astype(np.float32)
        table_rows = corners.clip(max=side - 1) @ [side, 1]
        entries = F.embedding(self.device.upload(table_rows), self.pos_embed)
        return (entries * self.device.upload(corner_weights)).sum(1).to(self.device.dtype)


class _GeluMLP:
    """Two linear layers around a GELU, which is exact if `approximate` is "none", or else "tanh"."""

    def __init__(self, weights: Weights, inputs: int, width: int, outputs: int, approximate: str) -> None:
        self.ops = weights.device.ops
        self.approximate = approximate
        self.up = replicated_linear(weights / "linear_fc1", (width, inputs), bias=True)
        self.down = replicated_linear(weights / "linear_fc2", (outputs, width), bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        # On an NPU, F.gelu is always the tanh approximation.
        return self.down(self.ops.npu_gelu(self.up(x), approximate=self.approximate))


class _Block:
    """One layer of the tower. Every patch sees every other."""

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        size = config["hidden_size"]
        self.ops = weights.device.ops
        self.num_heads = config["num_heads"]
        self.attention_norm = LayerNorm(weights / "norm1", size)
        self.mlp_norm = LayerNorm(weights / "norm2", size)
        self.qkv_proj = replicated_linear(weights / "attn.qkv", (3 * size, size), bias=True)
        self.o_proj = replicated_linear(weights / "attn.proj", (size, size), bias=True)
        approximate = "none" if config.get("hidden_act") == "gelu" else "tanh"
        self.mlp = _GeluMLP(weights / "mlp", size, config["intermediate_size"], size, approximate)

    def __call__(self, x: Tensor, rotate: Rotation) -> Tensor:
        qkv = self.qkv_proj(self.attention_norm(x))
        q, k, v = qkv.view(len(x), 3, self.num_heads, -1).unbind(1)
        x = x + self.o_proj(full_attention(self.ops, rotate(q), rotate(k), v))
        return x + self.mlp(self.mlp_norm(x))


class _Merger:
    """Merges a square of patches into one token.

    The norm covers a patch, or for deepstack the whole square.
    """

    def __init__(self, weights: Weights, config: dict[str, Any], deepstack: bool) -> None:
        self.width = config["hidden_size"] * config["spatial_merge_size"] ** 2
        self.norm_size = self.width if deepstack else config["hidden_size"]
        self.norm = LayerNorm(weights / "norm", self.norm_size)
        self.mlp = _GeluMLP(weights, self.width, self.width, config["out_hidden_size"], approximate="none")

    def __call__(self, x: Tensor) -> Tensor:
        x = self.norm(x.view(-1, self.norm_size))
        return self.mlp(x.view(-1, self.width))


class ImageEncoder:
    """Runs the vision tower once for each image, however many chunks and requests need its features.

    It keeps the features of the most recently used images, up to a budget of tokens.
    """

    def __init__(self, tower: VisionTower, max_image_tokens: int, max_num_tokens: int) -> None:
        self.tower = tower
        self.max_image_tokens = max_image_tokens
        # Enough for one step's images. The first and the last of them may extend beyond the step.
        self.budget = max_num_tokens + 2 * max_image_tokens
        self.cache: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest, least recently used first

    def __call__(self, parts: Sequence[ImageRows]) -> list[tuple[int, Tensor]]:
        """For each part of an image in the step, return its first row in the batch and its features."""
        for part in parts:  # first, so that a new image cannot evict another image of this step
            if part.image.digest in self.cache:
                self.cache.move_to_end(part.image.digest)
        # Copies, since a view would keep all of an image's features after they are evicted.
        return [(part.row, self._features(part.image)[:, part.first : part.last].clone()) for part in parts]

    def _features(self, image: Image) -> Tensor:
        if image.digest not in self.cache:
            while sum(features.shape[1] for features in self.cache.values()) + image.num_tokens > self.budget:
                self.cache.popitem(last=False)
            self.cache[image.digest] = self.tower(image)
        return self.cache[image.digest]

    def profile_run(self) -> Tensor:
        """Encode the largest image, and return a tensor as large as the full cache."""
        grid = (self.tower.merge, self.tower.merge * self.max_image_tokens)
        features = self.tower(self.tower.noise(grid))
        depth, _, hidden_size = features.shape
        return features.new_empty(depth, self.budget, hidden_size)
