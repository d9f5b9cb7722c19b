"""What every format of tool calls shares."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Schemas = dict[str, dict[str, Any]]  # the parameters of each tool, by its name


class ToolCall(NamedTuple):
    """A call as OpenAI's API gives it."""

    name: str
    arguments: str  # a JSON object


class CallFormat(NamedTuple):
    """How a family of models writes a call."""

    sign: str  # what gives the format away in a chat template
    start: str
    end: str
    read: Callable[[str, Schemas], ToolCall]  # takes what lies between those two, or raises ValueError
    wrappers: tuple[str, ...] = ()  # marks around a group of calls
    separators: tuple[str, ...] = ()  # marks inside a call


def load_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models write line breaks inside strings
    except RecursionError:
        raise ValueError("nested too deeply") from None


def make_call(name: Any, arguments: Any) -> ToolCall:
    """Check what a model wrote. `arguments` is an object, or the JSON of one."""
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
