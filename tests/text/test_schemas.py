"""Schemas as pydantic, zod and MCP servers write them, and the limits on them. jsonschema is the judge."""

import calendar
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from nano_npu.text.grammars import MAX_CHOICES, MAX_GRAMMAR_LEN, regex, to_grammar, translate
from nano_npu.text.schemas import FORMAT_PATTERNS
from tests.support.replies import allows, matcher_for, random_sentence

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


class Unit(enum.Enum):
    kg = "kg"
    lb = "lb"


class Box(pydantic.BaseModel):
    kind: Literal["box"] = "box"


class Bag(pydantic.BaseModel):
    kind: Literal["bag"] = "bag"


class Tree(pydantic.BaseModel):
    child: "Tree | None" = pydantic.Field(description="A label beside a reference")


class Crate(pydantic.BaseModel):
    kind: Literal["crate"] = "crate"
    holds: "Annotated[Box | Crate, pydantic.Field(discriminator='kind')]"


def model(kind):
    return pydantic.create_model("Arguments", v=(kind, ...)).model_json_schema()


def zod(schema, **others):
    whole = {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False}
    return whole | {"$schema": "http://json-schema.org/draft-07/schema#"} | others


def record(names):
    return zod({"type": "object", "propertyNames": names, "additionalProperties": INTEGER})


ENFORCED = {  # with a value that fits, and one that does not
    "path": (model(pathlib.Path), "a.txt", 1),
    "secret": (model(pydantic.SecretStr), "abc", 1),
    "bytes": (model(bytes), "abc", 1),
    "uuid4": (model(pydantic.UUID4), str(uuid.UUID(int=0)), 1),
    "url": (model(pydantic.HttpUrl), "http://a.example/b", "no url"),
    "address": (model(ipaddress.IPv4Address), "10.0.0.1", "10.0.0"),
    "date": (model(datetime.date), "2025-01-31", "2025-13-01"),
    "tuple": (model(tuple[int, str]), [1, "a"], ["a", 1]),
    "dict by enum": (model(dict[Unit, int]), {"lb": 1}, {"oz": 1}),
    "tagged union": (model(Annotated[Box | Bag, pydantic.Field(discriminator="kind")]), {"kind": "bag"}, {}),
    "recursive union": (model(Crate), {"kind": "crate", "holds": {"kind": "box"}}, {"holds": {}}),
    "tree": (model(Tree), {"child": {"child": None}}, {"child": 1}),
    "record": (record(STRING), {"a": 1}, {"a": "1"}),
    "record by pattern": (record({"type": "string", "pattern": "^x"}), {"xa": 1}, {"a": 1}),
    "optional": (zod({"anyOf": [{"not": {}}, {"type": "boolean"}]}), True, 1),
    "safe integer": (zod(INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}), -5, 0.5),
    "old tuple": (zod({"type": "array", "items": [INTEGER, STRING], "maxItems": 2}), [1, "a"], [1, 2]),
    "definitions": (zod({"$ref": "#/definitions/a~1b"}, definitions={"a/b": INTEGER}), 1, "1"),
    "anchor": (zod({"$ref": "#n"}, definitions={"a": INTEGER | {"$anchor": "n"}}), 1, "1"),
    "labels": (zod(INTEGER | {"format": "int32", "deprecated": True, "x-order": 1, "if": {}}), 1, "1"),
    "not unique": (zod({"type": "array", "uniqueItems": False}), [1, 1], 1),
    "a field named like a keyword": (zod({"properties": {"not": INTEGER}}), {"not": 1}, {"not": "1"}),
}
PARTLY_ENFORCED = {  # by the keyword that is not
    "uniqueItems": (model(set[int]), [1], ["1"]),
    "pattern": (zod({"type": "string", "pattern": r"^(?!\.)[a-z.]+$", "maxLength": 3}), "a.b", "a.bc"),
    "oneOf": (zod({"oneOf": [INTEGER, {"type": "number"}]}), 0.5, "1"),
    "not": (zod(INTEGER | {"not": {"const": 0}}), 1, "1"),
    "then": (zod(INTEGER | {"if": {"minimum": 5}, "then": {"maximum": 9}}), 1, "1"),
    "contains": (zod({"type": "array", "contains": INTEGER}), [1], 1),
    "propertyNames": (record({"maxLength": 3}), {"a": 1}, {"a": "1"}),
    "required": (zod(INTEGER | {"required": True}), 1, "1"),
}


