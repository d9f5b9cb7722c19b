"""The body of `/v1/responses`, and its conversion to a chat request."""

import logging
import re
from functools import cache
from itertools import filterfalse
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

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

logger = logging.getLogger(__name__)

# The fields of a chat that have no place in a response, or in a message of Anthropic's API.
_CHAT_ONLY = (
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "return_token_ids",
    "continue_final_message",
    "add_generation_prompt",
)
# The types of the tools that OpenAI's own servers run. Some have a date or "_preview" as a suffix.
_HOSTED_TOOL = re.compile("web_search|file_search|tool_search|image_generation|code_interpreter|mcp$")
# The parameters of the function that stands for a custom tool.
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ToolType(Strict):
    """As the last base class, it is checked first. So an unknown tool's error names its type."""

    type: Literal["function", "custom", "namespace"]


class ResponsesTool(Function, ToolType):
    """An entry of `tools`, or a `tool_choice` that names one. Unlike a chat's tool, it is not nested."""

    format: Json | None = None  # a custom tool's grammar
    tools: Items["ResponsesTool"] | None = None  # a namespace's members
    namespace: str | None = None  # the namespace that the tool is in

    def members(self) -> list["ResponsesTool"]:
        """Return the tools that the model can call: a namespace's members, or else this tool."""
        if self.type != "namespace":
            return [self]
        members = [tool.model_copy(update={"namespace": self.name}) for tool in self.tools or []]
        if members:  # a chat has no namespaces, so the first member carries the namespace's description
            members[0].description = f"{self.description or ''}\n\n{members[0].description or ''}".strip()
        return members

    def for_chat(self) -> Json:
        function = self.model_dump(include=set(Function.model_fields))
        function["name"] = _chat_name(self.namespace, self.name)
        if self.type == "custom":
            function["parameters"] = _ONE_STRING
            if grammar := (self.format or {}).get("definition"):
                function["description"] = f"{self.description or ''}\n\nThe input's grammar is:\n{grammar}"
        return {"type": "function", "function": function}


def _chat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


def _without_hosted_tools(tools: Any) -> Any:
    """Leave out the hosted tools, which Codex offers by default. A `tool_choice` that names one fails."""
    return list(filterfalse(_is_hosted, tools)) if is_list_of_dicts(tools) else tools


def _is_hosted(tool: Json) -> bool:
    if hosted := _HOSTED_TOOL.match(str(tool.get("type"))):
        _log_left_out(hosted[0])
    return bool(hosted)


@cache  # so that each type is logged once
def _log_left_out(tool_type: str) -> None:
    logger.warning("this server runs no tools, so it leaves %s out of every request's tools", tool_type)


Tools = Annotated[Items[ResponsesTool], BeforeValidator(_without_hosted_tools)]


class AllowedFunctions(Strict):
    """A `tool_choice` that allows only some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools

    def for_chat(self) -> Json:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(Strict):
    """Like a chat's `response_format`, but not nested."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def for_chat(self) -> Json:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('the format needs a schema if its type is "json_schema", and only then')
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


class TranslatedBody(Body, SamplingFields, Labels):
    """The fields that /v1/responses and /v1/messages pass unchanged to a chat."""

    unsupported = UNSUPPORTED_FIELDS | dict.fromkeys(_CHAT_ONLY, "it belongs to /v1/chat/completions")

    enable_thinking: bool | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    stream: bool = False

    def chat_body(self, **translated: Any) -> ChatBody:
        if self.n != 1 or self.prompt_logprobs is not None:
            raise ValueError("this route gives one output and no logprobs; use /v1/chat/completions")
        return ChatBody.model_validate(self.model_dump(include=set(TranslatedBody.model_fields)) | translated)


