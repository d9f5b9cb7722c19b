"""The grammar of a whole reply. jsonschema judges what it allows."""

import random

import jsonschema
import pytest

from nano_npu.server.parsers import BARE, FORMATS, Parser
from nano_npu.server.parsers.reply_grammar import ReplyGrammar, ToolSpec
from nano_npu.text.grammars import find_problem, translate
from tests.support.replies import allows, matcher_for, random_sentence, read

STRING = {"type": "string"}
NULL = {"type": "null"}
FIELDS = {
    "town": STRING,
    "count": {"type": "integer", "minimum": 1, "maximum": 40},
    "weight": {"type": "number"},
    "urgent": {"type": "boolean"},
    "tags": {"type": "array", "items": STRING, "maxItems": 2},
    "year": {"$ref": "#/$defs/Year"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/Year"}, NULL]},
    "note": {"type": ["string", "null"], "maxLength": 5},
    "code": {"type": "string", "pattern": r"^\d{3}/[a-c]$"},
    "day": {"type": "string", "format": "date"},
    "either": {"anyOf": [{"type": "array", "items": {"type": "integer"}, "maxItems": 2}, STRING]},
    "price": {"anyOf": [{"type": "number"}, {"type": "string", "pattern": "^[a-z]$"}]},
    "level": {"enum": ["low", "7", 3, True, None]},
    "box": {"$ref": "#/$defs/Box"},
    "again": {"$ref": "#/properties/town"},
    "anything": {},
}
BOX = {"type": "object", "properties": {"in": {"$ref": "#/$defs/Box"}}, "additionalProperties": False}
SCHEMAS = {
    "ship": {
        "type": "object",
        "properties": FIELDS,
        "required": ["count"],
        "$defs": {"Year": {"type": "string", "enum": ["2024", "2025"]}, "Box": BOX},
    },
    "ship_now": {},
    "tally": {"type": "object", "additionalProperties": {"type": "integer"}},
}
TOOLS = [ToolSpec(name, schema, strict=True) for name, schema in SCHEMAS.items()]
ANSWER = {
    "type": "object",
    "properties": {"name": STRING},
    "required": ["name"],
    "additionalProperties": False,
}
MODES = {"auto": {}, "required": {"must_call": True}, "typed": {"answer": translate({"json": ANSWER})}}


def phrases_for(form):
    names = ("start", "end", "key_start", "arguments_end")
    marks = [getattr(form, name, "") for name in names] + form.openings
    value_end = getattr(form, "padding", "") + getattr(form, "value_end", "")
    words = [
        "<think>",
        "</think>",
        "</think>",
        '"',
        '"',
        "{",
        "{",
        "}",
        "]",
        "\n",
        "null",
        "12",
        "[1]",
        "é",
        "ship",
    ]
    return [phrase for phrase in [*marks, *words, *[value_end] * 3, *FIELDS] if phrase]


@pytest.mark.parametrize("num_replies", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_parses_into_calls_that_fit(name, mode, num_replies):
    form = FORMATS[name]
    rng = random.Random(f"{name} {mode}")
    num_calls = 0
    for thinking in (False, True):
        grammar = ReplyGrammar(True, thinking, form, TOOLS, several_calls=True, **MODES[mode])
        matcher = matcher_for(grammar.lark())
        parser = Parser(True, thinking, form, SCHEMAS, mode == "required", True, mode == "typed")
        for _ in range(num_replies):
            text = random_sentence(matcher, rng, phrases_for(form))
            if text is None:
                continue
            _, content, calls = read(text, parser, every_cut=False)
            for tool, arguments in calls:
                jsonschema.validate(arguments, SCHEMAS[tool], format_checker=jsonschema.FormatChecker())
            num_calls += len(calls)
            if mode == "auto":
                assert not any(mark and mark in content for mark in form.openings), text
            elif calls or mode == "required":
                assert calls and not content, text
            else:
                assert allows(MODES["typed"]["answer"], content), text
    assert num_calls > 0


@pytest.mark.parametrize("name", FORMATS)
def test_any_split_of_a_damaged_reply_parses_alike(name):
    form = FORMATS[name]
    rng = random.Random(name)
    matcher = matcher_for(ReplyGrammar(True, False, form, TOOLS, True, True).lark())
    phrases = phrases_for(form)
    for _ in range(40):
        text = "".join(random_sentence(matcher, rng, phrases) or "" for _ in range(2))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *phrases]) + text[at + rng.choice([0, 1, 12]) :]
        _, _, calls = read(text, Parser(True, rng.random() < 0.2, form, SCHEMAS), every_cut=False)
        assert all(isinstance(arguments, dict) for _, arguments in calls)


CALL = '<tool_call>\n{"name": "ship", "arguments": {"count": 2}}\n</tool_call>'
THOUGHT = "<think>\nA <tool_call> may do.\n</think>\n\n"


