"""The command line's flags, and their parser.

Each field of a config class becomes a flag, so an option is declared only once.
"""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from os.path import commonprefix
from typing import Any, NoReturn, get_args

from nano_npu.config import EngineConfig, check_number
from nano_npu.other_engines import table, translate
from nano_npu.other_engines.table import JSON_OPTIONS, RIVALS, ROWS, SHORT_FLAGS
from nano_npu.server.config import ServerConfig

_METAVARS = {int: "N", float: "X"}

_FLAG = re.compile(r"(?P<flag>--?[a-zA-Z][\w-]*)(?P<keys>(?:\.[\w-]+)*)(?P<equals>=.*)?", re.DOTALL)
_FLAG_NAME = re.compile(r"--[a-z][a-z\d.-]*(?![\w.-])|-[a-z]{1,4}$")  # a random key may begin with a dash too
STRAY_VALUE = "unrecognized arguments: a value that belongs to no flag (not shown, as it may be an API key)"
_BAD_USAGE = 2  # argparse's exit status


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the engine's options. `parser.set_defaults(model=...)` can follow."""
    parser.allow_abbrev = False
    add_config_flags(parser.add_argument_group("engine"), EngineConfig)

    group = parser.add_argument_group("vLLM's and SGLang's", "docs/moving-over.md lists more.")
    for row in table.TRANSLATED + table.IGNORED + table.REFUSED:
        meaning = row.meaning.replace("`", "") if row in table.TRANSLATED else argparse.SUPPRESS
        for name in row.switches.split():
            group.add_argument(as_flag(name), action=argparse.BooleanOptionalAction, help=meaning)
        for name in (row.values + " " + row.lists).split():
            nargs = "+" if name in row.lists.split() else None
            group.add_argument(as_flag(name), type=literal, nargs=nargs, metavar="VALUE", help=meaning)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the given options, including `model`, under our names, for `LLM(**options)`."""
    return translate(_given(args, EngineConfig), as_flags=True)


def serve_options(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Like `engine_options`, but return the engine's options and the server's."""
    options = translate(_given(args, EngineConfig, ServerConfig), as_flags=True, serving=True)
    server_names = options.keys() & {option.name for option in fields(ServerConfig)}
    server_options = {name: options.pop(name) for name in server_names}
    return options, server_options


def _given(args: argparse.Namespace, *config_classes: type) -> dict[str, Any]:
    """Return the flags that were given, of these classes and of the other engines."""
    if args.model is None:
        raise ValueError("no model was given; add --model FOLDER_OR_HUB_NAME")
    names = [option.name for config_class in config_classes for option in fields(config_class)]
    return {name: value for name in [*names, *ROWS] if (value := getattr(args, name)) is not None}


def add_config_flags(group: argparse._ArgumentGroup, config_class: type) -> None:
    """Add a flag for each field. An omitted flag parses as None, so the class supplies the default."""
    for option in fields(config_class):
        aliases = [theirs for theirs, ours in table.ALIASES.items() if ours == option.name]
        meaning = option.metadata["help"]
        if option.default not in (MISSING, None, ()):
            meaning += f" (default: {option.default})"
        group.add_argument(*map(as_flag, [option.name, *aliases]), help=meaning, **_how_to_parse(option))


def json_object(text: str) -> dict[str, Any]:
    """An argparse type: a JSON object."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object; put one in single quotes")
    return value


def check_at_least(args: argparse.Namespace, **lowest: float) -> None:
    """Raise ValueError if a flag's value is below the given minimum. Omitted flags are not checked."""
    for name, low in lowest.items():
        if (value := getattr(args, name)) is not None:
            check_number(as_flag(name), value, low, whole=isinstance(value, int))


