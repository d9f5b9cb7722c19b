"""Quantised weights on the real torch_npu: the answers, the memory that they take, and their layout."""

import gc
import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from nano_npu.config import EngineConfig
from nano_npu.device import open_device
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig
from nano_npu.models.loader import load
from tests.support import formats, quantized, tiny
from tests.support.quantized import MODELSLIM, assert_near, engine, slow_except
from tests.support.serving import ROOT
from tests.tools import rehearsal

ND, NZ = 2, 29
HALF = ("bfloat16", "float16")


@pytest.mark.parametrize("dtype", slow_except(product(HALF), ("bfloat16",)))
@pytest.mark.parametrize("name", MODELSLIM)
def test_modelslim_checkpoints(shared, name, dtype, values):
    folder = shared / "checkpoints/modelslim" / name
    with engine(folder, device="npu", dtype=dtype) as llm:
        quantized.check_expected(llm, folder)


@pytest.mark.parametrize(
    "name", slow_except(product(formats.PUBLISHED), ("dense-awq",), ("moe-gptq-asym",), ("deepseek-fp8",))
)
def test_published_formats(shared, name, values):
    formats.check_published(shared / "checkpoints/formats" / name, device="npu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moe-fp8", "deepseek-fp8", "dense-ct-fp8-channel"])
def test_fp8_as_w8a8(shared, name, values):
    formats.check_published(shared / "checkpoints/formats" / name, device="npu", quantization="w8a8")


@pytest.mark.parametrize("dtype", slow_except(product(HALF), ("float16",)))
def test_mixed_schemes_and_nz_where_inputs_are_int8(dtype, tmp_path, values, monkeypatch):
    import torch_npu

    layouts = set()
    for name in ("npu_quant_matmul", "npu_weight_quant_batchmatmul", "npu_grouped_matmul"):

        def spy(x, weight, *args, operator=getattr(torch_npu, name), **kwargs):  # noqa: B008
            rows, matrix = (x[0], weight[0]) if isinstance(x, list) else (x, weight)
            layouts.add(
                (rows.dtype == torch.int8, matrix.dtype, matrix.dim(), int(torch_npu.get_npu_format(matrix)))
            )
            return operator(x, weight, *args, **kwargs)

        monkeypatch.setattr(torch_npu, name, spy)
    folder, floats = quantized.modelslim(quantized.biased_moe(), tmp_path, quantized.MIXED)
    assert_near(quantized.answers(folder, device="npu", dtype=dtype), floats)
    assert layouts == {
        (True, torch.int8, 2, NZ),
        (True, torch.int8, 3, NZ),
        (True, torch.int32, 3, NZ),
        (False, torch.int32, 2, ND),
        (False, torch.int8, 3, ND),
        (False, torch.int32, 3, ND),
        (False, getattr(torch, dtype), 3, ND),
    }


@pytest.mark.parametrize(
    "family, quantization",
    slow_except(product(tiny.FAMILIES, ["w8a8", "w8a16"]), ("qwen3_moe", "w8a8"), ("qwen3_moe", "w8a16")),
)
def test_quantising_at_load(family, quantization, values):
    folder = quantized.real_heads(family)
    assert_near(quantized.answers(folder, device="npu", quantization=quantization), folder)


def device_bytes(folder, **options):
    """What the allocator holds for a loaded model."""
    device = open_device("npu", "auto", "bfloat16", 0, 0)
    gc.collect()
    before = torch.npu.memory_allocated()
    model = load(EngineConfig(str(folder), **options), ModelConfig(folder), device, Parallel())
    assert model
    return torch.npu.memory_allocated() - before


@pytest.mark.parametrize("name", MODELSLIM)
def test_a_checkpoint_takes_no_more_memory_than_its_file(shared, name):
    folder = shared / "checkpoints/modelslim" / name
    stored = sum(path.stat().st_size for path in folder.glob("quant*.safetensors"))
    assert 0.9 < device_bytes(folder) / stored < 1.02


@pytest.mark.parametrize("quantization", ["w8a8", "w8a16"])
def test_quantising_at_load_halves_the_memory(quantization, tmp_path):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 768, "num_attention_heads": 8}
    tiny.write_json(tmp_path / "config.json", tiny.config("qwen3_moe", real_heads=True, **sizes))
    small, large = (device_bytes(tmp_path, load_format="dummy", quantization=q) for q in (quantization, None))
    assert 0.5 < small / large < 0.52


