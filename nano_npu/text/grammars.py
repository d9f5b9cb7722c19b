"""Translates `structured_outputs` to a grammar in llguidance's Lark syntax, then checks and compiles it.

This module also defines the tags of reasoning and tool calls. It does not import torch.
"""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from nano_npu.config import EngineError
from nano_npu.model_config import ModelConfig
from nano_npu.text.schemas import Schema, enforceable
from nano_npu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLParserLimits

# The tags of reasoning and tool calls.
THINK = "<think>"
END_THINK = "</think>"

_TAG = re.compile(
    r"</?(think|tool_call|arg_key|arg_value)>|<｜tool▁(calls?▁\w+|sep)｜>|｜DSML｜"  # noqa: RUF001
    r"|\[(TOOL_CALLS|CALL_ID|ARGS)\]"
)

T = TypeVar("T")

MAX_CHOICES = 10_000
MAX_GRAMMAR_LEN = 2**20  # characters


ANY_TEXT = "/(?s:.*)/"
# Matches any bytes. With this at the end of a forbidden pattern, the lexer sees at once that no more text can
# make the match valid. With ANY_TEXT, it tries every length that `maxLength` allows, and fails below 500.
_ANY_BYTES = r"(~/[^\s\S]/)"
GAP = r"/[ \n]{0,4}/"  # between the parts of a reply

# With no other whitespace allowed in JSON, a weak model cannot loop on it.
_COMPACT = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}
_SPACED = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_EXCERPT = re.compile(r"\n *\d+ \|.*", re.DOTALL)  # the Lark source quoted in an error; few users wrote it

# llguidance recurses along a chain of references, and a stack overflow would crash the process. With cycles,
# the chain can be longer than the schema's depth, but never longer than its number of parts.
_STACK_BYTES = 128 * 2**20
_stack_size_lock = threading.Lock()

REASONING_RULES = f'reasoning[lazy]: {ANY_TEXT} "{END_THINK}"\nGAP: /[ \\n]{{1,4}}/'


def is_tag(token: str) -> bool:
    """Whether parsers and grammars must treat a token as text, even if the tokenizer lists it as special."""
    return bool(_TAG.fullmatch(token))


def check_can_constrain(tokenizer: Tokenizer, config: ModelConfig) -> None:
    tokenizer.require("structured_outputs")
    if not config.eos_token_ids:
        raise ValueError("structured output needs a token to end with; set eos_token_id in config.json")


def to_grammar(structured_outputs: Any) -> str:
    """Return a checked grammar.

    Raises ValueError if it is malformed, unsupported, too large or unsatisfiable.
    """
    grammar = translate(structured_outputs)
    if problem := find_problem(grammar):
        raise ValueError(f"cannot use structured_outputs: {problem}")
    return grammar


def translate(structured_outputs: Any, strict: bool = True) -> str:
    """Return the grammar, without compiling it as a check. `strict` applies to a JSON schema."""
    given = {}
    if isinstance(structured_outputs, dict):
        given = {kind: value for kind, value in structured_outputs.items() if value is not None}
    after_thought = given.pop("after_thought", False)
    if not isinstance(after_thought, bool):
        raise ValueError(f"after_thought must be true or false, not {after_thought!r:.80}")

    match list(given.items()):
        case [("json", schema)]:
            grammar = _from_json_schema(schema, strict)
        case [("json_object", True)]:
            grammar = f"start: {json_value({'type': 'object'}, compact=True)}"
        case [("json_object", other)]:
            raise ValueError(f"json_object must be true, not {other!r:.80}")
        case [("regex", str(pattern))]:
            grammar = f"start: {regex(pattern)}"
        case [("choice", choices)]:
            grammar = _from_choice(choices)
        case [("grammar", str(grammar))]:
            pass
        case [("regex" | "grammar" as kind, other)]:
            raise ValueError(f"{kind} in structured_outputs must be a string, not {other!r:.80}")
        case _:
            raise ValueError(
                "structured_outputs must have exactly one of json, json_object, regex, choice, grammar, "
                f"not {structured_outputs!r:.80}"
            )
    if after_thought:
        return f"start: reasoning GAP? answer\n{REASONING_RULES}\nanswer: {nested(grammar)}"
    return grammar


def _from_json_schema(schema: Any, strict: bool) -> str:
    if not isinstance(schema, dict | str):
        raise ValueError(f"json in structured_outputs must be a JSON schema, not {schema!r:.80}")
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        schema = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot use structured_outputs: the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"cannot use structured_outputs: the schema is not an object, but {schema!r:.80}")
    try:
        return f"start: {json_value(enforceable(schema, strict), compact=True)}"
    except ValueError as error:
        raise ValueError(f"cannot use structured_outputs: {error}") from None


