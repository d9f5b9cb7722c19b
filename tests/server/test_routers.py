"""Two replicas behind the real routers. A router that is not installed is skipped."""

import importlib.util
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.support import tiny
from tests.support.serving import serve, wait_for

pytestmark = pytest.mark.slow

ROUTERS = [
    pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(name), reason="not installed"))
    for name in ("sglang_router", "vllm_router")
]
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def replicas():
    flags = ("--enforce-eager", "--max-model-len", 512, "--block-size", 16, "--served-model-name", "tiny")
    with serve(tiny.build("llama"), *flags) as first, serve(tiny.build("llama"), *flags) as second:
        yield [first, second]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module", params=ROUTERS)
def router(request, replicas):
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    command = [sys.executable, "-m", f"{request.param}.launch_router", *flags.split()]
    command += ["--policy", "round_robin", "--worker-urls", *(replica.url for replica in replicas)]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.kill)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False))
        before = num_served(replicas)

        def reaches_both():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                http.post("/v1/chat/completions", json=CHAT)
            return all(now > earlier for now, earlier in zip(num_served(replicas), before, strict=True))

        wait_for(reaches_both)
        yield http


def num_served(replicas):
    return [replica.metrics()["generation_tokens_total"] for replica in replicas]


def test_a_router_gives_the_replies_of_a_replica(router, replicas):
    expected = replicas[0].http.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"]
    for _ in replicas:
        assert router.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"] == expected
    stream = router.post("/v1/completions", json={"model": "tiny", "prompt": "Hi", "stream": True})
    assert stream.text.rstrip().endswith("data: [DONE]")


def test_each_key_keeps_its_own_cache_behind_a_router(router, replicas):
    body = CHAT | {"messages": [{"role": "user", "content": "A secret. " * 5}]}
    for replica in replicas:
        replica.wait_until_idle()
        replica.http.post("/flush_cache").raise_for_status()

    def hits(key):
        reply = router.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [hits(key) for key in "aabbaa"] == [False] * 4 + [True] * 2
