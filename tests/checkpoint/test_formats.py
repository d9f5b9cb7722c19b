"""FP8, AWQ, GPTQ and compressed-tensors: their libraries' own files, and the variants that those lack."""

from itertools import product

import pytest
import torch
from tqdm import tqdm

from nano_npu.checkpoint import Shard, Weights, read_float, read_matrix
from nano_npu.checkpoint.files import SafetensorsCheckpoint
from nano_npu.device import Device, DeviceOptions
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig
from nano_npu.quant import DYNAMIC, FLOAT, STATIC, W4A16, W8A16, make_linear
from tests.support import formats, heads, judge, quantized, tiny
from tests.support.formats import PUBLISHED
from tests.support.quantized import PROMPTS, engine, slow_except


@pytest.fixture
def published(shared):
    return shared / "checkpoints/formats"


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_formats_in_float32(published, name):
    formats.check_published(published / name, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize("name, dtype", list(product(PUBLISHED, ["auto", "bfloat16"])))
def test_published_formats_in_16_bits(published, name, dtype, monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", str(int(dtype != "auto")))
    formats.check_published(published / name, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_formats_on_two_ranks(published, name):
    formats.check_published(published / name, dtype="float32", tp_size=2)


def test_activation_order_is_refused_by_name(published):
    with pytest.raises(ValueError, match=r"q_proj is quantised in activation order \(desc_act\)"):
        engine(published / "dense-gptq-desc-act-refusable")


# One layer, in every variant and slice

LAYER = "model.layers.0.mlp.down_proj"
SHAPE = (44, 320)  # neither side is whole blocks, groups or words
VARIANTS = {
    "fp8 blocks": formats.fp8([16, 128]),
    "fp8 rows": formats.fp8([1, -1], "weight_scale"),
    "fp8 rows, flat": formats.fp8([1, -1], "weight_scale", [-1]),
    "fp8 matrix": formats.fp8([-1, -1], "weight_scale", [1]),
    "fp8 matrix, a scalar": formats.fp8([-1, -1], scale_shape=[]),
    **{f"awq {bits} {size}": formats.awq(bits, size) for bits, size in [(4, 128), (4, -1), (8, 64)]},
    **{
        f"{layout} {bits} {size}": formats.gptq(bits, size, layout)
        for layout, bits, size in product(["gptq", "gptq_v2"], [4, 8], [128, -1])
    },
}


def open_weights(folder, dtype="float32", quantization=None):
    checkpoint = SafetensorsCheckpoint(ModelConfig(folder), tqdm(disable=True))
    return Weights(checkpoint, Device(DeviceOptions(dtype), torch.device("cpu")), Parallel(), quantization)


def one_layer(folder, announcement, write):
    stored, floats = write(torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)))
    tiny.write_json(folder / "config.json", {"quantization_config": announcement})
    tiny.write_weights(folder, {f"{LAYER}.{role}": x.contiguous() for role, x in stored.items()})
    return floats


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_slice_is_that_of_the_float_matrix(variant, tmp_path):
    floats = one_layer(tmp_path, *VARIANTS[variant])
    weights = open_weights(tmp_path)
    all_rows = [slice(None), slice(11, 22), slice(33, 44)]
    all_columns = [slice(None), slice(0, 160), slice(160, 320), slice(132, 140)]
    for rows, columns in product(all_rows, all_columns):
        shard = Shard(weights / LAYER, SHAPE, rows, columns)
        assert torch.equal(read_float(shard), floats[rows, columns]), (rows, columns)
        x = torch.randn(3, SHAPE[1])[:, columns].contiguous()
        found = make_linear(read_matrix(shard), weights.device)(x)
        torch.testing.assert_close(found, x @ floats[rows, columns].T, atol=1e-4, rtol=1e-4)
    weights.checkpoint.finish()


@pytest.mark.parametrize(
    "quantization, scheme, dtype",
    [(None, FLOAT, torch.bfloat16), ("w8a8", DYNAMIC, torch.int8), ("w8a16", W8A16, torch.int8)],
)
def test_fp8_becomes_16_bits_or_8(quantization, scheme, dtype, tmp_path):
    floats = one_layer(tmp_path, *VARIANTS["fp8 blocks"])
    matrix = read_matrix(Shard(open_weights(tmp_path, "auto", quantization) / LAYER, SHAPE))
    assert (matrix.scheme, matrix.weight.dtype) == (scheme, dtype)
    assert (matrix.dequantize() - floats).norm() < 0.01 * floats.norm()


def test_gptq_layers_can_have_settings_of_their_own(tmp_path):
    announcement, _ = formats.gptq(4, 128)
    dynamic = {r"-:.*\.gate$": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}
    floats = one_layer(tmp_path, announcement | {"dynamic": dynamic}, formats.gptq(8, 64)[1])
    assert torch.equal(read_float(Shard(open_weights(tmp_path) / LAYER, SHAPE)), floats)


def test_desc_act_with_groups_of_neighbours_is_served(tmp_path):
    announcement, write = formats.gptq(4, 64)
    floats = one_layer(tmp_path, announcement | {"desc_act": True}, write)
    assert torch.equal(read_float(Shard(open_weights(tmp_path) / LAYER, SHAPE)), floats)


@pytest.mark.parametrize(
    "variant, changes, message",
    [
        ("fp8 blocks", {"weight_block_size": [128, 128]}, r"weight_scale_inv is \[3, 3\], but config.json"),
        ("fp8 blocks", {"weight_block_size": None}, r"weight_scale_inv is \[3, 3\], but config.json"),
        ("fp8 blocks", {"weight_block_size": [128]}, "must be two positive integers"),
        ("awq 4 128", {"group_size": 64}, r"scales is \[3, 44\], but config.json"),
        ("gptq 4 128", {"group_size": 64}, r"scales is \[3, 44\], but config.json"),
        ("gptq 4 128", {"bits": 8}, r"qweight is \[40, 44\], but config.json"),
    ],
)
def test_a_config_that_is_not_the_files_own(variant, changes, message, tmp_path):
    announcement, write = VARIANTS[variant]
    one_layer(tmp_path, announcement | changes, write)
    with pytest.raises(ValueError, match=message):
        read_matrix(Shard(open_weights(tmp_path) / LAYER, SHAPE))


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
AS_GPTQ = AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}


