"""What agents use, through the real openai client and Agents SDK: /v1/responses and the shapes of streams."""

import asyncio
import base64
import io
import json

import agents
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image

from nano_npu.server.routes.responses_input import ResponsesBody
from tests.support import tiny
from tests.support.agents import (
    CALL,
    HI,
    PARAMETERS,
    TEMPLATE,
    THOUGHT,
    Order,
    Receipt,
    calling,
    saying,
)
from tests.support.serving import serve

SHIP = {"type": "function", "name": "ship", "parameters": PARAMETERS, "strict": True}
ANSWER = '{"shipped":true}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.copy(tiny.build("llama"), tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    flags = "--max-model-len 1024 --max-num-seqs 2 --block-size 16 --enforce-eager --served-model-name tiny"
    with serve(folder, *flags.split(), "--logits-processors", "tests.support.puppet:Puppet") as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def raw_events(server, path, say, **fields):
    body = {"stream": True, "vllm_xargs": {"say": say}} | fields
    lines = server.http.post(path, json=body).raise_for_status().text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def summary(response):
    """What each item says."""
    return [
        (item.name, json.loads(item.arguments)) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


def test_a_choice_opens_with_its_role_and_ends_with_a_chunk_of_its_own(server):
    events = raw_events(server, "/v1/chat/completions", "abc", messages=HI, n=2, return_token_ids=True)
    chunks = [event["choices"][0] for event in events]
    for index in range(2):
        first, *middle, last = [chunk for chunk in chunks if chunk["index"] == index]
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert bytes(first["prompt_token_ids"]) == b"user: Hi;"
        assert (last["delta"], last["finish_reason"]) == ({}, "stop")
        assert {(*chunk["delta"], chunk["finish_reason"]) for chunk in middle} == {("content", None)}
        assert [token for chunk in middle for token in chunk["token_ids"]] == [*b"abc", tiny.EOS]


def test_the_chat_stream_helper_counts_each_logprob_and_ends_each_call(server):
    chat = server.client.chat.completions
    with chat.stream(messages=HI, n=2, logprobs=True, **saying("abc")) as stream:
        choices = stream.get_final_completion().choices
    assert [[entry.token for entry in choice.logprobs.content[:-1]] for choice in choices] == [[*"abc"]] * 2

    tools = [openai.pydantic_function_tool(Order, name="ship")]
    with chat.stream(messages=HI, tools=tools, **saying(f"{CALL}\n{CALL}")) as stream:
        ends = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
    assert [(end.index, end.parsed_arguments) for end in ends] == [(0, Order(count=2)), (1, Order(count=2))]


def test_top_p_zero_is_greedy_and_effort_reaches_the_template(server):
    def chat(**fields):
        body = {"messages": HI, "max_tokens": 8, "return_token_ids": True} | fields
        return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]

    assert chat(top_p=0, temperature=2)["token_ids"] == chat(temperature=0)["token_ids"]
    for fields in ({"reasoning_effort": "none"}, {"enable_thinking": False}):
        assert bytes(chat(**fields)["prompt_token_ids"]).endswith(b"</think>")
    assert bytes(chat(reasoning_effort="high")["prompt_token_ids"]).endswith(b"Hi;")


def test_a_response_whole_and_streamed(server):
    say = f"{THOUGHT}Sure.\n{CALL}"
    fields = {"input": "Hi", "instructions": "Be brief.", "tools": [SHIP], **saying(say)}
    whole = server.client.responses.create(**fields)
    Response.model_validate(whole.to_dict())  # the client itself checks nothing
    with server.client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    prompt_len = len("ship system: Be brief.;user: Hi;")
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
        assert summary(response) == ["Hm.", "Sure.", ("ship", {"count": 2})]
        assert (response.status, response.instructions) == ("completed", "Be brief.")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (prompt_len, len(say) + 1)
        assert response.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)
    assert streamed.usage.input_tokens_details.cached_tokens == 16


def test_every_event_has_openais_type_and_they_add_up(server):
    events = raw_events(server, "/v1/responses", f"{THOUGHT}北京\n{CALL}\n{CALL}", input="Hi", tools=[SHIP])
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    items = events[-1]["response"]["output"]
    assert [item["type"] for item in items] == ["reasoning", "message", "function_call", "function_call"]
    for index, item in enumerate(items):
        added, *middle, done = [event for event in events if event.get("output_index") == index]
        assert (added["item"]["status"], done["item"]) == ("in_progress", item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        text = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in middle) == text


