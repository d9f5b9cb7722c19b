"""Tokenizers, against transformers."""

import json
import random

import pytest
import tokenizers
from transformers import AutoTokenizer

from nano_npu.model_config import ModelConfig
from nano_npu.text.prompts import PromptBuilder
from nano_npu.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.sentencepiece import write_sentencepiece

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


@pytest.mark.parametrize("saved", ["$A", "<s> $A"])
@pytest.mark.parametrize("add_bos_token", [True, False, None])
def test_add_bos_token_overrides_tokenizer_json(tmp_path, saved, add_bos_token):
    write_sentencepiece(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(saved, special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "add_bos_token": add_bos_token}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    adds_bos = "<s>" in saved if add_bos_token is None else add_bos_token
    assert Tokenizer(tmp_path).encode("ab") == [0] * adds_bos + [backend.token_to_id("▁ab")]
