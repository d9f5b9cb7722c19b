"""Images as users send them: files, URLs and downloads."""

import base64
import io
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from nano_npu.text import images
from nano_npu.text.images import ImageLoader
from tests.support import tiny
from tests.support.images import data_url, encoded

RED, GREY, WHITE = (200, 30, 30), (90, 90, 90), (255, 255, 255)


def load_image(source, allowed_hosts=(), allow_paths=False):
    with ImageLoader(allowed_hosts, allow_paths).open(source) as image:
        return image.copy()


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
    image = load_image(data_url(encoded(Image.new(mode, (24, 16), colour), kind, **options)))
    assert (image.mode, image.size) == ("RGB", (24, 16))
    assert image.getpixel((9, 9)) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    sideways = Image.new("RGB", (64, 32), "white")
    sideways.paste(RED, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # its left edge is the top
    data = encoded(sideways, kind, exif=exif)
    for source in (data_url(data), Image.open(io.BytesIO(data))):
        image = load_image(source)
        assert image.size == (32, 64)
        assert image.getpixel((16, 8)) == pytest.approx(RED, abs=6)


def test_ways_to_give_an_image(tmp_path):
    image = tiny.image(9, 8)
    (path := tmp_path / "my photo.png").write_bytes(data := encoded(image))
    head = "data:image/jpeg;base64,"  # the content decides, not the label
    urls = [
        head + base64.encodebytes(data).decode(),
        head + quote(base64.encodebytes(data), safe=""),
        head + base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    for source in [image, data, path, str(path), path.as_uri(), *urls]:
        assert load_image(source, allow_paths=True).tobytes() == image.tobytes()
    for source in (path, str(path), path.as_uri()):
        with pytest.raises(ValueError, match="never a local file"):
            load_image(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: data_url(encoded(tiny.image())[:500]), "corrupt .*truncated"),
        (lambda: data_url(b"\0\0\0\x18ftypmp42"), "corrupt or of another kind.*no video"),
        (lambda: data_url(encoded(tiny.image(), "EPS")), "of another kind"),
        (lambda: data_url(encoded(Image.new("1", (9000, 9000)))), "above the limit of 80,000,000 pixels"),
        (lambda: data_url(encoded(Image.new("1", (250_001, 1)))), "250,000 on a side"),
        (lambda: "data:video/mp4;base64,AAAA", "video is not supported"),
        (lambda: "data:image/png;base64,A", "data URL is corrupt"),
        (lambda: "data:image/svg+xml,<svg/>", "data URL is corrupt"),
        (lambda: Image.new("RGB", (0, 4)), "no pixels"),
        (lambda: "missing.png", "cannot read the image missing.png"),
        (lambda: None, "must be a PIL image"),
    ],
)
def test_bad_images(source, message):
    with pytest.raises(ValueError, match=message):
        load_image(source(), allow_paths=True)


def test_an_image_of_several_strips_is_converted_as_if_whole_and_the_callers_is_kept():
    rgba = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 2000, 4), np.uint8))
    before = rgba.tobytes()
    expected = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")
    assert load_image(rgba).tobytes() == expected.tobytes()
    assert rgba.tobytes() == before


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MAX_PROMPT_PIXELS", 100, "100 pixels in all"), ("MAX_PROMPT_FETCH_SECONDS", 0, "seconds to fetch")],
)
def test_a_prompts_images_share_limits(monkeypatch, limit, value, message):
    monkeypatch.setattr(images, limit, value)
    loader = ImageLoader()
    url = data_url(encoded(tiny.image(9, 8)))
    with loader.open(url):
        pass
    with pytest.raises(ValueError, match=message), loader.open(url):
        pass


def test_a_large_image_holds_the_only_turn_until_it_is_freed():
    with pytest.raises(KeyError), ImageLoader().open(Image.new("L", (2100, 2100))) as large:
        assert not images._LARGE_DECODES.acquire(blocking=False)
        assert load_image(tiny.image()).mode == "RGB"  # a small one does not wait
        raise KeyError
    with pytest.raises(ValueError, match="closed image"):
        large.load()
    assert load_image(Image.new("L", (2100, 2100))).mode == "RGB"


# Downloads.


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/image"
        redirects = {"/moved": "/image", "/loop": "/loop", "/elsewhere": elsewhere}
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
            load_image(f"{url}/image", hosts)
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


# A sound orientation, then a resolution that is text where a fraction belongs.
UNTIDY_TAGS = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("tags", "size"), [(b"not EXIF at all", (64, 32)), (UNTIDY_TAGS, (32, 64))])
def test_untidy_metadata_beside_sound_pixels(kind, tags, size):
    data = encoded(Image.new("RGB", (64, 32)), kind, exif=b"Exif\0\0" + tags, dpi=(72, 72))
    for source in (data, Image.open(io.BytesIO(data))):
        assert load_image(source).size == size
