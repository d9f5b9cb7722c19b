"""`bench.py check` on the null device: it passes, and names whatever is planted on the device's side."""

import json

import null_values
import pytest
import torch
import torch_npu
from torch.utils._pytree import tree_map_only

from nano_npu import bench, operators
from nano_npu.bench.check import audit
from nano_npu.device import ascend
from tests.support.oldest_torch_npu import check_call


@pytest.fixture
def check(values, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda _: "9.1.0")  # it has every operator

    def run(*flags):
        path = tmp_path / "check.json"
        status = bench.main(["check", "--device", "npu", "--tiny", "--output-json", str(path), *flags])
        run.printed, run.saved = capsys.readouterr().out, json.loads(path.read_text())
        run.rows = run.saved["results"]["checks"]
        faults = {(row["status"], row["check"]) for row in run.rows if row["status"] != "pass"}
        assert status == bool(faults)
        return faults

    return run


def test_every_call_passes_within_the_limits_and_exists_in_the_oldest_torch_npu(check, monkeypatch):
    audited_call = audit.Audit._call

    def call(self, operator, definition, *args, **kwargs):
        if definition.__name__ != "linear":
            check_call(definition.__name__, len(args), kwargs)
        return audited_call(self, operator, definition, *args, **kwargs)

    monkeypatch.setattr(audit.Audit, "_call", call)
    assert not check(), check.printed
    graphs = {"full graph, decode", "full graph, mixed", "piecewise graph, mixed", "full graph, drafts"}
    graphs |= {"the row itself", "the other rows"}  # beside a NaN
    assert {row["check"] for row in check.rows} == {*operators.__all__, "linear", "plain torch", *graphs} - {
        *operators.MC2_OPERATORS
    }
    assert check.saved["device"] == "Ascend910B3"
    assert "torch_npu 2.13.0" in check.printed and check.saved["results"]["versions"]["CANN"] == "9.1.0"


def scaled(result):
    return tree_map_only(torch.Tensor, lambda x: x * 1.05 if x.is_floating_point() else x, result)


