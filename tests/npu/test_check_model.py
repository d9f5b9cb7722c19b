"""`bench.py check --model` on the null device: it passes, and names the place of a planted fault."""

import os
import subprocess
import sys

import null_values
import pytest
import torch

from nano_npu import bench
from tests.support import tiny
from tests.support.serving import ROOT


@pytest.fixture
def check(values, tmp_path, capsys):
    def run(folder, *flags):
        flags = [
            "--device",
            "npu",
            "--graph-bs-decode",
            "4",
            "--output-json",
            tmp_path / "check.json",
            *flags,
        ]
        status = bench.main(["check", "--model", str(folder), *map(str, flags)])
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_sound_device_passes(family, check):
    status, printed = check(tiny.build(family, real_heads=True))
    assert status == 0 and "full graph" in printed and "plain torch" in printed, printed


@pytest.mark.slow
def test_a_real_model_passes(check, smollm):
    status, printed = check(smollm)
    assert status == 0, printed


def plant_in_torch(monkeypatch, name, is_hit=lambda args: True):
    """Make one of torch's operators return rotated rows on the device."""
    compute = null_values._compute

    def faulty(op, args, kwargs, outputs):
        results = compute(op, args, kwargs, outputs)
        if op.overloadpacket.__name__ == name and is_hit(args):
            outputs.copy_(outputs.roll(1, -1))
        return results

    monkeypatch.setattr(null_values, "_compute", faulty)


def test_a_fault_in_the_embedding(check, monkeypatch):
    plant_in_torch(monkeypatch, "embedding")
    status, printed = check(tiny.build("qwen3", real_heads=True))
    assert status == 1 and "differ: aten.embedding.default, in the embedding" in printed, printed
    assert "1 fail" in printed and "remedy: " in printed


def test_the_check_without_a_model_finds_it_too(values, monkeypatch, tmp_path, capsys):
    plant_in_torch(monkeypatch, "embedding")
    flags = ["--device", "npu", "--only", "shared prefixes", "--output-json", str(tmp_path / "check.json")]
    assert bench.main(["check", *flags]) == 1
    assert "1 fail" in (printed := capsys.readouterr().out) and "aten.embedding.default affects" in printed


def test_a_fault_in_one_layers_matmul(check, monkeypatch):
    folder = tiny.build("qwen3", real_heads=True)
    weight = tiny.reference(folder).model.layers[1].mlp.down_proj.weight.bfloat16()
    plant_in_torch(monkeypatch, "linear", lambda args: torch.equal(args[1], weight))
    status, printed = check(folder)
    assert status == 1 and "differ: linear, in layer 1" in printed and "1 fail" in printed, printed


@pytest.mark.parametrize(
    ("name", "faulty"),
    [
        ("npu_add_rms_norm", lambda real, x, residual, *args: real(x, residual * 0, *args)),
        ("npu_scatter_pa_kv_cache", lambda real, k, v, *args, **kwargs: real(k, k, *args, **kwargs)),
    ],
)
def test_a_fault_in_an_operator_and_its_remedy(name, faulty, check, monkeypatch):
    real = null_values.KERNELS[name]
    monkeypatch.setitem(null_values.KERNELS, name, lambda *args, **kwargs: faulty(real, *args, **kwargs))
    folder = tiny.build("qwen3", real_heads=True)
    status, printed = check(folder)
    assert status == 1 and f"differ: {name}, in layer 0" in printed and "1 fail" in printed, printed
    assert f"remedy: --fallback-ops {name}" in printed and check(folder, "--fallback-ops", name)[0] == 0


@pytest.mark.parametrize("longest", [0, 128], ids=["always", "past the start-up's short request"])
def test_a_fault_in_a_graphs_update(longest, check, monkeypatch):
    update = torch.npu.NPUGraph.update

    def faulty(graph, cpu_update_input):
        is_short = max(cpu_update_input[0]["actual_seq_lengths_kv"]) <= longest
        update(graph, cpu_update_input if is_short else [{}])

    monkeypatch.setattr(torch.npu.NPUGraph, "update", faulty)
    status, printed = check(tiny.build("qwen3", real_heads=True))
    assert status == 1 and "1 fail" in printed and "--enforce-eager" in printed, printed
    assert ("differ: full graph" if longest else "a replayed graph (full") in printed


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--enable-expert-parallel", "--dp-size 2 --moe-dispatch mc2"])
def test_a_quantised_moe_on_two_ranks_passes(layout, tmp_path):
    flags = ["--model", tiny.build("qwen3_moe", real_heads=True), "--quantization", "w8a8", "--tp-size", "2"]
    flags += [*layout.split(), "--device", "npu", "--output-json", tmp_path / "check.json"]
    null_device = [sys.executable, ROOT / "tests/null_device/run.py", "--values", "--"]
    command = [*null_device, sys.executable, ROOT / "bench.py", "check", *flags]
    subprocess.run(command, env=os.environ | {"NULL_NPU_COUNT": "2"}, check=True)
