"""The course prints what it shows, the code that it names exists, and its advice on debuggers works."""

import ast
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nano_npu.config import EngineConfig
from nano_npu.server.channel import max_silence
from nano_npu.workers.process import GRACE
from tests.support import tiny
from tests.support.serving import ROOT, serve, wait_for

COURSE = ROOT / "docs" / "course"
CHAPTERS = re.findall(r"^\| \d+\. \[.*?\]\((.*?)\)", (COURSE / "README.md").read_text("utf-8"), re.MULTILINE)
DEBUGGING = (COURSE / "debugging.md").read_text("utf-8")
SHORT_TIMEOUT = 1  # seconds


def blocks(text):
    """The language and the content of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def without_trailing_spaces(text):
    return [line.rstrip() for line in text.splitlines()]


def test_every_page_is_in_the_index():
    assert {page.name for page in COURSE.glob("*.md")} == {
        *CHAPTERS,
        "README.md",
        "glossary.md",
        "debugging.md",
    }


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_a_chapter_prints_what_it_shows(chapter, capsys):
    fenced = blocks((COURSE / chapter).read_text("utf-8"))
    examples = [index for index, (language, _) in enumerate(fenced) if language == "python"]
    assert examples
    names = {}
    for index in examples:
        exec(fenced[index][1], names)
        _, shown = fenced[index + 1]
        assert without_trailing_spaces(capsys.readouterr().out) == without_trailing_spaces(shown)


def definitions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield prefix + child.name
            yield from definitions(child, f"{prefix}{child.name}.")


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_the_code_that_a_chapter_names_exists(chapter):
    rows = re.findall(
        r"^\| \[.*?\]\((.*?\.py)\) \|(.*?)\|", (COURSE / chapter).read_text("utf-8"), re.MULTILINE
    )
    assert rows
    for path, names in rows:
        defined = set(definitions(ast.parse((COURSE / path).read_text("utf-8"))))
        assert set(re.findall(r"`(.*?)`", names)) <= defined, path


def stop_in_the_script(step_timeout, tmp_path):
    """Type the page's session, but stay in the step for longer than a short timeout allows."""
    page = dict(blocks(DEBUGGING))
    *looking, leaving = re.findall(r"^\(Pdb\) (.*\n)", page["pycon"], re.MULTILINE)
    script = tmp_path / "script.py"
    script.write_text(page["python"].replace("step_timeout=1e9", f"step_timeout={step_timeout}"))
    log_path = tmp_path / "log"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [sys.executable, script], stdin=subprocess.PIPE, stdout=log, stderr=log, env=env
        ) as process,
    ):
        os.write(process.stdin.fileno(), "".join(looking).encode())
        wait_for(lambda: "_attend()" in log_path.read_text() or process.poll() is not None, 240)
        try:
            process.wait(2 * (SHORT_TIMEOUT + GRACE))
        except subprocess.TimeoutExpired:
            process.communicate(leaving.encode(), timeout=120)
    return process.returncode, log_path.read_text()


def test_a_script_outlasts_a_stop_in_the_debugger(tmp_path):
    status, log = stop_in_the_script("1e9", tmp_path)
    assert status == 0, log
    for shown in re.findall(r"^(?!\(Pdb\)).+\n", dict(blocks(DEBUGGING))["pycon"], re.MULTILINE):
        assert shown in log


@pytest.mark.slow
def test_the_same_stop_ends_a_script_whose_timeout_is_short(tmp_path):
    status, log = stop_in_the_script(SHORT_TIMEOUT, tmp_path)
    assert status == 1
    assert "a step hung for step_timeout=1 s" in log


STOPPING_PROCESSOR = """
from nano_npu import LogitsProcessor

class Stop(LogitsProcessor):
    def apply(self, logits, states, outputs):
        breakpoint()
        return logits
"""


@pytest.mark.slow
def test_the_server_outlasts_a_stop_in_either_process(tmp_path):
    """Each stop is longer than those that end the server in test_server_life.py, under a short timeout."""
    flags = dict(blocks(DEBUGGING))["sh"].split()[4:]  # after the model
    (tmp_path / "stopping.py").write_text(STOPPING_PROCESSOR)
    stop_seconds = max_silence(EngineConfig("any", step_timeout=2)) + GRACE
    terminal, keyboard = os.pipe()
    with (
        ThreadPoolExecutor() as threads,
        serve(
            tiny.build("llama"),
            *flags,
            "--logits-processors",
            "stopping:Stop",
            env={"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])},
            preexec_fn=lambda: os.dup2(terminal, 0),
        ) as server,
    ):
        body = {"model": server.model, "prompt": "Hello", "max_tokens": 1}
        reply = threads.submit(server.http.post, "/v1/completions", json=body)
        wait_for(lambda: "(Pdb)" in server.log)
        time.sleep(stop_seconds)
        assert not reply.done()
        os.write(keyboard, b"continue\n")
        assert reply.result().json()["usage"]["completion_tokens"] == 1

        server.http_process.suspend()
        time.sleep(stop_seconds)
        server.http_process.resume()
        assert server.http.get("/health").status_code == 200
    os.close(terminal)
    os.close(keyboard)