@pytest.mark.parametrize(
    ("text", "modes"),
    [
        ("", "auto"),
        ("Hello <tool", "auto"),
        (THOUGHT + "Hello", "auto"),
        (f"Sure.\n{CALL}", "auto"),
        (CALL, "auto required typed"),
        (f"{THOUGHT}{CALL}\n{CALL}\n", "auto required typed"),
        (CALL.replace("2", "41"), ""),
        (CALL.replace("ship", "sink"), ""),
        (CALL.replace("2", '2, "other": 1'), ""),
        ("<think>Never done", ""),
        ('{"name":"ship"}', "auto typed"),
        (THOUGHT + '{"name":"Ada"}', "auto typed"),
        ('{"name":"ship","arguments":{"count":2}}', "auto required"),
    ],
)
def test_what_each_mode_allows(text, modes):
    for mode, options in MODES.items():
        grammar = ReplyGrammar(True, False, FORMATS["hermes"], TOOLS, several_calls=True, **options)
        assert allows(grammar.lark(), text) == (mode in modes), mode


def forced(schema, strict, form=BARE):
    return ReplyGrammar(call_format=form, tools=[ToolSpec("f", schema, strict)], must_call=True).lark()


@pytest.mark.parametrize("name", FORMATS)
def test_only_a_strict_tool_is_refused(name):
    schema = {"properties": {"v": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}}}
    with pytest.raises(ValueError, match="for f: uniqueItems"):
        forced(schema, True, FORMATS[name])
    grammar = forced(schema, False, FORMATS[name])
    assert allows(grammar, '{"name":"f","arguments":{"v":[1,1]}}')
    assert not allows(grammar, '{"name":"f","arguments":{"v":["1"]}}')

    for broken in ({"type": "dict"}, {"$ref": "#/nowhere"}, {"properties": {"a": False}, "required": ["a"]}):
        assert allows(forced(broken, False, FORMATS[name]), '{"name":"f","arguments":{}}')


def test_closing_a_schema_does_not_make_it_impossible():
    schema = {"properties": {"a": NULL}, "allOf": [{"properties": {"b": NULL}, "required": ["b"]}]}
    assert allows(forced(schema, True), '{"name":"f","arguments":{"a":null,"b":null}}')
    assert allows(forced({"properties": {}, "required": ["b"]}, True), '{"name":"f","arguments":{"b":1}}')


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml"])
def test_a_large_box_of_tools_fits_the_limits(name):
    schema = {"properties": {f"field_{index}": STRING for index in range(12)}}
    tools = [ToolSpec(f"tool_{index}", schema, True) for index in range(128)]
    assert find_problem(ReplyGrammar(call_format=FORMATS[name], tools=tools, must_call=True).lark()) is None


def test_a_later_turn_does_not_check_its_tools_again(monkeypatch):
    first = forced({"properties": {"turn": STRING}}, True)
    monkeypatch.setattr("nano_npu.server.parsers.reply_grammar.enforceable", None)
    assert forced({"properties": {"turn": STRING}}, True) == first
    monkeypatch.undo()
    assert forced({"properties": {"turn": NULL}}, True) != first


TAGGED_CALLS = {
    "qwen3_xml": "<tool_call><function=f><parameter=v>\n%s\n</parameter></function></tool_call>",
    "glm45": "<tool_call>f<arg_key>v</arg_key><arg_value>%s</arg_value></tool_call>",
}


def one_argument(schema, name):
    return forced({"properties": {"v": schema}, "required": ["v"]}, True, FORMATS[name])


@pytest.mark.parametrize("name", TAGGED_CALLS)
@pytest.mark.parametrize("max_len", [500, 65536])
@pytest.mark.parametrize("types", ["string", ["string", "array"]])
def test_an_unquoted_string_may_have_a_long_limit(name, max_len, types):
    grammar = one_argument({"type": types, "maxLength": max_len}, name)
    matcher = matcher_for(grammar)
    for byte in (TAGGED_CALLS[name] % " a <b> é</p>").encode():
        assert matcher.compute_logit_bias()[byte], matcher.get_error()
        matcher.consume_token(byte)
    assert matcher.is_accepting()
    assert allows(grammar, TAGGED_CALLS[name] % ("a" * 501)) == (max_len > 500)


@pytest.mark.parametrize("name", TAGGED_CALLS)
def test_an_unquoted_value_fits_both_its_type_and_its_list(name):
    grammar = one_argument({"type": "string", "enum": ["a", None, 1]}, name)
    assert [text for text in ("a", "null", "None", "1") if allows(grammar, TAGGED_CALLS[name] % text)] == [
        "a"
    ]
    with pytest.raises(ValueError, match="no value fits"):
        one_argument({"type": "string", "enum": []}, name)


def test_null_keywords_ask_for_nothing_and_a_count_may_be_a_float():
    grammar = one_argument({"type": "string", "enum": None, "pattern": None, "maxLength": 2.0}, "hermes")
    assert allows(grammar, '{"name":"f","arguments":{"v":"ab"}}')
    assert not allows(grammar, '{"name":"f","arguments":{"v":"abc"}}')
