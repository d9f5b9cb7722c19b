"""Request bodies and errors, with OpenAI's names and, beyond those, vLLM's.

Only types are checked here, and strictly. A field that is not listed is refused.
"""

import codecs
import difflib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Body(Strict):
    model: str | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Sampling(Strict):
    """The fields that go to `SamplingParams` as they are. It has their ranges and defaults."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | Annotated[list[str], Field(max_length=256)] | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=4096)
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    extra_args: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("vllm_xargs", "extra_args"))


class Generate(Body, Sampling):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], float] = {}
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    # Labels for the client's own records, and the values of other features that ask for nothing.
    user: str | None = None
    metadata: dict[str, str] | None = None
    store: Literal[False] = False
    best_of: Literal[1] = 1


class Conversation(Body):
    messages: list[dict[str, Any]]
    tools: list[Tool] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(Generate, Conversation):
    logprobs: bool = False
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None


class CompletionBody(Generate):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    suffix: Literal[""] = ""


class TokenizeBody(Conversation):
    messages: list[dict[str, Any]] = []
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[Any]


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    try:
        fields = from_json(data.removeprefix(codecs.BOM_UTF8))  # which also refuses lone surrogates
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in valid UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    # Clients send null for what they leave unset. For max_tokens it means no limit.
    fields = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(kind, error) from None


def _explain(kind: type[Body], failure: ValidationError) -> ApiError:
    errors = failure.errors(include_url=False)
    param = str(errors[0]["loc"][0])
    # Each branch of a union fails in its own way. The one that got furthest is what the client meant.
    error = max((error for error in errors if error["loc"][0] == param), key=lambda error: len(error["loc"]))
    path = ".".join(str(part) for part in error["loc"] if part == param or not _is_type_name(part))
    if error["type"] == "missing":
        return ApiError(400, f"{path} is required", param)
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(path[:80], kind.model_fields, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else "remove it"
        return ApiError(400, f"the parameter {path:.80} is not supported; {hint}", param[:80])
    return ApiError(400, f"{path:.80}: {error['msg']}, not {error['input']!r:.80}", param)


def _is_type_name(part: int | str) -> bool:
    return part in ("str", "Tool") or "[" in str(part)
