"""LoRA adapters that PEFT itself has made and saved, against PEFT's own forward pass."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import formats, judge, tiny
from tests.support.quantized import usually

PROMPT = tiny.prompt(12)
ENDS = ["q_proj", "embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
# The family, changes to its config, and the adapter's settings.
VARIANTS = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "patterns": (
        "qwen2",
        {},
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2, r"^model\.layers\.1\..*_proj": 6, "proj": 1},
            "alpha_pattern": {"mlp.down_proj": 3},
            "bias": "all",
        },
    ),
    "dora": ("llama", {}, {"target_modules": "all-linear", "use_dora": True}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "both ends": ("llama", {"tie_word_embeddings": False}, {"target_modules": ENDS}),
    "ends kept tied": ("llama", TIED, {"target_modules": ENDS[:2], "ensure_weight_tying": True}),
    "saved modules": ("llama", TIED, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved and kept tied": (
        "llama",
        TIED,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "latent": ("deepseek_v3", {}, {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    "hybrid": ("qwen3_next", {}, {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}),
}


def trained(folder, base, **settings):
    """Saves an adapter whose trainable values have all moved, and returns PEFT's model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 16
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def check(llm, model):
    (result,) = judge.generate(llm, [PROMPT], 4)
    output = result.outputs[0]
    expected = model(torch.tensor([PROMPT + output.token_ids[:-1]])).logits[0, -4:].log_softmax(1)
    assert output.token_ids == expected.argmax(1).tolist()
    judge.check_logprobs(output.logprobs, expected)


def engine(folder, **options):
    return judge.engine(folder, graph_mode="none", **options)


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    tiny.write_json(path, json.loads(path.read_text()) | changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, trained(folder, tiny.build("llama"), target_modules="all-linear")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", usually(VARIANTS, "plain", "patterns", "dora", "tied embedding"))
def test_an_adapter_alone_loads_its_base(variant, tmp_path):
    family, changes, settings = VARIANTS[variant]
    model = trained(tmp_path, tiny.build(family, **changes), **settings)
    with engine(tmp_path) as llm:
        check(llm, model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings", [{"target_modules": "all-linear", "use_dora": True}, {"target_modules": ENDS}]
)
def test_two_ranks(settings, tmp_path):
    model = trained(tmp_path, tiny.build("llama"), **settings)
    with engine(tmp_path, tp_size=2) as llm:
        check(llm, model)


def test_where_the_base_comes_from(saved, tmp_path):
    folder = tiny.copy(saved[0], tmp_path)
    base = tiny.build("llama")
    tiny.write_json(folder / "config.json", tiny.read_config(base))  # a config, but no weights
    with engine(folder) as llm:
        check(llm, saved[1])

    edit_settings(folder, base_model_name_or_path="/another/machine")
    with pytest.raises(ValueError, match=r"only a LoRA adapter.*/another/machine does not exist"):
        engine(folder)
    with engine(base, adapter=str(folder)) as llm:
        check(llm, saved[1])
    with engine(tiny.copy(base, folder)) as llm:  # beside the weights
        check(llm, saved[1])


def test_a_tokenizer_saved_with_the_adapter_is_used(saved, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.build("llama"))
    tokenizer.chat_template = "Question: {{ messages[0].content }}"
    tokenizer.save_pretrained(tiny.copy(saved[0], tmp_path))
    with engine(tmp_path) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}])[0].prompt == "Question: Hi"


def test_it_is_merged_before_quantising(saved, tmp_path):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(saved[0], dtype=torch.float32)
    model.merge_and_unload().save_pretrained(tmp_path)
    with engine(saved[0], quantization="w8a16") as llm, engine(tmp_path, quantization="w8a16") as merged:
        (found,), (expected,) = (judge.generate(each, [PROMPT], 4) for each in (llm, merged))
    assert found.outputs[0].token_ids == expected.outputs[0].token_ids
    assert found.outputs[0].cumulative_logprob == pytest.approx(
        expected.outputs[0].cumulative_logprob, abs=0.01
    )


def test_an_adapter_as_new_weights(saved):
    with engine(tiny.build("llama")) as llm:
        llm.update_weights(saved[0])
        check(llm, saved[1])
        llm.update_weights(tiny.build("llama"))
        judge.check(tiny.build("llama"), judge.generate(llm, [PROMPT], 4))


@pytest.mark.parametrize(
    "name, value",
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("trainable_token_indices", [5]),
        ("lora_bias", True),
        ("use_next_years_variant", True),
    ],
)
def test_a_setting_that_cannot_be_merged_is_named(saved, tmp_path, name, value):
    edit_settings(tiny.copy(saved[0], tmp_path), **{name: value})
    with pytest.raises(ValueError, match=f"cannot be merged exactly, because of its {name}="):
        engine(tmp_path)


@pytest.mark.parametrize(
    "rename, message",
    [
        (lambda name: name.replace("layers.1.", "layers.7."), r"adapter_model.* unexpected .*layers\.7\."),
        (lambda name: None if "lora_B" in name else name, r"lora_B\.weight is missing"),
        (lambda name: None, "empty file"),
    ],
)
def test_no_tensor_is_ignored(saved, tmp_path, rename, message):
    stored = load_file(saved[0] / "adapter_model.safetensors")
    tensors = {rename(name): tensor for name, tensor in stored.items() if rename(name)}
    tiny.write_weights(tiny.copy(saved[0], tmp_path), tensors, "adapter_model.safetensors")
    with pytest.raises(ValueError, match=message):
        engine(tmp_path)


@pytest.mark.parametrize("name", ["r", "lora_alpha"])
def test_a_number_saved_as_text_is_named_on_a_line_of_its_own(saved, tmp_path, capsys, name):
    edit_settings(tiny.copy(saved[0], tmp_path), **{name: "4"})
    with pytest.raises(ValueError, match=f"{name} in adapter_config.json must be a number"):
        engine(tmp_path)
    printed = capsys.readouterr().err
    assert "Loading weights" in printed and printed.endswith("\n")


def test_a_quantised_base_is_refused(saved, tmp_path):
    base, _ = formats.converted(tiny.build("llama"), tmp_path, *formats.gptq())
    with pytest.raises(ValueError, match=r"quantised base weights \(gptq\)"):
        engine(base, adapter=str(saved[0]))
