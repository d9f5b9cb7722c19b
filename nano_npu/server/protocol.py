"""Request bodies. Field names follow OpenAI, and extra fields follow vLLM.

Only types are checked here. `validation` handles the fields that are not listed.
"""

import codecs
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, AliasChoices, Field, ValidationError, model_validator
from pydantic_core import from_json

from nano_npu.server.transport import ApiError
from nano_npu.server.validation import UNSUPPORTED_FIELDS, Items, Strict, explain

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_TOKEN_ID = re.compile("-?[0-9]{1,18}")

BodyT = TypeVar("BodyT", bound="Body")


def _check_biases(biases: dict[str, Any]) -> dict[str, float]:
    """Check `logit_bias`, stopping at the first wrong entry. pydantic can do that only since 2.14."""
    for token, bias in biases.items():
        if not _TOKEN_ID.fullmatch(token) or type(bias) not in (int, float):
            raise ValueError(f"it must map token ids to numbers, not {token!r:.80} to {bias!r:.80}")
    return biases


Label = Annotated[str, Field(max_length=1024)]
LogitBias = Annotated[dict[str, Any], AfterValidator(_check_biases)]


class Body(Strict):
    """The top-level object of a request."""

    unsupported = UNSUPPORTED_FIELDS

    model: str | None = None
    # Prompts share the prefix cache only if these two and the API key are the same.
    cache_salt: Label | None = None
    extra_key: Label | None = None

    @property
    def has_images(self) -> bool:
        return False


class Labels(Strict):
    """Fields for the client's records, and for OpenAI's routing and billing.

    They are accepted and ignored.
    """

    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None  # nothing is stored here, and the reply is the same either way
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None


class StreamOptions(Strict):
    """Whether to report usage in a final chunk, or in every chunk."""

    unsupported: ClassVar[dict[str, str]] = {"usage": "use include_usage"}

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class JsonSchema(Strict):
    """The schema in a `response_format`."""

    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    """OpenAI's way to ask for structured output."""

    unsupported: ClassVar[dict[str, str]] = {"schema": "put it in json_schema"}

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Function(Strict):
    """A function that the model may call. `parameters` is a JSON schema."""

    unsupported: ClassVar[dict[str, str]] = {"input_schema": "use parameters"}

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    """An entry of `tools`, or a `tool_choice` that names one."""

    unsupported: ClassVar[dict[str, str]] = {"strict": "put it in function"}

    type: Literal["function"]
    function: Function


class ToolSubset(Strict):
    """Some of the tools, by name, and whether one of them must be called."""

    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedTools(Strict):
    """A `tool_choice` that allows only some tools. The prompt still lists them all, so it stays cached."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class SamplingFields(Strict):
    """The fields that are passed unchanged to `SamplingParams`, which defines their ranges and defaults."""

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
    stop: str | Annotated[Items[str], Field(max_length=256)] | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=4096)] | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    extra_args: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("vllm_xargs", "extra_args"))

    @model_validator(mode="after")
    def _take_top_p_zero_as_greedy(self) -> "SamplingFields":
        if self.top_p == 0:
            self.top_p = 1.0
            self.temperature = min(self.temperature or 0.0, 0.0)  # a negative value must still be rejected
        return self


class GenerationBody(Body, SamplingFields, Labels):
    """The fields that chat and text completions share."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: LogitBias = Field(default_factory=dict)
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: dict[str, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    best_of: Literal[1] = 1  # the only value that changes nothing

    @property
    def echo_only(self) -> bool:
        """Whether the reply has only the prompt and no output, as when a client scores a text."""
        return False


class Conversation(Body):
    """The fields that the chat template receives."""

    messages: Items[dict[str, Any]]
    tools: Items[Tool] = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None

    @model_validator(mode="after")
    def _tell_the_template_whether_to_think(self) -> "Conversation":
        """Merge the three ways to turn reasoning on or off.

        `enable_thinking` overrides `reasoning_effort`, and `chat_template_kwargs` overrides both.
        """
        variables: dict[str, Any] = {}
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        self.chat_template_kwargs = variables | self.chat_template_kwargs
        return self

    @property
    def has_images(self) -> bool:
        return any(has_image_part(message.get("content")) for message in self.messages)


class ChatBody(GenerationBody, Conversation):
    """For /v1/chat/completions."""

    logprobs: bool = False
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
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
        return self.echo and self.max_tokens == 0 and self.max_completion_tokens is None


class TokenizeBody(Conversation):
    """For /tokenize: a prompt, or messages."""

    messages: Items[dict[str, Any]] = Field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    """For /detokenize."""

    tokens: list[Any]


def parse(body_class: type[BodyT], data: bytes) -> BodyT:
    try:
        fields = from_json(data.removeprefix(codecs.BOM_UTF8))  # this also rejects lone surrogates
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in valid UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return body_class.model_validate(fields)
    except ValidationError as error:
        raise explain(error) from None


def has_image_part(content: Any) -> bool:
    """Whether a message's content contains an image. The content has not been validated yet."""
    if not isinstance(content, list):
        return False
    return any(isinstance(part, dict) and "image" in str(part.get("type")) for part in content)
