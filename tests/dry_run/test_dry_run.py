"""`--dry-run`: its figures against arithmetic and real loading, and its admissions."""

import gc
import os
import re
import shutil
from itertools import product

import pytest
import torch

from nano_npu import cli
from nano_npu.cli.dry_run import dry_run
from nano_npu.cli.meta_device import Footprint, Meta, MetaCheckpoint
from nano_npu.config import EngineConfig
from nano_npu.device import GIB, Device, DeviceOptions
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig
from nano_npu.models.loader import load
from tests.support import formats, tiny
from tests.support.quantized import slow_except
from tests.tools import rehearsal


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    """The exit status, and the output's lines by what precedes their colon."""
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(config, flags=""):
        tiny.write_json(tmp_path / "config.json", config)
        status = cli.serve([str(tmp_path), "--dry-run", "--device", "npu", *flags.split()])
        output = capsys.readouterr()
        return status, dict(
            line.split(": ", 1) for line in (output.out + output.err).splitlines() if ": " in line
        )

    return run


def figure(text):
    return float(re.match(r"[\d.]+", text)[0])


def test_the_flagship_fits(plan):
    flags = rehearsal.FLAGS.format(ranks=16, requests=432).replace("--load-format dummy", "")
    status, lines = plan(rehearsal.MODEL, flags)
    names = ["weights", "peak activations", "KV cache", "tokens that fit", "full-length requests that fit"]
    assert status == 0 and list(lines) == ["devices", "layout", *names, "graph sizes", "decode floor"]
    assert lines["devices"] == "16"
    assert lines["layout"] == "16 attention groups of 1; 8 experts on each device (EP)"
    weights, activations, cache, tokens, requests = (figure(lines[name]) for name in names)

    attention, experts, router = 4096 * 128 * (2 * 64 + 2 * 4), 8 * 3 * 4096 * 1536, 2 * 128 * 4096
    assert weights == pytest.approx(
        (94 * (attention + experts + router) + 4 * 151936 * 4096) / GIB, rel=0.005
    )
    # A round of all-to-all has room for twice the even share of rows, before and after it sorts them back.
    assert 2 * (2 * 5888 * 8) * 4096 * 2 / GIB < activations <= 4
    assert lines["peak activations"].endswith("with 124 MiB of buffers for MC2")
    assert weights + activations + cache == pytest.approx(0.9 * 61, abs=0.05)
    assert tokens == pytest.approx(cache * GIB / (94 * 2 * 4 * 128 * 2), abs=200) and tokens >= 27 * 5120
    assert requests == tokens // 8192 and lines["graph sizes"] == "decode 1 2 4 8 16 20 24 26 27"


def test_all_gather_needs_a_row_for_each_choice_of_each_groups_tokens(plan):
    flags = "--quantization w8a8 --tp 16 --dp-size 16 --moe-dispatch all_gather --graph-mode none"
    _, lines = plan(rehearsal.MODEL | {"num_hidden_layers": 1}, flags)
    assert figure(lines["peak activations"]) > 16 * 2048 * 8 * 4096 * 2 / GIB


def test_the_rehearsals_configs_are_the_published_ones(shared):
    head = tiny.read_config(shared / "models/Qwen3-235B-A22B-EAGLE3")
    assert rehearsal.MODEL.items() <= tiny.read_config(shared / "models/Qwen3-235B-A22B").items()
    assert rehearsal.EAGLE3.items() <= head.items() and rehearsal.TAPS.items() <= head["eagle_config"].items()


@pytest.mark.parametrize(
    ("flags", "fits"),
    [
        ("--device-memory 4", False),  # not even the weights
        ("--device-memory 7.6", True),  # not 40,960 tokens, so the server cuts max_model_len
        ("--device-memory 7.6 --max-model-len 40960", False),
        ("--device-memory 7.6 --max-model-len 1024", True),
        ("--device-memory 7.6 --tp-size 2", True),
    ],
)
def test_it_fails_only_if_the_server_would_not_start(flags, fits, plan):
    config = rehearsal.MODEL | {"num_hidden_layers": 1, "num_key_value_heads": 64, "num_experts": 96}
    small = "--max-num-seqs 2 --max-num-batched-tokens 64 --graph-mode none"
    status, lines = plan(config, f"{flags} {small}")
    assert (status == 0) == fits == ("does not fit" not in str(lines)) and "weights" in lines


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--block-size 16", "block_size is 16"),
        ({}, "--dtype float32", "use dtype bfloat16"),
        ({"head_dim": 72}, "", "the head size is 72"),
        ({}, "--tp-size 3", "does not divide this model"),
        ({}, "--device-memory -1", "--device-memory must be"),
        ({"quantization_config": {"quant_method": "hqq"}}, "", "q_proj is quantised as hqq"),
    ],
)
def test_it_refuses_what_a_card_would(changes, flags, message, plan):
    status, lines = plan(tiny.config("qwen3", real_heads=True, **changes), flags)
    assert status == 1 and message in lines["nano-npu"]


