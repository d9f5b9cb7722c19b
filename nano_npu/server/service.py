"""What the routes share: the `route` decorator, the API key check, and the path to the engine."""

import asyncio
import hashlib
import hmac
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nano_npu.request import PromptTooLong
from nano_npu.server.config import ServerConfig
from nano_npu.server.engine_client import MAX_SILENCE, EngineClient, Generation
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.protocol import BodyT, parse
from nano_npu.server.transport import (
    BODY_BYTE,
    JSON_VALUE,
    PARSED_BODY_BYTE,
    ApiError,
    Budget,
    Json,
    client_has_gone,
    count_json_values,
    log_refusal,
    read_body,
)

T = TypeVar("T")
Handler = Callable[["Service", Request], Awaitable[Response]]
ErrorBody = Callable[[ApiError], Json]

_LARGE_BODY = 2**18  # bytes
_GRAMMAR_FIELDS = (b'"tools"', b'schema"', b'"structured_outputs"', b'"regex"')  # as the routes name them

ROUTES: list[Route] = []
ERROR_BODIES: dict[str, ErrorBody] = {}  # by the start of a path


def route(
    methods: str, *paths: str, needs_key: bool = True, error_body: ErrorBody | None = None
) -> Callable[[Handler], Handler]:
    """Serve the decorated function at each of `paths`. This is the one place that checks the API key.

    `error_body` makes the JSON of every error at or below those paths, in place of OpenAI's format.
    """
    if error_body:
        ERROR_BODIES.update(dict.fromkeys(paths, error_body))

    def add(handler: Handler) -> Handler:
        async def endpoint(path: str, request: Request) -> Response:
            request.scope["route_name"] = path  # for `log_refusal`
            service = request.app.state.service
            if needs_key:
                service.authorize(request)
            return await handler(service, request)

        ROUTES.extend(Route(path, partial(endpoint, path), methods=methods.split()) for path in paths)
        return handler

    return add


class Service:
    """One served model. A route that generates calls `generate`. Other routes with a body call `prepare`."""

    def __init__(self, engine: EngineClient, jobs: JobMaker, config: ServerConfig) -> None:
        self.engine = engine
        self.jobs = jobs
        self.config = config
        self.started = int(time.time())
        self.budget = Budget(config.max_request_memory_mib)
        # Each kind of work has its own thread pool, so it waits only behind its own kind. A pool's size also
        # bounds the memory of the work in progress.
        self.ordinary = ThreadPoolExecutor(4)
        self.large_bodies = ThreadPoolExecutor(2)
        self.large_replies = ThreadPoolExecutor(2)
        self.images = ThreadPoolExecutor(32)  # these threads mostly wait, for a download or to decode
        self.grammars = ThreadPoolExecutor(16)  # enough that a few tools seldom wait behind hundreds

    def authorize(self, request: Request) -> None:
        keys = self.config.api_key
        matches = (hmac.compare_digest(one, key.encode()) for one in _presented_keys(request) for key in keys)
        if keys and not any(matches):
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")

    def model_name(self, requested: str | None) -> str:
        """Return the model name for a reply: the requested one, or by default the first. Others get a 404."""
        names = self.config.served_model_name
        if requested is None:
            return names[0]
        if requested not in names:
            known = ", ".join(dict.fromkeys(names))
            message = f"the model {requested!r:.200} does not exist; this server has {known}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return requested

    async def prepare(
        self, request: Request, body_class: type[BodyT], work: Callable[[JobMaker, BodyT], T]
    ) -> T:
        """Parse the body and run `work` on it. Both run on threads, so that streams are not delayed."""
        account = request.scope["account"]
        data = await read_body(request, self.config.max_body_mib)

        def parse_within_limits() -> BodyT:
            account.charge(count_json_values(data) * JSON_VALUE)
            return parse(body_class, data)

        pool = self.large_bodies if len(data) > _LARGE_BODY else self.ordinary
        try:
            body = await asyncio.wrap_future(pool.submit(parse_within_limits))
            self.model_name(body.model)  # rejects any other model
            if body.has_images:
                pool = self.images
            elif any(name in data for name in _GRAMMAR_FIELDS):
                pool = self.grammars
            result = await asyncio.wrap_future(pool.submit(work, self.jobs, body))
        except ValueError as error:
            cause = error.__cause__ or error  # see `naming_prompt`
            code = "context_length_exceeded" if isinstance(cause, PromptTooLong) else None
            raise ApiError(400, str(error), code=code) from None
        account.hold(len(data) * (PARSED_BODY_BYTE - BODY_BYTE))  # the raw body has been freed
        return result

    async def generate(
        self, request: Request, body_class: type[BodyT], make_job: Callable[[JobMaker, BodyT], Job]
    ) -> Generation:
        """Make a job from the request, and wait until the engine accepts it."""
        arrival = time.monotonic()

        def make_job_if_room(jobs: JobMaker, body: BodyT) -> Job:
            self.engine.check_room(1)  # before tokenising and decoding images, which are expensive
            job = make_job(jobs, body)
            for part in job.parts or [job._replace(body=body)]:
                owner = (_presented_keys(request), part.body.cache_salt, part.body.extra_key)
                salt = hashlib.sha256(repr(owner).encode()).digest()  # repr keeps the three apart
                for prompt in part.prompts:  # a copy would lose the prompt's cached `extreme_ids`
                    object.__setattr__(prompt, "cache_salt", salt)
            return job

        job = await self.prepare(request, body_class, make_job_if_room)
        generation = self.engine.open(job, self.jobs.tokenizer, request.scope["account"], arrival)
        watcher = asyncio.create_task(self._watch(request, generation))
        submission = asyncio.create_task(self.engine.submit(generation))
        request.scope["tasks"] = watcher, submission  # the event loop itself holds tasks only weakly
        # After a long step or a slow grammar, the engine's refusal becomes the last event of a stream.
        await asyncio.wait([submission], timeout=MAX_SILENCE)
        generation.check()
        return generation

    async def _watch(self, request: Request, generation: Generation) -> None:
        """Release a request's resources when its reply has been sent, or its client has disconnected."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.engine.close(generation)
        if generation.error:  # a failed stream has already sent its status, so no handler logged the error
            log_refusal(request.scope, generation.error.status, generation.error.cause)
        generation.fail(client_has_gone())


def _presented_keys(request: Request) -> list[bytes]:
    """Return the credentials in a request's headers, valid or not. They also identify its client."""
    authorization = re.sub("(?i)^bearer( +|$)", "", request.headers.get("authorization", ""))
    keys = {authorization, request.headers.get("x-api-key", "")}
    return sorted(key.encode("latin-1") for key in keys if key)
