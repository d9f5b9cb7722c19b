"""Anthropic's `/v1/messages`: a chat, whose messages and reply are lists of blocks."""

import json
import re
import uuid
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from nano_npu.request import SamplingParams
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.parsers.calls import ToolCall
from nano_npu.server.protocol import ChatBody, ReasoningEffort, has_image_part
from nano_npu.server.routes import chat
from nano_npu.server.routes.responses import ItemsReply, named_event
from nano_npu.server.routes.responses_input import TextFormat, TranslatedBody, as_list, chat_parts, text_of
from nano_npu.server.service import Service, route
from nano_npu.server.transport import ApiError, Json, json_response
from nano_npu.server.validation import Items, Strict
from nano_npu.text.messages import is_list_of_dicts

# Claude Code starts its system prompt with this line. It changes each time, so no prefix would be cached.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
# The one `context_management` that removes nothing. Claude Code sends it.
_KEEP_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_ERROR_TYPES = {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Tool(Strict):
    """A function that the client runs. Tools of other types have no schema in the request."""

    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None


class ToolChoice(Strict):
    """Whether the model may call a tool, must call any tool, or must call the named tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise ValueError('a tool_choice of type "tool" needs a name')
        return {"type": "function", "function": {"name": self.name}}


class Thinking(Strict):
    """Whether the model reasons. `budget_tokens` is only a target, and is logged as an ignored field."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputConfig(Strict):
    """The effort of the reasoning, and the schema of the answer."""

    effort: ReasoningEffort | None = None
    format: TextFormat = TextFormat()


class CountBody(TranslatedBody):
    """For /v1/messages/count_tokens."""

    unsupported = (
        TranslatedBody.unsupported
        | dict.fromkeys(
            ["output_format", "response_format", "structured_outputs"], "use output_config.format"
        )
        | dict.fromkeys(["mcp_servers", "container", "compaction", "thread"], "do that in the client")
        | {"reasoning_effort": "use output_config.effort"}
    )

    messages: Items[Json] = Field(min_length=1)
    system: str | Items[Json] = ""
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    stop_sequences: Items[str] | None = Field(None, max_length=256)
    context_management: Json | None = None
    parallel_tool_calls: bool | None = None  # OpenAI's name, which gateways pass on

    @property
    def has_images(self) -> bool:
        contents: list[Any] = [message.get("content") for message in self.messages]
        results = [block.get("content") for blocks in filter(is_list_of_dicts, contents) for block in blocks]
        return any(map(has_image_part, contents + results))

    def for_chat(self) -> ChatBody:
        if self.context_management not in (None, _KEEP_ALL):
            raise ValueError("context_management is not supported; shorten the messages in the client")
        if self.stop and self.stop_sequences:
            raise ValueError("give stop_sequences or stop, not both")
        one_call_only = self.tool_choice.disable_parallel_tool_use
        messages = [turn for message in self.messages for turn in _turns(message)]
        if system := _BILLING_LINE.sub("", text_of(self.system, "\n\n")):
            messages.insert(0, {"role": "system", "content": system})
        return self.chat_body(
            messages=messages,
            continue_final_message=messages[-1]["role"] == "assistant",
            tools=[
                {"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in self.tools
            ],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=False if one_call_only else self.parallel_tool_calls,
            # As in Anthropic's API, the model reasons only if the request asks for it.
            enable_thinking=self.thinking.type != "disabled" if self.thinking else bool(self.enable_thinking),
            reasoning_effort=self.output_config.effort,
            response_format=self.output_config.format.for_chat(),
            stop=self.stop_sequences or self.stop,
        )


class MessagesBody(CountBody):
    """For /v1/messages."""

    max_tokens: int = Field(ge=1)


def _turns(message: Json) -> list[Json]:
    """Convert a message: first a chat message for each tool result, and then one for the other blocks."""
    turn: Json = {"role": message.get("role"), "content": []}
    results: list[Json] = []
    for block in as_list(message.get("content")):
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                turn["reasoning"] = turn.get("reasoning", "") + text
            case {"type": "redacted_thinking"}:
                pass  # only Anthropic can read it
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                turn.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result", "tool_use_id": call_id}:
                parts = chat_parts(block.get("content") or "")
                if block.get("is_error"):  # a chat has no such flag
                    parts = as_list("Error: ") + parts
                results.append({"role": "tool", "tool_call_id": call_id, "content": parts})
            case {"text": str(text)} if results and text.startswith("<system-reminder>"):
                # Claude Code adds these after a result. A template would take a user message for a new
                # question, and drop the earlier reasoning, which would also cost the prefix cache.
                results[-1]["content"] += as_list(text)
            case _:
                turn["content"] += chat_parts([block])
    return [*results, turn] if turn["content"] or not results else results


def _error_body(error: ApiError) -> Json:
    error_type = _ERROR_TYPES.get(error.status, error.body["error"]["type"])  # the others match OpenAI's
    return {"type": "error", "error": {"type": error_type, "message": str(error)}}


@route("POST", "/v1/messages", error_body=_error_body)
async def create_message(service: Service, request: Request) -> Response:
    return await MessagesReply(service, await service.generate(request, MessagesBody, make_job)).response()


def make_job(jobs: JobMaker, body: MessagesBody) -> Job:
    job = chat.make_job(jobs, body.for_chat())
    # Agents ask for more tokens than most contexts hold, and mean "until the context is full".
    job.params.max_tokens = min(body.max_tokens, jobs.max_model_len - len(job.prompts[0].token_ids))
    return job


@route("POST", "/v1/messages/count_tokens")
async def count_tokens(service: Service, request: Request) -> Response:
    return await service.prepare(request, CountBody, _count_tokens)


def _count_tokens(jobs: JobMaker, body: CountBody) -> Response:
    """Count the prompt's tokens, even if they do not fit in the context."""
    rendered, _ = jobs.conversations.prepare(body.for_chat(), SamplingParams())
    jobs.check_text_size(rendered.text)
    return json_response({"input_tokens": len(jobs.prompt_builder.from_rendered(rendered).token_ids)})


class MessagesReply(ItemsReply):
    """A message, as one object or as a stream. Its items are called blocks."""

    reasoning_type = "thinking"
    text_type = "text"

    def first_events(self) -> str:
        self.reply = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": self.items,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),  # a stream sends the final counts later, in message_delta
        }
        return named_event("message_start", message=self.reply)

    def keep_alive_event(self) -> str:
        return named_event("ping")

    def last_events(self) -> str:
        reason, sequence = "end_turn", None
        if self.completion.finish_reason == "length":
            reason = "max_tokens"
        elif self.reader.num_calls:
            reason = "tool_use"
        elif isinstance(self.completion.stop_reason, str):
            reason, sequence = "stop_sequence", self.completion.stop_reason
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        self.reply |= ending
        return (
            self._stop()
            + named_event("message_delta", delta=ending, usage=self._usage())
            + named_event("message_stop")
        )

    def error_events(self, error: ApiError) -> str:
        return named_event(**_error_body(error))

    def add_text(self, item_type: str, text: str) -> str:
        events = ""
        if not self.items or self.items[-1]["type"] != item_type:
            block = {"type": item_type, item_type: ""}  # the type is also the key of the text
            if item_type == "thinking":
                block["signature"] = "unsigned"  # without one, some clients do not send the block back
            events = self._start(block)
        self.items[-1][item_type] += text
        return events + self._block_event("delta", delta={"type": f"{item_type}_delta", item_type: text})

    def add_call(self, call: ToolCall) -> str:
        block: Json = {"type": "tool_use", "id": chat.new_call_id(), "name": call.name, "input": {}}
        events = self._start(block)
        block["input"] = json.loads(call.arguments)
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
        return events + self._block_event("delta", delta=delta)

    def _start(self, block: Json) -> str:
        events = self._stop()
        self.items.append(block)
        return events + self._block_event("start", content_block=block)

    def _stop(self) -> str:
        return self._block_event("stop") if self.items else ""

    def _block_event(self, change: str, **fields: Any) -> str:
        return named_event(f"content_block_{change}", index=len(self.items) - 1, **fields)

    def _usage(self) -> Json:
        """Count the tokens. Unlike OpenAI's, these `input_tokens` exclude the cached ones."""
        num_prompt, num_cached, num_output = self.generation.usage()
        return {
            "input_tokens": num_prompt - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": num_output,
        }
