"""A prompt's logprobs on their way between the processes.

They come all at once. As objects, a long prompt's would take each process a second to pickle or unpickle,
while every stream waited. As arrays they cross at once, and become objects where the reply is made.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from nano_npu.request import Logprob, Logprobs


class PackedLogprobs(Sequence[Logprobs | None]):
    """Reads like the list that it was made from."""

    def __init__(self, positions: Sequence[Logprobs | None]) -> None:
        rows = [logprobs or {} for logprobs in positions]
        self.offsets = np.cumsum([0, *map(len, rows)])  # [positions + 1], into the two below
        self.tokens = np.fromiter(chain.from_iterable(rows), np.int32)
        entries = chain.from_iterable(row.values() for row in rows)
        self.entries = np.fromiter(chain.from_iterable(entries), np.float64).reshape(-1, 2)  # logprob, rank

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return list(map(self._position, positions))
        return self._position(positions)

    def _position(self, position: int) -> Logprobs | None:
        row = slice(self.offsets[position], self.offsets[position + 1])
        pairs = zip(self.tokens[row].tolist(), self.entries[row].tolist(), strict=True)
        return {token: Logprob(logprob, int(rank)) for token, (logprob, rank) in pairs} or None
