"""Prints results, and saves them as JSON with the flags, versions and hardware."""

import argparse
import json
import os
import platform
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

_PACKAGES = ("nano-npu", "torch", "torch_npu", "tokenizers")
_UNITS = {"duration": "s", "latency": "s", "request_throughput": "req/s", "throughput": "tok/s"}


def output_file(text: str) -> Path:
    """An argparse type: a writable path. A bad path fails now, and not after a long run."""
    path = Path(text).expanduser()
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise argparse.ArgumentTypeError(f"cannot write {text}; name a file in an existing, writable folder")
    return path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output-json", type=output_file, metavar="FILE", help="also save the results here")


def versions() -> dict[str, str]:
    """Return the packages' versions, from their metadata, without importing them."""
    found = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


def throughputs(requests: int, input_tokens: int, output_tokens: int, duration: float) -> Figures:
    counts = {
        "request": requests,
        "input": input_tokens,
        "output": output_tokens,
        "total": input_tokens + output_tokens,
    }
    return {f"{name}_throughput": count / duration for name, count in counts.items()}


def acceptance(drafted: int, accepted: int) -> Figures:
    rate = accepted / drafted if drafted else None
    return {"draft_tokens": drafted, "accepted_tokens": accepted, "acceptance_rate": rate}


def one_line(error: Exception) -> str:
    first_line, _, _ = str(error).partition("\n")
    return first_line or type(error).__name__


def show(title: str, figures: Figures) -> None:
    """Print a line for each figure. Figures that are dicts come last, as the rows of a table."""
    print(f" {title} ".center(79, "="))
    table = {}
    for name, value in figures.items():
        if isinstance(value, dict):
            table[""] = list(value)  # the heading
            table[name.upper().replace("_MS", " (ms)")] = list(value.values())
            continue
        unit = next((f" ({unit})" for ending, unit in _UNITS.items() if name.endswith(ending)), "")
        label = name.replace("_", " ").capitalize() + unit
        print(f"{label:<35}{_cell(value)}")
    for label, row in table.items():
        print(f"{label:<24}" + "".join(map(_cell, row)))


def _cell(value: Any) -> str:
    if value is None:
        value = "-"
    elif isinstance(value, float):
        value = f"{value:.3f}"
    return f"{value!s:>11}"


def save(args: argparse.Namespace, device: str | None, results: Any) -> None:
    """Write `--output-json`, if it was given."""
    if not args.output_json:
        return
    flags = {name: value for name, value in vars(args).items() if value is not None}
    flags.pop("api_key", None)  # result files are often shared
    content = {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": device,
        "host": {"platform": platform.platform(), "cores": os.cpu_count()},
        "versions": versions(),
        "flags": flags,
        "results": results,
    }
    args.output_json.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")
