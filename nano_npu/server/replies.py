"""The shape that OpenAI's chat and text completions share, whole or as a stream of chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from functools import partial

from fastapi import Response

from nano_npu.request import Logprobs
from nano_npu.server.errors import ApiError
from nano_npu.server.generation import Generation
from nano_npu.server.protocol import GenerationBody, StreamOptions
from nano_npu.server.transport import DONE_EVENT, Json, event, event_stream_response, json_response
from nano_npu.text.outputs import Completion

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def json_logprob(logprobs: Logprobs, token: int) -> float:
    return max(_LOWEST_LOGPROB, logprobs[token].logprob)


class Choice(ABC):
    """One sequence of a reply, and how much of it has been sent."""

    def __init__(self, index: int, completion: Completion, body: GenerationBody) -> None:
        self.index = index
        self.completion = completion
        self.tokenizer = completion.tokenizer
        self.body = body
        self.num_sent = 0  # tokens

    @property
    def is_first_chunk(self) -> bool:
        return self.num_sent == 0

    def chunk(self, text: str) -> Json:
        """An entry of `choices`, for `text` and the tokens that came since the last one."""
        completion = self.completion
        unsent = self._unsent()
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
        """The same, as a stream sends it."""
        return [self.chunk(text)]

    @abstractmethod
    def _content(self, text: str, token_ids: list[int], logprobs: list[Logprobs] | None) -> Json:
        """The fields of a chunk that differ between the routes."""

    def _unsent(self) -> slice:
        return slice(self.num_sent, None)

    def _token_name(self, token: int) -> str:
        """A name that no other token has, as clients use it as a key."""
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _ranked(self, logprobs: Logprobs | None) -> dict[int, Json] | None:
        """One position of a prompt, as vLLM gives it."""
        if logprobs is None:  # nothing predicts the first token
            return None
        return {
            token: {
                "logprob": json_logprob(logprobs, token),
                "rank": logprobs[token].rank,
                "decoded_token": self._token_name(token),
            }
            for token in logprobs
        }


class Reply:
    """Sends a generation's choices, whole or as a stream. Each route's subclass names the objects."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, generation: Generation, choices: Sequence[Choice], body: GenerationBody, model_name: str
    ) -> None:
        self.generation = generation
        self.choices = choices
        self.body = body
        self.stream_options = body.stream_options or StreamOptions()
        self.head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    async def response(self) -> Response:
        if self.body.stream:
            await self.generation.admitted()  # until then, a refusal can still be a status code
            return event_stream_response(self._events())
        await self.generation.finished()
        return await self.generation.shape(lambda: json_response(self._whole()))

    def _whole(self) -> Json:
        choices = [choice.chunk(choice.completion.text) for choice in self.choices]
        return self.head | {"choices": choices, "usage": self._usage()}

    async def _events(self) -> AsyncIterator[str]:
        """The chunks of each step, or of several together if the client is behind."""
        last_event = ""
        try:
            async for new_texts in self.generation.progress():
                yield await self.generation.shape(partial(self._step_events, new_texts))
            if self.stream_options.include_usage:
                last_event = event(self.head | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            last_event = event(error.body)
        yield last_event + DONE_EVENT

    def _step_events(self, new_texts: dict[int, str]) -> str:
        head = self.head
        if self.stream_options.continuous_usage_stats:
            head = head | {"usage": self._usage()}
        elif self.stream_options.include_usage:
            head = head | {"usage": None}
        chunks = [
            chunk for index, text in new_texts.items() for chunk in self.choices[index].stream_chunks(text)
        ]
        return "".join(event(head | {"choices": [chunk]}) for chunk in chunks)

    def _usage(self) -> Json:
        num_prompt_tokens = self.generation.num_prompt_tokens
        num_output_tokens = self._num_output_tokens()
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.generation.num_cached_tokens},
        }

    def _num_output_tokens(self) -> int:
        return self.generation.num_output_tokens
