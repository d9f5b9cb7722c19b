"""From `structured_outputs` to a checked grammar in llguidance's Lark. It needs no torch and no tokenizer."""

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

# The marks that give a reply its structure.


THINK = "<think>"
END_THINK = "</think>"

_MARK = re.compile(r"</?(think|tool_call|arg_key|arg_value)>|<｜tool▁(calls?▁\w+|sep)｜>|｜DSML｜")  # noqa: RUF001


def is_mark(token: str) -> bool:
    """Whether parsers and grammars must take a token as text, even where a tokenizer calls it special."""
    return bool(_MARK.fullmatch(token))


if TYPE_CHECKING:
    from llguidance import LLParserLimits

T = TypeVar("T")

MAX_CHOICES = 10_000
MAX_GRAMMAR_LEN = 2**20  # characters


ANY_TEXT = "/(?s:.*)/"
# The opposite of nothing. Only with this ending does the lexer see at once that barred text stays barred.
# With ANY_TEXT it tries every length that a `maxLength` allows, and gives up before 500.
_ANY_BYTES = r"(~/[^\s\S]/)"
GAP = r"/[ \n]{0,4}/"  # between the parts of a reply

# With no other whitespace allowed in JSON, a weak model cannot loop on it.
_COMPACT = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}
_SPACED = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_EXCERPT = re.compile(r"\n *\d+ \|.*", re.DOTALL)  # an error's quotation of Lark, which few users wrote

# llguidance recurses along a chain of references, and the end of the stack would be the end of the process.
# Cycles can make that chain longer than a schema's depth, but never longer than its number of parts.
_STACK_BYTES = 128 * 2**20
_stack_size_lock = threading.Lock()


def check_can_constrain(tokenizer: Tokenizer, config: ModelConfig) -> None:
    tokenizer.require("structured_outputs")
    if not config.eos_token_ids:
        raise ValueError("structured output needs a token to end with; set eos_token_id in config.json")


def to_grammar(structured_outputs: Any) -> str:
    """Raises ValueError for what is malformed, unsupported, too large or impossible to satisfy."""
    grammar = translate(structured_outputs)
    if problem := find_problem(grammar):
        raise ValueError(f"cannot use structured_outputs: {problem}")
    return grammar


def translate(structured_outputs: Any, strict: bool = True) -> str:
    """The grammar without its trial compilation. `strict` is for a JSON schema."""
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
        return f"start: thought GAP? answer\n{THOUGHT_RULES}\nanswer: {nested(grammar)}"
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
    # As one terminal they cost the parser one item, and not one each.
    return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))


# Pieces of Lark. The lexer is greedy and never backs up, so no terminal may run into what follows another.


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no raw DEL


def regex(pattern: str, ascii_classes: bool = False) -> str:
    r"""In a JSON schema, `\d` and `\w` are ASCII."""
    from llguidance import regex_to_lark

    num_final_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if num_final_backslashes % 2:  # the translation would drop it in silence
        raise ValueError(f"cannot use the regex {pattern!a:.80}: it ends in a backslash")
    try:
        escaped = regex_to_lark(pattern, "dw" if ascii_classes else "")
    except ValueError as error:
        raise ValueError(f"cannot use the regex {pattern!a:.80}: {error!s:.200}") from None
    return f"/{escaped or '()'}/"


def text_without(marks: list[str]) -> str:
    """The body of a terminal: any text that holds none of `marks`."""
    any_mark = " | ".join(map(literal, marks))
    return text_not_opening_with(f"{ANY_TEXT} ({any_mark})")


def text_not_opening_with(opening: str) -> str:
    """The body of a terminal: any text that does not begin with `opening`, which is Lark."""
    return f"({ANY_TEXT} & ~({opening} {_ANY_BYTES}))"


def json_value(schema: Schema, compact: bool = False) -> str:
    """Unless it is compact, one space may follow a comma or a colon, as models write their calls."""
    return "%json " + json.dumps(schema | {"x-guidance": _COMPACT if compact else _SPACED})


def nested(grammar: str) -> str:
    """A whole grammar as the body of a rule, with names of its own."""
    return f"%lark {{\n{grammar}\n}}"


THOUGHT_RULES = f"thought[lazy]: {ANY_TEXT} {literal(END_THINK)}\nGAP: /[ \\n]{{1,4}}/"


# Compiling


def parser_limits() -> "LLParserLimits":
    """Room for a schema within our limits. An error does not dump the parser's state."""
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)


def start_compiling(compile_grammar: Callable[[str], T], grammar: str) -> Future[T]:
    """Compile on a thread with a deep stack. llguidance frees the GIL, so other threads go on."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(compile_grammar(grammar))
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(ValueError(str(error)))

    with _stack_size_lock:
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError as error:  # the process is at its limit of memory or threads
            # This is no ValueError. In a step, that would fail the request on this rank alone, and the
            # ranks would then sample different tokens.
            raise EngineError(f"no grammar can be compiled now: {error}") from None
        finally:
            threading.stack_size(usual_size)
    return future


def find_problem(grammar: str) -> str | None:
    """Why a grammar cannot be used, if it cannot."""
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


# A server calls these two on every rank, so that no step waits for a compilation.


def prepare_grammar(worker: Any, number: int, grammar: str | None) -> bool:
    """Start compiling `grammar` and keep it under `number`. Returns whether it is ready.

    Pass None to ask again. Raises the compiler's error, if there is one.
    """
    processor = worker.processors[-1]
    if grammar is not None:
        processor.kept[number] = processor.compile(grammar)
    compilation = processor.kept[number]
    return compilation.done() and compilation.result() is not None


def release_grammar(worker: Any, number: int) -> None:
    worker.processors[-1].kept.pop(number, None)
