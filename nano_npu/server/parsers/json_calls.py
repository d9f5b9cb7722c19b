"""The tool call formats whose arguments are one JSON object: Hermes, bare JSON, Mistral and DeepSeek V3."""

from typing import Any

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall, load_json, make_call, one_of
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.text.grammars import json_value, literal
from nano_npu.text.schemas import Schema

_ARGUMENT_KEYS = ("arguments", "parameters")  # Llama uses the second
_LABEL_KEYS = {"name", "type", "id"}
_COLON = "/: ?/"
_COMMA = "/, ?/"

_FENCE = "```"
_DEEPSEEK_TAG = "<｜tool▁{}｜>"  # noqa: RUF001

_SEPARATOR = _DEEPSEEK_TAG.format("sep")


def _as_call(call: Any) -> ToolCall:
    if not isinstance(call, dict):
        raise ValueError("not a call")
    for key in _ARGUMENT_KEYS:
        if key in call:
            return make_call(call.get("name"), call[key])
    if call.keys() - _LABEL_KEYS:
        raise ValueError("its arguments are under other keys, and would be lost")
    return make_call(call.get("name"), {})


def _object_grammar(name: str, schema: Schema, keys: tuple[str, ...], lead: str = "") -> str:
    """Return the grammar of a JSON tool call.

    Its terminals split like JSON's, so a JSON answer can coexist.
    """
    any_key = " | ".join(map(_json_string, keys))
    name_field = f"{_json_string('name')} {_COLON} {_json_string(name)}"
    arguments_field = f"({any_key}) {_COLON} arguments"
    call = f'"{{" {name_field} {_COMMA} {arguments_field} "}}"'
    return f"start: {lead} {call}\narguments: {json_value(schema)}"


def _json_string(text: str) -> str:
    """Return Lark for `text` as a JSON string, including the quotes."""
    return literal(literal(text))


class Hermes(CallFormat):
    """`<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`, as in Qwen2.5 and Qwen3."""

    signs = ("<tool_call>",)
    start = "<tool_call>"
    end = "</tool_call>"

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        yield from source.expect(self.start)
        after_start = source.position
        try:
            calls = [_as_call(load_json((yield from source.json())))]
            while (yield from source.peek("{")):  # several in one pair of tags
                calls.append(_as_call(load_json((yield from source.json()))))
            yield from self.read_end(source)
        except ValueError:
            source.position = after_start  # an unclosed string may have run into the next tool call
            raise
        return calls

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        return _object_grammar(name, schema, ("arguments",), lead=r"/[ \n]/?")


class Bare(CallFormat):
    """JSON without tags, at the start of the reply.

    Llama uses it, and any model may for a forced tool call.
    """

    signs = ('"parameters": ',)
    start = ""
    end = ""

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        """Read one tool call, alone or in a list. Only a tool's name and arguments show that JSON is one."""
        yield from source.accept("[", ",", ";")
        call = load_json((yield from source.json()))
        has_arguments = isinstance(call, dict) and any(key in call for key in _ARGUMENT_KEYS)
        if not has_arguments or _as_call(call).name not in schemas:
            raise ValueError("not a call")
        yield from source.accept("]")
        return [_as_call(call)]

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        return _object_grammar(name, schema, _ARGUMENT_KEYS)

    def rules(self, grammars: list[str], several: bool) -> str:
        """Return Lark rules whose top rule is `bare_calls`. There is no opening tag."""
        calls = "bare_call"
        if several:
            calls += f' | "[" bare_call ({_COMMA} bare_call)* "]"'
        return f"bare_calls: {calls}\n{one_of('bare_call', grammars)}"


BARE = Bare()


class Mistral(CallFormat):
    """`[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`

    Newer models write `[TOOL_CALLS]f[ARGS]{"x": 1}`.
    """

    start = "[TOOL_CALLS]"
    signs = (start,)
    end = ""
    arguments_start = "[ARGS]"

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        yield from source.expect(self.start)
        after_start = source.position
        try:
            is_list = yield from source.accept("[")
            calls = [(yield from self._read_one(source, schemas))]
            while is_list and (yield from source.accept(",", "]")) == ",":
                calls.append((yield from self._read_one(source, schemas)))
        except ValueError:
            source.position = after_start  # an unclosed string may have run into the next tool call
            raise
        return calls

    def _read_one(self, source: Source, schemas: Schemas) -> Reader[ToolCall]:
        head, _ = yield from source.until("{", self.start)
        value = load_json((yield from source.json()))
        name = head.partition("[")[0].strip()  # [CALL_ID] and an id may follow the name
        if not name:
            return _as_call(value)
        if name not in schemas and self.arguments_start not in head:
            raise ValueError("text that only looks like a call")
        return make_call(name, value)

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        newer_spelling = f"{literal(name + self.arguments_start)} arguments"
        return _object_grammar(name, schema, ("arguments",), lead=f"{newer_spelling} |")

    def rules(self, grammars: list[str], several: bool) -> str:
        """Allow both spellings, so that each model can use the one that it has learnt."""
        calls = 'call | / ?\\[/ call "]"'
        if several:
            calls = f'call ({literal(self.start)} call)* | / ?\\[/ call ({_COMMA} call)* "]"'
        return f"calls: {calls}\n{one_of('call', grammars)}"


class DeepSeekV31(CallFormat):
    """The name, a separator and the arguments, between DeepSeek's special tokens."""

    signs: tuple[str, ...] = (_SEPARATOR,)
    start = _DEEPSEEK_TAG.format("call▁begin")
    end = _DEEPSEEK_TAG.format("call▁end")
    wrappers = (_DEEPSEEK_TAG.format("calls▁begin"), _DEEPSEEK_TAG.format("calls▁end"))

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        """Read a tool call in the format of V3.1 or V3."""
        yield from source.expect(self.start)
        after_start = source.position
        try:
            name, _ = yield from source.until(_SEPARATOR, self.end, *self.openings)
            yield from source.expect(_SEPARATOR)
            if not (yield from source.peek("{")):
                name, _ = yield from source.until("\n", self.end, *self.openings)
                yield from source.expect(_FENCE)
                yield from source.accept("json")
            call = make_call(name.strip(), (yield from source.json()))
            yield from source.accept(_FENCE)
            yield from self.read_end(source)
        except ValueError:
            source.position = after_start  # an unclosed string may have run into the next tool call
            raise
        return [call]

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        return f"start: {literal(name + _SEPARATOR)} arguments\narguments: {json_value(schema)}"


class DeepSeekV3(DeepSeekV31):
    """V3 and R1 put the name after the separator, and the arguments in a Markdown code block."""

    signs = (_SEPARATOR, f"{_FENCE}json")

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        before = literal(f"function{_SEPARATOR}{name}\n{_FENCE}json\n")
        after = literal(f"\n{_FENCE}")
        return f"start: {before} arguments {after}\narguments: {json_value(schema)}"
