"""Pictures as users send them, and their patches and positions against transformers."""

import base64
import io
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from nano_npu.model_config import ModelConfig
from nano_npu.text import images
from nano_npu.text.images import ImageProcessor, load_image
from nano_npu.text.prompts import PromptBuilder
from tests.support import tiny

MARKED = [tiny.VISION_START, tiny.IMAGE, tiny.VISION_END]


def pixel_values(prompt):
    """As transformers lays them out: normalised, and each channel once for each of two frames."""
    pictures = [image.levels[np.arange(3)[:, None], image.pixels] for image in prompt.images]
    return np.concatenate([picture.repeat(2, axis=1).reshape(len(picture), -1) for picture in pictures])


@pytest.fixture(scope="module")
def folder():
    return tiny.build("qwen3_vl")


@pytest.fixture(scope="module")
def prompt_builder(folder):
    return PromptBuilder(ModelConfig(folder), 4096)


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


# Patches and positions.


def test_patches_and_positions_are_those_of_transformers(folder, prompt_builder):
    sizes = [(96, 64), (1, 1), (5, 70), (80, 48), (333, 517), (1500, 9), (256, 256)]
    pictures = [tiny.image(*size, seed) for seed, size in enumerate(sizes)]
    ids = [token for seed in range(len(sizes)) for token in tiny.prompt(seed, seed) + MARKED] + [1, 2]
    prompt, expected = prompt_builder.from_ids(ids, pictures), tiny.inputs(folder, ids, pictures)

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
        down, across = processor.fit(height, width)
        assert 1 <= down * across <= 4096
        if 1 / 200 <= height / width <= 200:  # transformers refuses the others
            assert (32 * down, 32 * across) == smart_resize(height, width, 32, 65536, 4096 * 32 * 32)


@pytest.mark.parametrize("size", [(1, 1), (20000, 1), (2, 9000), (300, 300)])
def test_no_picture_passes_max_image_tokens(folder, size):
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
    pictures = [tiny.image(50, 40), tiny.image(150, 140)]
    prompt = PromptBuilder(ModelConfig(tmp_path), 4096).from_ids(2 * MARKED, pictures)
    expected = tiny.inputs(tmp_path, 2 * MARKED, pictures)["pixel_values"]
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
    with pytest.raises(ValueError, match=r"too long: with its images .* max_model_len=2048"):
        prompt_builder.from_ids(40 * MARKED, 40 * [tiny.image(256, 256)])


