"""The kernels in a layer of a published model, in a decode step. docs/performance.md lists these counts."""

import argparse

import pytest
import torch_npu

from tests.tools import device_work

W8A8 = {"quantization": "w8a8"}
ALL_EXPERTS = {"first_k_dense_replace": 0}


@pytest.mark.parametrize(
    ("model", "options", "config", "cann", "expected"),
    [
        ("Qwen3-8B", {}, {}, "9.1.0", 15),
        ("Qwen3-8B", W8A8, {}, "9.1.0", 16),
        ("Qwen3-30B-A3B", {}, {}, "9.1.0", 19),
        ("DeepSeek-V2-Lite", {}, ALL_EXPERTS, "9.1.0", 24),
        ("DeepSeek-V3.2", W8A8, ALL_EXPERTS, "9.1.0", 30),
        ("Qwen3.5-27B", {}, {}, "9.1.0", 32),
        pytest.param("Qwen3-30B-A3B", {}, {}, "8.5.0", 22, marks=pytest.mark.slow),
    ],
)
def test_kernels_a_layer(model, options, config, cann, expected, shared, monkeypatch):
    assert count(shared / "models" / model, monkeypatch, cann, options=options, config=config) == expected


def test_kernels_of_a_delta_layer_for_a_long_prompt(shared, monkeypatch):
    assert (
        count(shared / "models/Qwen3.5-27B", monkeypatch, "9.1.0", prefill=True, batch=1, context=2048) == 40
    )


def count(model, monkeypatch, cann, **flags):
    monkeypatch.setenv("NULL_NPU_ZEROS", "1")
    monkeypatch.setenv("NULL_NPU_GIB", "512")
    monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda _: cann)
    monkeypatch.setattr(device_work, "NUM_TOKENS", 1)
    defaults = {"batch": 32, "context": 4, "prefill": False, "options": {}, "config": {}, "sampling": {}}
    args = argparse.Namespace(model=model, **defaults | flags)
    (one_layer, _), (two_layers, _) = (device_work.one_step(args, depth) for depth in (1, 2))
    layer = device_work.difference(two_layers, one_layer, 1)
    return sum(launches + strided for launches, strided, *_ in layer.values())
