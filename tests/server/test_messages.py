"""Anthropic's Messages API, through the real anthropic client."""

import base64
import io
import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from PIL import Image

from tests.support import tiny
from tests.support.agents import (
    CALL,
    HI,
    PARAMETERS,
    PUPPET,
    TEMPLATE,
    THINKING,
    THOUGHT,
    Receipt,
    calling,
    connect,
    prompt_len,
    saying,
)
from tests.support.serving import serve

SHIP = {"name": "ship", "input_schema": PARAMETERS}
CONTEXT = 512


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.copy(tiny.build("llama"), tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    flags = f"--max-model-len {CONTEXT} --max-num-seqs 2 --block-size 16 --enforce-eager"
    with serve(folder, *flags.split(), "--served-model-name", "tiny", *PUPPET, api_key="secret") as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def messages(server):
    return connect(server).messages


def asking(say, **fields):
    """Agents ask for more tokens than the context holds."""
    return {"messages": HI, "max_tokens": 32000, **saying(say)} | fields


def streamed(messages, /, **fields):
    with messages.stream(**fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("send", [anthropic.resources.Messages.create, streamed])
def test_a_loop_with_a_tool(messages, send):
    fields = {"tools": [SHIP], "thinking": THINKING, "system": "Be brief."}
    first = send(messages, **asking(f"{THOUGHT}北京\n{CALL}\n{CALL}", **fields))
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "北京", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("ship", {"count": 2})] * 2

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Sent"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "Full", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = send(messages, **asking("Done", messages=history, **fields))
    assert (second.content[0].text, second.stop_reason, second.usage.output_tokens) == ("Done", "end_turn", 5)

    prompt = f"ship system: Be brief.;user: Hi;assistant: Hm.北京{calling('ship', count=2) * 2};"
    prompt += "tool: Sent;tool: Error: \nFull;user: Go on.;"
    assert prompt_len(second) == len(prompt.encode())
    assert second.usage.cache_read_input_tokens >= 16
    assert messages.count_tokens(model="tiny", messages=history, **fields).input_tokens == prompt_len(second)


def test_every_event_has_anthropics_type_and_name(server):
    body = {"messages": HI, "max_tokens": 200, "tools": [SHIP], "thinking": THINKING}
    body["vllm_xargs"] = {"say": f"{THOUGHT}Sure.{CALL}"}
    Message.model_validate(server.http.post("/v1/messages", json=body).json())  # the client checks nothing
    frames = server.http.post("/v1/messages", json=body | {"stream": True}).text.strip().split("\n\n")
    events = []
    for frame in frames:
        name, data = frame.splitlines()
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    events = [event for event in events if event["type"] != "ping"]
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    outline = [(event["type"], event.get("index")) for event in events if "block_delta" not in event["type"]]
    blocks = [(f"content_block_{change}", index) for index in range(3) for change in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize("send", [anthropic.resources.Messages.create, streamed])
def test_each_way_to_stop(messages, send):
    cut = send(messages, **asking("abcdef", max_tokens=3))
    assert (cut.content[0].text, cut.stop_reason) == ("abc", "max_tokens")
    stopped = send(messages, **asking("abcdef", stop_sequences=["x", "de"]))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "abc",
        "stop_sequence",
        "de",
    )
    full = send(messages, **asking("a" * 100, system="s" * (CONTEXT - 50)))
    assert (prompt_len(full) + full.usage.output_tokens, full.stop_reason) == (CONTEXT, "max_tokens")


def test_a_prompt_that_does_not_fit_can_be_counted(messages):
    fields = {"model": "tiny", "messages": HI, "system": "s" * CONTEXT}
    assert messages.count_tokens(**fields).input_tokens > CONTEXT
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):  # Claude Code then compacts
        messages.create(max_tokens=1, **fields)


def test_the_model_reasons_only_if_asked_and_a_last_assistant_message_is_continued(messages):
    def count(**fields):
        return messages.count_tokens(**{"model": "tiny", "messages": HI} | fields).input_tokens

    assert count() == count(thinking={"type": "disabled"}) == len("user: Hi;<think></think>")
    assert count(thinking={"type": "adaptive"}, output_config={"effort": "high"}) == len("user: Hi;")
    assert count(messages=[*HI, {"role": "assistant", "content": "Well"}]) == len("user: Hi;assistant: Well")


