"""Calls as Qwen3.5 writes them: `<function=f><parameter=x>1</parameter></function>`."""

import re
from typing import Any

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall, load_json, make_call

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def _read(text: str, schemas: Schemas) -> ToolCall:
    function = _FUNCTION.fullmatch(text)
    if not function:
        raise ValueError("not a call")
    name, body = function.groups()
    if _PARAMETER.sub("", body).strip():
        raise ValueError("text outside the parameters")

    properties = schemas.get(name, {}).get("properties")
    if not isinstance(properties, dict):
        properties = {}
    arguments = {key: _typed(value, properties.get(key)) for key, value in _PARAMETER.findall(body)}
    return make_call(name, arguments)


def _typed(text: str, schema: Any) -> Any:
    """XML does not tell the string "1" from the number 1, so the tool's schema must."""
    types = _allowed_types(schema)
    try:
        value = load_json(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    if value is None and "null" in types:
        return None
    if "string" in types:
        return text
    return value


def _allowed_types(schema: Any) -> list[Any]:
    match schema:
        case {"type": list(names)}:
            return names
        case {"type": name}:
            return [name]
        case {"anyOf": [*branches]} | {"oneOf": [*branches]}:
            return [name for branch in branches for name in _allowed_types(branch)]
        case {"enum": [str(), *_]}:
            return ["string"]
    return []


XML = CallFormat(sign="<function=", start="<tool_call>", end="</tool_call>", read=_read)
