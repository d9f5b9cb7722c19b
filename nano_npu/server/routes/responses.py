"""`/v1/responses`: a chat, whose reply is a list of items. Nothing is stored."""

import time
import uuid
from bisect import bisect_left
from itertools import accumulate, count
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from nano_npu.server.engine_client import Generation
from nano_npu.server.jobs import Job, JobMaker
from nano_npu.server.parsers.calls import ToolCall
from nano_npu.server.replies import Reply
from nano_npu.server.routes import chat
from nano_npu.server.routes.chat import new_call_id
from nano_npu.server.routes.responses_input import ResponsesBody
from nano_npu.server.service import Service, route
from nano_npu.server.transport import ApiError, Json, event
from nano_npu.text.grammars import END_THINK

# The fields of a request that its response repeats.
_REPEATED = {"instructions", "max_output_tokens", "metadata", "reasoning", "text", "tool_choice", "tools"}


@route("POST", "/v1/responses")
async def respond(service: Service, request: Request) -> Response:
    return await ResponsesReply(service, await service.generate(request, ResponsesBody, make_job)).response()


def make_job(jobs: JobMaker, body: ResponsesBody) -> Job:
    return chat.make_job(jobs, body.for_chat())._replace(body=body)


class Output:
    """Builds the items of a response, and the stream events that report each change."""

    def __init__(self) -> None:
        self.items: list[Json] = []  # the finished items
        self.events: list[Json] = []  # the events that have not been sent yet
        self._open: Json | None = None  # the item that is being written
        self._pieces: list[str] = []  # its text so far
        self.has_answer = False  # whether there is a message or a tool call

    def add_text(self, item_type: str, text: str) -> None:
        """`item_type` is "reasoning" or "message"."""
        if self._open is None or self._open["type"] != item_type:
            self._start_text(item_type)
        self._pieces.append(text)
        self._emit_text("delta", delta=text)

    def add_call(self, call: ToolCall) -> None:
        """Add a tool call. It arrives complete, so its item opens and closes at once."""
        self.end_text()
        self._start("fc", type="function_call", call_id=new_call_id(), name=call.name, arguments="")
        self._emit("function_call_arguments.delta", delta=call.arguments)
        self._emit("function_call_arguments.done", name=call.name, arguments=call.arguments)
        self._end("completed", arguments=call.arguments)

    def end_text(self, status: str = "completed") -> None:
        if self._open is None:
            return
        text = "".join(self._pieces)
        self._pieces = []
        self._emit_text("done", text=text)
        self._emit("content_part.done", content_index=0, part=self._part(text))
        self._end(status, content=[self._part(text)])

    def _start_text(self, item_type: str) -> None:
        self.end_text()
        if item_type == "reasoning":
            self._start("rs", type="reasoning", summary=[], content=[])
        else:
            self._start("msg", type="message", role="assistant", content=[])
        self._emit("content_part.added", content_index=0, part=self._part(""))

    def _start(self, id_prefix: str, **fields: Any) -> None:
        self._open = {"id": f"{id_prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._emit_item("added", self._open)
        if self._open["type"] != "reasoning":
            self.has_answer = True

    def _end(self, status: str, **fields: Any) -> None:
        item = self._item | {"status": status, **fields}  # a copy: an unsent event may hold the open item
        self._emit_item("done", item)
        self.items.append(item)
        self._open = None

    @property
    def _item(self) -> Json:
        assert self._open is not None
        return self._open

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _emit_item(self, change: str, item: Json) -> None:
        name = f"response.output_item.{change}"
        self.events.append({"type": name, "output_index": len(self.items), "item": item})

    def _emit_text(self, change: str, **fields: Any) -> None:
        if self._item["type"] == "reasoning":
            self._emit(f"reasoning_text.{change}", content_index=0, **fields)
        else:
            self._emit(f"output_text.{change}", content_index=0, logprobs=[], **fields)

    def _emit(self, change: str, **fields: Any) -> None:
        place = {"output_index": len(self.items), "item_id": self._item["id"]}
        self.events.append({"type": f"response.{change}", **place, **fields})


class ResponsesReply(Reply):
    """Sends a generation's one sequence, as one object or as a stream of named events."""

    def __init__(self, service: Service, generation: Generation) -> None:
        super().__init__(service, generation)
        (self.completion,) = self.completions
        self.reader = chat.ReplyReader(generation.job)
        self.output = Output()
        self.sequence_numbers = count()
        self.head: Json = self.body.model_dump(include=_REPEATED, by_alias=True, exclude_none=True) | {
            "temperature": self.completion.params.temperature,
            "top_p": self.completion.params.top_p,
            "parallel_tool_calls": self.body.parallel_tool_calls is not False,
            "store": False,
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }

    def final_json(self) -> Json:
        self._read(self.completion.text)
        return self._finished()

    def first_events(self) -> str:
        return self._status_event("created", self.head) + self._status_event("in_progress", self.head)

    def last_events(self) -> str:
        return self._status_event(self._status, self._finished())

    def _status_event(self, status: str, response: Json) -> str:
        return self._event({"type": f"response.{status}", "response": response})

    def step_events(self, new_texts: dict[int, str]) -> str:
        self._read(new_texts[0])
        events = "".join(map(self._event, self.output.events))
        self.output.events.clear()
        return events

    def error_events(self, error: ApiError) -> str:
        """Send two events. Some clients read the response's status, but OpenAI's client needs an `error`."""
        cause = {"code": "server_error", "message": str(error)}
        failed = self.head | {"status": "failed", "error": cause, "output": self.output.items}
        events = self._status_event("failed", failed)
        return events + self._event({"type": "error", "param": None, **cause, **error.body})

    def _event(self, content: Json) -> str:
        numbered = content | {"sequence_number": next(self.sequence_numbers)}
        return f"event: {content['type']}\n{event(numbered)}"

    def _read(self, text: str) -> None:
        final = self.completion.finish_reason is not None
        delta = self.reader.feed(text, final)
        if delta.reasoning:
            self.output.add_text("reasoning", delta.reasoning)
        if delta.content:
            self.output.add_text("message", delta.content)
        for call in delta.calls:
            self.output.add_call(call)
        if not final:
            return
        if self._status == "completed" and not self.output.has_answer:  # or an agent would ask again
            self.output.add_text("message", "")
        self.output.end_text(self._status)

    @property
    def _status(self) -> str:
        return "incomplete" if self.completion.finish_reason == "length" else "completed"

    def _finished(self) -> Json:
        response = self.head | {"status": self._status, "output": self.output.items, "usage": self._usage()}
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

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
        if not any(item["type"] == "reasoning" for item in self.output.items):
            return 0
        pieces = [self.completion.tokenizer.token_bytes(token) for token in self.completion.token_ids]
        reasoning, tag, _ = b"".join(pieces).partition(END_THINK.encode())
        if not tag:
            return len(pieces)
        token_ends = list(accumulate(map(len, pieces)))
        return bisect_left(token_ends, len(reasoning + tag)) + 1
