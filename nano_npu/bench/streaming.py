"""One streamed request to an OpenAI-compatible server, and when each of its chunks arrived."""

import asyncio
import json
import math
import ssl
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h11
import httpx

from nano_npu.bench.report import one_line

Body = dict[str, Any]

_DEFAULT_PORTS = {"http": 80, "https": 443}
_READ_SIZE = 2**16


class TimedChunk(NamedTuple):
    """One choice of one server-sent event."""

    time: float
    text: str
    tokens_so_far: int | None  # the server's running count, if it gives one


@dataclass
class TimedReply:
    """What came back for one request. Times are in seconds, on the event loop's clock."""

    sent: float
    ended: float = math.nan
    chunks: list[TimedChunk] = field(default_factory=list)
    usage: Body = field(default_factory=dict)
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)


def duration_of(replies: list[TimedReply]) -> float:
    """From the first request to the last reply."""
    return max(reply.ended for reply in replies) - min(reply.sent for reply in replies)


async def stream(request: httpx.Request, tls: ssl.SSLContext, timeout: float) -> TimedReply:
    """A failure is a reply with an `error`."""
    reply = TimedReply(sent=_now())
    try:
        async with aclosing(_response_lines(request, tls)) as lines:
            await asyncio.wait_for(_record(lines, reply), timeout)
    except asyncio.TimeoutError:
        reply.error = f"not finished within the --timeout of {timeout:g} s"
    except (OSError, h11.ProtocolError, ValueError) as error:
        reply.error = one_line(error)
    except (LookupError, TypeError, AttributeError) as error:
        reply.error = f"a chunk is not in OpenAI's format ({error!r})"
    reply.ended = _now()
    return reply


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _response_lines(request: httpx.Request, tls: ssl.SSLContext) -> AsyncGenerator[bytes, None]:
    """POST with h11 alone, since httpx's client fills a core at a few thousand chunks a second."""
    url = request.url
    port = url.port or _DEFAULT_PORTS[url.scheme]
    reader, writer = await asyncio.open_connection(url.host, port, ssl=tls if url.scheme == "https" else None)
    with closing(writer):
        http = h11.Connection(h11.CLIENT)
        head = h11.Request(method="POST", target=url.raw_path, headers=request.headers.raw)
        writer.write(http.send(head) + http.send(h11.Data(request.content)) + http.send(h11.EndOfMessage()))

        status = 0
        unread = b""  # an unfinished line, or the whole body of an error
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(_READ_SIZE))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                unread += event.data
                if status == 200:
                    *lines, unread = unread.split(b"\n")
                    for line in lines:
                        yield line
    if status != 200:
        message = " ".join(unread.decode(errors="replace").split())
        raise ValueError(f"HTTP {status}: {message:.300}")


async def _record(lines: AsyncIterable[bytes], reply: TimedReply) -> None:
    finish_reason = None
    async for line in lines:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            finish_reason = finish_reason or "stop"
            continue

        arrived = _now()
        event = json.loads(data)
        if event.get("error"):
            raise ValueError(f"the stream reports an error: {event['error']!s:.300}")
        usage = event.get("usage") or {}
        if usage:
            reply.usage = usage
        for choice in event.get("choices") or ():
            reply.chunks.append(TimedChunk(arrived, _text(choice), usage.get("completion_tokens")))
            finish_reason = choice.get("finish_reason") or finish_reason
    if finish_reason in (None, "error", "abort"):
        raise ValueError(f"the stream ended early, with the finish reason {finish_reason}")


def _text(choice: Body) -> str:
    """A completion's text, or else a chat's reasoning and content."""
    if choice.get("text"):
        return choice["text"]
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return reasoning + (delta.get("content") or "")
