"""Reasoning and tool calls: written by the published templates, and read back however the text is cut."""

import json
import random

import pytest

from nano_npu.model_config import ModelConfig
from nano_npu.server.config import ServerConfig
from nano_npu.server.jobs import JobMaker
from nano_npu.server.parsers import BARE, Parser, detect_call_format
from nano_npu.server.protocol import ChatBody, parse
from nano_npu.server.routes.chat import make_job
from nano_npu.text.prompts import PromptBuilder
from tests.support import tiny

HERMES, XML, DEEPSEEK = map(detect_call_format, ["<tool_call>", "<function=", "<｜tool▁sep｜>"])  # noqa: RUF001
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
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def read(text, parser):
    """(reasoning, content, calls), after checking that no way to cut the text changes them."""
    rng = random.Random(0)
    cuts = [[], range(len(text) + 1), *([at] for at in range(len(text) + 1))]
    cuts += [sorted(rng.choices(range(len(text) + 1), k=8)) for _ in range(20)]
    results = []
    for cut in cuts:
        fresh = Parser(parser.may_think, parser.thinking, parser.call_format, parser.schemas)
        edges = [0, *cut]
        deltas = [fresh.feed(text[start:end]) for start, end in zip(edges, cut, strict=False)]
        deltas.append(fresh.feed(text[edges[-1] :], final=True))
        calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
        results.append(("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls))
        assert results[-1] == results[0], cut
    return results[0]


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
        (XML, "<tool_call>\n<function=now>\n<parameter=a>\n1</function></tool_call>", None, []),
        (DEEPSEEK, f"{DEEPSEEK.start}now<｜tool▁sep｜>{{}}{DEEPSEEK.end}", "", ["now"]),  # noqa: RUF001
        (BARE, '[{"name":"now","arguments":{}},{"name":"now","arguments":{}}]', "", ["now", "now"]),
        (BARE, '[{"name":"now","arguments":{}},{"na', ',{"na', ["now"]),
        (BARE, '{"name": "Ada"}', None, []),
        (BARE, " [1] is a list", None, []),
        (None, NOW, None, []),
    ],
)
def test_calls_and_what_only_looks_like_one(form, text, content, names):
    expected = "", text if content is None else content, [(name, {}) for name in names]
    assert read(text, Parser(call_format=form, schemas=SCHEMAS)) == expected


def test_a_call_inside_reasoning_is_only_a_thought():
    assert read(f"<think>{NOW}</think>No", Parser(True, call_format=HERMES)) == (NOW, "No", [])


def test_text_and_complete_calls_are_not_held_back():
    parser = Parser(True, call_format=HERMES)
    assert parser.feed("<think>So").reasoning == "So"
    assert parser.feed("</think>Yes <").content == "Yes"
    assert parser.feed(NOW[1:]).calls == [("now", "{}")]


def job_maker(shared, name, folder):
    tiny.copy(tiny.build("llama"), folder)
    if (source := shared / "models" / name / "chat_template.jinja").exists():
        template = source.read_text()
    else:
        template = json.loads(source.with_name("tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template)
    return JobMaker(PromptBuilder(ModelConfig(folder), 64), 8192, ServerConfig())


def chat(jobs, messages, **fields):
    job = make_job(
        jobs, parse(ChatBody, json.dumps({"messages": messages, "tools": TOOLS} | fields).encode())
    )
    return job.parser, jobs.tokenizer.decode(job.prompts[0].token_ids)


@pytest.mark.parametrize(
    ("name", "start", "end", "thinks", "num_calls"),
    [
        ("Qwen2.5-7B-Instruct", "assistant\n", "<|im_end|>", False, 2),
        ("Qwen3-0.6B", "assistant\n", "<|im_end|>", True, 2),
        ("Qwen3.5-27B", "assistant\n<think>\n", "<|im_end|>", True, 2),
        ("DeepSeek-R1", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", False, 2),  # noqa: RUF001
        ("Llama-3.1-8B", "assistant<|end_header_id|>\n\n", "<|eot_id|>", False, 1),
    ],
)
def test_what_a_template_writes_is_read_back(shared, tmp_path, name, start, end, thinks, num_calls):
    jobs = job_maker(shared, name, tmp_path)
    calls = [("weather", ARGUMENTS), ("now", {})][:num_calls]
    written = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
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


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-27B", "DeepSeek-R1"])
def test_a_forced_reply_starts_after_an_empty_thought(shared, tmp_path, name):
    jobs = job_maker(shared, name, tmp_path)
    parser, text = chat(jobs, [{"role": "user", "content": "Weather?"}], tool_choice="required")
    assert text.endswith("<think>\n\n</think>\n\n") and not parser.thinking
