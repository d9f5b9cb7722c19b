"""What the two processes say to each other, as pickles over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nano_npu.config import EngineConfig
from nano_npu.request import Logprob, Logprobs, Update
from nano_npu.server.config import ServerConfig

_HEADER_SIZE = 8  # bytes, which give the size of the pickle that follows

_SILENCE_MARGIN = 5.0  # seconds beyond `step_timeout`, in which the engine's own watchdog speaks first


class Setup(NamedTuple):
    """The first message. The HTTP process loads the tokenizer, and answers with True or a ValueError."""

    engine: EngineConfig  # its model is a folder by now
    server: ServerConfig


class Ready(NamedTuple):
    """The engine has loaded, so the HTTP process may begin to listen."""

    max_model_len: int
    device: str
    stats: dict[str, int]


class Call(NamedTuple):
    """From the HTTP process: call a method of `Engine` between two steps. It is all that process ever sends."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Report(NamedTuple):
    """From the engine, after each step and after each batch of calls."""

    answers: dict[int, Any]  # by the call's number: its result, or its exception
    updates: list[Update]
    stats: dict[str, int]


class Stop:
    """From the engine, for a signal. The first starts the drain, and the second cuts it short."""


def max_silence(config: EngineConfig) -> float:
    """Seconds without a message, after which a process counts as hung."""
    return config.step_timeout + _SILENCE_MARGIN


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER_SIZE, "big") + data


def receive(channel: socket.socket) -> Any:
    """Wait for a message. Raises ConnectionError once the other process has gone."""
    size = int.from_bytes(_read_exactly(channel, _HEADER_SIZE), "big")
    return pickle.loads(_read_exactly(channel, size))


async def receive_async(reader: asyncio.StreamReader) -> Any:
    """The same on an event loop, where the end may also be an IncompleteReadError."""
    size = int.from_bytes(await reader.readexactly(_HEADER_SIZE), "big")
    return pickle.loads(await reader.readexactly(size))


def _read_exactly(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        # With MSG_WAITALL this thread takes the GIL back only once, however large the message.
        part = channel.recv(size - len(data), socket.MSG_WAITALL)
        if not part:
            raise ConnectionError("the channel is closed")
        data += part
    return data


# A prompt's logprobs on their way between the processes.
#
# They come all at once. As objects, a long prompt's would take each process a second to pickle or unpickle,
# while every stream waited. As arrays they cross at once, and become objects where the reply is made.


class PackedLogprobs(Sequence[Logprobs | None]):
    """Reads like the list that it was made from."""

    def __init__(self, positions: Sequence[Logprobs | None]) -> None:
        rows = [logprobs or {} for logprobs in positions]
        self.offsets = np.cumsum([0, *map(len, rows)])  # [positions + 1], into the two below
        self.tokens = np.fromiter(chain.from_iterable(rows), np.int32)
        self.entries = np.array([entry[:2] for row in rows for entry in row.values()])  # logprob, rank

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
