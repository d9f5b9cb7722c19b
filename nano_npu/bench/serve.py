"""Throughput and latency of a server, as its clients see them."""

import argparse
import base64
import io
import sys
import time
from collections import Counter
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nano_npu.bench import client, report, workloads
from nano_npu.bench.client import Body, Client, TimedReply, duration_of
from nano_npu.cli.flags import check_at_least
from nano_npu.config import EngineError, check_number
from nano_npu.hub import find_folder
from nano_npu.text.tokenizer import Tokenizer

_PERCENTILES = {"median": 50, "p95": 95, "p99": 99, "max": 100}


class PreparedRequest(NamedTuple):
    """A task, ready to send."""

    body: Body
    text_len: int  # the tokens of text in its prompt, by our count


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="its name in the API (default: the server's first)")
    add("--tokenizer", help="a model's folder or hub name (default: --model)")
    add("--chat", action="store_true", help="use /v1/chat/completions, not /v1/completions")
    add("--images", type=int, default=0, metavar="N", help="random images in each request; implies --chat")
    add("--image-size", type=int, nargs=2, default=(640, 480), metavar=("W", "H"), help="default: 640 480")
    add("--warmup", type=int, default=1, metavar="N", help="untimed requests (default: 1)")
    add("--seed", type=int, default=0, metavar="N")
    report.add_flags(parser)
    client.add_flags(parser, "http://127.0.0.1:8000")
    workloads.add_flags(parser)
    add = parser.add_argument_group("thresholds, which set the exit status").add_argument
    add("--min-output-throughput", type=float, metavar="TOKENS_PER_SECOND")
    add("--max-tpot-ms", type=float, metavar="MS", help="for the mean")
    add("--tolerance", type=float, default=0.0, metavar="SHARE", help="0.02 lets a figure miss by 2%%")


def run(args: argparse.Namespace) -> int:
    workloads.settle(args)
    check_number("--tolerance", args.tolerance, 0, 0.5)
    check_number("--image-size", min(args.image_size), 1)
    check_at_least(args, warmup=0, images=0, min_output_throughput=0, max_tpot_ms=0.001)
    server = Client(args)
    try:
        tokenizer = Tokenizer(find_folder(args.tokenizer or server.model, weights=False))
        vocab_size = tokenizer.require("the benchmark").get_vocab_size()
    except ValueError as error:
        raise ValueError(f"give the model's tokenizer with --tokenizer: {error}") from None

    rng = np.random.default_rng(args.seed)
    tasks = workloads.make(args, tokenizer, vocab_size)
    requests = [_prepare(task, args, tokenizer, rng) for task in tasks]
    if warm_up := workloads.warm_up(tasks, args.warmup, tokenizer, vocab_size):
        for reply in server.send(
            [_prepare(task, args, tokenizer, rng).body for task in warm_up], "Warming up"
        ):
            if reply.error:
                raise EngineError(f"the warm-up failed at {server.url}: {reply.error}")

    replies, figures = _measure(server, requests, args.images > 0, tokenizer)
    failures = _failures(replies, figures, args)
    report.show(f"{server.model} at {server.url}", figures)
    about = server.describe()
    report.save(args, about.get("device"), figures | {"server": about, "failures": failures})
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _prepare(
    task: workloads.Task, args: argparse.Namespace, tokenizer: Tokenizer, rng: np.random.Generator
) -> PreparedRequest:
    body = {"max_tokens": task.output_len, "temperature": args.temperature, "ignore_eos": True}
    if not args.chat and not args.images:
        return PreparedRequest(body | {"prompt": task.prompt}, workloads.prompt_len(task.prompt, tokenizer))

    text = task.prompt
    if not isinstance(text, str):
        text = tokenizer.decode(text, skip_special_tokens=True)
    message: Body = {"role": "user", "content": text}
    text_len = len(tokenizer.encode(tokenizer.render_chat([message]), add_special_tokens=False))
    if args.images:
        images = [_random_image(args.image_size, rng) for _ in range(args.images)]
        message["content"] = [*images, {"type": "text", "text": text}]
    return PreparedRequest(body | {"messages": [message]}, text_len)


def _random_image(size: tuple[int, int], rng: np.random.Generator) -> Body:
    from PIL import Image

    width, height = size
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _measure(
    server: Client, requests: list[PreparedRequest], has_images: bool, tokenizer: Tokenizer
) -> tuple[list[TimedReply], report.Figures]:
    drafted_before, accepted_before = _draft_counts(server)
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    replies = server.send([request.body for request in requests], "Benchmarking")
    cpu_share = (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)

    figures = summarise(replies, [request.text_len for request in requests], has_images, tokenizer)
    figures["client_cpu_share"] = cpu_share  # near 1, this client is the bottleneck
    drafted, accepted = _draft_counts(server)
    if drafted > drafted_before:
        figures |= report.acceptance(drafted - drafted_before, accepted - accepted_before)
    return replies, figures


def _draft_counts(server: Client) -> tuple[int, int]:
    """Return the tokens drafted and accepted so far, from the metrics that we share with vLLM."""
    samples = server.metrics()

    def total(name: str) -> int:
        return int(sum(sample.value for sample in samples if sample.name.endswith(f":{name}_total")))

    return total("spec_decode_num_draft_tokens"), total("spec_decode_num_accepted_tokens")


