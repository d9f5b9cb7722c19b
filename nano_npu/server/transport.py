"""Bytes in and out: a request's body, a JSON response and server-sent events."""

import json
import threading
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nano_npu.server.budget import BODY_BYTE, MIB, Account, Budget
from nano_npu.server.errors import ApiError

Json = dict[str, Any]

DONE_EVENT = "data: [DONE]\n\n"

# A parser holds the GIL from start to end, and makes an object of 64 bytes from the two of "{}".
MAX_JSON_VALUES = 5_000_000
MAX_JSON_OBJECTS = 500_000  # strings, lists and objects, which cost several times what numbers do

_PIECE_SIZE = 2**18  # bytes written at once
_JSON_BATCH = 4096  # fragments of JSON joined at once, since each is an object of 50 bytes or more
_WHOLE_ENCODER = json.JSONEncoder(ensure_ascii=False)
_EVENT_ENCODER = json.JSONEncoder(separators=(",", ":"))  # ASCII only: some clients split lines at U+2028


@dataclass
class Accounting:
    """Middleware that gives each request an account, which stays open until the client has the reply."""

    app: ASGIApp
    budget: Budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        account = Account(self.budget)

        async def send_in_pieces(message: Message) -> None:
            """Each piece waits for the client. One large write would return at once, and lie in a buffer."""
            body = message.get("body", b"")
            if len(body) <= _PIECE_SIZE:
                return await send(message)
            with account.holding(len(body)):
                for start in range(0, len(body), _PIECE_SIZE):
                    await send({**message, "body": body[start : start + _PIECE_SIZE], "more_body": True})
            await send({**message, "body": b""})

        scope["account"] = account
        with closing(account):
            await self.app(scope, receive, send_in_pieces)


def account_of(request: Request) -> Account:
    return request.scope["account"]


# In


async def read_body(request: Request, max_mib: float) -> bytes:
    announced_size = int(request.headers.get("content-length", 0))
    data = bytearray()
    async for part in request.stream():
        if max(announced_size, len(data) + len(part)) > max_mib * MIB:
            message = f"the body is above {max_mib:g} MiB; send less or raise --max-body-mib"
            raise ApiError(413, message, code="body_too_large")
        account_of(request).charge(len(part) * BODY_BYTE)
        data += part
    return bytes(data)


def count_json_values(data: bytes) -> int:
    """About how many values parsing would make. Raises ApiError if they are too many."""
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # now every quote opens or closes a string
    num_strings = data.count(b'"') // 2
    _check_count(num_strings, MAX_JSON_OBJECTS, "strings, lists and objects")
    structure = b"".join(data.split(b'"')[::2])
    num_containers = structure.count(b"[") + structure.count(b"{")
    _check_count(num_strings + num_containers, MAX_JSON_OBJECTS, "strings, lists and objects")
    num_values = num_containers + structure.count(b",") + structure.count(b":")
    _check_count(num_values, MAX_JSON_VALUES, "values")
    return num_values


def _check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ApiError(413, f"the body has over {limit:,} JSON {things}; send less", code="body_too_large")


# Out


def json_response(content: Json | list[Json], status: int = 200) -> Response:
    data = _encode(_WHOLE_ENCODER, content).encode(errors="backslashreplace")
    return Response(data, status, media_type="application/json")


def event(content: Json) -> str:
    return f"data: {_encode(_EVENT_ENCODER, content)}\n\n"


def event_stream_response(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that no proxy holds events back
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


def _encode(encoder: json.JSONEncoder, content: Json | list[Json]) -> str:
    """Large replies are made on workers. There the quick encoder would hold the GIL until it had finished."""
    if threading.current_thread() is threading.main_thread():
        return encoder.encode(content)
    pieces = encoder.iterencode(content)
    batches = []
    while batch := "".join(islice(pieces, _JSON_BATCH)):
        batches.append(batch)
    return "".join(batches)
