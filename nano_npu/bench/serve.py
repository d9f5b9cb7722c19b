"""Throughput and latency of a server, as its clients see them."""

import argparse
import base64
import io
import sys
import time
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np

from nano_npu.bench import client, report, workloads
from nano_npu.bench.client import Body, Client, Reply
from nano_npu.config import EngineError, check_number
from nano_npu.model_config import find_folder
from nano_npu.text.tokenizer import Tokenizer

_PERCENTILES = {"median": 50, "p95": 95, "p99": 99, "max": 100}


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
    add("--min-output-throughput", type=float, metavar="TOKENS_A_SECOND")
    add("--max-tpot-ms", type=float, metavar="MS", help="for the mean")
    add("--tolerance", type=float, default=0.0, metavar="SHARE", help="0.02 lets each miss by 2%%")


def _random_image(size: tuple[int, int], rng: np.random.Generator) -> Body:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8)).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _request(
    job: workloads.Job, args: argparse.Namespace, tokenizer: Tokenizer, rng: np.random.Generator
) -> tuple[Body, int]:
    """A request's body, and the tokens of text in its prompt by our own count."""
    prompt = job.prompt
    body = {"max_tokens": job.output_len, "temperature": args.temperature, "ignore_eos": True}
    if not (args.chat or args.images):
        return body | {"prompt": prompt}, len(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
    text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=True)
    messages: list[Body] = [{"role": "user", "content": text}]
    num_tokens = len(tokenizer.encode(tokenizer.render_chat(messages), add_special_tokens=False))
    if args.images:
        images = [_random_image(args.image_size, rng) for _ in range(args.images)]
        messages[0]["content"] = [*images, {"type": "text", "text": text}]
    return body | {"messages": messages}, num_tokens


def _arrivals(reply: Reply, tokenizer: Tokenizer) -> tuple[list[tuple[float, int]], int]:
    """The time and token count of each chunk that has tokens, and the length of the text retokenised."""
    offsets = tokenizer.require("counting tokens").encode(reply.text, add_special_tokens=False).offsets
    with_text = [chunk for chunk in reply.chunks if chunk.text]
    if all(chunk.tokens_so_far is not None for chunk in with_text):
        # The server's running count, which also sees tokens that have no text.
        chunks = [chunk for chunk in reply.chunks if chunk.tokens_so_far is not None]
        counts = np.diff([0, *(chunk.tokens_so_far or 0 for chunk in chunks)])
    else:
        # A token belongs to the chunk in which it ends. A chunk on its own would tokenise differently.
        chunks, edges = with_text, list(accumulate(len(chunk.text) for chunk in with_text))
        counts = np.diff([0, *np.searchsorted([end for _, end in offsets], edges, "right")]).clip(min=1)
    return [(chunk.time, int(n)) for chunk, n in zip(chunks, counts, strict=True) if n > 0], len(offsets)


def _summary(seconds: list[float]) -> dict[str, float | None]:
    if not seconds:
        return dict.fromkeys(["mean", *_PERCENTILES])
    ms = 1000 * np.array(seconds)
    percentiles = {name: float(np.percentile(ms, q)) for name, q in _PERCENTILES.items()}
    return {"mean": float(ms.mean()), **percentiles}


