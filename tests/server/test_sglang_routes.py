"""SGLang's routes against `/v1/completions`, and the options that a browser or a base model needs."""

import json

import pytest

from tests.support import tiny
from tests.support.serving import serve, wait_for

ORIGIN = "http://page.test"
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    flags = "--context-length 1024 --max-running-requests 4 --page-size 16 --dtype float --disable-cuda-graph"
    flags += f" --served-model-name tiny --allowed-origins {ORIGIN}"
    flags += " --chat-template <{{messages[0].content}}> --logits-processors tests.support.puppet:Puppet"
    with serve(tiny.build("llama"), *flags.split(), api_key="key") as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def generate(server, sampling=None, **fields):
    reply = server.http.post("/generate", json={"sampling_params": GREEDY | (sampling or {}), **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    return server.http.post("/v1/completions", json=body | fields).json()["choices"][0]


def test_it_gives_the_tokens_of_a_completion(server):
    ids = tiny.prompt(20)
    assert generate(server, input_ids=ids)["output_ids"] == tiny.greedy(tiny.build("llama"), ids, 8)

    expected = complete(server, "Hello", temperature=1.0, seed=3)
    reply = generate(server, {"temperature": 1.0, "sampling_seed": 3}, text="Hello", rid="mine")
    assert (reply["text"], reply["output_ids"]) == (expected["text"], expected["token_ids"])
    assert reply["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 8},
        "prompt_tokens": len(expected["prompt_token_ids"]),
        "completion_tokens": 8,
        "cached_tokens": 0,
    }


def test_a_batch_gives_a_list(server):
    replies = generate(server, {"n": 2}, text=["a", "bc"])
    expected = [complete(server, text)["token_ids"] for text in ("a", "a", "bc", "bc")]
    assert [reply["output_ids"] for reply in replies] == expected


def logprob_shapes(reply):
    return {name: list(map(len, rows)) for name, rows in reply["meta_info"].items() if "logprobs" in name}


def test_each_prompt_of_a_batch_may_have_its_own_values(server):
    may_end = GREEDY | {"ignore_eos": False}
    lists = {
        "text": ["a", "bc", "def", "g"],
        "sampling_params": [
            GREEDY | {"temperature": 1.0, "sampling_seed": 5},
            may_end | {"regex": "xy"},
            may_end | {"regex": "z"},
            {"max_new_tokens": 0},
        ],
        "rid": ["first", "second", "third", "fourth"],
        "return_logprob": [False, True, True, False],
        "logprob_start_len": [0, -1, 1, 0],
        "top_logprobs_num": [0, 2, 0, 0],
    }
    for index, reply in enumerate(generate(server, **lists)):
        alone = generate(server, **{name: values[index] for name, values in lists.items()})
        assert (reply["index"], reply["output_ids"]) == (index, alone["output_ids"])
        assert reply["meta_info"]["id"] == lists["rid"][index]
        assert logprob_shapes(reply) == logprob_shapes(alone)


def test_a_batch_that_the_engine_rejects_in_part_leaves_nothing_running(server):
    endless = {"max_new_tokens": 900, "ignore_eos": True, "extra_args": {"sleep": 0.5}}
    body = {"text": ["a", "b"], "sampling_params": [endless, {"extra_args": {"fly": 1}}]}
    assert server.http.post("/generate", json=body).status_code == 400
    server.wait_until_idle()


def test_null_max_new_tokens_is_no_limit(server):
    reply = generate(server, {"max_new_tokens": None}, input_ids=[1] * 880)
    assert len(reply["output_ids"]) == 1024 - 880


def test_each_event_holds_all_so_far(server):
    body = {"text": "Hi", "rid": "r", "sampling_params": GREEDY | {"extra_args": {"sleep": 0.02}}}
    *lines, done = server.http.post("/generate", json=body | {"stream": True}).text.strip().split("\n\n")
    *earlier, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert done == "data: [DONE]" and earlier
    assert last == server.http.post("/generate", json=body).json()
    for event in earlier:
        assert last["text"].startswith(event["text"]) and event["meta_info"]["finish_reason"] is None


def test_stops_and_grammars(server):
    say = {"extra_args": {"say": "one, two"}, "stop": [","]}
    reply = generate(server, say, text="Hi")
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == ("one", {"type": "stop", "matched": ","})
    assert generate(server, say | {"no_stop_trim": True}, text="Hi")["text"] == "one,"
    assert generate(server, {"regex": "ab", "ignore_eos": False}, text="Hi")["text"] == "ab"
    assert generate(server, {"json_schema": '{"const": 7}', "ignore_eos": False}, text="Hi")["text"] == "7"


def test_logprobs_are_those_of_a_completion(server):
    ids = tiny.prompt(6)
    expected = complete(server, ids, echo=True, logprobs=2)["logprobs"]["token_logprobs"]
    info = generate(server, input_ids=ids, return_logprob=True, logprob_start_len=2, top_logprobs_num=2)
    info = info["meta_info"]
    entries = info["input_token_logprobs"] + info["output_token_logprobs"]
    assert [logprob for logprob, _, _ in entries] == pytest.approx([None, *expected[3:]], abs=1e-4)
    assert info["input_top_logprobs"][0] is None  # as in SGLang, whose `select` skips that position
    assert [token for _, token, _ in info["input_token_logprobs"]] == ids[2:]
    assert [best for best, _ in info["output_top_logprobs"]] == info["output_token_logprobs"]

    scored = generate(server, {"max_new_tokens": 0}, input_ids=ids, return_logprob=True, logprob_start_len=0)
    assert (scored["text"], scored["output_ids"], scored["meta_info"]["completion_tokens"]) == ("", [], 0)
    assert scored["meta_info"]["input_token_logprobs"][0] == [None, ids[0], None]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "either text or input_ids"),
        ({"text": []}, "at least one prompt"),
        ({"input_ids": []}, "empty"),
        ({"input_ids": [[1], 2]}, "token ids"),
        ({"text": ["a", "b"], "rid": ["x"]}, "rid has 1 values for 2 prompts"),
        ({"text": ["a", "b"], "sampling_params": [{"n": 2}, {}]}, "n must be the same"),
        ({"text": ["a", "b" * 2000]}, "prompt 1: the prompt is too long"),
        ({"text": "a", "image_data": [None]}, "image_data must be"),
        ({"text": "a", "sampling_params": {"beam_width": 2}}, "beam_width is not supported"),
        ({"text": "a", "max_thinking_tokens": 2}, "max_thinking_tokens is not supported"),
        ({"text": "a", "sampling_params": {"cache_salt": "x"}}, "beside sampling_params"),
        ({"text": "a", "lora_path": "x"}, "lora_path is not supported"),
        ({"text": "a", "temperature": 0}, "put it in sampling_params"),
        ({"text": "a", "image_data": "AAAA"}, "image"),
        ({"text": "a", "return_logprob": True, "top_logprobs_num": 99}, "top logprobs"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -1}}, "max_new_tokens must be"),
        ({"text": "a", "sampling_params": {"max_new_tokens": 2000}}, "too long"),
        ({"text": "a", "sampling_params": {"json_schema": "{"}}, "not valid JSON"),
        ({"text": "a", "sampling_params": {"ebnf": "x"}}, "ebnf is not supported"),
    ],
)
def test_bad_requests(server, body, words):
    reply = server.http.post("/generate", json=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_batch_with_an_empty_list_of_images(server):
    assert len(generate(server, text=["a", "b"], image_data=[])) == 2


def test_flushing_forgets_prefixes_when_idle(server):
    def cached_tokens():
        return generate(server, input_ids=tiny.prompt(40, seed=5))["meta_info"]["cached_tokens"]

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    assert server.http.head("/flush_cache").status_code == 405
    slow = {"max_new_tokens": 900, "ignore_eos": True, "extra_args": {"sleep": 0.05}}
    with server.http.stream("POST", "/generate", json={"text": "a", "sampling_params": slow, "stream": True}):
        assert server.http.post("/flush_cache").status_code == 400
    assert cached_tokens() == 32
    wait_for(lambda: server.http.post("/flush_cache").is_success)
    assert cached_tokens() == 0


def test_information(server):
    assert server.http.post("/start_profile").status_code == 404  # no folder was named
    assert server.http.get("/get_model_info").json()["model_path"] == server.model
    info = server.http.get("/get_server_info").json()
    assert info == server.http.get("/server_info").json()
    assert (info["context_length"], info["page_size"], len(info["internal_states"])) == (1024, 16, 1)


def test_all_need_the_key(server):
    anonymous = {"Authorization": ""}
    for path in ("/get_model_info", "/model_info", "/get_server_info", "/server_info", "/flush_cache"):
        assert server.http.get(path, headers=anonymous).status_code == 401
    assert server.http.post("/generate", json={"text": "a"}, headers=anonymous).status_code == 401


def test_every_metric_names_the_model(server):
    samples = [line for line in server.http.get("/metrics").text.splitlines() if not line.startswith("#")]
    assert samples and all('model_name="tiny"' in sample for sample in samples)


def test_only_allowed_origins_pass_a_browsers_check(server):
    def preflight(origin):
        headers = {"Origin": origin, "Authorization": "", "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization, content-type"
        return server.http.options("/v1/completions", headers=headers)

    assert preflight(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in preflight("http://other.test").headers
    refusal = server.http.post("/generate", json={}, headers={"Origin": ORIGIN})
    assert refusal.headers["access-control-allow-origin"] == ORIGIN
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        assert server.http.post("/generate", json={"text": "a"}, headers=headers).status_code == 403
        assert server.http.get("/flush_cache", headers=headers).status_code == 403


def test_the_given_chat_template_is_used(server):
    reply = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]})
    assert reply.json()["tokens"] == [*b"<Hi>"]
