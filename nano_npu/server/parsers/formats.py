"""The table of call formats. A new one is a file in this folder, and an entry here."""

from nano_npu.server.parsers.calls import CallFormat
from nano_npu.server.parsers.deepseek_calls import DEEPSEEK
from nano_npu.server.parsers.json_calls import BARE, HERMES
from nano_npu.server.parsers.xml_calls import XML

FORMATS = (XML, HERMES, DEEPSEEK, BARE)  # the order matters: an XML template holds Hermes's sign too

CALL_MARKS = {
    mark
    for call_format in FORMATS
    for mark in (call_format.start, call_format.end, *call_format.wrappers, *call_format.separators)
}


def detect_call_format(template: str) -> CallFormat | None:
    for call_format in FORMATS:
        if call_format.sign in template:
            return call_format
    return None