def _how_to_parse(option: Field[Any]) -> dict[str, Any]:
    """Return the keywords that tell argparse a field's type."""
    if option.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if choices := option.metadata["choices"]:  # the class checks the value, after translation
        return {"metavar": "{" + ",".join(filter(None, choices)) + "}"}
    if option.name in table.JSON_OPTIONS:
        return {"type": json_object, "metavar": "JSON"}
    if option.name in table.TOKEN_COUNTS:
        return {"type": literal, "metavar": "N"}

    value_type: Any = option.type
    if option.default is None:
        value_type = get_args(value_type)[0]  # the X of `X | None`
    if value_type == Sequence[int]:
        return {"nargs": "+", "type": int, "metavar": "N"}
    if get_args(value_type):  # any other sequence
        return {"nargs": "+", "metavar": "NAME"}
    return {"type": value_type, "metavar": _METAVARS.get(value_type)}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def literal(text: str) -> Any:
    """An argparse type: a number, list or object if the text is JSON, and otherwise the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


class Parser(argparse.ArgumentParser):
    """argparse with vLLM's syntax: underscores for dashes, short flags, and dotted keys into a JSON option.

    On SGLang's lines, which have `--model-path`, a flag may be abbreviated.

    Call `parse`, and not `parse_args`. A mistake prints one line, and not the usage text.
    """

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        plain = []
        dotted = []
        words = iter(argv)
        may_abbreviate = any(word.startswith("--model-path") for word in argv)
        for word in words:
            match = _FLAG.fullmatch(word)
            if match is None:
                plain.append(word)
                continue
            flag = SHORT_FLAGS.get(match["flag"], match["flag"]).replace("_", "-")
            candidates = [name for name in self._option_string_actions if name.startswith(flag)]
            completed = commonprefix(candidates)  # noqa: RUF071 (these are not paths)
            if may_abbreviate and completed in self._option_string_actions:
                flag = completed
            if not match["keys"]:
                plain.append(flag + (match["equals"] or ""))
            elif match["equals"]:
                dotted.append((flag, match["keys"], match["equals"].removeprefix("=")))
            else:
                dotted.append((flag, match["keys"], next(words, "--")))

        args, unknown = self.parse_known_args(plain)
        if unknown:
            self._refuse_unknown(unknown)
        self._drop_earlier_rivals(args, [word.partition("=")[0] for word in plain])
        for flag, keys, text in dotted:
            self._set_key(args, flag, keys, text)
        return args

    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: error: {message}", file=sys.stderr)
        sys.exit(_BAD_USAGE)

    def _refuse_unknown(self, words: list[str]) -> NoReturn:
        """Name the unknown flags, but never a value."""
        flags = [match[0] for match in map(_FLAG_NAME.match, words) if match]
        if not flags:
            self.error(STRAY_VALUE)
        close = difflib.get_close_matches(flags[0], self._option_string_actions, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else "--help lists the flags"
        self.error(f"unrecognized arguments: {' '.join(flags)}; {hint}")

    def _drop_earlier_rivals(self, args: argparse.Namespace, flags: list[str]) -> None:
        actions = self._option_string_actions
        given = [actions[flag].dest for flag in flags if flag in actions]
        for rivals in RIVALS:
            in_order = [name for name in given if name in rivals]
            for name in in_order:
                if name != in_order[-1]:
                    setattr(args, name, None)

    def _set_key(self, args: argparse.Namespace, flag: str, keys: str, text: str) -> None:
        """`--option.a.b 1` adds {"a": {"b": 1}} to the option's object."""
        name = flag.removeprefix("--").replace("-", "_")
        if name not in vars(args) or name not in (*JSON_OPTIONS, *ROWS):
            self.error(f"unrecognized arguments: {flag}{keys}; that flag takes no keys")
        if text.startswith("--"):
            self.error(f"argument {flag}{keys}: expected one argument")

        *outer_keys, last_key = (name + keys).split(".")
        target = vars(args)
        for key in outer_keys:
            if target.get(key) is None:
                target[key] = {}
            target = target[key]
            if not isinstance(target, dict):
                self.error(f"argument {flag}{keys}: {key} is {target!r:.80}, which is not a JSON object")
        target[last_key] = literal(text)
