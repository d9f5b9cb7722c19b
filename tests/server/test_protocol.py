"""Which fields a body may have, judged by the types of the openai package."""

import json
import logging

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponsesParams
from pydantic import ValidationError

from nano_npu import SamplingParams
from nano_npu.model_config import ModelConfig
from nano_npu.server import validation
from nano_npu.server.config import ServerConfig
from nano_npu.server.jobs import Conversations
from nano_npu.server.protocol import ChatBody, CompletionBody, parse
from nano_npu.server.routes.responses_input import ResponsesBody
from nano_npu.server.routes.sglang import GenerateBody
from nano_npu.server.transport import ApiError
from nano_npu.text.prompts import PromptBuilder
from tests.support import tiny

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"type": "function", "function": {"name": "f"}}
LEAST = {ChatBody: {"messages": HI}, CompletionBody: {"prompt": "Hi"}, ResponsesBody: {"input": "Hi"}}


def read(body_class=ChatBody, **fields):
    return parse(body_class, json.dumps(LEAST[body_class] | fields).encode())


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(validation, "_logged_names", set())


@pytest.mark.parametrize("body_class", LEAST)
@pytest.mark.parametrize(
    "fields",
    [
        {"service_tier": "flex", "prompt_cache_key": "k", "prompt_cache_retention": "24h", "user": "u"},
        {"safety_identifier": "s", "metadata": {"turn": 1}, "store": False},
        {"store": True, "reasoning": {}, "reasoning_format": "auto"},
        {"modalities": ["text"], "verbosity": "medium", "audio": None, "functions": []},
        {"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "echo": False, "tools": []},
    ],
)
def test_fields_that_ask_for_nothing_are_taken_in_silence(body_class, fields, caplog):
    assert read(body_class, **fields).temperature is None
    assert not caplog.records


@pytest.mark.parametrize(
    "body_class, params, harmless",
    [
        (ChatBody, ChatParams, {"prediction"}),  # a hint for speed
        (CompletionBody, CompletionParams, set()),
        (ResponsesBody, ResponsesParams, {"max_tool_calls"}),  # of hosted tools
    ],
)
def test_openais_fields_that_change_a_result_are_honoured_or_refused(body_class, params, harmless):
    hosting = {"access_programs", "background_options", "image", "storage_routing"}
    decided = body_class.model_fields.keys() | body_class.unsupported.keys()
    assert params.__annotations__.keys() - decided - hosting == harmless


def test_sglangs_modalities_are_not_openais():
    assert parse(GenerateBody, b'{"text": "Hi", "modalities": ["image"]}').text == "Hi"


def test_an_unknown_field_is_ignored_and_logged_once(caplog):
    tool = FUNCTION | {"cache_control": {"type": "ephemeral"}}
    with caplog.at_level(logging.WARNING):
        bodies = [read(litellm_trace_id="1", tools=[tool, tool]) for _ in range(2)]
    assert bodies[1] == read(tools=[FUNCTION, FUNCTION])
    assert [record.args for record in caplog.records] == [("litellm_trace_id",), ("cache_control",)]


def test_unknown_fields_cannot_fill_the_log(caplog):
    for index in range(300):
        read(**{f"{index}\n" + "x" * 1000: 1})
    assert len(caplog.records) == 256
    assert all(len(line) < 200 and "\n" not in line for line in caplog.messages)


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"topP": 0.5}, "did you mean top_p"),
        ({"max_new_tokens": 5}, "did you mean max_tokens"),
        ({"vllm_xarg": {}}, "did you mean vllm_xargs"),
        ({"stream_options": {"include_usages": True}}, "stream_options.include_usages .* include_usage"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameter": {}}}]}, "mean parameters"),
        ({"tools": [FUNCTION | {"strict": True}]}, "tools.0.strict .* in function"),
        ({"guided_json": {}}, "use structured_outputs"),
        ({"modalities": ["text", "audio"]}, "only text"),
        ({"web_search_options": {}}, "runs no tools"),
        ({"max_output_tokens": 5}, "use max_tokens"),
        ({"echo": True}, "/v1/completions"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools is required"),
        ({"response_format": "json"}, "response_format must be a JSON object"),
        ({"logit_bias": {"5": True}}, "token ids to numbers"),
        ({"stop": ["a"] * 257}, "limit of 256"),
        ({f"unknown {index}": 1 for index in range(65)}, "limit of 64"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused(fields, words):
    with pytest.raises(ApiError, match=words):
        read(**fields)


@pytest.mark.parametrize(
    "body_class, fields",
    [
        (ChatBody, {"messages": [1] * 99}),
        (ChatBody, {"tools": [1] * 99}),
        (ChatBody, {"stop": [1] * 99}),
        (ChatBody, {"stop_token_ids": ["a"] * 99}),
        (ChatBody, {"logit_bias": dict.fromkeys(map(str, range(99)), "a")}),
        (ResponsesBody, {"input": [1] * 99}),
        (ResponsesBody, {"tools": [1] * 99}),
    ],
)
def test_validation_stops_at_the_first_bad_item(body_class, fields):
    with pytest.raises(ValidationError) as failure:
        body_class.model_validate(LEAST[body_class] | fields)
    assert failure.value.error_count() <= 2  # one for each branch of a union


@pytest.mark.parametrize(
    "fields, thinks",
    [
        ({}, None),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "low", "enable_thinking": False}, False),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_the_ways_to_ask_for_a_thought(fields, thinks):
    variables = read(**fields).chat_template_kwargs
    assert variables.get("enable_thinking") is thinks
    assert variables.get("reasoning_effort") == fields.get("reasoning_effort")


def test_a_turns_items_become_one_message():
    def call(name):
        return {"type": "function_call", "call_id": f"id_{name}", "name": name, "arguments": "{}"}

    image = {"type": "input_image", "image_url": "data:", "detail": "auto"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Look"}, image]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sure."}]},
        call("a"),
        call("b"),
        {"type": "function_call_output", "call_id": "id_a", "output": "1"},
    ]
    body = read(ResponsesBody, instructions="Be brief.", input=items)
    chat = body.for_chat()
    system, user, assistant, tool = chat.messages
    assert system == {"role": "system", "content": "Be brief."}
    assert user["content"] == [{"type": "text", "text": "Look"}, image | {"type": "image", "url": "data:"}]
    assert (assistant["reasoning"], assistant["content"]) == ("Hm.", [{"type": "text", "text": "Sure."}])
    assert [call["id"] for call in assistant["tool_calls"]] == ["id_a", "id_b"]
    assert tool == {"role": "tool", "tool_call_id": "id_a", "content": [{"type": "text", "text": "1"}]}
    assert body.has_images and chat.has_images
    assert not read().has_images and not read(ResponsesBody, input=items[1:]).has_images


