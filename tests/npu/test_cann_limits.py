"""The limits that CANN's source sets on each release and chip, and the errors of a first start."""

import json
import os

import pytest
import torch
import torch.distributed as dist
import torch_npu

from nano_npu import SamplingParams
from nano_npu.config import EngineError
from nano_npu.device import ascend, open_device
from nano_npu.operators import npu_transpose_batchmatmul
from nano_npu.operators.limits import LimitError
from tests.tools.host_cost import dummy_llm

SOCS = {"A2": 222, "A3": 253}
FAMILIES = ["Llama-3.1-8B", "Qwen2.5-7B-Instruct", "Qwen3-8B", "Qwen3-30B-A3B", "Mixtral-8x7B", "Qwen3.5-27B"]
FAMILIES += ["Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B", "Qwen3-VL-30B-A3B-Instruct", "Qwen3-VL-32B-Instruct"]
FAMILIES += ["DeepSeek-V2-Lite", "DeepSeek-R1", "DeepSeek-V3.2", "GLM-4.5-Air", "GLM-5"]


@pytest.fixture
def pose(monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", "1")

    def pose(release, chip="A2"):
        monkeypatch.setattr(torch_npu.npu.utils, "get_cann_version", lambda _: release)
        monkeypatch.setattr(torch_npu.npu, "get_soc_version", lambda: SOCS[chip])
        return open_device("npu", "auto", "bfloat16", 0, 0)

    return pose


def cases():
    for name in FAMILIES:
        for release in ("8.5.0", "9.0.0", "9.1.0"):
            for chip in SOCS:
                is_usual = (name, release, chip) == ("GLM-5", "8.5.0", "A2")
                yield pytest.param(name, release, chip, marks=() if is_usual else pytest.mark.slow)


@pytest.mark.parametrize(("name", "release", "chip"), list(cases()))
def test_published_configs_stay_within_the_limits(name, release, chip, pose, shared, monkeypatch):
    monkeypatch.setenv("NULL_NPU_ZEROS", "1")
    config = json.loads((shared / "models" / name / "config.json").read_text())
    text = config.get("text_config", config)
    # One layer of each kind, and few experts, because each takes time to load.
    text |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "full_attention_interval": 2}
    text |= {key: 32 for key in ("num_experts", "n_routed_experts") if key in text}
    if "layer_types" in text:
        text["layer_types"] = ["linear_attention", "full_attention"]
    if "vision_config" in config:
        config["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": []}
    sizes = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 128, "num_blocks": 16}
    penalised = {"presence_penalty": 1, "repetition_penalty": 1.1, "logit_bias": {3: 1}, "min_tokens": 2}
    params = SamplingParams(temperature=0, max_tokens=2, stop_token_ids=[5], detokenize=False, **penalised)
    with pose(release, chip).torch_limits, dummy_llm(config, graph_mode="none", **sizes) as llm:
        results = llm.generate([[1, 2, 3]] * 16, params)
    assert [len(result.outputs[0].token_ids) for result in results] == [2] * 16


@pytest.mark.usefixtures("values")
@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2]])
def test_glm_5s_matmul_is_rejected_and_avoided_on_8_5(order, pose):
    x = torch.randn(2, 3, 192).permute(order).contiguous().bfloat16()
    weight = torch.randn(2, 192, 512).bfloat16()
    options = {"perm_x1": order, "perm_y": [1, 0, 2]}
    with pose("9.0.0").torch_limits:
        torch_npu.npu_transpose_batchmatmul(x.npu(), weight.npu(), **options)
    device = pose("8.5.0")
    with device.torch_limits:
        with pytest.raises(LimitError, match="is 192"):
            torch_npu.npu_transpose_batchmatmul(x.npu(), weight.npu(), **options)
        y = device.ops.npu_transpose_batchmatmul(x.npu(), weight.npu(), **options)
    torch.testing.assert_close(y.cpu(), npu_transpose_batchmatmul(x, weight, **options))
    assert y.is_contiguous()


def test_plain_torch_has_limits_too(pose):
    device = pose("9.1.0")
    logits = device.zeros((9, 151_936), torch.float32)
    index = device.zeros([1], torch.int64)
    with device.torch_limits:
        logits[:8].view(-1).scatter_(0, index, 1.0)
        with pytest.raises(LimitError, match="axis of scatter_add_ is 1367424"):
            logits.view(-1).scatter_add_(0, index, logits[0, :1].clone())
        with pytest.raises(LimitError, match="index_fill_ copies"):
            logits.index_fill_(0, index, 0)


def test_only_the_groups_of_graphs_use_the_vector_cores(pose, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    device = pose("9.0.0")
    assert "HCCL_OP_EXPANSION_MODE" not in os.environ
    dist.init_process_group(device.backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert ascend.graph_group_options().hccl_config == {"hccl_op_expansion_mode": 3}
        os.environ["HCCL_OP_EXPANSION_MODE"] = "AIV"  # the user's choice, for every group
        assert not ascend.graph_group_options().hccl_config
        rows = device.zeros((257, 2048), torch.bfloat16)
        with device.torch_limits, pytest.raises(LimitError, match="unset HCCL_OP_EXPANSION_MODE"):
            dist.all_to_all_single(rows.clone(), rows, [257], [257])
    finally:
        dist.destroy_process_group()


def test_a_compiler_that_does_not_start_names_its_packages(pose, monkeypatch):
    def cast(*_):
        raise RuntimeError("AclSetCompileopt(ACL_PRECISION_MODE), error code is 500001")

    device = pose("9.0.0")
    monkeypatch.setattr(torch_npu, "npu_format_cast", cast)
    with pytest.raises(EngineError, match="pip install attrs decorator scipy"):
        device.pack(device.zeros((32, 32), torch.int8), "npu_quant_matmul", int8_inputs=True)


def test_the_profiler_is_at_level_1_and_its_silence_is_an_error(pose, tmp_path):
    device = pose("9.0.0")
    assert device.profile_options["experimental_config"]._profiler_level == "Level1"
    with pytest.raises(EngineError, match="no profile was written"), device.profile(str(tmp_path)):
        device.zeros([1], torch.float32)  # the null device has no profiler
