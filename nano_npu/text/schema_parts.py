"""Finding one's way in a JSON schema that nobody has checked: its references, branches and fields."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_PARTS = 10_000  # subschemas, and the values in `enum` and `const`

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to, or None if that is not in `root`."""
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
    """`schema`, and all that describe the same value through `$ref`, `anyOf`, `oneOf` and `allOf`."""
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
    """Those of `const` or `enum`."""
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
