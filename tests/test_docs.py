"""The Python examples in the docs run as they stand."""

import re
from pathlib import Path

import pytest

import nano_npu
from tests import tiny

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["docs/python.md"]
STAND_INS = {"Qwen/Qwen3-VL-30B-A3B-Instruct": "qwen3_vl_moe"}  # for models too large to download


def examples(page):
    """A page's ```python blocks, compiled so that a traceback shows the page's own lines."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec")


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch):
    class LLM(nano_npu.LLM):
        def __init__(self, model, **options):
            if model in STAND_INS:
                model, options = tiny.build(STAND_INS[model]), options | {"tp_size": 1}
            super().__init__(model, **{"max_num_seqs": 2} | options)  # fewer graphs to capture

    monkeypatch.setattr(nano_npu, "LLM", LLM)
    monkeypatch.chdir(tmp_path)
    blocks, names = list(examples(ROOT / page)), {}
    assert blocks
    for block in blocks:
        exec(block, names)
