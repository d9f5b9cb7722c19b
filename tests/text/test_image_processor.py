"""The patches and positions of images, against transformers."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from nano_npu.model_config import ModelConfig
from nano_npu.text.image_processor import ImageProcessor
from nano_npu.text.prompts import PromptBuilder
from tests.support import tiny
from tests.support.images import data_url, encoded

MARKED = [tiny.VISION_START, tiny.IMAGE, tiny.VISION_END]


def pixel_values(prompt):
    """As transformers lays them out: normalised, and each channel once for each of two frames."""
    normalised = [image.levels[np.arange(3)[:, None], image.pixels] for image in prompt.images]
    return np.concatenate([patches.repeat(2, axis=1).reshape(len(patches), -1) for patches in normalised])


@pytest.fixture(scope="module")
def folder():
    return tiny.build("qwen3_vl")


@pytest.fixture(scope="module")
def prompt_builder(folder):
    return PromptBuilder(ModelConfig(folder), 4096)


def test_patches_and_positions_are_those_of_transformers(folder, prompt_builder):
    sizes = [(96, 64), (1, 1), (5, 70), (80, 48), (333, 517), (1500, 9), (256, 256)]
    images = [tiny.image(*size, seed) for seed, size in enumerate(sizes)]
    ids = [token for seed in range(len(sizes)) for token in tiny.prompt(seed, seed) + MARKED] + [1, 2]
    prompt, expected = prompt_builder.from_ids(ids, images), tiny.inputs(folder, ids, images)

    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert [[1, *image.grid] for image in prompt.images] == expected["image_grid_thw"].tolist()
    pixels = pixel_values(prompt)
    np.testing.assert_array_equal(pixels, expected.pop("pixel_values").numpy(), strict=True)
    covered = [image.start + index for image in prompt.images for index in range(image.num_tokens)]
    assert covered == [index for index, token in enumerate(prompt.token_ids) if token == tiny.IMAGE]

    positions, delta = tiny.reference(folder).model.get_rope_index(**expected)
    assert (prompt.rope_offsets[:-1].T + np.arange(len(prompt.token_ids))).tolist() == positions[
        :, 0
    ].tolist()
    assert prompt.rope_offsets[-1].tolist() == [delta.item()] * 3


def test_sizes_under_the_published_settings(shared):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    processor = ImageProcessor(ModelConfig(shared / "models/Qwen3-VL-30B-A3B-Instruct"), 4096)
    for height, width in np.exp(np.random.default_rng(0).uniform(0, 9.5, (2000, 2))).astype(int).tolist():
        rows, columns = processor.fit(height, width)
        assert 1 <= rows * columns <= 4096
        if 1 / 200 <= height / width <= 200:  # transformers refuses the others
            assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 65536, 4096 * 32 * 32)


@pytest.mark.parametrize("side", [1, 15, 17, 40])
def test_a_thin_image_keeps_to_the_preprocessors_range(folder, side):
    processor = ImageProcessor(ModelConfig(folder), 4096)
    assert processor.fit(side, 100_000) == (1, 64)
    assert processor.fit(100_000, side) == (64, 1)


@pytest.mark.parametrize("size", [(1, 1), (20000, 1), (2, 9000), (300, 300)])
def test_no_image_passes_max_image_tokens(folder, size):
    (image,) = PromptBuilder(ModelConfig(folder), 3).from_ids(MARKED, [tiny.image(*size)]).images
    assert 1 <= image.num_tokens <= 3
    assert len(image.pixels) == 4 * image.num_tokens


@pytest.mark.parametrize(
    "settings",
    [
        {"min_pixels": 9 * 1024, "max_pixels": 12 * 1024},
        {"image_mean": [0.1, 0.5, 0.9], "image_std": [0.2, 0.3, 0.4], "resample": 2, "min_pixels": None},
        {"do_normalize": False, "rescale_factor": 0.01},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_other_settings(folder, tmp_path, settings, nested):
    tiny.copy(folder, tmp_path)
    settings = tiny.PREPROCESSOR | settings
    if nested:
        (tmp_path / "preprocessor_config.json").unlink()
        tiny.write_json(tmp_path / "processor_config.json", {"image_processor": settings})
    else:
        tiny.write_json(tmp_path / "preprocessor_config.json", settings)
    images = [tiny.image(50, 40), tiny.image(150, 140)]
    prompt = PromptBuilder(ModelConfig(tmp_path), 4096).from_ids(2 * MARKED, images)
    expected = tiny.inputs(tmp_path, 2 * MARKED, images)["pixel_values"]
    np.testing.assert_array_equal(pixel_values(prompt), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patch_size": 14}, "its patch_size is 14, but the model's is 16"),
        ({"image_mean": None}, "'image_mean' is missing"),
        ({"image_mean": [0.5, None, 0.5]}, "image_mean must be finite"),
        ({"image_std": [0.5, 0.5]}, "cannot use"),
        ({"max_pixels": "many"}, "max_pixels or longest_edge must be a number"),
        (None, "has no preprocessor_config.json"),
    ],
)
def test_bad_settings(folder, tmp_path, settings, message):
    tiny.write_json(tmp_path / "config.json", tiny.read_config(folder))
    if settings:
        tiny.write_json(tmp_path / "preprocessor_config.json", tiny.PREPROCESSOR | settings)
    with pytest.raises(ValueError, match=message):
        ImageProcessor(ModelConfig(tmp_path), 64)


def test_digests_tell_content_and_shape_apart(prompt_builder):
    wide, tall = Image.new("RGB", (128, 64)), Image.new("RGB", (64, 128))
    dotted = wide.copy()
    dotted.putpixel((127, 63), (0, 0, 1))
    prompt = prompt_builder.from_ids(4 * MARKED, [wide, tall, dotted, data_url(encoded(wide))])
    digests = [image.digest for image in prompt.images]
    assert len(set(digests)) == 3
    assert digests[0] == digests[3]


def test_prompts_that_do_not_match_or_fit(folder, prompt_builder):
    with pytest.raises(ValueError, match=r"2 image placeholders .* but 1 images"):
        prompt_builder.from_ids(2 * MARKED, [tiny.image()])
    with pytest.raises(ValueError, match=r"too long: .* tokens with its images .* max_model_len=2048"):
        prompt_builder.from_ids(40 * MARKED, 40 * [tiny.image(256, 256)])


def test_the_text_layer_needs_no_torch(folder):
    script = f"""
import sys, pathlib
from nano_npu import model_config, request
from nano_npu.text import outputs, prompts
prompt_builder = prompts.PromptBuilder(model_config.ModelConfig(pathlib.Path({str(folder)!r})), 64)
prompt_builder.from_text("Hi")
assert not {{"PIL", "llguidance"}} & sys.modules.keys()
prompt_builder.from_text("<|image_pad|>", [{data_url(encoded(tiny.image(4, 4)))!r}])
prompt_builder.check(request.SamplingParams(structured_outputs={{"regex": "a+"}}))
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
