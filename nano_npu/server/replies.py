"""Sends a generation to the client: the reply loop, and the JSON that chat and text completions share."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response, StreamingResponse

from nano_npu.request import Logprobs, RequestError, Update
from nano_npu.server.engine_client import MAX_SILENCE, Generation
from nano_npu.server.jobs import Job
from nano_npu.server.protocol import StreamOptions
from nano_npu.server.service import Service
from nano_npu.server.transport import DONE_EVENT, ApiError, Json, event, json_response
from nano_npu.text.outputs import Completion

T = TypeVar("T")

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

_LARGE_PART = 2048  # tokens and logprobs in one part of a reply; more would stall the event loop


def json_logprob(logprobs: Logprobs, token: int) -> float:
    return max(_LOWEST_LOGPROB, logprobs[token].logprob)


class Reply(ABC):
    """The reply loop of every route. A subclass provides the JSON and the events of its own API."""

    def __init__(self, service: Service, generation: Generation) -> None:
        self.service = service
        self.generation = generation
        self.completions = generation.completions
        self.body = generation.job.body
        self.model_name = service.model_name(self.body.model)
        self.num_unsent = 0  # tokens and logprobs for the next part of the reply

    @abstractmethod
    def final_json(self) -> Any:
        """Return the JSON of a non-streaming reply."""

    def first_events(self) -> str:
        return ""

    @abstractmethod
    def step_events(self, new_texts: dict[int, str]) -> str:
        """Return the events for one step, or for several if the client is slow.

        The keys are choice indices.
        """

    def keep_alive_event(self) -> str:
        """Return what a stream sends when it has been silent for a while. Clients ignore an SSE comment."""
        return ": keep-alive\n\n"

    def last_events(self) -> str:
        return DONE_EVENT

    def error_events(self, error: ApiError) -> str:
        return event(error.body) + DONE_EVENT

    async def response(self) -> Response:
        if self.body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so proxies do not buffer
            return StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
        async for _ in self._progress():
            pass
        return await self._make_part(lambda: json_response(self.final_json()))

    async def _events(self) -> AsyncIterator[str]:
        try:
            yield self.first_events()
            last_sent = time.monotonic()
            async for new_texts in self._progress():
                # New tokens may give no event, as while a parser holds back a tool call.
                events = await self._make_part(partial(self.step_events, new_texts)) if new_texts else ""
                if events or time.monotonic() - last_sent > MAX_SILENCE:
                    yield events or self.keep_alive_event()
                    last_sent = time.monotonic()
            yield self.last_events()
        except ApiError as error:
            yield self.error_events(error)

    async def _progress(self) -> AsyncIterator[dict[int, str]]:
        """Yield the new text of each choice that has new tokens, until all have ended. Often none has."""
        generation = self.generation
        while not all(completion.finish_reason for completion in self.completions):
            new_texts: dict[int, str] = {}
            for update in await generation.take():
                index = update.request_id - generation.ids.start
                completion = self.completions[index]
                if completion.finish_reason:
                    continue
                new_texts[index] = new_texts.get(index, "") + completion.feed(update)
                self.num_unsent += self.size_of(update, completion)
                if error := completion.error:
                    generation.fail(ApiError(400 if isinstance(error, RequestError) else 500, str(error)))
                    generation.check()
                if completion.finish_reason:  # the engine does not detect stop strings
                    self.service.engine.drop([update.request_id], completion.finish_reason)
            yield new_texts

    def size_of(self, new: Update | Completion, completion: Completion) -> int:
        """Count the tokens and logprobs that `new` adds to the next part of the reply."""
        params = completion.params
        of_prompt = len(new.prompt_logprobs or ()) * (1 + (params.prompt_logprobs or 0))
        return of_prompt + len(new.token_ids) * (1 + (params.logprobs or 0))

    async def _make_part(self, make: Callable[[], T]) -> T:
        """Build a small part of the reply on the event loop, and a large part on a worker thread."""
        is_large = self.num_unsent > _LARGE_PART
        self.num_unsent = 0
        return await asyncio.wrap_future(self.service.large_replies.submit(make)) if is_large else make()


class Choice(ABC):
    """One sequence of a reply, and how much of it has been sent."""

    def __init__(self, index: int, completion: Completion, job: Job) -> None:
        self.index = index
        self.completion = completion
        self.tokenizer = completion.tokenizer
        self.body = job.body
        self.num_sent = 0  # tokens

    @property
    def is_first_chunk(self) -> bool:
        return self.num_sent == 0

    def chunk(self, text: str) -> Json:
        """Return an entry of `choices`, for `text` and the tokens that have not been sent yet."""
        completion = self.completion
        unsent = slice(0, 0) if self.body.echo_only else slice(self.num_sent, None)
        token_ids = completion.token_ids[unsent]
        logprobs = None if completion.logprobs is None else completion.logprobs[unsent]

        chunk: Json = {
            "index": self.index,
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        chunk |= self._content(text, token_ids, logprobs)
        if self.body.return_token_ids:
            chunk["token_ids"] = token_ids
            chunk["prompt_token_ids"] = completion.prompt_token_ids if self.is_first_chunk else None
        if self.body.prompt_logprobs is not None and self.is_first_chunk:
            chunk["prompt_logprobs"] = list(map(self._ranked, completion.prompt_logprobs or ()))
        self.num_sent = len(completion.token_ids)
        return chunk

    def stream_chunks(self, text: str) -> list[Json]:
        """Like `chunk`, for a stream, which may need several entries."""
        return [self.chunk(text)]

    @abstractmethod
    def _content(self, text: str, token_ids: list[int], logprobs: list[Logprobs] | None) -> Json:
        """Return the fields of a chunk that differ between the routes."""

    def _token_name(self, token: int) -> str:
        """Return a unique name for the token, because clients use it as a key."""
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _ranked(self, logprobs: Logprobs | None) -> dict[int, Json] | None:
        """Return one position's prompt logprobs, in vLLM's format."""
        if logprobs is None:  # the first token has no logprob
            return None
        return {
            token: {
                "logprob": json_logprob(logprobs, token),
                "rank": logprobs[token].rank,
                "decoded_token": self._token_name(token),
            }
            for token in logprobs
        }


class ChoicesReply(Reply):
    """A reply of OpenAI's chat or text completions. Each route's subclass sets the class attributes."""

    choice_class: type[Choice]
    id_prefix: str
    final_object: str  # the `object` field of a non-streaming reply
    chunk_object: str  # the `object` field of a stream's chunks

    def __init__(self, service: Service, generation: Generation) -> None:
        super().__init__(service, generation)
        self.choices = [self.choice_class(*pair, generation.job) for pair in enumerate(self.completions)]
        self.stream_options = self.body.stream_options or StreamOptions()
        self.head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if self.body.stream else self.final_object,
            "created": int(time.time()),
            "model": self.model_name,
        }

    def final_json(self) -> Json:
        choices = [choice.chunk(choice.completion.text) for choice in self.choices]
        return self.head | {"choices": choices, "usage": self._usage()}

    def step_events(self, new_texts: dict[int, str]) -> str:
        head = self.head
        if self.stream_options.continuous_usage_stats:
            head = head | {"usage": self._usage()}
        elif self.stream_options.include_usage:
            head = head | {"usage": None}
        chunks = [
            chunk for index, text in new_texts.items() for chunk in self.choices[index].stream_chunks(text)
        ]
        return "".join(event(head | {"choices": [chunk]}) for chunk in chunks)

    def last_events(self) -> str:
        if self.stream_options.include_usage:
            return event(self.head | {"choices": [], "usage": self._usage()}) + DONE_EVENT
        return DONE_EVENT

    def _usage(self) -> Json:
        num_prompt, num_cached, num_output = self.generation.usage()
        if self.body.echo_only:
            num_output = 0
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }
