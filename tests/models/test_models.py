"""Every family gives transformers' tokens, and no feature of the engine changes one."""

import pytest
from PIL import Image

from nano_npu import SamplingParams
from nano_npu.attention import LatentAttention
from nano_npu.models.vision import VisionTower
from tests.support import judge, tiny

PLACEHOLDER = [tiny.VISION_START, tiny.IMAGE, tiny.VISION_END]

VARIANTS = {
    "llama3 rope": ("llama", {"rope_scaling": tiny.LLAMA3_ROPE}),
    "yarn rope": ("qwen3", {"rope_scaling": tiny.YARN_ROPE}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "biases, and no grouped heads": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ),
    "a dense layer among experts": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "grouped softmax routing": (
        "deepseek_v2",
        {
            "topk_method": "group_limited_greedy",
            "n_group": 2,
            "routed_scaling_factor": 4.0,
            "q_lora_rank": 32,
        },
    ),
    "three latent heads": ("deepseek_v3", {"num_attention_heads": 3, "num_key_value_heads": 3}),
}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_with_its_real_head_sizes(family):
    folder = tiny.build(family, real_heads=True)
    with judge.engine(folder) as llm:
        results = judge.generate(llm, [tiny.prompt(150), tiny.prompt(5), tiny.prompt(126, 1)], 6)
        (repeated,) = judge.generate(llm, [tiny.prompt(150)], 6)
    assert repeated.num_cached_tokens == 128
    judge.check(folder, [*results, repeated])
    assert repeated.outputs[0].token_ids == tiny.greedy(folder, tiny.prompt(150), 6)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_with_a_starved_pool_small_chunks_hits_and_graphs(family):
    folder = tiny.build(family)
    with judge.engine(folder, **judge.STARVED) as llm:
        results = judge.generate(llm, judge.related_prompts(), 24)
        stats = llm.stats()
    assert stats["preemptions"] and stats["cached_tokens"] and stats["graph_replays"]
    assert stats["used_blocks"] == 0
    judge.check(folder, results)


@pytest.mark.parametrize("family, overrides", VARIANTS.values(), ids=VARIANTS)
def test_a_variant_of_a_family(family, overrides):
    folder = tiny.build(family, **overrides)
    with judge.engine(folder, graph_mode="none") as llm:
        judge.check(folder, judge.generate(llm, [tiny.prompt(90)], 4, prompt_logprobs=1))


def test_smollm_with_a_starved_pool_small_chunks_hits_and_graphs(smollm):
    system = {"role": "system", "content": "You are brief."}
    questions = ["What is the capital of France?", "Count from one to ten.", "Why is the sky blue?"]
    with judge.engine(smollm, **judge.STARVED | {"num_blocks": 16}) as llm:
        chats = [[system, {"role": "user", "content": question}] for question in questions]
        results = judge.generate(llm, [llm.get_tokenizer().render_chat(chat) for chat in chats], 14)
        stats = llm.stats()
    assert stats["preemptions"] and stats["cached_tokens"] and stats["graph_replays"]
    assert "Paris" in results[0].outputs[0].text
    judge.check(smollm, results)


# DeepSeek


def test_long_latent_chunks_attend_to_their_prefix_piece_by_piece(monkeypatch):
    monkeypatch.setattr(LatentAttention, "PIECE", 20)
    folder = tiny.build("deepseek_v3")
    prompts = [tiny.prompt(3), tiny.prompt(70, 1), tiny.prompt(100, 2), tiny.prompt(2, 3)]
    with judge.engine(folder, block_size=16, num_blocks=32, max_num_batched_tokens=45) as llm:
        judge.check(folder, judge.generate(llm, prompts, 6, prompt_logprobs=1))


