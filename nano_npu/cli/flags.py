"""Options as flags: each field of a config class becomes one, so an option is declared only once."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, get_args

from nano_npu.cli import other_engines
from nano_npu.config import EngineConfig

_METAVARS = {int: "N", float: "X"}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the engine's options. `parser.set_defaults(model=...)` can follow."""
    parser.allow_abbrev = False
    group = parser.add_argument_group("engine")
    add_config_flags(group, EngineConfig)
    other_engines.add_switches(group)
    other_engines.add_ignored_flags(parser)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, `model` among them, for `LLM(**options)`."""
    if args.model is None:
        raise ValueError("no model was given; add --model FOLDER_OR_HUB_NAME")
    options = given_options(args, EngineConfig)
    if args.enforce_eager:
        options["enforce_eager"] = True
    return options


def add_config_flags(group: argparse._ArgumentGroup, config_class: type) -> None:
    """A flag that is left out reads as None, so the defaults stay with the class."""
    for option in fields(config_class):
        flag = "--" + option.name.replace("_", "-")
        aliases = other_engines.ALIASES.get(option.name, ())
        meaning = option.metadata["help"]
        if option.default not in (MISSING, None, ()):
            meaning += f" (default: {option.default})"
        group.add_argument(flag, *aliases, help=meaning, **_how_to_parse(option))


def given_options(args: argparse.Namespace, config_class: type) -> dict[str, Any]:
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


def _how_to_parse(option: Field[Any]) -> dict[str, Any]:
    """The keywords that tell argparse a field's type."""
    if option.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if option.metadata["choices"]:
        return {"choices": [choice for choice in option.metadata["choices"] if choice is not None]}
    if option.name in ("speculative_config", "hf_overrides"):
        return {"type": json_object, "metavar": "JSON"}

    value_type: Any = option.type
    if option.default is None:
        value_type = get_args(value_type)[0]  # the X of `X | None`
    if value_type == Sequence[int]:
        return {"nargs": "+", "type": int, "metavar": "N"}
    if get_args(value_type):  # any other sequence
        return {"nargs": "+", "metavar": "NAME"}
    return {"type": value_type, "metavar": _METAVARS.get(value_type)}
