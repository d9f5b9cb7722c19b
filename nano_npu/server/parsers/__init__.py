"""Split a reply into reasoning, content and tool calls. `formats` lists the ways that models write a call."""

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall
from nano_npu.server.parsers.formats import CALL_MARKS, detect_call_format
from nano_npu.server.parsers.json_calls import BARE, bare_calls_grammar
from nano_npu.server.parsers.parser import END_THINK, THINK, Delta, Parser

MARKS = {THINK, END_THINK, *CALL_MARKS}  # every mark that a parser may look for

__all__ = [
    "BARE",
    "END_THINK",
    "MARKS",
    "THINK",
    "CallFormat",
    "Delta",
    "Parser",
    "Schemas",
    "ToolCall",
    "bare_calls_grammar",
    "detect_call_format",
]
