"""`bench.py serve` and `bench.py gsm8k --url` against scripted streams, on a clock that never waits."""

import asyncio
import functools
import json
import selectors
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from nano_npu.cli import bench
from nano_npu.text.tokenizer import Tokenizer

URL = "http://127.0.0.1:1"  # never opened: the script stands in for the transport
DONE = b"data: [DONE]\n\n"
HANG_UP = object()
cached_tokenizer = functools.cache(Tokenizer)


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        loop, self.now = self, 0.0

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return super().select(0)

        super().__init__(Selector())

    def time(self):
        return self.now


def run_in_virtual_time(coroutine):
    loop = VirtualTimeLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def event(content):
    return f"data: {json.dumps(content, ensure_ascii=False)}\n\n".encode()


def chunk(text, so_far=None, finish=None):
    usage = {} if so_far is None else {"usage": {"prompt_tokens": 10, "completion_tokens": so_far}}
    return event({"choices": [{"text": text, "finish_reason": finish}], **usage})


def usage(prompt, completion, **details):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "prompt_tokens_details": details}
    return event({"choices": [], "usage": counts})


async def play(script, reader):
    status, pieces = (script[0], [(0, script[1].encode())]) if isinstance(script, tuple) else (200, script)
    reader.feed_data(b"HTTP/1.1 %d \r\nTransfer-Encoding: chunked\r\n\r\n" % status)
    for ms, piece in [*pieces, (0, b"")]:
        await asyncio.sleep(ms / 1000)
        if piece is HANG_UP:
            return reader.feed_eof()
        reader.feed_data(b"%x\r\n%s\r\n" % (len(piece), piece))


class Server:
    """`script(number, body)` gives (status, text), or the pieces of a stream as (ms to wait, bytes)."""

    def __init__(self, folder, tmp_path):
        self.model, self.results = str(folder), tmp_path / "results.json"
        self.script = lambda *_: [(100, chunk(" one", 1)), (20, chunk(" two", 2, "length")), (0, DONE)]
        self.heads, self.bodies, self.arrivals = [], [], []
        self.open = self.most_open = 0
        self.metrics = lambda: httpx.Response(404)

    def get(self, request):
        if request.url.path == "/metrics":
            return self.metrics()
        assert request.url.path == "/v1/models"
        return httpx.Response(200, json={"data": [{"id": self.model}]})

    async def connect(self, host, port, ssl):
        assert (host, port, ssl) == ("127.0.0.1", 1, None)
        reader, tasks = asyncio.StreamReader(), []

        def close():
            self.open -= 1
            tasks[0].cancel()

        return reader, SimpleNamespace(
            write=lambda sent: tasks.append(self.answer(sent, reader)), close=close
        )

    def answer(self, request, reader):
        head, body = request.decode().split("\r\n\r\n")
        self.heads.append(head)
        self.bodies.append(json.loads(body))
        self.arrivals.append(asyncio.get_running_loop().time())
        self.open += 1
        self.most_open = max(self.open, self.most_open)
        return asyncio.create_task(play(self.script(len(self.bodies) - 1, self.bodies[-1]), reader))

    def bench(self, flags, *more, status=0, command="serve --warmup 0 --input-len 10"):
        argv = [*command.split(), "--url", URL, "--output-json", str(self.results), *flags.split(), *more]
        assert bench(argv) == status
        return json.loads(self.results.read_text())["results"] if self.results.exists() else None


@pytest.fixture
def server(monkeypatch, smollm, tmp_path):
    server = Server(smollm, tmp_path)
    monkeypatch.setattr("nano_npu.bench.serve.Tokenizer", cached_tokenizer)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: server.get(request))
    monkeypatch.setattr(asyncio, "open_connection", server.connect)
    monkeypatch.setattr(asyncio, "run", run_in_virtual_time)
    return server


def spread(mean, median, p95, p99, most):
    return pytest.approx({"mean": mean, "median": median, "p95": p95, "p99": p99, "max": most})


