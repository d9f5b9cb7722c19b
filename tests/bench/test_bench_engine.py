"""The benchmarks with a real engine: offline, through the real server, and as the hardware job."""

import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import httpx
import pytest

from nano_npu.bench import gsm8k, timeline
from nano_npu.cli import bench
from nano_npu.plan import BatchShape
from nano_npu.trace import ChunkTrace, StepTrace
from tests.support import tiny
from tests.support.serving import ROOT, serve

NGRAM = "--speculative-config", '{"method": "ngram"}'


@pytest.fixture
def run(tmp_path):
    def run(flags, *more):
        assert bench([*flags.split(), *map(str, more), "--output-json", str(tmp_path / "results.json")]) == 0
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_offline_counts_only_the_timed_run(run, tmp_path):
    flags = "--num-prompts 3 --input-len 20 --output-len 6 --block-size 4 --max-model-len 64 --model"
    record = run(flags, tiny.build("llama"), "--profile", tmp_path / "profile")
    figures = record["results"]
    counts = {"requests": 3, "input_tokens": 60, "cached_input_tokens": 0, "output_tokens": 18, "steps": 6}
    assert {name: figures[name] for name in counts} == counts
    assert figures["output_throughput"] == pytest.approx(18 / figures["duration"])
    assert (record["device"], record["flags"]["seed"]) == ("CPU", 0)
    (trace,) = (tmp_path / "profile").iterdir()
    assert any(event.get("cat") == "cpu_op" for event in json.loads(trace.read_text())["traceEvents"])


def test_offline_needs_no_tokenizer_and_tells_of_cut_outputs(run, tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config("llama"))
    flags = "offline --load-format dummy --num-prompts 2 --input-len 20 --output-len 9 --max-model-len 24"
    figures = run(flags, "--model", tmp_path)["results"]
    assert (figures["output_tokens"], figures["tokens_cut_by_max_model_len"]) == (8, 10)


def test_ngram_drafts_halve_the_steps_of_the_copy_task(run, smollm):
    flags = "--workload copy --input-len 80 --output-len 40 --max-model-len 128 --enforce-eager"
    figures = run(flags, *NGRAM, "--model", smollm)["results"]
    assert figures["steps"] <= 20
    assert figures["accepted_tokens"] == 40 - figures["steps"]
    assert figures["acceptance_rate"] == figures["accepted_tokens"] / figures["draft_tokens"]


def test_compare_runs_again_without_drafts(run):
    flags = "--compare --workload copy --num-prompts 2 --input-len 200 --output-len 60 --dtype float32"
    figures = run(flags, *NGRAM, "--model", tiny.build("llama"), "--enforce-eager")["results"]
    assert figures["draft_tokens"] > 0
    assert (figures["identical_outputs"], figures["baseline_steps"]) == (2, 60)
    assert figures["speedup"] == figures["output_throughput"] / figures["baseline_output_throughput"]


def test_an_unwritable_output_fails_before_the_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        bench(["--model", str(tmp_path), "--timeline", str(tmp_path / "absent" / "run.html")])
    assert "existing, writable folder" in capsys.readouterr().err


def test_lanes_show_hits_pauses_and_recomputation():
    chunks = [
        [(7, "prefill", 0, 8, 0)],
        [(7, "prefill", 8, 10, 0), (8, "prefill", 8, 12, 8)],
        [(7, "decode", 10, 11, 0), (8, "verify", 12, 16, 0)],
        [(7, "decode", 11, 12, 0)],
        [(8, "prefill", 8, 10, 8)],
        [(7, "decode", 12, 13, 0), (8, "prefill", 10, 14, 0)],
    ]
    steps = [
        StepTrace([ChunkTrace(*chunk) for chunk in step], "eager", BatchShape(0, 0, 0), {}) for step in chunks
    ]
    assert [[tuple(vars(span).values()) for span in lane] for lane in timeline.lanes(steps)] == [
        [("prefill", 0, 2, 0, 10), ("decode", 2, 2, 10, 12), ("decode", 5, 1, 12, 13)],
        [("hit", 1, 1, 8, 12), ("verify", 2, 1, 12, 16), ("recompute", 4, 2, 8, 14)],
    ]


