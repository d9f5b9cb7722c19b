"""Options as flags: each field of a config class becomes one, so an option is declared only once."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, get_args

from nano_npu.config import EngineConfig
from nano_npu.other_engines import table, translate
from nano_npu.other_engines.parser import as_flag, literal
from nano_npu.server.config import ServerConfig

_METAVARS = {int: "N", float: "X"}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the engine's options. `parser.set_defaults(model=...)` can follow."""
    parser.allow_abbrev = False
    add_config_flags(parser.add_argument_group("engine"), EngineConfig)

    group = parser.add_argument_group("vLLM's and SGLang's", "The manual's page on moving over lists more.")
    for row in table.TRANSLATED:
        _add_row(group, row, meaning=row.meaning.replace("`", ""))
    for row in table.IGNORED + table.REFUSED:
        _add_row(group, row, meaning=argparse.SUPPRESS)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, `model` among them, in our spelling, for `LLM(**options)`."""
    return translate(_engine_flags(args), as_flags=True)


def serve_options(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same for the engine, and for the server."""
    options = translate(_engine_flags(args) | _given(args, ServerConfig), as_flags=True, serving=True)
    server_names = options.keys() & {option.name for option in fields(ServerConfig)}
    server_options = {name: options.pop(name) for name in server_names}
    return options, server_options


def _engine_flags(args: argparse.Namespace) -> dict[str, Any]:
    if args.model is None:
        raise ValueError("no model was given; add --model FOLDER_OR_HUB_NAME")
    theirs = {name: getattr(args, name) for name in table.ROWS}
    return _given(args, EngineConfig) | theirs


def add_config_flags(group: argparse._ArgumentGroup, config_class: type) -> None:
    """A flag that is left out reads as None, so the defaults stay with the class."""
    for option in fields(config_class):
        names = [option.name, *table.ALIASES.get(option.name, ())]
        meaning = option.metadata["help"]
        if option.default not in (MISSING, None, ()):
            meaning += f" (default: {option.default})"
        group.add_argument(*map(as_flag, names), help=meaning, **_how_to_parse(option))


def _given(args: argparse.Namespace, config_class: type) -> dict[str, Any]:
    values = {option.name: getattr(args, option.name) for option in fields(config_class)}
    return {name: value for name, value in values.items() if value is not None}


def json_object(text: str) -> dict[str, Any]:
    """An argparse type."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object; put one in single quotes")
    return value


def _add_row(group: argparse._ArgumentGroup, row: table.Row, meaning: str) -> None:
    for name in row.switches.split():
        group.add_argument(as_flag(name), action=argparse.BooleanOptionalAction, help=meaning)
    for name in row.values.split():
        group.add_argument(as_flag(name), type=literal, metavar="VALUE", help=meaning)
    for name in row.lists.split():
        group.add_argument(as_flag(name), type=literal, nargs="+", metavar="VALUE", help=meaning)


def _how_to_parse(option: Field[Any]) -> dict[str, Any]:
    """The keywords that tell argparse a field's type."""
    if option.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if choices := option.metadata["choices"]:  # the class checks them, once other spellings are translated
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
