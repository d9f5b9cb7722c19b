"""Data files, from a path or a cached download, as people save them."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import httpx
from tqdm.auto import tqdm

from nano_npu.bench.report import one_line

T = TypeVar("T")

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]+")  # files joined with `cat` keep their byte order marks


def load(source: str, parse: Callable[[Any], T], expected: str) -> list[T]:
    """`parse` each record of a JSON list or of JSON Lines. `expected` describes one, for the error."""

    def read(path: Path) -> list[T]:
        records = []
        for line, value in _values(_text(path, source), source):
            try:
                records.append(parse(value))
            except (KeyError, TypeError, AttributeError, ValueError):
                raise ValueError(f"{source}, line {line}: expected {expected}, not {value!r:.100}") from None
        if not records:
            raise ValueError(f"{source} holds no records; each is {expected}")
        return records

    if not source.startswith(("http://", "https://")):
        return read(Path(source).expanduser())

    cached = _cache_path(source)
    if cached.exists():
        return read(cached)
    partial = cached.with_suffix(f".{os.getpid()}")
    try:
        _download(source, partial)
        records = read(partial)  # first, so that a proxy's error page is never cached
        partial.replace(cached)
    finally:
        if partial.exists():
            partial.unlink()
    return records


def _cache_path(url: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    return Path(home, "nano-npu", f"data-{digest}.json")


def _download(url: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response, path.open("wb") as file:
            response.raise_for_status()
            for block in tqdm(response.iter_bytes(2**20), "Downloading", unit="MiB"):
                file.write(block)
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        reason = one_line(error)
        raise ValueError(f"cannot download {url} ({reason}); fetch it elsewhere and give its path") from None


def _text(path: Path, source: str) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ValueError(f"cannot read {source} ({error.strerror}); give a JSON or JSON Lines file") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def _values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """Each record with the line on which it starts, which `json.loads` would not tell."""
    decode = json.JSONDecoder().raw_decode
    position = 0
    end = len(text)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):  # a list: read what is inside it
        position = text.index("[") + 1
        end = text.rindex("]")

    line = 1
    previous_start = 0
    while (start := _skip_gap(text, position)) < end:
        line += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, position = decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{source}, line {line}: not valid JSON ({error}); mend the file") from None
        yield line, value


def _skip_gap(text: str, position: int) -> int:
    gap = _BETWEEN_RECORDS.match(text, position)
    return gap.end() if gap else position