@pytest.mark.parametrize("running_count", [True, False])
def test_figures_from_known_timings(server, running_count, capsys):
    def piece(text, so_far, finish=None):
        return chunk(text, so_far if running_count else None, finish)

    scripts = [
        # 5 tokens, three of them in one chunk: the gaps between tokens are 20, 20, 20 and 40 ms.
        [(100, piece(" one", 1)), (60, piece(" two three four", 4)), (40, piece(" five", 5, "length"))],
        # 3 tokens: 10 and 90 ms. The stream's end comes later than its last token.
        [
            (300, piece(" six", 1)),
            (10, piece(" seven", 2)),
            (90, piece(" eight", 3)),
            (100, piece("", 3, "length")),
        ],
    ]
    endings = [usage(10, 5), usage(12, 3, cached_tokens=4)]
    server.script = lambda number, _: [*scripts[number], (0, endings[number] + DONE)]
    figures = server.bench("--num-prompts 2")

    assert figures.pop("e2e_ms") == spread(350, 350, 485, 497, 500)
    assert figures.pop("ttft_ms") == spread(200, 200, 290, 298, 300)
    assert figures.pop("tpot_ms") == spread(37.5, 37.5, 48.75, 49.75, 50)
    assert figures.pop("itl_ms") == spread(200 / 6, 20, 77.5, 87.5, 90)
    assert (figures.pop("server"), figures.pop("failures")) == ({"url": URL, "model": server.model}, [])
    assert figures.pop("client_cpu_share") > 0
    assert figures == pytest.approx(
        {
            "successful_requests": 2,
            "failed_requests": 0,
            "duration": 0.5,
            "input_tokens": 22,
            "input_text_tokens": 22,
            "input_vision_tokens": 0,
            "cached_input_tokens": 4,
            "output_tokens": 8,
            "output_tokens_retokenised": 8,
            "request_throughput": 4,
            "input_throughput": 44,
            "output_throughput": 16,
            "total_throughput": 60,
            "concurrency": 1.4,
        }
    )
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Output throughput (tok/s) 16.000" in lines
    assert "TTFT (ms) 200.000 200.000 290.000 298.000 300.000" in lines


def test_tokens_without_text_count_when_the_server_says_so(server):
    server.script = lambda *_: [(50, chunk("", 1)), (30, chunk("", 3)), (30, chunk(" end", 4, "length"))]
    figures = server.bench("--num-prompts 1")
    assert (figures["output_tokens"], figures["output_tokens_retokenised"]) == (4, 1)
    assert figures["ttft_ms"]["mean"] == pytest.approx(50)
    assert figures["itl_ms"] == spread(20, 15, 28.5, 29.7, 30)


def test_a_total_on_the_last_chunk_is_not_a_running_count(server):
    server.script = lambda *_: [(50, chunk(" one")), (10, chunk(" two")), (30, chunk(" three", 3, "length"))]
    assert server.bench("--num-prompts 1")["itl_ms"] == spread(20, 20, 29, 29.8, 30)


def test_a_chat_stream_without_usage_cut_at_any_byte(server):
    def delta(**fields):
        return event({"choices": [{"delta": fields}]}).replace(b"\n", b"\r\n").replace(b"data: ", b"data:")

    def trickle(ms, data):
        return [(ms, b": keep-alive\n\n"), *((0, data[at : at + 1]) for at in range(len(data)))]

    server.script = lambda *_: [
        *trickle(10, delta(role="assistant", content="")),
        *trickle(60, delta(reasoning_content=" one", content=None)),
        *trickle(30, delta(content=" two three") + DONE),
    ]
    figures = server.bench("--num-prompts 1 --chat")
    assert server.heads[0].startswith("POST /v1/chat/completions ")
    assert figures["output_tokens"] == 3
    assert (figures["ttft_ms"]["mean"], figures["tpot_ms"]["mean"]) == pytest.approx((70, 15))


def test_unicode_line_separators_stay_inside_their_event(server):
    server.script = lambda *_: [(10, chunk("a\u2028b\x85c", 5, "length"))]
    assert server.bench("--num-prompts 1")["output_tokens"] == 5


