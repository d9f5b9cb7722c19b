"""Calls as Qwen3.5 and Qwen3-Coder write them, in XML. Earlier Qwens write JSON; see `json_calls`."""

from nano_npu.server.parsers.calls import Schemas, ToolCall, make_call
from nano_npu.server.parsers.source import Reader, Source
from nano_npu.server.parsers.tagged_calls import TaggedFormat, checked_word
from nano_npu.text.grammars import GAP, literal
from nano_npu.text.schema_parts import Schema


class QwenXml(TaggedFormat):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`"""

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
        is_marked = yield from source.accept(self.start)
        yield from source.expect(self.name_start)
        calls = []
        while True:  # models put several functions in one block
            name = yield from self.read_word(source, ">")
            if not is_marked and name not in schemas:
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
