"""A reply's reasoning, content and tool calls: reading them, and enforcing them. Start at `formats`."""

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall
from nano_npu.server.parsers.formats import FORMATS, detect_call_format
from nano_npu.server.parsers.json_calls import BARE
from nano_npu.server.parsers.parser import Delta, Parser
from nano_npu.server.parsers.reply_grammar import ReplyGrammar, ToolSpec
from nano_npu.text.marks import END_THINK

__all__ = [
    "BARE",
    "END_THINK",
    "FORMATS",
    "CallFormat",
    "Delta",
    "Parser",
    "ReplyGrammar",
    "Schemas",
    "ToolCall",
    "ToolSpec",
    "detect_call_format",
]