def _from_choice(choices: Any) -> str:
    is_list_of_strings = isinstance(choices, list | tuple) and all(isinstance(text, str) for text in choices)
    if not is_list_of_strings or not choices:
        raise ValueError(f"choice must be a list of one or more strings, not {choices!r:.80}")
    if len(choices) > MAX_CHOICES:
        raise ValueError(f"choice has {len(choices)} strings, above the limit of {MAX_CHOICES}")
    # As one terminal, all the choices together cost the parser only one item.
    return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))


# Building blocks of Lark. The lexer is greedy and never backtracks, so a terminal must not be able to consume
# the start of what follows it.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no raw DEL


def regex(pattern: str, ascii_classes: bool = False) -> str:
    r"""Return Lark for a regex. `ascii_classes` makes `\d` and `\w` ASCII, as in a JSON schema."""
    from llguidance import regex_to_lark

    num_final_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if num_final_backslashes % 2:  # the translation would silently drop the last one
        raise ValueError(f"cannot use the regex {pattern!a:.80}: it ends in a backslash")
    try:
        escaped = regex_to_lark(pattern, "dw" if ascii_classes else "")
    except ValueError as error:
        raise ValueError(f"cannot use the regex {pattern!a:.80}: {error!s:.200}") from None
    return f"/{escaped or '()'}/"


def text_without(tags: list[str]) -> str:
    """Return the body of a terminal that matches any text without one of `tags`."""
    any_tag = " | ".join(map(literal, tags))
    return text_not_opening_with(f"{ANY_TEXT} ({any_tag})")


def text_not_opening_with(opening: str) -> str:
    """Return the body of a terminal that matches any text not beginning with the Lark pattern `opening`."""
    return f"({ANY_TEXT} & ~({opening} {_ANY_BYTES}))"


def json_value(schema: Schema, compact: bool = False) -> str:
    """Return Lark for a JSON value.

    Unless `compact`, allow a space after a comma or colon, as in tool calls.
    """
    return "%json " + json.dumps(schema | {"x-guidance": _COMPACT if compact else _SPACED})


def nested(grammar: str) -> str:
    """Return a complete grammar as the body of a rule, with its own namespace."""
    return f"%lark {{\n{grammar}\n}}"


# Compiling


def parser_limits() -> "LLParserLimits":
    """Return limits that are high enough for any schema that we accept. Errors omit the parser's state."""
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)


def start_compiling(compile_grammar: Callable[[str], T], grammar: str) -> Future[T]:
    """Compile on a thread with a large stack. llguidance releases the GIL, so other threads keep running."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(compile_grammar(grammar))
        except BaseException as error:  # a panic in Rust is not an Exception
            future.set_exception(ValueError(str(error)))

    with _stack_size_lock:
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError as error:  # the process is at its limit of memory or threads
            # Do not raise ValueError: during a step, it would fail the request on this rank only, and the
            # ranks would then sample different tokens.
            raise EngineError(f"no grammar can be compiled now: {error}") from None
        finally:
            threading.stack_size(usual_size)
    return future


def find_problem(grammar: str) -> str | None:
    """Return the reason why a grammar cannot be used, or None."""
    if len(grammar) > MAX_GRAMMAR_LEN:
        return f"its grammar has {len(grammar)} characters, above the limit of {MAX_GRAMMAR_LEN}"
    try:
        return start_compiling(_validate, grammar).result()
    except (ValueError, EngineError) as error:
        return f"{error!s:.500}"


@lru_cache(maxsize=64)
def _validate(grammar: str) -> str | None:
    from llguidance import LLMatcher

    lark = LLMatcher.grammar_from_lark(grammar)
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=parser_limits())
    if not failed:
        return None
    return _EXCERPT.sub("", messages[0])[:500]


# The server calls the next two functions on every rank, so that no step waits for a compilation.


def prepare_grammar(worker: Any, number: int, *grammars: str) -> bool:
    """Start compiling `grammars`, and keep them under `number`. Returns whether they are ready.

    Pass no grammar to poll. Raises the compiler's error, if there is one.
    """
    processor = worker.processors[-1]
    if grammars:
        processor.kept[number] = list(map(processor.compile, grammars))
    return all(compilation.done() and compilation.result() for compilation in processor.kept[number])


def release_grammar(worker: Any, number: int) -> None:
    worker.processors[-1].kept.pop(number, None)
