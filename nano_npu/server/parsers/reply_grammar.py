"""One grammar for an entire reply: optional reasoning, then text, tool calls or structured output."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from nano_npu.server.parsers.calls import CallFormat
from nano_npu.server.parsers.json_calls import BARE
from nano_npu.text.grammars import (
    GAP,
    MAX_GRAMMAR_LEN,
    REASONING_RULES,
    THINK,
    find_problem,
    literal,
    nested,
    text_not_opening_with,
    text_without,
)
from nano_npu.text.schemas import Schema, SchemaTooLarge, enforceable, resolve

_ANY_ARGUMENTS = {"type": "object", "$defs": {}}
_FIELDS_ELSEWHERE = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "propertyNames"}

# An agent sends the same tools with every turn. The keys are digests, since tools may take megabytes.
_recent_grammars: OrderedDict[bytes, str] = OrderedDict()
_MAX_RECENT_GRAMMARS = 64


class ToolSpec(NamedTuple):
    """A tool that the reply may call."""

    name: str
    parameters: Schema
    strict: bool


@dataclass
class ReplyGrammar:
    """What a reply may contain. `Parser` can parse every reply that this grammar allows."""

    may_think: bool = False
    thinking: bool = False  # whether the prompt ends inside <think>
    call_format: CallFormat = BARE
    tools: list[ToolSpec] = field(default_factory=list)
    must_call: bool = False
    several_calls: bool = False
    answer: str | None = None  # the grammar of the reply's text; None allows any text

    def lark(self) -> str:
        """Return the grammar. Raises ValueError for a tool that cannot be enforced."""
        key = hashlib.sha256(repr(self).encode()).digest()
        grammar = _recent_grammars[key] = _recent_grammars.pop(key, "") or self._build()
        if len(_recent_grammars) > _MAX_RECENT_GRAMMARS:
            _recent_grammars.popitem(last=False)
        return grammar

    def _build(self) -> str:
        bodies: list[str] = []
        rules = []
        if self.tools and self.call_format is not BARE:
            bodies.append("OPENING calls GAP?")
            # Text may come before a tool call only if that text alone would be a valid reply.
            before = GAP if self.must_call or self.answer else self._free_text()
            rules.append(f"OPENING: {before} {literal(self.call_format.openings[0])}")
            rules.append(self._call_rules(self.call_format))
        # A model that is forced to call a tool may never have learnt its template's format.
        if self.tools and (self.call_format is BARE or self.must_call):
            bodies.append("bare_calls")
            rules.append(self._call_rules(BARE))

        if self.answer and not self.must_call:
            bodies.append("answer")
            rules.append(f"answer: {nested(self.answer)}")
        elif not self.must_call:
            bodies.append("TEXT?")
            rules.append(f"TEXT: {self._free_text()}")
        reasoning = ""
        if self.thinking:
            reasoning = "reasoning GAP?"
        elif self.may_think:
            reasoning = "(think reasoning GAP?)?"
        start = f"start: {reasoning} ({' | '.join(bodies)})"
        return "\n".join([start, REASONING_RULES, f"think[lazy]: {GAP} {literal(THINK)}", *rules])

    def _free_text(self) -> str:
        """Return Lark for any text in which the parser would find no tool call."""
        if self.call_format is BARE:
            return text_not_opening_with(r"/\s*[\[,;]?\s*\{/")
        return text_without(self.call_format.openings)

    def _call_rules(self, call_format: CallFormat) -> str:
        grammars = []
        total_len = 0
        for tool in self.tools:
            grammars.append(_tool_grammar(tool, call_format))
            total_len += len(grammars[-1])
            if total_len > MAX_GRAMMAR_LEN:
                raise ValueError(
                    f"the grammar of the tools is above the limit of {MAX_GRAMMAR_LEN} characters"
                )
        return call_format.rules(grammars, self.several_calls)


def _tool_grammar(tool: ToolSpec, call_format: CallFormat) -> str:
    try:
        schema = enforceable(tool.parameters, tool.strict)
        grammar = call_format.grammar(tool.name, _as_arguments(schema), tool.strict)
        if problem := find_problem(grammar):
            raise ValueError(problem)
    except ValueError as error:
        if tool.strict or isinstance(error, SchemaTooLarge):
            raise ValueError(
                f"the parameters in tools cannot be enforced for {tool.name:.80}: {error}"
            ) from None
        return call_format.grammar(tool.name, _ANY_ARGUMENTS, strict=False)
    return grammar


def _as_arguments(schema: Schema) -> Schema:
    """Make the schema describe an object. By default, allow only the arguments that it lists."""
    if schema.keys() - {"type"} == {"$ref", "$defs"}:  # pydantic's root for a recursive model
        target = resolve(schema["$ref"], schema)
        if isinstance(target, dict):
            schema = target | {"$defs": schema["$defs"]}

    lists_its_fields = "properties" in schema or schema.keys() == {"$defs"}
    has_other_fields = set(schema.get("required", ())) - set(schema.get("properties", ()))
    if lists_its_fields and not has_other_fields and not schema.keys() & _FIELDS_ELSEWHERE:
        schema = {"additionalProperties": False} | schema
    return schema | {"type": "object"}