def test_vision_tokens_are_the_prompt_beyond_its_text(server):
    server.script = lambda *_: [(10, chunk(" one", finish="length")), (0, usage(500, 1))]
    with_images = server.bench("--num-prompts 2 --images 2 --image-size 32 24")
    urls = [
        part["image_url"]["url"] for body in server.bodies for part in body["messages"][0]["content"][:-1]
    ]
    assert len(set(urls)) == 4
    server.script = lambda *_: [(10, chunk(" one", finish="length"))]
    text_tokens = server.bench("--num-prompts 2 --chat")["input_tokens"]
    assert (with_images["input_text_tokens"], with_images["input_vision_tokens"]) == (
        text_tokens,
        1000 - text_tokens,
    )


def test_failures_are_counted_and_named(server, capsys):
    scripts = [
        [(100, chunk(" one", 1)), (20, chunk(" two", 2, "length"))],
        (429, '{"error":\n {"message": "the queue is full"}}'),
        [(10, chunk(" one", 1))],
        [(10, chunk(" one", 1)), (10, event({"error": {"message": "a rank died"}}) + DONE)],
        [(10, chunk(" one", 1)), (900, DONE)],
        [(10, event(["unexpected"]))],
    ]
    server.script = lambda number, _: scripts[number]
    figures = server.bench("--num-prompts 6 --timeout 0.5", status=1)
    assert (figures["successful_requests"], figures["failed_requests"]) == (1, 5)
    assert (figures["output_tokens"], figures["output_throughput"]) == pytest.approx((2, 4))
    errors = capsys.readouterr().err
    for reason in ("HTTP 429", "the queue is full", "ended early", "a rank died", "--timeout", "format"):
        assert reason in errors


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [  # the script gives 16.67 tokens a second at 20 ms
        ("--min-output-throughput 17 --max-tpot-ms 19.7 --tolerance 0.02", None),
        ("--min-output-throughput 17.1 --tolerance 0.02", "16.67 tok/s, is below 16.76"),
        ("--max-tpot-ms 19.5 --tolerance 0.02", "20.00 ms, is above 19.89"),
        ("--max-tpot-ms 19.9", "is above 19.90"),
    ],
)
def test_thresholds_set_the_exit_status(server, flags, complaint):
    failures = server.bench(f"--num-prompts 1 {flags}", status=int(bool(complaint)))["failures"]
    assert [complaint in failure for failure in failures] == [True] * bool(complaint)


def test_a_connection_that_breaks_is_a_failure(server):
    server.script = lambda number, _: [(10, chunk(" one", 1)), (10, HANG_UP)]
    (failure,) = server.bench("--num-prompts 2", status=1)["failures"]
    assert failure.startswith("2 of 2 requests: peer closed connection")


def test_a_tpot_threshold_cannot_pass_without_a_tpot(server):
    server.script = lambda *_: [(10, chunk(" one", 1, "length"))]
    assert "no TPOT" in server.bench("--num-prompts 1 --max-tpot-ms 1000", status=1)["failures"][0]


def test_concurrency_cap_and_latency_from_sending(server):
    figures = server.bench("--num-prompts 9 --max-concurrency 3 --request-rate inf")
    assert server.most_open == 3
    assert (figures["duration"], figures["concurrency"], figures["ttft_ms"]["max"]) == pytest.approx(
        (0.36, 3, 100)
    )


def test_arrivals_are_poisson_and_follow_the_seed(server):
    server.bench("--num-prompts 300 --request-rate 50")
    gaps = np.diff(server.arrivals)
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.2)
    server.bench("--num-prompts 5 --request-rate 50")
    assert server.arrivals[300:] == server.arrivals[:5]
    assert server.bodies[300:] == server.bodies[:5]
    server.bench("--num-prompts 5 --request-rate 50 --seed 1")
    assert server.arrivals[306] != server.arrivals[1] and server.bodies[305] != server.bodies[0]


def test_the_warm_up_is_untimed_and_has_its_own_prompts(server, capsys):
    assert server.bench("--num-prompts 2 --warmup 3")["output_tokens"] == 4
    assert len({tuple(body["prompt"][:4]) for body in server.bodies}) == 5
    server.script = lambda *_: (401, "wrong key")
    server.bench("--warmup 1", status=1)
    assert len(server.bodies) == 6
    assert "warm-up failed" in capsys.readouterr().err


