"""The life of ranks: how they start, what they bind, and how a failure of one ends them all."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import torch
import torch.distributed as dist

from nano_npu import LogitsProcessor
from nano_npu.workers import channel
from tests.support import inside, judge, tiny
from tests.support.forking import forked_ranks  # noqa: F401
from tests.support.serving import ROOT, wait_for

PROMPTS = [tiny.prompt(9), tiny.prompt(3, 1)]

# It has no main guard. Each line of its input asks for one more answer.
SCRIPT = f"""
import json, sys
from nano_npu import LLM
from nano_npu import SamplingParams

options = dict(dtype="float32", max_model_len=64, num_blocks=4, graph_bs_decode=[2])
llm = LLM(sys.argv[1], **options | json.loads(sys.argv[2]))
while True:
    results = llm.generate({PROMPTS}, SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
    print([result.outputs[0].token_ids for result in results], flush=True)
    if not sys.stdin.readline():
        break
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def other_ranks(llm):
    return [psutil.Process(process.pid) for process in inside.executor(llm).processes]


def expected_tokens():
    return [tiny.greedy(tiny.build("qwen3_moe"), prompt, 6) for prompt in PROMPTS]


@contextmanager
def script(folder, launcher=(), **options):
    (path := folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, *launcher, path, tiny.build("qwen3_moe"), json.dumps(options)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    if "--nnodes" in launcher:
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NANO_NPU_CLUSTER_KEY": "secret"}
    with subprocess.Popen(list(map(str, command)), text=True, env=env, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def answer(process):
    return json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))


def test_two_engines_on_one_host_keep_to_loopback_and_no_rank_outlives_its_first(tmp_path):
    with judge.engine(tiny.build("qwen3_moe"), tp_size=2) as llm, script(tmp_path, tp_size=2) as process:
        assert answer(process) == expected_tokens()
        assert [
            result.outputs[0].token_ids for result in judge.generate(llm, PROMPTS, 6)
        ] == expected_tokens()
        first = psutil.Process(process.pid)
        (second,) = first.children()
        addresses = {own.laddr.ip for rank in (first, second) for own in rank.net_connections()}
        assert addresses and addresses <= {"127.0.0.1", "::1"}

        second.send_signal(signal.SIGINT)
        print(file=process.stdin, flush=True)
        assert answer(process) == expected_tokens()
        process.kill()
        wait_for(lambda: has_ended(second), 30)


def test_a_death_while_idle_ends_the_program(tmp_path):
    with script(tmp_path, tp_size=2, dp_size=2) as process:
        answer(process)
        psutil.Process(process.pid).children()[0].kill()
        assert process.wait(30) == 1
        assert "rank 1 died (Killed" in process.stderr.read()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("fault", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_torchrun_nodes(fault, tmp_path):
    port = free_port()
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank"
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(script(tmp_path, [*torchrun.split(), node], tp_size=2, dp_size=2))
            for node in range(2)
        )
        assert answer(first) == expected_tokens()
        if fault:
            psutil.Process(second.pid).children()[0].kill()
        else:
            first.stdin.close()
        assert [node.wait(30 if fault else 120) != 0 for node in (first, second)] == [fault, fault]
        assert not second.stdout.read()


@pytest.mark.slow
def test_torchrun_on_one_node_needs_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
    with script(tmp_path, [*torchrun.split(), free_port()], tp_size=2) as process:
        assert answer(process) == expected_tokens()


def test_several_nodes_need_a_key(monkeypatch):
    monkeypatch.delenv("NANO_NPU_CLUSTER_KEY", raising=False)
    for name, value in {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="set NANO_NPU_CLUSTER_KEY"):
        judge.engine(tiny.build("qwen3_moe"), tp_size=2)


def test_only_a_rank_with_the_key_joins_and_the_store_has_no_key(tmp_path, monkeypatch):
    monkeypatch.delenv("NANO_NPU_CLUSTER_KEY", raising=False)
    monkeypatch.setenv("GROUP_WORLD_SIZE", "1")
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "0/error.json"))
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(channel.accept_ranks, store, 1)
        address = "127.0.0.1", int(store.get("port"))
        with socket.create_connection(address), socket.create_connection(address) as probe:
            probe.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
            with monkeypatch.context() as other_node, pytest.raises(ValueError, match="differs"):
                other_node.setenv("NANO_NPU_CLUSTER_KEY", "another")
                channel.reach_first_rank(store, 1)
            channel.reach_first_rank(store, 1).send("hello")
            assert [rank.recv() for rank in accepted.result(30)] == ["hello"]
    assert store.num_keys() == 1


