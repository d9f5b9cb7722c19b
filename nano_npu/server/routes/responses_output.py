"""The `output` of a response: its items, and the events that announce them."""

import uuid
from typing import Any

from nano_npu.server.parsers import ToolCall
from nano_npu.server.routes.chat import new_call_id
from nano_npu.server.transport import Json


class Output:
    """The items of a response as they grow, and the events that tell a stream of each change."""

    def __init__(self) -> None:
        self.items: list[Json] = []  # the finished ones
        self.events: list[Json] = []  # those not sent yet
        self._open: Json | None = None  # the item that is being written
        self._pieces: list[str] = []  # its text so far
        self.has_answer = False  # a message or a call

    def add_text(self, item_type: str, text: str) -> None:
        """`item_type` is "reasoning" or "message"."""
        if self._open is None or self._open["type"] != item_type:
            self._start_text(item_type)
        self._pieces.append(text)
        self._tell_text("delta", delta=text)

    def add_call(self, call: ToolCall) -> None:
        """A call comes whole, so it opens and closes at once."""
        self.end_text()
        self._start("fc", type="function_call", call_id=new_call_id(), name=call.name, arguments="")
        self._tell("function_call_arguments.delta", delta=call.arguments)
        self._tell("function_call_arguments.done", name=call.name, arguments=call.arguments)
        self._end("completed", arguments=call.arguments)

    def end_text(self, status: str = "completed") -> None:
        if self._open is None:
            return
        text = "".join(self._pieces)
        self._pieces = []
        self._tell_text("done", text=text)
        self._tell("content_part.done", content_index=0, part=self._part(text))
        self._end(status, content=[self._part(text)])

    def _start_text(self, item_type: str) -> None:
        self.end_text()
        if item_type == "reasoning":
            self._start("rs", type="reasoning", summary=[], content=[])
        else:
            self._start("msg", type="message", role="assistant", content=[])
        self._tell("content_part.added", content_index=0, part=self._part(""))

    def _start(self, id_prefix: str, **fields: Any) -> None:
        self._open = {"id": f"{id_prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._tell_item("added", self._open)
        if self._open["type"] != "reasoning":
            self.has_answer = True

    def _end(self, status: str, **fields: Any) -> None:
        item = self._item | {"status": status, **fields}  # a copy, as an unsent event may hold the open one
        self._tell_item("done", item)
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

    def _tell_item(self, change: str, item: Json) -> None:
        name = f"response.output_item.{change}"
        self.events.append({"type": name, "output_index": len(self.items), "item": item})

    def _tell_text(self, change: str, **fields: Any) -> None:
        if self._item["type"] == "reasoning":
            self._tell(f"reasoning_text.{change}", content_index=0, **fields)
        else:
            self._tell(f"output_text.{change}", content_index=0, logprobs=[], **fields)

    def _tell(self, change: str, **fields: Any) -> None:
        place = {"output_index": len(self.items), "item_id": self._item["id"]}
        self.events.append({"type": f"response.{change}", **place, **fields})
