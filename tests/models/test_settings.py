"""No setting of a config is ignored, and a missing one means what it means in transformers."""

import pytest
import transformers

from nano_npu.model_config import ModelConfig
from nano_npu.models import find_family
from tests.support import judge, tiny

ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
OTHER_KEYS = ("routed_scaling_factor", "sliding_window", "tie_word_embeddings", "query_pre_attn_scalar")


def read(folder, values, **overrides):
    tiny.write_json(folder / "config.json", values)
    config = ModelConfig(folder, overrides)
    find_family(config)
    return config


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_missing_keys_have_the_defaults_of_transformers(name, tmp_path):
    values = tiny.config(name)
    for part in (values, values.get("text_config", {})):
        for key in (*ROPE_KEYS, *OTHER_KEYS, "rope_parameters", "rope_scaling"):
            part.pop(key, None)
    if name in ("qwen2", "qwen3", "qwen3_moe"):
        values["use_sliding_window"] = True
    ours = read(tmp_path, values)
    top = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = top.get_text_config()

    rope = theirs.rope_parameters.get("full_attention", theirs.rope_parameters)
    assert [ours.rope[key] for key in ROPE_KEYS] == [rope.get(key, 1) for key in ROPE_KEYS]
    assert ours.get("routed_scaling_factor", 1) == getattr(theirs, "routed_scaling_factor", 1)
    assert ours.get("tie_word_embeddings", False) == top.tie_word_embeddings
    for key in ("sliding_window", "query_pre_attn_scalar"):
        assert ours.get(key) == getattr(theirs, key, None)


def test_gemma_3_as_transformers_saves_it(tmp_path):
    """That format has rope settings for each kind of layer."""
    folder = tiny.copy(tiny.build("gemma3_text", tie_word_embeddings=True), tmp_path)
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "sliding_attention" in tiny.read_config(folder)["rope_parameters"]
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(30)], 2, prompt_logprobs=1))


@pytest.mark.parametrize("name, stretched", [("llama", 8192), ("gemma3_text", 2048)])
def test_linear_scaling_stretches_the_context_as_in_vllm(name, stretched, tmp_path):
    values = tiny.config(name, rope_scaling={"type": "linear", "factor": 4})
    assert read(tmp_path, values).context_len == stretched


@pytest.mark.parametrize(
    "name, overrides, message",
    [
        ("llama", {"rope_scaling": {"factor": 4}}, "has no 'rope_type'"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "has no 'factor'"),
        ("llama", {"rope_sclaing": tiny.YARN_ROPE}, "did you mean 'rope_scaling'"),
        ("llama", {"max_position_embedding": 99}, "did you mean 'max_position_embeddings'"),
        ("llama", {"rope_scaling": tiny.YARN_ROPE | {"beta_fats": 8}}, "did you mean 'beta_fast'"),
        ("qwen3_5", {"text_config": {"rope_teta": 99}}, "did you mean 'rope_theta'"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("gemma3_text", {"final_logit_softcapping": 30}, "final_logit_softcapping is not supported"),
        ("gemma3_text", {"hidden_activation": "silu"}, "'silu' is not supported"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers.*each layer"),
        ("glm_moe_dsa", {"index_topk_pattern": "SF"}, "first layer has no picks"),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(name, overrides, message, tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config(name))
    with pytest.raises(ValueError, match=message):
        judge.engine(tmp_path, hf_overrides=overrides, load_format="dummy")


def test_real_keys_that_resemble_others_are_accepted(tmp_path):
    added = {"use_sliding_window": True, "moe_intermediate_size": 8, "pad_token_id": 0, "dtype": "float16"}
    read(tmp_path, tiny.config("mistral"), rope_scaling=tiny.LLAMA3_ROPE, **added)
    read(tmp_path, tiny.config("deepseek_v3"), rope_interleave=False, **added)
    read(tmp_path, tiny.config("qwen3_vl"), rope_scaling={"type": "linear", "factor": 2})
