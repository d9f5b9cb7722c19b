"""The tool call formats that put each argument between tags: Qwen's XML, GLM and DeepSeek V3.2."""

import re
from abc import abstractmethod
from collections.abc import Container
from contextlib import suppress
from typing import Any

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall, load_json, make_call, one_of
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.server.parsers.values import Parameter, split_by_type, string_terminal
from nano_npu.text.grammars import (
    ANY_TEXT,
    GAP,
    MAX_GRAMMAR_LEN,
    json_value,
    literal,
    text_not_opening_with,
    text_without,
)
from nano_npu.text.schemas import Schema, with_definitions

_ROOT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs"}
_WORD = re.compile(r'[^<>"\s]+( [^<>"\s]+)*')  # a name or key that cannot be confused with a tag
_NOT_LIKE_JSON = text_not_opening_with(r'/\s*["\[{]/')  # no string, array or object
_NOT_LIKE_BRACKETS = text_not_opening_with(r"/\s*[\[{]/")
_ANY_KEY = "/[a-zA-Z0-9_.-]+/"

_DSML = "｜DSML｜"  # noqa: RUF001


class TaggedFormat(CallFormat):
    """A tool's name, then for each argument: `key_start`, the key, more tags, the value and `value_end`."""

    key_start: str
    value_end: str
    arguments_end: str  # the tag after the last argument
    padding = ""  # the text on both sides of a value
    has_string_flag = False  # whether a tag says if a value is a string
    prints_python = False  # whether its template writes `True` for `true`

    @abstractmethod
    def read_key(self, source: Source) -> Reader[tuple[str, bool]]:
        """Read from after `key_start` up to the value. Returns the key, and whether a tag says "string"."""

    @abstractmethod
    def after_key(self, is_string: bool) -> str:
        """Return Lark for the tags between a key and its value."""

    # Reading

    def read_word(self, source: Source, end: str) -> Reader[str]:
        """Read a name or a key, which must be on one line and contain no tag."""
        word, _ = yield from source.until(end[0], "\n", "<")
        yield from source.expect(end)
        if not word.strip():
            raise ValueError("a name is missing")
        return word.strip()

    def read_arguments(self, source: Source, tool: Schema) -> Reader[dict[str, Any]]:
        arguments: dict[str, Any] = {}
        while (yield from source.accept(self.key_start)):
            key, is_string = yield from self.read_key(source)
            parameter = Parameter(key, tool)
            if not is_string:
                if self.has_string_flag:  # the tag says "not a string", so 12 is a number if one is allowed
                    parameter.takes_any_string = False
                    parameter.listed_strings.clear()
                with suppress(ValueError):
                    arguments[key] = yield from self._read_json(source, parameter)
                    continue
            text = yield from self._read_text(source, tool, given={*arguments, key})
            text = text.removeprefix(self.padding).removesuffix(self.padding)
            if is_string and parameter.may_be_string:
                arguments[key] = text
            elif text.strip() or parameter.may_be_string:  # for other types, an empty tag means "no value"
                arguments[key] = parameter.read(text)
        return arguments

    def _read_json(self, source: Source, parameter: Parameter) -> Reader[Any]:
        start = source.position
        try:
            if not (yield from source.peek(*parameter.json_openers)):
                raise ValueError("not JSON")
            text = yield from source.json()
            load_json(text)
            yield from source.expect(self.value_end)
            return parameter.read(text)
        except ValueError:
            source.position = start
            raise

    def _read_text(self, source: Source, tool: Schema, given: Container[str]) -> Reader[str]:
        """Read an unquoted value.

        It may contain a tag or lack its closing tag, so check what follows each tag.
        """
        start = source.position
        while True:
            _, tag = yield from source.until(self.value_end, self.key_start, self.arguments_end, self.end)
            if not tag:
                raise ValueError("the reply was cut short")
            end = source.position
            source.position += len(tag)
            if tag == self.key_start:
                is_over = yield from self._begins_argument(source, tool, given)
            else:
                is_over = yield from self._is_followed_as_usual(source, tag)
            source.position = end + len(tag)
            if is_over:
                break

        text = source.text[start:end]
        if tag == self.value_end and not (self.start in text and self.key_start in text):
            return text
        if any(other in text for other in (self.value_end, *self.openings)):
            raise ValueError("a value runs into another call, or quotes one")
        source.position = end
        return text

    def _begins_argument(self, source: Source, tool: Schema, given: Container[str]) -> Reader[bool]:
        """Whether the `key_start` just read begins a new argument, meaning the last value was not closed."""
        begins_line = source.text.endswith(f"\n{self.key_start}", 0, source.position)
        try:
            key, _ = yield from self.read_key(source)
        except ValueError:
            return False
        if key in given and begins_line:
            raise ValueError("a value is left open, and then given again")
        return key not in given and (begins_line or Parameter(key, tool).is_declared)

    def _is_followed_as_usual(self, source: Source, tag: str) -> Reader[bool]:
        followers = self.openings
        if tag == self.value_end:
            followers = [self.key_start, self.arguments_end, self.end]
        elif tag != self.end:
            followers = [self.end, *self.openings]
        return bool((yield from source.peek(*followers))) or (yield from source.at_end())

    # Enforcing

    def arguments_grammar(self, head: str, schema: Schema, strict: bool, tail: str = "") -> str:
        """Return a grammar for the arguments, in the schema's order. `head` and `tail` are terminals."""
        properties = schema.get("properties", {})
        required = dict.fromkeys(schema.get("required", ()))
        others = schema.get("additionalProperties", True)
        if strict and (keywords := schema.keys() - _ROOT_KEYWORDS):
            raise ValueError(
                f"{min(keywords)} at the top of a strict schema cannot be enforced in this format"
            )

        order = []
        rules = []
        total_len = 0
        for index, key in enumerate(properties | required):
            if grammars := self._argument(
                literal(checked_word(key)), properties.get(key, others), schema, strict
            ):
                rules.append(one_of(f"argument_{index}", grammars))
                order.append(f"argument_{index}" if key in required else f"argument_{index}?")
                total_len += len(rules[-1])
            elif key in required:
                raise ValueError(f"no value fits the required argument {key!r:.80}")
            if total_len > MAX_GRAMMAR_LEN:
                raise ValueError(f"its grammar is above the limit of {MAX_GRAMMAR_LEN} characters")

        declared = " | ".join(map(literal, ["", *properties, *required]))
        if grammars := self._argument(f"({_ANY_KEY} & ~({declared}))", others, schema, strict):
            rules.append(one_of("other", grammars))
            order.append("other*")
        if tail:
            rules.append(f"TAIL: {tail}")
            order.append("TAIL")
        return "\n".join([f"start: HEAD {' '.join(order)}", f"HEAD: {head}", *rules])

    def _argument(self, key: str, schema: Any, tool: Schema, strict: bool) -> list[str]:
        """Return a grammar for each way to write one argument: as a string, and as JSON."""
        try:
            strings, others = split_by_type(schema, tool)
            text = " | ".join(f"({string_terminal(string)})" for string in strings)
        except ValueError:
            if strict:
                raise
            return [self._string_argument(key, ANY_TEXT)]

        if strings and not self.has_string_flag:
            text, others = _disambiguate(text, strings, others)
        if others == [{}] and not strings:  # any value is allowed, and any text parses as some value
            strings = others
            text = _NOT_LIKE_JSON
        grammars = []
        if strings:
            grammars.append(self._string_argument(key, text))
        if others:
            value = json_value(with_definitions({"anyOf": others}, tool))
            if {"type": ["boolean"]} in others and self.prints_python:
                value += ' | "True" | "False"'
            end = literal(self.padding + self.value_end)
            grammars.append(f"start: KEY value {end}\nKEY: {self._key(key, is_string=False)}\nvalue: {value}")
        return grammars

    def _string_argument(self, key: str, text: str) -> str:
        tags = [self.value_end, self.key_start, self.arguments_end, self.end]
        value = f"(({text}) & {text_without(tags)}) {literal(self.padding + self.value_end)}"
        return f"start: KEY VALUE\nKEY: {self._key(key, is_string=True)}\nVALUE: {value}"

    def _key(self, key: str, is_string: bool) -> str:
        return f"{GAP} {literal(self.key_start)} {key} {self.after_key(is_string)}"


