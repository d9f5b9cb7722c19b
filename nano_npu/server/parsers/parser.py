"""The parser of a reply that arrives in pieces. Its result never depends on how the reply was cut up."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall
from nano_npu.server.parsers.json_calls import BARE

THINK = "<think>"
END_THINK = "</think>"


@dataclass
class Delta:
    """What a piece of text has added to the reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@dataclass
class Parser:
    """Follows one reply. A call is given whole once it is complete; one that cannot be read stays content."""

    may_think: bool = False  # whether the reply may yet open with <think>
    thinking: bool = False  # at first, whether the prompt ends inside <think>
    call_format: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)

    buffer: str = field(default="", init=False)  # text whose meaning is not yet known
    after_mark: bool = field(default=False, init=False)  # whitespace that touches a mark is dropped

    def feed(self, text: str, final: bool = False) -> Delta:
        self.buffer += text
        delta = Delta()
        # The parts of a reply, in their order. Each `_take` returns False if it needs more text.
        if self.may_think and not self._take_think_mark(final):
            return delta
        if self.thinking and not self._take_thought(delta, final):
            return delta
        if self.call_format is BARE and not self._take_bare_calls(delta, final):
            return delta
        self._take_content_and_calls(delta, final)
        return delta

    def _take_think_mark(self, final: bool) -> bool:
        """It counts only at the very start."""
        opening = self.buffer.lstrip()
        if opening.startswith(THINK):
            self._drop_through(THINK)
            self.thinking = True
        elif THINK.startswith(opening) and not final:
            return False
        self.may_think = False
        return True

    def _take_thought(self, delta: Delta, final: bool) -> bool:
        delta.reasoning, mark = self._text_until([END_THINK], final)
        if not mark:
            return False
        self._drop_through(mark)
        self.thinking = False
        return True

    def _take_bare_calls(self, delta: Delta, final: bool) -> bool:
        """A reply that opens like JSON is held to its end, when it may prove to be one or more calls."""
        rest = self.buffer.lstrip()
        may_be_json = not rest or rest.startswith(("{", "["))
        if may_be_json and not final:
            return False
        self.call_format = None  # whatever is not taken now is content
        with suppress(ValueError, RecursionError):
            while rest:
                item = rest.lstrip("[,; \n")
                _, end = json.JSONDecoder(strict=False).raw_decode(item)
                call = BARE.read(item[:end], self.schemas)
                if call.name not in self.schemas:
                    break
                delta.calls.append(call)
                rest = item[end:].lstrip("] \n")
                self.buffer = rest
        return True

    def _take_content_and_calls(self, delta: Delta, final: bool) -> None:
        call_format = self.call_format
        if call_format is None:
            delta.content, _ = self._text_until([], final)
            return
        while True:
            content, mark = self._text_until([call_format.start, *call_format.wrappers], final)
            delta.content += content
            if not mark:
                return
            if mark in call_format.wrappers:
                self._drop_through(mark)
            elif not self._take_call(call_format, delta, final):
                return

    def _take_call(self, call_format: CallFormat, delta: Delta, final: bool) -> bool:
        """Consume the call that the buffer starts with."""
        space, _, rest = self.buffer.partition(call_format.start)
        # An argument may quote the end mark, so each one is tried.
        ends = [found.start() for found in re.finditer(re.escape(call_format.end), rest)]
        if final:  # a model may stop without writing it
            ends.append(len(rest))
        for end in ends:
            try:
                call = call_format.read(rest[:end], self.schemas)
            except ValueError:
                continue
            delta.calls.append(call)
            self.buffer = rest[end + len(call_format.end) :]
            self.after_mark = True
            return True

        if not final:
            return False
        delta.content += space + call_format.start  # it was no call after all
        self.buffer = rest
        self.after_mark = False
        return True

    def _text_until(self, marks: Sequence[str], final: bool) -> tuple[str, str | None]:
        """Give up the text that surely lies before the next mark, and name the mark if it has come."""
        text = self.buffer
        if self.after_mark:
            text = text.lstrip()

        mark = None
        if found := [(text.find(candidate), candidate) for candidate in marks if candidate in text]:
            position, mark = min(found)
            before = text[:position].rstrip()
        elif marks and not final:
            before = _without_unfinished_mark(text, marks).rstrip()
        else:
            before = text

        self.buffer = text[len(before) :]
        if before:
            self.after_mark = False
        return before, mark

    def _drop_through(self, mark: str) -> None:
        _, _, self.buffer = self.buffer.partition(mark)
        self.after_mark = True


def _without_unfinished_mark(text: str, marks: Sequence[str]) -> str:
    """`text`, less any ending that more text could turn into a mark."""
    longest = max(map(len, marks))
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(mark.startswith(text[start:]) for mark in marks):
            return text[:start]
    return text
