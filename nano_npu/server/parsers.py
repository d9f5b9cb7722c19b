"""Split a reply into reasoning, content and tool calls. The result never depends on how it was cut up."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"
Schemas = dict[str, dict[str, Any]]  # the parameters of each tool, by its name


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallFormat(NamedTuple):
    start: str
    end: str
    read: Callable[[str, Schemas], Call]  # takes what lies between them, or raises ValueError
    wrappers: tuple[str, ...] = ()  # marks around a group of calls


def _loads(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models write line breaks inside strings
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _call(name: Any, arguments: Any) -> Call:
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _read_json(text: str, schemas: Schemas) -> Call:
    if not isinstance(call := _loads(text), dict):
        raise ValueError("not a call")
    return _call(call.get("name"), call.get("arguments", call.get("parameters", {})))


def _read_deepseek(text: str, schemas: Schemas) -> Call:
    name, _, arguments = text.partition("<｜tool▁sep｜>")  # noqa: RUF001
    if fenced := re.fullmatch(r"(.*?)\n```(?:json)?(.*)```\s*", arguments, re.DOTALL):  # V3 and R1, not V3.1
        name, arguments = fenced.groups()
    return _call(name.strip(), arguments)


def _read_xml(text: str, schemas: Schemas) -> Call:
    function = re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text, re.DOTALL)
    if not function:
        raise ValueError("not a call")
    name, body = function.groups()
    properties = schemas.get(name, {}).get("properties")
    properties = properties if isinstance(properties, dict) else {}
    parameter = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
    if parameter.sub("", body).strip():
        raise ValueError("text outside the parameters")
    return _call(name, {key: _typed(value, properties.get(key)) for key, value in parameter.findall(body)})


def _typed(text: str, schema: Any) -> Any:
    """XML does not tell the string "1" from the number 1, so the tool's schema must."""
    types = _types(schema)
    with suppress(ValueError):
        value = _loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        if "string" not in types or (value is None and "null" in types):
            return value
    return text


def _types(schema: Any) -> list[Any]:
    match schema:
        case {"type": kinds}:
            return kinds if isinstance(kinds, list) else [kinds]
        case {"anyOf": [*branches]} | {"oneOf": [*branches]}:
            return [kind for branch in branches for kind in _types(branch)]
        case {"enum": [str(), *_]}:
            return ["string"]
    return []


def _deepseek(name: str) -> str:
    return f"<｜tool▁{name}｜>"  # noqa: RUF001


# With no marks, a call is the whole reply: Llama's way, and that of the calls that a grammar forces.
BARE = CallFormat("", "", _read_json)
_FORMATS = {  # by what gives each away in a template; the first that matches
    "<function=": CallFormat("<tool_call>", "</tool_call>", _read_xml),
    "<tool_call>": CallFormat("<tool_call>", "</tool_call>", _read_json),
    _deepseek("sep"): CallFormat(
        _deepseek("call▁begin"),
        _deepseek("call▁end"),
        _read_deepseek,
        (_deepseek("calls▁begin"), _deepseek("calls▁end")),
    ),
    '"parameters": ': BARE,
}
MARKS = {THINK, END_THINK, _deepseek("sep")}.union(
    *((form.start, form.end, *form.wrappers) for form in _FORMATS.values())
)


def call_format(template: str) -> CallFormat | None:
    return next((form for sign, form in _FORMATS.items() if sign in template), None)


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass
class Parser:
    """Follows one reply. A call is given whole once it is complete; one that cannot be read stays content."""

    may_think: bool = False
    thinking: bool = False  # at first, whether the prompt ends inside <think>
    form: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)

    buffer: str = field(default="", init=False)
    after_mark: bool = field(default=False, init=False)  # whitespace that touches a mark is dropped

    def feed(self, text: str, final: bool = False) -> Delta:
        self.buffer += text
        delta = Delta()
        if self.may_think:  # only at the very start
            start = self.buffer.lstrip()
            if start.startswith(THINK):
                self.buffer, self.thinking, self.after_mark = start.removeprefix(THINK), True, True
            elif THINK.startswith(start) and not final:
                return delta
            self.may_think = False
        if self.thinking:
            delta.reasoning, mark = self._take_until([END_THINK], final)
            if not mark:
                return delta
            self._drop_through(mark)
            self.thinking = False
        if self.form is BARE and not self._take_bare_calls(delta, final):
            return delta
        marks = [self.form.start, *self.form.wrappers] if self.form else []
        while True:
            content, mark = self._take_until(marks, final)
            delta.content += content
            if not (self.form and mark):
                return delta
            if mark != self.form.start:
                self._drop_through(mark)
            elif not self._take_call(self.form, delta, final):
                return delta

    def _take_until(self, marks: Sequence[str], final: bool) -> tuple[str, str | None]:
        """Give up the text that surely lies before the next mark, and name the mark if it has come."""
        text = self.buffer.lstrip() if self.after_mark else self.buffer
        end, mark = min(
            ((text.find(mark), mark) for mark in marks if mark in text), default=(len(text), None)
        )
        if marks and not mark and not final:
            tail = range(max(end - max(map(len, marks)), 0), end)
            end = next((at for at in tail if any(one.startswith(text[at:]) for one in marks)), end)
        if mark or (marks and not final):
            end = len(text[:end].rstrip())
        self.buffer = text[end:]
        self.after_mark &= not end
        return text[:end], mark

    def _drop_through(self, mark: str) -> None:
        self.buffer, self.after_mark = self.buffer.partition(mark)[2], True

    def _take_call(self, form: CallFormat, delta: Delta, final: bool) -> bool:
        """Consume the call that the buffer starts with. False if more text is needed."""
        space, _, rest = self.buffer.partition(form.start)
        # An argument may quote the end mark, and a model may stop without writing it.
        ends = [found.start() for found in re.finditer(re.escape(form.end), rest)] + [len(rest)] * final
        for end in ends:
            with suppress(ValueError):
                delta.calls.append(form.read(rest[:end], self.schemas))
                self.buffer, self.after_mark = rest[end + len(form.end) :], True
                return True
        if final:
            delta.content += space + form.start
            self.buffer, self.after_mark = rest, False
        return final

    def _take_bare_calls(self, delta: Delta, final: bool) -> bool:
        """A reply that opens like JSON is held to its end, when it may prove to be one or more calls."""
        rest = self.buffer.lstrip()
        if rest[:1] in "{[" and not final:
            return False
        self.form = None
        with suppress(ValueError, RecursionError):
            while rest:
                item = rest.lstrip("[,; \n")
                end = json.JSONDecoder(strict=False).raw_decode(item)[1]
                if (call := _read_json(item[:end], self.schemas)).name not in self.schemas:
                    break
                delta.calls.append(call)
                self.buffer = rest = item[end:].lstrip("] \n")
        return True
