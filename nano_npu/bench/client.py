"""A client of any OpenAI-compatible server, which sends requests at a set rate and concurrency."""

import argparse
import asyncio
import math
import os
import random
import re
import ssl
from contextlib import suppress
from itertools import accumulate

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from tqdm.asyncio import tqdm

from nano_npu.bench.report import one_line
from nano_npu.bench.streaming import Body, TimedReply, stream
from nano_npu.cli.flags import json_object
from nano_npu.config import check_number

# The second option puts a running count of tokens into every chunk, on the servers that know it.
_STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def add_flags(parser: argparse.ArgumentParser, url: str | None) -> None:
    add = parser.add_argument_group("client").add_argument
    add("--url", "--base-url", default=url, help="the server, with or without /v1 (default: %(default)s)")
    add("--api-key", metavar="KEY", help="default: $NANO_NPU_API_KEY")
    add("--max-concurrency", "--parallel", type=int, metavar="N", help="open requests (default: no limit)")
    add("--request-rate", type=float, metavar="X", help="Poisson arrivals a second (default: all at once)")
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="for one request (default: 3600)")
    add("--extra-body", type=json_object, metavar="JSON", help="request fields to set; null removes one")


class Client:
    """One server, reached as the flags say."""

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
                f"{self.url}/v1/models names no model ({one_line(error)}); "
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

    def send(self, bodies: list[Body], description: str) -> list[TimedReply]:
        """Send the requests at the rate and concurrency asked for. A failure is a reply with an `error`."""
        _allow_many_connections()
        requests = [self._request(body) for body in bodies]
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

        tasks = [
            asyncio.create_task(send(request, arrival))
            for request, arrival in zip(requests, arrivals, strict=True)
        ]
        return await tqdm.gather(*tasks, desc=description, unit="request")

    def _request(self, body: Body) -> httpx.Request:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": self.model} | body | _STREAMING | (self.args.extra_body or {})
        body = {name: value for name, value in body.items() if value is not None}
        return httpx.Request("POST", self.url + path, json=body, headers=self.headers)


def _allow_many_connections() -> None:
    """Each open request takes a descriptor, so lift the soft limit on those."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS may refuse
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _root(url: str) -> str:
    """The server's address without the API's own paths."""
    with_scheme = url if "://" in url else f"http://{url}"
    root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", with_scheme)
    with suppress(httpx.InvalidURL):
        parts = httpx.URL(root)
        if parts.scheme in ("http", "https") and parts.host and (parts.port or 0) < 2**16:
            return root
    raise ValueError(f"--url {url} is not like http://HOST:PORT")
