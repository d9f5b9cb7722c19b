"""The manual's lists of pages, options, metrics and messages are those of the code."""

import ast
import re
from dataclasses import fields

import pytest

from nano_npu import SamplingParams, cli
from nano_npu.config import EngineConfig, SpeculativeConfig
from nano_npu.server.config import ServerConfig
from nano_npu.server.metrics import Metrics
from nano_npu.server.parsers import FORMATS
from tests.support.serving import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def row_names(name):
    """What the first column of a page's tables holds as code."""
    cells = re.findall(r"^\| (.*?) \|", page(name), re.MULTILINE)
    return set(re.findall(r"`(.*?)`", " ".join(cells)))


def field_names(*classes):
    return {field.name for owner in classes for field in fields(owner)}


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\(docs/([\w.-]+\.md)\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert set(linked) == {path.name for path in ROOT.glob("docs/*.md")}


def test_the_help_has_every_option_and_the_page_names_no_other(capsys):
    with pytest.raises(SystemExit):
        cli.serve(["--help"])
    in_help = {name.replace("-", "_") for name in re.findall(r"--([\w-]+)", capsys.readouterr().out)}
    assert field_names(EngineConfig, ServerConfig) <= in_help
    listed = {name.removeprefix("--").replace("-", "_") for name in row_names("options.md")}
    assert listed - field_names(EngineConfig, ServerConfig) == field_names(SpeculativeConfig) - {"model"}


@pytest.mark.parametrize(
    ("name", "expected"), [("python.md", field_names(SamplingParams)), ("tools.md", set(FORMATS))]
)
def test_a_page_has_a_row_for_each(name, expected):
    assert expected - row_names(name) == set()


def test_the_metrics_are_all_listed():
    class Zeros(dict):
        def __missing__(self, key):
            return 0

    listed = re.findall(r"`(\w+?)(?:_total|_info)?`", page("operations.md"))
    served = [metric.name for metric in Metrics("cpu", Zeros()).registry.collect()]
    assert {name.removeprefix("nano_npu:").removesuffix("_seconds") for name in served} - set(listed) == set()


def test_the_messages_for_troubleshooting_are_in_the_code():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("nano_npu/**/*.py")]
    constants = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    strings = "\n".join(map(str, constants))
    parts = {part.strip() for message in row_names("troubleshooting.md") for part in message.split("...")}
    assert parts
    assert [part for part in parts if part not in strings] == []
