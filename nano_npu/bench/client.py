"""Streams requests from an OpenAI-compatible server, and notes when each chunk arrives."""

import argparse
import asyncio
import json
import math
import os
import random
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from tqdm.asyncio import tqdm

from nano_npu.cli import _json_object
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
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="of silence (default: 3600)")
    add(
        "--extra-body",
        type=_json_object,
        metavar="JSON",
        help="fields to set in each request; null removes one",
    )


class Client:
    def __init__(self, args: argparse.Namespace) -> None:
        if args.max_concurrency is not None:
            check_number("--max-concurrency", args.max_concurrency, 1, whole=True)
        if args.request_rate not in (None, math.inf):
            check_number("--request-rate", args.request_rate, 0.001)
        check_number("--timeout", args.timeout, 0.001)
        self.args = args
        self.url = re.sub(
            r"(/v1(/chat)?(/completions)?)?/*$", "", args.url if "://" in args.url else f"http://{args.url}"
        )
        key = args.api_key or os.environ.get("NANO_NPU_API_KEY")
        self.options: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            # Hosts with cards often set http_proxy, which cannot reach their own loopback.
            "trust_env": not re.match(r"\w+://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])([:/]|$)", self.url),
        }
        self.model = args.model or self._first_model()

    def _get(self, path: str) -> httpx.Response:
        return httpx.get(
            self.url + path, timeout=min(self.args.timeout, 30), **self.options
        ).raise_for_status()

    def _first_model(self) -> str:
        try:
            return self._get("/v1/models").json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{self.url}/v1/models names no model ({_reason(error)}); "
                "check that the server is up, and --url and --api-key, or give --model"
            ) from None

    def metrics(self) -> list[Sample]:
        """The server's Prometheus samples. There are none if it has no /metrics."""
        try:
            families = text_string_to_metric_families(self._get("/metrics").text)
            return [sample for family in families for sample in family.samples]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError):
            return []

    def send(self, bodies: list[Body], description: str) -> list[Reply]:
        """Send the requests at the rate and concurrency asked for. A failure is a reply with an `error`."""
        with suppress(ImportError, ValueError):  # each open request takes a file descriptor
            import resource

            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
        return asyncio.run(self._send_all(bodies, description))

    async def _send_all(self, bodies: list[Body], description: str) -> list[Reply]:
        slots = asyncio.Semaphore(self.args.max_concurrency or len(bodies))
        rng, arrivals = random.Random(self.args.seed), [0.0]
        for _ in bodies[1:]:
            arrivals.append(arrivals[-1] + rng.expovariate(self.args.request_rate or math.inf))

        async def send(body: Body, arrival: float) -> Reply:
            await asyncio.sleep(arrival)
            async with slots:
                return await self._stream(http, body)

        # No idle connections: httpx's pool takes quadratic time to sort through them.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(limits=limits, timeout=self.args.timeout, **self.options) as http:
            tasks = [asyncio.create_task(send(*pair)) for pair in zip(bodies, arrivals, strict=True)]
            return await tqdm.gather(*tasks, desc=description, unit="request")

    async def _stream(self, http: httpx.AsyncClient, body: Body) -> Reply:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": self.model} | body | _STREAMING | (self.args.extra_body or {})
        body = {name: value for name, value in body.items() if value is not None}
        reply = Reply(sent=_now())
        try:
            async with http.stream("POST", self.url + path, json=body) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise ValueError(f"HTTP {response.status_code}: {response.text:.300}")
                await _follow(response, reply)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            reply.error = _reason(error)
        except (LookupError, TypeError, AttributeError) as error:
            reply.error = f"a chunk is not in OpenAI's format ({error!r})"
        reply.ended = _now()
        return reply


def _now() -> float:
    return asyncio.get_running_loop().time()


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    """The data of each event. `aiter_lines` would also split at a U+2028 inside the text."""
    unfinished = b""
    async for block in response.aiter_bytes():
        *lines, unfinished = (unfinished + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()


async def _follow(response: httpx.Response, reply: Reply) -> None:
    finish_reason = None
    async for data in _events(response):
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
