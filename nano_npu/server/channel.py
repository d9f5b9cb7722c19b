"""What the two processes say to each other, as pickles over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from typing import Any, NamedTuple

from nano_npu.config import EngineConfig
from nano_npu.request import Prompt, SamplingParams, Update
from nano_npu.server.config import ServerConfig

_HEADER_SIZE = 8  # bytes, which give the size of the pickle that follows

# Each process watches the other. Silence is counted in pings and not by the clock, so Ctrl-Z is no hang.
PING_PERIOD = 1.0  # seconds
_SILENCE_MARGIN = 5.0  # seconds beyond `step_timeout`, in which the engine's own watchdog speaks first


class Setup(NamedTuple):
    """The first message. The HTTP process loads the tokenizer and answers with None or a ValueError."""

    engine: EngineConfig  # its model is a folder by now
    server: ServerConfig


class Ready(NamedTuple):
    """The engine has loaded, so the HTTP process may begin to listen."""

    config: EngineConfig
    max_model_len: int
    device: str
    stats: dict[str, int]


class Add(NamedTuple):
    """Every choice of one HTTP request. Their ids count up from `first_id`."""

    first_id: int
    prompts: list[Prompt]  # each has `params.n` choices
    params: SamplingParams


class Abort(NamedTuple):
    """Sequences that nobody waits for any longer."""

    request_ids: list[int]


class ResetPrefixCache(NamedTuple):
    """Each is answered by a `WasReset`, in order."""


class WasReset(NamedTuple):
    """The cache is not reset while there are requests."""

    done: bool


class Ping(NamedTuple):
    """The HTTP process is alive. The report that answers it shows that the engine's loop is too."""


class Report(NamedTuple):
    """Sent after each step, and after each batch of other messages."""

    admissions: dict[int, Exception | None]  # by `first_id`; None accepts
    updates: list[Update]
    stats: dict[str, int]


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
        # MSG_WAITALL takes the GIL back once, however large the message.
        part = channel.recv(size - len(data), socket.MSG_WAITALL)
        if not part:
            raise ConnectionError("the channel is closed")
        data += part
    return data
