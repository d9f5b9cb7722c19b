"""The gated delta net on the real torch_npu: its answers with each dtype of state and release of CANN."""

import null_values
import pytest
import torch
import torch_npu

from nano_npu import LLM, SamplingParams
from tests.support import heads, inside, tiny
from tests.support.rounding import assert_close

RECURRENT = "npu_recurrent_gated_delta_rule"
CHUNK = "npu_chunk_gated_delta_rule"


def pose_as(monkeypatch, cann):
    """The older kernel takes bfloat16 state alone."""
    monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda _: cann)
    real = null_values.KERNELS[RECURRENT]

    def older(q, k, v, state, **keywords):
        if state.dtype != torch.bfloat16:
            raise RuntimeError("call aclnnRecurrentGatedDeltaRule failed, error code is 161002")
        return real(q, k, v, state, **keywords)

    if cann == "8.5.0":
        monkeypatch.setitem(null_values.KERNELS, RECURRENT, older)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("cann", "options", "num_drafts", "state_dtype", "defined"),
    [
        slow("9.1.0", {}, 2, torch.float32, set()),
        ("8.5.0", {}, 2, torch.bfloat16, {CHUNK}),
        slow("8.5.0", {"mamba_ssm_dtype": "float32"}, 2, torch.float32, {CHUNK, RECURRENT}),
        slow("9.1.0", {"mamba_ssm_dtype": "bfloat16", "dtype": "float16"}, 7, torch.bfloat16, set()),
        slow("9.1.0", {}, 9, torch.float32, set()),
    ],
)
def test_drafts_snapshots_and_replays(cann, options, num_drafts, state_dtype, defined, values, monkeypatch):
    pose_as(monkeypatch, cann)
    folder = heads.target("qwen3_5", real_heads=True)
    speculation = {"method": "mtp", "num_speculative_tokens": num_drafts}
    sizes = {"num_blocks": 6, "max_num_seqs": 2, "max_model_len": 256, "graph_bs_decode": [2]}
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    prompts = [tiny.prompt(140), tiny.prompt(130)]  # the second starts from the snapshot
    with LLM(folder, device="npu", speculative_config=speculation, **sizes, **options) as llm:
        results = [llm.generate({"prompt_token_ids": prompt}, params)[0] for prompt in prompts]
        stats = llm.stats()
        worker = inside.worker(llm)
        assert worker.loaded.layers[0].cache[1].dtype == state_dtype
        assert worker.device.table.defined & {CHUNK, RECURRENT} == defined
    assert results[1].num_cached_tokens == 128
    assert stats["accepted_tokens"] > 0 and stats["graph_replays"] >= stats["steps"] - 3
    for result in results:
        assert_close(folder, result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].logprobs)
