"""SGLang's `/generate`: prompts as text or token ids, and replies that repeat all that came before."""

import json
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from pydantic import Field

from nano_npu.config import check_number
from nano_npu.request import Logprobs
from nano_npu.server.errors import ApiError
from nano_npu.server.generation import Generation
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.protocol import Body, GenerationBody, LogitBias, SamplingFields
from nano_npu.server.replies import json_logprob
from nano_npu.server.service import Service
from nano_npu.server.transport import DONE_EVENT, Json, event, event_stream_response, json_response
from nano_npu.server.validation import Items, Unsupported
from nano_npu.text.outputs import Completion


def add_routes(app: FastAPI, service: Service) -> None:
    @app.api_route("/generate", methods=["POST", "PUT"])
    async def generate(request: Request) -> Response:
        job, generation = await service.generate(request, GenerateBody, make_job)
        return await GenerateReply(generation, job.body).response()


# The request


class SamplingBody(SamplingFields):
    """`sampling_params`: the fields that all routes share, and SGLang's names for a few more."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        "max_tokens": Unsupported("use max_new_tokens"),
        "ebnf": Unsupported("use json_schema or regex"),
        "structural_tag": Unsupported("use json_schema or regex"),
        "stop_regex": Unsupported("use stop"),
        "custom_params": Unsupported("use extra_args"),
    }

    max_new_tokens: int = 128
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    no_stop_trim: bool | None = None
    logit_bias: LogitBias = Field(default_factory=dict)
    json_schema: str | None = None
    regex: str | None = None
    spaces_between_special_tokens: bool | None = None  # SGLang's client sends it; tokenizer.json decides


class GenerateBody(Body):
    """For /generate. A list of texts, or of lists of ids, is a batch."""

    unsupported: ClassVar[dict[str, Unsupported]] = Body.unsupported | {
        "prompt": Unsupported("use text or input_ids"),
        "input_embeds": Unsupported(),
        "video_data": Unsupported("send its frames as image_data"),
        "audio_data": Unsupported(),
        "token_ids_logprob": Unsupported("use top_logprobs_num"),
        "session_params": Unsupported("send the whole prompt; the prefix cache finds what it has seen"),
        **dict.fromkeys(
            SamplingBody.model_fields.keys() | {"max_tokens"}, Unsupported("put it in sampling_params")
        ),
    }

    text: str | Items[str] | None = None
    input_ids: list[Any] | None = None
    image_data: str | Items[str] | None = None
    modalities: Items[str] | None = None  # in SGLang, a hint at what image_data holds
    sampling_params: SamplingBody = Field(default_factory=SamplingBody.model_construct)
    stream: bool = False
    rid: str | None = Field(None, max_length=256)
    return_logprob: bool = False
    logprob_start_len: int = -1  # the first position of the prompt to report; -1 for none
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False

    @property
    def has_images(self) -> bool:
        return bool(self.image_data)

    @property
    def is_batch(self) -> bool:
        if self.input_ids:
            return isinstance(self.input_ids[0], list)
        return isinstance(self.text, list)

    @property
    def wants_output(self) -> bool:
        """Clients ask for no tokens to score a prompt, or to put it in the cache."""
        return self.sampling_params.max_new_tokens != 0


@dataclass(frozen=True)
class GenerateJob(Job):
    """One or more prompts to continue."""

    body: GenerateBody


def make_job(jobs: JobMaker, body: GenerateBody) -> GenerateJob:
    inputs = _inputs(body)
    check_number("max_new_tokens", body.sampling_params.max_new_tokens, 0, whole=True)
    check_number("logprob_start_len", body.logprob_start_len, -1, whole=True)
    params = jobs.sampling_params(
        _in_common_names(body.sampling_params),
        num_prompts=len(inputs),
        max_tokens=max(body.sampling_params.max_new_tokens, 1),  # the engine always samples a token
        logprobs=body.top_logprobs_num if body.return_logprob else None,
    )
    if body.return_logprob and body.logprob_start_len >= 0:
        params.prompt_logprobs = body.top_logprobs_num

    prompts = []
    for text_or_ids in inputs:
        prompts.append(jobs.prompt(text_or_ids, _images(body)))
        jobs.check_length(prompts[-1], params)  # before the rest are tokenised
    jobs.check(prompts, params)
    return GenerateJob(prompts, params, body)


def _inputs(body: GenerateBody) -> list[Any]:
    if (body.text is None) == (body.input_ids is None):
        raise ValueError("give either text or input_ids")
    given: Any = body.text if body.input_ids is None else body.input_ids
    if not body.is_batch:
        return [given]
    if not given:
        raise ValueError("text is an empty list; give at least one prompt")
    if body.has_images:
        raise ValueError("image_data goes with one prompt; send a request for each")
    return given


def _in_common_names(sampling: SamplingBody) -> GenerationBody:
    fields = {name: getattr(sampling, name) for name in (*SamplingFields.model_fields, "logit_bias")}
    renamed = {
        "min_tokens": sampling.min_new_tokens,
        "seed": sampling.sampling_seed,
        "include_stop_str_in_output": sampling.no_stop_trim,
        "structured_outputs": _structured_outputs(sampling),
    }
    fields |= {name: value for name, value in renamed.items() if value is not None}
    return GenerationBody.model_construct(**fields)


def _structured_outputs(sampling: SamplingBody) -> Json | None:
    if sampling.json_schema and sampling.regex:
        raise ValueError("give json_schema or regex, not both")
    if sampling.regex:
        return {"regex": sampling.regex}
    if not sampling.json_schema:
        return None
    try:
        return {"json": json.loads(sampling.json_schema)}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not valid JSON: {error}") from None


def _images(body: GenerateBody) -> list[str]:
    """As URLs. SGLang's clients also send bare base64."""
    images = body.image_data or []
    if isinstance(images, str):
        images = [images]
    return [image if ":" in image else f"data:image;base64,{image}" for image in images]


