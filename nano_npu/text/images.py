"""From pictures as users send them to the vision tower's patches. It needs pillow, and not torch."""

import base64
import hashlib
import io
import math
import os
from collections.abc import Iterable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx
import numpy as np
import PIL.Image
import PIL.ImageOps

from nano_npu.config import check_number
from nano_npu.model_config import ModelConfig, read_json
from nano_npu.request import Image, Prompt

Picture = PIL.Image.Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # pillow has more, and opens some with outside programs
MAX_PIXELS = 80_000_000
MAX_DOWNLOAD_BYTES = 32 * 2**20
MAX_DOWNLOAD_SECONDS = 10.0
MAX_REDIRECTS = 5


def load_image(source: Any, allowed_hosts: Sequence[str] = (), allow_paths: bool = False) -> Picture:
    """An upright RGB picture from a URL, a path, a file's bytes or a PIL image."""
    data = source if isinstance(source, Picture | bytes) else _read(source, allowed_hosts, allow_paths)
    try:
        picture = data if isinstance(data, Picture) else PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:  # only the header has been read so far
            raise PIL.Image.DecompressionBombError
        if 0 in picture.size:
            raise ValueError("it has no pixels")
        return _to_rgb(PIL.ImageOps.exif_transpose(picture))
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"the image is past the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except PIL.UnidentifiedImageError:
        raise ValueError(
            f"the image is corrupt or of another kind; send one of {', '.join(FORMATS)}, and no video"
        ) from None
    except Exception as error:  # pillow's decoders raise errors of many kinds
        raise ValueError(f"the image is corrupt ({error}); save it again") from error


def _to_rgb(picture: Picture) -> Picture:
    if picture.mode.startswith("I;16"):  # pillow would clip 16-bit grey, which leaves it white
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _read(source: Any, allowed_hosts: Sequence[str], allow_paths: bool) -> bytes:
    scheme = source[:6].partition(":")[0].lower() if isinstance(source, str) and ":" in source[:6] else None
    if scheme == "data":
        return _decode_data_url(source)
    if scheme in ("http", "https"):
        return _download(source, allowed_hosts)
    if not allow_paths:
        raise ValueError(f"an image must be a data: or http(s) URL, never a local file; got {source!r:.80}")
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"an image must be a PIL image, a path, a URL or a file's bytes, not {source!r:.80}")
    path = Path(unquote(urlsplit(str(source)).path) if scheme == "file" else source)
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


