"""The body of `/v1/responses`, and its conversion to a chat request."""

from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from nano_npu.server.protocol import (
    Body,
    ChatBody,
    Function,
    Labels,
    ReasoningEffort,
    SamplingFields,
    StreamOptions,
    has_image_part,
)
from nano_npu.server.transport import Json
from nano_npu.server.validation import (
    NOTHING_IS_STORED,
    UNSUPPORTED_FIELDS,
    VERBOSITY,
    Items,
    Strict,
)
from nano_npu.text.messages import is_list_of_dicts

_CHAT_ONLY = "it belongs to /v1/chat/completions"


class FunctionTool(Function):
    """An entry of `tools`, or a `tool_choice` that names one. Unlike a chat's tool, it is not nested."""

    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_tools(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "function") != "function":
            raise ValueError(
                f"tools of type {given['type']!r:.80} are not supported; this server runs no tools, "
                "and takes only functions"
            )
        return given

    def for_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"})}


class AllowedFunctions(Strict):
    """A `tool_choice` that allows only some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]

    def for_chat(self) -> Json:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(Strict):
    """Like a chat's `response_format`, but not nested."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def for_chat(self) -> Json:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('text.format needs a schema if its type is "json_schema", and only then')
        if self.definition is None:
            return {"type": self.type}
        return {"type": self.type, "json_schema": self.model_dump(by_alias=True, exclude={"type"})}


class TextOptions(Strict):
    """The form of the answer."""

    unsupported: ClassVar[dict[str, str]] = {"verbosity": VERBOSITY}

    format: TextFormat = TextFormat()


class ReasoningOptions(Strict):
    """Whether the model reasons before it answers."""

    effort: ReasoningEffort | None = None
    summary: str | None = None  # ignored: the reasoning itself is returned, and never a summary


class ResponsesBody(Body, SamplingFields, Labels):
    """For /v1/responses."""

    unsupported: ClassVar[dict[str, str]] = UNSUPPORTED_FIELDS | {
        "prompt": NOTHING_IS_STORED,
        "response_format": "use text.format",
        "structured_outputs": "use text.format",
        "reasoning_effort": "use reasoning.effort",
        "max_tokens": "use max_output_tokens",
        "max_completion_tokens": "use max_output_tokens",
        "logit_bias": _CHAT_ONLY,
        "logprobs": _CHAT_ONLY,
        "top_logprobs": _CHAT_ONLY,
        "return_token_ids": _CHAT_ONLY,
        "continue_final_message": _CHAT_ONLY,
        "add_generation_prompt": _CHAT_ONLY,
    }

    input: str | Items[dict[str, Any]]
    instructions: str | None = None
    tools: Items[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedFunctions = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_output_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    stream_options: StreamOptions | None = None  # ignored: usage is always sent
    include: Items[str] = Field(default_factory=list)  # mostly asks for results of hosted tools

    @property
    def has_images(self) -> bool:
        if isinstance(self.input, str):
            return False
        return any(has_image_part(item.get("content") or item.get("output")) for item in self.input)

    def for_chat(self) -> ChatBody:
        if self.n != 1:
            raise ValueError("a response has one output; for several, send n to /v1/chat/completions")
        if self.prompt_logprobs is not None or "message.output_text.logprobs" in self.include:
            raise ValueError("a response has no logprobs; use /v1/chat/completions")

        shared = {"model", "parallel_tool_calls", "enable_thinking", "chat_template_kwargs"}
        fields = self.model_dump(include=shared | SamplingFields.model_fields.keys()) | {
            "messages": self._messages(),
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
        }
        if not isinstance(self.tool_choice, str):
            fields["tool_choice"] = self.tool_choice.for_chat()
        return ChatBody.model_validate(fields)

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        if not self.input:
            raise ValueError("input is empty; give a text, or one item or more")
        for index, item in enumerate(self.input):
            try:
                _add_item(messages, item)
            except ValueError as error:
                raise ValueError(f"input.{index}: {error}") from None
        return messages


def _add_item(messages: list[Json], item: Json) -> None:
    """Add one input item.

    A turn's reasoning, text and tool calls are separate items, but one chat message.
    """
    kind = item.get("type") or "message"
    if kind == "message" and item.get("role") == "assistant":
        _add_answer(messages, _text_of(item.get("content")))
    elif kind == "message":
        messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
    elif kind == "reasoning":
        if reasoning := _text_of(item.get("content") or item.get("summary") or ""):
            messages.append({"role": "assistant", "reasoning": reasoning})
    elif kind == "function_call":
        function = {"name": _string(item, "name"), "arguments": _string(item, "arguments")}
        call = {"id": _string(item, "call_id"), "type": "function", "function": function}
        _open_turn(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        content = _content(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": _string(item, "call_id"), "content": content})
    elif kind == "item_reference":
        raise ValueError(NOTHING_IS_STORED)
    else:
        kinds = "message, reasoning, function_call or function_call_output"
        raise ValueError(f"an item's type must be {kinds}, not {kind!r:.80}")


def _open_turn(messages: list[Json]) -> Json:
    """Return the assistant's message that the next item belongs to, adding one if needed."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def _add_answer(messages: list[Json], text: str) -> None:
    turn = _open_turn(messages)
    part = {"type": "text", "text": text}
    if "content" in turn and "tool_calls" not in turn:  # two messages in a row
        messages.append({"role": "assistant", "content": [part]})
    else:  # text may come before and after a turn's tool calls
        turn.setdefault("content", []).append(part)


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not is_list_of_dicts(content):
        raise ValueError(f"content must be a string or a list of parts, not {content!r:.80}")
    return [_part(part) for part in content]


def _part(part: Json) -> Json:
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text", "reasoning_text", "summary_text"):
        return {"type": "text", "text": _string(part, "text")}
    if kind == "refusal":
        return {"type": "text", "text": _string(part, "refusal")}
    if kind == "input_image":
        return {"type": "image_url", "image_url": _string(part, "image_url")}
    raise ValueError(f"a content part's type must be input_text or input_image, not {kind!r:.80}")


def _text_of(content: Any) -> str:
    """Return the text of an assistant's item."""
    parts = _content(content)
    if isinstance(parts, str):
        return parts
    if has_image_part(parts):
        raise ValueError("the assistant's items cannot hold an image; put it in a user message")
    return "".join(part["text"] for part in parts)


def _string(item: Json, key: str) -> str:
    value = item.get(key)
    if not isinstance(value, str):
        raise ValueError(f"{item['type']} needs a string under {key!r}, not {value!r:.80}")
    return value
