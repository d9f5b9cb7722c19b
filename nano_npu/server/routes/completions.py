"""`/v1/completions`."""

import codecs
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from nano_npu.request import Logprobs
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.protocol import CompletionBody
from nano_npu.server.replies import Choice, ChoicesReply, json_logprob
from nano_npu.server.service import Service, route
from nano_npu.server.transport import Json
from nano_npu.text.outputs import Completion


@route("POST", "/v1/completions")
async def complete(service: Service, request: Request) -> Response:
    return await TextReply(service, await service.generate(request, CompletionBody, make_job)).response()


def make_job(jobs: JobMaker, body: CompletionBody) -> Job:
    # `prompt` is a text, a list of token ids, or a list of either.
    is_batch = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    inputs: Sequence[Any] = body.prompt if is_batch else [body.prompt]
    # The engine always samples a token. If none is wanted, the reply drops it.
    max_tokens = 1 if body.echo_only else body.max_tokens
    params = jobs.sampling_params(
        body, num_prompts=len(inputs), max_tokens=max_tokens, logprobs=body.logprobs
    )
    if body.echo and body.logprobs is not None:
        params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
    job = jobs.make(body, inputs, params, add_special_tokens=body.add_special_tokens)
    if not body.echo:
        return job
    return job._replace(
        echoes=[one if isinstance(one, str) else jobs.tokenizer.decode(one) for one in inputs]
    )


class TextChoice(Choice):
    """A text completion, after its prompt if `echo` is set. Logprobs are a table of parallel lists."""

    def __init__(self, index: int, completion: Completion, job: Job) -> None:
        super().__init__(index, completion, job)
        self.echo = job.echoes[index // job.params.n] if job.body.echo else ""
        self.text_offset = 0  # in characters, of the next token
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a token may end inside a character

    @property
    def _echoes_now(self) -> bool:
        return self.body.echo and self.is_first_chunk

    def _content(self, text: str, token_ids: list[int], logprobs: list[Logprobs] | None) -> Json:
        content: Json = {"text": text, "logprobs": None}
        if self.body.echo_only:
            content |= {"text": "", "finish_reason": "length"}
        if self._echoes_now:
            content["text"] = self.echo + content["text"]
        if logprobs is not None:
            content["logprobs"] = self._logprobs_table(token_ids, logprobs)
        return content

    def _logprobs_table(self, token_ids: list[int], logprobs: list[Logprobs]) -> Json:
        completion = self.completion
        special_ids = self.tokenizer.special_ids
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if self._echoes_now:
            # The special tokens that the tokenizer added, such as BOS.
            hidden = frozenset(token for token in special_ids if self._token_name(token) not in self.echo)
            self._add_rows(table, completion.prompt_token_ids, completion.prompt_logprobs or (), hidden)
            self.text_offset = len(self.echo)
        hidden = special_ids if completion.params.skip_special_tokens else frozenset()
        self._add_rows(table, token_ids, logprobs, hidden)
        return table

    def _add_rows(
        self,
        table: Json,
        token_ids: Sequence[int],
        logprobs: Sequence[Logprobs | None],
        hidden: frozenset[int],
    ) -> None:
        """Add a row for each token. The `hidden` tokens do not advance `text_offset`."""
        for token, candidates in zip(token_ids, logprobs, strict=True):
            token_logprob = None  # a prompt's first token has no logprob
            top_logprobs = None
            if candidates is not None:
                token_logprob = json_logprob(candidates, token)
                top_logprobs = {self._token_name(top): json_logprob(candidates, top) for top in candidates}
            table["tokens"].append(self._token_name(token))
            table["token_logprobs"].append(token_logprob)
            table["top_logprobs"].append(top_logprobs)
            table["text_offset"].append(self.text_offset)
            if token not in hidden:
                self._advance(self.utf8.decode(self.tokenizer.token_bytes(token)))

    def _advance(self, piece: str) -> None:
        """Move `text_offset` past a token's text, without a space that the tokenizer added to the prompt."""
        if self.text_offset < len(self.echo) and not self.echo.startswith(piece, self.text_offset):
            piece = piece.removeprefix(" ")
        self.text_offset += len(piece)


class TextReply(ChoicesReply):
    choice_class = TextChoice
    id_prefix = "cmpl"
    final_object = chunk_object = "text_completion"
