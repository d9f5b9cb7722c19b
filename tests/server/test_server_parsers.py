"""Reasoning and tool calls: written by the published templates, and read back however the text is cut."""

import json

import pytest

from nano_npu.model_config import ModelConfig
from nano_npu.request import Logprob, Update
from nano_npu.server.config import ServerConfig
from nano_npu.server.jobs import JobMaker
from nano_npu.server.parsers import BARE, FORMATS, Parser
from nano_npu.server.protocol import ChatBody, CompletionBody, parse
from nano_npu.server.routes import completions
from nano_npu.server.routes.chat import make_job
from nano_npu.text.outputs import Completion
from nano_npu.text.prompts import PromptBuilder
from tests.support import tiny
from tests.support.replies import allows, read
from tests.support.sentencepiece import write_sentencepiece

HERMES, XML, GLM, DEEPSEEK, DSML = map(
    FORMATS.get, ["hermes", "qwen3_xml", "glm45", "deepseek_v31", "deepseek_v32"]
)
MISTRAL = FORMATS["mistral"]
TYPES = {"city": "string", "zip": "string", "days": "integer", "exact": "boolean", "more": "object"}
SCHEMAS = {"weather": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "now": {}}
ARGUMENTS = {
    "city": '北京\n"x" </tool_call> ',
    "zip": "10",
    "days": 3,
    "exact": True,
    "more": {"a": [1, None]},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMAS[name]}} for name in SCHEMAS]
HI = [{"role": "user", "content": "Weather?"}]
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "content"),
    [
        ("<think>\nWhy\n\nnot\n</think>\n\nSo. ", False, "Why\n\nnot", "So. "),
        ("Why\n</think>\n\nSo", True, "Why", "So"),
        ("<think>Why</think>So", True, "Why", "So"),
        ("<think>\n\n</think>\n\nSo", False, "", "So"),
        ("\n<think>cut short </thi", False, "cut short </thi", ""),
        (" A <think>tag</think> later\n", False, "", " A <think>tag</think> later\n"),
        ("<thin", False, "", "<thin"),
        ("", False, "", ""),
    ],
)
def test_reasoning(text, opened, reasoning, content):
    assert read(text, Parser(True, opened)) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("form", "text", "content", "names"),
    [
        (HERMES, f"Look.\n{NOW}\n{NOW}\n", "Look.", ["now", "now"]),
        (HERMES, NOW.removesuffix("</tool_call>"), "", ["now"]),
        (HERMES, f"<tool_call>oops</tool_call>\n{NOW} Done", "<tool_call>oops</tool_call>Done", ["now"]),
        (HERMES, 'Hm <tool_call>\n{"name": "no', None, []),
        (HERMES, '<tool_call>{"name": "now", "arguments": [1]}</tool_call>', None, []),
        (HERMES, '<tool_call>{"name": "now", "arguments": {"x": NaN}}</tool_call>', None, []),
        (HERMES, "1 < 2 <tool \n", None, []),
        (XML, "<tool_call>\n<function=now>\n<parameter=a>\ncut sho", None, []),
        (XML, "So <function=now>\n</function>\n</tool_call>", "So", ["now"]),
        (XML, "So <function=other>\n</function>", None, []),
        (GLM, "<tool_call>now</tool_call><tool_call>now\n</tool_call>", "", ["now", "now"]),
        (GLM, "A <tool_call> tag</tool_call>", None, []),
        (
            HERMES,
            f'<tool_call>{{"name": "open}}</tool_call>{NOW}',
            '<tool_call>{"name": "open}</tool_call>',
            ["now"],
        ),
        (DEEPSEEK, f"{DEEPSEEK.start}now<｜tool▁sep｜>{{}}{DEEPSEEK.end}", "", ["now"]),  # noqa: RUF001
        (BARE, '[{"name":"now","arguments":{}},{"name":"now","arguments":{}}]', "", ["now", "now"]),
        (BARE, '[{"name":"now","arguments":{}},{"na', ',{"na', ["now"]),
        (BARE, '{"name": "Ada"}', None, []),
        (
            MISTRAL,
            'So [TOOL_CALLS] [{"name":"now","arguments":{},"id":"a"}, {"name":"now"}]',
            "So",
            2 * ["now"],
        ),
        (MISTRAL, "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}", "", 2 * ["now"]),
        (MISTRAL, '[TOOL_CALLS]now[ARGS]{"a[TOOL_CALLS]now{}', '[TOOL_CALLS]now[ARGS]{"a', ["now"]),
        (MISTRAL, "[TOOL_CALLS] is a tag, and {} is not", None, []),
        (DSML, f'{DSML.start}now">\n{{}}\n{DSML.end}', "", ["now"]),
        (BARE, " [1] is a list", None, []),
        (None, NOW, None, []),
    ],
)
def test_calls_and_what_only_looks_like_one(form, text, content, names):
    expected = "", text if content is None else content, [(name, {}) for name in names]
    assert read(text, Parser(call_format=form, schemas=SCHEMAS)) == expected