def test_the_cpu_has_none_of_those_limits(plan):
    status, lines = plan(tiny.config("qwen3", head_dim=72), "--device cpu --block-size 4 --num-blocks 600")
    assert status == 0 and lines["tokens that fit"] == "2400"


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_5_moe", "deepseek_v3", "qwen3_vl"])
def test_other_families_and_their_draft_heads(family, plan):
    mtp = '--speculative-config {"method":"mtp"}' if family != "qwen3_vl" else ""
    graphs = "--graph-mode full_and_piecewise --graph-bs-decode 2 --graph-bs-prefill 16"
    status, lines = plan(tiny.config(family, real_heads=True), f"--max-num-batched-tokens 64 {graphs} {mtp}")
    assert status == 0 and ("recurrent state" in lines["KV cache"]) == (family == "qwen3_5_moe")
    assert lines["graph sizes"] == "decode 2; " + "decode with drafts 2; " * bool(mtp) + "piecewise 16"


@pytest.mark.parametrize(("chip", "has_mc2"), [("a2", False), ("a3", True)])
def test_the_chip_decides_the_dispatch(chip, has_mc2, tmp_path, capsys):
    tiny.write_json(tmp_path / "config.json", rehearsal.MODEL | {"num_hidden_layers": 1})
    config = EngineConfig(str(tmp_path), tp_size=8, dp_size=8, max_num_seqs=8, graph_mode="none")
    assert dry_run(config, 61, chip) == 0
    assert ("buffers for MC2" in capsys.readouterr().out) == has_mc2


@pytest.mark.parametrize(("max_num_seqs", "is_advised"), [(1, False), (64, True)])
def test_it_says_when_fewer_requests_would_free_recurrent_state(max_num_seqs, is_advised, tmp_path, capsys):
    tiny.write_json(tmp_path / "config.json", tiny.config("qwen3_5_moe", real_heads=True))
    sizes = {"max_model_len": 256, "num_blocks": 8, "max_num_batched_tokens": 64}
    assert (
        dry_run(EngineConfig(str(tmp_path), max_num_seqs=max_num_seqs, graph_mode="none", **sizes), 61) == 0
    )
    assert ("A lower --max-num-seqs" in capsys.readouterr().out) == is_advised


def published(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "chip", "options", "requests", "length", "card_ms"),
    [  # the table in docs/benchmarks.md
        ("Qwen3-8B", "a3", {}, 1, 128, 15.48),
        published("Qwen3-8B", "a3", {"quantization": "w8a8"}, 1, 128, 10.46),
        published("Qwen3-8B", "a3", {"tp_size": 2}, 1, 128, 10.35),
        published("Qwen3-8B", "a3", {"tp_size": 2, "quantization": "w8a8"}, 1, 128, 7.90),
        published("Qwen3-8B", "a2", {"tp_size": 2}, 32, 1536, 15.41),
        published("Qwen3-30B-A3B", "a3", {"tp_size": 4}, 1, 3450, 12.71),
    ],
)
def test_the_floor_is_below_published_steps(name, chip, options, requests, length, card_ms, shared, capsys):
    sizes = {"max_num_seqs": requests, "max_model_len": length, "max_num_batched_tokens": 32}
    assert (
        dry_run(EngineConfig(str(shared / "models" / name), graph_mode="none", **sizes, **options), 61, chip)
        == 0
    )
    line = capsys.readouterr().out.split("decode floor: ")[1]
    print(line)
    assert f"for {requests} requests of {length} tokens" in line and figure(line) < card_ms
    assert "A3B" in name or card_ms < 4 / 3 * figure(line)