def summarise(
    replies: list[Reply], text_lens: list[int], has_images: bool, tokenizer: Tokenizer
) -> report.Figures:
    """A failed request counts towards the duration, and nothing else."""
    tokens: Counter[str] = Counter()
    latencies: dict[str, list[float]] = {"e2e_ms": [], "ttft_ms": [], "tpot_ms": [], "itl_ms": []}
    for reply, text_len in zip(replies, text_lens, strict=True):
        if reply.error:
            continue
        arrivals, retokenised = _arrivals(reply, tokenizer)
        num_input = reply.usage.get("prompt_tokens") or text_len
        num_output = reply.usage.get("completion_tokens") or sum(count for _, count in arrivals)
        cached = (reply.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        vision = num_input - text_len if has_images else 0
        tokens.update(
            input=num_input, vision=vision, cached=cached, output=num_output, retokenised=retokenised
        )
        latencies["e2e_ms"].append(reply.ended - reply.sent)
        if arrivals:
            latencies["ttft_ms"].append(arrivals[0][0] - reply.sent)
        if arrivals and num_output > 1:
            latencies["tpot_ms"].append((arrivals[-1][0] - arrivals[0][0]) / (num_output - 1))
        for (before, _), (after, count) in pairwise(arrivals):
            latencies["itl_ms"] += [(after - before) / count] * count

    successful = len(latencies["e2e_ms"])
    duration = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    return {
        "successful_requests": successful,
        "failed_requests": len(replies) - successful,
        "duration": duration,
        "input_tokens": tokens["input"],
        "input_text_tokens": tokens["input"] - tokens["vision"],
        "input_vision_tokens": tokens["vision"],
        "cached_input_tokens": tokens["cached"],
        "output_tokens": tokens["output"],
        "output_tokens_retokenised": tokens["retokenised"],
        **report.throughputs(successful, tokens["input"], tokens["output"], duration),
        "concurrency": sum(latencies["e2e_ms"]) / duration,
    } | {name: _summary(seconds) for name, seconds in latencies.items()}


def _draft_counts(server: Client) -> np.ndarray:
    """Tokens drafted and accepted so far, under the names that we share with vLLM."""
    samples = server.metrics()
    endings = (":spec_decode_num_draft_tokens_total", ":spec_decode_num_accepted_tokens_total")
    return np.array([sum(one.value for one in samples if one.name.endswith(end)) for end in endings], int)


def _complaints(replies: list[Reply], figures: report.Figures, args: argparse.Namespace) -> list[str]:
    errors = Counter(reply.error for reply in replies if reply.error)
    found = [f"{count} of {len(replies)} requests: {error}" for error, count in errors.most_common(5)]
    throughput, tpot = figures["output_throughput"], figures["tpot_ms"]["mean"]
    if args.min_output_throughput and throughput < (
        least := args.min_output_throughput * (1 - args.tolerance)
    ):
        found.append(f"the output throughput, {throughput:.2f} tok/s, is below {least:.2f}")
    if args.max_tpot_ms and tpot is None:
        found.append("there is no TPOT to judge, as no request gave two tokens")
    elif args.max_tpot_ms and tpot > (most := args.max_tpot_ms * (1 + args.tolerance)):
        found.append(f"the mean TPOT, {tpot:.2f} ms, is above {most:.2f}")
    return found


def run(args: argparse.Namespace) -> int:
    workloads.settle(args)
    check_number("--tolerance", args.tolerance, 0, 0.5)
    check_number("--image-size", min(args.image_size), 1)
    for name, low in {"warmup": 0, "images": 0, "min_output_throughput": 0, "max_tpot_ms": 0.001}.items():
        if getattr(args, name) is not None:
            check_number("--" + name.replace("_", "-"), getattr(args, name), low)
    server = Client(args)
    try:
        tokenizer = Tokenizer(find_folder(args.tokenizer or server.model, weights=False))
        vocabulary = tokenizer, tokenizer.require("the benchmark").get_vocab_size()
    except ValueError as error:
        raise ValueError(f"give the model's tokenizer with --tokenizer: {error}") from None

    jobs, rng = workloads.make(args, *vocabulary), np.random.default_rng(args.seed)
    requests = [_request(job, args, tokenizer, rng) for job in jobs]
    if warm_up := [
        _request(job, args, tokenizer, rng)[0] for job in workloads.warm_up(jobs, args.warmup, *vocabulary)
    ]:
        for reply in server.send(warm_up, "Warming up"):
            if reply.error:
                raise EngineError(f"the warm-up failed at {server.url}: {reply.error}")

    drafts_before, wall, cpu = _draft_counts(server), time.perf_counter(), time.process_time()
    replies = server.send([body for body, _ in requests], "Benchmarking")
    client_load = (time.process_time() - cpu) / (time.perf_counter() - wall)
    figures = summarise(replies, [text_len for _, text_len in requests], args.images > 0, tokenizer)
    figures["client_cpu_share"] = client_load  # near 1, the figures are this process's limit
    drafted, accepted = (_draft_counts(server) - drafts_before).tolist()
    if drafted > 0:
        figures |= report.acceptance(drafted, accepted)

    complaints = _complaints(replies, figures, args)
    report.show(f"{server.model} at {server.url}", figures)
    about = server.describe()
    report.save(args, about.get("device"), figures | {"server": about, "failures": complaints})
    for complaint in complaints:
        print(f"FAILED: {complaint}", file=sys.stderr)
    return int(bool(complaints))
