"""Chat templates, and messages as clients send them, against transformers."""

import json
from functools import cache

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from nano_npu.model_config import ModelConfig
from nano_npu.text.prompts import PromptBuilder
from nano_npu.text.tokenizer import Tokenizer
from tests.support import tiny

WEATHER = {"name": "weather", "description": "°C <now>", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": WEATHER}]
PLAIN = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Weather in 北京?"},
]


def tool_turns(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        *PLAIN,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
    ]


@cache
def prompt_builder_for(family):
    return PromptBuilder(ModelConfig(tiny.build(family)), 64)


@pytest.mark.parametrize(
    "model",
    [
        "DeepSeek-R1",
        "Llama-3.1-8B",
        "Qwen2.5-7B-Instruct",
        "Qwen3-30B-A3B",
        "Qwen3-VL-30B-A3B-Instruct",
        "Qwen3.5-27B",
    ],
)
def test_published_templates(shared, model):
    folder = shared / "models" / model
    template = Tokenizer(folder).chat_template
    prompt_builder = PromptBuilder(ModelConfig(folder), 64)

    def check(sent, expected, tools=None, prompt=True, **variables):
        variables["bos_token"] = "<s>"
        (theirs,), _ = render_jinja_template(
            [expected], tools, chat_template=template, add_generation_prompt=prompt, **variables
        )
        assert prompt_builder.render(sent, tools, prompt, variables).text == theirs
        return theirs

    check(PLAIN, PLAIN)
    check(PLAIN[1:3], PLAIN[1:3], prompt=False)
    check(PLAIN, PLAIN, TOOLS, enable_thinking=False)
    # Clients send a call's arguments as text, and the templates that serialise them need a dict.
    as_text = json.dumps({"city": "北京"}, ensure_ascii=False)
    expected = as_text if model == "DeepSeek-R1" else {"city": "北京"}
    assert "\\" not in check(tool_turns(as_text), tool_turns(expected), TOOLS).rpartition("Weather in")[2]
    if prompt_builder.takes_images:
        text = {"type": "text", "text": "What is this?"}
        sent = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}, text]}]
        assert "<|image_pad|>" in check(sent, [{"role": "user", "content": [{"type": "image"}, text]}])


def test_arguments_stay_text_for_a_template_that_pastes_them():
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}{% endfor %}"
    )
    for arguments in ('{"city": "Oslo"}', {"city": "Oslo"}):
        chat = prompt_builder_for("llama").render(tool_turns(arguments), chat_template=template)
        assert chat.text == '{"city": "Oslo"}'


def test_messages_as_clients_send_them():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": None},
        {"role": "assistant", "content": "So "},
    ]
    before = json.dumps(messages)
    chat = prompt_builder_for("llama").render(
        messages, add_generation_prompt=False, continue_final_message=True
    )
    turns = ["system\na\nb<|im_end|>\n", "assistant\n<|im_end|>\n", "assistant\nSo "]
    assert chat.text == "".join(f"<|im_start|>{turn}" for turn in turns)
    assert json.dumps(messages) == before


def test_where_templates_are_kept(tmp_path):
    named = [{"name": "default", "template": "config"}, {"name": "tool_use", "template": "tools"}]
    tiny.write_json(tmp_path / "tokenizer_config.json", {"chat_template": named})
    assert [Tokenizer(tmp_path).render_chat(PLAIN, tools) for tools in (None, TOOLS)] == ["config", "tools"]
    tiny.write_json(tmp_path / "chat_template.json", {"chat_template": "json"})
    assert Tokenizer(tmp_path).render_chat(PLAIN) == "json"
    (tmp_path / "chat_template.jinja").write_text("{% generation %}jinja{% endgeneration %}")
    assert Tokenizer(tmp_path).render_chat(PLAIN) == "jinja"


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "one or more dicts"),
        ("Hi", {}, "one or more dicts"),
        ([{"role": "robot", "content": "Hi"}], {}, "role must be one of"),
        (
            [{"role": "content", "content": "Hi"}],
            {"chat_template": "{{ messages[0]['content'] }}"},
            "role must",
        ),
        ([{"role": "user"}], {}, "needs content"),
        (user(5), {}, "string or a list of parts"),
        (user("\ud83d"), {}, "lone surrogate"),
        (user([{"type": "text"}]), {}, "needs a string"),
        (user([{"type": "input_audio"}]), {}, "must be text or image_url"),
        (user([{"type": "video_url"}]), {}, "video is not supported"),
        (user([{"type": "image_url", "image_url": {"url": "data:"}}]), {}, "takes only text"),
        (user([{"type": "image", "image": "a.png", "max_pixels": 9}]), {}, "own max_pixels"),
        (user([{"type": "image_url", "image_url": {"url": "", "min_pixels": 9}}]), {}, "own min_pixels"),
        (PLAIN, {"tools": "weather"}, "tools must be a list"),
        (PLAIN, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        (PLAIN, {"continue_final_message": True}, "needs add_generation_prompt=False"),
        (PLAIN, {"chat_template": "\n{% if %}"}, "broken at line 2"),
        (PLAIN, {"chat_template": "{{ raise_exception('No system role') }}"}, "No system role"),
        (PLAIN, {"chat_template": "{{ messages.__class__.__base__ }}"}, "unsafe"),
    ],
)
def test_bad_chats(messages, options, message):
    prompt_builder = prompt_builder_for("llama")
    with pytest.raises(ValueError, match=message):
        prompt_builder.from_rendered(prompt_builder.render(messages, **options))
