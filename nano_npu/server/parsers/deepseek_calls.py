"""Calls as DeepSeek writes them: a name and its JSON arguments, between special tokens."""

import re

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall, make_call


def _mark(name: str) -> str:
    return f"<｜tool▁{name}｜>"  # noqa: RUF001


_SEPARATOR = _mark("sep")
_NAME_AND_FENCED_ARGUMENTS = re.compile(r"(.*?)\n```(?:json)?(.*)```\s*", re.DOTALL)


def _read(text: str, schemas: Schemas) -> ToolCall:
    name, _, arguments = text.partition(_SEPARATOR)
    # That is V3.1's way. V3 and R1 put the name after the separator too.
    if fenced := _NAME_AND_FENCED_ARGUMENTS.fullmatch(arguments):
        name, arguments = fenced.groups()
    return make_call(name.strip(), arguments)


DEEPSEEK = CallFormat(
    sign=_SEPARATOR,
    start=_mark("call▁begin"),
    end=_mark("call▁end"),
    read=_read,
    wrappers=(_mark("calls▁begin"), _mark("calls▁end")),
    separators=(_SEPARATOR,),
)
