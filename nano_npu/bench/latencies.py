"""From the chunks that a client saw to throughputs, and latencies per token."""

from collections import Counter
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nano_npu.bench import report
from nano_npu.bench.streaming import TimedReply, duration_of
from nano_npu.text.tokenizer import Tokenizer

_PERCENTILES = {"median": 50, "p95": 95, "p99": 99, "max": 100}


class Arrival(NamedTuple):
    """A chunk that brought at least one token."""

    time: float
    num_tokens: int


class Latencies:
    """Samples of the four usual latencies, in seconds."""

    def __init__(self) -> None:
        self.end_to_end: list[float] = []
        self.to_first_token: list[float] = []  # TTFT
        self.per_output_token: list[float] = []  # TPOT: a request's mean, after its first token
        self.inter_token: list[float] = []  # ITL: a sample for each token

    def add(self, reply: TimedReply, arrivals: list[Arrival], num_output_tokens: int) -> None:
        self.end_to_end.append(reply.ended - reply.sent)
        if not arrivals:
            return
        self.to_first_token.append(arrivals[0].time - reply.sent)
        if num_output_tokens > 1:
            self.per_output_token.append((arrivals[-1].time - arrivals[0].time) / (num_output_tokens - 1))
        for previous, arrival in pairwise(arrivals):  # the tokens of a chunk share its wait
            wait = arrival.time - previous.time
            self.inter_token += [wait / arrival.num_tokens] * arrival.num_tokens

    def figures(self) -> report.Figures:
        return {
            "e2e_ms": _statistics(self.end_to_end),
            "ttft_ms": _statistics(self.to_first_token),
            "tpot_ms": _statistics(self.per_output_token),
            "itl_ms": _statistics(self.inter_token),
        }


def summarise(
    replies: list[TimedReply], text_lens: list[int], has_images: bool, tokenizer: Tokenizer
) -> report.Figures:
    """A failed request counts towards the duration, and nothing else.

    Counts of tokens are the server's, where it gives them. `text_lens` are ours, of each prompt's text.
    """
    backend = tokenizer.require("counting tokens")
    tokens: Counter[str] = Counter()
    latencies = Latencies()
    for reply, text_len in zip(replies, text_lens, strict=True):
        if reply.error:
            continue
        token_ends = [end for _, end in backend.encode(reply.text, add_special_tokens=False).offsets]
        arrivals = _arrivals(reply, token_ends)
        num_input = reply.usage.get("prompt_tokens") or text_len
        num_output = reply.usage.get("completion_tokens") or sum(arrival.num_tokens for arrival in arrivals)
        details = reply.usage.get("prompt_tokens_details") or {}

        tokens["input"] += num_input
        tokens["cached"] += details.get("cached_tokens") or 0
        if has_images:
            tokens["vision"] += num_input - text_len
        tokens["output"] += num_output
        tokens["retokenised"] += len(token_ends)
        latencies.add(reply, arrivals, num_output)

    num_successful = len(latencies.end_to_end)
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
        "concurrency": sum(latencies.end_to_end) / duration,
        **latencies.figures(),
    }


def _arrivals(reply: TimedReply, token_ends: list[int]) -> list[Arrival]:
    """`token_ends` says where each token of the reply's text ends, in characters."""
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
    return [Arrival(chunk.time, int(count)) for chunk, count in zip(chunks, counts, strict=True) if count > 0]


def _statistics(seconds: list[float]) -> dict[str, float | None]:
    """In milliseconds."""
    if not seconds:
        return dict.fromkeys(["mean", *_PERCENTILES])
    milliseconds = 1000 * np.array(seconds)
    percentiles = {name: float(np.percentile(milliseconds, rank)) for name, rank in _PERCENTILES.items()}
    return {"mean": float(milliseconds.mean()), **percentiles}
