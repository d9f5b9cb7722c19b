"""What `serve` does around the server: it joins several nodes, and survives a full disk under its log."""

import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.support import tiny
from tests.support.serving import ROOT, has_ended, serve, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's devices")]

SMALL = ["--dtype", "float32", "--enforce-eager", "--num-blocks", "8", "--max-model-len", "64"]
SGLANG = "--tp 2 --nnodes 2 --dist-init-addr 127.0.0.1:{port} --node-rank "
VLLM = "-dp 2 --data-parallel-size-local 1 --data-parallel-address 127.0.0.1 --data-parallel-rpc-port {port}"
LINES = {
    "sglang": [SGLANG + "0", SGLANG + "1"],
    "vllm": [VLLM, VLLM + " --headless --data-parallel-start-rank 1"],
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


@pytest.mark.parametrize(("engine", "victim"), [("sglang", 0), ("vllm", 1)])
def test_two_nodes_give_one_ranks_tokens_and_end_together(engine, victim):
    model, prompt, port = tiny.build("qwen3_moe"), tiny.prompt(9), free_port()
    env = {"GLOO_SOCKET_IFNAME": "lo", "NANO_NPU_CLUSTER_KEY": "secret"}
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(serve(model, *SMALL, *line.format(port=port).split(), env=env, wait=False))
            for line in LINES[engine]
        ]
        body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 6}}
        reply = nodes[0].http.post("/generate", json=body)
        launchers = [psutil.Process(node.process.pid) for node in nodes]
        processes = [child for launcher in launchers for child in launcher.children(recursive=True)]
        for process in processes:
            stack.callback(kill, process)
        assert reply.json()["output_ids"] == tiny.greedy(model, prompt, 6)

        nodes[victim].process.kill()
        assert nodes[1 - victim].process.wait(60) == 1
        wait_for(lambda: all(map(has_ended, processes)))


def test_a_server_starts_although_its_log_is_on_a_full_disk():
    port = free_port()
    command = [sys.executable, ROOT / "serve.py", tiny.build("llama"), "--port", str(port), *SMALL]

    def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with open("/dev/full", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            wait_for(answers, 240)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
