"""Conversations that a template would refuse or lose part of, if it got them as clients send them."""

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
    for messages in ([first, second, HI], [first, HI, second], [HI, first, second]):
        assert builder.render(messages, chat_template=source).text == "[system]A\n\nB[user]Hi"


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
