"""On the real torch_npu, the answers stay right with each operator in turn replaced by its definition."""

import pytest
import torch
import torch_npu
from safetensors.torch import load_file

from nano_npu import LLM, SamplingParams
from nano_npu.device import open_device
from tests.support import fallbacks, inside, quantized, tiny
from tests.support.rounding import assert_close

pytestmark = pytest.mark.usefixtures("values")

SMALL = {"num_blocks": 4, "max_num_seqs": 2, "max_model_len": 256, "max_num_batched_tokens": 64}
GRAPHS = {"graph_bs_decode": [2], "graph_bs_prefill": [2]}
USUAL = ("npu_fused_infer_attention_score", "npu_moe_init_routing_v2")


def forbid(monkeypatch, name):
    monkeypatch.setattr(torch_npu, name, lambda *_, **__: pytest.fail("the kernel ran"))


def assert_answers(name, **options):
    family = fallbacks.family_for(name)
    settings = {"index_topk": 128} if family == "deepseek_v32" else fallbacks.settings_for(name)
    folder = tiny.build(family, real_heads=True, **settings)
    prompts = [{"prompt_token_ids": tiny.prompt(length)} for length in (3, 140)]
    images = [tiny.image()] if family in tiny.VISION_FAMILIES else []
    if images:
        token_ids = [1, tiny.VISION_START, tiny.IMAGE, tiny.VISION_END, 2]
        prompts[0] = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}}
    greedy = {"top_k": 1} if name == "npu_top_k_top_p" else {"temperature": 0}
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=tiny.VOCAB_SIZE, **greedy)
    with LLM(folder, device="npu", **SMALL, **GRAPHS, **options) as llm:
        results = llm.generate(prompts, params)
        assert (llm.stats()["graph_replays"] == 0) == (name == "npu_grouped_matmul")
    for result, its_images in zip(results, (images, ()), strict=True):
        (output,) = result.outputs
        assert_close(folder, result.prompt_token_ids, output.token_ids, output.logprobs, its_images)


@pytest.mark.parametrize("name", fallbacks.slow_but(fallbacks.FLOAT, *USUAL))
def test_each_float_operator(name, monkeypatch, caplog):
    forbid(monkeypatch, name)
    assert_answers(name, fallback_ops=[name])
    fallbacks.assert_logged(caplog, name)


@pytest.mark.parametrize("name", fallbacks.slow_but(fallbacks.QUANTISED))
def test_each_quantised_operator(name, shared, monkeypatch, caplog):
    forbid(monkeypatch, name)
    options = {"device": "npu", "fallback_ops": [name]}
    if checkpoint := fallbacks.QUANTISED[name]:
        folder = shared / "checkpoints/modelslim" / checkpoint
        with quantized.engine(folder, **options) as llm:
            quantized.check_expected(llm, folder)
    else:
        folder = quantized.real_heads("qwen3")
        quantized.assert_near(quantized.answers(folder, quantization="w8a16", **options), folder)
    assert f"{name} runs as its definition" in caplog.text


def test_a_kernel_that_cann_lacks_gets_its_weights_back_from_nz(shared, monkeypatch, caplog):
    layouts = []

    def lacking(x, weight, **_):
        layouts.append(int(torch_npu.get_npu_format(weight[0])))
        raise RuntimeError("aclnnGroupedMatmulWeightNz or its GetWorkspaceSize not in libopapi.so")

    monkeypatch.setattr(torch_npu, "npu_grouped_matmul", lacking)
    folder = shared / "checkpoints/modelslim/moe-w4a8"
    expected = load_file(folder / "expected.safetensors")
    with quantized.engine(folder, device="npu") as llm:
        found = quantized.logprobs(llm, expected["input_ids"].tolist())
        assert quantized.cosines(found, expected["logits"]).mean() >= 0.995
        device = inside.worker(llm).device
    assert layouts == [29] and caplog.text.count("CANN lacks its kernel") == 1

    weight = device.place(torch.randint(-99, 99, (2, 16, 8), dtype=torch.int32))
    plain = device.unpack(device.pack(weight, "npu_quant_matmul", int8_inputs=True))
    assert int(torch_npu.get_npu_format(plain)) != 29 and plain.cpu().equal(weight.cpu())


def test_a_torch_npu_without_the_indexer_still_runs_sparse_attention(monkeypatch, caplog):
    monkeypatch.delattr(torch_npu, "npu_lightning_indexer")
    assert_answers("npu_lightning_indexer")
    fallbacks.assert_logged(caplog, "npu_lightning_indexer")


@pytest.mark.parametrize(
    ("cann", "count"), [("8.3.RC1", 7), ("8.5.0", 3), ("8.5.RC1", 3), ("9.0.0", 1), ("9.1.0", 0), ("", 0)]
)
def test_what_an_old_cann_is_known_to_lack(cann, count, monkeypatch):
    monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda _: cann)
    assert len(open_device("npu", "auto", "bfloat16", 0, 0).table.missing) == count
