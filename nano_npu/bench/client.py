"""Streams requests from an OpenAI-compatible server, and notes when each chunk arrives."""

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

from nano_npu.cli.flags import json_object
from nano_npu.config import check_number

Body = dict[str, Any]

# The second option puts a running count of tokens into every chunk, on the servers that know it.
_STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class Chunk(NamedTuple):
    time: float
    text: str
    tokens_so_far: int | None


@dataclass
class Reply:
    sent: float
    ended: float = math.nan
    chunks: list[Chunk] = field(default_factory=list)
    usage: Body = field(default_factory=dict)
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)


def add_flags(parser: argparse.ArgumentParser, url: str | None) -> None:
    add = parser.add_argument_group("client").add_argument
    add("--url", "--base-url", default=url, help="the server, with or without /v1 (default: %(default)s)")
    add("--api-key", metavar="KEY", help="default: $NANO_NPU_API_KEY")
    add("--max-concurrency", "--parallel", type=int, metavar="N", help="open requests (default: no limit)")
    add("--request-rate", type=float, metavar="X", help="Poisson arrivals a second (default: all at once)")
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="for one request (default: 3600)")
    add("--extra-body", type=json_object, metavar="JSON", help="request fields to set; null removes one")


class Client:
    def __init__(self, args: argparse.Namespace) -> None:
        if args.max_concurrency is not None:
            check_number("--max-concurrency", args.max_concurrency, 1, whole=True)
        if args.request_rate not in (None, math.inf):
            check_number("--request-rate", args.request_rate, 0.001)
        check_number("--timeout", args.timeout, 0.001)
        self.args = args
        self.url = _root(args.url)
        key = args.api_key or os.environ.get("NANO_NPU_API_KEY")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.tls = ssl.create_default_context()
        self.model = args.model or self._first_model()

    def _get(self, path: str) -> httpx.Response:
        # Like the timed requests, it goes straight to the server, whatever http_proxy says.
        with httpx.Client(headers=self.headers, verify=self.tls, trust_env=False, timeout=30) as http:
            return http.get(self.url + path).raise_for_status()

    def _first_model(self) -> str:
        try:
            return self._get("/v1/models").json()["data"][0]["id"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{self.url}/v1/models names no model ({_reason(error)}); "
                "check that the server is up, and --url and --api-key, or give --model"
            ) from None

    def metrics(self) -> list[Sample]:
        """The server's Prometheus samples. There are none if it has no /metrics."""
        try:
            families = text_string_to_metric_families(self._get("/metrics").text)
            return [sample for family in families for sample in family.samples]
        except (httpx.HTTPError, ValueError):
            return []

    def describe(self) -> dict[str, str]:
        """What the server says of itself in its info metrics, which may name its `device`."""
        samples = [sample for sample in self.metrics() if sample.name.endswith("_info")]
        labels = {name: value for sample in samples for name, value in sample.labels.items()}
        return labels | {"url": self.url, "model": self.model}

    def send(self, bodies: list[Body], description: str) -> list[Reply]:
        """Send the requests at the rate and concurrency asked for. A failure is a reply with an `error`."""
        with suppress(ImportError, ValueError):  # each request takes a descriptor, so lift the soft limit
            import resource

            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
        return asyncio.run(self._send_all(list(map(self._request, bodies)), description))

    async def _send_all(self, requests: list[httpx.Request], description: str) -> list[Reply]:
        slots = asyncio.Semaphore(self.args.max_concurrency or len(requests))
        rng, rate = random.Random(self.args.seed), self.args.request_rate or math.inf
        arrivals = accumulate((rng.expovariate(rate) for _ in requests[1:]), initial=0.0)

        async def send(request: httpx.Request, arrival: float) -> Reply:
            await asyncio.sleep(arrival)
            async with slots:
                return await self._stream(request)

        tasks = [asyncio.create_task(send(*pair)) for pair in zip(requests, arrivals, strict=True)]
        return await tqdm.gather(*tasks, desc=description, unit="request")

    def _request(self, body: Body) -> httpx.Request:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": self.model} | body | _STREAMING | (self.args.extra_body or {})
        body = {name: value for name, value in body.items() if value is not None}
        return httpx.Request("POST", self.url + path, json=body, headers=self.headers)

    async def _stream(self, request: httpx.Request) -> Reply:
        reply = Reply(sent=_now())
        try:
            async with aclosing(_post(request, self.tls)) as lines:
                await asyncio.wait_for(_follow(lines, reply), self.args.timeout)
        except asyncio.TimeoutError:
            reply.error = f"not finished within the --timeout of {self.args.timeout:g} s"
        except (OSError, h11.ProtocolError, ValueError) as error:
            reply.error = _reason(error)
        except (LookupError, TypeError, AttributeError) as error:
            reply.error = f"a chunk is not in OpenAI's format ({error!r})"
        reply.ended = _now()
        return reply


def _root(url: str) -> str:
    """The server's address without the API's own paths."""
    root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url if "://" in url else f"http://{url}")
    with suppress(httpx.InvalidURL):
        parts = httpx.URL(root)
        if parts.scheme in ("http", "https") and parts.host and (parts.port or 0) < 2**16:
            return root
    raise ValueError(f"--url {url} is not like http://HOST:PORT")


def _now() -> float:
    return asyncio.get_running_loop().time()


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


async def _post(request: httpx.Request, tls: ssl.SSLContext) -> AsyncGenerator[bytes, None]:
    """The lines of the response. httpx's own client fills a core at a few thousand chunks a second."""
    url, secure = request.url, request.url.scheme == "https"
    port = url.port or (443 if secure else 80)
    reader, writer = await asyncio.open_connection(url.host, port, ssl=tls if secure else None)
    with closing(writer):
        http, status, unread = h11.Connection(h11.CLIENT), 0, b""
        head = h11.Request(method="POST", target=url.raw_path, headers=request.headers.raw)
        writer.write(http.send(head) + http.send(h11.Data(request.content)) + http.send(h11.EndOfMessage()))
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(2**16))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                unread += event.data
                if status == 200:
                    *lines, unread = unread.split(b"\n")
                    for line in lines:
                        yield line
    if status != 200:
        raise ValueError(f"HTTP {status}: {' '.join(unread.decode(errors='replace').split()):.300}")


async def _follow(lines: AsyncIterable[bytes], reply: Reply) -> None:
    finish_reason = None
    async for line in lines:
        if not line.startswith(b"data:"):
            continue
        data = line[5:].strip()
        if data == b"[DONE]":
            finish_reason = finish_reason or "stop"
            continue
        arrived, event = _now(), json.loads(data)
        if event.get("error"):
            raise ValueError(f"the stream reports an error: {event['error']!s:.300}")
        usage = event.get("usage") or {}
        reply.usage = usage or reply.usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
            text = choice.get("text") or thought + (delta.get("content") or "")
            reply.chunks.append(Chunk(arrived, text, usage.get("completion_tokens")))
            finish_reason = choice.get("finish_reason") or finish_reason
    if finish_reason in (None, "error", "abort"):
        raise ValueError(f"the stream ended early, with the finish reason {finish_reason}")
