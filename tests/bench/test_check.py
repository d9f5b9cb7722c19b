"""`bench.py check` on a CPU, and how it measures an error. tests/npu runs it on the real torch_npu."""

import json
import math
from pathlib import Path

import pytest
import torch

from nano_npu import bench, operators
from nano_npu.bench.check import collectives
from nano_npu.bench.check.audit import Finding, difference
from tests.support import tiny


def test_kernels_graphs_and_collectives_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert bench.main(["check", "--device", "cpu", "--tiny", "--tp", "2", "--only", "llama", "several"]) == 0
    rows = json.loads((tmp_path / "nano-npu-check.json").read_text())["results"]["checks"]
    collectives = {"reduce_scatter in a graph", "all_to_all", "mc2 with int8 rows in a graph"}
    assert {"npu_swiglu", "full graph, decode", *collectives} < {row["check"] for row in rows}
    assert f"{len(rows)} pass, 0 fail, 0 missing" in capsys.readouterr().out


def test_layers_with_packed_scales_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert bench.main(["check", "--device", "cpu", "--tiny", "--only", "groups of 128"]) == 0
    rows = json.loads((tmp_path / "nano-npu-check.json").read_text())["results"]["checks"]
    assert "npu_weight_quant_batchmatmul" in {row["check"] for row in rows}


def test_fallback_ops_reach_the_ranks(tmp_path, monkeypatch, capfd):
    name = "npu_moe_distribute_dispatch_v2"
    monkeypatch.chdir(tmp_path)
    flags = ["--device", "cpu", "--tp-size", "2", "--only", "several", "--fallback-ops", name]
    assert bench.main(["check", *flags]) == 0
    warnings = [line for line in capfd.readouterr().err.splitlines() if "fallback_ops names it" in line]
    assert len(warnings) == 2 and all(name in line for line in warnings)  # one from each rank


def test_ranks_that_hang_are_ended(monkeypatch):
    monkeypatch.setattr(collectives, "TIMEOUT", 0)
    ((check, status, _, detail, _),) = collectives.compare_collectives("cpu", 2)
    assert (check, status) == ("ranks", "fail") and "timed out" in detail


@pytest.mark.parametrize(
    ("flags", "message"), [(["--only", "fp8"], "they are: Llama"), (["--tp", "0"], "tp")]
)
def test_bad_flags(flags, message):
    with pytest.raises(ValueError, match=message):
        bench.main(["check", *flags])


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "error"),
    [
        ([[4, 2.5], [8, 8]], [[4, 2], [8, 8]], torch.float32, 0.5 / 5.5),  # a small row gets the mean's unit
        ([[4, 2], [8, 7]], [[4, 2], [8, 8]], torch.float32, 1 / 8),
        ([[1, math.nan]], [[1, 1]], torch.float32, math.inf),
        ([[1, 9]], [[1, math.nan]], torch.float32, 0),
        ([[1, 9]], [[math.nan, math.nan]], torch.float32, None),
        ([[126, 1], [0, 0]], [[127, 0], [127, 127]], torch.int8, 0),
        ([[-128, 0]], [[127, 0]], torch.int8, 2),
        ([1000, 5], [1001, 2**31 - 1], torch.int32, 1),
    ],
)
def test_difference(actual, expected, dtype, error):
    found = difference(torch.tensor(actual, dtype=dtype), torch.tensor(expected, dtype=dtype))
    assert found == pytest.approx(error)
    assert (Finding.measured("x", found).status == "pass") == (error == 0)


def test_the_manual_has_every_operator():
    page = (Path(__file__).parents[2] / "docs/ascend.md").read_text(encoding="utf-8")
    assert not [name for name in operators.__all__ if f"| `{name.removeprefix('npu_')}` |" not in page]


def test_a_model_passes_and_its_options_need_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["check", "--device", "cpu", "--quantization", "w8a8"]
    assert bench.main([*flags, "--model", str(tiny.build("qwen3_5_moe"))]) == 0
    assert "npu_quant_matmul" in capsys.readouterr().out
    with pytest.raises(ValueError, match="--quantization applies only with --model"):
        bench.main(flags)


def test_a_model_whose_logits_are_not_finite_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = tiny.copy(tiny.build("qwen3"), tmp_path / "model")
    weights = tiny.read_weights(folder)
    tiny.write_weights(folder, weights | {"model.norm.weight": weights["model.norm.weight"] * torch.inf})
    assert bench.main(["check", "--device", "cpu", "--model", str(folder)]) == 1
    assert "not finite" in capsys.readouterr().out
