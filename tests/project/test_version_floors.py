"""The oldest versions that pyproject.toml allows do work. pip leaves such ones in place on a host."""

import base64
import io
import json
import subprocess
import sys
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import tiny
from tests.support.serving import ROOT, serve


def floors():
    """torch is left out for its size. tests/device holds the calls to the oldest torch_npu."""
    tomllib = pytest.importorskip("tomllib", reason="it came with Python 3.11")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return {
        requirement.name: Version(bound.version)
        for requirement in map(Requirement, declared)
        for bound in requirement.specifier
        if bound.operator == ">=" and requirement.name != "torch"
    }


@pytest.mark.slow
def test_the_server_works_with_the_oldest_versions(tmp_path):
    oldest = floors()
    assert oldest.keys() >= {"safetensors", "pillow", "pydantic"}
    pins = [f"{name}=={version}" for name, version in oldest.items()]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary", ":all:"]
    subprocess.run([*pip, "--target", tmp_path, *pins], check=True)
    installed = {found.name.lower(): Version(found.version) for found in distributions(path=[str(tmp_path)])}
    assert installed.items() >= oldest.items()

    image = io.BytesIO()
    tiny.image().convert("RGBA").save(image, "PNG")
    url = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "<|im_end|>?"}]
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}
    chat = {"messages": [{"role": "user", "content": parts}], "response_format": schema}

    flags = ("--enforce-eager", "--max-model-len", 256, "--num-blocks", 4)
    with serve(tiny.build("qwen3_vl_moe"), *flags, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}) as server:
        reply = server.http.post("/v1/chat/completions", json=chat)
        assert reply.status_code == 200, reply.text
        assert json.loads(reply.json()["choices"][0]["message"]["content"]) in (True, False)
        assert server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2}).is_success
        assert server.http.post("/v1/completions", json={"prompt": "Hi", "n": "many"}).status_code == 400
        loaded = [mapped.path for mapped in server.http_process.memory_maps()]
        assert any(path.startswith(f"{tmp_path}/pydantic_core") for path in loaded)
