"""Older releases of CANN and torch_npu, with their faults planted on the device, give right answers."""

import gc
import logging
from types import SimpleNamespace

import null_values
import pytest
import torch
import torch_npu

from nano_npu import LLM, SamplingParams
from nano_npu.device import ascend, open_device
from nano_npu.operators.common import OPERATORS
from tests.support import fallbacks, quantized, tiny
from tests.support.rounding import assert_close

pytestmark = pytest.mark.usefixtures("values")

SMALL = {"num_blocks": 6, "max_num_seqs": 2, "max_model_len": 256, "max_num_batched_tokens": 96}
GRAPHS = {"graph_mode": "full_and_piecewise", "graph_bs_decode": [2], "graph_bs_prefill": [16]}
ATTENTION = "npu_fused_infer_attention_score"


@pytest.fixture
def as_cann(monkeypatch):
    """Poses as a release, in which calling an operator that came later fails the test."""

    def pose(release):
        monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda _: release)
        for name, declared in OPERATORS.items():
            if declared.since_cann and release < declared.since_cann:
                monkeypatch.setattr(torch_npu, name, lambda *_, **__: pytest.fail("the kernel ran"))

    return pose


def assert_answers(folder, images=(), **options):
    """Eager steps and replays. Returns the engine's statistics."""
    prompts = [{"prompt_token_ids": tiny.prompt(length)} for length in (3, 140)]
    if images:
        token_ids = [1, tiny.VISION_START, tiny.IMAGE, tiny.VISION_END, 2]
        prompts[0] = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}}
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=tiny.VOCAB_SIZE)
    with LLM(folder, device="npu", **SMALL | GRAPHS | options) as llm:
        results = llm.generate(prompts, params)
        assert 0 < llm.stats()["graph_replays"] < llm.stats()["steps"]
    for result, its_images in zip(results, (images, ()), strict=True):
        (output,) = result.outputs
        assert_close(folder, result.prompt_token_ids, output.token_ids, output.logprobs, its_images)


@pytest.mark.parametrize("family", fallbacks.slow_but(tiny.FAMILIES, "qwen3_moe"))
@pytest.mark.parametrize("release", fallbacks.slow_but(["8.5.0", "9.1.0"], "8.5.0"))
def test_every_family(release, family, as_cann, caplog):
    as_cann(release)
    folder = quantized.real_heads(family)
    assert_answers(folder, [tiny.image()] if family in tiny.VISION_FAMILIES else ())
    is_sparse = "index_topk" in tiny.read_config(folder)
    assert caplog.text.count("races in its sparse attention") == (is_sparse and release == "8.5.0")


def refuses_equal_heads(real, query, key, value, **kw):
    """As CANN 8.5 does."""
    if kw.get("input_layout") == "TND" and kw["num_heads"] == kw["num_key_value_heads"]:
        assert query.shape[-1] in (64, 128), "error code is 561002"
    return real(query, key, value, **kw)


def merges_wrongly(real, query, key, value, **kw):
    """As CANN 9.0 may, where no request has over 16 queries."""
    out, log_sum = real(query, key, value, **kw)
    if kw.get("input_layout") == "TND" and kw["num_heads"] == kw["num_key_value_heads"]:
        ends = torch.tensor(kw["actual_seq_lengths"])
        lengths = ends.diff(prepend=torch.zeros(1, dtype=ends.dtype))
        if lengths.max() <= 16:
            out[ends[lengths == 1] - 1] = 0
    return out, log_sum


@pytest.mark.parametrize(
    ("release", "head_dim", "faulty"), [("8.5.0", 96, refuses_equal_heads), ("9.0.0", 128, merges_wrongly)]
)
def test_as_many_kv_heads_as_query_heads(release, head_dim, faulty, as_cann, monkeypatch):
    as_cann(release)
    real = null_values.KERNELS[ATTENTION]
    monkeypatch.setitem(null_values.KERNELS, ATTENTION, lambda *args, **kw: faulty(real, *args, **kw))
    folder = tiny.build("llama", real_heads=True, num_key_value_heads=4, head_dim=head_dim)
    # Small chunks, so that one request decodes beside the other's prompt.
    assert_answers(folder, graph_mode="full", graph_bs_prefill=[8], max_num_batched_tokens=16)


def test_a_torch_npu_that_cannot_update_mla_keeps_it_out_of_graphs(monkeypatch, caplog):
    monkeypatch.setattr(torch_npu, "__version__", "2.8.0.post1")
    monkeypatch.setattr(ascend, "check_versions", lambda *_: None)
    monkeypatch.setattr(torch.npu.NPUGraph, "update", lambda *_, **__: pytest.fail("it would update nothing"))
    assert_answers(quantized.real_heads("deepseek_v2"))
    assert "cannot update MLA's call in a graph, so graph_mode steps down to piecewise" in caplog.text


def test_a_torch_npu_whose_cache_writer_knows_only_tiles(as_cann, monkeypatch):
    as_cann("9.1.0")
    assert not open_device("npu", "auto", "bfloat16", 0, 0).table.missing
    schema = str(torch.ops.npu.npu_scatter_pa_kv_cache.default._schema).replace("cache_mode", "other")
    older = SimpleNamespace(default=SimpleNamespace(_schema=schema))
    monkeypatch.setattr(torch.ops.npu, "npu_scatter_pa_kv_cache", older)
    assert list(open_device("npu", "auto", "bfloat16", 0, 0).table.missing) == ["npu_scatter_pa_kv_cache"]


@pytest.mark.parametrize(("release", "warns"), [("8.3.RC1", True), ("8.5.0", False)])
def test_start_up_names_cann_and_warns_of_an_old_one(release, warns, as_cann, caplog):
    as_cann(release)
    with caplog.at_level(logging.INFO, "nano_npu"):
        open_device("npu", "auto", "bfloat16", 0, 0)
    assert f"CANN {release}, torch_npu" in caplog.text
    assert ("is older than 8.5" in caplog.text) == warns


def test_a_dead_graph_does_not_end_a_later_capture():
    device = open_device("npu", "auto", "bfloat16", 0, 0)
    x = torch.ones(1, device="npu")
    gc.collect()
    for _ in range(2):
        cycle = [torch.npu.NPUGraph()]
        cycle.append(cycle)  # only the collector can free it, as with a runner's graphs
        with device.capture(cycle[0], torch.npu.graph_pool_handle(), updatable=False):
            x.add_(1)
            assert [[] for _ in range(200_000)]  # enough allocations to start a collection
    cycle[0].replay()
    assert x.item() == 2 and gc.isenabled()