class ResponsesBody(TranslatedBody):
    """For /v1/responses."""

    unsupported = TranslatedBody.unsupported | {
        "prompt": NOTHING_IS_STORED,
        "response_format": "use text.format",
        "structured_outputs": "use text.format",
        "reasoning_effort": "use reasoning.effort",
        "max_tokens": "use max_output_tokens",
        "max_completion_tokens": "use max_output_tokens",
    }

    input: str | Items[Json]
    instructions: str | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ResponsesTool | AllowedFunctions = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    stream_options: StreamOptions | None = None  # ignored: usage is always sent
    include: Items[str] = Field(default_factory=list)  # mostly asks for results of hosted tools

    @property
    def has_images(self) -> bool:
        if isinstance(self.input, str):
            return False
        return any(has_image_part(item.get("content") or item.get("output")) for item in self.input)

    def callable_tools(self) -> list[ResponsesTool]:
        return [member for tool in self.tools for member in tool.members()]

    def for_chat(self) -> ChatBody:
        if "message.output_text.logprobs" in self.include:
            raise ValueError("a response has no logprobs; use /v1/chat/completions")
        choice = self.tool_choice
        return self.chat_body(
            messages=self._messages(),
            tools=[tool.for_chat() for tool in self.callable_tools()],
            tool_choice=choice if isinstance(choice, str) else choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.format.for_chat(),
            reasoning_effort=self.reasoning.effort,
            max_tokens=self.max_output_tokens,
        )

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
        _add_answer(messages, text_of(item.get("content")))
    elif kind == "message":
        messages.append({"role": item.get("role"), "content": chat_parts(item.get("content"))})
    elif kind == "reasoning":
        if reasoning := text_of(item.get("content") or item.get("summary") or ""):
            messages.append({"role": "assistant", "reasoning": reasoning})
    elif kind == "function_call":
        _add_call(messages, item, _string(item, "arguments"))
    elif kind == "custom_tool_call":
        _add_call(messages, item, {"input": _string(item, "input")})
    elif kind in ("function_call_output", "custom_tool_call_output"):
        content = chat_parts(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": _string(item, "call_id"), "content": content})
    elif kind == "item_reference":
        raise ValueError(NOTHING_IS_STORED)
    else:
        raise ValueError(f"an item must be a message, reasoning, a tool call or its output, not {kind!r:.80}")


def _open_turn(messages: list[Json]) -> Json:
    """Return the assistant's message that the next item belongs to, adding one if needed."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def _add_call(messages: list[Json], item: Json, arguments: str | Json) -> None:
    function = {"name": _chat_name(item.get("namespace"), _string(item, "name")), "arguments": arguments}
    call = {"id": _string(item, "call_id"), "function": function}
    _open_turn(messages).setdefault("tool_calls", []).append(call)


def _add_answer(messages: list[Json], text: str) -> None:
    turn = _open_turn(messages)
    part = {"type": "text", "text": text}
    if "content" in turn and "tool_calls" not in turn:  # two messages in a row
        messages.append({"role": "assistant", "content": [part]})
    else:  # text may come before and after a turn's tool calls
        turn.setdefault("content", []).append(part)


def as_list(content: Any) -> list[Json]:
    """Return content as a list of parts, which Anthropic's API calls blocks."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not is_list_of_dicts(content):
        raise ValueError(f"content must be a string or a list of objects, not {content!r:.80}")
    return content


def chat_parts(content: Any) -> list[Json]:
    """Convert text and images, in the format of this API or of Anthropic's."""
    return list(map(_part, as_list(content)))


def _part(part: Json) -> Json:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"image_url": str(url)} | {"type": "image", "source": {"url": url}}:
            return part | {"type": "image", "url": url}  # a chat rejects any pixel limits
        case {"type": "image", "source": {"media_type": media_type, "data": data}}:
            return {"type": "image", "url": f"data:{media_type};base64,{data}"}
    raise ValueError(
        f"the content of type {part.get('type')!r:.80} is not supported, or lacks a field; send text, "
        "or an image with its image_url or source"
    )


def text_of(content: Any, separator: str = "") -> str:
    parts = chat_parts(content)
    if has_image_part(parts):
        raise ValueError("only a user message or a tool's result can hold an image")
    return separator.join(part["text"] for part in parts)


def _string(item: Json, key: str) -> str:
    value = item.get(key)
    if not isinstance(value, str):
        raise ValueError(f"{item['type']} needs a string under {key!r}, not {value!r:.80}")
    return value
