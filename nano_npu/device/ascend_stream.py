"""A card's events and uploads. Made the usual way, each would cost the host as much as ten launches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class NpuEvent:
    """torch_npu's event makes a new `Stream` object for each `record`. This keeps one while it is current."""

    def __init__(self, npu: Any, index: int) -> None:
        self.npu = npu
        self.index = index
        self.event = npu.Event()
        self.stream = npu.current_stream(index)

    def record(self) -> None:
        if torch.accelerator.current_stream(self.index).stream_id != self.stream.stream_id:
            self.stream = self.npu.current_stream(self.index)
        self.event.record(self.stream)

    def synchronize(self) -> None:
        self.event.synchronize()

    def query(self) -> bool:
        """Whether `synchronize` would return at once."""
        return self.event.query()


class Upload:
    """A pinned buffer that is kept from one copy to the next, to spare the allocator."""

    def __init__(self, staged: Tensor, done: NpuEvent) -> None:
        self.staged = staged
        self.values = staged.numpy()
        self.done = done

    def start(self, target: Tensor, array: np.ndarray) -> None:
        """The last copy must be done."""
        self.values[:] = array
        target.copy_(self.staged, non_blocking=True)
        self.done.record()
