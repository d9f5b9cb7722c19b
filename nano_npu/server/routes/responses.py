"""`/v1/responses`: a chat, whose reply is a list of items. Nothing is stored."""

import time
import uuid
from bisect import bisect_left
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count

from fastapi import FastAPI, Request, Response

from nano_npu.server.errors import ApiError
from nano_npu.server.generation import Generation
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.routes import chat
from nano_npu.server.routes.responses_input import ResponsesBody
from nano_npu.server.routes.responses_output import Output
from nano_npu.server.service import Service
from nano_npu.server.transport import Json, event, event_stream_response, json_response
from nano_npu.text.marks import END_THINK

# The fields of a request that its response repeats.
_REPEATED = {"instructions", "max_output_tokens", "metadata", "reasoning", "text", "tool_choice", "tools"}


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        job, generation = await service.generate(request, ResponsesBody, make_job)
        return await ResponsesReply(generation, job, service.model_name(job.chat.body.model)).response()


@dataclass(frozen=True)
class ResponsesJob(Job):
    """The chat that a request stands for."""

    chat: chat.ChatJob
    stream: bool
    settings: Json  # what the response says of its request


def make_job(jobs: JobMaker, body: ResponsesBody) -> ResponsesJob:
    job = chat.make_job(jobs, body.for_chat())
    settings = body.model_dump(include=_REPEATED, by_alias=True, exclude_none=True) | {
        "temperature": job.params.temperature,
        "top_p": job.params.top_p,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "store": False,
    }
    return ResponsesJob(job.prompts, job.params, job, body.stream, settings)


class ResponsesReply:
    """Sends a generation's one sequence, whole or as a stream of named events."""

    def __init__(self, generation: Generation, job: ResponsesJob, model_name: str) -> None:
        self.generation = generation
        (self.completion,) = generation.completions
        self.stream = job.stream
        self.reader = chat.ReplyReader(job.chat)
        self.output = Output()
        self.sequence_numbers = count()
        self.head: Json = job.settings | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }

    async def response(self) -> Response:
        if self.stream:
            await self.generation.admitted()  # until then, a refusal can still be a status code
            return event_stream_response(self._events())
        await self.generation.finished()
        return await self.generation.shape(self._whole)

    def _whole(self) -> Response:
        self._read(self.completion.text)
        return json_response(self._finished())

    async def _events(self) -> AsyncIterator[str]:
        yield self._event({"type": "response.created", "response": self.head})
        yield self._event({"type": "response.in_progress", "response": self.head})
        try:
            async for new_texts in self.generation.progress():
                if events := await self.generation.shape(partial(self._step_events, new_texts[0])):
                    yield events
        except ApiError as error:
            yield self._failure_events(error)
        else:
            yield self._event({"type": f"response.{self._status}", "response": self._finished()})

    def _step_events(self, text: str) -> str:
        self._read(text)
        events = "".join(map(self._event, self.output.events))
        self.output.events.clear()
        return events

    def _failure_events(self, error: ApiError) -> str:
        """Some clients watch the response's status. OpenAI's raises only at an event with an `error`."""
        cause = {"code": "server_error", "message": str(error)}
        failed = self.head | {"status": "failed", "error": cause, "output": self.output.items}
        events = self._event({"type": "response.failed", "response": failed})
        return events + self._event({"type": "error", "param": None, **cause, **error.body})

    def _event(self, content: Json) -> str:
        numbered = content | {"sequence_number": next(self.sequence_numbers)}
        return f"event: {content['type']}\n{event(numbered)}"

    def _read(self, text: str) -> None:
        final = self.completion.finish_reason is not None
        delta = self.reader.feed(text, final)
        if delta.reasoning:
            self.output.add_text("reasoning", delta.reasoning)
        if delta.content:
            self.output.add_text("message", delta.content)
        for call in delta.calls:
            self.output.add_call(call)
        if not final:
            return
        if self._status == "completed" and not self.output.has_answer:  # an agent would only ask again
            self.output.add_text("message", "")
        self.output.end_text(self._status)

    @property
    def _status(self) -> str:
        return "incomplete" if self.completion.finish_reason == "length" else "completed"

    def _finished(self) -> Json:
        response = self.head | {"status": self._status, "output": self.output.items, "usage": self._usage()}
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "input_tokens": generation.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens()},
            "total_tokens": generation.num_prompt_tokens + generation.num_output_tokens,
        }

    def _num_reasoning_tokens(self) -> int:
        """Those up to the end of the thought, its marks included."""
        if not any(item["type"] == "reasoning" for item in self.output.items):
            return 0
        pieces = [self.completion.tokenizer.token_bytes(token) for token in self.completion.token_ids]
        thought, mark, _ = b"".join(pieces).partition(END_THINK.encode())
        if not mark:
            return len(pieces)
        token_ends = list(accumulate(map(len, pieces)))
        return bisect_left(token_ends, len(thought + mark)) + 1