def fits(grammar, value):
    return allows(grammar, json.dumps({"v": value}, separators=(",", ":")))


@pytest.mark.parametrize("name", ENFORCED)
def test_an_ordinary_schema_is_enforced(name):
    schema, right, wrong = ENFORCED[name]
    grammar = to_grammar({"json": schema})
    assert fits(grammar, right) and not fits(grammar, wrong)


@pytest.mark.parametrize("keyword", PARTLY_ENFORCED)
def test_only_a_strict_schema_is_refused_and_by_the_keywords_name(keyword):
    schema, right, wrong = PARTLY_ENFORCED[keyword]
    with pytest.raises(ValueError, match=keyword):
        to_grammar({"json": schema})
    grammar = translate({"json": schema}, strict=False)
    assert fits(grammar, right) and not fits(grammar, wrong)


def test_a_decimal():
    assert fits(translate({"json": model(decimal.Decimal)}, strict=False), "1.5")


@pytest.mark.parametrize("name", ["date", "email", "ipv4", "ipv6", "uuid"])
def test_the_patterns_of_formats(name):
    matcher = matcher_for(f"start: {regex(FORMAT_PATTERNS[name], ascii_classes=True)}")
    rng = random.Random(0)
    for _ in range(50):
        jsonschema.FormatChecker().check(random_sentence(matcher, rng, ["@", ":", "-02-29"]), name)


@pytest.mark.parametrize("year", [0, 1, 1900, 2000, 2023, 2024, 2400])
@pytest.mark.parametrize(("name", "time"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_only_a_leap_year_has_29_february(name, time, year):
    grammar = translate({"json": STRING | {"format": name}})
    assert allows(grammar, f'"{year:04}-02-28{time}"') == (year > 0)
    assert allows(grammar, f'"{year:04}-02-29{time}"') == (year > 0 and calendar.isleap(year))


def chain(length, **root):
    links = {f"d{i}": {"properties": {"next": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}} | root


def fields(count):
    return {f"field_{index}": STRING for index in range(count)}


@pytest.mark.parametrize(
    ("structured_outputs", "message"),
    [
        ({"json": chain(1000, **{"$ref": "#/$defs/d0"})}, "100 levels deep"),
        ({"json": {"properties": fields(10_001), "required": list(fields(10_001))}}, "10000 subschemas"),
        ({"json": {"const": list(range(10_001))}}, "10000 subschemas and listed values"),
        ({"json": {"properties": fields(1001)}}, "1000 optional fields"),
        ({"json": {"$ref": "#"}}, "leads back to itself"),
        ({"json": {"properties": {"a": {"allOf": [{"$ref": "#/properties/a"}]}}}}, "leads back to itself"),
        ({"choice": ["a"] * (MAX_CHOICES + 1)}, "limit of 10000"),
        ({"regex": "a" * MAX_GRAMMAR_LEN}, "limit of 1048576"),
    ],
)
def test_past_a_limit(structured_outputs, message):
    with pytest.raises(ValueError, match=message):
        to_grammar(structured_outputs)


def test_within_the_limits_a_grammar_runs():
    assert allows(to_grammar({"choice": [f"label {index}" for index in range(MAX_CHOICES)]}), "label 77")
    assert allows(to_grammar({"json": {"properties": fields(1000)}}), '{"field_1":"a","field_999":"b"}')


def test_a_chain_that_looks_shallow_does_not_end_the_process():
    """We meet its links from the far end, and llguidance from the near end."""
    from_far_end = [{"$ref": f"#/$defs/d{index}"} for index in range(1500, -1, -1)]
    schema = chain(1500, additionalProperties={"anyOf": from_far_end}, properties={"a": from_far_end[-1]})
    assert to_grammar({"json": schema})


@pytest.mark.parametrize("answer", [{"json_object": True}, {"choice": ["{}"]}, {"grammar": 'start: "{}"'}])
def test_an_answer_can_wait_for_the_thought(answer):
    grammar = to_grammar(answer | {"after_thought": True})
    assert allows(grammar, "<think>Say {x</think>\n\n{}") and allows(
        grammar, "Opened by the prompt</think>{}"
    )
    assert not allows(grammar, "{}") and not allows(grammar, "Hm</think>No</think>{}")
