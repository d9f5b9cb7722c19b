"""The messages between the engine and the HTTP process, sent as pickles over a private socket pair."""

import asyncio
import pickle
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nano_npu.config import EngineConfig
from nano_npu.request import Logprob, Logprobs, Update
from nano_npu.server.config import ServerConfig

_HEADER_SIZE = 8  # bytes; the header gives the size of the pickle that follows

_SILENCE_MARGIN = 5.0  # seconds added to `step_timeout`, so that the engine's own watchdog reports first

_profiles: list[AbstractContextManager[Any]] = []  # the one that is running on this rank, if any


class Setup(NamedTuple):
    """The first message. The HTTP process loads the tokenizer, and answers with True or a ValueError."""

    engine: EngineConfig  # `engine.model` is already a folder
    server: ServerConfig


class Ready(NamedTuple):
    """The engine has loaded, so the HTTP process may begin to listen."""

    max_model_len: int
    max_num_seqs: int  # of all the attention groups
    device: str
    stats: dict[str, int]


class Call(NamedTuple):
    """The HTTP process's only message while serving: call a method of `Engine` between two steps."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Report(NamedTuple):
    """Sent by the engine after each step, and after each batch of calls."""

    answers: dict[int, Any]  # by the call's number: its result, or its exception
    updates: list[Update]
    stats: dict[str, int]


class Stop:
    """Sent by the engine on SIGTERM or SIGINT. The first starts draining, and the second ends it early."""


def max_silence(config: EngineConfig) -> float:
    """Return the seconds without a message after which a process counts as hung."""
    return config.step_timeout + _SILENCE_MARGIN


def start_profile(worker: Any, folder: str) -> None:
    """For `Engine.on_every_rank`. It is here so that the ranks need not import the routes."""
    if _profiles:
        raise ValueError("a profile is already running; call /stop_profile first")
    profile = worker.device.profile(folder)
    profile.__enter__()
    _profiles.append(profile)


def stop_profile(worker: Any) -> None:
    if not _profiles:
        raise ValueError("no profile is running; call /start_profile first")
    _profiles.pop().__exit__(None, None, None)


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER_SIZE, "big") + data


def receive(channel: socket.socket) -> Any:
    """Wait for a message. Raises ConnectionError if the other process has exited."""
    size = int.from_bytes(_read_exactly(channel, _HEADER_SIZE), "big")
    return pickle.loads(_read_exactly(channel, size))


async def receive_async(reader: asyncio.StreamReader) -> Any:
    """Like `receive`, on an event loop. A closed channel may also raise IncompleteReadError."""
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


class PackedLogprobs(Sequence[Logprobs | None]):
    """A prompt's logprobs as arrays, which can be read like the original list.

    They all arrive in one update. As objects, a long prompt's logprobs would take a second to pickle or
    unpickle, and every stream would wait. The arrays become objects only when the reply is built.
    """

    def __init__(self, positions: Sequence[Logprobs | None]) -> None:
        rows = [logprobs or {} for logprobs in positions]
        self.offsets = np.cumsum([0, *map(len, rows)])  # [positions + 1], into `tokens` and `entries`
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