def test_claude_codes_request_keeps_the_cache(server):
    rules = {"type": "text", "text": "Follow the form. " * 8, "cache_control": {"type": "ephemeral"}}
    fields = {
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
        "metadata": {"user_id": "someone"},
    }
    lines = [f"x-anthropic-billing-header: cc_version=2; cch={serial};" for serial in range(3)]
    systems = [[{"type": "text", "text": line}, rules] for line in lines[:2]] + [
        f"{lines[2]}\n{rules['text']}"
    ]
    create = connect(server).beta.messages.create
    for reply in [create(**asking("ok", system=system, **fields)) for system in systems][1:]:
        assert prompt_len(reply) == len(f"system: {rules['text']};user: Hi;")
        assert reply.usage.input_tokens <= 16


def test_a_format_and_a_tool_choice_bind_a_random_model(messages):
    fields = {"model": "tiny", "messages": HI, "max_tokens": 200, "extra_body": {"seed": 0}}
    assert isinstance(messages.parse(output_format=Receipt, **fields).parsed_output, Receipt)

    schema = Receipt.model_json_schema() | {"additionalProperties": False}
    receipt = {"name": "receipt", "input_schema": schema, "strict": True}
    for tools, choice in [
        ([SHIP, receipt], {"type": "tool", "name": "receipt"}),
        ([receipt], {"type": "any"}),
    ]:
        (call,) = messages.create(tools=tools, tool_choice=choice, **fields).content
        assert (call.name, type(call.input["shipped"])) == ("receipt", bool)

    def kinds(**choice):
        return [
            block.type
            for block in messages.create(**asking(CALL * 2, tools=[SHIP], tool_choice=choice)).content
        ]

    assert kinds(type="auto", disable_parallel_tool_use=True) == ["tool_use"]
    assert kinds(type="none") == ["text"]
    fields = asking(CALL * 2, tools=[SHIP])
    fields["extra_body"] = fields["extra_body"] | {"parallel_tool_calls": False}
    assert len(messages.create(**fields).content) == 1


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


BAD_MESSAGES = [
    ({"max_tokens": 0}, "max_tokens"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "Hi"}]}, "role"),
    ({"messages": [{"role": "user"}]}, "content"),
    (user({"type": "document", "source": {"type": "url", "url": "file"}}), "document"),
    (user({"type": "image", "source": {"type": "file", "file_id": "f"}}), "image"),
    (user({"type": "tool_result", "content": "1"}), "tool_result"),
    (user({"type": "tool_result", "tool_use_id": "1", "content": 1}), "content"),
    (user({"type": "text", "text": 1}), "text"),
    ({"system": [{"type": "image", "source": {"type": "url", "url": "file"}}]}, "image"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    ({"tools": [{"name": "ship"}]}, "input_schema is required"),
    ({"tools": [SHIP], "tool_choice": {"type": "tool"}}, "needs a name"),
    ({"tool_choice": {"type": "any"}}, "not in tools"),
    ({"thinking": {"type": "deep"}}, "thinking.type"),
    ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
    ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
    ({"output_format": {"type": "json_schema"}}, "output_config.format"),
    ({"temperature": -1}, "temperature"),
    ({"n": 2}, "one output"),
    ({"stop": "a", "stop_sequences": ["b"]}, "not both"),
]


def test_errors_have_anthropics_shape(server, messages):
    def error_of(messages, words, **fields):
        with pytest.raises(anthropic.APIStatusError, match=words) as caught:
            streamed(messages, **asking("abcdef") | fields)
        return caught.value.status_code, ErrorResponse.model_validate(caught.value.body).error.type

    for fields, words in BAD_MESSAGES:
        assert error_of(messages, words, extra_body=fields) == (400, "invalid_request_error")
    assert error_of(connect(server, "wrong").messages, "API key") == (401, "authentication_error")
    page = {"Origin": "http://other.test"}
    assert error_of(messages, "origin", extra_headers=page) == (403, "permission_error")
    assert error_of(messages, "does not exist", model="other") == (404, "not_found_error")
    assert error_of(messages, "finite", **saying("abcdef", nan=4)) == (200, "api_error")


@pytest.mark.slow
def test_an_image_gives_what_it_gives_in_a_chat():
    with serve(tiny.build("qwen3_vl"), "--max-model-len", 512, "--enforce-eager") as server:
        fields = {"model": server.model, "max_tokens": 16, "extra_body": {"temperature": 0}}
        texts = set()
        for colour in ("red", "blue"):
            png = io.BytesIO()
            Image.new("RGB", (64, 64), colour).save(png, "PNG")
            data = base64.b64encode(png.getvalue()).decode()
            block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
            part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
            result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
            for sent, role in [(block, "user"), (result, "tool")]:
                reply = connect(server).messages.create(**user(sent), **fields)
                turns = [{"role": role, "content": [part]}]
                chat = server.client.chat.completions.create(messages=turns, **fields)
                assert reply.content[0].text == chat.choices[0].message.content
                texts.add(reply.content[0].text)
        assert len(texts) > 2