UNUSED_AFTER_LOADING = """
import json, sys, torch
from pathlib import Path
from nano_npu.config import EngineConfig
from nano_npu.device import open_device
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig
from nano_npu.models.loader import load

folder, quantization = sys.argv[1], json.loads(sys.argv[2])
config = EngineConfig(folder, load_format="dummy", quantization=quantization)
device = open_device("npu", "auto", "bfloat16", 0, 0)

def unused_bytes():
    device.release_memory()
    return torch.npu.memory_reserved() - torch.npu.memory_allocated()

before = unused_bytes()
model = load(config, ModelConfig(Path(folder)), device, Parallel())
print(unused_bytes() - before)
"""


@pytest.mark.parametrize("quantization", slow_except(product(["w8a8", "w8a16", None]), ("w8a16",)))
def test_loading_leaves_no_gaps_between_the_weights(quantization, tmp_path):
    """On one of the 235B's 16 devices. In a new process, since other tests leave gaps of their own."""
    tiny.write_json(tmp_path / "config.json", rehearsal.MODEL | {"num_hidden_layers": 8, "num_experts": 8})
    command = [sys.executable, "-c", UNUSED_AFTER_LOADING, tmp_path, json.dumps(quantization)]
    assert int(subprocess.check_output(command).split()[-1]) < 64 * 2**20


TWO_RANKS = """
import sys
from pathlib import Path
from tests.support import quantized

folder, expert_parallel = Path(sys.argv[1]), sys.argv[2] == "ep"
with quantized.engine(folder, device="npu", tp_size=2, enable_expert_parallel=expert_parallel) as llm:
    quantized.check_expected(llm, folder)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name, layout", [*product(MODELSLIM, ["tp"]), *product(MODELSLIM[3:], ["ep"])])
def test_modelslim_checkpoints_on_two_ranks(shared, name, layout):
    with_values = [sys.executable, ROOT / "tests/null_device/run.py", "--values", "--"]
    command = [*with_values, sys.executable, "-c", TWO_RANKS, shared / "checkpoints/modelslim" / name, layout]
    subprocess.run(command, env=os.environ | {"NULL_NPU_COUNT": "2", "NANO_NPU_CHECK": "1"}, check=True)


FORMATS_ON_TWO_RANKS = """
import sys
from pathlib import Path
from tests.support import formats

for name in formats.PUBLISHED:
    formats.check_published(Path(sys.argv[1]) / name, device="npu", tp_size=2)
"""


@pytest.mark.slow
def test_published_formats_on_two_ranks(shared):
    with_values = [sys.executable, ROOT / "tests/null_device/run.py", "--values", "--"]
    command = [*with_values, sys.executable, "-c", FORMATS_ON_TWO_RANKS, shared / "checkpoints/formats"]
    subprocess.run(command, env=os.environ | {"NULL_NPU_COUNT": "2", "NANO_NPU_CHECK": "1"}, check=True)


TWO_GROUPS = """
import sys
from pathlib import Path
from safetensors.torch import load_file
from tests.support import quantized

folder, method, graph_mode = Path(sys.argv[1]), *sys.argv[2:]
expected = load_file(folder / "expected.safetensors")
options = {"tp_size": 2, "dp_size": 2, "moe_dispatch": method, "graph_mode": graph_mode}
with quantized.engine(folder, device="npu", max_num_seqs=64, **options) as llm:  # so MC2 takes 32 tokens
    found = quantized.logprobs(llm, expected["input_ids"].tolist())
    assert llm.stats()["graph_replays"] == (graph_mode == "full")
cosine = quantized.cosines(found, expected["logits"]).mean()
print(f"cosine {cosine:.4f}")
assert cosine >= 0.995
"""
METHODS = ("mc2 full", "all_to_all none", "all_gather full")


@pytest.mark.parametrize(
    "name, method",
    slow_except(product([name for name in MODELSLIM if "moe" in name], METHODS), ("moe-w8a8", "mc2 full")),
)
def test_modelslim_experts_by_each_method_of_exchange(shared, name, method):
    with_values = [sys.executable, ROOT / "tests/null_device/run.py", "--values", "--"]
    folder = shared / "checkpoints/modelslim" / name
    command = [*with_values, sys.executable, "-c", TWO_GROUPS, folder, *method.split()]
    subprocess.run(command, env=os.environ | {"NULL_NPU_COUNT": "2", "NANO_NPU_CHECK": "1"}, check=True)
