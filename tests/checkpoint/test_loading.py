"""Checkpoints in the forms that users bring, and one clear message for each that cannot be served."""

import math
import shutil

import pytest
import torch

from nano_npu import LLM
from tests.support import heads, judge, tiny


@pytest.fixture
def folder(tmp_path):
    return tiny.copy(tiny.build("qwen3"), tmp_path / "model")


@pytest.fixture(scope="module")
def llm():
    with judge.engine(tiny.build("qwen3"), max_model_len=32) as llm:
        yield llm


@pytest.fixture
def sharded(folder):
    (folder / "model.safetensors").unlink()
    tiny.reference(tiny.build("qwen3")).save_pretrained(folder, max_shard_size="150KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    return shards


def answers(folder, **options):
    with judge.engine(folder, graph_mode="none", **options) as llm:
        return judge.generate(llm, [tiny.prompt(20)], 4)


def edit_config(folder, **changes):
    tiny.write_json(folder / "config.json", tiny.read_config(folder) | changes)


def edit_weights(folder, changes):
    weights = tiny.read_weights(folder) | changes
    tiny.write_weights(folder, {name: tensor for name, tensor in weights.items() if tensor is not None})


def refused(folder, message, **options):
    with pytest.raises(ValueError, match=message) as caught:
        judge.engine(folder, **options)
    assert "\n" not in str(caught.value)


# Forms


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_as_transformers_saves_it_today(family, tmp_path):
    """Its config has the new spellings, its weights are float32 shards, and some lay experts out anew."""
    published = tiny.build(family, **{"rope_scaling": tiny.LLAMA3_ROPE} if family == "llama" else {})
    tiny.reference(published).save_pretrained(tmp_path, max_shard_size="300KB")
    for processor in published.glob("preprocessor_config.json"):
        shutil.copy(processor, tmp_path)
    saved = tiny.read_config(tmp_path)
    assert "rope_parameters" in saved.get("text_config", saved) and "torch_dtype" not in saved
    assert (tmp_path / "model.safetensors.index.json").exists()
    judge.check(published, answers(tmp_path))


def test_the_index_decides_which_files_are_read(folder, sharded):
    tiny.write_weights(folder, {"output.weight": torch.zeros(1)}, "consolidated.safetensors")
    judge.check(tiny.build("qwen3"), answers(folder))


def test_float16_weights():
    folder = tiny.build("qwen2", dtype="float16")
    judge.check(folder, answers(folder))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_tied_head_that_is_not_stored(family):
    folder = tiny.build(family, tie_word_embeddings=True)
    assert "lm_head.weight" not in tiny.read_weights(folder)
    judge.check(folder, answers(folder))


def test_a_tied_head_that_is_stored_anyway(tmp_path):
    tied = tiny.build("llama", tie_word_embeddings=True)
    edit_weights(
        tiny.copy(tied, tmp_path), {"lm_head.weight": tiny.read_weights(tied)["model.embed_tokens.weight"]}
    )
    judge.check(tied, answers(tmp_path))


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_5_moe"])
def test_an_mtp_layer_is_left_alone_without_speculation(family):
    judge.check(heads.target(family), answers(heads.target(family)))


def test_qwen3_5_saved_without_its_vision_tower(tmp_path):
    import transformers

    whole = tiny.build("qwen3_5")
    transformers.Qwen3_5ForCausalLM.from_pretrained(whole, dtype=torch.float32).save_pretrained(tmp_path)
    assert not any("visual" in name for name in tiny.read_weights(tmp_path))
    judge.check(whole, answers(tmp_path))


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v32", "qwen3_5_moe", "qwen3_vl_moe"])
def test_dummy_weights_need_only_the_config(family, tmp_path):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny.write_json(tmp_path / "config.json", tiny.config(family) | {"quantization_config": fp8})
    first, second = (answers(tmp_path, load_format="dummy")[0].outputs[0] for _ in range(2))
    assert len(first.token_ids) == 4 and math.isfinite(first.cumulative_logprob)
    assert first.token_ids == second.token_ids
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_an_unset_max_model_len_is_cut_to_the_pool(folder, caplog):
    with judge.engine(folder, max_model_len=None, block_size=4, num_blocks=6) as llm:
        (result,) = judge.generate(llm, [tiny.prompt(20)], None)
    assert len(result.outputs[0].token_ids) == 4 and result.outputs[0].finish_reason == "length"
    assert "max_model_len is cut from 2048 to the 24 tokens" in caplog.text


# Models that cannot be served


def test_a_missing_folder(tmp_path):
    with pytest.raises(ValueError, match=r"folder .*nowhere does not exist; give a folder or a hub name"):
        LLM(tmp_path / "nowhere")


@pytest.mark.parametrize(
    "file, message",
    [
        ("config.json", "has no config.json; give a model's complete folder"),
        ("model.safetensors", "has no .safetensors weights; download them"),
    ],
)
def test_a_missing_file(folder, file, message):
    (folder / file).unlink()
    refused(folder, message)


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM .* not supported; use one of LlamaForCausalLM",
        ),
        (
            {"rope_scaling": {"rope_type": "longrope"}},
            "'longrope' is not supported; use linear, llama3 or yarn",
        ),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not supported; use a model with silu"),
        ({"hidden_size": None}, "has no 'hidden_size'; use the model's own file"),
        (
            {"intermediate_size": 96},
            r"gate_proj.weight is \[128, 64\], but config.json implies \[96, 64\]; use",
        ),
        ({"num_hidden_layers": 1}, "unexpected tensor, model.layers.1.*check that config.json belongs"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit_config(folder, **changes)
    refused(folder, message)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rope_scaling": {"rope_type": "linear"}}, "rope scaling 'linear' .* has no 'factor'; add it"),
        ({"rope_scaling": {"type": "yarn"}}, "rope scaling 'yarn' .* has no 'factor'; add it"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'llama3' .* has no 'low_freq_factor'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 0}}, "factor in config.json .* least 0.001, not 0"),
        ({"rope_theta": 0}, "rope_theta in config.json .* at least 1, not 0"),
    ],
)
def test_bad_rope_settings_are_refused_before_the_weights_load(folder, changes, message):
    (folder / "model.safetensors").unlink()  # loading would fail with another message
    refused(folder, message, hf_overrides=changes)
    edit_config(folder, **changes)
    refused(folder, message)


