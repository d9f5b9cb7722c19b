"""A client of any OpenAI-compatible server.

It streams requests at a set rate and concurrency, and records when each chunk arrives.
"""

import argparse
import asyncio
import json
import math
import os
import random
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import h11
import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from tqdm.asyncio import tqdm

from nano_npu.bench.report import one_line
from nano_npu.cli.flags import check_at_least, json_object

Body = dict[str, Any]

_DEFAULT_PORTS = {"http": 80, "https": 443}
_READ_SIZE = 2**16

# `continuous_usage_stats` puts a running token count into every chunk, on servers that support it.
_STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class TimedChunk(NamedTuple):
    """One choice of one server-sent event."""

    time: float
    text: str
    tokens_so_far: int | None  # the server's running count, if it gives one


@dataclass
class TimedReply:
    """The reply to one request. Times are in seconds, on the event loop's clock."""

    sent: float
    ended: float = math.nan
    chunks: list[TimedChunk] = field(default_factory=list)
    usage: Body = field(default_factory=dict)
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)


def duration_of(replies: list[TimedReply]) -> float:
    """Return the seconds from the first request to the last reply."""
    return max(reply.ended for reply in replies) - min(reply.sent for reply in replies)


async def stream(request: httpx.Request, tls: ssl.SSLContext, timeout: float) -> TimedReply:
    """Send one request, and record its reply. A failure sets the reply's `error`."""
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
    """POST with h11 directly, because httpx's client uses a full core at a few thousand chunks per second."""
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
    """Return a completion's text, or else a chat's reasoning and content."""
    if choice.get("text"):
        return choice["text"]
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return reasoning + (delta.get("content") or "")


def add_flags(parser: argparse.ArgumentParser, url: str | None) -> None:
    add = parser.add_argument_group("client").add_argument
    add("--url", "--base-url", default=url, help="the server, with or without /v1 (default: %(default)s)")
    add("--api-key", metavar="KEY", help="default: $NANO_NPU_API_KEY")
    add("--max-concurrency", "--parallel", type=int, metavar="N", help="open requests (default: no limit)")
    add("--request-rate", type=float, metavar="X", help="Poisson arrivals per second (default: all at once)")
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="for one request (default: 3600)")
    add("--extra-body", type=json_object, metavar="JSON", help="request fields to set; null removes one")


class Client:
    """The client of one server, configured by the flags."""

    def __init__(self, args: argparse.Namespace) -> None:
        check_at_least(args, max_concurrency=1, timeout=0.001)
        if args.request_rate != math.inf:
            check_at_least(args, request_rate=0.001)
        self.args = args
        self.url = _root(args.url)
        key = args.api_key or os.environ.get("NANO_NPU_API_KEY")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.tls = ssl.create_default_context()
        self.model = args.model or self._first_model()

    def _get(self, path: str) -> httpx.Response:
        # Like the timed requests, this request ignores http_proxy.
        with httpx.Client(headers=self.headers, verify=self.tls, trust_env=False, timeout=30) as http:
            return http.get(self.url + path).raise_for_status()

    def _first_model(self) -> str:
        try:
            return self._get("/v1/models").json()["data"][0]["id"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{self.url}/v1/models names no model ({one_line(error)}); "
                "check that the server is up, and --url and --api-key, or give --model"
            ) from None

    def metrics(self) -> list[Sample]:
        """Return the server's Prometheus samples, or none if it has no /metrics."""
        try:
            families = text_string_to_metric_families(self._get("/metrics").text)
            return [sample for family in families for sample in family.samples]
        except (httpx.HTTPError, ValueError):
            return []

    def describe(self) -> dict[str, str]:
        """Return the labels of the server's info metrics, which may include its `device`."""
        samples = [sample for sample in self.metrics() if sample.name.endswith("_info")]
        labels = {name: value for sample in samples for name, value in sample.labels.items()}
        return labels | {"url": self.url, "model": self.model}

    def send(self, bodies: list[Body], description: str) -> list[TimedReply]:
        """Send the requests at the rate and concurrency asked for. A failure is a reply with an `error`."""
        with suppress(ImportError, ValueError):  # Windows has no limit on open files, and macOS may refuse
            import resource

            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # one file per request
        requests = []
        for body in bodies:
            path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            body = {"model": self.model} | body | _STREAMING | (self.args.extra_body or {})
            body = {name: value for name, value in body.items() if value is not None}
            requests.append(httpx.Request("POST", self.url + path, json=body, headers=self.headers))
        return asyncio.run(self._send_all(requests, description))

    async def _send_all(self, requests: list[httpx.Request], description: str) -> list[TimedReply]:
        concurrency = asyncio.Semaphore(self.args.max_concurrency or len(requests))
        rng = random.Random(self.args.seed)
        rate = self.args.request_rate or math.inf
        gaps = [rng.expovariate(rate) for _ in requests[1:]]
        arrivals = accumulate(gaps, initial=0.0)

        async def send(request: httpx.Request, arrival: float) -> TimedReply:
            await asyncio.sleep(arrival)
            async with concurrency:
                return await stream(request, self.tls, self.args.timeout)

        tasks = map(asyncio.create_task, map(send, requests, arrivals))
        return await tqdm.gather(*tasks, desc=description, unit="request")


def _root(url: str) -> str:
    """Return the server's address without the API's paths."""
    with_scheme = url if "://" in url else f"http://{url}"
    root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", with_scheme)
    with suppress(httpx.InvalidURL):
        parts = httpx.URL(root)
        if parts.scheme in ("http", "https") and parts.host and (parts.port or 0) < 2**16:
            return root
    raise ValueError(f"--url {url} is not like http://HOST:PORT")
