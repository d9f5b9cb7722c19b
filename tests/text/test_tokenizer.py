"""Tokenizers and chat templates, against transformers."""

import json
import random
from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, normalizers
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from nano_npu.model_config import ModelConfig
from nano_npu.text.prompts import PromptBuilder
from nano_npu.text.tokenizer import Tokenizer
from tests.support import tiny

TEXTS = [
    "Hello, world! It's 2025, and they'LL pay $1,234.50.",
    "  two spaces,\ttabs\r\n\r\nand lines \n",
    "def f(x):\n    return x**2  # square\n",
    "昇腾处理器很快。日本語のテキスト 한국어 مرحبا नमस्ते",
    "👩‍👩‍👧 🇨🇳 caf\u00e9 cafe\u0301 \x00\ufffd",
    "<|im_start|>user\nHi<|im_end|>\n<think>\n</think><tool_call>{}</tool_call><|endoftext|>",
    "",
]


def assert_same_tokenizer(folder):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
    ids = random.Random(0).choices(range(len(theirs)), k=2000)
    assert b"".join(map(ours.token_bytes, ids)).decode(errors="replace") == theirs.decode(ids)
    assert ours.token_bytes(len(theirs)) == b""
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.render_chat(chat) == theirs.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )


def test_tokenizer_json(smollm):
    assert_same_tokenizer(smollm)


def test_vocab_and_merges(shared):
    assert_same_tokenizer(shared / "models/Qwen3-0.6B")


def write_sentencepiece(folder):
    """A tokenizer like Llama 2's: a mark for each space, one before the text, and bytes as a last resort."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "▁ab"]
    merges = [("▁", "a"), ("▁a", "b"), ("a", "b")]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    write_sentencepiece(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    pieces = [tokenizer.token_bytes(token) for token in tokenizer.encode("ab aé")]
    assert pieces == [b" ab", b" a", b"\xc3", b"\xa9"]


def test_saved_truncation_is_ignored(tmp_path):
    saved = tokenizers.Tokenizer.from_file(str(tiny.build("llama") / "tokenizer.json"))
    saved.enable_truncation(2)
    saved.enable_padding(length=8)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).encode("abcd") == list(b"abcd")


GPT2 = {"vocab.json": '{"a": "0"}', "tokenizer_config.json": '{"tokenizer_class": "GPT2Tokenizer"}'}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": '{"model": '}, "cannot read the tokenizer"),
        ({"tokenizer_config.json": "{"}, "tokenizer_config.json is not valid JSON"),
        ({"vocab.json": "{}", "merges.txt": ""}, "must name one of Qwen2Tokenizer"),
        (GPT2, "merges.txt"),
        (GPT2 | {"merges.txt": ""}, "merges.txt must list pairs"),
        (GPT2 | {"merges.txt": "a b"}, "vocab.json must map tokens to integers"),
        ({}, "neither tokenizer.json nor vocab.json"),
    ],
)
def test_bad_files(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        Tokenizer(tmp_path).encode("a")


def test_files_saved_on_windows(tmp_path):
    folder = tiny.copy(tiny.build("llama"), tmp_path)
    (folder / "chat_template.jinja").write_text("é{{ messages[0].content }}\n{{ eos_token }}\n")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    prompt_builder = PromptBuilder(ModelConfig(folder), 64)
    prompt = prompt_builder.from_rendered(prompt_builder.render([{"role": "user", "content": "Hi"}]))
    assert prompt.token_ids == [*"éHi\n".encode(), tiny.EOS]


def test_the_tokenizers_end_of_turn_ends_generation(tmp_path):
    tiny.write_json(tmp_path / "config.json", {"vocab_size": 9, "eos_token_id": 1})
    added = {"2": {"content": "<|im_start|>"}, "3": {"content": "<|im_end|>"}}
    tiny.write_json(
        tmp_path / "tokenizer_config.json", {"eos_token": "<|im_end|>", "added_tokens_decoder": added}
    )
    assert ModelConfig(tmp_path).eos_token_ids == {1, 3}


def test_numbers_as_other_tools_write_them(tmp_path):
    tiny.write_json(tmp_path / "config.json", {"text_config": {"vocab_size": 9.0, "rms_norm_eps": "1e-06"}})
    tiny.write_json(
        tmp_path / "generation_config.json", {"eos_token_id": ["1"], "top_k": 20.0, "top_p": "0.5"}
    )
    config = ModelConfig(tmp_path)
    assert repr([config.vocab_size, config.rms_norm_eps, *config.eos_token_ids]) == "[9, 1e-06, 1]"
    assert repr(config.sampling_defaults) == "{'top_k': 20, 'top_p': 0.5}"
    tiny.write_json(tmp_path / "generation_config.json", {"temperature": "n/a"})
    with pytest.raises(ValueError, match=r"generation_config\.json: temperature must be a number"):
        _ = ModelConfig(tmp_path).sampling_defaults


# Chat templates.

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
def prompter_for(family):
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
        chat = prompter_for("llama").render(tool_turns(arguments), chat_template=template)
        assert chat.text == '{"city": "Oslo"}'


def test_messages_as_clients_send_them():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": None},
        {"role": "assistant", "content": "So "},
    ]
    before = json.dumps(messages)
    chat = prompter_for("llama").render(messages, add_generation_prompt=False, continue_final_message=True)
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
        (tool_turns("{oops"), {}, "must be a JSON object"),
        (PLAIN, {"tools": "weather"}, "tools must be a list"),
        (PLAIN, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        (PLAIN, {"continue_final_message": True}, "needs add_generation_prompt=False"),
        (PLAIN, {"chat_template": "\n{% if %}"}, "broken at line 2"),
        (PLAIN, {"chat_template": "{{ raise_exception('No system role') }}"}, "No system role"),
        (PLAIN, {"chat_template": "{{ messages.__class__.__base__ }}"}, "unsafe"),
    ],
)
def test_bad_chats(messages, options, message):
    prompt_builder = prompter_for("llama")
    with pytest.raises(ValueError, match=message):
        prompt_builder.from_rendered(prompt_builder.render(messages, **options))
