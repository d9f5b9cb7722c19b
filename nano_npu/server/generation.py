"""A job while the engine runs it: from updates to text, in no API's shape yet."""

from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from nano_npu.request import Update
from nano_npu.server.engine_client import EngineClient, RequestStream
from nano_npu.server.errors import ApiError
from nano_npu.server.jobs import Job
from nano_npu.server.lanes import Lane
from nano_npu.text.grammars import BREAKDOWN
from nano_npu.text.outputs import Completion
from nano_npu.text.tokenizer import Tokenizer

T = TypeVar("T")

_LARGE_PART = 2048  # tokens and logprobs in one part of a reply; more would stall the event loop


class Generation:
    """Follows every sequence of one request. Its methods raise ApiError if the request fails."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer, engine: EngineClient, stream: RequestStream, lane: Lane
    ) -> None:
        self.engine = engine
        self.stream = stream
        self.lane = lane
        self.num_unshaped = 0  # tokens and logprobs that have come since the last `shape`
        self.completions = [  # the first prompt's `n`, then the second's
            Completion(tokenizer, job.params, prompt.token_ids)
            for prompt in job.prompts
            for _ in range(job.params.n)
        ]
        self._one_per_prompt = self.completions[:: job.params.n]

    async def admitted(self) -> None:
        """Wait for the engine to accept the request, which a logits processor may still refuse."""
        await self.stream.wait()

    async def finished(self) -> None:
        async for _ in self.progress():
            pass

    async def progress(self) -> AsyncIterator[dict[int, str]]:
        """The new text of each completion that has moved, by its index, until all have ended."""
        while not all(completion.finish_reason for completion in self.completions):
            new_texts: dict[int, str] = {}
            for update in await self.stream.take():
                index = update.request_id - self.stream.ids.start
                completion = self.completions[index]
                if completion.finish_reason:
                    continue
                self.num_unshaped += _num_entries(update, completion)
                new_texts[index] = new_texts.get(index, "") + completion.feed(update)
                if completion.error:
                    status = 400 if BREAKDOWN in completion.error else 500
                    error = ApiError(status, completion.error)
                    self.stream.fail(error)
                    raise error
                if completion.finish_reason:  # the engine knows nothing of stop strings
                    self.engine.drop([update.request_id], completion.finish_reason)
            if new_texts:
                yield new_texts

    async def shape(self, make_part: Callable[[], T]) -> T:
        """Make a reply, or the next events of one: here if they are small, and else on a worker."""
        is_large = self.num_unshaped > _LARGE_PART
        self.num_unshaped = 0
        if is_large:
            return await self.lane.run(make_part)
        return make_part()

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(completion.prompt_token_ids) for completion in self._one_per_prompt)

    @property
    def num_cached_tokens(self) -> int:
        return sum(completion.num_cached_tokens for completion in self._one_per_prompt)

    @property
    def num_output_tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)


def _num_entries(update: Update, completion: Completion) -> int:
    """The tokens and logprobs that an update may add to a reply."""
    params = completion.params
    count = len(update.token_ids) * (1 + (params.logprobs or 0))
    if update.prompt_logprobs:
        count += len(update.prompt_logprobs) * (1 + (params.prompt_logprobs or 0))
    return count
