"""Conversations that a template would refuse or lose part of, if it got them as clients send them."""

import re

import pytest
from transformers import AutoTokenizer

from nano_npu.model_config import ModelConfig
from nano_npu.text.prompts import PromptBuilder
from nano_npu.text.tokenizer import Tokenizer
from tests.support import tiny

TEXT = "{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"


def template(body, condition="true"):
    return (
        f"{{% for m in messages %}}{{% if {condition} %}}[{{{{ m.role }}}}]{body}{{% endif %}}{{% endfor %}}"
    )


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(content, *names):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"x": 2}'}} for name in names]
    return said("assistant", content, tool_calls=calls)


HI = said("user", "Hi")


@pytest.fixture(scope="module")
def builder():
    return PromptBuilder(ModelConfig(tiny.build("qwen3_vl")), 64)


@pytest.mark.parametrize(("content", "before"), [(None, ""), ("", ""), ("Wait.", "[assistant]Wait.")])
def test_calls_that_are_written_only_without_content(builder, content, before):
    source = template(f"{{% if m.content is none %}}{CALLS}{{% else %}}{TEXT}{{% endif %}}")
    chat = builder.render([HI, calling(content, "f"), said("tool", "3")], chat_template=source)
    assert chat.text == f'[user]Hi{before}[assistant]f{{"x": 2}}[tool]3'


def test_one_call_a_turn(builder):
    source = template("{{ raise_exception('one!') if m.tool_calls and m.tool_calls[1] }}" + TEXT + CALLS)
    results = [said("tool", "G", tool_call_id="g"), said("tool", "F", tool_call_id="f")]
    chat = builder.render([HI, calling("Wait.", "f", "g"), *results, HI], chat_template=source)
    assert chat.text == '[user]Hi[assistant]Wait.f{"x": 2}[tool]F[assistant]g{"x": 2}[tool]G[user]Hi'


@pytest.mark.parametrize(
    ("source", "role"),
    [
        (template(TEXT, "m.role != 'developer'"), "system"),
        (template(TEXT), "system"),
        (template(TEXT, "m.role in ('developer', 'user')"), "developer"),
    ],
)
def test_a_developer_message(builder, source, role):
    assert builder.render([said("developer", "A"), HI], chat_template=source).text == f"[{role}]A[user]Hi"


@pytest.mark.parametrize(
    "source",
    [
        template(TEXT, "loop.first or m.role != 'system'"),
        template("{{ raise_exception('late') if m.role == 'system' and not loop.first }}" + TEXT),
    ],
    ids=["drops", "raises"],
)
def test_a_template_that_takes_one_system_message(builder, source):
    first = said("system", "A")
    second = said("developer", [{"type": "text", "text": "B"}])
    assert builder.render([first, second, HI], chat_template=source).text == "[system]A\n\nB[user]Hi"
    assert builder.render([first, HI, second], chat_template=source).text == "[system]A[user]Hi[user]B"
    assert builder.render([HI, first, second], chat_template=source).text == "[user]Hi[user]A[user]B"


def test_system_messages_stay_where_the_template_takes_them(builder):
    messages = [said("system", "A"), said("system", "B"), HI, said("system", "C")]
    assert (
        builder.render(messages, chat_template=template(TEXT)).text == "[system]A[system]B[user]Hi[system]C"
    )


@pytest.mark.parametrize(
    "model", ["DeepSeek-R1", "GLM-4.5-Air", "Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3.5-27B"]
)
def test_published_templates_lose_nothing(shared, model):
    words = ["Alpha", "Beta", "Gamma", "first_call", "second_call", "Delta", "Epsilon", "Zeta", "Eta"]
    messages = [said("system", "Alpha"), said("developer", "Beta"), said("user", "Gamma")]
    messages += [calling(None, "first_call", "second_call"), said("tool", "Delta"), said("tool", "Epsilon")]
    messages += [said("system", "Zeta"), said("user", [{"type": "text", "text": "Eta"}])]
    text = PromptBuilder(ModelConfig(shared / "models" / model), 64).render(messages).text
    assert [text.count(word) for word in words] == [1] * len(words)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_parts_in_a_plain_template(builder, role):
    parts = [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]
    assert builder.render([said(role, parts)], chat_template=template(TEXT)).text == f"[{role}]A\nB"
    with pytest.raises(ValueError, match="no place for an image"):
        builder.render([said(role, [{"type": "image", "image": "a.png"}])], chat_template=template(TEXT))


