"""Runs the vision tower once for each image, however many chunks and requests need its features."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from nano_npu.plan import ImageRows
from nano_npu.request import Image


class Tower(Protocol):
    """The part of a model that turns an image into features."""

    merge: int  # a square of `merge` x `merge` patches becomes one token

    def __call__(self, image: Image) -> Tensor:
        """[depth, tokens, H]. What the depths mean is up to the model."""

    def noise(self, grid: tuple[int, int]) -> Image:
        """An image of so many patches down and across, to try the tower on."""


class ImageEncoder:
    """Encodes images one at a time, and keeps the features of the most recent within a budget of tokens."""

    def __init__(self, tower: Tower, max_image_tokens: int, max_num_tokens: int) -> None:
        self.tower = tower
        self.max_image_tokens = max_image_tokens
        # Enough for one step's images, of which the first and the last may reach beyond it.
        self.budget = max_num_tokens + 2 * max_image_tokens
        self.cache: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest, least recently used first

    def __call__(self, parts: Sequence[ImageRows]) -> list[tuple[int, Tensor]]:
        """For each part of an image in the step, its first row in the batch and its features."""
        for part in parts:  # first, so that no newcomer evicts an image of this very step
            if part.image.digest in self.cache:
                self.cache.move_to_end(part.image.digest)
        # Copies, since a view would keep all of an image's features after they are evicted.
        return [(part.row, self._features(part.image)[:, part.first : part.last].clone()) for part in parts]

    def _features(self, image: Image) -> Tensor:
        if image.digest not in self.cache:
            while self._num_cached_tokens() + image.num_tokens > self.budget:
                self.cache.popitem(last=False)
            self.cache[image.digest] = self.tower(image)
        return self.cache[image.digest]

    def _num_cached_tokens(self) -> int:
        return sum(features.shape[1] for features in self.cache.values())

    def profile_run(self) -> Tensor:
        """Encode the largest image, and return as much memory as the cache may come to hold."""
        grid = (self.tower.merge, self.tower.merge * self.max_image_tokens)
        features = self.tower(self.tower.noise(grid))
        depth, _, hidden_size = features.shape
        return features.new_empty(depth, self.budget, hidden_size)