def test_the_indexer_decides_what_a_long_context_attends_to():
    """The weights are the same, so only the sparsity can tell these two apart."""
    outputs = []
    for index_topk in (8, 64):
        folder = tiny.build("deepseek_v32", index_topk=index_topk)
        with judge.engine(folder) as llm:
            results = judge.generate(llm, [tiny.prompt(40)], 8, prompt_logprobs=1)
        judge.check(folder, results)
        outputs.append(results[0].outputs[0].token_ids)
    assert outputs[0] != outputs[1]


# Qwen3.5


def test_one_token_prompts_start_from_no_state_in_a_reused_slot():
    folder = tiny.build("qwen3_5")
    with judge.engine(folder, max_num_seqs=1) as llm:
        steps = judge.traced(llm)
        judge.check(folder, judge.generate(llm, [tiny.prompt(20), [5], [6], [5]], 5))
    assert {step.mode for step in steps[1:]} == {"full"}  # they look like decodes


def test_prompts_resume_from_snapshots_and_leave_them_intact():
    folder, stem = tiny.build("qwen3_5"), tiny.prompt(45)
    prompts = [stem, stem, stem + tiny.prompt(12, 1), stem[:20] + [1] * 9, stem[:20] + [2] * 9, stem]
    with judge.engine(folder, block_size=8, num_blocks=64) as llm:
        results = [judge.generate(llm, [prompt], 6)[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 40, 40, 0, 16, 40]
    judge.check(folder, results)


# Images


@pytest.fixture
def encoded(monkeypatch):
    """The grid of each image that the vision tower is given."""
    grids, encode = [], VisionTower.__call__

    def spy(tower, image):
        grids.append(image.grid)
        return encode(tower, image)

    monkeypatch.setattr(VisionTower, "__call__", spy)
    return grids


def with_images(token_ids, images):
    return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}}


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
def test_images_under_the_same_text_through_chunks_hits_and_preemptions(family, encoded):
    folder = tiny.build(family)
    first, other, upright = tiny.image(128, 96), tiny.image(128, 96, seed=1), tiny.image(64, 96, seed=2)
    text = [*tiny.prompt(5), *PLACEHOLDER]  # the image is tokens 6 to 17
    texts = [[*text, 9], [*text, 9], [*text, 8, *PLACEHOLDER, 3], tiny.prompt(9), [*text, 9]]
    images = [[first], [other], [first, upright], [], [other]]
    with judge.engine(folder, **judge.STARVED) as llm:
        results = judge.generate(llm, list(map(with_images, texts, images)), 20)
        assert llm.stats()["preemptions"]
        repeats = [judge.generate(llm, with_images([*text, 9], [first]), 4)[0] for _ in range(2)]
    assert results[0].prompt_token_ids == results[1].prompt_token_ids
    one, another = ([max(top.values()).logprob for top in r.outputs[0].logprobs] for r in results[:2])
    assert one != pytest.approx(another, abs=0.05)
    assert repeats[1].num_cached_tokens == 16  # inside the image
    assert encoded == [(6, 8), (6, 8), (6, 4)]
    judge.check(folder, results + repeats, [*images, [first], [first]])


def test_an_image_in_a_chat_with_the_real_vision_head_size():
    folder, image = tiny.build("qwen3_vl", real_heads=True), tiny.image(250, 130)
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "What is it?"}]
    params = SamplingParams(temperature=0, max_tokens=6)
    with judge.engine(folder) as llm:
        (result,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    assert result.outputs[0].token_ids == tiny.greedy(folder, result.prompt_token_ids, 6, [image])


def test_the_same_pixels_in_another_shape_are_another_image():
    folder, text = tiny.build("qwen3_vl"), [*PLACEHOLDER, *tiny.prompt(4)]
    images = [[Image.new("RGB", size, "teal")] for size in ((128, 64), (64, 128))]
    with judge.engine(folder, **judge.STARVED) as llm:
        results = [judge.generate(llm, with_images(text, shown), 4)[0] for shown in images]
    assert results[1].num_cached_tokens == 0
    judge.check(folder, results, images)