def loaded_bytes(folder, device):
    """What the tensors of a loaded model take, found by asking the garbage collector for them."""

    def storages():
        gc.collect()
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
        return {id(storage): storage for storage in map(torch.Tensor.untyped_storage, tensors)}

    before = storages()
    model = load(EngineConfig(str(folder)), ModelConfig(folder), device, Parallel())
    size = sum(storage.nbytes() for key, storage in storages().items() if key not in before)
    del model
    return size


def check_counted_as_loaded(source, json_only, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    meta = Meta("npu", DeviceOptions(), 0)
    with meta.footprint:
        model = load(EngineConfig(str(json_only)), ModelConfig(json_only), meta, Parallel(), MetaCheckpoint)
        gc.collect()
        counted = meta.footprint.live
    plain = Device(DeviceOptions(), torch.device("cpu"))  # packs nothing, like a card
    assert model and counted == pytest.approx(loaded_bytes(source, plain), rel=0.005)


@pytest.mark.parametrize("name", ["dense-w8a8", "moe-w4a8", "moe-w4a16"])
def test_a_description_alone_counts_as_the_real_files_do(name, shared, tmp_path, monkeypatch):
    source = shared / "checkpoints/modelslim" / name
    for file in ("config.json", "quant_model_description.json"):
        shutil.copy(source / file, tmp_path)
    check_counted_as_loaded(source, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", slow_except(product(formats.PUBLISHED), ("dense-awq",), ("moe-fp8",)))
def test_a_quantization_config_alone_counts_as_the_real_files_do(name, shared, tmp_path, monkeypatch):
    source = shared / "checkpoints/formats" / name
    shutil.copy(source / "config.json", tmp_path)
    check_counted_as_loaded(source, tmp_path, monkeypatch)


def test_fp8_is_planned_as_converted_and_w8a8_is_named_if_only_that_fits(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = rehearsal.MODEL | {"num_hidden_layers": 1, "quantization_config": fp8}
    tiny.write_json(tmp_path / "config.json", config)
    small = "--dry-run --device npu --max-model-len 128 --max-num-seqs 2 --graph-mode none"

    def plan(flags):
        status = cli.serve([str(tmp_path), *small.split(), "--max-num-batched-tokens", "64", *flags.split()])
        return status, capsys.readouterr().out

    status, output = plan("--device-memory 6")
    assert status == 1 and "weights: 6.95 GiB" in output and "would fit with --quantization w8a8" in output
    status, output = plan("--device-memory 6 --quantization w8a8")
    assert status == 0 and "weights: 4.64 GiB" in output
    status, output = plan("--device-memory 4")
    assert status == 1 and "w8a8" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, flags",
    [("Qwen3-32B-FP8", "--tp 2"), ("DeepSeek-V3.2", "--tp 32 --enable-expert-parallel --quantization w8a8")],
)
def test_published_fp8_configs(name, flags, shared, plan):
    status, lines = plan(tiny.read_config(shared / "models" / name), flags)
    assert status == 0 and figure(lines["tokens that fit"]) > 40960


def test_activation_order_is_refused_from_the_config(plan):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    status, lines = plan(tiny.config("qwen3", real_heads=True, quantization_config=gptq))
    assert status == 1 and "activation order (desc_act)" in lines["nano-npu"]


def test_compressed_tensors_experts_count_as_four_bits_and_their_scales(plan):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    ignore = ["lm_head", "re:.*self_attn.*", "model.layers.0.mlp.gate"]
    packed = {"format": "pack-quantized", "config_groups": {"group_0": group}, "ignore": ignore}
    config, flags = rehearsal.MODEL | {"num_hidden_layers": 1}, "--max-num-seqs 2 --graph-mode none"
    whole, small = (
        figure(plan(config | own, flags)[1]["weights"]) for own in ({}, {"quantization_config": packed})
    )
    assert whole - small == pytest.approx(128 * 3 * 4096 * 1536 * (2 - 1 / 2 - 4 / 32) / GIB, abs=0.011)


def test_the_footprint_follows_storages_and_leaves_out_an_operators_temporaries():
    with Footprint() as footprint:
        x, operators = torch.empty(100, 8, dtype=torch.bfloat16, device="meta"), footprint.operators()
        for _ in range(2):  # the second time, from remembered shapes
            with footprint.rise() as rise:
                half = (x + x).mul_(2)[:50]
                assert footprint.live == 3200 and operators.npu_swiglu(half).shape == (50, 4)
                del half
            assert (rise.size, footprint.live) == (1600 + 400, 1600)
