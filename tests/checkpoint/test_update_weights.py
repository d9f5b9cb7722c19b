"""`LLM.update_weights`: afterwards the engine is that of the new weights, as transformers computes them."""

import gc
import weakref

import pytest
import torch

from nano_npu.workers import worker
from tests.support import formats, heads, inside, judge, quantized, tiny
from tests.support.quantized import usually

PROMPTS = [tiny.prompt(21), tiny.prompt(9, 1)]
OLD = {"block_size": 4, "num_blocks": 32, "max_model_len": 64}


def check(llm, folder):
    """The prompts are the same each time, so a prefix that was kept would show."""
    replays = llm.stats()["graph_replays"]
    judge.check(folder, judge.generate(llm, PROMPTS, 4))
    assert llm.stats()["graph_replays"] > replays


FAMILIES = ["llama", "qwen3_moe", "deepseek_v3", "qwen3_next", "deepseek_v32", "qwen3_5_moe", "qwen3_vl_moe"]


@pytest.mark.parametrize("family", usually(FAMILIES, *FAMILIES[:4]))
def test_from_a_folder_and_from_tensors(family):
    old, new = tiny.build(family), tiny.build(family, seed=1)
    with judge.engine(old, **OLD) as llm:
        check(llm, old)
        llm.update_weights(new)
        check(llm, new)
        llm.update_weights(tiny.reference(old).state_dict())  # its experts are stacked, unlike the folder's
        check(llm, old)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dp_size": 2}])
def test_two_ranks(options):
    new = tiny.build("qwen3_moe", seed=1)
    tensors = tiny.read_weights(new)
    with judge.engine(tiny.build("qwen3_moe"), tp_size=2, **OLD | options) as llm:
        judge.generate(llm, PROMPTS, 4)
        llm.update_weights(tiny.reference(new).named_parameters())
        del tensors["model.layers.1.mlp.experts.7.up_proj.weight"]  # with two groups, only rank 1 reads it
        with pytest.raises(ValueError, match=r"experts\.7\.up_proj\.weight is missing"):
            llm.update_weights(tensors)
        check(llm, new)


def test_from_dummy_weights_to_a_tied_models_parameters():
    new = tiny.build("llama", tie_word_embeddings=True)
    with judge.engine(new, load_format="dummy", **OLD) as llm:
        llm.update_weights(tiny.reference(new).named_parameters())
        check(llm, new)


def test_tensors_keep_the_config_of_the_last_folder():
    new = tiny.build("llama", seed=1, rms_norm_eps=0.1)
    with judge.engine(tiny.build("llama"), **OLD) as llm:
        llm.update_weights(new)
        llm.update_weights(tiny.read_weights(new))
        check(llm, new)


def test_a_picture_is_encoded_again():
    new = tiny.build("qwen3_vl", seed=1)
    prompt = {"prompt_token_ids": [5, tiny.IMAGE, 6], "multi_modal_data": {"image": tiny.image()}}
    with judge.engine(tiny.build("qwen3_vl"), max_image_tokens=64, graph_mode="none") as llm:
        judge.generate(llm, prompt, 2)
        llm.update_weights(new)
        judge.check(new, judge.generate(llm, prompt, 2), [[tiny.image()]])


def test_a_vision_tower_that_was_left_out_stays_out():
    new = tiny.build("qwen3_5", seed=1)
    with judge.engine(tiny.build("qwen3_5"), max_images=0, graph_mode="none") as llm:
        llm.update_weights(new)
        judge.check(new, judge.generate(llm, PROMPTS, 2))


def test_with_a_draft_head():
    old, new = heads.target("deepseek_v3", seed=1), heads.target("deepseek_v3")
    with judge.engine(old, speculative_config={"method": "mtp"}, **OLD) as llm:
        judge.generate(llm, PROMPTS, 4)
        llm.update_weights(new)
        check(llm, new)


@pytest.mark.parametrize("quantization", usually(["w8a8", "w8a16"], "w8a8"))
def test_quantising_at_load(quantization):
    new = tiny.build("qwen3_moe", seed=1)
    options = OLD | {"quantization": quantization}
    with judge.engine(tiny.build("qwen3_moe"), **options) as llm, judge.engine(new, **options) as fresh:
        llm.update_weights(new)
        found, expected = (
            [x.outputs[0].logprobs for x in judge.generate(each, PROMPTS, 4)] for each in (llm, fresh)
        )
    assert found == expected


@pytest.mark.parametrize("format", [formats.gptq(), formats.fp8([16, 32])])
def test_a_quantised_folder(format, tmp_path):
    new, floats = formats.converted(tiny.build("llama", seed=1), tmp_path, *format)
    with judge.engine(tiny.build("llama"), **OLD) as llm:
        llm.update_weights(new)
        check(llm, floats)


def test_a_modelslim_folder_whose_offsets_are_zeros(tmp_path):
    folder, _ = quantized.modelslim(tiny.build("llama"), tmp_path, {"mlp": "W8A8", "": "W8A8_DYNAMIC"})
    assert any(name.endswith("q_proj.weight_offset") for name in tiny.read_weights(folder))
    with judge.engine(folder, graph_mode="none") as llm:
        (before,) = judge.generate(llm, PROMPTS[:1], 4)
        llm.update_weights(folder)
        (after,) = judge.generate(llm, PROMPTS[:1], 4)
    assert after.outputs == before.outputs


def test_bad_weights_leave_the_old_model():
    old = tiny.build("llama")
    new = tiny.read_weights(tiny.build("llama", seed=1))
    last = "model.norm.weight"
    bad = {
        f"{last} is missing": {name: tensor for name, tensor in new.items() if name != last},
        rf"{last} is \[3\]": new | {last: torch.ones(3)},
        "unexpected tensor, value_head": new | {"value_head.weight": torch.ones(3)},
        "pairs of a name and a tensor": list(new.values()),
        "must be a folder": tiny.reference(old),
        "holds another model": tiny.build("llama", num_hidden_layers=1),
        "does not exist": "/no/such/folder",
    }
    with judge.engine(old, **OLD) as llm:
        for message, source in bad.items():
            with pytest.raises(ValueError, match=message):
                llm.update_weights(source)
        check(llm, old)


@pytest.mark.parametrize("family", usually(["deepseek_v3", "qwen3_next", "qwen3_vl"], "deepseek_v3"))
def test_the_old_model_is_freed_first_and_a_later_failure_closes_the_engine(family, monkeypatch):
    def fail(*_):
        alive.extend(each() for each in old if each() is not None)
        raise MemoryError

    with judge.engine(tiny.build(family), **OLD) as llm:
        judge.generate(llm, PROMPTS, 4)
        alive = []
        model = inside.model(llm)
        old = [
            weakref.ref(x)
            for x in (model, model.embed.table, model.layers[-1].mlp, model.layers[-1].mixer.core)
        ]
        del model
        monkeypatch.setattr(worker, "load", fail)
        gc.disable()
        try:
            with pytest.raises(RuntimeError, match="MemoryError"):
                llm.update_weights(tiny.build(family))
        finally:
            gc.enable()
        assert not alive
        with pytest.raises(ValueError, match="closed"):
            judge.generate(llm, PROMPTS, 4)
