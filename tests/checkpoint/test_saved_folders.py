"""Folders as training and merging tools leave them, against transformers."""

import math
import pickle

import pytest
import transformers
from safetensors.torch import save_model

from nano_npu.model_config import ModelConfig
from nano_npu.models import ARCHITECTURES, find_family
from tests.support import judge, tiny

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def folder(tmp_path):
    return tiny.copy(tiny.build("llama"), tmp_path / "model")


def edit_config(folder, **changes):
    tiny.write_json(folder / "config.json", tiny.read_config(folder) | changes)


def check(folder, expected, **options):
    with judge.engine(folder, graph_mode="none", **options) as llm:
        judge.check(expected, judge.generate(llm, [tiny.prompt(40)], 4))


def shard(folder):
    (folder / "model.safetensors").unlink()
    tiny.reference(tiny.build("llama")).save_pretrained(folder, max_shard_size="100KB")


def test_the_end_token_of_a_tokenizer_saved_by_transformers_5(folder):
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=tiny.BOS)
    assert "added_tokens_decoder" not in (folder / "tokenizer_config.json").read_text()
    assert ModelConfig(folder).eos_token_ids == {tiny.BOS, tiny.EOS}


def test_rope_scaling_added_to_a_new_style_config(tmp_path):
    saved = tiny.copy(tiny.build("qwen2", rope_theta=10000.0), tmp_path / "saved")
    transformers.AutoConfig.from_pretrained(saved).save_pretrained(saved)
    edited = tiny.copy(saved, tmp_path / "edited")
    edit_config(edited, rope_scaling=YARN)
    check(edited, edited)
    check(saved, edited, hf_overrides={"rope_scaling": YARN})


NEW_STYLE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}
OLD_STYLE = {"rope_theta": 500, "rope_scaling": YARN}


@pytest.mark.parametrize(
    ("saved", "overrides", "expected"),
    [
        (NEW_STYLE | {"rope_scaling": YARN}, {}, ("yarn", 500, 4)),
        (NEW_STYLE, {"rope_theta": 900}, ("default", 900, None)),
        ({"text_config": NEW_STYLE}, {"text_config": {"rope_scaling": YARN}}, ("yarn", 500, 4)),
        (OLD_STYLE, {"rope_parameters": {"rope_type": "linear", "factor": 2}}, ("linear", 500, 2)),
        (OLD_STYLE, {"rope_scaling": None}, ("default", 500, None)),
    ],
)
def test_the_latest_word_on_rope_holds(tmp_path, saved, overrides, expected):
    tiny.write_json(tmp_path / "config.json", saved | {"max_position_embeddings": 64})
    rope = pickle.loads(pickle.dumps(ModelConfig(tmp_path, overrides))).rope  # as the other ranks get it
    assert (rope["rope_type"], rope["rope_theta"], rope.get("factor")) == expected


def test_a_missing_key_is_a_missing_attribute(tmp_path):
    tiny.write_json(tmp_path / "config.json", {"vision_config": {"depth": 2, "patch_size": 16}})
    config = ModelConfig(tmp_path, {"vision_config": {"depth": 1}})
    assert config.vision_config == {"depth": 1, "patch_size": 16}
    assert getattr(config, "sliding_window", None) is None
    with pytest.raises(ValueError, match="has no 'hidden_size'"):
        _ = config.head_dim


def test_a_stale_index_beside_one_file(folder):
    shard(folder)
    newer = tiny.build("llama", seed=1)
    tiny.reference(newer).save_pretrained(folder)
    assert (folder / "model.safetensors.index.json").exists()
    check(folder, newer)


def test_a_stale_index_beside_other_shards(folder):
    shard(folder)
    for path in list(folder.glob("model-*")):
        path.rename(path.with_name(path.name.replace("-of-0", "-of-1")))
    with pytest.raises(ValueError, match=r"lists other shards .* remove it"):
        judge.engine(folder)
    (folder / "model.safetensors.index.json").unlink()
    check(folder, tiny.build("llama"))


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_tied_table_stored_as_the_head(tmp_path, family):
    source = tiny.build(family, tie_word_embeddings=True)
    tiny.copy(source, tmp_path)
    save_model(tiny.reference(source), str(tmp_path / "model.safetensors"), {"format": "pt"})
    assert not any("embed_tokens" in name for name in tiny.read_weights(tmp_path))
    check(tmp_path, source)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_wrapped_or_missing_architecture(family):
    folder = tiny.build(family)
    (name,) = tiny.read_config(folder)["architectures"]
    for names in ([f"FSDP{name}"], [], None):
        assert find_family(ModelConfig(folder, {"architectures": names})) is ARCHITECTURES[name]
    classifier = name.partition("For")[0] + "ForSequenceClassification"
    with pytest.raises(ValueError, match=f"{classifier} .* not supported"):
        find_family(ModelConfig(folder, {"architectures": [classifier]}))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_clone_without_git_lfs(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ValueError, match=f"{name} is only a Git LFS pointer; run git lfs pull"):
        judge.engine(folder)


@pytest.mark.parametrize(
    ("key", "value"), [("rope_theta", math.nan), ("rms_norm_eps", "n/a"), ("head_dim", 1.5)]
)
def test_a_number_that_cannot_be_right(folder, key, value):
    edit_config(folder, **{key: value})
    with pytest.raises(ValueError, match=f"{key} in config.json .* must be an? (number|integer)"):
        judge.engine(folder)


def test_an_adapter_that_names_no_base_is_no_model(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")
    with pytest.raises(ValueError, match=r"LoRA adapter.* merge it"):
        judge.engine(folder)
