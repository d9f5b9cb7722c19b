"""A step's inputs, as the model sees them: T tokens of B requests, padding included."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Indices(NamedTuple):
    """Views of one int32 buffer on the device. A graph keeps their addresses, and each step refills them."""

    # Those with a row per token come first, so that their addresses do not depend on B.
    sources: Tensor  # [T] where in that buffer each token's id is
    positions: Tensor  # [T, A] for rope
    slot_mapping: Tensor  # [T, 1] block * block_size + offset: where its KV goes
    state_writes: Tensor  # [T] the slot for the recurrent state after it
    token_ids: Tensor  # [T] those that the host knows
    logits_indices: Tensor  # [T] the rows to sample, followed by zeros
    query_ends: Tensor  # [B] running totals of the requests' tokens
    kv_lens: Tensor  # [B] their lengths, these tokens included
    state_reads: Tensor  # [B]
    block_table: Tensor  # [B, W]


@dataclass
class Batch:
    on_device: Indices
    on_host: Indices  # the same, as numpy arrays
    query_len: int  # the tokens of each request in a uniform decode batch; 0 in a mixed batch
    images: Sequence[tuple[int, Tensor]] = ()  # each picture's first row, and its features [depth, rows, H]
    # Set while a piecewise graph is captured; see `between_graphs`.
    split: Callable[..., Tensor] | None = None
    shared: dict[Any, Any] = field(default_factory=dict)  # what one layer works out for the others

    def __post_init__(self) -> None:
        # Fused attention takes lengths as host lists. Given a device tensor, it syncs for each element.
        self.query_ends: list[int] = self.on_host.query_ends.tolist()
        self.kv_lens: list[int] = self.on_host.kv_lens.tolist()

    @property
    def query_lens(self) -> list[int]:
        return np.diff(self.query_ends, prepend=0).tolist()

    def between_graphs(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`function(batch, *tensors)`, for work that depends on the requests and not just on their tokens.

        Piecewise graphs end before such a call, and leave it to run eagerly.
        """
        return self.split(function, *tensors) if self.split else function(self, *tensors)