def test_the_timeline_of_a_starved_run(run, tmp_path):
    model = tiny.copy(tiny.build("llama"), tmp_path / "<script>")
    flags = "--num-prompts 4 --input-len 12 --output-len 24 --block-size 4 --num-blocks 14 --timeline"
    figures = run(flags, tmp_path / "run.html", "--model", model)["results"]
    page, tags = (tmp_path / "run.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append({"tag": tag} | dict(attributes))
    parser.feed(page)

    assert figures["preemptions"] > 0
    assert f"Requests: 4. Steps: {figures['steps']}. Preemptions: {figures['preemptions']}." in page
    assert any(tag["tag"] == "rect" and tag.get("class") == "recompute" for tag in tags)
    blocks = list(map(int, re.findall(r"step \d+: (\d+) of 14 blocks", page)))
    assert (len(blocks), blocks[0], max(blocks)) == (figures["steps"], 12, 14)
    assert not any(tag["tag"] == "script" or "src" in tag or "href" in tag for tag in tags)


@pytest.fixture(scope="module")
def server():
    with serve(
        tiny.build("qwen3_vl"), "--dtype", "float32", "--max-model-len", 256, "--enforce-eager"
    ) as server:
        yield server


def test_images_through_the_real_server(run, server):
    flags = "serve --num-prompts 3 --input-len 10 --output-len 5 --images 2 --image-size 96 64 --url"
    record = run(flags, server.url)
    figures = record["results"]
    assert record["device"] == "CPU"
    assert (figures["successful_requests"], figures["output_tokens"]) == (3, 15)
    assert figures["input_vision_tokens"] == 3 * 2 * (
        3 * 2 + 2
    )  # a token for 32 x 32 pixels, and two markers


def test_gsm8k_gives_the_texts_of_transformers_offline_and_served(run, server, tmp_path):
    path = tmp_path / "problems.json"
    path.write_text(json.dumps([{"question": f"{n} + {n}?", "answer": f"#### {2 * n}"} for n in range(3)]))
    prompts, _ = gsm8k.questions(str(path), 1, 2)
    continuations = [tiny.greedy(tiny.build("qwen3_vl"), list(prompt.encode()), 8) for prompt in prompts]
    for where in (["--url", server.url], ["--model", server.model, "--dtype", "float32", "--enforce-eager"]):
        answers = run("gsm8k --num-shots 1 --max-tokens 8 --data", path, *where)["results"]["answers"]
        assert [answer["text"] for answer in answers] == [
            bytes(ids).decode(errors="replace") for ids in continuations
        ]


def test_gsm8k_as_a_chat_gives_the_same_texts_offline_and_served(run, server, tmp_path):
    path = tmp_path / "problems.json"
    path.write_text(json.dumps([{"question": f"{n} + {n}?", "answer": f"#### {2 * n}"} for n in range(2)]))
    (messages,), _ = gsm8k.questions(str(path), 1, 1, chat=True)
    assert [tuple(message.values()) for message in messages] == [
        ("user", "0 + 0?"),
        ("assistant", "#### 0"),
        ("user", "1 + 1?"),
    ]
    body = {"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 8}
    expected = httpx.post(f"{server.url}/v1/chat/completions", json=body).json()["choices"][0]["message"]
    for where in (["--url", server.url], ["--model", server.model, "--dtype", "float32", "--enforce-eager"]):
        (answer,) = run("gsm8k --chat --num-shots 1 --max-tokens 8 --data", path, *where)["results"][
            "answers"
        ]
        assert answer["text"] == expected["content"]


def hardware_job(model, output, *flags):
    """The job's own flags all reach the parsers, and these override them."""
    server_flags = (
        "--device cpu --dtype auto --tp-size 1 --dp-size 1 --context-length 128 --max-running-requests 2 "
        '--cuda-graph-bs-decode 2 --speculative-config {"method":"ngram"}'
    )
    small = "--num-prompts 3 --input-len 16 --output-len 4 --max-concurrency 2 --warmup 1"
    env = os.environ | {"SERVER_FLAGS": server_flags, "OUTPUT_DIR": str(output), "PYTHON": sys.executable}
    command = [ROOT / ".ci/ascend-benchmark", model, "unused-head", *small.split(), *flags]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_the_hardware_job_passes_and_stops_its_server(smollm, tmp_path):
    job = hardware_job(smollm, tmp_path, "--min-output-throughput", "0.01", "--max-tpot-ms", "1e6")
    assert job.returncode == 0, job.stdout + job.stderr
    assert os.listdir(tmp_path) == ["results.json"]
    figures = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (figures["input_tokens"], figures["output_tokens"]) == (48, 12)
    with pytest.raises(httpx.ConnectError):
        httpx.get(figures["server"]["url"], trust_env=False)


def test_the_hardware_job_keeps_its_logs_when_too_slow(tmp_path):
    job = hardware_job(tiny.build("llama"), tmp_path, "--min-output-throughput", "1e9")
    (logs,) = tmp_path.glob("logs-*")
    assert job.returncode == 1
    assert "is below 980000000.00" in (logs / "bench.log").read_text()
    assert "serving" in (logs / "server.log").read_text()


def test_the_hardware_job_says_why_its_server_did_not_start(tmp_path):
    job = hardware_job(tmp_path / "absent", tmp_path)
    assert job.returncode == 1
    assert "does not exist" in job.stderr