def test_torchrun_must_agree_with_tp_size(monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=r"torchrun started 4 processes .* but tp_size=2"):
        judge.engine(tiny.build("qwen3_moe"), tp_size=2)


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("kill", {"tp_size": 4}, r"rank 3 died \(Killed"),
        ("suspend", {"tp_size": 2}, "a step hung for step_timeout=2 s"),
    ],
)
def test_the_caller_is_told_of_a_death_or_a_hang(fault, options, message):
    with judge.engine(tiny.build("qwen3_moe"), graph_mode="none", **options) as llm:
        ranks = other_ranks(llm)
        inside.executor(llm).watchdog.timeout = 2 if fault == "suspend" else 600
        getattr(ranks[-1], fault)()
        for _ in range(2):
            with pytest.raises(RuntimeError, match=message):
                judge.generate(llm, PROMPTS, 4)
        assert all(map(has_ended, ranks)) and not dist.is_initialized()


def test_an_idle_engine_has_no_deadline():
    with judge.engine(tiny.build("qwen3_moe"), graph_mode="none") as llm:
        judge.generate(llm, PROMPTS, 1)
        inside.executor(llm).watchdog.timeout = 0.25
        time.sleep(1.5)
        inside.executor(llm).watchdog.timeout = 600
        assert judge.generate(llm, PROMPTS, 1)[0].outputs[0].token_ids


def test_another_ranks_error_at_start_is_the_users_error_and_leaves_nothing_behind(tmp_path, capfd):
    folder = tiny.copy(tiny.build("qwen3_moe"), tmp_path)
    weights, name = tiny.read_weights(folder), "model.layers.1.mlp.experts.7.up_proj.weight"  # rank 1's alone
    tiny.write_weights(folder, {key: tensor for key, tensor in weights.items() if key != name})
    before = dict(os.environ), torch.get_num_threads()
    with pytest.raises(ValueError, match=f"the tensor {name} is missing"):
        judge.engine(folder, tp_size=2, enable_expert_parallel=True)
    with pytest.raises(ValueError, match="does not fit"):  # every rank finds this out together
        judge.engine(tiny.build("qwen3_moe"), tp_size=2, num_blocks=1)
    assert (dict(os.environ), torch.get_num_threads()) == before and not dist.is_initialized()
    assert "Traceback" not in capfd.readouterr().err


def test_what_cannot_reach_the_other_ranks_is_refused_and_harms_nothing():
    class Local(LogitsProcessor):
        pass

    folder = tiny.build("qwen3_moe")
    with pytest.raises(ValueError, match=r"cannot import the logits processor .*Local"):
        judge.engine(folder, tp_size=2, logits_processors=[Local])
    with judge.engine(folder, tp_size=2, logits_processors=["tests.support.puppet:Puppet"]) as llm:
        with pytest.raises(ValueError, match="extra_args cannot be sent"):
            judge.generate(llm, PROMPTS, 2, extra_args={"say": lambda: "hi"})
        with pytest.raises(ValueError, match="one engine of several ranks at a time"):
            judge.engine(folder, tp_size=2)
        assert judge.generate(llm, PROMPTS, 2, extra_args={"say": "hi"})[0].outputs[0].text == "hi"
        ranks, processes = other_ranks(llm), inside.executor(llm).processes
    assert all(map(has_ended, ranks)) and [process.wait() for process in processes] == [0]


def rank_plus(worker, number):
    return worker.rank + number


def fail_on_rank_1(worker, error_type):
    if worker.rank == 1:
        raise error_type("only here")


def test_on_every_rank_returns_each_result_and_survives_one_ranks_error():
    with judge.engine(tiny.build("qwen3_moe"), tp_size=2, graph_mode="none") as llm:
        on_every_rank = llm.engine.on_every_rank
        assert on_every_rank(rank_plus, 10) == [10, 11]
        with pytest.raises(ValueError, match=r"^only here$"):
            on_every_rank(fail_on_rank_1, ValueError)
        with pytest.raises(RuntimeError, match="rank 1 failed with OSError: only here"):
            on_every_rank(fail_on_rank_1, OSError)
        assert on_every_rank(rank_plus, 20) == [20, 21]
        results = judge.generate(llm, PROMPTS, 6)
        assert [result.outputs[0].token_ids for result in results] == expected_tokens()