SHIP = {
    "properties": {
        "item": {"type": "string"},
        "town": {"$ref": "#/properties/item"},
        "year": {"anyOf": [{"$ref": "#/$defs/Year"}, {"type": "null"}]},
        "count": {"type": "integer"},
        "tags": {"type": "array"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"Year": {"enum": ["2024", "2025"]}},
}
TAGS = {  # a call's start, "(key:", ")" and the call's end
    XML: (
        "<tool_call>\n<function=ship>\n",
        "<parameter=",
        ">\n",
        "\n</parameter>\n",
        "</function>\n</tool_call>",
    ),
    GLM: ("<tool_call>ship\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"),
    DSML: (f'{DSML.start}ship">\n', DSML.key_start, '" string="false">', f"{DSML.value_end}\n", DSML.end),
}


@pytest.mark.parametrize("form", TAGS, ids=lambda form: type(form).__name__)
@pytest.mark.parametrize(
    ("shorthand", "calls"),
    [
        (
            "^(town:12)(year:2025)(count:12)(loop:1)$",
            [{"town": "12", "year": "2025", "count": 12, "loop": 1}],
        ),
        ("^(year:None)(tags:['a', None])(count:)$", [{"year": None, "tags": ["a", None]}]),
        ("^(item:rope(town:Oslo)$", [{"item": "rope", "town": "Oslo"}]),
        ("^(item:rope$^(item:tea)$", [{"item": "rope"}, {"item": "tea"}]),
        ("^(count:many)$^(item:tea)$", [{"item": "tea"}]),
        ("^(item:rope^(item:tea)$^(count:1)$", [{"count": 1}]),
        ("^(item:Write ^(count:1)$ to call)$", []),
        ("^(item:rope) and (town:Oslo)$", []),
    ],
)
def test_tagged_arguments_are_right_or_no_call(form, shorthand, calls):
    text = shorthand.translate(dict(zip(b"^(:)$", TAGS[form], strict=True)))
    _, _, found = read(text, Parser(call_format=form, schemas={"ship": SHIP}), every_cut=False)
    assert found == [("ship", arguments) for arguments in calls]


def test_two_functions_in_one_block():
    text = (
        "<tool_call>" + 2 * "<function=now>\n<parameter=a>\n1\n</parameter>\n</function>\n" + "</tool_call>"
    )
    assert read(text, Parser(call_format=XML, schemas=SCHEMAS)) == ("", "", 2 * [("now", {"a": 1})])


def test_a_call_can_always_be_sent_and_taken_back():
    text = r'<tool_call>{"name": "now", "arguments": {"a": "\ud800", "b": 1e999}}</tool_call>'
    (call,) = Parser(call_format=HERMES).feed(text, final=True).calls
    assert call.arguments == '{"a": "?", "b": 1.7976931348623157e+308}'


@pytest.mark.parametrize("bad", ["<tool_call>{oops}</tool_call>", '<tool_call>{"name": "open', "<tool_call>"])
def test_a_malformed_call_holds_back_no_other(bad):
    parser = Parser(call_format=HERMES)
    parser.feed(bad)
    for _ in range(3):
        assert parser.feed(NOW).calls == [("now", "{}")]
        assert parser._source.text == ""


def test_a_call_that_ends_an_unclosed_thought_is_meant():
    parser = Parser(True, True, HERMES)
    assert read(f"Or {NOW}? Yes.\n\n{NOW}\n", parser) == (f"Or {NOW}? Yes.", "", [("now", {})])
    assert read(f"Or {NOW}? No.", parser) == (f"Or {NOW}? No.", "", [])


def test_a_call_inside_reasoning_is_only_a_thought():
    assert read(f"<think>{NOW}</think>No", Parser(True, call_format=HERMES)) == (NOW, "No", [])


def test_text_and_complete_calls_are_not_held_back():
    parser = Parser(True, call_format=HERMES)
    assert parser.feed("<think>So").reasoning == "So"
    assert parser.feed("</think>Yes <").content == "Yes"
    assert parser.feed(NOW[1:]).calls == [("now", "{}")]


def job_maker(shared, name, folder, **options):
    tiny.copy(tiny.build("llama"), folder)
    if (source := shared / "models" / name / "chat_template.jinja").exists():
        template = source.read_text()
    else:
        template = json.loads(source.with_name("tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template)
    builder = PromptBuilder(ModelConfig(folder), 64)
    builder.max_model_len = 8192
    return JobMaker(builder, ServerConfig(**options))


def chat_job(jobs, messages, **fields):
    return make_job(
        jobs, parse(ChatBody, json.dumps({"messages": messages, "tools": TOOLS} | fields).encode())
    )


def chat(jobs, messages, **fields):
    job = chat_job(jobs, messages, **fields)
    return job.parser, jobs.tokenizer.decode(job.prompts[0].token_ids)


@pytest.mark.parametrize(
    ("name", "start", "end", "thinks", "num_calls"),
    [
        ("Qwen2.5-7B-Instruct", "assistant\n", "<|im_end|>", False, 2),
        ("Qwen3-0.6B", "assistant\n", "<|im_end|>", True, 2),
        ("Qwen3.5-27B", "assistant\n<think>\n", "<|im_end|>", True, 2),
        ("DeepSeek-R1", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", False, 2),  # noqa: RUF001
        ("GLM-4.5-Air", "<|assistant|>", "<|observation|>", True, 2),
        ("Llama-3.1-8B", "assistant<|end_header_id|>\n\n", "<|eot_id|>", False, 1),
    ],
)
def test_what_a_template_writes_is_read_back(shared, tmp_path, name, start, end, thinks, num_calls):
    jobs = job_maker(shared, name, tmp_path)
    calls = [("weather", ARGUMENTS), ("now", {})][:num_calls]
    written = [
        {"function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}}
        for name, arguments in calls
    ]
    question = {"role": "user", "content": "Weather?"}
    answer = {"role": "assistant", "content": None, "reasoning": "Let me see.", "tool_calls": written}
    result = {"role": "tool", "tool_call_id": "1", "content": "Sunny"}
    _, text = chat(jobs, [question, answer, result], add_generation_prompt=False)
    reply, _, later = text.rpartition(start)[2].partition(end)
    assert "Sunny" in later

    parser, _ = chat(jobs, [question])
    if name == "DeepSeek-R1":  # its template drops earlier thoughts
        reply, thinks = "Let me see.\n</think>\n\n" + reply, True
    assert read(reply, parser) == ("Let me see." if thinks else "", "", calls)

    # The grammar allows the template's own spelling, short of a mark in a value.
    job = chat_job(jobs, [question], tool_choice="required", parallel_tool_calls=True)
    assert allows(job.params.structured_outputs["grammar"], reply.replace(" </tool_call> ", ""))


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-27B", "DeepSeek-R1"])
def test_a_forced_reply_thinks_first_unless_told_not_to(shared, tmp_path, name):
    jobs = job_maker(shared, name, tmp_path)
    _, text = chat(jobs, HI, tool_choice="required")
    assert "</think>" not in text
    parser, text = chat(jobs, HI, tool_choice="required", enable_thinking=False)
    assert text.endswith("<think>\n\n</think>\n\n") and not parser.thinking


def test_when_calls_are_enforced(shared, tmp_path):
    jobs = job_maker(shared, "Qwen3-0.6B", tmp_path)
    assert chat_job(jobs, HI).params.structured_outputs is None
    wrong = '<tool_call>{"name": "weather", "arguments": {"days": "3"}}</tool_call>'
    right = wrong.replace('"3"', "3")

    def allowed(**fields):
        grammar = chat_job(jobs, HI, **fields).params.structured_outputs["grammar"]
        return [text for text in ("Hi", NOW, NOW + NOW, right, wrong) if allows(grammar, text)]

    strict = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    assert allowed(tools=strict) == ["Hi", NOW, NOW + NOW, right]
    assert allowed(tools=strict, parallel_tool_calls=False) == ["Hi", NOW, right]
    for mode, expected in [("auto", ["Hi", right]), ("required", [right])]:
        subset = {"mode": mode, "tools": TOOLS[:1]}
        assert allowed(tool_choice={"type": "allowed_tools", "allowed_tools": subset}) == expected


def test_the_operator_can_name_the_format(shared, tmp_path):
    jobs = job_maker(shared, "Qwen2.5-7B-Instruct", tmp_path / "a", tool_call_format="glm45", reasoning=True)
    parser, _ = chat(jobs, HI)
    assert read("<think>Hm</think><tool_call>now</tool_call>", parser) == ("Hm", "", [("now", {})])
    with pytest.raises(ValueError, match="tool_call_format"):
        job_maker(shared, "Qwen2.5-7B-Instruct", tmp_path / "b", tool_call_format="morse")


@pytest.mark.parametrize("rest", ['"args": {"town": "Oslo"}', '"town": "Oslo"'])
def test_a_call_never_loses_misplaced_arguments(rest):
    text = f'<tool_call>{{"name": "ship", {rest}}}</tool_call>'
    later = '<tool_call>{"type": "function", "name": "rest"}</tool_call>'
    assert read(text + later, Parser(call_format=HERMES)) == ("", text, [("rest", {})])


@pytest.mark.parametrize(
    ("types", "is_string", "value"),
    [(["number", "string"], "false", 12), (["number", "string"], "true", "12"), (["string"], "false", "12")],
)
def test_deepseeks_string_flag_chooses_between_a_number_and_a_string(types, is_string, value):
    form = FORMATS["deepseek_v32"]
    text = f'{form.start}f">{form.key_start}x" string="{is_string}">12{form.value_end}{form.end}'
    parser = Parser(call_format=form, schemas={"f": {"properties": {"x": {"type": types}}}})
    assert read(text, parser) == ("", "", [("f", {"x": value})])


@pytest.mark.parametrize(("is_string", "value"), [("false", 1), ("true", "1")])
def test_deepseeks_string_flag_chooses_among_listed_values(is_string, value):
    text = f'{DSML.start}f">{DSML.key_start}x" string="{is_string}">1{DSML.value_end}{DSML.end}'
    parser = Parser(call_format=DSML, schemas={"f": {"properties": {"x": {"enum": ["1", 1]}}}})
    assert read(text, parser) == ("", "", [("f", {"x": value})])


def test_mistrals_grammar_allows_both_spellings(tmp_path):
    (tiny.copy(tiny.build("llama"), tmp_path) / "chat_template.jinja").write_text("{# [TOOL_CALLS] #}Hi")
    jobs = JobMaker(PromptBuilder(ModelConfig(tmp_path), 64), ServerConfig())
    grammar = chat_job(jobs, HI, tool_choice="required").params.structured_outputs["grammar"]
    assert allows(grammar, '[TOOL_CALLS] [{"name": "weather", "arguments": {"days": 3}}]')
    assert allows(grammar, '[TOOL_CALLS]weather[ARGS]{"days": 3}')
    assert not allows(grammar, 2 * "[TOOL_CALLS]now[ARGS]{}")


def test_an_echos_offsets_skip_the_spaces_that_sentencepiece_adds(tmp_path):
    write_sentencepiece(tiny.copy(tiny.build("llama"), tmp_path))
    jobs = JobMaker(PromptBuilder(ModelConfig(tmp_path), 64), ServerConfig())
    body = {"prompt": "ab a</s>ab b", "echo": True, "logprobs": 0, "max_tokens": 0}
    job = completions.make_job(jobs, parse(CompletionBody, json.dumps(body).encode()))
    ids = job.prompts[0].token_ids
    completion = Completion(jobs.tokenizer, job.params, ids)
    completion.feed(Update(0, [5], [{5: Logprob(-1.0, 1)}], "length", prompt_logprobs=[None] * len(ids)))
    table = completions.TextChoice(0, completion, job).chunk("")["logprobs"]
    assert table["tokens"] == [" ab", " a", "</s>", " ab", " ", "b"]
    assert table["text_offset"] == [0, 2, 4, 8, 10, 11]


def test_mistrals_tags_reach_the_parser_though_they_are_special_tokens(tmp_path):
    builder = PromptBuilder(ModelConfig(tiny.copy(tiny.build("llama"), tmp_path)), 64)
    builder.tokenizer.backend.add_special_tokens(["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"])
    builder.tokenizer.backend.save(str(tmp_path / "tokenizer.json"))
    jobs = JobMaker(PromptBuilder(ModelConfig(tmp_path), 64), ServerConfig(tool_call_format="mistral"))
    job = chat_job(jobs, HI)
    ids = jobs.tokenizer.encode("[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}", add_special_tokens=False)
    text = Completion(jobs.tokenizer, job.params, []).feed(Update(0, ids, None, "length"))
    assert read(text, job.parser) == ("", "", [("now", {})])