def test_a_response_is_the_chat_that_it_stands_for(server):
    client = server.client
    first = client.responses.create(input="Hi", tools=[SHIP], **saying(f"{THOUGHT}Sure.\n{CALL}"))
    call = first.output[-1]
    items = [*HI, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "Sent"}]
    function = {"name": "ship", "arguments": call.arguments}
    calls = [{"id": call.call_id, "type": "function", "function": function}]
    messages = [
        *HI,
        {"role": "assistant", "reasoning": "Hm.", "content": "Sure.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Sent"},
    ]
    fields = {"model": "tiny", "temperature": 0}
    chat = client.chat.completions.create(messages=messages, max_tokens=8, reasoning_effort="none", **fields)
    cut = client.responses.create(input=items, max_output_tokens=8, reasoning={"effort": "none"}, **fields)
    assert cut.output_text == chat.choices[0].message.content
    assert cut.usage.input_tokens == chat.usage.prompt_tokens
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_a_format_and_a_tool_choice_bind_a_random_model(server):
    responses = server.client.responses
    fields = {"model": "tiny", "input": "Hi", "reasoning": {"effort": "none"}, "extra_body": {"seed": 0}}
    assert isinstance(responses.parse(text_format=Receipt, **fields).output_parsed, Receipt)

    tools = [SHIP, openai.pydantic_function_tool(Receipt)]
    named = {"type": "function", "name": "Receipt"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        (call,) = responses.parse(tools=tools, tool_choice=choice, parallel_tool_calls=False, **fields).output
        assert isinstance(call.parsed_arguments, Receipt)


PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edit files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/s'},
}
DOCK = {
    "type": "namespace",
    "name": "mcp__dock",
    "description": "The dock.",
    "tools": [SHIP | {"strict": False}],
}
CODEX = {
    "instructions": "Be brief.",
    "tools": [SHIP | {"strict": False}, PATCH, DOCK, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": None,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "session",
    "client_metadata": {"x-codex-installation-id": "1"},
}


def test_codexs_tools_are_called_by_their_own_names_and_come_back(server):
    patch = '*** Begin Patch\n+"é"'
    say = calling("mcp__dock__ship", count=1) + calling("ship", count=2) + calling("apply_patch", input=patch)
    events = raw_events(server, "/v1/responses", say, input=HI, **CODEX)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    calls = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [(call["type"], call.get("namespace"), call["name"]) for call in calls] == [
        ("function_call", "mcp__dock", "ship"),
        ("function_call", None, "ship"),
        ("custom_tool_call", None, "apply_patch"),
    ]
    assert calls[2]["input"] == patch

    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Ok"} for call in calls
    ]
    *_, last = raw_events(server, "/v1/responses", "Done", input=[*HI, *calls, *results], **CODEX)
    history = say.replace("\\u00e9", "é")
    prompt = (
        f"ship apply_patch mcp__dock__ship system: Be brief.;user: Hi;assistant: {history};" + "tool: Ok;" * 3
    )
    assert last["response"]["usage"]["input_tokens"] == len(prompt.encode())
    assert server.log.count("leaves web_search out") == 1


def test_the_model_reads_a_namespaces_description_and_a_custom_tools_grammar():
    patch, ship = (tool.function for tool in ResponsesBody(input="Hi", tools=[PATCH, DOCK]).for_chat().tools)
    assert PATCH["description"] in patch.description and PATCH["format"]["definition"] in patch.description
    assert (patch.parameters["required"], ship.description) == (["input"], "The dock.")


def test_a_custom_tool_can_be_forced_and_wrong_arguments_reach_the_client(server):
    def call(say, **fields):
        fields |= {"tools": [PATCH, SHIP | {"strict": False}], "reasoning": {"effort": "none"}}
        return server.client.responses.create(input="Hi", **fields, **saying(say)).output[-1]

    named = {"type": "custom", "name": "apply_patch"}
    assert call('{"name":"apply_patch","arguments":{"input":"a"}}', tool_choice=named).input == "a"
    assert json.loads(call(calling("apply_patch", patch=1)).input) == {"patch": 1}


# The required keys of `ResponseResource`, in the OpenResponses specification.
OPEN_RESPONSES_KEYS = """
    id object created_at completed_at status incomplete_details model previous_response_id instructions output
    error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty
    top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store background service_tier
    metadata safety_identifier prompt_cache_key
"""