def checked_word(text: str) -> str:
    """Return a name or a key, or raise ValueError if it cannot be written inside a tag."""
    if not _WORD.fullmatch(text):
        raise ValueError(f"the name {text!r:.80} cannot be written in this model's tool calls")
    return text


def _disambiguate(text: str, strings: list[Schema], others: list[Schema]) -> tuple[str, list[Schema]]:
    """Narrow the strings and the JSON values, so that `Parameter.read` can tell them apart without a tag."""
    types = {name for other in others for name in other.get("type", ())}
    if types & {"array", "object"} or any("type" not in other for other in others):
        text = f"({text}) & {_NOT_LIKE_BRACKETS}"
    if any("enum" not in string and "const" not in string for string in strings):
        # A number or a boolean would be read as a string.
        narrowed = []
        for other in others:
            names = other.get("type", ("array", "object"))
            if kept := [name for name in names if name in types & {"array", "object", "null"}]:
                narrowed.append(other | {"type": kept})
        others = narrowed
    if "null" in types:  # one terminal, or the lexer would take "null" for the start of a string
        text = f'({text}) | "null" | "None"'
    return text, others


class QwenXml(TaggedFormat):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`

    Qwen3.5 and Qwen3-Coder use this format. Earlier Qwen models use `json_calls.Hermes`.
    """

    name_start = "<function="
    signs = (name_start,)
    start = "<tool_call>"
    end = "</tool_call>"
    other_starts = (name_start,)
    key_start = "<parameter="
    value_end = "</parameter>"
    arguments_end = "</function>"
    padding = "\n"
    prints_python = True

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        has_start_tag = yield from source.accept(self.start)
        yield from source.expect(self.name_start)
        calls = []
        while True:  # models put several functions in one block
            name = yield from self.read_word(source, ">")
            if not has_start_tag and name not in schemas:
                raise ValueError("text that only looks like a call")
            arguments = yield from self.read_arguments(source, schemas.get(name, {}))
            calls.append(make_call(name, arguments))
            if not (yield from source.peek(self.end)):
                yield from source.expect(self.arguments_end)
            if not (yield from source.accept(self.name_start)):
                yield from self.read_end(source)
                return calls

    def read_key(self, source: Source) -> Reader[tuple[str, bool]]:
        return (yield from self.read_word(source, ">")), False

    def after_key(self, is_string: bool) -> str:
        return literal(f">{self.padding}")

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        head = f"{GAP} {literal(f'{self.name_start}{checked_word(name)}>')}"
        return self.arguments_grammar(head, schema, strict, tail=f"{GAP} {literal(self.arguments_end)}")


class Glm(TaggedFormat):
    """`<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`

    GLM uses this format since 4.5. Up to 4.6, it has line breaks between the tags.
    """

    signs = ("<arg_key>",)
    start = "<tool_call>"
    end = "</tool_call>"
    key_start = "<arg_key>"
    key_end = "</arg_key>"
    value_start = "<arg_value>"
    value_end = "</arg_value>"
    arguments_end = end

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        yield from source.expect(self.start)
        yield from source.skip_space()
        name, _ = yield from source.until("\n", "<")
        name = name.strip()
        if name not in schemas and not (yield from source.peek(self.key_start)):
            raise ValueError("text that only looks like a call")
        arguments = yield from self.read_arguments(source, schemas.get(name, {}))
        yield from source.expect(self.end)  # without this tag, the arguments may be incomplete
        return [make_call(name, arguments)]

    def read_key(self, source: Source) -> Reader[tuple[str, bool]]:
        key = yield from self.read_word(source, self.key_end)
        yield from source.expect(self.value_start)
        return key, False

    def after_key(self, is_string: bool) -> str:
        return f"{literal(self.key_end)} {GAP} {literal(self.value_start)}"

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        return self.arguments_grammar(literal(checked_word(name)), schema, strict)


class DeepSeekV32(TaggedFormat):
    """`<invoke name="f"><parameter name="x" string="false">1</parameter></invoke>`, each tag with `_DSML`."""

    signs = (_DSML,)
    start = f'<{_DSML}invoke name="'
    end = f"</{_DSML}invoke>"
    wrappers = (f"<{_DSML}function_calls>", f"</{_DSML}function_calls>")
    key_start = f'<{_DSML}parameter name="'
    value_end = f"</{_DSML}parameter>"
    arguments_end = end
    has_string_flag = True

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        yield from source.expect(self.start)
        name = yield from self.read_word(source, '"')
        yield from source.expect(">")
        arguments: Any
        if (yield from source.peek("{")):  # the model sometimes writes the arguments as JSON
            arguments = yield from source.json()
        else:
            arguments = yield from self.read_arguments(source, schemas.get(name, {}))
        yield from source.expect(self.end)  # without this tag, the arguments may be incomplete
        return [make_call(name, arguments)]

    def read_key(self, source: Source) -> Reader[tuple[str, bool]]:
        key = yield from self.read_word(source, '"')
        kind = yield from source.accept('string="true"', 'string="false"')
        yield from source.expect(">")
        return key, kind == 'string="true"'

    def after_key(self, is_string: bool) -> str:
        return literal(f'" string="{str(is_string).lower()}">')

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        return self.arguments_grammar(literal(f'{checked_word(name)}">'), schema, strict)
