"""Fetching and decoding images as users send them: URLs, paths, bytes or PIL images."""

import base64
import io
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import httpx
import numpy as np
import PIL.Image
import PIL.ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # pillow has more, but runs external programs for some
MAX_PIXELS = 80_000_000
MAX_SIDE = 250_000  # pixels; scaling takes about 40 bytes per pixel of a side, even for a thin image
MAX_DOWNLOAD_BYTES = 32 * 2**20
MAX_DOWNLOAD_SECONDS = 10.0
MAX_REDIRECTS = 5
# For all the images of one prompt.
MAX_PROMPT_PIXELS = 1_000_000_000
MAX_PROMPT_FETCH_SECONDS = 60.0

# A small file may hold 300 MiB of pixels, so only a few threads may decode at once.
_LARGE_IMAGE = 2**22  # pixels
_LARGE_DECODES = threading.Semaphore(1)
_SMALL_DECODES = threading.Semaphore(4)
_STRIP_PIXELS = 2**20  # converted at once


@dataclass
class ImageLoader:
    """Loads the images of one prompt, within the limits on each image and on their total."""

    allowed_hosts: Sequence[str] = ()
    allow_paths: bool = False
    num_pixels: int = 0  # of the images so far
    fetch_seconds: float = 0.0

    @contextmanager
    def open(self, source: Any) -> Iterator[PIL.Image.Image]:
        """Yield an upright RGB image from a URL, a path, a file's bytes or a PIL image.

        It is freed on exit.
        """
        image = source
        if not isinstance(source, PIL.Image.Image):
            file = io.BytesIO(self._file_of(source))
            with _explaining_failures():
                image = PIL.Image.open(file, formats=FORMATS)  # this reads only the header
        self._check_size(image)
        is_large = image.width * image.height > _LARGE_IMAGE
        with _LARGE_DECODES if is_large else _SMALL_DECODES:
            with _explaining_failures():
                if image is source:  # do not change the caller's image
                    image = image.copy()
                image.load()
                # Untidy metadata does not spoil the pixels. pillow turns them before it rewrites the tags.
                with suppress(Exception):
                    PIL.ImageOps.exif_transpose(image, in_place=True)
                rgb = _as_rgb(image)
            with closing(rgb):
                yield rgb

    def _file_of(self, source: Any) -> bytes:
        if isinstance(source, bytes):
            return source
        if self.fetch_seconds > MAX_PROMPT_FETCH_SECONDS:
            raise ValueError(
                f"the images took over {MAX_PROMPT_FETCH_SECONDS:g} seconds to fetch; send fewer"
            )
        start = time.monotonic()
        data = _fetch(source, self.allowed_hosts, self.allow_paths)
        self.fetch_seconds += time.monotonic() - start
        return data

    def _check_size(self, image: PIL.Image.Image) -> None:
        if 0 in image.size:
            raise ValueError("the image has no pixels")
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise _too_large()
        self.num_pixels += image.width * image.height
        if self.num_pixels > MAX_PROMPT_PIXELS:
            raise ValueError(f"the images have over {MAX_PROMPT_PIXELS:,} pixels in all; scale them down")


# Decoding


