"""What the routes share: the API key, the model's names, and the one path from a request to the engine."""

import asyncio
import hmac
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Request

from nano_npu.server.budget import BODY_BYTE, JSON_VALUE, PARSED_BODY_BYTE, Budget
from nano_npu.server.config import ServerConfig
from nano_npu.server.engine_client import EngineClient, RequestStream
from nano_npu.server.errors import ApiError, client_has_gone, log_refusal
from nano_npu.server.generation import Generation
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.lanes import Lanes
from nano_npu.server.protocol import BodyT, parse
from nano_npu.server.transport import account_of, count_json_values, read_body

T = TypeVar("T")
JobT = TypeVar("JobT", bound=Job)

_LARGE_BODY = 2**18  # bytes


class Service:
    """One served model. A route that generates calls `generate`; another with a body calls `prepare`."""

    def __init__(self, engine: EngineClient, jobs: JobMaker, config: ServerConfig) -> None:
        self.engine = engine
        self.jobs = jobs
        self.config = config
        self.budget = Budget(config.max_request_memory_mib)
        self.lanes = Lanes()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop itself holds tasks only weakly

    def authorize(self, request: Request) -> None:
        if not self.config.api_key:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key_matches = hmac.compare_digest(key.strip().encode("latin-1"), self.config.api_key.encode())
        if scheme.lower() != "bearer" or not key_matches:
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")

    def model_name(self, requested: str | None) -> str:
        """The name to answer under: the one requested, which must be ours, or else our first."""
        names = self.config.served_model_name
        if requested is None:
            return names[0]
        if requested not in names:
            known = ", ".join(dict.fromkeys(names))
            message = f"the model {requested!r:.200} does not exist; this server has {known}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return requested

    async def prepare(self, request: Request, body_class: type[BodyT], work: Callable[[BodyT], T]) -> T:
        """Parse the body and `work` on it, off the event loop, which has streams to feed."""
        self.authorize(request)
        account = account_of(request)
        data = await read_body(request, self.config.max_body_mib)

        def parse_within_limits() -> BodyT:
            account.charge(count_json_values(data) * JSON_VALUE)
            return parse(body_class, data)

        lane = self.lanes.large_bodies if len(data) > _LARGE_BODY else self.lanes.ordinary
        try:
            body = await lane.run(parse_within_limits)
            self.model_name(body.model)  # refuses any other model
            if body.has_images:
                lane = self.lanes.images
            result = await lane.run(partial(work, body))
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        account.refund(len(data) * (BODY_BYTE - PARSED_BODY_BYTE))
        return result

    async def generate(
        self, request: Request, body_class: type[BodyT], make_job: Callable[[JobMaker, BodyT], JobT]
    ) -> tuple[JobT, Generation]:
        """Make a job of the request, and hand it to the engine."""
        arrival = time.monotonic()

        def make_job_if_room(body: BodyT) -> JobT:
            self.engine.check_room(1)  # before the work of tokenising it and decoding its images
            return make_job(self.jobs, body)

        job = await self.prepare(request, body_class, make_job_if_room)
        stream = self.engine.submit(job.prompts, job.params, account_of(request), arrival)
        watcher = asyncio.create_task(self._watch(request, stream))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return job, Generation(job, self.jobs.tokenizer, self.engine, stream, self.lanes.large_replies)

    async def _watch(self, request: Request, stream: RequestStream) -> None:
        """Free what is left of a request when its exchange ends, whether by a reply or a disconnect."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.engine.drop(stream.ids, "abort")
        if stream.error:  # a stream's status line has gone by the time it fails, so no handler has seen this
            log_refusal(request.scope, stream.error.status, stream.error.cause)
        stream.fail(client_has_gone())
