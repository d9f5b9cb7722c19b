"""Definitions in place of the CPU's kernels. tests/npu does the same to the real torch_npu's."""

import os

import pytest
import torch

from nano_npu import LLM, bench, cli, cpu
from nano_npu.device import open_device
from tests.support import fallbacks, heads, judge, tiny

NAMES = [name for name in fallbacks.FLOAT if name not in ("npu_gelu", "npu_top_k_top_p")]  # greedy text
USUAL = ("npu_fused_infer_attention_score", "npu_grouped_matmul", "npu_moe_token_unpermute")


@pytest.mark.parametrize("name", fallbacks.slow_but(NAMES, *USUAL))
def test_tokens_stay_right_and_graphs_step_down(name, caplog, monkeypatch):
    monkeypatch.setattr(cpu, name, lambda *_, **__: pytest.fail("the kernel ran"))
    folder = tiny.build(fallbacks.family_for(name), **fallbacks.settings_for(name))
    with judge.engine(folder, device="cpu", fallback_ops=[name], graph_bs_prefill=[16]) as llm:
        judge.check(folder, judge.generate(llm, judge.related_prompts()[:3], 6))
        assert (llm.stats()["graph_replays"] == 0) == (name == "npu_grouped_matmul")
    fallbacks.assert_logged(caplog, name)


@pytest.mark.parametrize("name", ["npu_fused_infer_attention_score_v2", "npu_grouped_matmul"])
def test_a_draft_head_steps_down_too(name):
    folder = heads.target("deepseek_v3")
    options = {"speculative_config": {"method": "mtp"}, "graph_bs_prefill": [16]}
    with judge.engine(folder, device="cpu", fallback_ops=[name], **options) as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(9, seed=4)], 12))
        assert llm.stats()["accepted_tokens"] > 0


def test_only_the_head_runs_eagerly_if_only_it_has_the_operator(caplog):
    folder = heads.target("deepseek_v3")
    speculation = {"method": "eagle3", "model": str(heads.eagle3(folder, [0, 0, 1]))}
    options = {"speculative_config": speculation, "fallback_ops": ["npu_fused_infer_attention_score"]}
    with judge.engine(folder, device="cpu", **options) as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(9, seed=4)], 12))
        assert llm.stats()["graph_replays"] > 0
    assert "the draft head runs eagerly" in caplog.text and "steps down" not in caplog.text


def test_the_flag_reaches_the_dry_run(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    flags = ["--model", str(tiny.build("qwen3_moe", real_heads=True)), "--dry-run", "--max-num-seqs", "2"]
    assert cli.serve([*flags, "--fallback-ops", "npu_swiglu", "npu_grouped_matmul"]) == 0
    assert "graph sizes: none" in capsys.readouterr().out


def test_a_kernel_that_has_run_is_called_directly():
    ops = open_device("cpu", "auto", "bfloat16", 0, 0).ops
    ops.npu_swiglu(torch.ones(1, 2))
    assert ops.npu_swiglu is cpu.npu_swiglu


def test_any_other_error_of_a_kernel_is_raised(monkeypatch):
    def failing(x):
        raise RuntimeError("call failed, error code is 561002")

    monkeypatch.setattr(cpu, "npu_swiglu", failing)
    with pytest.raises(RuntimeError, match="561002"):
        open_device("cpu", "auto", "bfloat16", 0, 0).ops.npu_swiglu(torch.ones(1, 2))


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match=r"no operator 'swiglu'.*npu_swiglu"):
        LLM(tiny.build("qwen3"), fallback_ops=["swiglu"])
    with pytest.raises(ValueError, match="fallback_ops must be a list"):
        LLM(tiny.build("qwen3"), fallback_ops="npu_swiglu")
    with pytest.raises(ValueError, match="no operator 'linear'"):
        bench.main(["check", "--fallback-ops", "linear"])
