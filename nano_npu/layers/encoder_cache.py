"""Runs the vision tower once for each picture, however many chunks and requests need its features."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor

from nano_npu.models.vision import VisionTower
from nano_npu.plan import ImageRows


class ImageEncoder:
    """Pictures are encoded one at a time, and the features of the most recent are kept within a budget."""

    def __init__(self, tower: VisionTower, max_image_tokens: int, max_num_tokens: int) -> None:
        self.tower, self.max_image_tokens = tower, max_image_tokens
        # One step's pictures, two of them cut by its ends.
        self.budget = max_num_tokens + 2 * max_image_tokens
        self.cache: OrderedDict[bytes, Tensor] = OrderedDict()

    def __call__(self, parts: Sequence[ImageRows]) -> list[tuple[int, Tensor]]:
        for image, *_ in parts:  # first, so that no newcomer evicts a picture of this very step
            if image.digest in self.cache:
                self.cache.move_to_end(image.digest)
        features = []
        for image, first, last, row in parts:
            if image.digest not in self.cache:
                while sum(kept.shape[1] for kept in self.cache.values()) + image.num_tokens > self.budget:
                    self.cache.popitem(last=False)
                self.cache[image.digest] = self.tower(image)
            # A copy, since a view would keep all of the picture's features after they are evicted.
            features.append((row, self.cache[image.digest][:, first:last].clone()))
        return features

    def profile_run(self) -> Tensor:
        """Encode the largest picture, and return as much memory as the cache may come to hold."""
        grid = (self.tower.merge, self.tower.merge * self.max_image_tokens)
        features = self.tower(self.tower.noise(grid))
        return features.new_empty(len(features), self.budget, features.shape[2])
