"""Parsing and grammars for the value of one argument, in the formats that write strings without quotes."""

import ast
from contextlib import suppress
from typing import Any

from nano_npu.server.parsers.calls import load_json
from nano_npu.text.grammars import ANY_TEXT, literal, regex
from nano_npu.text.schemas import (
    FORMAT_PATTERNS,
    TYPES,
    Schema,
    listed_values,
    parts,
    properties_of,
    resolve,
    type_names,
)

_TYPE_OF = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_MAX_CHOICES_IN_CHOICES = 100  # for one argument; it also ends a cycle of references
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as templates print them


class Parameter:
    """One argument's part of a tool's schema. Only the schema can tell the string "1" from the number 1."""

    def __init__(self, key: str, tool: Schema) -> None:
        declared = [properties_of(part)[key] for part in parts(tool, tool) if key in properties_of(part)]
        schema = {"anyOf": declared} if declared else tool.get("additionalProperties")
        self.is_declared = bool(declared)
        self.types: set[str] = set()  # empty if the schema does not say
        self.listed_strings: set[str] = set()
        self.takes_any_string = False
        for part in parts(schema, tool):
            values = listed_values(part)
            self.types |= _stated_types(part)
            self.listed_strings.update(value for value in values if isinstance(value, str))
            self.takes_any_string |= "string" in type_names(part) and not values

    @property
    def may_be_string(self) -> bool:
        return "string" in self.types or not self.types

    @property
    def json_openers(self) -> list[str]:
        """The characters that begin a JSON value. Tags inside its strings are ordinary text."""
        if "string" not in self.types:
            return ["[", "{", '"']
        return [opener for opener, name in (("[", "array"), ("{", "object")) if name in self.types]

    def read(self, text: str) -> Any:
        """Parse a value. Raises ValueError if it is a string and the schema allows no string."""
        if text in self.listed_strings:
            return text
        try:
            value = _load(text.strip())
        except ValueError:
            if not self.may_be_string:
                raise
            return text

        kind = _TYPE_OF.get(type(value))
        if "string" not in self.types:
            if kind == "string" and self.types:
                raise ValueError("a string of the wrong type")
            return value
        if kind == "null" or text.lstrip().startswith(("[", "{")):
            return value if kind in self.types else text
        if self.takes_any_string or kind == "string" or self.types <= {"string", "null"}:
            return text
        return value


def _stated_types(schema: Schema) -> set[str]:
    """Return the types that the schema names, narrowed to the types of its `enum` or `const` values."""
    named = {name for name in type_names(schema) if name in TYPES}
    listed = {_TYPE_OF[type(value)] for value in listed_values(schema)}
    if not named:
        return listed
    fitting = listed & named
    if "integer" in listed and "number" in named:
        fitting.add("integer")
    return fitting or named


def _load(text: str) -> Any:
    """Parse JSON, or a Python literal, which models sometimes write instead."""
    with suppress(ValueError):
        return load_json(text)
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    if text.startswith(("[", "{")):
        with suppress(SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text)
    raise ValueError("not a value")


def split_by_type(schema: Any, tool: Schema) -> tuple[list[Schema], list[Schema]]:
    """Split the alternatives of an enforceable schema into strings and other types."""
    strings: list[Schema] = []
    others: list[Schema] = []
    waiting = [schema]
    num_merged = 0
    while waiting:
        branch = waiting.pop()
        if branch is True:
            branch = {}
        if branch is False or branch.get("enum") == []:
            continue
        if (inner := _inner_branches(branch, tool)) is not None:
            num_merged += 1
            if num_merged > _MAX_CHOICES_IN_CHOICES:
                raise ValueError("its $ref and anyOf lead to too many alternatives")
            waiting += inner
            continue

        names = _stated_types(branch)
        if "string" in names:
            strings.append(branch)
        if not names:
            others.append(branch)
        elif other_names := sorted(names - {"string"}):
            others.append(branch | {"type": other_names})
    return strings, others


def _inner_branches(schema: Schema, tool: Schema) -> list[Any] | None:
    """Return the schema's alternatives, each merged with its other keywords, or None if it has none."""
    if "$ref" in schema:
        keyword = "$ref"
        branches = [resolve(schema[keyword], tool)]
    elif keyword := next((keyword for keyword in ("anyOf", "oneOf") if keyword in schema), ""):
        branches = schema[keyword]
    elif len(schema.get("allOf", ())) == 1:
        keyword = "allOf"
        branches = schema[keyword]
    else:
        return None

    if not any("string" in _stated_types(part) for part in parts(schema, tool)):
        return None  # no need to split it: all its values are written as JSON
    rest = {key: value for key, value in schema.items() if key != keyword}
    return [_both(rest, branch) for branch in branches]


def _both(schema: Schema, other: Any) -> Any:
    """Return a schema for the values that fit both schemas."""
    if other is True:
        return schema
    if other is False:
        return False
    for keyword in schema.keys() & other.keys():
        if schema[keyword] != other[keyword]:
            raise ValueError(
                f"two values of {keyword} for one argument cannot be enforced in this call format"
            )
    return schema | other


def string_terminal(schema: Schema) -> str:
    """Return Lark for the unquoted strings that fit a schema."""
    if "allOf" in schema:
        raise ValueError("allOf for a string cannot be enforced in this call format")
    conditions = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    if values := listed_values(schema):
        conditions.append(" | ".join(literal(value) for value in values if isinstance(value, str)))
    if "format" in schema:
        conditions.append(regex(FORMAT_PATTERNS[schema["format"]], ascii_classes=True))
    if pattern := schema.get("pattern"):
        # A pattern may match anywhere, unless it has anchors.
        before = "" if "^" in pattern else ANY_TEXT
        after = "" if "$" in pattern else ANY_TEXT
        conditions.append(f"{before} {regex(pattern, ascii_classes=True)} {after}")
    return " & ".join(f"({condition})" for condition in conditions)