# The reply


class GenerateReply:
    """An object for each completion. Each event of a stream is that object, as it stands by then."""

    def __init__(self, generation: Generation, body: GenerateBody) -> None:
        self.generation = generation
        self.completions = generation.completions
        self.body = body
        self.id = body.rid or uuid.uuid4().hex
        self.is_list = body.is_batch or body.sampling_params.n > 1

    async def response(self) -> Response:
        if self.body.stream:
            await self.generation.admitted()  # until then, a refusal can still be a status code
            return event_stream_response(self._events())
        await self.generation.finished()
        return await self.generation.shape(self._whole)

    def _whole(self) -> Response:
        results = [self._result(index) for index in range(len(self.completions))]
        return json_response(results if self.is_list else results[0])

    async def _events(self) -> AsyncIterator[str]:
        last_event = ""
        try:
            async for moved in self.generation.progress():
                self.generation.num_unshaped += sum(self._size(self.completions[index]) for index in moved)
                yield await self.generation.shape(partial(self._step_events, list(moved)))
        except ApiError as error:
            last_event = event(error.body)
        yield last_event + DONE_EVENT

    def _size(self, completion: Completion) -> int:
        """The tokens and logprobs that an event repeats."""
        num_positions = len(completion.token_ids) + len(completion.prompt_logprobs or ())
        return num_positions * (1 + (completion.params.logprobs or 0))

    def _step_events(self, indices: list[int]) -> str:
        return "".join(event(self._result(index)) for index in indices)

    def _result(self, index: int) -> Json:
        completion = self.completions[index]
        text = completion.text
        token_ids = completion.token_ids
        finish_reason = _finish_reason(completion)
        if not self.body.wants_output:
            text = ""
            token_ids = []
            finish_reason = {"type": "length", "length": 0}

        meta_info = {
            "id": f"{self.id}_{index}" if self.is_list else self.id,
            "finish_reason": finish_reason,
            "prompt_tokens": len(completion.prompt_token_ids),
            "completion_tokens": len(token_ids),
            "cached_tokens": completion.num_cached_tokens,
        }
        if self.body.return_logprob:
            meta_info |= self._logprobs(completion, token_ids)
        result: Json = {"text": text, "output_ids": token_ids, "meta_info": meta_info}
        if self.is_list:
            result["index"] = index
        return result

    def _logprobs(self, completion: Completion, token_ids: list[int]) -> Json:
        """Lists of [logprob, token id, text], for the prompt and for the output."""

        def entry(token: int, logprobs: Logprobs | None) -> list[Any]:
            logprob = None if logprobs is None else json_logprob(logprobs, token)
            text = completion.tokenizer.decode([token]) if self.body.return_text_in_logprobs else None
            return [logprob, token, text]

        def likeliest(logprobs: Logprobs | None) -> list[Any] | None:
            if logprobs is None:  # nothing predicts the first token
                return None
            return [entry(token, logprobs) for token in list(logprobs)[: self.body.top_logprobs_num]]

        def lists(part: str, tokens: Sequence[int], positions: Sequence[Logprobs | None]) -> Json:
            result: Json = {f"{part}_token_logprobs": list(map(entry, tokens, positions))}
            if self.body.top_logprobs_num:
                result[f"{part}_top_logprobs"] = list(map(likeliest, positions))
            return result

        start = self.body.logprob_start_len
        of_prompt = (completion.prompt_logprobs or [])[start:] if start >= 0 else []
        of_output = (completion.logprobs or [])[: len(token_ids)]
        input_lists = lists("input", completion.prompt_token_ids[start:], of_prompt)
        return input_lists | lists("output", token_ids, of_output)


def _finish_reason(completion: Completion) -> Json | None:
    if completion.finish_reason is None:
        return None
    if completion.finish_reason == "length":
        return {"type": "length", "length": len(completion.token_ids)}
    return {"type": "stop", "matched": completion.stop_reason or completion.token_ids[-1]}
