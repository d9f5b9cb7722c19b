"""Calls as DeepSeek writes them up to V3.1: a name and its JSON arguments, between special tokens."""

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall, make_call
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.text.grammars import json_value, literal
from nano_npu.text.schemas import Schema

_FENCE = "```"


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
