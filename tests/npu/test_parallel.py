"""Several ranks on the real torch_npu. Each test starts a program, whose ranks have a null device each."""

import json
import os
import pickle
import subprocess
import sys

import pytest

from nano_npu import operators
from tests.support import tiny
from tests.support.rounding import assert_close
from tests.support.serving import ROOT, serve

A2 = "Ascend910B3"
A3 = "Ascend910_9382"

TWO_RANKS = """
import pickle, sys
from nano_npu import LLM
from nano_npu import SamplingParams

folder, prompts, options, output = pickle.load(sys.stdin.buffer)
options |= dict(device="npu", tp_size=2, num_blocks=8, max_model_len=256, graph_bs_decode=[2])
with LLM(folder, **options) as llm:
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=320)
    results = llm.generate(prompts, params) + llm.generate(prompts[:1], params)
    output.write_bytes(pickle.dumps((results, llm.stats())))
"""


@pytest.mark.parametrize(
    ("family", "options", "chip"),
    [
        ("qwen3_moe", {"dp_size": 2}, A2),
        ("deepseek_v3", {}, A2),
        pytest.param("qwen3_5_moe", {"enable_expert_parallel": True}, A2, marks=pytest.mark.slow),
        pytest.param(
            "qwen3_moe", {"dp_size": 2, "moe_dispatch": "mc2", "max_num_seqs": 4}, A3, marks=pytest.mark.slow
        ),
    ],
)
def test_two_ranks_with_values(family, options, chip, tmp_path):
    sizes = {"hidden_size": 1024} if chip == A3 else {}  # the least that its MC2 takes
    folder = tiny.build(family, real_heads=True, **sizes)
    prompts = [tiny.prompt(20), tiny.prompt(3, 1)]
    subprocess.run(
        [
            sys.executable,
            ROOT / "tests/null_device/run.py",
            "--values",
            "--",
            sys.executable,
            "-c",
            TWO_RANKS,
        ],
        input=pickle.dumps((folder, prompts, options, tmp_path / "results")),
        env=os.environ | {"NULL_NPU_COUNT": "2", "NULL_NPU_SOC": chip, "NANO_NPU_CHECK": "1"},
        check=True,
    )
    results, stats = pickle.loads((tmp_path / "results").read_bytes())
    assert stats["graph_replays"] >= 10
    for result in results:
        assert_close(folder, result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs)


def test_the_check_hands_the_fallback_ops_to_its_ranks(tmp_path):
    """Each rank logs a fallback on its first call, and only the ranks call MC2's operators."""
    flags = ["--device", "npu", "--tiny", "--tp-size", "2", "--only", "several devices"]
    flags += ["--output-json", tmp_path / "check.json", "--fallback-ops", *operators.MC2_OPERATORS]
    null_device = [sys.executable, ROOT / "tests/null_device/run.py", "--values", "--"]
    result = subprocess.run(
        [*null_device, sys.executable, ROOT / "bench.py", "check", *flags],
        env=os.environ | {"NULL_NPU_COUNT": "2"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for name in operators.MC2_OPERATORS:
        assert result.stderr.count(f"{name} runs as its definition") == 2


COUNT_COMMUNICATORS = """
import json, sys
from null_device import count_calls
from nano_npu import LLM, SamplingParams

options = dict(device="npu", load_format="dummy", max_model_len=256, max_num_seqs=4, graph_bs_decode=[2])
with count_calls() as start:
    llm = LLM(sys.argv[1], **options | json.loads(sys.argv[2]))
with llm, count_calls() as serving:
    llm.generate([[1] * 50, [2]], SamplingParams(max_tokens=3, ignore_eos=True, detokenize=False))
print(start["new_communicator"], serving["new_communicator"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "count"),
    [
        ("qwen3", {"tp_size": 2, "dp_size": 2}, 0),
        ("qwen3_moe", {"tp_size": 4, "dp_size": 2, "moe_dispatch": "mc2"}, 3),  # none for all-gather
    ],
)
def test_only_communicators_in_use_are_built_and_none_after_the_start(family, options, count, tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config(family, real_heads=True))
    command = [sys.executable, "-c", COUNT_COMMUNICATORS, tmp_path, json.dumps(options)]
    env = os.environ | {"NULL_NPU_COUNT": "4", "NULL_NPU_ZEROS": "1"}
    output = subprocess.check_output(command, env=env, text=True)
    assert output.split()[-2:] == [str(count), "0"]


@pytest.mark.parametrize("flags", [pytest.param("", marks=pytest.mark.slow), "--eagle3"])
def test_the_rehearsal_with_few_layers_and_ranks(flags):
    flags += " --layers 2 --ranks 2 --cann 9.0.0"
    subprocess.run([sys.executable, ROOT / "tests/tools/rehearsal.py", *flags.split()], check=True)


@pytest.mark.parametrize("num_layers", [3, pytest.param(48, marks=pytest.mark.slow)])
def test_the_launch_line_of_qwen3_vl_on_two_devices(num_layers, shared, tmp_path):
    folder = tiny.copy(shared / "models/Qwen3-VL-30B-A3B-Instruct", tmp_path / "model")
    config = tiny.read_config(folder)
    config["text_config"]["num_hidden_layers"] = num_layers
    tiny.write_json(folder / "config.json", config)
    flags = (
        "--tp-size 2 --device npu --attention-backend ascend --mm-attention-backend ascend_attn "
        "--trust-remote-code --load-format dummy"
    )
    env = {"NULL_NPU_COUNT": "2", "NULL_NPU_ZEROS": "1", "NANO_NPU_CHECK": "1"}
    with serve(folder, *flags.split(), env=env) as server:
        request = {"model": server.model, "prompt": [1, 2, 3], "max_tokens": 5}
        assert server.http.post("/v1/completions", json=request).json()["usage"]["completion_tokens"] == 5
        server.process.terminate()
        assert server.process.wait(60) == 0, server.log
