"""`/v1/responses`: a chat, whose reply is a list of items. Nothing is stored."""

import json
import time
import uuid
from abc import abstractmethod
from itertools import count
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from nano_npu.server.engine_client import Generation
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.parsers.calls import ToolCall
from nano_npu.server.replies import Reply
from nano_npu.server.routes import chat
from nano_npu.server.routes.responses_input import ResponsesBody
from nano_npu.server.service import Service, route
from nano_npu.server.transport import DONE_EVENT, ApiError, Json, event
from nano_npu.text.grammars import END_THINK

# OpenResponses requires all of these keys in a response. Some repeat the request,
_REPEATED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "prompt_cache_key",
    "reasoning",
    "safety_identifier",
    "text",
    "tool_choice",
    "tools",
}
# some are the sampling parameters that were used,
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
# and some are null, at least until the response ends.
_NULL = ("completed_at", "error", "incomplete_details", "max_tool_calls", "previous_response_id", "usage")


@route("POST", "/v1/responses")
async def respond(service: Service, request: Request) -> Response:
    return await ResponsesReply(service, await service.generate(request, ResponsesBody, make_job)).response()


def make_job(jobs: JobMaker, body: ResponsesBody) -> Job:
    return chat.make_job(jobs, body.for_chat())._replace(body=body)


def named_event(type: str, **fields: Any) -> str:
    """Return a stream event that has its type as its name."""
    return f"event: {type}\n{event({'type': type, **fields})}"


class ItemsReply(Reply):
    """A reply that lists one sequence's reasoning, text and tool calls as items. /v1/messages is one too.

    A method that changes the reply returns the events that report the change. A non-streaming reply is built
    in the same way, and its events are discarded.
    """

    reasoning_type: str
    text_type: str
    reply: Json

    def __init__(self, service: Service, generation: Generation) -> None:
        super().__init__(service, generation)
        (self.completion,) = self.completions
        self.reader = chat.ReplyReader(generation.job)
        self.items: list[Json] = []

    def final_json(self) -> Json:
        self.first_events()
        self.step_events({0: self.completion.text})
        self.last_events()
        return self.reply

    def step_events(self, new_texts: dict[int, str]) -> str:
        delta = self.reader.feed(new_texts[0], final=self.completion.finish_reason is not None)
        events = ""
        if delta.reasoning:
            events += self.add_text(self.reasoning_type, delta.reasoning)
        if delta.content:
            events += self.add_text(self.text_type, delta.content)
        return events + "".join(map(self.add_call, delta.calls))

    @abstractmethod
    def add_text(self, item_type: str, text: str) -> str:
        """Extend the last item, or start a new one if the last has another type."""

    @abstractmethod
    def add_call(self, call: ToolCall) -> str:
        """Add a tool call, which always arrives complete."""