def test_an_input_images_own_pixel_limit_is_refused():
    image = {"type": "input_image", "image_url": "data:", "max_pixels": 9}
    body = read(ResponsesBody, input=[{"role": "user", "content": [image]}])
    builder = PromptBuilder(ModelConfig(tiny.build("llama")), max_image_tokens=1)
    with pytest.raises(ValueError, match="own max_pixels"):
        Conversations(builder, ServerConfig()).prepare(body.for_chat(), SamplingParams())


@pytest.mark.parametrize(
    "fields, text",
    [
        ({}, "False False calm<think>\n</think>\n\n"),
        ({"reasoning_effort": "low"}, "True True calm<think>"),
        ({"chat_template_kwargs": {"thinking": True, "tone": "loud"}}, " True loud<think>"),
    ],
)
def test_a_request_overrides_the_servers_template_variables(fields, text):
    builder = PromptBuilder(ModelConfig(tiny.build("llama")), max_image_tokens=1)
    builder.tokenizer.use_chat_template("{{ enable_thinking }} {{ thinking }} {{ tone }}<think>")
    config = ServerConfig(default_chat_template_kwargs={"enable_thinking": False, "tone": "calm"})
    chat, parser = Conversations(builder, config).prepare(read(**fields), SamplingParams())
    assert chat.text == text
    assert parser.thinking == bool(fields)