class ImageProcessor:
    """Scales pictures to a whole number of tokens, each a square of `merge` x `merge` patches."""

    def __init__(self, config: ModelConfig, max_image_tokens: int) -> None:
        self.placeholder = config.image_token_id
        self.max_image_tokens = max_image_tokens
        path, settings = _read_settings(config.folder)
        try:
            vision = config.vision_config
            self.patch, self.merge = vision["patch_size"], vision["spatial_merge_size"]
            frames = vision["temporal_patch_size"]
            sizes = {"patch_size": self.patch, "merge_size": self.merge, "temporal_patch_size": frames}
            for name, size in sizes.items():
                if settings.get(name, size) != size:
                    raise ValueError(f"its {name} is {settings[name]!r}, but the model's is {size}")
            self.min_pixels = _area(settings, "min_pixels", "shortest_edge")
            self.max_pixels = _area(settings, "max_pixels", "longest_edge")
            self.resample = PIL.Image.Resampling(settings.get("resample", PIL.Image.Resampling.BICUBIC))
            self.levels = _levels(settings)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot use {path} ({problem}); use the model's own file") from None

    def expand(self, token_ids: list[int], pictures: Iterable[Picture], max_model_len: int) -> Prompt:
        """The prompt in which each placeholder has grown to the tokens of its picture."""
        places = [index for index, token in enumerate(token_ids) if token == self.placeholder]
        repeats = np.ones(len(token_ids), np.int64)
        images = []
        for place, picture in zip(places, pictures, strict=True):
            down, across = self.fit(picture.height, picture.width)
            repeats[place] = down * across
            if repeats.sum() >= max_model_len:
                raise ValueError(
                    f"the prompt is too long: with its images it has at least {repeats.sum()} tokens, which "
                    f"leave no room for output within max_model_len={max_model_len}; send fewer or smaller "
                    "images, or lower max_image_tokens"
                )
            images.append(self._cut(picture, down, across, start=int(repeats[:place].sum())))
        expanded = np.repeat(np.array(token_ids, object), repeats).tolist()
        return Prompt(expanded, images, self._rope_offsets(images, len(expanded)))

    def fit(self, height: int, width: int) -> tuple[int, int]:
        """A picture's tokens down and across: near its own size and shape, within the limits on its area."""
        side = self.patch * self.merge

        def scaled_to(area: int) -> tuple[int, int]:
            shrink = math.sqrt(height * width / area)
            down, across = (max(1, math.floor(length / shrink / side)) for length in (height, width))
            most = max(1, area // side**2)  # a very long picture is squeezed, as it cannot get thinner
            return min(down, most), min(across, most)

        down, across = round(height / side), round(width / side)
        if down * across * side**2 > self.max_pixels:
            down, across = scaled_to(self.max_pixels)
        elif down * across * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            down, across = math.ceil(height * grow / side), math.ceil(width * grow / side)
        if down * across > self.max_image_tokens:
            down, across = scaled_to(self.max_image_tokens * side**2)
        return down, across

    def _cut(self, picture: Picture, down: int, across: int, start: int) -> Image:
        patch, merge = self.patch, self.merge
        grid = (down * merge, across * merge)
        rgb = np.asarray(picture.resize((grid[1] * patch, grid[0] * patch), self.resample))
        # The patches of one token are consecutive, and each holds its channels in turn.
        squares = rgb.reshape(down, merge, patch, across, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        digest = hashlib.sha256(repr(grid).encode() + rgb.tobytes()).digest()
        return Image(start, down * across, digest, grid, squares.reshape(-1, 3, patch * patch), self.levels)

    def _rope_offsets(self, images: list[Image], num_tokens: int) -> np.ndarray:
        """An image's tokens share one time and count rows and columns. Text resumes past its longer side."""
        offsets = np.zeros((num_tokens + 1, 3), np.int32)
        for image in images:
            shape = (1, image.grid[0] // self.merge, image.grid[1] // self.merge)
            end = image.start + image.num_tokens
            offsets[image.start : end] += (np.indices(shape).reshape(3, -1) - np.arange(image.num_tokens)).T
            offsets[end:] += max(shape) - image.num_tokens
        return offsets


def _read_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The image processor's settings, which transformers 5 saves inside the whole processor's."""
    path = folder / "processor_config.json"
    settings = read_json(path).get("image_processor") if path.exists() else None
    if not isinstance(settings, dict):
        path = folder / "preprocessor_config.json"
        settings = read_json(path)
    return path, {name: value for name, value in settings.items() if value is not None}


def _area(settings: dict[str, Any], name: str, newer_name: str) -> int:
    """A limit on a picture's area. Despite its name, the newer spelling counts pixels too."""
    area = settings.get(name) or settings["size"][newer_name]
    check_number(f"{name} or {newer_name}", area, 1)
    return int(area)


def _levels(settings: dict[str, Any]) -> np.ndarray:
    """[3, 256]: what the model sees for each value of each channel."""
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    levels = np.tile(np.arange(256) * scale, (3, 1)).astype(np.float32)
    if not settings.get("do_normalize", True):
        return levels
    mean, std = (np.array(settings[name], np.float32).reshape(-1, 1) for name in ("image_mean", "image_std"))
    if not (np.isfinite(mean).all() and (std > 0).all()):
        raise ValueError("image_mean must be finite, and image_std above 0")
    return (levels - mean) / std
