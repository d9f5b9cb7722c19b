"""Recurrent state on the stock operators: its dtype, and the slots that a step may touch."""

import logging
import os

import pytest
import torch

from nano_npu import cli, cpu, operators
from nano_npu.device import open_device
from nano_npu.layers import gated_delta
from nano_npu.memory import choose_state_dtype
from tests.support import delta_cases, heads, inside, judge, tiny
from tests.support.rounding import assert_close

RECURRENT = "npu_recurrent_gated_delta_rule"


def refusing(q, k, v, state, **keywords):
    raise RuntimeError("state not implemented for DT_FLOAT")


def rounding(q, k, v, state, **keywords):
    state.copy_(state.bfloat16())


@pytest.mark.parametrize(
    "kernel, option, dtype, is_defined",
    [
        (operators.npu_recurrent_gated_delta_rule, "bfloat16", "bfloat16", False),
        (cpu.npu_recurrent_gated_delta_rule, "auto", "float32", False),
        (refusing, "auto", "bfloat16", False),
        (rounding, "auto", "bfloat16", False),
        (refusing, "float32", "float32", True),
    ],
)
def test_the_probe_decides_the_dtype_or_the_fallback(kernel, option, dtype, is_defined, monkeypatch, caplog):
    monkeypatch.setattr(cpu, RECURRENT, lambda *args, **keywords: kernel(*args, **keywords))
    device = open_device("cpu", "bfloat16", "bfloat16", 0, 0)
    with caplog.at_level(logging.INFO, "nano_npu"):
        assert choose_state_dtype(device, option, num_drafts=0) == getattr(torch, dtype)
    assert f"recurrent state is kept in {dtype}: mamba_ssm_dtype is {option}" in caplog.text
    assert (RECURRENT in device.table.defined) == is_defined


def test_bfloat16_state_halves_the_pool_and_changes_little():
    folder = tiny.build("qwen3_5")
    with judge.engine(folder, mamba_ssm_dtype="bfloat16") as llm:
        (result,) = judge.generate(llm, [tiny.prompt(70)], 20, logprobs=tiny.VOCAB_SIZE)
        pools = inside.loaded(llm).layers[0].cache
    assert {pool.dtype for pool in pools} == {torch.bfloat16}
    assert_close(folder, result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs)


@pytest.mark.parametrize("num_drafts", [2, pytest.param(11, marks=pytest.mark.slow)])
def test_steady_decoding_copies_no_state(num_drafts, monkeypatch):
    copies = []  # the steps that had any
    find_moves = gated_delta._state_moves

    def noting_copies(batch, device):
        moves = find_moves(batch, device)
        if moves is not None:
            copies.append(len(steps))
        return moves

    folder = heads.target("qwen3_5")
    speculation = {"method": "mtp", "num_speculative_tokens": num_drafts}
    with judge.engine(folder, speculative_config=speculation, enable_prefix_caching=False) as llm:
        steps = judge.traced(llm)
        monkeypatch.setattr(gated_delta, "_state_moves", noting_copies)
        # The second prompt has the shape of a verification.
        results = judge.generate(llm, [tiny.prompt(9, 4)], 30)
        first_steps = len(steps)
        results += judge.generate(llm, [tiny.prompt(1 + num_drafts)], 3)
        stats = llm.stats()
    judge.check(folder, results)
    assert 0 < stats["accepted_tokens"] < stats["draft_tokens"]
    # Near `max_tokens` a request has fewer drafts than before, and may need a copy again.
    assert 0 in copies and not set(copies) & set(range(1, first_steps - num_drafts))


@pytest.mark.slow
def test_requests_whose_state_cannot_fit_take_no_memory_from_the_cache(shared, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    drafts = '{"method": "ngram", "num_speculative_tokens": 7}'
    flags = ["--model", str(shared / "models/Qwen3.5-27B"), "--tp-size", "2", "--speculative-config", drafts]
    assert cli.serve([*flags, "--dry-run"]) == 0  # a request of its full length fits


def test_the_definitions_never_take_unequal_lengths_for_equal_ones():
    qkv, keywords = delta_cases.delta_inputs(2, 3)
    state = torch.zeros(2, delta_cases.NUM_HEADS, delta_cases.VALUE_DIM, delta_cases.KEY_DIM)
    keywords["actual_seq_lengths"] = torch.tensor([2, 4])
    out, _ = operators.npu_chunk_gated_delta_rule(*qkv, initial_state=state, **keywords)
    assert out.isnan().all()
    with pytest.raises(NotImplementedError, match="equal length"):
        operators.npu_chunk_gated_delta_rule(*(x[:5] for x in qkv), initial_state=state, **keywords)