@pytest.mark.parametrize("body", ["{{ m.content }}[end]", "{{ m.content | trim }}[end]"])
def test_a_continued_message_is_trimmed_as_transformers_trims_it(builder, body):
    messages = [HI, said("assistant", "It is ")]
    options = {
        "chat_template": template(body),
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    theirs = AutoTokenizer.from_pretrained(tiny.build("llama"))
    expected = theirs.apply_chat_template(messages, tokenize=False, **options)
    assert builder.render(messages, **options).text == expected


def test_named_templates_saved_as_files(tmp_path):
    theirs = AutoTokenizer.from_pretrained(tiny.build("llama"))
    theirs.chat_template = {"default": "plain", "tool_use": "{{ tools[0].type }}", "rag": "documents"}
    theirs.save_pretrained(tmp_path)
    for options in ({}, {"tools": [{"type": "function"}]}, {"chat_template": "rag"}):
        expected = theirs.apply_chat_template([HI], tokenize=False, **options)
        assert Tokenizer(tmp_path).render_chat([HI], **options) == expected


def test_a_template_that_moves_system_messages_to_the_top(builder):
    source = template(TEXT, "m.role == 'system'") + template(TEXT, "m.role != 'system'")
    chat = builder.render([said("system", "A"), HI, said("system", "B")], chat_template=source)
    assert chat.text == "[system]A[user]Hi[user]B"


@pytest.mark.parametrize("model", ["Qwen3.5-27B", "DeepSeek-V3.2"])
def test_each_turn_of_an_agent_extends_the_last_prompt(shared, model):
    builder = PromptBuilder(ModelConfig(shared / "models" / model), 64)
    messages = [said("system", "Be brief."), HI]
    last = ""
    for turn in range(6):
        text = builder.render(messages, chat_template_kwargs={"thinking": True}).text
        assert text.startswith(last)
        assert [text.count("Why?"), text.count("Remember.")] == [turn, turn // 2]
        assert "Remember." not in "".join(re.findall("(?s)<tool_response>.*?</tool_response>", text))
        last = text
        messages += [calling(None, "f") | {"reasoning": "Why?"}, said("tool", "3")]
        if turn % 2:
            messages.append(said("developer", "Remember."))


@pytest.mark.parametrize("arguments", ['{"count": ', "[2]", "null", [2]])
def test_a_past_call_with_broken_arguments(builder, arguments):
    past = said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    as_dict = "{% for c in m.tool_calls %}{% for v in c.function.arguments.values() %}"
    as_dict += "{{ c.function.name + v | string }}{% endfor %}{% endfor %}"
    for calls in (CALLS, as_dict):
        text = builder.render([HI, past, said("tool", "3")], chat_template=template(TEXT + calls)).text
        assert text == f"[user]Hi[assistant]f{arguments}[tool]3"


def test_a_template_that_expects_past_calls_in_the_content(builder):
    text = builder.render([HI, calling("Wait.", "f")], chat_template="Use <tool_call>." + template(TEXT)).text
    assert text.endswith('[assistant]Wait.\n<tool_call>\n{"name": "f", "arguments": {"x": 2}}\n</tool_call>')


# The demands of Mistral's templates. This one writes the system message only before a final user message.
STRICT = """
{%- set turns = messages | selectattr('role', 'in', ['user', 'assistant']) | rejectattr('tool_calls') -%}
{%- for m in turns %}{{ raise_exception('turns') if m.role != loop.cycle('user', 'assistant') }}{% endfor -%}
{%- for m in messages -%}
{%- if m.role == 'system' -%}
{{ raise_exception('late') if not loop.first }}{{ '[system]' + m.content if messages[-1].role == 'user' }}
{%- elif m.role == 'tool' -%}
{{ raise_exception('id') if m.tool_call_id | length != 9 }}[tool {{ m.tool_call_id }}]{{ m.content }}
{%- else -%}
[{{ m.role }}]{{ m.content }}
{%- for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}
{{- c.function.name }}({{ c.id }}){% endfor -%}
{%- endif -%}
{%- endfor -%}
"""


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system user user", "[system]0[user]1\n\n2"),
        ("user assistant assistant user", "[user]0[assistant]1\n\n2[user]3"),
        ("assistant user", "[user] [assistant]0[user]1"),
        ("user assistant system user", "[user]0[assistant]1[user]2\n\n3"),
        ("system user assistant", "[user]0\n\n1[assistant]2"),
    ],
)
def test_sides_that_must_take_turns(builder, roles, expected):
    messages = [said(role, str(index)) for index, role in enumerate(roles.split())]
    assert builder.render(messages, chat_template=STRICT).text == expected


def test_any_call_id_suits_a_template_that_wants_nine_characters(builder):
    ids = ["call_0", "toolu_" + "x" * 24, "abcDEF123"]
    results = [said("tool", "3", tool_call_id=call_id) for call_id in ids]
    text = builder.render([HI, calling(None, *ids), *results, HI], chat_template=STRICT).text
    short_ids = re.findall(r"\(([a-zA-Z0-9]{9})\)", text)
    assert short_ids == re.findall(r"\[tool (\w+)]", text)
    assert len(set(short_ids)) == 3 and short_ids[2] == ids[2]
    assert text.endswith("3[assistant] [user]Hi")


def test_a_template_without_a_system_role(builder):
    source = template("{{ raise_exception('turns') if m.role != loop.cycle('user', 'assistant') }}" + TEXT)
    assert builder.render([said("system", "A"), HI], chat_template=source).text == "[user]A\n\nHi"


@pytest.mark.parametrize("thinking", [False, True])
def test_the_built_in_template_of_deepseek_v32(tmp_path, thinking):
    """The expected text is what the encoder that DeepSeek publishes gives."""
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    call = {"function": {"name": "f", "arguments": {"x": 2, "y": "2"}}}
    messages = [said("system", "S"), HI, said("assistant", "A", reasoning_content="Old"), HI]
    messages += [said("assistant", "B", reasoning_content="New", tool_calls=[call]), said("tool", "3")]
    tag, reasoning = ("<think>", "New</think>") if thinking else ("</think>", "")
    expected = (
        "<|begin▁of▁sentence|>S<|User|>Hi<|Assistant|></think>A<|end▁of▁sentence|>"
        f'<|User|>Hi<|Assistant|>{tag}{reasoning}B\n\n<|DSML|function_calls>\n<|DSML|invoke name="f">\n'
        '<|DSML|parameter name="x" string="false">2</|DSML|parameter>\n'
        '<|DSML|parameter name="y" string="true">2</|DSML|parameter>\n'
        "</|DSML|invoke>\n</|DSML|function_calls><|end▁of▁sentence|>"
        f"\n\n<function_results>\n<result>3</result>\n</function_results>\n\n{tag}"
    )
    assert Tokenizer(tmp_path).render_chat(messages, thinking=thinking) == expected.replace("|", "\uff5c")