def test_the_request_and_the_record(server):
    server.metrics = lambda: httpx.Response(200, text='nano_npu:engine_info{device="Ascend910B3"} 1\n')
    extra = '{"ignore_eos": null, "top_k": 5}'
    server.bench("--num-prompts 1 --output-len 7 --api-key sesame --url 127.0.0.1:1/v1/ --extra-body", extra)
    (head,), (body,) = server.heads, server.bodies
    assert {"POST /v1/completions HTTP/1.1", "Authorization: Bearer sesame"} <= set(head.splitlines())
    assert (len(body["prompt"]), body["max_tokens"], body["top_k"], "ignore_eos" in body) == (10, 7, 5, False)
    saved = server.results.read_text()
    assert "sesame" not in saved
    assert json.loads(saved)["device"] == "Ascend910B3"
    assert {"python", "nano-npu", "torch"} <= json.loads(saved)["versions"].keys()


def test_acceptance_is_that_of_this_run(server):
    def metrics():
        counts = {"draft": 1000 + 8 * len(server.bodies), "accepted": 100 + 6 * len(server.bodies)}
        lines = [
            f'vllm:spec_decode_num_{name}_tokens_total{{engine="0"}} {n}\n' for name, n in counts.items()
        ]
        return httpx.Response(200, text="".join(lines))

    server.metrics = metrics
    figures = server.bench("--num-prompts 2 --warmup 1")
    assert (figures["draft_tokens"], figures["accepted_tokens"], figures["acceptance_rate"]) == (16, 12, 0.75)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-prompts 0", "--num-prompts must be"),
        ("--request-rate 0", "--request-rate must be"),
        ("--max-concurrency 0", "--max-concurrency must be"),
        ("--max-tpot-ms nan", "--max-tpot-ms must be"),
        ("--url 127.0.0.1:port", "is not like http://HOST:PORT"),
        ("--tolerance 2", "--tolerance must be"),
        ("--model an-alias", "--tokenizer"),
        ("--workload sharegpt", "--sharegpt FILE"),
    ],
)
def test_bad_flags(server, capsys, flags, message):
    server.bench(flags, status=1)
    assert message in capsys.readouterr().err
    assert not server.bodies


@pytest.fixture
def problems(tmp_path):
    path = tmp_path / "problems.jsonl"
    path.write_text(
        "".join(json.dumps({"question": f"Q{n}?", "answer": f"So\n#### {n}"}) + "\n" for n in range(9))
    )
    return str(path)


def test_gsm8k_scores_a_server(server, problems):
    texts = [" 1 + 1 = 2\n#### 2\n\n", " It is $3.00.", " #### 40", " No idea."]
    server.script = lambda number, _: [(500, chunk(texts[number], finish="stop")), (0, usage(30, 10))]
    figures = server.bench("--num-shots 2 --num-questions 4 --parallel 2 --data", problems, command="gsm8k")
    shots = "Question: Q0?\nAnswer: So\n#### 0\n\nQuestion: Q1?\nAnswer: So\n#### 1\n\n"
    assert server.bodies[1]["prompt"] == shots + "Question: Q3?\nAnswer:"
    assert [answer["given"] for answer in figures.pop("answers")] == [2, 3, 40, None]
    expected = {"questions": 4, "accuracy": 0.5, "invalid": 0.25, "latency": 1, "output_throughput": 40}
    assert figures == pytest.approx(expected)


def test_gsm8k_does_not_score_failures_or_ignore_engine_flags(server, problems, capsys):
    server.script = lambda *_: (400, "the prompt is too long")
    assert server.bench("--data", problems, command="gsm8k", status=1) is None
    assert "too long" in capsys.readouterr().err
    server.bench("--tp-size 2 --data", problems, command="gsm8k", status=1)
    assert "cannot reach a server" in capsys.readouterr().err


def test_a_server_that_is_down_and_no_torch():
    code = "import sys; from nano_npu.cli import bench; print(bench(sys.argv[1:]), 'torch' in sys.modules)"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", code, "serve", "--url", f"127.0.0.1:{deaf.getsockname()[1]}"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "1 False\n"
    assert "check that the server is up" in done.stderr
