"""`/v1/completions`."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response

from nano_npu.request import Logprobs
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.protocol import CompletionBody
from nano_npu.server.replies import Choice, Reply, json_logprob
from nano_npu.server.service import Service
from nano_npu.server.transport import Json
from nano_npu.text.outputs import Completion


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        job, generation = await service.generate(request, CompletionBody, make_job)
        choices = [
            TextChoice(index, completion, job) for index, completion in enumerate(generation.completions)
        ]
        return await TextReply(generation, choices, job.body, service.model_name(job.body.model)).response()


@dataclass(frozen=True)
class TextJob(Job):
    """One or more prompts to continue."""

    body: CompletionBody
    echoes: list[str]  # the text of each prompt, if the reply repeats it


def make_job(jobs: JobMaker, body: CompletionBody) -> TextJob:
    inputs = _as_batch(body.prompt)
    # The engine always samples a token. Where none is wanted, the reply drops it.
    max_tokens = 1 if body.echo_only else body.max_tokens
    params = jobs.sampling_params(
        body, num_prompts=len(inputs), max_tokens=max_tokens, logprobs=body.logprobs
    )
    if body.echo and body.logprobs is not None:
        params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)

    prompts = []
    for text_or_ids in inputs:
        prompts.append(jobs.prompt(text_or_ids, add_special_tokens=body.add_special_tokens))
        jobs.check_length(prompts[-1], params)  # before the rest are tokenised
    jobs.check(prompts, params)
    echoes = []
    if body.echo:
        echoes = [_text(jobs, text_or_ids) for text_or_ids in inputs]
    return TextJob(prompts, params, body, echoes)


def _as_batch(prompt: str | list[Any]) -> list[Any]:
    """`prompt` is a text, a list of token ids, or a list of either."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


def _text(jobs: JobMaker, text_or_ids: Any) -> str:
    if isinstance(text_or_ids, str):
        return text_or_ids
    return jobs.tokenizer.decode(text_or_ids)


class TextChoice(Choice):
    """Plain text, after its prompt if that is echoed, with logprobs as a table of parallel lists."""

    body: CompletionBody

    def __init__(self, index: int, completion: Completion, job: TextJob) -> None:
        super().__init__(index, completion, job.body)
        self.echo = job.echoes[index // job.params.n] if job.body.echo else ""
        self.text_offset = 0  # in characters, of the next token
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a token may end inside a character

    @property
    def _echoes_now(self) -> bool:
        return self.body.echo and self.is_first_chunk

    def _unsent(self) -> slice:
        if self.body.echo_only:
            return slice(0, 0)
        return super()._unsent()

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
            # Those that the tokenizer added, such as BOS.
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
        """A row for each token. The `hidden` ones take no room in the text."""
        for token, candidates in zip(token_ids, logprobs, strict=True):
            token_logprob = None  # nothing predicts a prompt's first token
            top_logprobs = None
            if candidates is not None:
                token_logprob = json_logprob(candidates, token)
                top_logprobs = {self._token_name(top): json_logprob(candidates, top) for top in candidates}
            table["tokens"].append(self._token_name(token))
            table["token_logprobs"].append(token_logprob)
            table["top_logprobs"].append(top_logprobs)
            table["text_offset"].append(self.text_offset)
            if token not in hidden:
                self.text_offset += len(self.utf8.decode(self.tokenizer.token_bytes(token)))


class TextReply(Reply):
    """Its usage leaves out the token that an echo alone drops."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    body: CompletionBody

    def _num_output_tokens(self) -> int:
        if self.body.echo_only:
            return 0
        return super()._num_output_tokens()