def test_the_text_layer_needs_no_torch(folder):
    script = f"""
import sys, pathlib
from nano_npu import model_config
from nano_npu.text import outputs
from nano_npu.text import prompts
from nano_npu import request
prompt_builder = prompts.PromptBuilder(model_config.ModelConfig(pathlib.Path({str(folder)!r})), 64)
prompt_builder.from_text("Hi")
assert not {{"PIL", "llguidance"}} & sys.modules.keys()
prompt_builder.from_text("<|image_pad|>", [{data_url(encoded(tiny.image(4, 4)))!r}])
prompt_builder.check(request.SamplingParams(structured_outputs={{"regex": "a+"}}))
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


# Files.

RED, GREY, WHITE = (200, 30, 30), (90, 90, 90), (255, 255, 255)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        *[("RGB", RED, kind, {}, RED) for kind in images.FORMATS],
        ("RGB", RED, "JPEG", {"progressive": True}, RED),
        ("CMYK", (55, 225, 225, 0), "JPEG", {}, RED),
        ("P", RED, "PNG", {}, RED),
        ("L", 90, "JPEG", {}, GREY),
        ("I;16", 90 * 257, "PNG", {}, GREY),
        ("1", 1, "PNG", {}, WHITE),
        ("P", RED, "PNG", {"transparency": 0}, WHITE),
        ("RGB", RED, "PNG", {"transparency": RED}, WHITE),
        ("RGBA", (0, 0, 0, 0), "WEBP", {}, WHITE),
        ("RGBA", (0, 0, 0, 165), "PNG", {}, GREY),
        ("LA", (0, 165), "PNG", {}, GREY),
    ],
)
def test_kinds_of_file(mode, colour, kind, options, expected):
    picture = load_image(data_url(encoded(Image.new(mode, (24, 16), colour), kind, **options)))
    assert (picture.mode, picture.size) == ("RGB", (24, 16))
    assert picture.getpixel((9, 9)) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    sideways = Image.new("RGB", (64, 32), "white")
    sideways.paste(RED, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # its left edge is the top
    data = encoded(sideways, kind, exif=exif)
    for source in (data_url(data), Image.open(io.BytesIO(data))):
        picture = load_image(source)
        assert picture.size == (32, 64)
        assert picture.getpixel((16, 8)) == pytest.approx(RED, abs=6)


def test_ways_to_give_a_picture(tmp_path):
    picture = tiny.image(9, 8)
    (path := tmp_path / "my photo.png").write_bytes(data := encoded(picture))
    head = "data:image/jpeg;base64,"  # the content decides, not the label
    urls = [
        head + base64.encodebytes(data).decode(),
        head + base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    for source in [picture, data, path, str(path), path.as_uri(), *urls]:
        assert load_image(source, allow_paths=True).tobytes() == picture.tobytes()
    for source in (path, str(path), path.as_uri()):
        with pytest.raises(ValueError, match="never a local file"):
            load_image(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: data_url(encoded(tiny.image())[:500]), "corrupt .*truncated"),
        (lambda: data_url(b"\0\0\0\x18ftypmp42"), "corrupt or of another kind.*no video"),
        (lambda: data_url(encoded(tiny.image(), "EPS")), "of another kind"),
        (lambda: data_url(encoded(Image.new("1", (9000, 9000)))), "past the limit of 80,000,000 pixels"),
        (lambda: "data:video/mp4;base64,AAAA", "video is not supported"),
        (lambda: "data:image/png;base64,A", "data URL is corrupt"),
        (lambda: "data:image/svg+xml,<svg/>", "data URL is corrupt"),
        (lambda: Image.new("RGB", (0, 4)), "no pixels"),
        (lambda: "missing.png", "cannot read the image missing.png"),
        (lambda: None, "must be a PIL image"),
    ],
)
def test_bad_pictures(source, message):
    with pytest.raises(ValueError, match=message):
        load_image(source(), allow_paths=True)


# Downloads.


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/picture"
        redirects = {"/moved": "/picture", "/loop": "/loop", "/elsewhere": elsewhere}
        with suppress(ConnectionError):
            self.send_response(302 if self.path in redirects else 404 if self.path == "/gone" else 200)
            self.send_header("Location", redirects.get(self.path, ""))
            self.flush_headers()
            while self.path == "/slow-headers":
                self.wfile.write(b"x")
                time.sleep(0.05)
            self.end_headers()
            while self.path in ("/slow", "/endless"):
                self.wfile.write(bytes(1 if self.path == "/slow" else 2**20))
                time.sleep(0.05 if self.path == "/slow" else 0)
            self.wfile.write(encoded(tiny.image()))

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.daemon_threads = False  # so leaving waits until every download has hung up
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_download(site):
    for host in ("127.0.0.1", f"127.0.0.1:{site.server_port}"):
        assert load_image(f"{site.url}/moved", [host]).tobytes() == tiny.image().tobytes()


def test_only_listed_hosts_are_asked(site):
    disguised = site.url.replace("//", "//localhost@")
    for url, hosts in [(site.url, []), (site.url, ["127.0.0.1:1"]), (disguised, ["localhost"])]:
        with pytest.raises(ValueError, match="is not among the allowed_media_domains"):
            load_image(f"{url}/picture", hosts)
    with pytest.raises(ValueError, match="'localhost' is not among"):
        load_image(f"{site.url}/elsewhere", ["127.0.0.1"])
    assert site.asked == ["/elsewhere"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/gone", "answered 404"),
        ("/loop", "redirects more than 5 times"),
        ("/endless", "larger than 32 MiB"),
        ("/slow", "took over 0.5 seconds"),
        ("/slow-headers", "took over 0.5 seconds"),
    ],
)
def test_bad_downloads(site, monkeypatch, path, message):
    if "slow" in path:
        monkeypatch.setattr(images, "MAX_DOWNLOAD_SECONDS", 0.5)
    with pytest.raises(ValueError, match=message):
        load_image(site.url + path, ["127.0.0.1"])