def _as_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Convert `image` to RGB, closing it if it is copied.

    At most two copies of its pixels exist at a time.
    """
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    with closing(image):
        rgb = PIL.Image.new("RGB", image.size)
        strip_height = _STRIP_PIXELS // image.width
        for top in range(0, image.height, strip_height):
            bottom = min(top + strip_height, image.height)
            strip = image.crop((0, top, image.width, bottom))
            if strip.mode.startswith("I;16"):  # pillow would clip 16-bit grey to white
                strip = PIL.Image.fromarray((np.asarray(strip) >> 8).astype(np.uint8))
            if strip.has_transparency_data:
                white = PIL.Image.new("RGBA", strip.size, "white")
                strip = PIL.Image.alpha_composite(white, strip.convert("RGBA"))
            rgb.paste(strip.convert("RGB"), (0, top))
        return rgb


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except PIL.Image.DecompressionBombError:
        raise _too_large() from None
    except PIL.UnidentifiedImageError:
        raise ValueError(
            f"the image is corrupt or of another kind; send one of {', '.join(FORMATS)}, and no video"
        ) from None
    except Exception as error:  # pillow's decoders raise errors of many kinds
        raise ValueError(f"the image is corrupt ({error}); save it again") from error


def _too_large() -> ValueError:
    limits = f"{MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} on a side"
    return ValueError(f"the image is above the limit of {limits}; scale it down")


# Fetching


def _fetch(source: Any, allowed_hosts: Sequence[str], allow_paths: bool) -> bytes:
    start = source[:6].lower() if isinstance(source, str) else ""  # a data URL is megabytes long
    if start.startswith("data:"):
        return _decode_data_url(source)
    if start.startswith(("http:", "https:")):
        return _download(source, allowed_hosts)
    if not allow_paths:
        raise ValueError(f"an image must be a data: or http(s) URL, never a local file; got {source!r:.80}")
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"an image must be a PIL image, a path, a URL or a file's bytes, not {source!r:.80}")
    path = Path(unquote(urlsplit(str(source)).path) if start.startswith("file:") else source)
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the image {path!s:.200} ({error.strerror}); check its path") from None


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().startswith("data:video"):
        raise ValueError("video is not supported; send its frames as images")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError
        # Encoders differ: they may wrap lines, omit padding, or use the URL-safe alphabet.
        for character in "+/=\r\n ":  # `unquote` would create an object for each escape
            escape = quote(character, safe="")
            payload = payload.replace(escape, character).replace(escape.lower(), character)
        return base64.b64decode(payload + "==", altchars=b"-_")
    except ValueError:
        raise ValueError(
            f"the image's data URL is corrupt; it must be data:image/png;base64,DATA, not {url!r:.80}"
        ) from None


def _download(url: str, allowed_hosts: Sequence[str]) -> bytes:
    # httpx's timeout applies to each read, so a very slow server would never time out. Another thread reads
    # while this thread enforces the deadline. Closing the client ends that thread.
    reader = futures.ThreadPoolExecutor(1)
    try:
        with httpx.Client(headers={"Accept-Encoding": "identity"}, timeout=MAX_DOWNLOAD_SECONDS) as client:
            return reader.submit(_get, client, url, allowed_hosts).result(MAX_DOWNLOAD_SECONDS)
    except (futures.TimeoutError, httpx.TimeoutException):
        problem = f"it took over {MAX_DOWNLOAD_SECONDS:g} seconds"
    except (ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        problem = str(error)
    finally:
        reader.shutdown(wait=False)
    raise ValueError(f"cannot fetch the image {url!r:.200}: {problem}; send it as a data: URL instead")


def _get(client: httpx.Client, url: str, allowed_hosts: Sequence[str]) -> bytes:
    """Download a URL. Redirects are followed one by one, so that each host is checked before any request."""
    target = httpx.URL(url)
    for _ in range(1 + MAX_REDIRECTS):
        if not any(host.lower() in (target.host, target.netloc.decode()) for host in allowed_hosts):
            raise ValueError(f"the host {target.host!r} is not among the allowed_media_domains")
        with client.stream("GET", target) as response:
            if response.next_request:
                target = response.next_request.url
                continue
            if not response.is_success:
                raise ValueError(f"the server answered {response.status_code}")
            data = bytearray()
            for chunk in response.iter_raw():
                data += chunk
                if len(data) > MAX_DOWNLOAD_BYTES:
                    raise ValueError(f"it is larger than {MAX_DOWNLOAD_BYTES / 2**20:g} MiB")
            return bytes(data)
    raise ValueError(f"it redirects more than {MAX_REDIRECTS} times")
