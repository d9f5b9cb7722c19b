"""From `structured_outputs` to a checked llguidance grammar. It needs neither torch nor a tokenizer."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

# With no whitespace allowed between the parts of JSON, a weak model cannot loop on it.
COMPACT: Any = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}


def to_grammar(structured_outputs: Any) -> str:
    """Raises ValueError for what is malformed, unsupported or impossible to satisfy."""
    grammar = translate(structured_outputs)
    if problem := _find_problem(grammar):
        raise ValueError(f"cannot use structured_outputs: {problem:.500}")
    return grammar


def translate(structured_outputs: Any) -> str:
    """The grammar without the trial compilation, which the engine's loop should not wait for again."""
    given = {}
    if isinstance(structured_outputs, dict):
        given = {kind: value for kind, value in structured_outputs.items() if value is not None}
    if len(given) != 1 or not given.keys() <= _TRANSLATORS.keys():
        raise ValueError(
            f"structured_outputs must have exactly one of {', '.join(_TRANSLATORS)}, "
            f"not {structured_outputs!r:.80}"
        )
    kind, value = given.popitem()
    return _TRANSLATORS[kind](value)


def _from_json_schema(schema: Any) -> str:
    if isinstance(schema, dict):
        try:
            schema = json.dumps(schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the schema in structured_outputs is not JSON: {error}") from None
    _check_is_text("json", schema, expected="a JSON schema, as a dict or as text")
    return _from_source("json", schema)


def _from_json_object(wanted: Any) -> str:
    if wanted is not True:
        raise ValueError(f"json_object must be true, not {wanted!r:.80}")
    return _from_json_schema({"type": "object"})


def _from_regex(pattern: Any) -> str:
    _check_is_text("regex", pattern)
    return _from_source("regex", pattern)


def _from_choice(choices: Any) -> str:
    is_list_of_strings = isinstance(choices, list | tuple) and all(isinstance(text, str) for text in choices)
    if not is_list_of_strings or not choices:
        raise ValueError(f"choice must be a list of one or more strings, not {choices!r:.80}")
    literals = [json.dumps(text, ensure_ascii=False) for text in choices]
    return _from_source("choice", "start: " + " | ".join(literals))


def _from_lark(grammar: Any) -> str:
    _check_is_text("grammar", grammar)
    return _from_source("grammar", grammar)


_TRANSLATORS: dict[str, Callable[[Any], str]] = {
    "json": _from_json_schema,
    "json_object": _from_json_object,
    "regex": _from_regex,
    "choice": _from_choice,
    "grammar": _from_lark,
}


def _check_is_text(kind: str, value: Any, expected: str = "a string") -> None:
    if not isinstance(value, str):
        raise ValueError(f"{kind} in structured_outputs must be {expected}, not {value!r:.80}")


def _from_source(kind: str, source: str) -> str:
    """llguidance's form of a JSON schema, a regular expression or Lark text."""
    from llguidance import LLMatcher

    try:
        if kind == "json":
            return LLMatcher.grammar_from_json_schema(source, overrides=COMPACT)
        if kind == "regex":
            return LLMatcher.grammar_from_regex(source)
        return LLMatcher.grammar_from_lark(source)
    except ValueError as error:
        raise ValueError(f"cannot use the {kind} in structured_outputs: {error!s:.500}") from None


@lru_cache(maxsize=64)
def _find_problem(grammar: str) -> str | None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else None
