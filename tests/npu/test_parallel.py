"""Several ranks on the real torch_npu. Each test starts a program, whose ranks have a null device each."""

import os
import pickle
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.rounding import assert_close
from tests.support.serving import ROOT, serve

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
    ("family", "options"),
    [
        ("qwen3_moe", {"dp_size": 2}),
        ("deepseek_v3", {}),
        pytest.param("qwen3_5_moe", {"enable_expert_parallel": True}, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_with_values(family, options, tmp_path):
    folder, prompts = tiny.build(family, real_heads=True), [tiny.prompt(20), tiny.prompt(3, 1)]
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
        env=os.environ | {"NULL_NPU_COUNT": "2", "NANO_NPU_CHECK": "1"},
        check=True,
    )
    results, stats = pickle.loads((tmp_path / "results").read_bytes())
    assert stats["graph_replays"] >= 10
    for result in results:
        assert_close(folder, result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs)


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