@pytest.mark.parametrize(
    "variant, announcement, files",
    [
        ("gptq 4 128", None, {"quantize_config.json": {"bits": 4, "group_size": 128}}),
        (
            "gptq_v2 4 128",
            {"quant_method": "gptq", "bits": 4, "group_size": 128},
            {"quantize_config.json": {"checkpoint_format": "gptq_v2", "group_size": 32}},
        ),
        ("awq 4 128", None, {"quant_config.json": {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}}),
        ("awq 4 128", None, {"quantize_config.json": {"method": "awq", "bits": 4, "group_size": 128}}),
        ("fp8 matrix", None, {"hf_quant_config.json": MODELOPT}),
        ("fp8 rows, flat", {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, {}),
        ("gptq 4 128", None, {"quantization_config.json": AS_GPTQ}),
        ("gptq_v2 4 128", AUTO_ROUND | {"packing_format": "auto_round"}, {}),
        ("awq 4 128", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, {}),
        ("gptq 8 128", AS_GPTQ | {"extra_config": {".*mlp.*": {"bits": 2}, LAYER: {"bits": 8}}}, {}),
        ("gptq 8 128", AS_GPTQ | {"extra_config": {".*down_proj.*": {"bits": 8}}}, {}),
    ],
)
def test_settings_wherever_a_tool_writes_them(variant, announcement, files, tmp_path):
    floats = one_layer(tmp_path, announcement, VARIANTS[variant][1])
    for name, settings in files.items():
        tiny.write_json(tmp_path / name, settings)
    assert torch.equal(read_float(Shard(open_weights(tmp_path) / LAYER, SHAPE)), floats)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"rotation": "hadamard"}, "rotation='hadamard'"),
        ({"adapter": {"name": "lora", "path": "eora"}}, "adapter="),
        (AS_GPTQ | {"rotation_config": {"block_size": 32}}, "rotation_config="),
        (AS_GPTQ | {"spinquant_config": {"r4": True}}, "spinquant_config="),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "auto-round auto_round:mlx"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
    ],
)
def test_a_setting_that_cannot_run_is_named(settings, message, tmp_path):
    one_layer(tmp_path, None, VARIANTS["gptq 4 128"][1])
    tiny.write_json(tmp_path / "quantize_config.json", settings)
    with pytest.raises(ValueError, match=message):
        read_matrix(Shard(open_weights(tmp_path) / LAYER, SHAPE))


