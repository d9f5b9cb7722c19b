"""The engine's calls exist in torch_npu 2.8.0.post2. tests/npu shows the same for 2.13.0."""

import ast
from pathlib import Path

import pytest

import nano_npu
from tests.support.oldest_torch_npu import LATER, OLDEST, check_call


def test_every_operator_named_in_the_source():
    package, seen = Path(nano_npu.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in [] if "cpu" in path.relative_to(package).parts else ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr.lstrip("_").startswith("npu_"):
                seen.add(node.attr)
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("npu_"):
                check_call(
                    node.func.attr, len(node.args), [given.arg for given in node.keywords if given.arg]
                )
    assert {"npu_format_cast"} <= seen <= OLDEST.keys() | LATER


@pytest.mark.parametrize(
    "call",
    [("npu_gather_pa_kv_cache", 0, []), ("npu_rotary_mul", 5, []), ("npu_rms_norm", 0, ["input", "gamma"])],
)
def test_what_only_a_newer_release_has_is_caught(call):
    with pytest.raises(AssertionError):
        check_call(*call)
