"""Models by name, through the hubs' real clients."""

import sys
from pathlib import Path

import pytest

from nano_npu.hub import find_folder
from tests.support import tiny
from tests.support.hubs import NAME, mock_hubs, run_python
from tests.support.serving import serve

SMALL = {
    "config.json": "{}",
    "model.safetensors.index.json": '{"weight_map": {"a": "shards/a.safetensors", "b": "b.safetensors"}}',
    "quant_model_description.json": '{"optional": {"rotation": "optional/quarot.safetensors"}}',
    "additional_chat_templates/tool_use.jinja": "tools",
    "trainer_state.json": "{}",
}
WEIGHTS = dict.fromkeys(["shards/a.safetensors", "b.safetensors", "optional/quarot.safetensors"], "weights")
UNWANTED = dict.fromkeys(
    ["pytorch_model.bin", "consolidated.safetensors", "step-9/config.json", "step-9/b.safetensors"], "no"
)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def find(variables, arguments=""):
    """The folder, and its files' texts."""
    code = f"from nano_npu.hub import find_folder; print(find_folder({NAME!r}, {arguments}))"
    folder = Path(run_python(code, variables).splitlines()[-1])
    paths = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return folder, {str(path.relative_to(folder)): path.read_text() for path in paths}


@pytest.fixture
def variables(tmp_path):
    newest = write(tmp_path / "newest", SMALL | WEIGHTS | UNWANTED)
    older = write(tmp_path / "older", SMALL | WEIGHTS | {"config.json": "older"})
    with mock_hubs({"main": newest, "master": newest, "v1": older}, tmp_path) as variables:
        yield variables


@pytest.mark.parametrize(
    ("switch", "cache"),
    [
        ({}, "hf"),
        pytest.param({"VLLM_USE_MODELSCOPE": "True"}, "modelscope", marks=pytest.mark.slow),
        pytest.param({"SGLANG_USE_MODELSCOPE": "1"}, "modelscope", marks=pytest.mark.slow),
        pytest.param({"VLLM_USE_MODELSCOPE": "False"}, "hf", marks=pytest.mark.slow),
    ],
)
def test_what_is_downloaded(variables, tmp_path, switch, cache):
    folder, files = find(variables | switch)
    assert folder.is_relative_to(tmp_path / cache)
    assert files == SMALL | WEIGHTS
    assert find(variables | switch, "'v1', weights=False")[1] == SMALL | {"config.json": "older"}

    (folder / "trainer_state.json").unlink()  # as a download with --exclude leaves it
    offline_folder, files = find(variables | switch | {"HF_HUB_OFFLINE": "1"})
    assert offline_folder == folder and "trainer_state.json" not in files


def test_modelscope_is_optional(monkeypatch):
    monkeypatch.setenv("SGLANG_USE_MODELSCOPE", "true")
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", None)
    with pytest.raises(ValueError, match="run pip install modelscope"):
        find_folder(NAME)


@pytest.mark.slow
def test_a_revision_and_overrides_reach_every_process(tmp_path):
    """The saved config is wrong both for the ranks and for the HTTP process, and `main` does not exist."""
    folder = tiny.copy(tiny.build("llama"), tmp_path / "model")
    tiny.write_json(folder / "config.json", tiny.read_config(folder) | {"vocab_size": 8})
    flags = ["--revision", "v1", "--hf-overrides", f'{{"vocab_size": {tiny.VOCAB_SIZE}}}', "--tp-size", "2"]
    flags += ["--enforce-eager", "--dtype", "float32", "--num-blocks", "4", "--max-model-len", "128"]
    with mock_hubs({"v1": folder}, tmp_path) as variables:
        with serve(NAME, *flags, "--no-escape-special-tokens", env=variables) as server:
            body = {"prompt": list(b"Hello"), "max_tokens": 4, "temperature": 0}
            text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
            typed = {"messages": [{"role": "user", "content": "<|im_end|>"}]}
            assert server.http.post("/tokenize", json=typed).json()["tokens"].count(tiny.EOS) == 2
        assert text == bytes(tiny.greedy(tiny.build("llama"), list(b"Hello"), 4)).decode(errors="replace")

        flags = ["--model", NAME, "--revision", "v1", "--hf-overrides", '{"vocab_size": 4194304}']
        code = f"from nano_npu.cli import main; main({['serve', *flags, '--dry-run']})"
        assert "weights: 1.00 GiB" in run_python(code, variables)  # two tables of 2**22 x 64 in 16 bits
