"""Draft heads as they are published. A misread head only makes the engine slower, so these check the drafts.

tests/tools/compare_speculators.py compares them with the `speculators` library itself.
"""

import pytest
import torch

from nano_npu.config import SpeculativeConfig
from tests.support import heads, judge, tiny
from tests.support.quantized import rotate

PROMPT = tiny.prompt(20)
IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def target():
    return tiny.build("llama", num_hidden_layers=8)


def edited(head, place, drop=(), **settings):
    folder = tiny.copy(head, place)
    values = {key: value for key, value in tiny.read_config(folder).items() if key not in drop}
    tiny.write_json(folder / "config.json", values | settings)
    return folder


def to_speculators(head, method, **top):
    """The library keeps the layers' settings in a section, and the head's own at the top."""
    layers = tiny.read_config(head)
    for key in ("architectures", "dflash_config", *top):
        layers.pop(key, None)
    values = {"architectures": ["Speculator"], "speculators_model_type": method, "target_hidden_size": None}
    tiny.write_json(head / "config.json", values | {"transformer_layer_config": layers} | top)


def check_drafts(target, method, head, definition):
    found = heads.drafts_of(target, SpeculativeConfig(method, 3, str(head)), PROMPT)
    assert [drafts for _, drafts in found] == [definition.draft(known, 3)[0] for known, _ in found]


def eagle3(target, place, **settings):
    """A head whose drafts depend on the states that it reads, with the norms that its settings ask for."""
    head = edited(heads.eagle3(target), place, **settings)
    weights, generator = tiny.read_weights(head), torch.Generator().manual_seed(0)
    size = len(weights["fc.weight"])
    weights["fc.weight"] *= 2
    if settings.get("fc_norm"):
        weights |= {f"fc_norm.{i}.weight": 2 * torch.randn(size, generator=generator) for i in range(3)}
    if settings.get("norm_before_fc"):
        weights["input_norm.weight"] = 2 * torch.randn(3 * size, generator=generator)
    tiny.write_weights(head, weights)
    return head


@pytest.mark.parametrize("setting", ["norm_before_residual", "norm_output", "fc_norm", "norm_before_fc"])
def test_eagle3s_norms_in_the_speculators_format(target, setting, tmp_path):
    head = eagle3(target, tmp_path, **{setting: True})
    definition = heads.Eagle3(target, head)
    to_speculators(head, "eagle3", draft_vocab_size=240, **{setting: True})
    check_drafts(target, "eagle3", head, definition)


@pytest.mark.parametrize(
    "settings, inputs_of",
    [
        ({IDS: [1, 3, 7]}, [1, 3, 7]),
        ({"eagle_config": {IDS: [1, 3, 5]}}, [2, 4, 6]),
        ({"eagle_config": {IDS: [2, 3, 6]}}, [2, 3, 6]),
        ({"eagle_config": {"layer_ids": [1, 3, 7]}}, [1, 3, 7]),
        ({IDS: [1, 3, 7], "eagle_config": {IDS: [1, 3, 5]}}, [1, 3, 7]),
        ({"architectures": ["LlamaForCausalLM"]}, [2, 4, 5]),  # as EAGLE's own trainer writes it
    ],
    ids=str,
)
def test_each_spelling_of_eagle3s_layers(target, settings, inputs_of, tmp_path):
    head = eagle3(target, tmp_path, **settings)
    definition = heads.Eagle3(target, head)
    definition.inputs_of = inputs_of
    check_drafts(target, "eagle3", head, definition)


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_block_head_in_the_speculators_format(target, method, tmp_path):
    source = heads.block_head(method, target)
    head = edited(source, tmp_path)
    own = {"block_size": 4, "mask_token_id": 3, "aux_hidden_state_layer_ids": [1, 2], "markov_rank": 64}
    to_speculators(head, method, draft_vocab_size=tiny.VOCAB_SIZE, **own)
    check_drafts(target, method, head, heads.BlockHead(target, source))


def test_dspark_with_its_settings_at_the_top(target, tmp_path):
    """DeepSeek publishes its heads so."""
    source = heads.block_head("dspark", target)
    head = edited(source, tmp_path, ["dflash_config"], **tiny.read_config(source)["dflash_config"])
    check_drafts(target, "dspark", head, heads.BlockHead(target, source))


@pytest.mark.parametrize("method, settings", [("dflash", {}), ("dspark", {"markov_rank": 8})])
def test_a_block_head_with_dummy_weights(target, method, settings, tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config("qwen3") | heads.DFLASH | settings)
    speculative = SpeculativeConfig(method, 7, str(tmp_path))
    assert len(heads.drafts_of(target, speculative, PROMPT, load_format="dummy")[0][1]) == 7


SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}


@pytest.mark.parametrize(
    "method, num_drafts, kind, settings, message",
    [
        ("eagle3", 3, "dflash", {}, "an EAGLE3 head, or the method dflash"),
        ("dflash", 3, "dspark", {}, "a DFlash head, or the method dspark"),
        ("dspark", 3, "dflash", {}, "a DSpark head, or the method dflash"),
        ("dflash", 3, "dflash", {"speculators_model_type": "dflash2"}, "a DFlash head$"),
        ("dflash", 8, "dflash", {}, "holds 7 drafts; lower num_speculative_tokens"),
        ("dspark", 9, "dspark", {}, "holds 8 drafts; lower num_speculative_tokens"),
        ("dspark", 3, "dspark", {"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ("dflash", 3, "dflash", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("dflash", 3, "dflash", {"mask_token_id": tiny.VOCAB_SIZE}, "mask_token_id must be"),
        ("dflash", 3, "dflash", {"target_layer_ids": []}, "add target_layer_ids"),
        ("dflash", 3, "dflash", {"target_layer_ids": [0, 8]}, "not a DFlash head for this model"),
        ("dflash", 3, "dflash", SLIDING | {"sliding_window_non_causal": True}, "window that is not causal"),
        ("dflash", 3, "dflash", SLIDING | {"is_causal": False}, "window that is not causal"),
    ],
)
def test_a_head_that_would_be_misread_is_refused(
    target, method, num_drafts, kind, settings, message, tmp_path
):
    head = edited(heads.block_head(kind, target), tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        judge.engine(target, speculative_config=SpeculativeConfig(method, num_drafts, str(head)))


def test_a_rotated_model_cannot_lend_its_lm_head(tmp_path):
    target = heads.target("llama", num_hidden_layers=4)
    rotated, source = rotate(target, tmp_path), heads.block_head("dflash", target)
    head = edited(source, tmp_path / "head")
    with pytest.raises(ValueError, match="add the unquantised model's lm_head"):
        judge.engine(rotated, speculative_config=SpeculativeConfig("dflash", 3, str(head)))

    lm_head = tiny.read_weights(target)["lm_head.weight"]
    tiny.write_weights(head, tiny.read_weights(source) | {"lm_head.weight": lm_head})
    check_drafts(rotated, "dflash", head, heads.BlockHead(target, source))
