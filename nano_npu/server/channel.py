"""What the two processes say to each other, as pickles over a socket pair that only they hold."""

import logging
import pickle
import socket
from typing import Any, NamedTuple

from nano_npu.config import EngineConfig
from nano_npu.request import Prompt, SamplingParams, Update
from nano_npu.server.config import ServerConfig

HEADER_SIZE = 8


class Setup(NamedTuple):
    """The first message. The HTTP process loads the tokenizer and answers with None or a ValueError."""

    engine: EngineConfig  # its model is a folder by now
    server: ServerConfig


class Ready(NamedTuple):
    max_model_len: int
    device: str
    stats: dict[str, int]


class Add(NamedTuple):
    """Every choice of one HTTP request. Their ids count up from `first_id`."""

    first_id: int
    choices: list[tuple[Prompt, SamplingParams, int]]


class Abort(NamedTuple):
    request_ids: list[int]


class Report(NamedTuple):
    """Sent after each step, and after each batch of `Add` and `Abort`."""

    admissions: dict[int, Exception | None]  # by `first_id`; None accepts
    updates: list[Update]
    stats: dict[str, int]


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(HEADER_SIZE, "big") + data


def receive(link: socket.socket) -> Any:
    """Wait for a message. Raises ConnectionError once the other process has gone."""

    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            # MSG_WAITALL takes the GIL back once, however large the message.
            if not (part := link.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError("the link is closed")
            data += part
        return data

    return pickle.loads(read(int.from_bytes(read(HEADER_SIZE), "big")))


def start_logging() -> None:
    """Both processes write to one terminal, in one format."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("nano_npu").setLevel(logging.INFO)
