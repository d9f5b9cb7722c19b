"""SGLang's routes: `/generate`, information on the model and the server, and flushing the prefix cache."""

import json
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from nano_npu.config import check_number
from nano_npu.request import Logprobs, Update
from nano_npu.server.engine_client import Generation
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.protocol import Body, GenerationBody, LogitBias, SamplingFields
from nano_npu.server.replies import Reply, json_logprob
from nano_npu.server.service import Service, route
from nano_npu.server.transport import ApiError, Json, event, json_response
from nano_npu.server.validation import Items
from nano_npu.text.outputs import Completion

# The request


class SamplingBody(SamplingFields):
    """`sampling_params`: the fields that all routes share, and SGLang's names for a few more."""

    unsupported: ClassVar[dict[str, str]] = {
        "max_tokens": "use max_new_tokens",
        "ebnf": "use json_schema or regex",
        "structural_tag": "use json_schema or regex",
        "stop_regex": "use stop",
        "custom_params": "use extra_args",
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

    unsupported: ClassVar[dict[str, str]] = Body.unsupported | {
        "prompt": "use text or input_ids",
        "input_embeds": "remove it",
        "video_data": "send its frames as image_data",
        "audio_data": "remove it",
        "token_ids_logprob": "use top_logprobs_num",
        "session_params": "send the whole prompt; the prefix cache avoids recomputing it",
        **dict.fromkeys(SamplingBody.model_fields.keys() | {"max_tokens"}, "put it in sampling_params"),
    }

    text: str | Items[str] | None = None
    input_ids: list[Any] | None = None
    image_data: str | Items[str] | None = None
    modalities: Items[str] | None = None  # ignored; in SGLang, it says what image_data holds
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


@route("POST PUT", "/generate")
async def generate(service: Service, request: Request) -> Response:
    return await GenerateReply(service, await service.generate(request, GenerateBody, make_job)).response()


def make_job(jobs: JobMaker, body: GenerateBody) -> Job:
    if (body.text is None) == (body.input_ids is None):
        raise ValueError("give either text or input_ids")
    given: Any = body.text if body.input_ids is None else body.input_ids
    inputs = given if body.is_batch else [given]
    if not inputs:
        raise ValueError("text is an empty list; give at least one prompt")
    if body.is_batch and body.has_images:
        raise ValueError("image_data goes with one prompt; send a request for each")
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

    images = body.image_data or []
    if isinstance(images, str):
        images = [images]
    # SGLang's clients send bare base64 as well as URLs.
    urls = [image if ":" in image else f"data:image;base64,{image}" for image in images]
    return jobs.make(body, inputs, params, images=urls)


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
        self.id = self.body.rid or uuid.uuid4().hex
        self.is_list = self.body.is_batch or self.body.sampling_params.n > 1

    def final_json(self) -> Any:
        results = [self._result(index) for index in range(len(self.completions))]
        return results if self.is_list else results[0]

    def step_events(self, new_texts: dict[int, str]) -> str:
        return "".join(event(self._result(index)) for index in new_texts)

    def size_of(self, new: Update | Completion, completion: Completion) -> int:
        # Each event repeats all the output so far.
        return super().size_of(completion if self.body.stream else new, completion)

    def _result(self, index: int) -> Json:
        completion = self.completions[index]
        # Clients ask for no tokens to score a prompt, or to put it in the cache.
        wants_output = self.body.sampling_params.max_new_tokens
        text = completion.text if wants_output else ""
        token_ids = completion.token_ids if wants_output else []
        finish_reason: Json | None = None
        if completion.finish_reason == "length" or not wants_output:
            finish_reason = {"type": "length", "length": len(token_ids)}
        elif completion.finish_reason:
            finish_reason = {"type": "stop", "matched": completion.stop_reason or token_ids[-1]}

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
        """Return lists of [logprob, token id, text], for the prompt and for the output."""

        def entry(token: int, logprobs: Logprobs | None) -> list[Any]:
            logprob = None if logprobs is None else json_logprob(logprobs, token)
            text = completion.tokenizer.decode([token]) if self.body.return_text_in_logprobs else None
            return [logprob, token, text]

        def likeliest(logprobs: Logprobs | None) -> list[Any] | None:
            if logprobs is None:  # the first token has no logprob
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
