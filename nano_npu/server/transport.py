"""Bytes in and out: a request's body, a JSON response and server-sent events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from nano_npu.server.errors import ApiError

Json = dict[str, Any]

DONE_EVENT = "data: [DONE]\n\n"


async def read_body(request: Request, max_mib: float) -> bytes:
    announced_size = int(request.headers.get("content-length", 0))
    data = bytearray()
    async for part in request.stream():
        data += part
        if max(announced_size, len(data)) > max_mib * 2**20:
            raise ApiError(413, f"the body is above {max_mib:g} MiB; send less or raise --max-body-mib")
    return bytes(data)


def json_response(content: Json, status: int = 200) -> Response:
    data = json.dumps(content, ensure_ascii=False).encode(errors="backslashreplace")
    return Response(data, status, media_type="application/json")


def event(content: Json) -> str:
    # ASCII only: some clients split lines at U+2028 and its kin.
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def event_stream_response(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that no proxy holds events back
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
