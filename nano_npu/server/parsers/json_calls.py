"""Calls as JSON objects, between tags or bare: `{"name": "f", "arguments": {"x": 1}}`."""

import json

from nano_npu.server.parsers.calls import CallFormat, Schemas, ToolCall, load_json, make_call
from nano_npu.text.schemas import COMPACT


def _read(text: str, schemas: Schemas) -> ToolCall:
    call = load_json(text)
    if not isinstance(call, dict):
        raise ValueError("not a call")
    arguments = call.get("arguments", call.get("parameters", {}))  # the second is Llama's word
    return make_call(call.get("name"), arguments)


HERMES = CallFormat(sign="<tool_call>", start="<tool_call>", end="</tool_call>", read=_read)

# With no marks, a call is the whole reply: Llama's way, and that of the calls that a grammar forces.
BARE = CallFormat(sign='"parameters": ', start="", end="", read=_read)


def bare_calls_grammar(schemas: Schemas, several: bool) -> str:
    """Lark for one bare call, or a list of them. Each schema is its own root, so `$ref` works."""
    alternatives = []
    for name, schema in schemas.items():
        defaults: dict[str, object] = {"type": "object"}
        if "properties" in schema or not schema:
            defaults["additionalProperties"] = False
        arguments = defaults | schema | {"x-guidance": COMPACT}
        opening = f'{{"name":{_quoted(name)},"arguments":'
        alternatives.append(f'{_quoted(opening)} %json {json.dumps(arguments)} "}}"')
    start = '"[" call ("," call)* "]"' if several else "call"
    return f"start: {start}\ncall: " + "\n    | ".join(alternatives)


def _quoted(text: str) -> str:
    """A string in JSON, and in Lark too."""
    return json.dumps(text, ensure_ascii=False)