# An operator, a feature that calls it, and the operator with a fault.
FAULTS = [
    ("npu_swiglu", "Llama", lambda real, x: scaled(real(x))),
    ("npu_scatter_pa_kv_cache", "Llama", lambda real, k, v, *args, **kw: real(k, k, *args, **kw)),
    ("npu_scatter_nd_update_", "sparse", lambda real, cache, slots, x: real(cache, slots ^ 1, x)),
    (
        "npu_kv_rmsnorm_rope_cache",
        "float16 MLA",
        lambda real, x, g, c, s, *a, **kw: real(x, g, s, c, *a, **kw),
    ),
    (
        "npu_fused_infer_attention_score",
        "Llama",
        lambda real, *args, **kw: real(*args, **kw | {"sparse_mode": 0, "atten_mask": None}),
    ),
    ("npu_top_k_top_p", "top-k", lambda real, x, p=None, k=None: real(x, p, k if k is None else k + k // 8)),
    ("npu_dynamic_quant", "W4A8, one", lambda real, x: (real(x)[0] // 2, real(x)[1])),
    (
        "npu_grouped_matmul",
        "W4A8, one",
        lambda real, *args, **kw: real(*args, **kw | {"bias": [kw["bias"][0] * 0]}),
    ),
    ("npu_quantize", "float16 W8A8 static", lambda real, x, scale, z, *a: real(x, scale, z * 0, *a)),
    ("npu_moe_gating_top_k_softmax", "without renorm", lambda real, x, *args: real(x.roll(1, 1), *args)),
    ("npu_moe_gating_top_k_softmax_v2", "expert parallel", lambda real, x, **kw: real(x, k=kw["k"])),
    ("npu_dequant_swiglu_quant", "dynamic, dense", lambda real, x, **kw: real(x, quant_mode=1)),
    ("npu_moe_token_unpermute", "expert parallel", lambda real, rows, at, p: real(rows, at, p.flip(1))),
    (
        "npu_recurrent_gated_delta_rule",
        "under drafts",
        lambda real, *args, **kw: real(*args, **kw | {"num_accepted_tokens": None}),
    ),
    ("npu_lightning_indexer", "sparse", lambda real, q, k, weights, **kw: real(q, k, weights.abs(), **kw)),
]


@pytest.mark.parametrize(("name", "feature", "faulty"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_wrong_operator_is_named_and_no_other(check, monkeypatch, name, feature, faulty):
    monkeypatch.setattr(bench.check.recipes, "_graphs", lambda *_: None)
    real = null_values.KERNELS[name]
    monkeypatch.setitem(null_values.KERNELS, name, lambda *args, **kwargs: faulty(real, *args, **kwargs))
    assert check("--only", feature) == {("fail", name)}
    (row,) = (row for row in check.rows if row["check"] == name)
    assert row["error"] > 0.02 and f"{name} affects: {row['feature']}" in check.printed
    assert f"remedy: --fallback-ops {name}\n" in check.printed


def test_the_printed_remedy_makes_the_check_pass(check, monkeypatch):
    real = null_values.KERNELS["npu_swiglu"]
    monkeypatch.setitem(null_values.KERNELS, "npu_swiglu", lambda x: scaled(real(x)))
    monkeypatch.delattr(torch_npu, "npu_fused_infer_attention_score")
    assert len(check("--only", "llama")) == 2
    remedy = check.printed.splitlines()[-1].split(": ")[-1].split()
    assert not check("--only", "llama", *remedy), check.printed
    assert [row["check"] for row in check.rows if "graph" in row["check"]] == ["piecewise graph, mixed"]


def test_operators_that_are_missing_or_raise_do_not_stop_the_rest(check, monkeypatch):
    def raising(text):
        def operator(*args, **kwargs):
            raise RuntimeError(text)

        return operator

    monkeypatch.delattr(torch_npu, "npu_rms_norm")
    monkeypatch.setattr(torch_npu, "npu_apply_rotary_pos_emb", raising("aclnnRope not in libopapi.so"))
    monkeypatch.setattr(torch_npu, "npu_add_rms_norm", raising("call failed, error code is 561002"))
    faults = {
        ("missing", "npu_rms_norm"),
        ("missing", "npu_apply_rotary_pos_emb"),
        ("fail", "npu_add_rms_norm"),
    }
    assert check("--only", "shared prefixes") == faults
    assert "561002" in check.printed and "npu_swiglu" in check.printed


def test_a_graph_that_misses_its_update_fails(check, monkeypatch):
    update = torch.npu.NPUGraph.update
    monkeypatch.setattr(torch.npu.NPUGraph, "update", lambda graph, cpu_update_input: update(graph, [{}]))
    assert check("--only", "llama") == {("fail", "full graph, decode"), ("fail", "full graph, mixed")}


@pytest.mark.slow
def test_a_draft_graph_whose_passes_share_their_lengths_fails(check, monkeypatch):
    update = torch.npu.NPUGraph.update

    def share_kv_lengths(graph, cpu_update_input):
        shared = {name: lengths for name, lengths in cpu_update_input[-1].items() if "kv" in name}
        update(graph, [call | shared for call in cpu_update_input])

    monkeypatch.setattr(torch.npu.NPUGraph, "update", share_kv_lengths)
    assert check("--only", "draft graphs") == {("fail", "full graph, drafts")}


def test_lengths_that_go_wrong_in_their_conversion_fail(check, monkeypatch):
    convert = ascend._script_list
    monkeypatch.setattr(ascend, "_script_list", lambda *lengths: convert(*(min(n, 128) for n in lengths)))
    assert check("--only", "draft graphs") == {("fail", "full graph, drafts")}


@pytest.mark.slow
def test_a_nan_that_spreads_to_other_rows_fails(check, monkeypatch):
    real = null_values.KERNELS["npu_swiglu"]
    monkeypatch.setitem(null_values.KERNELS, "npu_swiglu", lambda x: real(x) + 0 * x[:1, :1])
    assert check("--only", "a NaN row") == {("fail", "the other rows")}