@pytest.mark.parametrize("writer", [formats.gptq(), formats.fp8([1, -1], "weight_scale")])
def test_a_quantised_embedding_is_named(writer, tmp_path):
    folder, _ = formats.converted(tiny.build("llama"), tmp_path, *writer, "embed_tokens")
    with pytest.raises(ValueError, match="embed_tokens is a quantised embedding"):
        engine(folder)


# Whole models

WRITERS = {"fp8": formats.fp8([48, 48]), "awq": formats.awq(), "gptq": formats.gptq(8)}
WITH_MTP = ("deepseek_v32", "glm4_moe", "glm_moe_dsa", "qwen3_next")


@pytest.mark.parametrize(
    "name, format",
    slow_except(
        [*product([*WITH_MTP, "mixtral", "qwen2"], WRITERS), ("qwen3_vl_moe", "fp8"), ("qwen3_5_moe", "fp8")],
        ("deepseek_v32", "fp8"),
        ("qwen3_next", "awq"),
        ("qwen3_vl_moe", "fp8"),
    ),
)
def test_families_with_their_mtp_layers(name, format, tmp_path):
    has_mtp = name in WITH_MTP
    source = heads.target(name) if has_mtp else tiny.build(name)
    folder, floats = formats.converted(source, tmp_path, *WRITERS[format])
    with judge.engine(folder, speculative_config={"method": "mtp"} if has_mtp else None) as llm:
        judge.check(floats, judge.generate(llm, PROMPTS, 12))
        assert llm.stats()["accepted_tokens"] > 0 or not has_mtp


def test_a_quantised_router(tmp_path):
    """AutoAWQ and GPTQModel quantise it unless they are told not to."""
    layers = formats.LINEAR + r"|mlp\.gate"
    folder, floats = formats.converted(tiny.build("qwen3_moe"), tmp_path, *formats.awq(), layers)
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(floats, judge.generate(llm, PROMPTS, 4))


# compressed-tensors, against transformers on the same files

PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
INT8_ROWS = {"num_bits": 8, "strategy": "channel"}
INT4_GROUPS = {"num_bits": 4, "group_size": 64}
SCHEMES = {  # the weights, the inputs, and what they run as
    "W4A16": (INT4_GROUPS, None, W4A16),
    "W4A16 asymmetric": (INT4_GROUPS | {"symmetric": False}, None, W4A16),
    "W8A16 asymmetric": ({"num_bits": 8, "group_size": 32, "symmetric": False}, None, W8A16),
    "W8A16 matrix": ({"num_bits": 8, "strategy": "tensor", "symmetric": False}, None, W8A16),
    "FP8 blocks": ({"type": "float", "strategy": "block", "block_structure": [16, 32]}, None, FLOAT),
    "FP8 matrix": ({"type": "float"}, {"type": "float"}, FLOAT),
    "W4A8": (INT4_GROUPS, PER_TOKEN, W4A16),
    "W8A8": (INT8_ROWS, PER_TOKEN, DYNAMIC),
    "W8A8 asymmetric weights": (INT8_ROWS | {"symmetric": False}, PER_TOKEN, W8A16),
    "W8A8 static": (INT8_ROWS, {"num_bits": 8, "symmetric": False}, STATIC),
}


