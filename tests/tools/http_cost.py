"""What serving costs the engine: `python -m tests.tools.http_cost throughput` or `stalls`. Not part of CI."""

import argparse
import http.client
import itertools
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from nano_npu import LLM, LogitsProcessor, SamplingParams
from tests.support.serving import serve

GREEDY = {"temperature": 0, "ignore_eos": True}


class Stopwatch(LogitsProcessor):
    """Notes, inside the engine's loop, when each of a request's tokens is drawn."""

    @classmethod
    def applies_to(cls, params):
        return bool(params.extra_args)

    def join(self, params, prompt_token_ids):
        return Path(params.extra_args["file"]), []

    def apply(self, logits, states, outputs):
        states[0][1].append(time.monotonic())
        return logits

    def leave(self, state):
        state[0].write_text(json.dumps(state[1]))


def post(server, path, body, status=200):
    """The arrival time of each event. The client is as light as can be, since it shares the cores."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    connection.request("POST", path, json.dumps(body))
    with connection.getresponse() as response:
        assert response.status == status, response.read()
        return [time.monotonic() for line in response if line.startswith(b"data: {")]


def throughput(model):
    rng = random.Random(0)
    llm = LLM(model)
    launch = time.monotonic()
    with llm, serve(model, wait=False) as server, ThreadPoolExecutor(32) as pool:
        first = post(server, "/v1/completions", {"prompt": "Hello", "max_tokens": 1, "stream": True})[0]
        print(f"launch to first token: {first - launch:.1f} s")

        def offline(prompts, num_tokens):
            llm.generate(prompts, SamplingParams(max_tokens=num_tokens, **GREEDY), use_tqdm=False)

        def streamed(prompts, num_tokens):
            bodies = [GREEDY | {"prompt": ids, "max_tokens": num_tokens, "stream": True} for ids in prompts]
            list(pool.map(lambda body: post(server, "/v1/completions", body), bodies))

        for count, num_tokens in [(1, 96), (32, 24)]:
            rates = {offline: [], streamed: []}
            for run in [offline, streamed] * 3:
                prompts = [rng.choices(range(100, 49000), k=16) for _ in range(count)]
                start = time.monotonic()
                run(prompts, num_tokens)
                rates[run].append(count * num_tokens / (time.monotonic() - start))
            alone, served = map(max, rates.values())
            print(
                f"{count} at once: {alone:.0f} tokens/s offline, {served:.0f} streamed, {served / alone:.0%}"
            )


def stalls(model):
    """The gaps between one stream's tokens while another client keeps the server busy."""
    text, serial = "The quick brown fox jumps over 13 lazy dogs. " * 5000, itertools.count()
    short = {"prompt": "A", "max_tokens": 1}

    def new_schema():
        names = [f"field_{next(serial)}" for _ in range(2000)]
        properties = {name: {"type": "string", "pattern": f"^{name}[a-z]+$"} for name in names}
        return {
            "structured_outputs": {"json": {"type": "object", "properties": properties, "required": names}}
        }

    loads = {
        "nothing": lambda: time.sleep(0.1),
        "refused requests": lambda: post(server, "/v1/completions", short | {"n": "x"}, 400),
        "tokenising 225 kB": lambda: post(server, "/tokenize", {"prompt": text}),
        "one-token requests": lambda: post(server, "/v1/completions", short),
        "the same with new schemas": lambda: post(server, "/v1/completions", short | new_schema()),
    }
    flags = ("--logits-processors", "tests.tools.http_cost:Stopwatch")
    with (
        serve(model, *flags, env={"OMP_NUM_THREADS": "1"}) as server,  # which leaves a core for the rest
        tempfile.NamedTemporaryFile() as file,
        ThreadPoolExecutor(1) as pool,
    ):
        body = GREEDY | {
            "prompt": "Hello",
            "max_tokens": 96,
            "stream": True,
            "vllm_xargs": {"file": file.name},
        }
        print("beside the stream: how many; median and longest gap in ms, in the engine and at the client")
        for name, load in loads.items():
            stream, count = pool.submit(post, server, "/v1/completions", body), 0
            while not stream.done():
                load()
                count += 1
            server.wait_until_idle()
            figures = []
            for times in (json.loads(Path(file.name).read_text()), stream.result()):
                gaps = [1000 * (late - early) for early, late in itertools.pairwise(times)]
                figures.append(f"{statistics.median(gaps):.0f} {max(gaps):.0f}")
            print(f"{name}: {count}; {', '.join(figures)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["throughput", "stalls"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    {"throughput": throughput, "stalls": stalls}[args.measure](args.model)
