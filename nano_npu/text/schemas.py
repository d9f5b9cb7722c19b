"""From `structured_outputs` to a checked llguidance grammar. It needs neither torch nor a tokenizer."""

import json
from functools import lru_cache
from typing import Any

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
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
    items = structured_outputs.items() if isinstance(structured_outputs, dict) else ()
    given = [(kind, value) for kind, value in items if value is not None]
    if len(given) != 1 or given[0][0] not in _KINDS:
        raise ValueError(
            f"structured_outputs must have exactly one of {', '.join(_KINDS)}, not {structured_outputs!r:.80}"
        )
    kind, value = given[0]
    if kind == "json_object":
        if value is not True:
            raise ValueError(f"json_object must be true, not {value!r:.80}")
        return _wrap("json", '{"type": "object"}')
    if kind == "choice":
        if not (isinstance(value, list | tuple) and value and all(isinstance(text, str) for text in value)):
            raise ValueError(f"choice must be a list of one or more strings, not {value!r:.80}")
        return _wrap(kind, "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in value))
    if kind == "json" and isinstance(value, dict):
        try:
            value = json.dumps(value, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the schema in structured_outputs is not JSON: {error}") from None
    if not isinstance(value, str):
        expected = "a JSON schema, as a dict or as text" if kind == "json" else "a string"
        raise ValueError(f"{kind} in structured_outputs must be {expected}, not {value!r:.80}")
    return _wrap(kind, value)


def _wrap(kind: str, source: str) -> str:
    from llguidance import LLMatcher

    try:
        if kind == "json":
            return LLMatcher.grammar_from_json_schema(source, overrides=COMPACT)
        return (LLMatcher.grammar_from_regex if kind == "regex" else LLMatcher.grammar_from_lark)(source)
    except ValueError as error:
        raise ValueError(f"cannot use the {kind} in structured_outputs: {error!s:.500}") from None


@lru_cache(maxsize=64)
def _find_problem(grammar: str) -> str | None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else None
