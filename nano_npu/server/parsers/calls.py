"""The base class of the tool call formats, and the checks of a tool call's JSON."""

import json
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from nano_npu.server.parsers.source import Reader, Source
from nano_npu.text.grammars import GAP, literal, nested
from nano_npu.text.schemas import Schema

Schemas = dict[str, Schema]  # the parameters of each tool, by its name


class ToolCall(NamedTuple):
    """A tool call, as OpenAI's API returns it."""

    name: str
    arguments: str  # a JSON object


class CallFormat(ABC):
    """One syntax for tool calls: how to detect it, parse it and enforce it."""

    signs: tuple[str, ...]  # a chat template that contains all these strings uses this format
    start: str  # the tags around one tool call
    end: str
    other_starts: tuple[str, ...] = ()  # what a tool call begins with if the model omits `start`
    wrappers: tuple[str, ...] = ()  # the tags before and after a group of tool calls, if any

    @abstractmethod
    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        """Read from a start tag through the end tag.

        Raise ValueError if the text is not a tool call. The text before the source's position then becomes
        content.
        """

    @abstractmethod
    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        """Return the Lark grammar between the tags of one tool's call. `schema` comes from `enforceable`."""

    @property
    def openings(self) -> list[str]:
        """Every tag that ends plain text. The first is the one that well-formed tool calls begin with."""
        return [*self.wrappers[:1], self.start, *self.other_starts, *self.wrappers[1:]]

    def rules(self, grammars: list[str], several: bool) -> str:
        """Return Lark rules, where `calls` matches what follows the first opening.

        Each tool has a grammar.
        """
        calls = "call END"
        if several:
            calls += " (START call END)*"
        rules = [f"START: {GAP} {literal(self.start)}", f"END: {GAP} {literal(self.end)}"]
        if self.wrappers:
            calls = f"START {calls} END_GROUP"
            rules.append(f"END_GROUP: {GAP} {literal(self.wrappers[1])}")
        return "\n".join([f"calls: {calls}", one_of("call", grammars), *rules])

    def read_end(self, source: Source) -> Reader[None]:
        """Read the end tag. The model may omit it if the reply ends there, or another tool call begins."""
        if (yield from source.accept(self.end)) or (yield from source.peek(*self.openings)):
            return
        if not (yield from source.at_end()):
            raise ValueError("text follows the call")


def one_of(rule: str, grammars: list[str]) -> str:
    """Return Lark rules that match any one of `grammars`."""
    branches = {f"{rule}_{index}": nested(grammar) for index, grammar in enumerate(grammars)}
    return "\n".join([f"{rule}: {' | '.join(branches)}", *map(": ".join, branches.items())])


def load_json(text: str) -> Any:
    try:
        # Models write line breaks inside strings.
        return json.loads(text, strict=False, parse_float=_finite, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(number: str) -> float:
    """Parse a number, clamped to the finite range.

    Python reads 1e999 as infinity, which JSON cannot write.
    """
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def make_call(name: Any, arguments: Any) -> ToolCall:
    """Check a parsed tool call. `arguments` is a dict, or the JSON text of one."""
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (TypeError, RecursionError):
        raise ValueError("the arguments are not JSON") from None
    return ToolCall(_without_surrogates(name), _without_surrogates(text))


def _without_surrogates(text: str) -> str:
    """Replace lone surrogates. A model can write one as an escape, but UTF-8 cannot encode it."""
    return text.encode(errors="replace").decode()