def test_a_bad_eos_token_id_is_refused_at_start_up(folder):
    edit_config(folder, eos_token_id="end")
    refused(folder, "eos_token_id in .* must be a list of integer token ids")


def test_an_unknown_architecture_is_named_before_the_keys_that_it_lacks(folder):
    tiny.write_json(folder / "config.json", {"architectures": ["GPT2LMHeadModel"], "n_positions": 1024})
    refused(folder, "GPT2LMHeadModel .* not supported; use one of")


def test_a_missing_shard(folder, sharded):
    sharded[1].unlink()
    refused(folder, f"{sharded[1].name} is missing; download it again")


@pytest.mark.parametrize("end", [0, 100, -1], ids=["empty", "in the header", "in the data"])
def test_a_truncated_shard(folder, sharded, end):
    sharded[1].write_bytes(sharded[1].read_bytes()[:end])
    refused(folder, f"{sharded[1].name} is truncated or corrupt .*; download it again")


@pytest.mark.parametrize(
    "family, name",
    [
        ("qwen3", "lm_head.weight"),
        ("qwen3", "model.layers.1.self_attn.k_norm.weight"),
        ("qwen2", "model.layers.0.self_attn.v_proj.bias"),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("qwen3_moe", "model.layers.0.mlp.experts.7.up_proj.weight"),
        ("qwen3_vl", "model.visual.merger.linear_fc2.bias"),
    ],
)
def test_a_missing_tensor(family, name, tmp_path):
    edit_weights(tiny.copy(tiny.build(family), tmp_path), {name: None})
    refused(tmp_path, f"{name} is missing from .*; check that config.json belongs")


@pytest.mark.parametrize(
    "overrides, name",
    [
        ({"attention_bias": True}, "model.layers.1.self_attn.o_proj.bias"),
        ({"mlp_bias": True}, "model.layers.1.mlp.down_proj.bias"),
    ],
)
def test_a_missing_bias_that_the_config_asks_for(overrides, name, tmp_path):
    edit_weights(tiny.copy(tiny.build("llama", **overrides), tmp_path), {name: None})
    refused(tmp_path, f"{name} is missing from .*; check that config.json belongs")


def test_a_pool_smaller_than_an_explicit_max_model_len(folder):
    message = "max_model_len=64 .* 15 blocks hold 60; lower max_model_len, or raise num_blocks"
    refused(folder, message, max_model_len=64, block_size=4, num_blocks=15)


def test_a_max_model_len_beyond_the_models_own(folder):
    refused(
        folder, "max_model_len=4096 is above the 2048 that this model allows; lower it", max_model_len=4096
    )


# Requests that cannot be served


@pytest.mark.parametrize(
    "prompt, message",
    [
        ("", "the prompt is empty; give at least one token"),
        ({"prompt_token_ids": []}, "the prompt is empty; give at least one token"),
        ("x" * 32, "too long: it has 32 tokens.* is 32 tokens; shorten it, .* or raise max_model_len=32"),
        ([1, 320], "token id 320 in the prompt is out of range; the vocabulary is 0 to 319"),
        ([-1], "token id -1 in the prompt is out of range; the vocabulary is 0 to 319"),
    ],
    ids=["no text", "no ids", "too long", "too high", "negative"],
)
def test_a_bad_prompt_is_refused_and_disturbs_nothing(llm, prompt, message):
    before = llm.stats()
    with pytest.raises(ValueError, match=message):
        judge.generate(llm, ["good", prompt], 4)
    assert llm.stats() == before
    judge.check(tiny.build("qwen3"), judge.generate(llm, ["good", "x" * 31], 4))
