"""The API of one real server, through the real openai client."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai
import pydantic
import pytest

from tests.support import tiny
from tests.support.serving import serve, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of /v1/completions

TEMPLATE = (
    "{# <think> <tool_call> #}{% if refuse %}{{ raise_exception('no thanks') }}{% endif %}{{ greeting }}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + tiny.CHAT_TEMPLATE
)
HI = [{"role": "user", "content": "Hi"}]
LIMITS = "--max-model-len 1024 --max-num-seqs 4 --max-queue 8 --max-choices 6 --max-body-mib 1"
SLOW = {"max_tokens": 900, "ignore_eos": True, "vllm_xargs": {"sleep": 0.05}}


class Place(pydantic.BaseModel):
    north: bool


class Trip(pydantic.BaseModel):
    start: Place  # a $ref
    by_rail: bool


TOOLS = [openai.pydantic_function_tool(Trip), {"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.copy(tiny.build("llama"), tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = f"{LIMITS} --dtype float32 --block-size 16 --served-model-name tiny small --log-interval 0.2"
    with serve(
        folder, *flags.split(), "--logits-processors", "tests.support.puppet:Puppet", api_key="key"
    ) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def complete(server, prompt="Hello", extra=None, **fields):
    fields = {"temperature": 0} | fields
    return server.client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **fields)


def chat(server, say=None, extra=None, **fields):
    extra = (extra or {}) | ({"vllm_xargs": {"say": say}} if say else {})
    fields = {"temperature": 0, "messages": HI, "max_completion_tokens": 300 if say else 12} | fields
    return server.client.chat.completions.create(model="tiny", extra_body=extra, **fields)


def test_completions_match_transformers(server, folder):
    prompts = [tiny.prompt(20), tiny.prompt(5, seed=1)]
    reply = complete(server, prompts, {"return_token_ids": True}, n=2, max_tokens=8)
    for index, choice in enumerate(reply.choices):
        expected = tiny.greedy(folder, prompts[index // 2], 8)
        assert (choice.index, choice.token_ids, choice.finish_reason) == (index, expected, "length")
        assert choice.text == bytes(expected).decode(errors="replace")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        25,
        32,
        57,
    )


def test_echo_scores_the_prompt_as_transformers_does(server, folder):
    ids = list("aé b".encode())
    expected = tiny.logits(folder, ids).log_softmax(-1)
    reply = complete(server, "aé b", echo=True, logprobs=2, max_tokens=0)
    choice, table = reply.choices[0], reply.choices[0].logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("aé b", "length", 0)
    assert table.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", " ", "b"]
    assert table.text_offset == [0, 1, 1, 2, 3]
    assert table.token_logprobs[0] is None and table.top_logprobs[0] is None
    for row, token, chosen, top in zip(expected, ids[1:], table.token_logprobs[1:], table.top_logprobs[1:]):  # noqa: B905
        assert chosen == pytest.approx(row[token].item(), abs=1e-3)
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)

    longer = complete(server, ids, {"prompt_logprobs": 0}, echo=True, logprobs=0, max_tokens=2).choices[0]
    assert longer.text.startswith("aé b") and longer.logprobs.text_offset[5] == 4
    assert longer.prompt_logprobs[1][str(ids[1])]["logprob"] == pytest.approx(
        table.token_logprobs[1], abs=1e-3
    )


def test_streams_join_up_to_the_whole_reply(server):
    fields = {"prompt": ["Hello", "Bye"], "n": 2, "seed": 3, "temperature": 1, "echo": True, "logprobs": 1}
    whole = complete(server, **fields)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(server, **fields, stream=True, stream_options=options)
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == whole.usage.completion_tokens
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens


def test_a_stream_splits_no_character_and_leaks_no_stop_string(server):
    say = "北京🙂 ST STOP and more"
    stream = chat(server, say, stream=True, stop=["STOP"], logprobs=True)
    first, *chunks, last = [chunk.choices[0] for chunk in stream]
    assert "".join(chunk.delta.content for chunk in chunks) == "北京🙂 ST "
    assert (first.delta.role, last.finish_reason) == ("assistant", "stop")
    sent = bytes(byte for chunk in chunks for entry in chunk.logprobs.content for byte in entry.bytes)
    assert sent.decode() == "北京🙂 ST STOP"


def test_chat_follows_the_template_and_reports_logprobs_and_cache_hits(server, folder):
    messages = [{"role": "user", "content": [{"type": "text", "text": "A question of some length, twice."}]}]
    variables = {"chat_template_kwargs": {"greeting": "Yo"}}
    ids = server.http.post("/tokenize", json={"messages": messages} | variables).json()["tokens"]
    text = server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert text == "Yo<|im_start|>user\nA question of some length, twice.<|im_end|>\n<|im_start|>assistant\n"
    first, second = (
        chat(server, None, variables, messages=messages, logprobs=True, top_logprobs=3) for _ in "12"
    )
    entries = first.choices[0].logprobs.content
    assert [entry.bytes[0] for entry in entries] == tiny.greedy(folder, ids, 12)
    expected = tiny.logits(folder, ids)[-1].log_softmax(-1).topk(3).values.tolist()
    assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(expected, abs=1e-3)
    hits = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)]
    assert hits == [0, (len(ids) - 1) // 16 * 16]


def test_sampling_fields_reach_the_engine(server):
    assert complete(server, logit_bias={"65": 100}, max_tokens=3).choices[0].text == "AAA"
    ends = {"logit_bias": {str(tiny.EOS): 100}, "max_tokens": 9}
    for extra, count in [({}, 1), ({"min_tokens": 4}, 5), ({"ignore_eos": True}, 9)]:
        assert complete(server, extra=extra, **ends).usage.completion_tokens == count
    assert (
        complete(server, extra={"top_k": 1}, temperature=2).choices[0].text
        == complete(server).choices[0].text
    )
    assert complete(server, [1] * 1000, max_tokens=None).usage.total_tokens == 1024


def test_reasoning_and_calls_whole_and_streamed(server):
    calls = '<tool_call>{"name": "Trip", "arguments": {"by_rail": true}}</tool_call>'
    say = f'<think>\nHm.\n</think>\n\nSure.\n{calls}\n<tool_call>{{"name": "now"}}</tool_call>'
    loose = [{"type": "function", "function": {"name": name}} for name in ("Trip", "now")]
    fields = {"model": "tiny", "messages": HI, "tools": loose, "extra_body": {"vllm_xargs": {"say": say}}}
    whole = server.client.chat.completions.create(**fields).choices[0]
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Hm.",
            "Sure.",
            "tool_calls",
        )
        found = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert found == [("Trip", {"by_rail": True}), ("now", {})]
        assert len({call.id for call in message.tool_calls}) == 2
    assert len(chat(server, say, tools=loose, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert calls in chat(server, say, tools=loose, tool_choice="none").choices[0].message.content
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "Booked"}
    assert (
        chat(server, "Done", messages=[*HI, whole.message, result], tools=loose).choices[0].message.content
        == "Done"
    )


def test_tool_choice_binds_a_random_model(server):
    fields = {"tools": TOOLS, "temperature": 2, "seed": 0, "n": 6, "max_completion_tokens": 900}
    fields["extra"] = {"enable_thinking": False}
    named = {"type": "function", "function": {"name": "Trip"}}
    for choice, parallel, names in [(named, False, {"Trip"}), ("required", True, {"Trip", "now"})]:
        choices = chat(server, tool_choice=choice, parallel_tool_calls=parallel, **fields).choices
        assert {(one.finish_reason, one.message.content) for one in choices} == {("tool_calls", None)}
        calls = [call.function for one in choices for call in one.message.tool_calls]
        assert {call.name for call in calls} == names and (len(calls) > 6) == parallel
        for call in calls:
            expected = Trip.model_validate_json(call.arguments).model_dump() if call.name == "Trip" else {}
            assert json.loads(call.arguments) == expected


def test_structured_output(server):
    reply = server.client.chat.completions.parse(
        model="tiny", messages=HI, response_format=Trip, seed=0, reasoning_effort="none"
    )
    assert reply.choices[0].message.content == reply.choices[0].message.parsed.model_dump_json()
    assert (
        chat(server, '{"a":1}', response_format={"type": "json_object"}).choices[0].message.content
        == '{"a":1}'
    )
    assert (
        chat(server, response_format={"type": "json_object"}, reasoning_effort="none")
        .choices[0]
        .message.content.startswith("{")
    )
    for wish, pattern in [({"regex": "[0-9]{3}"}, "[0-9]{3}"), ({"choice": ["yes", "no"]}, "yes|no")]:
        assert re.fullmatch(pattern, complete(server, extra={"structured_outputs": wish}).choices[0].text)


def test_a_typed_agent_thinks_and_then_calls_or_answers(server):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": Place.model_json_schema()}}
    fields = {"tools": TOOLS, "response_format": form}
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    message = chat(server, f"<think>Hm.</think>\n\n{call}", **fields).choices[0].message
    assert (message.reasoning, message.content, message.tool_calls[0].function.name) == ("Hm.", None, "now")
    answer = '{"north":true,"why":"<tool_call>"}'
    message = chat(server, f"<think>Hm.</think>\n\n{answer}", **fields).choices[0].message
    assert (message.reasoning, message.content, message.tool_calls) == ("Hm.", answer, None)


def test_a_grammar_that_finds_no_way_on_is_the_clients_fault(server):
    for lead in ("", "[0-9]{3}"):
        with pytest.raises(openai.BadRequestError, match="cannot go on"):
            complete(server, extra={"structured_outputs": {"regex": lead + "a?" * 5000}, "min_tokens": 9})


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
IMPOSSIBLE = {"type": "integer", "minimum": 2, "maximum": 1}
BAD_ANYWHERE = [
    ({"temperature": "1"}, "temperature"),
    ({"temperature": True}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": float("inf")}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"temprature": 1}, "did you mean temperature"),
    ({"top_p": -0.1}, "top_p"),
    ({"top_k": 1.5}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"seed": 2**70}, "seed"),
    ({"n": 0}, "n must"),
    ({"n": 7}, "limit of 6"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_completion_tokens": -1}, "max_tokens"),
    ({"max_tokens": 1024}, "maximum context length is 1024"),
    ({"max_tokens": 1, "min_tokens": 2}, "min_tokens"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"logit_bias": {"320": 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"1": float("nan")}}, "logit_bias"),
    ({"stop": [""]}, "stop"),
    ({"stop": [1]}, "stop.0"),
    ({"stop": "\ud800"}, "UTF-8"),
    ({"stop_token_ids": [320]}, "stop_token_ids"),
    ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ({"stream": "yes"}, "stream"),
    ({"stream": False, "stream_options": {"include_usage": True}}, "stream_options"),
    ({"stream_options": {"usage": True}}, "stream_options.usage"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search is not supported"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "json_schema"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": IMPOSSIBLE}}}, "minimum"),
    ({"structured_outputs": {"regex": "("}}, "regex"),
    ({"structured_outputs": {}}, "exactly one"),
    ({"structured_outputs": {"json": {"$ref": "#"}}}, "leads back to itself"),
    ({"structured_outputs": {"grammar": 'start: "a"'}}, "no grammar"),
    ({"vllm_xargs": {"dance": 1}}, "does not know dance"),
]
BAD_COMPLETIONS = [
    ({"prompt": None}, "prompt is required"),
    ({"prompt": 5}, "prompt"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": ["fine", ""]}, "empty"),
    ({"prompt": [1, "a"]}, "token ids"),
    ({"prompt": [True]}, "token ids"),
    ({"prompt": [[1], [320]]}, "out of range"),
    ({"prompt": [-1]}, "out of range"),
    ({"prompt": "a" * 1024}, "too long"),
    ({"prompt": "a" * 100_000}, "100000 characters"),
    ({"prompt": "\udfff"}, "UTF-8"),
    ({"logprobs": True}, "logprobs"),
    ({"logprobs": -1}, "logprobs"),
    ({"suffix": "end"}, "suffix"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages.0"),
    ({"messages": [{"role": "king", "content": "Hi"}]}, "role"),
    ({"messages": [{"role": ["user"], "content": "Hi"}]}, "role"),
    ({"messages": [{"role": "user", "content": 5}]}, "content"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only text"),
    ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "video"),
    ({"chat_template_kwargs": {"refuse": True}}, "no thanks"),
    ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
    ({"tools": [{"type": "function"}]}, "tools.0.function is required"),
    ({"tools": TOOLS * 2}, "same name"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not in tools"),
    (
        {
            "tools": [
                {
                    "type": "function",
                    "function": {"name": "f", "parameters": {"type": "thing"}, "strict": True},
                }
            ],
        },
        "parameters in tools",
    ),
]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


def test_bad_requests_are_refused_and_disturb_nobody(server):
    alone = complete(server, max_tokens=100).choices[0].text
    before = server.wait_until_idle()
    running = complete(server, max_tokens=100, stream=True, extra={"vllm_xargs": {"sleep": 0.02}})
    for path, good, cases in [
        ("/v1/completions", {"prompt": "Hi", "stream": True}, BAD_ANYWHERE + BAD_COMPLETIONS),
        ("/v1/chat/completions", {"messages": HI}, BAD_ANYWHERE + BAD_CHATS),
        ("/tokenize", {}, [({}, "either"), ({"prompt": 1}, "prompt"), ({"prompt": "\ud800"}, "UTF-8")]),
        ("/detokenize", {}, [({"tokens": ids}, "tokens") for ids in ([320], [-1], [2**70], ["a"], 1)]),
    ]:
        for fields, words in cases:
            assert words in refusal(server.http.post(path, content=json.dumps(good | fields))), fields
        for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000):
            assert "JSON" in refusal(server.http.post(path, content=body))
    assert "".join(chunk.choices[0].text for chunk in running) == alone
    assert server.wait_until_idle()["prompt_tokens_total"] - before["prompt_tokens_total"] == len("Hello")


def test_models_keys_and_limits(server):
    assert [model.id for model in server.client.models.list()] == ["tiny", "small"]
    assert server.client.models.retrieve("small").max_model_len == 1024
    with pytest.raises(openai.NotFoundError, match="tiny, small"):
        server.client.completions.create(model="large", prompt="Hi")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    anonymous = {"Authorization": ""}
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        assert "API key" in refusal(server.http.post(path, json={}, headers=anonymous), 401)
    assert all(server.http.get(path, headers=anonymous).is_success for path in ("/health", "/metrics"))
    assert "/v1/embeddings" in refusal(server.http.post("/v1/embeddings"), 404)
    assert "GET" in refusal(server.http.get("/v1/completions"), 405)
    for body in (b" " * 2**23, iter([b" " * 2**19] * 3)):  # with a length and without
        assert "--max-body-mib" in refusal(server.http.post("/v1/completions", content=body), 413)
    with complete(server, n=6, stream=True, extra=SLOW), pytest.raises(openai.RateLimitError, match="queue"):
        complete(server, n=3)
    server.wait_until_idle()
    assert server.http.post("/tokenize", content=b'\xef\xbb\xbf{"prompt": "Hi"}').json()["tokens"] == [
        72,
        105,
    ]


@contextmanager
def open_request(server, **fields):
    """A request whose client never reads, and hangs up at the end of the block."""
    body, address = json.dumps({"prompt": "Hi"} | SLOW | fields), urlsplit(server.url)
    head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer key"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_aborted_queued_or_running(server, stream):
    before = server.wait_until_idle()
    with open_request(server, n=4, stream=stream):
        wait_for(lambda: server.metrics()["num_requests_running"] == 4)
        with open_request(server, stream=stream):
            wait_for(lambda: server.metrics()["num_requests_waiting"] == 1)
        wait_for(lambda: server.metrics()["num_requests_waiting"] == 0)
        leaving = server.metrics()
    after = server.wait_until_idle()
    aborts = 'request_success_total{finished_reason="abort"}'
    assert leaving["num_requests_running"] == 4 and after[aborts] - before[aborts] == 5
    assert after["steps_total"] - leaving["steps_total"] < 20  # of 900


def test_non_finite_logits_fail_their_request_alone(server):
    alone = complete(server, max_tokens=30).choices[0].text
    with ThreadPoolExecutor() as pool:
        other = pool.submit(complete, server, max_tokens=30, extra={"vllm_xargs": {"sleep": 0.02}})
        with pytest.raises(openai.InternalServerError, match="finite"):
            complete(server, extra={"vllm_xargs": {"nan": 2}})
        with pytest.raises(openai.APIError, match="finite"):
            list(complete(server, extra={"vllm_xargs": {"nan": 2}}, stream=True))
        assert other.result().choices[0].text == alone


def test_metrics_and_the_status_line(server):
    before = server.wait_until_idle()
    for _ in range(2):
        complete(server, tiny.prompt(40, seed=7), max_tokens=5)
    after = server.wait_until_idle()
    expected = {
        "prompt_tokens_total": 80,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 10,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        'request_success_total{finished_reason="length"}': 2,
        "num_preemptions_total": 0,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    wait_for(lambda: re.search(r"output tokens/s, \d+ running", server.log))
