"""The HTTP level: API errors, the memory budget of requests, reading a body, JSON and server-sent events."""

import json
import logging
import threading
from collections.abc import MutableMapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nano_npu.request import Prompt, SamplingParams, Update

logger = logging.getLogger(__name__)


CLIENT_HAS_GONE = 499  # nginx's status for a disconnected client; no client ever reads it

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

MIB = 2**20

# The estimated cost of CPython's objects, in bytes.
BODY_BYTE = 8  # while a body becomes a prompt, it exists raw, parsed, rendered and tokenised
PARSED_BODY_BYTE = 2  # once the prompt is made
JSON_VALUE = 48
_TOKEN = 48
_LOGPROB = 512  # it exists in the engine's update, in the reply's objects, and as JSON

# Large requests may use only a part of the budget, so that they never block ordinary requests.
_LARGE_REQUEST = MIB
_SHARE_OF_LARGE_REQUESTS = 0.75

Json = dict[str, Any]

DONE_EVENT = "data: [DONE]\n\n"

# A JSON parser holds the GIL until it finishes, and turns the two bytes "{}" into a 64-byte object.
MAX_JSON_VALUES = 5_000_000
MAX_JSON_OBJECTS = 500_000  # strings, lists and objects, which cost several times what numbers do

_PIECE_SIZE = 2**18  # bytes written at once
_JSON_BATCH = 4096  # fragments of JSON joined at once, since each is an object of 50 bytes or more
_BODY_ENCODER = json.JSONEncoder(ensure_ascii=False)
_EVENT_ENCODER = json.JSONEncoder(separators=(",", ":"))  # ASCII only: some clients split lines at U+2028


class ApiError(Exception):
    """An error in OpenAI's format. It becomes the reply, or the last event of a stream."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
        self.cause = code or kind  # for the log: it contains no client data
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def client_has_gone() -> ApiError:
    return ApiError(CLIENT_HAS_GONE, "the client has disconnected")


def log_refusal(scope: MutableMapping[str, Any], status: int, cause: str) -> None:
    """Log one line for a rejected or failed request. It names the route, and not the path that was sent."""
    if status == CLIENT_HAS_GONE or scope.get("is_logged"):
        return
    scope["is_logged"] = True
    route = scope.get("route_name", "no route")
    host, _ = scope.get("client") or ("an unknown host", None)
    logger.warning("refused a request from %s to %s: %d %s", host, route, status, cause)


# The memory budget limits each request, and all of them together. Memory is estimated from sizes, and charged
# before it is allocated.


class Budget:
    """The bytes that all the open requests share."""

    def __init__(self, size_mib: float) -> None:
        self.size = int(size_mib * MIB)
        self.used = 0
        self.lock = threading.RLock()  # worker threads also charge the budget


@dataclass
class Account:
    """One request's part of the budget, from its first byte until its reply has been sent."""

    budget: Budget
    held: int = 0
    is_closed: bool = False

    def charge(self, num_bytes: int) -> None:
        """Reserve memory, or raise ApiError. Only the request that asks for more is rejected."""
        budget = self.budget
        with budget.lock:
            needed = self.held + num_bytes
            limit = budget.size
            if needed > _LARGE_REQUEST:
                limit = int(limit * _SHARE_OF_LARGE_REQUESTS)
            if needed > limit:
                problem = f"the request needs over {limit / MIB:.0f} MiB of memory"
                remedy = "split it, ask for fewer logprobs, or raise --max-request-memory-mib"
                raise ApiError(413, f"{problem}; {remedy}", code="request_too_large")
            if budget.used + num_bytes > limit:
                message = "other requests are using the memory (--max-request-memory-mib); try again later"
                raise ApiError(429, message, code="memory_full")
            self.hold(num_bytes)

    def charge_output(self, update: Update, params: SamplingParams) -> None:
        """Charge output as it is generated, since most requests stop long before their `max_tokens`."""
        if self.is_closed:  # the request is already being aborted
            return
        price = len(update.token_ids) * _price_of_position(params.logprobs)
        if params.logprobs is None:
            self.hold(price)  # tokens without logprobs are cheap, so they never end a request
        else:
            self.charge(price)

    def close(self) -> None:
        self.is_closed = True
        self.hold(-self.held)

    def hold(self, num_bytes: int) -> None:
        """Count memory without a check of the limits. A negative number gives memory back."""
        with self.budget.lock:
            self.held += num_bytes
            self.budget.used += num_bytes


def price_of_prompt(prompt: Prompt, params: SamplingParams) -> int:
    """Return the bytes to charge for a prompt. Each of its `n` choices may repeat it in the reply."""
    pixels = sum(image.pixels.nbytes for image in prompt.images)
    return pixels + params.n * len(prompt.token_ids) * _price_of_position(params.prompt_logprobs)


def _price_of_position(num_top_logprobs: int | None) -> int:
    if num_top_logprobs is None:
        return _TOKEN
    return _TOKEN + (1 + num_top_logprobs) * _LOGPROB


@dataclass
class Accounting:
    """Middleware that gives each request an account, which stays open until the reply has been sent."""

    app: ASGIApp
    budget: Budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        account = Account(self.budget)

        async def send_in_pieces(message: Message) -> None:
            """Send a large body in pieces, waiting for the client. One large write would stay in a buffer."""
            body = message.get("body", b"")
            if len(body) <= _PIECE_SIZE:
                return await send(message)
            account.hold(len(body))  # it is already allocated, so rejecting it would save nothing
            for start in range(0, len(body), _PIECE_SIZE):
                await send({**message, "body": body[start : start + _PIECE_SIZE], "more_body": True})
            account.hold(-len(body))
            await send({**message, "body": b""})

        scope["account"] = account
        with closing(account):
            await self.app(scope, receive, send_in_pieces)


# Reading a request


async def read_body(request: Request, max_mib: float) -> bytes:
    announced_size = int(request.headers.get("content-length", 0))
    data = bytearray()
    async for part in request.stream():
        if max(announced_size, len(data) + len(part)) > max_mib * MIB:
            message = f"the body is above {max_mib:g} MiB; send less or raise --max-body-mib"
            raise ApiError(413, message, code="body_too_large")
        request.scope["account"].charge(len(part) * BODY_BYTE)
        data += part
    return bytes(data)


def count_json_values(data: bytes) -> int:
    """Estimate how many values parsing would create. Raises ApiError if there are too many."""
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


# Writing a reply


def json_response(content: Json | list[Json], status: int = 200) -> Response:
    data = _encode(_BODY_ENCODER, content).encode(errors="backslashreplace")
    return Response(data, status, media_type="application/json")


def event(content: Json) -> str:
    return f"data: {_encode(_EVENT_ENCODER, content)}\n\n"


def _encode(encoder: json.JSONEncoder, content: Json | list[Json]) -> str:
    """Encode JSON.

    On a worker thread, use the slower encoder, because the fast one never releases the GIL.
    """
    if threading.current_thread() is threading.main_thread():
        return encoder.encode(content)
    pieces = encoder.iterencode(content)
    batches = []
    while batch := "".join(islice(pieces, _JSON_BATCH)):
        batches.append(batch)
    return "".join(batches)