class ResponsesReply(ItemsReply):
    """A response, as one object or as a stream of numbered events."""

    reasoning_type = "reasoning"
    text_type = "message"

    def __init__(self, service: Service, generation: Generation) -> None:
        super().__init__(service, generation)
        self.item: Json = {}  # the item that is being written, which is not yet in `items`
        self.sequence_numbers = count()
        self.tools = {tool.for_chat()["function"]["name"]: tool for tool in self.body.callable_tools()}
        self.reply = {
            **self.body.model_dump(include=_REPEATED, by_alias=True),
            **{name: getattr(self.completion.params, name) for name in _SAMPLING},
            **dict.fromkeys(_NULL),
            "parallel_tool_calls": self.body.parallel_tool_calls is not False,
            "store": False,
            "background": False,
            "truncation": "disabled",
            "service_tier": "default",
            "top_logprobs": 0,
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "status": "in_progress",
            "output": self.items,
        }

    def first_events(self) -> str:
        return self._event("response.created", response=self.reply) + self._status_event()

    def keep_alive_event(self) -> str:
        """Send a real event, because Codex's idle timeout does not count comments."""
        return self._status_event()

    def last_events(self) -> str:
        events = ""
        if self.completion.finish_reason == "length":
            self.reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.reply |= {"status": "completed", "completed_at": int(time.time())}
            if not self.reader.num_calls and self.item.get("type") != "message":
                events = self.add_text("message", "")  # without an answer, an agent would ask again
        events += self._end_text(self.reply["status"])
        return events + self._status_event(usage=self._usage()) + DONE_EVENT

    def error_events(self, error: ApiError) -> str:
        """Send two events. Some clients read the response's status, but OpenAI's client needs an `error`."""
        cause = {"code": "server_error", "message": str(error)}
        events = self._status_event(status="failed", error=cause)
        return events + self._event("error", param=None, **cause, **error.body) + DONE_EVENT

    def add_text(self, item_type: str, text: str) -> str:
        events = ""
        if item_type != self.item.get("type"):
            if item_type == "reasoning":
                events = self._start("rs", type=item_type, summary=[], content=[])
                self.part: Json = {"type": "reasoning_text", "text": ""}
            else:
                events = self._start("msg", type=item_type, role="assistant", content=[])
                self.part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            events += self._part_event("content_part.added", part=self.part)
        self.part["text"] += text
        return events + self._part_event(f"{self.part['type']}.delta", delta=text, logprobs=[])

    def add_call(self, call: ToolCall) -> str:
        item_type, key, text = "function_call", "arguments", call.arguments
        names = {"name": call.name}
        if tool := self.tools.get(call.name):  # the model may have invented the name
            names = tool.model_dump(include={"name", "namespace"}, exclude_none=True)
            if tool.type == "custom":
                item_type, key = "custom_tool_call", "input"
                # Any other arguments go to the client unchanged, so that it can tell the model what is wrong.
                if isinstance(given := json.loads(text).get(key), str):
                    text = given
        events = self._start("fc", type=item_type, call_id=chat.new_call_id(), **names, **{key: ""})
        self.item[key] = text
        events += self._item_event(f"{item_type}_{key}.delta", delta=text)
        events += self._item_event(f"{item_type}_{key}.done", **names, **{key: text})
        return events + self._end("completed")

    def _start(self, id_prefix: str, **fields: Any) -> str:
        events = self._end_text("completed")
        self.item = {"id": f"{id_prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        return events + self._item_event("output_item.added", item=self.item)

    def _end_text(self, status: str) -> str:
        if not self.item:
            return ""
        self.item["content"] = [self.part]
        events = self._part_event(f"{self.part['type']}.done", text=self.part["text"], logprobs=[])
        return events + self._part_event("content_part.done", part=self.part) + self._end(status)

    def _end(self, status: str) -> str:
        self.item["status"] = status
        events = self._item_event("output_item.done", item=self.item)
        self.items.append(self.item)
        self.item = {}
        return events

    def _part_event(self, change: str, **fields: Any) -> str:
        return self._item_event(change, content_index=0, **fields)

    def _item_event(self, change: str, **fields: Any) -> str:
        return self._event(
            f"response.{change}", output_index=len(self.items), item_id=self.item["id"], **fields
        )

    def _status_event(self, **changes: Any) -> str:
        self.reply |= changes
        return self._event(f"response.{self.reply['status']}", response=self.reply)

    def _event(self, event_type: str, **fields: Any) -> str:
        return named_event(event_type, sequence_number=next(self.sequence_numbers), **fields)

    def _usage(self) -> Json:
        num_prompt, num_cached, num_output = self.generation.usage()
        return {
            "input_tokens": num_prompt,
            "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
            "output_tokens": num_output,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens()},
            "total_tokens": num_prompt + num_output,
        }

    def _num_reasoning_tokens(self) -> int:
        """Count the tokens up to the end of the reasoning, including its tags."""
        if not self.items or self.items[0]["type"] != "reasoning":
            return 0
        tag = END_THINK.encode()
        recent = b""
        for num_tokens, token in enumerate(self.completion.token_ids, 1):
            recent = recent[-len(tag) :] + self.completion.tokenizer.token_bytes(token)
            if tag in recent:
                return num_tokens
        return len(self.completion.token_ids)
