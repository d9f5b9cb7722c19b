"""The package keeps to the map in the README."""

import ast
import re
from pathlib import Path

import pytest

import nano_npu

ROOT = Path(__file__).resolve().parents[2]
PACKAGE, README = ROOT / "nano_npu", ROOT / "README.md"
ENTRY = re.compile(r"`(\w+)(?:\.py|/)` ([\d,]*\d)")
ROWS = [ENTRY.findall(row) for row in README.read_text().split("## The modules")[1].splitlines()]
DEPTH = {name: depth for depth, row in enumerate(ROWS) for name, _ in row}


def files(name):
    folder = PACKAGE / name
    return [*folder.rglob("*.py"), *folder.rglob("*.c")] if folder.is_dir() else [folder.with_suffix(".py")]


def lines(name):
    return sum(len(path.read_text().splitlines()) for path in files(name))


def imports(name):
    for path in files(name):
        for node in ast.walk(ast.parse(path.read_text())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_map_has_every_module_at_about_its_size():
    assert DEPTH.keys() == {path.stem for path in PACKAGE.glob("[a-z]*") if path.name != "py.typed"}
    for name, count in (entry for row in ROWS for entry in row):
        assert int(count.replace(",", "")) == pytest.approx(lines(name), rel=0.15, abs=10), name


@pytest.mark.parametrize("name", DEPTH)
def test_imports_point_down(name):
    found = [target.split(".") for target in imports(name)]
    ours = [
        nano_npu._HOMES.get(parts[1], parts[1]) for parts in found if parts[0] == "nano_npu" and parts[1:]
    ]
    assert [other for other in ours if DEPTH[other] < DEPTH[name]] == []
    assert not {parts[0] for parts in found} & {"transformers", "vllm", "sglang", "ray"}
    if name not in ("device", "cpu"):
        assert "torch_npu" not in {parts[0] for parts in found}


@pytest.mark.parametrize("name", ["engine", "scheduler", "kv_cache", "runner", "graph_runner", "attention"])
def test_the_core_names_no_model_family(name):
    assert not re.findall("llama|qwen|deepseek", files(name)[0].read_text().lower())


if __name__ == "__main__":
    start, marker, table = README.read_text().partition("## The modules")
    table = ENTRY.sub(lambda entry: f"{entry[0].split()[0]} {lines(entry[1]):,}", table)
    README.write_text(start + marker + table)
