"""Rewrites a JSON schema, as pydantic, zod or an MCP server writes it, to one that llguidance can enforce.

The first functions navigate an unchecked schema: its references, branches and fields.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_PARTS = 10_000  # subschemas, and the values in `enum` and `const`

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")

MAX_DEPTH = 100  # including the levels behind references
MAX_OPTIONAL_FIELDS = 1000  # of one object: a mask's cost grows with their square

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
# llguidance enforces these only for some values, or with some other keywords, so each use is test-compiled.
_TRIED = (
    *("pattern", "patternProperties", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
# No grammar can enforce these. Each is listed with the values for which it has no effect.
_UNENFORCEABLE: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "not": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "unevaluatedProperties": [True, {}],
    "unevaluatedItems": [True, {}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
    "dependencies": [{}],
    "then": [True, {}],
    "else": [True, {}],
    "contains": [],
    "$dynamicRef": [],
    "$recursiveRef": [],
}
_KNOWN = {"type", "required", "enum", "const", "$ref", *_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_COUNTS}
_CONSTRAINING = {"format", *_KNOWN, *_TRIED, *_UNENFORCEABLE}
_ANYTHING: tuple[Any, ...] = (True, {})
_DEFINITION_NAME = re.compile(r'"#/\$defs/(d\d+)"')  # as `_Rewriter` names them

# The values of `format` that are enforced. Any other value is ignored. llguidance has its own patterns for
# JSON strings. These patterns are for tool call formats that write strings without quotes.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"  # Python's dates have no year 0
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"{_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += rf"|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOSTNAME = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = rf"([\w.~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})*"
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P(\d+W|\d+[YMD]|\d+Y\d+M|(\d+Y)?\d+M\d+D|(\d+D)?T(\d+[HMS]|\d+H\d+M|(\d+H)?\d+M\d+S))",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "ipv6": rf"({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|(({_HEX}{{1,4}}:){{1,4}}|:)((:{_HEX}{{1,4}}){{1,3}}|:)",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}


def resolve(reference: Any, root: Schema) -> Any:
    """Return what a `$ref` points to, or None if that is not in `root`."""
    if not isinstance(reference, str):
        return None
    document, _, fragment = reference.partition("#")
    if document and document != root.get("$id"):
        return _find_definition(root, "$id", reference)
    if fragment and not fragment.startswith("/"):
        return _find_definition(root, "$anchor", fragment)

    target: Any = root
    for step in unquote(fragment).split("/")[1:]:
        if isinstance(target, list) and step.isdecimal() and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


def _find_definition(root: Schema, keyword: str, name: str) -> Schema | None:
    definitions = root.get("$defs", root.get("definitions"))
    if isinstance(definitions, dict) and len(definitions) <= MAX_PARTS:
        for definition in definitions.values():
            if isinstance(definition, dict) and definition.get(keyword) == name:
                return definition
    return None


def parts(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yield `schema`, and the schemas for the same value under `$ref`, `anyOf`, `oneOf` and `allOf`."""
    waiting = [schema]
    seen: set[int] = set()
    while waiting and len(seen) < MAX_PARTS:
        part = waiting.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        waiting.append(resolve(part.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(part.get(keyword), list):
                waiting += reversed(part[keyword])


def type_names(schema: Schema) -> list[Any]:
    names = schema.get("type", [])
    return names if isinstance(names, list) else [names]


def listed_values(schema: Schema) -> list[Any]:
    """Return the values of `const` or `enum`."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else []


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Schema) -> list[Any]:
    required = schema.get("required")
    return required if isinstance(required, list) else []


class SchemaTooLarge(ValueError):
    """A schema exceeds a limit. The limits apply to strict and non-strict schemas."""


def enforceable(schema: Schema, strict: bool) -> Schema:
    """Return a copy that has only keywords that llguidance enforces, with its references under `$defs`.

    A keyword that constrains nothing is dropped. One that cannot be enforced is dropped too, unless the
    schema is strict: then a ValueError names it.
    """
    rewriter = _Rewriter(schema, strict)
    rewritten = rewriter.rewrite(schema, depth=1)
    if rewritten is False:
        raise ValueError("no value fits the schema")
    # pydantic gives a union's tag a default, which makes it optional, but cannot parse a value without it.
    for original, copy in rewriter.copies:
        if original in rewriter.tags and rewriter.tags[original] not in required_of(copy):
            copy["required"] = [*required_of(copy), rewriter.tags[original]]
    rewritten = rewritten | {"$defs": rewriter.definitions}
    for reference in rewriter.recursive:
        if any(part.get("$ref") == reference for part in parts(resolve(reference, rewritten), rewritten)):
            raise ValueError("a $ref leads back to itself with no object or array in between")
    return rewritten


def with_definitions(part: Schema, root: Schema) -> Schema:
    """Return a part of an enforceable schema as its own schema, with only the definitions that it needs."""
    definitions = {}
    waiting = [part]
    while waiting:
        for name in _DEFINITION_NAME.findall(json.dumps(waiting.pop())):
            if name not in definitions and name in root["$defs"]:
                definitions[name] = root["$defs"][name]
                waiting.append(definitions[name])
    return part | {"$defs": definitions}


class _Rewriter:
    """Rewrites a schema in one pass, and checks the limits during that pass."""

    def __init__(self, root: Schema, strict: bool) -> None:
        self.root = root
        self.strict = strict
        self.definitions: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # the name of each definition, by the `id` of its original
        self.recursive: set[str] = set()  # the references that were met inside their own targets
        self.tags: dict[int, str] = {}  # by the `id` of a union's branch: the field that it must have
        self.copies: list[tuple[int, Schema]] = []  # each rewritten schema, with its original's `id`
        self.num_parts = 0

    def rewrite(self, schema: Any, depth: int) -> Any:
        self._count(depth)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._give_up(f"{schema!r:.40}", "it is not a schema")
            return {}
        if schema.get("not") in _ANYTHING:  # zod's "never"
            return False

        rewritten: Schema = {}
        self.copies.append((id(schema), rewritten))
        # Some tools write null for a keyword that they leave unset.
        schema = {
            keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"
        }
        schema = self._with_tagged_union(self._with_property_names(schema))
        for keyword, value in schema.items():
            rewritten |= self._rewrite_keyword(keyword, value, schema, depth + 1)
        # llguidance's own patterns allow 29 February in any year, and a 61st second in any minute.
        if rewritten.get("format") in ("date", "time", "date-time"):
            rewritten.setdefault("pattern", f"^({FORMAT_PATTERNS[rewritten['format']]})$")
        if "patternProperties" in schema and "patternProperties" not in rewritten:
            rewritten.pop("additionalProperties", None)  # it would now forbid those patterns' fields
        if len(properties_of(rewritten).keys() - set(required_of(rewritten))) > MAX_OPTIONAL_FIELDS:
            raise SchemaTooLarge(
                f"an object in the schema has more than {MAX_OPTIONAL_FIELDS} optional fields"
            )
        return rewritten

    def _rewrite_keyword(self, keyword: str, value: Any, schema: Schema, depth: int) -> Schema:
        """Return the replacement for one keyword of `schema`, which may be empty."""
        if keyword in _COUNTS and isinstance(value, float) and value.is_integer():
            value = int(value)
        if keyword in _TRIED and not _can_enforce(keyword, schema):
            self._give_up(keyword, f"no grammar can enforce {value!r:.80}")
            return {}
        if keyword in _UNENFORCEABLE and value not in _UNENFORCEABLE[keyword]:
            self._give_up(keyword, "no grammar can check it")
            return {}

        match keyword, value:
            case "$ref", _:
                return self._rewrite_reference(value, depth)
            case "oneOf", list() if not self.strict and "anyOf" not in schema:
                return {"anyOf": [self.rewrite(branch, depth) for branch in value]}
            case _, list() if keyword in _SCHEMA_LISTS:
                return {keyword: [self.rewrite(item, depth) for item in value]}
            case _, dict() if keyword in _SCHEMA_MAPS:
                self._check_room(len(value))
                return {keyword: {name: self.rewrite(item, depth) for name, item in value.items()}}
            case _ if keyword in _ONE_SCHEMA:
                return {keyword: self.rewrite(value, depth)}
            case ("const", _) | ("enum", list()):
                self._count_values(value, depth)
            case "required", list() if all(isinstance(name, str) for name in value):
                self._add_parts(len(set(value) - set(properties_of(schema))))
            case "type", _ if all(name in TYPES for name in type_names(schema)):
                pass
            case "format", str() if value in FORMAT_PATTERNS:
                pass
            case _, int() if keyword in _COUNTS and value >= 0:
                pass
            case _ if keyword in _KNOWN:
                self._give_up(keyword, f"{value!r:.80} is not a valid value for it")
                return {}
            case _ if keyword not in _TRIED:  # an annotation, such as `title`, or an extension
                return {}
        return {keyword: value}

    def _rewrite_reference(self, reference: Any, depth: int) -> Schema:
        target = resolve(reference, self.root)
        if target is None:
            self._give_up("$ref", f"{reference!r:.80} is not in the schema")
            return {}
        is_new = id(target) not in self.names
        name = self.names.setdefault(id(target), f"d{len(self.names)}")
        if is_new:
            self.definitions[name] = self.rewrite(target, depth)
        elif name not in self.definitions:
            self.recursive.add(f"#/$defs/{name}")
        return {"$ref": f"#/$defs/{name}"}

    def _with_property_names(self, schema: Schema) -> Schema:
        """Rewrite a `propertyNames` list or pattern as `properties` or `patternProperties`."""
        if "propertyNames" not in schema or any(keyword in schema for keyword in _SCHEMA_MAPS):
            return schema
        names = self._followed(schema["propertyNames"])
        values = schema.get("additionalProperties", True)
        keys = listed_values(names)
        constraints = (names.keys() & _CONSTRAINING) - {"type"}
        if names and not constraints:
            return schema | {"propertyNames": True}
        closed = {"propertyNames": True, "additionalProperties": False}
        if constraints in ({"enum"}, {"const"}) and all(isinstance(key, str) for key in keys):
            return schema | closed | {"properties": dict.fromkeys(keys, values)}
        if constraints == {"pattern"} and _can_enforce("pattern", names):
            return schema | closed | {"patternProperties": {names["pattern"]: values}}
        return schema

    def _with_tagged_union(self, schema: Schema) -> Schema:
        """Rewrite `oneOf` as `anyOf`, if one field distinguishes all the branches."""
        branches = schema.get("oneOf")
        if not branches or not isinstance(branches, list) or "anyOf" in schema:
            return schema
        self._check_room(len(branches))
        branches = [self._followed(branch) for branch in branches]
        for tag in properties_of(branches[0]):
            if not self._tells_apart(tag, branches):
                continue
            union = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
            union["anyOf"] = schema["oneOf"]
            self.tags |= dict.fromkeys(map(id, branches), tag)
            return union
        return schema

    def _tells_apart(self, tag: str, branches: list[Schema]) -> bool:
        seen: set[str] = set()
        for branch in branches:
            values = listed_values(self._followed(properties_of(branch).get(tag)))
            self._add_parts(len(values))
            spellings = set(map(repr, values))
            if not spellings or spellings & seen:
                return False
            seen |= spellings
        return True

    def _followed(self, schema: Any) -> Schema:
        """Return the target of the schema's `$ref`, or else the schema itself."""
        if isinstance(schema, dict) and "$ref" in schema:
            schema = resolve(schema["$ref"], self.root)
        return schema if isinstance(schema, dict) else {}

    def _give_up(self, keyword: str, reason: str) -> None:
        if self.strict:
            raise ValueError(f"{keyword} in a strict schema cannot be enforced: {reason}")

    # The limits

    def _count(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise SchemaTooLarge(f"the schema is more than {MAX_DEPTH} levels deep, references included")
        self._add_parts(1)

    def _count_values(self, value: Any, depth: int) -> None:
        self._count(depth)
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                self._count_values(item, depth + 1)

    def _add_parts(self, num_parts: int) -> None:
        self._check_room(num_parts)
        self.num_parts += num_parts

    def _check_room(self, num_parts: int) -> None:
        if self.num_parts + num_parts > MAX_PARTS:
            raise SchemaTooLarge(f"the schema has more than {MAX_PARTS} subschemas and listed values")


def _can_enforce(keyword: str, schema: Schema) -> bool:
    """Test-compile one keyword alone. A keyword of an object is compiled with the object's field names."""
    from llguidance import LLMatcher

    trial = {keyword: schema[keyword]}
    if keyword.endswith("Properties") and len(properties_of(schema)) <= MAX_OPTIONAL_FIELDS:
        trial["properties"] = dict.fromkeys(properties_of(schema), True)
        trial["required"] = required_of(schema)[:MAX_PARTS]
    if keyword == "patternProperties" and isinstance(schema[keyword], dict):
        trial[keyword] = dict.fromkeys(schema[keyword], True)
    failed, _ = LLMatcher.validate_grammar_with_warnings(f"start: %json {json.dumps(trial)}")
    return not failed
