"""SGLang's routes: `/generate`, information on the model and the server, and flushing the prefix cache."""

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from nano_npu.config import check_number
from nano_npu.request import Logprobs, Update
from nano_npu.server.engine_client import Generation
from nano_npu.server.jobs import Job, JobMaker, naming_prompt
from nano_npu.server.protocol import Body, GenerationBody, Label, LogitBias, SamplingFields
from nano_npu.server.replies import Reply, json_logprob
from nano_npu.server.service import Service, route
from nano_npu.server.transport import ApiError, Json, event, json_response
from nano_npu.server.validation import Items
from nano_npu.text.outputs import Completion

# The request

# The fields that may be a list, with a value for each prompt of a batch.
_PER_PROMPT = (
    *("text", "input_ids", "image_data", "sampling_params", "rid", "cache_salt", "extra_key"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num"),
)


class SamplingBody(SamplingFields):
    """`sampling_params`: the fields that all routes share, and SGLang's names for a few more."""

    unsupported = Body.unsupported | {
        "max_tokens": "use max_new_tokens",
        **dict.fromkeys(["ebnf", "structural_tag"], "use json_schema or regex"),
        **dict.fromkeys(["cache_salt", "extra_key"], "put it beside sampling_params"),
    }

    max_new_tokens: int | None = 128
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    no_stop_trim: bool | None = None
    logit_bias: LogitBias = Field(default_factory=dict)
    json_schema: str | None = None
    regex: str | None = None
    spaces_between_special_tokens: bool | None = None  # SGLang's client sends it; tokenizer.json decides


class GenerateBody(Body):
    """For /generate. A list of texts, or of lists of ids, is a batch."""

    unsupported = Body.unsupported | {
        "prompt": "use text or input_ids",
        "input_embeds": "remove it",
        "video_data": "send its frames as image_data",
        "audio_data": "remove it",
        "token_ids_logprob": "use top_logprobs_num",
        **dict.fromkeys(SamplingBody.model_fields.keys() | {"max_tokens"}, "put it in sampling_params"),
    }

    text: str | Items[str] | None = None
    input_ids: list[Any] | None = None
    image_data: str | Items[str | Items[str] | None] | None = None
    modalities: Items[str] | None = None  # ignored; in SGLang, it says what image_data holds
    sampling_params: SamplingBody | Items[SamplingBody] = Field(default_factory=SamplingBody.model_construct)
    stream: bool = False
    rid: Label | Items[Label] = Field(default_factory=lambda: uuid.uuid4().hex)
    cache_salt: Label | Items[Label] | None = None  # type: ignore[assignment]
    extra_key: Label | Items[Label] | None = None  # type: ignore[assignment]
    return_logprob: bool | Items[bool] = False
    logprob_start_len: int | Items[int] = -1  # the first position of the prompt to report; -1 for none
    top_logprobs_num: int | Items[int] = 0
    return_text_in_logprobs: bool = False

    @property
    def has_images(self) -> bool:
        return bool(self.image_data)

    @property
    def is_batch(self) -> bool:
        if self.input_ids:
            return isinstance(self.input_ids[0], list)
        return isinstance(self.text, list)

    def split(self, num_prompts: int) -> Iterator["GenerateBody"]:
        """Yield a body for each prompt."""
        # For a single prompt, the lists of its ids and of its images are not batches.
        whole = [] if self.is_batch else ["input_ids", "image_data"]
        if not self.image_data:  # an empty list means that no prompt has an image
            whole.append("image_data")
        lists = {
            name: values
            for name in _PER_PROMPT
            if isinstance(values := getattr(self, name), list) and name not in whole
        }
        for name, values in lists.items():
            if len(values) != num_prompts:
                raise ValueError(
                    f"{name} has {len(values)} values for {num_prompts} prompts; give one for each"
                )
        for index in range(num_prompts):
            yield self.model_copy(update={name: values[index] for name, values in lists.items()})


@route("POST PUT", "/generate")
async def generate(service: Service, request: Request) -> Response:
    return await GenerateReply(service, await service.generate(request, GenerateBody, make_job)).response()


def make_job(jobs: JobMaker, body: GenerateBody) -> Job:
    if (body.text is None) == (body.input_ids is None):
        raise ValueError("give either text or input_ids")
    given: Any = body.text if body.input_ids is None else body.input_ids
    num_prompts = len(given) if body.is_batch else 1
    if not num_prompts:
        raise ValueError("text is an empty list; give at least one prompt")
    parts = []
    for index, single in enumerate(body.split(num_prompts)):
        with naming_prompt(index, num_prompts):
            parts.append(_make_part(jobs, single, num_prompts))
    if len({part.params.n for part in parts}) > 1:
        raise ValueError("n must be the same for every prompt of a batch")
    return Job(body, [], parts[0].params, parts=parts)


def _make_part(jobs: JobMaker, body: Any, num_prompts: int) -> Job:
    """Make the job of one prompt. `body` comes from `GenerateBody.split`."""
    max_tokens = body.sampling_params.max_new_tokens
    check_number("max_new_tokens", max_tokens or 0, 0, whole=True)
    check_number("logprob_start_len", body.logprob_start_len, -1, whole=True)
    params = jobs.sampling_params(
        _in_common_names(body.sampling_params),
        num_prompts=num_prompts,
        max_tokens=1 if max_tokens == 0 else max_tokens,  # the engine always samples a token
        logprobs=body.top_logprobs_num if body.return_logprob else None,
    )
    if body.return_logprob and body.logprob_start_len >= 0:
        params.prompt_logprobs = body.top_logprobs_num

    images = body.image_data or []
    if isinstance(images, str):
        images = [images]
    if not all(isinstance(image, str) for image in images):
        raise ValueError("image_data must be a string or a list of strings for each prompt")
    # SGLang's clients send bare base64 as well as URLs.
    urls = [image if ":" in image else f"data:image;base64,{image}" for image in images]
    return jobs.make(body, [body.input_ids if body.text is None else body.text], params, images=urls)


def _in_common_names(sampling: SamplingBody) -> GenerationBody:
    fields = {name: getattr(sampling, name) for name in (*SamplingFields.model_fields, "logit_bias")}
    renamed = {
        "min_tokens": sampling.min_new_tokens,
        "seed": sampling.sampling_seed,
        "include_stop_str_in_output": sampling.no_stop_trim,
    }
    fields |= {name: value for name, value in renamed.items() if value is not None}

    if sampling.json_schema and sampling.regex:
        raise ValueError("give json_schema or regex, not both")
    if sampling.regex:
        fields["structured_outputs"] = {"regex": sampling.regex}
    if sampling.json_schema:
        try:
            fields["structured_outputs"] = {"json": json.loads(sampling.json_schema)}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not valid JSON: {error}") from None
    return GenerationBody.model_construct(**fields)


# The reply


class GenerateReply(Reply):
    """Has an object for each completion.

    Each event of a stream repeats that object, with all output so far.
    """

    def __init__(self, service: Service, generation: Generation) -> None:
        super().__init__(service, generation)
        self.is_list = self.body.is_batch or generation.job.params.n > 1

    def final_json(self) -> Any:
        results = [self._result(index) for index in range(len(self.completions))]
        return results if self.is_list else results[0]

    def step_events(self, new_texts: dict[int, str]) -> str:
        return "".join(event(self._result(index)) for index in new_texts)

    def keep_alive_event(self) -> str:
        return "\n"  # SGLang's clients skip an empty line, but read a comment as JSON

    def size_of(self, new: Update | Completion, completion: Completion) -> int:
        # Each event repeats all the output so far.
        return super().size_of(completion if self.body.stream else new, completion)

    def _result(self, index: int) -> Json:
        completion = self.completions[index]
        body = self.generation.parts[index // completion.params.n].body
        # Clients ask for no tokens to score a prompt, or to put it in the cache.
        wants_output = body.sampling_params.max_new_tokens != 0
        text = completion.text if wants_output else ""
        token_ids = completion.token_ids if wants_output else []
        finish_reason: Json | None = None
        if completion.finish_reason == "length" or not wants_output:
            finish_reason = {"type": "length", "length": len(token_ids)}
        elif completion.finish_reason:
            finish_reason = {"type": "stop", "matched": completion.stop_reason or token_ids[-1]}

        is_unique = isinstance(self.body.rid, list) or not self.is_list
        meta_info = {
            "id": body.rid if is_unique else f"{body.rid}_{index}",
            "finish_reason": finish_reason,
            "prompt_tokens": len(completion.prompt_token_ids),
            "completion_tokens": len(token_ids),
            "cached_tokens": completion.num_cached_tokens,
        }
        if body.return_logprob:
            meta_info |= self._logprobs(body, completion, token_ids)
        result: Json = {"text": text, "output_ids": token_ids, "meta_info": meta_info}
        if self.is_list:
            result["index"] = index
        return result

    def _logprobs(self, body: Any, completion: Completion, token_ids: list[int]) -> Json:
        """Return lists of [logprob, token id, text], for the prompt and for the output."""

        def entry(token: int, logprobs: Logprobs | None) -> list[Any]:
            logprob = None if logprobs is None else json_logprob(logprobs, token)
            text = completion.tokenizer.decode([token]) if body.return_text_in_logprobs else None
            return [logprob, token, text]

        def likeliest(logprobs: Logprobs | None) -> list[Any] | None:
            if logprobs is None:  # the first token has no logprob
                return None
            return [entry(token, logprobs) for token in list(logprobs)[: body.top_logprobs_num]]

        def lists(part: str, tokens: Sequence[int], positions: Sequence[Logprobs | None]) -> Json:
            result: Json = {f"{part}_token_logprobs": list(map(entry, tokens, positions))}
            if body.top_logprobs_num:
                result[f"{part}_top_logprobs"] = list(map(likeliest, positions))
            return result

        start = body.logprob_start_len
        # As in SGLang, the first position has no logprob, wherever it is in the prompt.
        of_prompt = [None, *(completion.prompt_logprobs or [])[start + 1 :]] if start >= 0 else []
        of_output = (completion.logprobs or [])[: len(token_ids)]
        input_lists = lists("input", completion.prompt_token_ids[start:], of_prompt)
        return input_lists | lists("output", token_ids, of_output)


# The other routes


@route("GET", "/get_model_info", "/model_info")
async def model_info(service: Service, request: Request) -> Response:
    return json_response(_model_info(service))


@route("GET", "/get_server_info", "/server_info")
async def server_info(service: Service, request: Request) -> Response:
    config = service.engine.config
    stats = service.engine.metrics.stats
    cache_tokens = stats["total_blocks"] * config.block_size // config.dp_size  # of one attention group

    state: Json = {"memory_usage": {"token_capacity": cache_tokens}}
    if config.has_draft_head and stats["draft_tokens"]:  # unlike n-grams, a head always drafts in full
        acceptance = stats["accepted_tokens"] / stats["draft_tokens"]
        state["avg_spec_accept_length"] = 1 + acceptance * config.num_drafts
    info = {
        "tp_size": config.tp_size,
        "dp_size": config.dp_size,
        "page_size": config.block_size,
        "context_length": service.jobs.max_model_len,
        "max_req_input_len": service.jobs.max_model_len - 1,
        "max_total_num_tokens": cache_tokens,
        "disable_radix_cache": not config.enable_prefix_caching,
        "internal_states": [state],
    }
    return json_response(_model_info(service) | info)


@route("GET POST", "/flush_cache")
async def flush_cache(service: Service, request: Request) -> Response:
    if request.method == "HEAD":  # Starlette adds this method to GET, and link checkers send it
        raise ApiError(405, "HEAD does not flush the cache; use POST")
    if not await service.engine.call("reset_prefix_cache"):
        raise ApiError(400, "the cache was not flushed, as requests are running; try again when idle")
    return Response("Cache flushed.\n", media_type="text/plain")


def _model_info(service: Service) -> Json:
    return {
        "model_path": service.engine.config.model,
        "tokenizer_path": service.engine.config.model,
        "served_model_name": service.model_name(None),
        "is_generation": True,
        "has_image_understanding": service.jobs.prompt_builder.takes_images,
    }