def _failures(replies: list[TimedReply], figures: report.Figures, args: argparse.Namespace) -> list[str]:
    """Return the most common errors, and the thresholds that were missed."""
    errors = Counter(reply.error for reply in replies if reply.error)
    failures = [f"{count} of {len(replies)} requests: {error}" for error, count in errors.most_common(5)]

    if args.min_output_throughput:
        throughput = figures["output_throughput"]
        least = args.min_output_throughput * (1 - args.tolerance)
        if throughput < least:
            failures.append(f"the output throughput, {throughput:.2f} tok/s, is below {least:.2f}")

    if args.max_tpot_ms:
        tpot = figures["tpot_ms"]["mean"]
        most = args.max_tpot_ms * (1 + args.tolerance)
        if tpot is None:
            failures.append("there is no TPOT to judge, as no request gave two tokens")
        elif tpot > most:
            failures.append(f"the mean TPOT, {tpot:.2f} ms, is above {most:.2f}")
    return failures


# Computing throughputs and latencies from the recorded chunks


def summarise(
    replies: list[TimedReply], text_lens: list[int], has_images: bool, tokenizer: Tokenizer
) -> report.Figures:
    """Compute the figures of a run. A failed request counts only towards the duration.

    Token counts come from the server, if it reports them. `text_lens` has our own count for each prompt's
    text.
    """
    backend = tokenizer.require("counting tokens")
    tokens: Counter[str] = Counter()
    # In seconds. TPOT has one sample per request: its mean time per token after the first. ITL has one sample
    # per token.
    latencies: dict[str, list[float]] = {"e2e": [], "ttft": [], "tpot": [], "itl": []}
    for reply, text_len in zip(replies, text_lens, strict=True):
        if reply.error:
            continue
        token_ends = [end for _, end in backend.encode(reply.text, add_special_tokens=False).offsets]
        arrivals = _arrivals(reply, token_ends)
        num_input = reply.usage.get("prompt_tokens") or text_len
        num_output = reply.usage.get("completion_tokens") or sum(count for _, count in arrivals)
        details = reply.usage.get("prompt_tokens_details") or {}

        tokens["input"] += num_input
        tokens["cached"] += details.get("cached_tokens") or 0
        if has_images:
            tokens["vision"] += num_input - text_len
        tokens["output"] += num_output
        tokens["retokenised"] += len(token_ends)

        latencies["e2e"].append(reply.ended - reply.sent)
        if arrivals:
            first_time, _ = arrivals[0]
            last_time, _ = arrivals[-1]
            latencies["ttft"].append(first_time - reply.sent)
            if num_output > 1:
                latencies["tpot"].append((last_time - first_time) / (num_output - 1))
        for (before, _), (arrived, count) in pairwise(arrivals):  # a chunk's gap is divided among its tokens
            latencies["itl"] += [(arrived - before) / count] * count

    num_successful = len(latencies["e2e"])
    duration = duration_of(replies)
    return {
        "successful_requests": num_successful,
        "failed_requests": len(replies) - num_successful,
        "duration": duration,
        "input_tokens": tokens["input"],
        "input_text_tokens": tokens["input"] - tokens["vision"],
        "input_vision_tokens": tokens["vision"],
        "cached_input_tokens": tokens["cached"],
        "output_tokens": tokens["output"],
        "output_tokens_retokenised": tokens["retokenised"],
        **report.throughputs(num_successful, tokens["input"], tokens["output"], duration),
        "concurrency": sum(latencies["e2e"]) / duration,
        **{f"{name}_ms": _statistics(seconds) for name, seconds in latencies.items()},
    }


def _arrivals(reply: TimedReply, token_ends: list[int]) -> list[tuple[float, int]]:
    """Return the time and the number of tokens of each chunk that brought any.

    `token_ends` says where each token of the reply's text ends, in characters.
    """
    with_text = [chunk for chunk in reply.chunks if chunk.text]
    if all(chunk.tokens_so_far is not None for chunk in with_text):
        # The server's running count, which also sees tokens that have no text.
        chunks = [chunk for chunk in reply.chunks if chunk.tokens_so_far is not None]
        counts = np.diff([0, *(chunk.tokens_so_far or 0 for chunk in chunks)])
    else:
        # A token belongs to the chunk in which it ends. A chunk by itself would tokenise differently.
        chunks = with_text
        chunk_ends = list(accumulate(len(chunk.text) for chunk in chunks))
        tokens_so_far = np.searchsorted(token_ends, chunk_ends, side="right")
        counts = np.diff([0, *tokens_so_far]).clip(min=1)
    return [(chunk.time, int(count)) for chunk, count in zip(chunks, counts, strict=True) if count > 0]


def _statistics(seconds: list[float]) -> dict[str, float | None]:
    """Return the mean and the percentiles, in milliseconds."""
    if not seconds:
        return dict.fromkeys(["mean", *_PERCENTILES])
    milliseconds = 1000 * np.array(seconds)
    percentiles = {name: float(np.percentile(milliseconds, rank)) for name, rank in _PERCENTILES.items()}
    return {"mean": float(milliseconds.mean()), **percentiles}
