"""Servers that start, stop and fail, and those that need a model or flags of their own."""

import base64
import io
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests.support import tiny
from tests.support.serving import has_ended, serve, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of /v1/completions

PUPPET = ("--logits-processors", "tests.support.puppet:Puppet", "--max-model-len", 1024, "--max-num-seqs", 4)


def complete(server, max_tokens=900, stream=False, **wish):
    extra = {"ignore_eos": True, "vllm_xargs": {"sleep": 0.05} | wish}
    return server.client.completions.create(
        model=server.model, prompt=[1, 2], max_tokens=max_tokens, stream=stream, extra_body=extra
    )


def children(server):
    return psutil.Process(server.process.pid).children(recursive=True)


@pytest.mark.parametrize("target", ["engine", pytest.param("http", marks=pytest.mark.slow)])
def test_sigterm_drains_and_exits(tmp_path, target):
    tiny.write_json(tmp_path / "config.json", tiny.config("llama"))  # which is enough to serve token ids
    with serve(tmp_path, *PUPPET, "--load-format", "dummy", "--drain-timeout", 4) as server:
        with pytest.raises(openai.BadRequestError, match="needs a tokenizer"):
            server.client.completions.create(model=server.model, prompt="Hi")
        others = children(server)
        short, endless = complete(server, 15, stream=True), complete(server, stream=True)
        (server.process if target == "engine" else server.http_process).terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(endless)
        assert server.process.wait(30) == 0
        assert all(map(has_ended, others)) and "Traceback" not in server.log


@pytest.mark.parametrize("fault", ["hang", "dead rank"])
def test_a_broken_engine_fails_open_requests_and_ends_every_process(fault):
    flags = {"hang": ("--step-timeout", 5), "dead rank": ("--tp-size", 2)}[fault]
    with serve(tiny.build("llama"), *PUPPET, *flags) as server, ThreadPoolExecutor() as pool:
        others = children(server)
        whole, stream = pool.submit(complete, server), complete(server, stream=True)
        wait_for(lambda: server.metrics()["num_requests_running"] == 2)
        if fault == "dead rank":
            next(child for child in others if "nano_npu.server" not in child.cmdline()).kill()
        else:
            pool.submit(complete, server, sleep=600)
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="the engine has stopped"):
            whole.result()
        with pytest.raises(httpx.HTTPError):
            server.http.get("/health").raise_for_status()
        assert server.process.wait(30) != 0
        wait_for(lambda: all(map(has_ended, others)), 30)


def test_a_suspended_engine_fails_open_requests_and_is_killed():
    with serve(tiny.build("llama"), *PUPPET, "--enforce-eager", "--step-timeout", 2) as server:
        http_process = server.http_process
        stream = complete(server, stream=True)
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(stream)
        assert server.process.wait(30) == -signal.SIGKILL
        wait_for(lambda: has_ended(http_process), 30)
        assert "the engine hung" in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "num_signals", "words"),
    [
        (("--step-timeout", 2), 0, "the HTTP process hung"),
        (("--drain-timeout", 1), 1, "the HTTP process ended with status -9"),
        (("--drain-timeout", 600), 2, "the HTTP process ended with status -9"),
    ],
)
def test_a_suspended_http_process_is_killed(flags, num_signals, words):
    with serve(tiny.build("llama"), "--enforce-eager", *flags) as server:
        http_process = server.http_process
        http_process.suspend()
        for _ in range(num_signals):
            server.process.terminate()
            time.sleep(3)  # so that the next is no echo
        assert server.process.wait(60) == 1
        assert has_ended(http_process) and words in server.log


def test_start_up_failures_are_one_line(tmp_path):
    broken = tiny.copy(tiny.build("llama"), tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for model, flags, words in [
            (tmp_path / "missing", (), "does not exist"),
            (broken, (), "tokenizer.json is not valid JSON"),
            (tiny.build("llama"), ("--port", taken.getsockname()[1]), "choose another --host or --port"),
        ]:
            with serve(model, *flags, wait=False) as server:
                assert server.process.wait(120) == 1
                assert words in server.log and server.log.count("\n") == 1, server.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--tool-call-format", "hermez"), "tool_call_format must be one of"),
        (("--chat-template", "{% for message in messages %}"), "the chat template is broken at line 1"),
    ],
)
def test_a_bad_chat_flag_is_refused_before_the_weights_load(tmp_path, flags, words):
    folder = tiny.copy(tiny.build("llama"), tmp_path / "model")
    for path in folder.glob("*.safetensors"):  # so that loading them would give another error
        path.unlink()
    with serve(folder, *flags, wait=False) as server:
        assert server.process.wait(120) == 1
        assert words in server.log and server.log.count("\n") == 1, server.log


def test_the_http_process_never_loads_torch():
    check = "import sys, nano_npu.server.http_process, nano_npu.text.images; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_images_and_then_ctrl_c(tmp_path):
    def ask(url, copies=1):
        content = [{"type": "image_url", "image_url": {"url": url}}] * copies + [
            {"type": "text", "text": "What?"}
        ]
        extra = {"return_token_ids": True}
        return server.client.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": content}],
            max_tokens=6,
            temperature=0,
            extra_body=extra,
        )

    folder, file = tiny.build("qwen3_vl"), io.BytesIO()
    tiny.image().save(file, "PNG")
    (tmp_path / "local.png").write_bytes(file.getvalue())
    flags = ("--dtype", "float32", "--max-num-seqs", 2, "--max-image-tokens", 64, "--max-model-len", 256)
    with serve(folder, *flags) as server:
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        reply = ask(url)
        assert reply.choices[0].token_ids == tiny.greedy(folder, reply.prompt_token_ids, 6, [tiny.image()])
        for bad, words in [
            (url[:200], "corrupt"),
            ("data:video/mp4;base64,AAAA", "video"),
            (str(tmp_path / "local.png"), "never a local file"),
            ((tmp_path / "local.png").as_uri(), "never a local file"),
            (f"{server.url}/health", "allowed.media.domains"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                ask(bad)
        with pytest.raises(openai.BadRequestError, match="tokens with its images") as too_long:
            ask(url, copies=40)
        assert too_long.value.code == "context_length_exceeded"

        for process in [*children(server), server.process]:  # as Ctrl-C in a terminal does
            process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0 and "Traceback" not in server.log


def test_a_real_model_with_drafts(smollm):
    flags = ("--speculative-config", '{"method": "ngram"}', "--max-num-seqs", 2, "--max-model-len", 512)
    with serve(smollm, *flags) as server:
        client, model = server.client, server.model
        question = {
            "model": model,
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
        }
        reply = client.chat.completions.create(**question, temperature=0, max_tokens=20)
        assert "Paris" in reply.choices[0].message.content

        tools = [{"type": "function", "function": {"name": "look_up"}}]
        with pytest.raises(openai.BadRequestError, match="no known format"):
            client.chat.completions.create(**question, tools=tools)
        forced = client.chat.completions.create(**question, tools=tools, tool_choice="required")
        assert forced.choices[0].message.tool_calls[0].function.name == "look_up"

        prompt = "one two three four five six " * 4 + "one two"
        chunks = client.completions.create(
            model=model, prompt=prompt, temperature=0, stop=" five", stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == " three four"
        metrics = server.wait_until_idle()
        assert (
            0
            < metrics["spec_decode_num_accepted_tokens_total"]
            <= metrics["spec_decode_num_draft_tokens_total"]
        )
