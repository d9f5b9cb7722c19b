"""Calls as DeepSeek writes them: JSON between special tokens up to V3.1, and tags since V3.2."""

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall, make_call
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.server.parsers.tagged_calls import TaggedFormat, checked_word
from nano_npu.text.grammars import json_value, literal
from nano_npu.text.schema_parts import Schema

_FENCE = "```"
_DSML = "｜DSML｜"  # noqa: RUF001


def _mark(name: str) -> str:
    return f"<｜tool▁{name}｜>"  # noqa: RUF001


_SEPARATOR = _mark("sep")


class DeepSeekV31(CallFormat):
    """The name, a separator and the arguments."""

    signs: tuple[str, ...] = (_SEPARATOR,)
    start = _mark("call▁begin")
    end = _mark("call▁end")
    wrappers = (_mark("calls▁begin"), _mark("calls▁end"))

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        """It reads V3's way too."""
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
            source.position = after_start  # a string that was left open may have run into the next call
            raise
        return [call]

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        return f"start: {literal(name + _SEPARATOR)} arguments\narguments: {json_value(schema)}"


class DeepSeekV3(DeepSeekV31):
    """V3 and R1 put the name after the separator, and the arguments in a fence."""

    signs = (_SEPARATOR, f"{_FENCE}json")

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        before = literal(f"function{_SEPARATOR}{name}\n{_FENCE}json\n")
        after = literal(f"\n{_FENCE}")
        return f"start: {before} arguments {after}\narguments: {json_value(schema)}"


class DeepSeekV32(TaggedFormat):
    """`<invoke name="f"><parameter name="x" string="false">1</parameter></invoke>`, each tag with `_DSML`."""

    signs = (_DSML,)
    start = f'<{_DSML}invoke name="'
    end = f"</{_DSML}invoke>"
    wrappers = (f"<{_DSML}function_calls>", f"</{_DSML}function_calls>")
    key_start = f'<{_DSML}parameter name="'
    value_end = f"</{_DSML}parameter>"
    arguments_end = end

    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        yield from source.expect(self.start)
        name = yield from self.read_word(source, '"')
        yield from source.expect(">")
        arguments = yield from self.read_arguments(source, schemas.get(name, {}))
        yield from source.expect(self.end)  # without it, more arguments may have been meant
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