def test_a_response_has_the_keys_of_open_responses(server):
    body = {"input": "Hi", "vllm_xargs": {"say": "Hello"}}
    response = server.http.post("/v1/responses", json=body).json()
    assert response.keys() == set(OPEN_RESPONSES_KEYS.split())
    assert response["completed_at"] >= response["created_at"]
    assert response["reasoning"].keys() == {"effort", "summary"}
    assert response["output"][0]["content"][0].keys() == {"type", "text", "annotations", "logprobs"}
    assert server.http.post("/v1/responses", json=body | {"stream": True}).text.endswith("data: [DONE]\n\n")


def test_a_silent_model_gives_an_empty_message(server):
    assert summary(server.client.responses.create(input="Hi", **saying(THOUGHT))) == ["Hm.", ""]


def test_a_failure_ends_the_stream_with_an_error(server):
    types = []
    with pytest.raises(openai.APIError, match="finite"):
        for event in server.client.responses.create(input="Hi", stream=True, **saying("abcdef", nan=4)):
            types.append(event.type)
    assert types[-1] == "response.failed"


BAD_RESPONSES = [
    ({"previous_response_id": "resp_1"}, "stores nothing"),
    ({"conversation": "conv_1"}, "stores nothing"),
    ({"background": True}, "stores nothing"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ({"tools": [{"type": "funtion", "name": "ship"}]}, "tools.0.type: .*'funtion'"),
    ({"tools": [{"type": "local_shell"}]}, "local_shell"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
    ({"tools": [{"type": "function"}]}, "tools.0.name is required"),
    ({"input": None}, "input is required"),
    ({"input": []}, "input is empty"),
    ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
    ({"input": [{"role": "king", "content": "Hi"}]}, "role"),
    ({"input": [{"role": "user"}]}, "input.0: content"),
    ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
    ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "image_url"),
    ({"input": [*HI, {"type": "function_call_output", "output": "1"}]}, "input.1: .* 'call_id'"),
    ({"text": {"format": {"type": "json_schema"}}}, "format needs a schema"),
    ({"response_format": {"type": "json_object"}}, "use text.format"),
    ({"include": ["message.output_text.logprobs"]}, "no logprobs"),
    ({"truncation": "auto"}, "truncation"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"n": 2}, "one output"),
    ({"stream": True, "vllm_xargs": {"dance": 1}}, "does not know dance"),
]


def test_what_a_response_cannot_do_is_refused(server):
    for fields, words in BAD_RESPONSES:
        with pytest.raises(openai.BadRequestError, match=words.replace("'", r"\\?'")):
            server.client.responses.create(model="tiny", input="Hi", extra_body=fields)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model_class", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_a_typed_agent_thinks_calls_its_tool_and_answers(server, model_class, streamed):
    agents.set_tracing_disabled(True)
    orders = []

    def script(text):
        return agents.ModelSettings(extra_body=saying(THOUGHT + text)["extra_body"])

    @agents.function_tool
    def ship(count: int) -> str:
        """Ship some boxes."""
        orders.append(count)
        agent.model_settings = script(ANSWER)
        return "Sent"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=http
        ) as client:
            agent.model = model_class("tiny", client)
            if not streamed:
                return await agents.Runner.run(agent, "Ship two.")
            result = agents.Runner.run_streamed(agent, "Ship two.")
            async for _ in result.stream_events():
                pass
            return result

    agent = agents.Agent("Clerk", instructions="Be brief.", tools=[ship], output_type=Receipt)
    agent.model_settings = script(CALL)
    result = asyncio.run(run())
    assert (orders, result.final_output) == ([2], Receipt(shipped=True))
    assert [item.type for item in result.new_items].count("reasoning_item") == 2


@pytest.mark.slow
def test_an_image_gives_what_it_gives_in_a_chat():
    def url(colour):
        data = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(data, "PNG")
        return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"

    with serve(tiny.build("qwen3_vl"), "--max-model-len", 512, "--enforce-eager") as server:
        fields = {"model": server.model, "temperature": 0}
        texts = set()
        for colour in ("red", "blue"):
            items = [{"role": "user", "content": [{"type": "input_image", "image_url": url(colour)}]}]
            messages = [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url(colour)}}]}
            ]
            response = server.client.responses.create(input=items, max_output_tokens=16, **fields)
            chat = server.client.chat.completions.create(messages=messages, max_tokens=16, **fields)
            assert response.output_text == chat.choices[0].message.content
            texts.add(response.output_text)
        assert len(texts) == 2
