"""Soak the server: `python -m tests.tools.soak`. Not part of CI.

64 openai clients send 2,000 mixed requests to a server with a starved pool. A tenth are dropped midway and a
tenth are malformed. Each must end exactly once, no block may leak, and memory must stay flat.
"""

import argparse
import asyncio
import json
import random
import time
import warnings
from collections import Counter
from contextlib import suppress

import openai
import psutil

from tests.support import tiny
from tests.support.serving import serve

FLAGS = "--max-model-len 1024 --max-num-seqs 32 --block-size 16 --num-blocks 128 --max-num-batched-tokens 256"
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
EXTRAS = [
    {},
    {"temperature": 0},
    {"seed": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"presence_penalty": 1, "repetition_penalty": 1.2, "logit_bias": {"70": 3}, "min_tokens": 1},
    {"stop": ["e", "ab"]},
    {"n": 3},
    {"logprobs": 2, "echo": True},
    {"structured_outputs": {"json": SCHEMA}},
    {"tools": TOOLS, "tool_choice": "required"},
]
MALFORMED = [
    {"temperature": "hot"},
    {"logit_bias": {"99999999": 1}},
    {"max_tokens": 10**6},
    {"structured_outputs": {"regex": "("}},
    {"model": "another"},
    {"use_beam_search": True},
]
MAX_GROWTH = 0.05  # of each process's memory, after the first quarter


async def send(client, model, rng, fate):
    """One request. Returns what became of it, and its number of sequences."""
    text = "A shared beginning. " * rng.randrange(4) + rng.randbytes(rng.randrange(1, 30)).hex()
    extra = rng.choice(
        {"whole": EXTRAS, "dropped": [{"ignore_eos": True, "max_tokens": 800}]}.get(fate, MALFORMED)
    )
    stream, n = rng.random() < 0.6, extra.get("n", 1)
    fields = {"model": model, "max_tokens": rng.randrange(1, 40), "stream": stream, "extra_body": extra}
    if "tools" in extra or ("echo" not in extra and rng.random() < 0.5):
        request = client.chat.completions.create(messages=[{"role": "user", "content": text}], **fields)
    else:
        request = client.completions.create(prompt=text, **fields)

    if fate == "dropped" and not stream:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(request, rng.uniform(0.1, 1))
        return "hung up", 1  # perhaps before the server had read it
    try:
        reply = await request
    except (openai.BadRequestError, openai.NotFoundError):
        assert fate == "malformed", extra
        return fate, 1
    if fate == "dropped":
        async with reply:
            for _ in range(rng.randrange(10)):
                await anext(reply)
        return fate, 1
    chunks = [chunk async for chunk in reply] if stream else [reply]
    ended = [choice.index for chunk in chunks for choice in chunk.choices if choice.finish_reason]
    assert fate == "whole" and sorted(ended) == list(range(n)), (extra, ended)
    return fate, n


async def soak(server, num_requests, num_clients):
    engine = psutil.Process(server.process.pid)
    processes = [engine, *engine.children()]
    pending = iter(range(num_requests))
    sequences, memory = Counter(), []

    async def one_client():
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=300, http_client=http
        ) as client:
            for index in pending:
                fate = {3: "dropped", 7: "malformed"}.get(index % 10, "whole")
                fate, count = await send(client, server.model, random.Random(index), fate)
                sequences[fate] += count
                if (index + 1) % (num_requests // 4) == 0:
                    memory.append([process.memory_info().rss >> 20 for process in processes])

    await asyncio.gather(*(one_client() for _ in range(num_clients)))
    return sequences, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    args, flags = parser.parse_known_args()
    warnings.filterwarnings("ignore", "deprecated")  # openai says so of /v1/completions
    with serve(args.model or tiny.build("qwen3"), *FLAGS.split(), *flags) as server:
        start = time.monotonic()
        sequences, memory = asyncio.run(soak(server, args.requests, args.clients))
        metrics = server.wait_until_idle()  # so no block is held
        reasons = ("stop", "length", "abort", "error")
        ended = {
            reason: metrics[f'request_success_total{{finished_reason="{reason}"}}'] for reason in reasons
        }
        report = {"seconds": round(time.monotonic() - start), "sent": sequences, "ended": ended}
        report |= {name: metrics[name] for name in ("num_preemptions_total", "kv_cache_usage_perc")}
        print(json.dumps(report | {"MiB of the engine and HTTP processes, by quarter": memory}))
        assert ended["stop"] + ended["length"] == sequences["whole"] and not ended["error"]
        assert sequences["dropped"] < ended["abort"] <= sequences["dropped"] + sequences["hung up"]
        assert all(
            last <= first * (1 + MAX_GROWTH) for first, last in zip(memory[0], memory[-1], strict=True)
        )
        assert "Traceback" not in server.log, server.log


if __name__ == "__main__":
    main()
