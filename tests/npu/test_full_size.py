"""Published models with dummy weights, on the real torch_npu without values: what a decode step costs."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from nano_npu import LLM
from nano_npu.device import Device
from nano_npu.request import Prompt
from tests.support import inside, tiny
from tests.tools.host_cost import PARAMS, QWEN3_0_6B, decoding, dummy_llm, per_step
from tests.tools.idle_time import METHODS, folder

FEW_GRAPHS = {"graph_bs_decode": [32], "graph_bs_prefill": [], "enable_prefix_caching": False}
QWEN3_8B = QWEN3_0_6B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}


@pytest.fixture(autouse=True)
def zeros(monkeypatch):
    monkeypatch.setenv("NULL_NPU_ZEROS", "1")


@pytest.mark.parametrize(("graph_mode", "max_launches"), [("full_decode_only", 40), ("none", 490)])
def test_the_host_cost_of_a_decode_step(graph_mode, max_launches):
    with dummy_llm(QWEN3_0_6B, graph_mode=graph_mode, graph_bs_decode=[1, 32]) as llm:
        counts = []
        for case in ((1, 512), (32, 512), (32, 1500)):
            with decoding(llm.engine, *case):
                counts.append(per_step(llm.engine, steps=14))
    saved = 5 * 13 / 14  # a lone request's noise takes its five launches once in 14 steps
    if graph_mode == "none":
        saved += 28  # and its values are contiguous already, which saves a copy a layer
    assert counts[0]["launches"] == pytest.approx(counts[1]["launches"] - saved)
    counts[0]["launches"] = counts[1]["launches"]
    assert counts[0] == counts[1] == counts[2]
    assert 28 < counts[0]["launches"] <= max_launches
    assert 1 <= counts[0]["syncs"] <= 2 and 1 <= counts[0]["uploads"] <= 2
    assert counts[0]["replays"] == (graph_mode != "none")


def drafting_llm(method, place):
    head, num_drafts = METHODS[method]
    drafts = {"method": method, "model": folder(place, method, head), "num_speculative_tokens": num_drafts}
    return dummy_llm(QWEN3_0_6B, speculative_config=drafts, **FEW_GRAPHS)


@pytest.mark.parametrize("attention", ["grouped", "latent"])
def test_cann_gets_the_same_lengths_from_converted_lists(attention, tmp_path, monkeypatch):
    """With values, a dispatch mode turns the lists back into Python's. So read them below torch."""
    from null_device import LIST_HASH, drain

    def hash_of_run(*prompt_lens):
        drain()
        LIST_HASH.value = 0
        llm.generate([[1] * length for length in prompt_lens], replace(PARAMS, max_tokens=20))
        llm.engine.step()
        drain()
        return LIST_HASH.value

    if attention == "latent":
        llm = LLM(tiny.build("deepseek_v3", real_heads=True), device="npu", num_blocks=12, **FEW_GRAPHS)
    else:
        llm = drafting_llm("dflash", tmp_path)
    with llm:
        device = llm.engine.device
        first, second = device.prepare_update([{"lengths": [1] * 32}] * 2)
        assert first["lengths"] is second["lengths"] and type(first["lengths"]) is not list
        hash_of_run(5, 300, 17)  # the sampler's first step differs
        converted = hash_of_run(5, 300, 17)
        monkeypatch.setattr(type(device), "prepare_update", Device.prepare_update)
        assert converted == hash_of_run(5, 300, 17) != hash_of_run(5, 301, 16)


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_draft_head_does_not_upload_the_block_table_again(method, tmp_path, monkeypatch):
    with drafting_llm(method, tmp_path) as llm, decoding(llm.engine, 4, 9):
        sizes = []
        monkeypatch.setattr(llm.engine.device, "upload_into", lambda _, array: sizes.append(array.size))
        llm.engine.step()
    of_model, of_head, *_ = sizes
    table_size = 32 * QWEN3_0_6B["max_position_embeddings"] // 128
    assert of_head < table_size < of_model


def test_qwen3_8b_fills_the_card_and_decodes_in_one_replay(monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", "1")
    with dummy_llm(QWEN3_8B, graph_bs_decode=[4, 256]) as llm:
        free, total = torch.npu.mem_get_info()
        assert 0.85 < 1 - free / total <= 0.9
        with decoding(llm.engine, 3, 9000):
            assert per_step(llm.engine)["replays"] == 1
        assert torch.npu.mem_get_info()[0] >= 0.09 * total
    assert torch.npu.memory_allocated() < 2**26


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("DeepSeek-V2-Lite", {}, {}),
        ("DeepSeek-V3.2", {"num_hidden_layers": 4}, {}),
        ("Qwen3.5-27B", {}, {"gpu_memory_utilization": 0.95}),
        ("Qwen3-VL-30B-A3B-Instruct", {}, {"gpu_memory_utilization": 0.98}),
        *(
            pytest.param(name, {"num_hidden_layers": 4}, {}, marks=pytest.mark.slow)
            for name in ("Mixtral-8x7B", "GLM-4.5-Air", "GLM-5", "Qwen3-Next-80B-A3B")
        ),
        pytest.param(
            "GLM-5.2", {"num_hidden_layers": 4}, {}, marks=pytest.mark.slow
        ),  # the last reuses picks
    ],
)
def test_published_configs_decode_in_one_replay(name, changes, options, shared, monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", "1")
    config = json.loads((shared / "models" / name / "config.json").read_text()) | changes
    sizes = {"max_model_len": 4096, "max_num_seqs": 8, "max_num_batched_tokens": 256, "max_image_tokens": 256}
    with dummy_llm(config, graph_bs_decode=[4], **sizes, **options) as llm:
        if "vision_config" in config:
            image = inside.model(llm).vision.noise((4, 6))
            llm.engine.add(-1, Prompt([1] * 10, [image], np.zeros((11, 3), np.int32)), PARAMS)
            llm.engine.step()
            llm.engine.abort(-1)
        with decoding(llm.engine, 2, 200):
            counts = per_step(llm.engine)
    assert counts["replays"] == 1 and counts["syncs"] <= 2
