"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nano_npu.server.config import ServerConfig
from nano_npu.server.engine_client import EngineClient, RequestStream
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.protocol import (
    ApiError,
    B,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    parse,
)
from nano_npu.server.replies import Reply

T = TypeVar("T")
_GONE = 499, "the client has gone"


def create_app(engine: EngineClient, jobs: JobMaker, config: ServerConfig) -> FastAPI:
    failures = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(failures, _error_response))
    about = {"object": "model", "created": int(time.time()), "owned_by": "nano-npu"}
    models = {
        name: {"id": name, **about, "max_model_len": jobs.max_model_len} for name in config.served_model_name
    }
    watchers: set[asyncio.Task[None]] = set()  # the event loop itself holds tasks only weakly

    def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if config.api_key and not hmac.compare_digest(given, config.api_key.encode()):
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")

    def find_model(name: str | None) -> dict[str, Any]:
        if name is not None and name not in models:
            message = f"the model {name!r:.200} does not exist; this server has {', '.join(models)}"
            raise ApiError(404, message, "model", "model_not_found")
        return models[config.served_model_name[0] if name is None else name]

    async def prepare(request: Request, kind: type[B], work: Callable[[B], T]) -> T:
        """Parse the body and `work` on it, off the event loop, which has streams to feed."""

        def run(data: bytes) -> T:
            body = parse(kind, data)
            find_model(body.model)
            return work(body)

        authorize(request)
        try:
            return await asyncio.to_thread(run, await _read_body(request, config.max_body_mib))
        except ValueError as error:
            raise ApiError(400, str(error)) from None

    async def watch(request: Request, ticket: RequestStream) -> None:
        """Free what is left of a request when its exchange ends, whether by a reply or a disconnect."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        engine.drop(ticket.ids, "abort")
        ticket.fail(ApiError(*_GONE))

    async def generate(request: Request, kind: type[B], make_job: Callable[[B], Job]) -> Response:
        arrival = time.monotonic()

        def make_if_room(body: B) -> Job:
            engine.check_room(1)  # before the work of tokenising it and decoding its images
            return make_job(body)

        job = await prepare(request, kind, make_if_room)
        ticket = engine.submit(job.prompts, job.params, arrival)
        watchers.add(watcher := asyncio.create_task(watch(request, ticket)))
        watcher.add_done_callback(watchers.discard)
        reply = Reply(job, find_model(job.body.model)["id"], jobs.tokenizer, engine, ticket)
        if not job.body.stream:
            return _json(await reply.whole())
        await ticket.wait()  # a logits processor's refusal can still be a status code
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(reply.stream(), headers=headers, media_type="text/event-stream")

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody, jobs.chat)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionBody, jobs.completion)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return _json(await prepare(request, TokenizeBody, jobs.tokenize))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return _json(await prepare(request, DetokenizeBody, jobs.detokenize))

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        authorize(request)
        return _json({"object": "list", "data": list(models.values())})

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        authorize(request)
        return _json(find_model(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        engine.check_alive()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _read_body(request: Request, max_mib: float) -> bytes:
    announced, data = int(request.headers.get("content-length", 0)), bytearray()
    async for part in request.stream():
        data += part
        if max(announced, len(data)) > max_mib * 2**20:
            raise ApiError(413, f"the body is above {max_mib:g} MiB; send less or raise --max-body-mib")
    return bytes(data)


def _json(content: Any, status: int = 200) -> Response:
    data = json.dumps(content, ensure_ascii=False).encode(errors="backslashreplace")
    return Response(data, status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(*_GONE)
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
    return _json(error.body, error.status)
