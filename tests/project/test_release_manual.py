"""The Python examples of the released manual still run, unchanged. They are read from git's history."""

import re
import subprocess

import pytest

import nano_npu
from nano_npu.models import ARCHITECTURES
from tests.support import tiny
from tests.support.serving import ROOT, serve

RELEASES = ("a4678d6", "d647d59")
PAGES = ("docs/porting.md", "README.md", "docs/architecture.md", "docs/python.md", "docs/serving.md")
URL = "http://127.0.0.1:8000"
TOO_LARGE = "Qwen/Qwen3-VL-30B-A3B-Instruct"


def released(release, page):
    shown = subprocess.run(["git", "show", f"{release}:{page}"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip(f"this checkout's history lacks the release {release}")
    return shown.stdout.decode()


@pytest.fixture
def server(smollm):
    with serve(smollm, "--max-num-seqs", 2) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_pages_examples(release, page, tmp_path, monkeypatch, request):
    class LLM(nano_npu.LLM):
        def __init__(self, model, **options):
            if model == TOO_LARGE:
                model = tiny.build("qwen3_vl_moe")
                options["tp_size"] = 1
            super().__init__(model, **{"max_num_seqs": 2} | options)  # fewer graphs to capture

    examples = re.findall(r"^```python\n(.*?)^```", released(release, page), re.MULTILINE | re.DOTALL)
    assert examples or page in ("docs/architecture.md", "docs/serving.md")
    monkeypatch.setattr(nano_npu, "LLM", LLM)
    monkeypatch.setitem(ARCHITECTURES, "MistralForCausalLM", None)  # the example's must be the one that runs
    monkeypatch.setitem(ARCHITECTURES, "GemmaForCausalLM", None)
    monkeypatch.chdir(tmp_path)
    names = {}
    for source in examples:
        if URL in source:
            source = source.replace(URL, request.getfixturevalue("server").url)
        exec(compile(source, f"{release}:{page}", "exec"), names)
