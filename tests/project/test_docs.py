"""The manual's examples and commands run as they stand, apart from the sizes of their models and loads."""

import json
import re
import shlex
from pathlib import Path

import pytest

import nano_npu
from nano_npu import cli
from nano_npu.models import ARCHITECTURES
from tests.support import tiny
from tests.support.serving import ROOT, serve

PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# test_course.py runs the Python of these.
COURSE = {
    f"course/{path.name}": path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/course/*.md"))
}
PAGES |= COURSE
SMOLLM, URL = "HuggingFaceTB/SmolLM2-135M-Instruct", "http://127.0.0.1:8000"
STAND_INS = {"Qwen/Qwen3-VL-30B-A3B-Instruct": "qwen3_vl_moe"}  # for models too large to download


def blocks(page, language):
    return re.finditer(rf"^```(?:{language})\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def commands(program):
    """The arguments of each distinct `python PROGRAM ...` in the manual."""
    text = "".join(block[1] for page in PAGES for block in blocks(page, "sh|bash|console")).replace(
        "\\\n", " "
    )
    lines = re.findall(rf"^(?:\$ )?python {program}(.*)$", text, re.MULTILINE)
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in lines})


@pytest.fixture(scope="module")
def server():
    (template,) = blocks("agents.md", "jinja")  # without tools, it renders what the model's own does
    with serve(SMOLLM, "--max-num-seqs", 2, "--chat-template", template[1]) as server:
        yield server


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in COURSE and any(blocks(page, "python"))]
)
def test_python_examples(page, tmp_path, monkeypatch, request):
    class LLM(nano_npu.LLM):
        def __init__(self, model, **options):
            if model in STAND_INS:
                model, options = tiny.build(STAND_INS[model]), options | {"tp_size": 1}
            super().__init__(model, **{"max_num_seqs": 2} | options)  # fewer graphs to capture

    monkeypatch.setattr(nano_npu, "LLM", LLM)
    monkeypatch.setitem(ARCHITECTURES, "GemmaForCausalLM", None)  # so that the example's entry is removed
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        source = "\n" * PAGES[page].count("\n", 0, block.start(1)) + block[1]  # keeps the page's line numbers
        source = source.replace(URL, request.getfixturevalue("server").url) if URL in source else source
        exec(compile(source, page, "exec"), names)


def test_the_readmes_first_request(server):
    (command,) = (block[1] for block in blocks("README.md", "sh") if block[1].startswith("curl"))
    _, url, _, header, _, body = shlex.split(command.replace("\\\n", " "))
    reply = server.http.post(url.removeprefix(URL), content=body, headers=[header.split(": ")])
    assert "Paris" in reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("line", [line for line in commands("serve.py") if "SmolLM2" not in line])
def test_serve_commands_as_dry_runs(line, shared, tmp_path, capsys):
    """With the published config, cut to one layer."""
    flags = shlex.split(line)
    config = tiny.read_config(shared / "models" / Path(flags[1]).name)
    config.get("text_config", config)["num_hidden_layers"] = 1
    config.get("vision_config", {}).update(depth=1, deepstack_visual_indexes=[0])
    tiny.write_json(tmp_path / "config.json", config)
    assert cli.serve([*flags, "--model", str(tmp_path), "--dry-run"]) == 0
    assert "full-length requests that fit" in capsys.readouterr().out


@pytest.mark.parametrize("line", commands("bench.py"))
def test_bench_commands(line, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    turns = [
        {"from": "human", "value": "Say a few words, please."},
        {"from": "gpt", "value": "One, two, three."},
    ]
    tiny.write_json(tmp_path / "ShareGPT_V3_unfiltered_cleaned_split.json", [{"conversations": turns}] * 2)
    Path("test.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 2"}\n' * 3)
    flags = shlex.split(line)
    name = flags[0] if flags and not flags[0].startswith("-") else "offline"
    smaller = {
        "offline": "--num-prompts 2 --input-len 200 --output-len 4 --max-model-len 640",
        "serve": "--num-prompts 2 --output-len 4",
        "gsm8k": "--data test.jsonl --num-shots 1 --max-tokens 4",
        "check": "--device cpu --tp-size 1 --tiny --only llama",
    }[name].split()
    if name == "check" and "--model" in flags:
        smaller = ["--device", "cpu", "--tp-size", "1", "--model", str(tiny.build("llama"))]
    if name == "serve" or "--url" in flags:
        smaller += ["--url", request.getfixturevalue("server").url]
    elif name != "check":
        smaller += ["--model", str(tiny.build("llama")), "--device", "cpu", "--max-num-seqs", "2"]
    assert cli.bench([*flags, *smaller, "--output-json", "results.json"]) == 0
    assert json.loads(Path("results.json").read_text())["results"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page if page == "README.md" else ROOT / "docs" / page
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        linked = path.parent / (target or path.name)
        assert linked.is_file()
        if not anchor:
            continue
        text = linked.read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert anchor in headings
