"""Request bodies, with OpenAI's names and, beyond those, vLLM's.

Only types are checked here, and strictly. A field that is not listed is refused.
"""

import codecs
import difflib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from nano_npu.server.errors import ApiError


class Strict(BaseModel):
    """Converts no value, and takes no unknown field."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Body(Strict):
    """The whole body of a request."""

    model: str | None = None


class StreamOptions(Strict):
    """Whether usage comes in a last chunk, and whether in every chunk."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Strict):
    """The schema in a `response_format`."""

    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Strict):
    """OpenAI's way to ask for structured output."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Function(Strict):
    """What a model may call. `parameters` is a JSON schema."""

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: Literal["function"]
    function: Function


class SamplingFields(Strict):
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


class GenerationBody(Body, SamplingFields):
    """What chat and text completions share."""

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
    """What a chat template is given."""

    messages: list[dict[str, Any]]
    tools: list[Tool] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, Conversation):
    """For /v1/chat/completions."""

    logprobs: bool = False
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None


class CompletionBody(GenerationBody):
    """For /v1/completions."""

    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    suffix: Literal[""] = ""

    @property
    def echo_only(self) -> bool:
        """Whether the prompt is to come back with no output, as when a client scores a text."""
        return self.echo and self.max_tokens == 0 and self.max_completion_tokens is None


class TokenizeBody(Conversation):
    """For /tokenize: a prompt, or messages."""

    messages: list[dict[str, Any]] = []
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    """For /detokenize."""

    tokens: list[Any]


BodyT = TypeVar("BodyT", bound=Body)


def parse(body_class: type[BodyT], data: bytes) -> BodyT:
    try:
        fields = from_json(data.removeprefix(codecs.BOM_UTF8))  # which also refuses lone surrogates
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in valid UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    # Clients send null for what they leave unset. For max_tokens it means no limit.
    fields = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
    try:
        return body_class.model_validate(fields)
    except ValidationError as error:
        raise _explain(body_class, error) from None


def _explain(body_class: type[Body], failure: ValidationError) -> ApiError:
    """One sentence on the first field that is wrong."""
    errors = failure.errors(include_url=False)
    param = str(errors[0]["loc"][0])
    # Each branch of a union fails in its own way. The one that got furthest is what the client meant.
    branches = [error for error in errors if error["loc"][0] == param]
    error = max(branches, key=lambda error: len(error["loc"]))
    path = ".".join(str(part) for part in error["loc"] if part == param or not _is_type_name(part))

    if error["type"] == "missing":
        return ApiError(400, f"{path} is required", param)
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(path[:80], body_class.model_fields, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else "remove it"
        return ApiError(400, f"the parameter {path:.80} is not supported; {hint}", param[:80])
    return ApiError(400, f"{path:.80}: {error['msg']}, not {error['input']!r:.80}", param)


def _is_type_name(part: int | str) -> bool:
    """Where a field is a union, pydantic puts the name of the branch into an error's path."""
    return part in ("str", "Tool") or "[" in str(part)
