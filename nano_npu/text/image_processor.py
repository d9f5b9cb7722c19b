"""Turns decoded images into a vision tower's patches, and into their tokens and M-RoPE positions.

This is for towers that take an image near its native size and shape. All sizes come from the model's files.
"""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from nano_npu.config import check_number
from nano_npu.model_config import ModelConfig, read_json
from nano_npu.request import Image, Prompt, PromptTooLong
from nano_npu.text.images import ImageLoader

_CHANNELS = 3  # red, green, blue
_ROPE_AXES = 3  # time, row, column

_SIZE_KEYS = {  # in the processor's settings, and in the model's `vision_config`
    "patch_size": "patch_size",
    "merge_size": "spatial_merge_size",
    "temporal_patch_size": "temporal_patch_size",
}


class ImageProcessor:
    """Scales images to a whole number of tokens, each a square of `merge_size` x `merge_size` patches."""

    def __init__(self, config: ModelConfig, max_image_tokens: int) -> None:
        self.image_token_id = config.image_token_id
        self.max_image_tokens = max_image_tokens
        path, settings = _read_settings(config.folder)
        try:
            self.patch_size = config.vision_config["patch_size"]
            self.merge_size = config.vision_config["spatial_merge_size"]
            for name, key in _SIZE_KEYS.items():
                size = config.vision_config[key]
                if settings.get(name, size) != size:
                    raise ValueError(f"its {name} is {settings[name]!r}, but the model's is {size}")
            self.min_pixels = _area(settings, "min_pixels", "shortest_edge")
            self.max_pixels = _area(settings, "max_pixels", "longest_edge")
            self.resample = PIL.Image.Resampling(settings.get("resample", PIL.Image.Resampling.BICUBIC))
            self.levels = _levels(settings)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot use {path} ({problem}); use the model's own file") from None

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that one token covers."""
        return self.patch_size * self.merge_size

    def expand(
        self, token_ids: list[int], sources: Sequence[Any], loader: ImageLoader, max_model_len: int
    ) -> Prompt:
        """Return the prompt with each placeholder expanded to the tokens of its image.

        Images are decoded one at a time. Decoding stops as soon as the prompt is too long.
        """
        placeholders = [index for index, token in enumerate(token_ids) if token == self.image_token_id]
        repeats = np.ones(len(token_ids), np.int64)  # how many tokens each token becomes
        num_added = 0  # by the images so far
        images = []
        for index, source in zip(placeholders, sources, strict=True):
            with loader.open(source) as image:
                rows, columns = self.fit(image.height, image.width)
                start = index + num_added
                repeats[index] = rows * columns
                num_added += rows * columns - 1
                if len(token_ids) + num_added >= max_model_len:
                    size = (
                        f"at least {len(token_ids) + num_added} tokens with its images (see max_image_tokens)"
                    )
                    raise PromptTooLong(size, max_model_len)
                images.append(self._patchify(image, rows, columns, start))
        # The ids are not yet checked against the vocabulary, so they may not fit a machine integer.
        expanded = np.repeat(np.array(token_ids, object), repeats).tolist()
        return Prompt(expanded, images, self._rope_offsets(images, len(expanded)))

    def fit(self, height: int, width: int) -> tuple[int, int]:
        """Return an image's rows and columns of tokens: near its size and shape, within the area limits."""
        side = self.token_side
        rows = round(height / side)
        columns = round(width / side)
        area = rows * columns * side**2
        if area > self.max_pixels:
            rows, columns = self._shrink_to(self.max_pixels, height, width)
        elif area < self.min_pixels:
            factor = math.sqrt(self.min_pixels / (height * width))
            rows = math.ceil(height * factor / side)
            columns = math.ceil(width * factor / side)
            rows, columns = self._squeeze(rows, columns, self.max_pixels)
        if rows * columns > self.max_image_tokens:
            rows, columns = self._shrink_to(self.max_image_tokens * side**2, height, width)
        return rows, columns

    def _shrink_to(self, area: int, height: int, width: int) -> tuple[int, int]:
        factor = math.sqrt(height * width / area)
        rows = max(1, int(height / factor / self.token_side))
        columns = max(1, int(width / factor / self.token_side))
        return self._squeeze(rows, columns, area)

    def _squeeze(self, rows: int, columns: int, area: int) -> tuple[int, int]:
        """Cap each side to fit `area`.

        This distorts a very long image, which cannot be thinner than a token.
        """
        max_tokens = max(1, area // self.token_side**2)
        return min(rows, max_tokens), min(columns, max_tokens)

    def _patchify(self, image: PIL.Image.Image, rows: int, columns: int, start: int) -> Image:
        """Scale an image to `rows` x `columns` tokens, and cut it into patches."""
        patch = self.patch_size
        merge = self.merge_size
        grid = (rows * merge, columns * merge)
        resized = image.resize((columns * self.token_side, rows * self.token_side), self.resample)
        rgb = np.asarray(resized)  # [height, width, channels]

        # The patches of one token are consecutive, and each patch stores one channel after another.
        patches = rgb.reshape(rows, merge, patch, columns, merge, patch, _CHANNELS)
        # To [rows, columns, merge, merge, channels, patch, patch].
        patches = patches.transpose(0, 3, 1, 4, 6, 2, 5)
        return Image(
            start=start,
            num_tokens=rows * columns,
            digest=hashlib.sha256(repr(grid).encode() + rgb.tobytes()).digest(),
            grid=grid,
            pixels=patches.reshape(-1, _CHANNELS, patch * patch),
            levels=self.levels,
        )

    def _rope_offsets(self, images: list[Image], num_tokens: int) -> np.ndarray:
        """Return the M-RoPE position minus the cache position, for each token and axis.

        An image's tokens share one time position, and count rows and columns. The text after the image
        continues from the image's longer side.
        """
        offsets = np.zeros((num_tokens + 1, _ROPE_AXES), np.int32)
        # Each entry shifts its own position and all later ones.
        shifts = np.zeros((num_tokens + 1, 1), np.int32)
        for image in images:
            rows = image.grid[0] // self.merge_size
            columns = image.grid[1] // self.merge_size
            rope_positions = np.indices((1, rows, columns)).reshape(_ROPE_AXES, -1)
            cache_positions = np.arange(image.num_tokens)
            end = image.start + image.num_tokens
            offsets[image.start : end] = (rope_positions - cache_positions).T
            shifts[end] = max(rows, columns) - image.num_tokens
        return offsets + shifts.cumsum(axis=0, dtype=np.int32)


def _read_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Return the image processor's file and settings. transformers 5 saves them in processor_config.json."""
    path = folder / "processor_config.json"
    settings = read_json(path).get("image_processor") if path.exists() else None
    if not isinstance(settings, dict):
        path = folder / "preprocessor_config.json"
        settings = read_json(path)
    return path, {name: value for name, value in settings.items() if value is not None}


def _area(settings: dict[str, Any], name: str, newer_name: str) -> int:
    """Return a limit on an image's area. Despite its name, `newer_name` also counts pixels."""
    area = settings.get(name) or settings["size"][newer_name]
    check_number(f"{name} or {newer_name}", area, 1)
    return int(area)


def _levels(settings: dict[str, Any]) -> np.ndarray:
    """Return [channels, 256]: the model's input value for each byte value of each channel."""
    scale = 1
    if settings.get("do_rescale", True):
        scale = settings.get("rescale_factor", 1 / 255)
    levels = np.tile(np.arange(256) * scale, (_CHANNELS, 1)).astype(np.float32)
    if not settings.get("do_normalize", True):
        return levels

    mean = np.array(settings["image_mean"], np.float32).reshape(-1, 1)
    std = np.array(settings["image_std"], np.float32).reshape(-1, 1)
    if not (np.isfinite(mean).all() and (std > 0).all()):
        raise ValueError("image_mean must be finite, and image_std above 0")
    return (levels - mean) / std