def config_group(scheme, target="Linear"):
    weights, inputs, _ = SCHEMES[scheme]
    return {"targets": [target], "weights": weights, "input_activations": inputs}


def packed(folder, **groups):
    pytest.importorskip("compressed_tensors")
    source = tiny.build("llama", intermediate_size=128, attention_bias=True, mlp_bias=True)
    return formats.packed_by_compressed_tensors(source, folder, groups, PROMPTS[0] + PROMPTS[1])


@pytest.mark.parametrize(
    "scheme, tp_size",
    slow_except([*product(SCHEMES, [1]), ("W8A8 static", 2)], ("W8A8 static", 1), ("FP8 blocks", 1)),
)
def test_compressed_tensors_schemes(scheme, tp_size, tmp_path):
    folder = packed(tmp_path, group_0=config_group(scheme))
    _, inputs, runs_as = SCHEMES[scheme]
    assert read_matrix(Shard(open_weights(folder) / LAYER, (64, 128))).scheme == runs_as
    found = quantized.answers(folder, dtype="float32", tp_size=tp_size)
    expected = formats.transformers_logprobs(folder, PROMPTS)
    if inputs:
        assert quantized.cosines(found, expected).mean() > (0.9999 if runs_as == STATIC else 0.995)
    else:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_compressed_tensors_with_a_scheme_for_some_layers(tmp_path):
    folder = packed(
        tmp_path, most=config_group("W4A16"), down=config_group("W8A16 asymmetric", "re:.*down_proj")
    )
    found = quantized.answers(folder, dtype="float32")
    torch.testing.assert_close(found, formats.transformers_logprobs(folder, PROMPTS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "targets",
    [["Linear", "re:.*_proj", LAYER], ["re:model.*", "re:.*down_proj", "Linear"], ["Linear", "Linear"]],
)
def test_the_group_of_a_layer_is_the_librarys_choice(targets, tmp_path):
    from compressed_tensors.utils import match_targets

    groups = {f"group_{i}": config_group("W4A16", target) for i, target in enumerate(targets)}
    by_target = dict(zip(targets, groups, strict=True))
    expected = by_target[match_targets(LAYER, torch.nn.Linear(1, 1), by_target)[0]]
    one_layer(tmp_path, {"config_groups": groups}, VARIANTS["gptq 4 128"][1])
    assert open_weights(tmp_path).checkpoint.format.declared_scheme(LAYER) == expected


def test_rotations_at_run_time_are_refused(tmp_path):
    transforms = {"config_groups": {"R4": {"apply": [{"location": "input"}, {"location": "weight_input"}]}}}
    announcement = {"config_groups": {"group_0": config_group("W4A16")}, "transform_config": transforms}
    tiny.write_json(tmp_path / "config.json", {"quantization_config": announcement})
    with pytest.raises(ValueError, match="transform R4 rotates activations at run time"):
        open_weights(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16", "W8A8"])
def test_a_real_model_packed_by_compressed_tensors(smollm, scheme, tmp_path):
    import transformers

    text = "The river rises in the northern hills, and flows south for many miles before it meets the sea."
    prompt = transformers.AutoTokenizer.from_pretrained(smollm).encode(text)
    folder = formats.packed_by_compressed_tensors(smollm, tmp_path, {"group_0": config_group(scheme)}, prompt)
    with engine(folder, dtype="float32", graph_mode="none") as llm:
        found = quantized.logprobs(llm, [prompt])
    expected = formats.transformers_logprobs(folder, [prompt])
    cosine = quantized.cosines(found, expected).mean()
    error = (found - expected).abs().max()
    print(f"{scheme}: mean cosine {cosine:.5f}, largest error {error:.1e}")
    assert cosine > 0.995 and (scheme == "W8A8" or error < 1e-3)
