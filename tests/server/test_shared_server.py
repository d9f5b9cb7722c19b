"""A server that a team shares: several keys, a cache for each client, silent streams and profiles."""

import base64
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.serving import serve


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "new"


@pytest.fixture(scope="module")
def server(tmp_path_factory, profiles):
    folder = tiny.copy(tiny.build("qwen3_vl"), tmp_path_factory.mktemp("shared") / "model")
    flags = "--enforce-eager --max-model-len 512 --block-size 16 --max-num-seqs 2 --max-waiting 1"
    flags += " --max-logprobs -1 --max-images 1 --tool-call-format hermes --api-key alice-key bob-key"
    flags += f" --logits-processors tests.support.puppet:Puppet --profile-folder {profiles}"
    with serve(folder, *flags.split()) as server:
        folder.rename(folder.with_name("moved"))  # no test may need it any more
        server.http.headers["Authorization"] = "Bearer alice-key"
        yield server
        assert "-key" not in server.log


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


ROUTES = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": chat,
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/messages": chat,
    "/generate": lambda text: {"text": text, "sampling_params": {"max_new_tokens": 1}},
}


@pytest.mark.parametrize("path", ROUTES)
def test_only_clients_with_the_same_key_and_salt_share_the_cache(server, path):
    def hits(headers, fields):
        before = server.metrics()["prefix_cache_hits_total"]
        reply = server.http.post(path, json=ROUTES[path](path * 8) | fields, headers=headers)
        assert reply.status_code == 200, reply.text
        return server.metrics()["prefix_cache_hits_total"] > before

    server.http.post("/flush_cache").raise_for_status()
    clients = [
        ({}, {}),
        ({"Authorization": "Bearer bob-key"}, {}),
        ({"x-api-key": "a user behind a gateway"}, {}),
        ({}, {"cache_salt": "ab"}),
        ({}, {"extra_key": "ab"}),
        ({}, {"cache_salt": "a", "extra_key": "b"}),
    ]
    assert not any(hits(*client) for client in clients)
    assert all(hits(*client) for client in clients)
    assert hits({"Authorization": "", "x-api-key": "bob-key"}, {})


def test_each_prompt_of_a_batch_has_its_own_salt(server):
    def cached(salts):
        body = ROUTES["/generate"](["a batch " * 5] * 2) | {"extra_key": salts}
        return [one["meta_info"]["cached_tokens"] for one in server.http.post("/generate", json=body).json()]

    assert [cached(["a", "b"]), cached(["c", "a"])] == [[0, 0], [0, 32]]


def test_a_wrong_key_is_rejected_in_either_header(server):
    for headers in ({"Authorization": "Bearer eve-key"}, {"Authorization": "", "x-api-key": "eve-key"}):
        reply = server.http.get("/v1/models", headers=headers)
        assert reply.status_code == 401 and "-key" not in reply.text


def test_images_and_grammars_need_no_file_of_the_model(server):
    picture = io.BytesIO()
    tiny.image().save(picture, "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    image = {"type": "image_url", "image_url": {"url": url}}
    fields = {"structured_outputs": {"choice": ["cat"]}, "max_tokens": 8, "min_tokens": 1}
    reply = server.http.post("/v1/chat/completions", json=chat([image], **fields))
    assert reply.json()["choices"][0]["message"]["content"] == "cat"
    assert "max_images" in server.http.post("/v1/chat/completions", json=chat([image, image])).text


def test_a_bad_prompt_among_many_is_named(server):
    def error(prompts):
        return server.http.post("/v1/completions", json={"prompt": prompts}).json()["error"]

    too_long = error(["a", "b", "c" * 600])
    assert too_long["message"].startswith("prompt 2: ") and too_long["code"] == "context_length_exceeded"
    assert error([[1], [10**6], [2]])["message"].startswith("prompt 1: ")


def test_any_number_of_logprobs(server):
    reply = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "logprobs": 100})
    assert len(reply.json()["choices"][0]["logprobs"]["top_logprobs"][0]) >= 100


def test_running_sequences_do_not_count_as_waiting(server):
    slow = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "vllm_xargs": {"sleep": 0.1}}
    with server.http.stream("POST", "/v1/completions", json=slow | {"n": 3, "stream": True}) as reply:
        assert reply.status_code == 200
        assert server.http.post("/v1/completions", json=slow).status_code == 429
    server.wait_until_idle()


@pytest.mark.slow
def test_a_stream_is_kept_alive_during_a_long_step_and_behind_it(server):
    def lines(seconds):
        body = {"prompt": "a", "max_tokens": 1, "stream": True, "vllm_xargs": {"sleep": seconds}}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            yield
            yield [line for line in reply.iter_lines() if line]

    in_the_step = lines(13)
    next(in_the_step)
    time.sleep(0.2)
    with ThreadPoolExecutor() as pool:
        behind = pool.submit(list, lines(0))
        for first, *_, last in (next(in_the_step), behind.result()[-1]):
            assert (first, last) == (": keep-alive", "data: [DONE]")


@pytest.mark.slow
def test_a_stream_is_kept_alive_while_its_tool_call_is_held_back(server):
    call = "<tool_call>" + json.dumps({"name": "write", "arguments": {"text": "a" * 40}}) + "</tool_call>"
    body = {"input": "Hi", "tools": [{"type": "function", "name": "write"}], "stream": True}
    text = server.http.post("/v1/responses", json=body | {"vllm_xargs": {"say": call, "sleep": 0.1}}).text
    assert text[: text.index("a" * 40)].count("event: response.in_progress") > 1  # its keep-alive event


def test_a_profile(server, profiles):
    assert server.http.post("/stop_profile").status_code == 400
    assert [server.http.post("/start_profile").status_code for _ in range(2)] == [200, 400]
    server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
    assert server.http.post("/stop_profile").status_code == 200
    (trace,) = profiles.iterdir()
    assert any(event["name"].startswith("aten::") for event in json.loads(trace.read_text())["traceEvents"])

    assert "Traceback" not in server.log
    trace.unlink()
    profiles.rmdir()
    profiles.touch()  # a file where the folder should be
    reply = server.http.post("/start_profile")
    assert reply.is_error and str(profiles) in reply.text


@pytest.mark.slow
def test_every_rank_writes_a_profile(tmp_path):
    with serve(
        tiny.build("llama"), "--enforce-eager", "--tp-size", 2, "--profile-folder", tmp_path
    ) as server:
        server.http.post("/start_profile").raise_for_status()
        server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
        server.http.post("/stop_profile").raise_for_status()
    assert len(list(tmp_path.iterdir())) == 2
