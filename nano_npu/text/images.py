"""Fetching and decoding images as users send them: URLs, paths, bytes or PIL images."""

import base64
import io
import os
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx
import numpy as np
import PIL.Image
import PIL.ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # pillow has more, and opens some with outside programs
MAX_PIXELS = 80_000_000
MAX_DOWNLOAD_BYTES = 32 * 2**20
MAX_DOWNLOAD_SECONDS = 10.0
MAX_REDIRECTS = 5


def load_image(source: Any, allowed_hosts: Sequence[str] = (), allow_paths: bool = False) -> PIL.Image.Image:
    """An upright RGB image from a URL, a path, a file's bytes or a PIL image."""
    if not isinstance(source, PIL.Image.Image | bytes):
        source = _fetch(source, allowed_hosts, allow_paths)
    return _decode(source)


def _decode(image: PIL.Image.Image | bytes) -> PIL.Image.Image:
    try:
        if isinstance(image, bytes):
            image = PIL.Image.open(io.BytesIO(image), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:  # only the header has been read so far
            raise PIL.Image.DecompressionBombError
        if 0 in image.size:
            raise ValueError("it has no pixels")
        return _to_rgb(PIL.ImageOps.exif_transpose(image))
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"the image is past the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except PIL.UnidentifiedImageError:
        raise ValueError(
            f"the image is corrupt or of another kind; send one of {', '.join(FORMATS)}, and no video"
        ) from None
    except Exception as error:  # pillow's decoders raise errors of many kinds
        raise ValueError(f"the image is corrupt ({error}); save it again") from error


def _to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I;16"):  # pillow would clip 16-bit grey, which leaves it white
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _fetch(source: Any, allowed_hosts: Sequence[str], allow_paths: bool) -> bytes:
    scheme = _scheme(source)
    if scheme == "data":
        return _decode_data_url(source)
    if scheme in ("http", "https"):
        return _download(source, allowed_hosts)
    if not allow_paths:
        raise ValueError(f"an image must be a data: or http(s) URL, never a local file; got {source!r:.80}")
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"an image must be a PIL image, a path, a URL or a file's bytes, not {source!r:.80}")
    if scheme == "file":
        return _read_file(Path(unquote(urlsplit(str(source)).path)))
    return _read_file(Path(source))


def _scheme(source: Any) -> str | None:
    """A URL's scheme, if it is one of ours. A data URL is megabytes long, so only its start is looked at."""
    if not isinstance(source, str):
        return None
    for scheme in ("data", "http", "https", "file"):
        if source[: len(scheme) + 1].lower() == f"{scheme}:":
            return scheme
    return None


def _read_file(path: Path) -> bytes:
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
        # Encoders differ: lines may be wrapped, padding dropped, and the alphabet made safe for URLs.
        return base64.b64decode(unquote(payload) + "==", altchars=b"-_")
    except ValueError:
        raise ValueError(
            f"the image's data URL is corrupt; it must be data:image/png;base64,DATA, not {url!r:.80}"
        ) from None


def _download(url: str, allowed_hosts: Sequence[str]) -> bytes:
    # httpx times each read, so a server that trickles would never run out of time. A thread does the
    # reading while this one keeps the deadline, and closing the client ends it.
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
    """Follow redirects one by one, so that each host is checked before it is asked."""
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
            return _read_body(response)
    raise ValueError(f"it redirects more than {MAX_REDIRECTS} times")


def _read_body(response: httpx.Response) -> bytes:
    data = bytearray()
    for chunk in response.iter_raw():
        data += chunk
        if len(data) > MAX_DOWNLOAD_BYTES:
            raise ValueError(f"it is larger than {MAX_DOWNLOAD_BYTES / 2**20:g} MiB")
    return bytes(data)
