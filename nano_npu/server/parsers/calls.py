"""What every format of tool calls shares."""

import json
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from nano_npu.server.parsers.source import Reader, Source
from nano_npu.text.grammars import GAP, literal, nested
from nano_npu.text.schemas import Schema

Schemas = dict[str, Schema]  # the parameters of each tool, by its name


class ToolCall(NamedTuple):
    """A call as OpenAI's API gives it."""

    name: str
    arguments: str  # a JSON object


class CallFormat(ABC):
    """How a family of models writes a call: how to detect that, to read it, and to enforce it."""

    signs: tuple[str, ...]  # together they give the format away in a chat template
    start: str  # the marks around one call
    end: str
    other_starts: tuple[str, ...] = ()  # what a call begins with if the model forgets `start`
    wrappers: tuple[str, ...] = ()  # the marks before and after a group of calls, if any

    @abstractmethod
    def read(self, source: Source, schemas: Schemas) -> Reader[list[ToolCall]]:
        """Read from a start mark through the end mark.

        For what is no call, raise ValueError. The text before the source's position then stays content.
        """

    @abstractmethod
    def grammar(self, name: str, schema: Schema, strict: bool) -> str:
        """Lark for what lies between the marks of a call to one tool. `schema` is an enforceable one."""

    @property
    def openings(self) -> list[str]:
        """Every mark that ends a run of text. The first is what calls properly begin with."""
        return [*self.wrappers[:1], self.start, *self.other_starts, *self.wrappers[1:]]

    def rules(self, grammars: list[str], several: bool) -> str:
        """Lark rules whose `calls` follows the first opening. `grammars` has one for each tool."""
        calls = "call END"
        if several:
            calls += " (START call END)*"
        rules = [f"START: {GAP} {literal(self.start)}", f"END: {GAP} {literal(self.end)}"]
        if self.wrappers:
            calls = f"START {calls} END_GROUP"
            rules.append(f"END_GROUP: {GAP} {literal(self.wrappers[1])}")
        return "\n".join([f"calls: {calls}", one_of("call", grammars), *rules])

    def read_end(self, source: Source) -> Reader[None]:
        """A model may leave out the end mark, if it stops there or begins another call."""
        if (yield from source.accept(self.end)) or (yield from source.peek(*self.openings)):
            return
        if not (yield from source.at_end()):
            raise ValueError("text follows the call")


def one_of(rule: str, grammars: list[str]) -> str:
    """Lark rules for a choice among whole grammars."""
    branches = {f"{rule}_{index}": nested(grammar) for index, grammar in enumerate(grammars)}
    return "\n".join([f"{rule}: {' | '.join(branches)}", *map(": ".join, branches.items())])


def load_json(text: str) -> Any:
    try:
        # Models write line breaks inside strings.
        return json.loads(text, strict=False, parse_float=_finite, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(number: str) -> float:
    """JSON allows 1e999, but has no spelling for the infinity that Python makes of it."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def make_call(name: Any, arguments: Any) -> ToolCall:
    """Check what a model wrote. `arguments` is an object, or the JSON of one."""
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
    """A model can escape half of a pair, which could be neither sent to a client nor taken back."""
    return text.encode(errors="replace").decode()
