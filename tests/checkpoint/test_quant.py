"""Quantised weights on cpu/: ModelSlim's own files, every form of each scheme, and quantising at load."""

import math
from itertools import product

import pytest
import torch

from tests.support import heads, judge, quantized, tiny
from tests.support.quantized import (
    MIXED,
    MODELSLIM,
    PROMPTS,
    answers,
    assert_near,
    biased_moe,
    engine,
    reference,
    rotate,
    slow_except,
)

HALF, AT_LOAD = ("bfloat16", "float16"), ("w8a8", "w8a16")
EXPERT_PARALLEL = {"tp_size": 2, "enable_expert_parallel": True}


@pytest.fixture
def modelslim(shared):
    return shared / "checkpoints/modelslim"


@pytest.fixture
def card_limits(monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", "1")


def assert_exact(found, floats):
    torch.testing.assert_close(found, reference(floats), atol=1e-3, rtol=0)


def refused(folder, message, **options):
    with pytest.raises(ValueError, match=message):
        engine(folder, **options)


# ModelSlim's own files


@pytest.mark.parametrize("dtype", slow_except(product(["auto", *HALF]), ("auto",), ("float16",)))
@pytest.mark.parametrize("name", MODELSLIM)
def test_modelslim_checkpoints(modelslim, name, dtype, monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", str(int(dtype != "auto")))
    with engine(modelslim / name, dtype=dtype) as llm:
        quantized.check_expected(llm, modelslim / name)


@pytest.mark.parametrize(
    "name, options",
    slow_except(
        [*product(MODELSLIM, [{"tp_size": 2}]), *product(MODELSLIM[3:], [EXPERT_PARALLEL])],
        ("moe-w4a8", {"tp_size": 2}),
    ),
    ids=str,
)
def test_modelslim_checkpoints_on_two_ranks(modelslim, name, options, card_limits):
    with engine(modelslim / name, dtype="bfloat16", **options) as llm:
        quantized.check_expected(llm, modelslim / name)


def test_float16_models_store_the_bits_of_their_scales(modelslim, tmp_path, card_limits):
    source = modelslim / "dense-w8a8"
    tensors, description = quantized.read(source)
    tensors |= {name: x.half() for name, x in tensors.items() if x.dtype == torch.bfloat16}
    tensors |= {name: x.view(torch.int32).long() for name, x in tensors.items() if "deq_scale" in name}
    quantized.write(tmp_path, tiny.read_config(source) | {"dtype": "float16"}, tensors, description)
    with engine(tmp_path, dtype="float16") as llm:
        quantized.check_expected(llm, source)


@pytest.mark.parametrize("name", ["moe-w8a8", "moe-w4a8", "moe-w4a16"])
def test_legacy_files_have_unpacked_int4_and_each_norm_twice(modelslim, name, tmp_path):
    source, kind = modelslim / name, name.removeprefix("moe-")
    tensors, description = quantized.read(source)
    for key, x in list(tensors.items()):
        if key.endswith(".weight") and description[key].startswith("W4"):
            tensors[key] = torch.stack([x << 4 >> 4, x >> 4], dim=1).flatten(0, 1)
        elif key.endswith("scale_bias"):
            del tensors[key]
        elif "norm." in key:
            copy = key.replace("norm.", "norm.module.")
            tensors[copy], description[copy] = x.clone(), kind.upper()
    del description["version"]
    files = f"quant_model_weight_{kind}.safetensors", f"quant_model_description_{kind}.json"
    quantized.write(tmp_path, tiny.read_config(source), tensors, description, *files)
    with engine(tmp_path) as llm:
        quantized.check_expected(llm, source)


@pytest.mark.parametrize(
    "stem, has_index", [("quant_model_weights", True), ("quant_model_weight_w8a8", False), ("mine", True)]
)
def test_shards_that_split_layers_and_hold_cache_scales(modelslim, stem, has_index, tmp_path):
    source = modelslim / "dense-w8a8"
    tensors, description = quantized.read(source)
    for role in ("k_proj.kv_cache_scale", "v_proj.kv_cache_offset", "fa_q.scale", "fa_v.offset"):
        name = f"model.layers.0.self_attn.{role}"
        tensors[name], description[name] = torch.ones(256), "C8"
    files = {name: f"{stem}-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        shard = {name: x for name, x in tensors.items() if files[name] == file}
        quantized.write(
            tmp_path, tiny.read_config(source), shard, description | {"kv_cache_type": "C8"}, file
        )
    if has_index:
        tiny.write_json(tmp_path / f"{stem}.safetensors.index.json", {"weight_map": files})
    with engine(tmp_path, quantization="modelslim") as llm:
        quantized.check_expected(llm, source)


def test_a_stored_head_wins_over_a_tied_one(modelslim, tmp_path):
    source = modelslim / "dense-w8a8-dynamic"
    quantized.write(
        tmp_path, tiny.read_config(source) | {"tie_word_embeddings": True}, *quantized.read(source)
    )
    with engine(tmp_path) as llm:
        quantized.check_expected(llm, source)


def test_a_lost_chat_template_stops_only_chat(modelslim):
    with engine(modelslim / "moe-w8a8", graph_mode="none") as llm:
        with pytest.raises(ValueError, match="no chat template"):
            llm.chat([{"role": "user", "content": "Hi"}])
        assert len(judge.generate(llm, ["Hi"], 2)[0].outputs[0].token_ids) == 2


# Every form of each scheme

WEIGHT_ONLY = ["W8A16", "W8A16/32", "W8A16/all", "W4A16", "W4A16/32"]
INT8_INPUTS = ["W8A8", "W8A8/all", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC", "W4A8_DYNAMIC/64"]


@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_weight_only_schemes_equal_their_float_weights(scheme, tmp_path):
    folder, floats = quantized.modelslim(biased_moe(), tmp_path, {"": scheme})
    assert_exact(answers(folder, dtype="float32"), floats)


@pytest.mark.parametrize("dtype", slow_except(product(HALF), ("bfloat16",)))
@pytest.mark.parametrize("scheme", [*WEIGHT_ONLY, *INT8_INPUTS, "mixed"])
def test_every_scheme_within_the_cards_limits(scheme, dtype, tmp_path, card_limits):
    folder, floats = quantized.modelslim(biased_moe(), tmp_path, MIXED if scheme == "mixed" else {"": scheme})
    assert_near(answers(folder, dtype=dtype), floats)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*WEIGHT_ONLY, *INT8_INPUTS, "mixed"])
def test_every_scheme_on_two_ranks(scheme, tmp_path):
    folder, floats = quantized.modelslim(biased_moe(), tmp_path, MIXED if scheme == "mixed" else {"": scheme})
    check = assert_exact if scheme in WEIGHT_ONLY else assert_near
    check(answers(folder, dtype="float32", tp_size=2), floats)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W8A8_DYNAMIC", "W4A8_DYNAMIC", "W4A16/32"])
def test_one_expert_on_each_rank(scheme, tmp_path, card_limits):
    source = tiny.build("qwen3_moe", real_heads=True, num_experts=2, num_experts_per_tok=1)
    folder, floats = quantized.modelslim(source, tmp_path, {"experts": scheme})
    assert_near(answers(folder, dtype="float16", **EXPERT_PARALLEL), floats)


def test_a_lone_row_that_belongs_to_other_experts(tmp_path, card_limits):
    """Whichever expert the token chooses, the other kind gets no row, and may point at none past the end."""
    source = tiny.build("qwen3_moe", real_heads=True, num_experts=2, num_experts_per_tok=1)
    folder, floats = quantized.modelslim(source, tmp_path, {r"experts\.0": "W4A8_DYNAMIC"})
    with engine(folder, dtype="bfloat16", graph_mode="none") as llm:
        assert quantized.cosines(quantized.logprobs(llm, [[7]]), tiny.logits(floats, [7])) > 0.995


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v32", "qwen3_5", "qwen3_vl"])
def test_other_families_read_quantised_layers(family, tmp_path):
    """MLA multiplies by one of them from the other side, and a gated delta net splits one in three."""
    folder, floats = quantized.modelslim(tiny.build(family), tmp_path, {"": "W8A16/16"})
    prompt, images = {"prompt_token_ids": PROMPTS[0]}, []
    if family in tiny.VISION_FAMILIES:
        ids, images = [1, tiny.VISION_START, tiny.IMAGE, tiny.VISION_END, 2], [tiny.image()]
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": images}}
    with judge.engine(folder) as llm:
        judge.check(floats, judge.generate(llm, [prompt], 4), [images])


def test_mla_with_static_scales(tmp_path):
    folder, floats = quantized.modelslim(tiny.build("deepseek_v2"), tmp_path, {"": "W8A8"})
    assert_near(answers(folder), floats)


@pytest.mark.parametrize(
    "settings, options",
    [
        ({"group_size": 32}, {}),
        ({"group_size": 32, "symmetric": False}, {}),
        ({"strategy": "channel", "symmetric": False}, {}),
        pytest.param({"group_size": 32, "symmetric": False}, {"tp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_compressed_tensors(settings, options, tmp_path):
    pytest.importorskip("compressed_tensors")
    folder, floats = quantized.compressed_tensors(biased_moe(), tmp_path, **settings)
    assert_exact(answers(folder, dtype="float32", **options), floats)


# Quantising at load


@pytest.mark.parametrize(
    "family, quantization",
    slow_except(
        product(tiny.FAMILIES, AT_LOAD),
        ("deepseek_v32", "w8a8"),
        ("qwen3_5_moe", "w8a16"),
        ("qwen3_vl_moe", "w8a8"),
    ),
)
def test_quantising_at_load(family, quantization, card_limits):
    folder = quantized.real_heads(family)
    assert_near(answers(folder, quantization=quantization, dtype="bfloat16"), folder)


def operators_used(folder, monkeypatch, **options):
    """For each matmul operator, the outputs N of its weights in one step."""
    from nano_npu import cpu

    used = {}
    for name in ("linear", "npu_quant_matmul", "npu_weight_quant_batchmatmul"):

        def spy(*args, name=name, operator=getattr(cpu, name), **kwargs):  # noqa: B008
            result = operator(*args, **kwargs)
            used.setdefault(name, set()).add(result.shape[1])
            return result

        monkeypatch.setattr(cpu, name, spy)
    with engine(folder, graph_mode="none", **options) as llm:
        assert math.isfinite(judge.generate(llm, [[1, 2]], 1)[0].outputs[0].cumulative_logprob)
    return used


@pytest.mark.parametrize(
    "quantization, expected",
    [
        ("w8a8", {"linear": {8, 320}, "npu_quant_matmul": {256, 64}}),
        ("w8a16", {"linear": {8}, "npu_weight_quant_batchmatmul": {256, 64, 320}}),
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_routers_stay_float_and_only_w8a16_takes_the_head(
    quantization, expected, tied, tmp_path, monkeypatch
):
    config = tiny.config("qwen3_moe", vocab_size=320, tie_word_embeddings=tied)
    tiny.write_json(tmp_path / "config.json", config)
    assert operators_used(tmp_path, monkeypatch, load_format="dummy", quantization=quantization) == expected


def test_a_matrix_too_large_for_the_operators_stays_float(tmp_path, monkeypatch):
    config = tiny.config("llama", vocab_size=320, intermediate_size=2**16, num_hidden_layers=1)
    tiny.write_json(tmp_path / "config.json", config)
    used = operators_used(tmp_path, monkeypatch, load_format="dummy", quantization="w8a16")
    assert used["linear"] == {2**17, 64} and 320 in used["npu_weight_quant_batchmatmul"]


@pytest.mark.parametrize(
    "family, quantization",
    slow_except(product(tiny.FAMILIES, AT_LOAD), ("deepseek_v32", "w8a16"), ("qwen3_5_moe", "w8a8")),
)
def test_dummy_weights(family, quantization, tmp_path, card_limits):
    tiny.write_json(tmp_path / "config.json", tiny.config(family, real_heads=True))
    with engine(tmp_path, load_format="dummy", quantization=quantization, dtype="float16") as llm:
        assert math.isfinite(judge.generate(llm, [[1, 2]], 3)[0].outputs[0].cumulative_logprob)


# Drafts


def drafted(folder, speculative_config, **options):
    with judge.engine(folder, speculative_config=speculative_config, **options) as llm:
        results = judge.generate(llm, PROMPTS, 16)
        return results, llm.stats()["accepted_tokens"] / llm.stats()["draft_tokens"]


def eagle3_pair():
    target = heads.target("llama", num_hidden_layers=4)
    return target, {"method": "eagle3", "model": str(heads.eagle3(target, [0, 1, 2]))}


def test_a_float_draft_serves_a_quantised_target(tmp_path):
    target, speculative = eagle3_pair()
    folder, floats = quantized.modelslim(target, tmp_path, {"": "W4A16/32"})
    results, acceptance = drafted(folder, speculative)
    judge.check(floats, results)
    assert acceptance > 0.2
    assert drafted(target, speculative, quantization="w8a8")[1] > 0.2


def test_a_draft_reads_a_rotated_target_as_it_was_before(tmp_path):
    target, speculative = eagle3_pair()
    results, acceptance = drafted(rotate(target, tmp_path), speculative)
    judge.check(target, results)
    assert acceptance == drafted(target, speculative)[1]
    (tmp_path / "optional/quarot.safetensors").unlink()
    refused(tmp_path, "quarot.safetensors is missing", speculative_config=speculative)


def test_a_float_mtp_layer_in_a_quantised_checkpoint(tmp_path):
    schemes = {r"layers\.2\.": "FLOAT", "": "W8A16"}
    folder, floats = quantized.modelslim(heads.target("deepseek_v3"), tmp_path, schemes)
    results, acceptance = drafted(folder, {"method": "mtp"})
    judge.check(floats, results)
    assert acceptance > 0.2


# Refusals

LAYER = "model.layers.0.self_attn.o_proj"


def changed(tmp_path, tensors=(), description=(), schemes=None):
    folder, _ = quantized.modelslim(biased_moe(), tmp_path, schemes or {"": "W8A8_DYNAMIC"})
    stored, described = quantized.read(folder)
    stored = {name: x for name, x in (stored | dict(tensors)).items() if x is not None}
    return quantized.write(folder, tiny.read_config(folder), stored, described | dict(description))


@pytest.mark.parametrize(
    "scheme", ["W8A8S", "W16A16SC", "NF4", "WFP8AFP8_DYNAMIC", "W8A8_MXFP8", "W4A4_FLATQUANT_DYNAMIC"]
)
def test_other_schemes_are_refused_by_layer_and_name(scheme, tmp_path):
    folder = changed(tmp_path, description={f"{LAYER}.weight": scheme})
    refused(folder, f"{LAYER} is quantised as {scheme}, .* Convert the model to bfloat16")


@pytest.mark.parametrize(
    "role", ["heads_rotation", "kronecker_rotation_m", "clip_ratio", "div.mul_scale", "weight_g_idx"]
)
def test_work_at_run_time_is_refused(role, tmp_path):
    folder = changed(tmp_path, {f"{LAYER}.{role}": torch.ones(4), f"{LAYER}.weight": None})
    refused(folder, f"{LAYER}.{role} asks .* at run time")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"description": {"metadata": {"quarot": {}}}}, "QuaRot's online rotations"),
        (
            {"description": {f"{LAYER}.weight": "FLOAT"}},
            f"{LAYER} .* I8, with no entry in a quant_model_desc",
        ),
        ({"schemes": {"o_proj": "W8A8_DYNAMIC/32"}}, f"{LAYER} is W8A8_DYNAMIC with scales per group"),
        ({"tensors": {f"{LAYER}.weight_offset": torch.ones(128, 1)}}, f"{LAYER} .* with weight offsets"),
        ({"tensors": {f"{LAYER}.weight_scale": None}}, f"{LAYER}.weight_scale is missing"),
        ({"tensors": {f"{LAYER}.smooth": torch.ones(4)}}, f"unexpected tensor, {LAYER}.smooth"),
        ({"tensors": {"model.layers.0.mlp.experts.3.up_proj.bias": torch.ones(256)}}, "experts.3.* a bias"),
    ],
    ids=["rotation", "undescribed", "groups", "offsets", "missing", "unexpected", "expert bias"],
)
def test_a_layer_that_cannot_run(changes, message, tmp_path):
    refused(changed(tmp_path, **changes), message)


def test_a_bias_that_mla_cannot_absorb(tmp_path):
    folder, bias = tiny.copy(tiny.build("deepseek_v2"), tmp_path), "model.layers.1.self_attn.kv_b_proj.bias"
    tiny.write_weights(folder, tiny.read_weights(folder) | {bias: torch.ones(192)})
    refused(folder, "layers.1.self_attn.kv_b_proj has a bias")


def packed_as(**weights):
    return {"format": "pack-quantized", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    "config, role, dtype, name",
    [
        (None, "weight", torch.float8_e5m2, "FP8, but config.json has no quantization_config"),
        ({"quant_method": "gptq", "bits": 3}, "qweight", torch.int32, "gptq with 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "B", torch.int32, ".*marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "qweight", torch.int32, "awq .* gemv"),
        ({"quant_method": "bitsandbytes"}, "weight", torch.uint8, "bitsandbytes"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized"}, "weight", torch.int8, ".*int-q"),
        (packed_as(num_bits=3), "weight_packed", torch.int32, "int3 in .*pack-q"),
        (packed_as(num_bits=4, type="float"), "weight_packed", torch.uint8, "float4 in"),
    ],
)
def test_other_tools_formats_are_refused(config, role, dtype, name, tmp_path):
    weights = tiny.read_weights(tiny.copy(tiny.build("qwen3"), tmp_path))
    del weights[f"{LAYER}.weight"]
    tiny.write_weights(tmp_path, weights | {f"{LAYER}.{role}": torch.zeros(8, 8, dtype=dtype)})
    tiny.write_json(tmp_path / "config.json", tiny.read_config(tmp_path) | {"quantization_config": config})
    refused(tmp_path, f"{LAYER} is quantised as {name}.* Convert the model to bfloat16")


@pytest.mark.parametrize(
    "scheme, width, message",
    [
        ("W4A16/16", 256, "group size of .*experts.0.gate_proj is 16, but an Ascend card needs 32"),
        (
            "W4A8_DYNAMIC",
            96,
            "inputs of the W4A8 layer .*experts.0.down_proj is 96, .* enable_expert_parallel",
        ),
    ],
)
def test_the_cards_limits_are_named_at_start_up(scheme, width, message, tmp_path, card_limits):
    source = tiny.build("qwen3_moe", real_heads=True, num_hidden_layers=1, moe_intermediate_size=width)
    refused(quantized.modelslim(source, tmp_path, {"experts": scheme})[0], message, dtype="bfloat16")


@pytest.mark.slow
def test_a_layout_that_cuts_through_groups(tmp_path):
    folder, _ = quantized.modelslim(tiny.build("qwen3_moe"), tmp_path, {"experts": "W4A16/32"})
    refused(
        folder, "down_proj has a scale for each 32 of its 96 inputs, .* enable_expert_parallel", tp_size=2
    )


def test_two_sets_of_weights_in_one_folder(tmp_path):
    folder = changed(tmp_path)
    tiny.write_weights(folder, quantized.read(folder)[0], "quant_model_weight_w8a8.safetensors")
    refused(folder, "both .*w8a8.safetensors and .*weights.safetensors hold .*; remove the stale file")


def test_the_option_must_fit_the_weights(tmp_path):
    refused(changed(tmp_path), "'w8a8' is for float weights, and these are quantised", quantization="w8a8")
    refused(biased_moe(), "'modelslim' needs a quant_model_description.json", quantization="modelslim")
