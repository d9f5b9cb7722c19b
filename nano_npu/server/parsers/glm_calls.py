"""Calls as GLM writes them since 4.5."""

from nano_npu.server.parsers.calls import Schemas, ToolCall, make_call
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.server.parsers.tagged_calls import TaggedFormat, checked_word
from nano_npu.text.grammars import GAP, literal
from nano_npu.text.schema_parts import Schema


class Glm(TaggedFormat):
    """`<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`, with line breaks up to 4.6."""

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
        yield from source.expect(self.end)  # without it, more arguments may have been meant
        return [make_call(name, arguments)]

    def read_key(self, source: Source) -> Reader[tuple[str, bool]]:
        key = yield from self.read_word(source, self.key_end)
        yield from source.expect(self.value_start)
        return key, False

    def after_key(self, is_string: bool) -> str:
        return f"{literal(self.key_end)} {GAP} {literal(self.value_start)}"

    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        return self.arguments_grammar(literal(checked_word(name)), schema, strict)
