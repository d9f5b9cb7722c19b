"""A job while the engine runs it: from updates to text, in no API's shape yet."""

from collections.abc import AsyncIterator

from nano_npu.server.engine_client import EngineClient, RequestStream
from nano_npu.server.errors import ApiError
from nano_npu.server.jobs import Job
from nano_npu.text.outputs import Completion
from nano_npu.text.tokenizer import Tokenizer


class Generation:
    """Follows every sequence of one request. Its methods raise ApiError if the request fails."""

    def __init__(self, job: Job, tokenizer: Tokenizer, engine: EngineClient, stream: RequestStream) -> None:
        self.engine = engine
        self.stream = stream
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
                new_texts[index] = new_texts.get(index, "") + completion.feed(update)
                if completion.error:
                    raise ApiError(500, completion.error)
                if completion.finish_reason:  # the engine knows nothing of stop strings
                    self.engine.drop([update.request_id], completion.finish_reason)
            if new_texts:
                yield new_texts

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(completion.prompt_token_ids) for completion in self._one_per_prompt)

    @property
    def num_cached_tokens(self) -> int:
        return sum(completion.num_cached_tokens for completion in self._one_per_prompt)

    @property
    def num_output_tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)
