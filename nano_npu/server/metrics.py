"""Prometheus metrics and the periodic status line. The names follow vLLM's."""

import asyncio
import logging
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

logger = logging.getLogger(__name__)

_PREFIX = "nano_npu:"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_COUNTERS = {  # name: the key in the engine's stats, and what it counts
    "prompt_tokens": ("prompt_tokens", "Prompt tokens admitted, cached or not"),
    "generation_tokens": ("output_tokens", "Tokens generated"),
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked up in the cache"),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens found in the cache"),
    "num_preemptions": ("preemptions", "Sequences sent back to be recomputed"),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens verified"),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens accepted"),
    "steps": ("steps", "Steps launched"),
    "graph_replays": ("graph_replays", "Steps that replayed a graph"),
}


def _share(stats: dict[str, int], part: str, whole: str) -> float:
    return stats[part] / max(stats[whole], 1)


class Metrics:
    def __init__(self, device: str, stats: dict[str, int]) -> None:
        self.stats = stats  # the engine's latest
        self.registry = CollectorRegistry()
        self.registry.register(self)
        Info(_PREFIX + "engine", "Where the engine runs", registry=self.registry).info({"device": device})
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.inter_token = self._histogram("inter_token_latency_seconds", "Time per token after the first")
        self.end_to_end = self._histogram("e2e_request_latency_seconds", "From arrival to a sequence's end")
        self.finished = Counter(
            _PREFIX + "request_success", "Sequences ended", ["finished_reason"], registry=self.registry
        )
        for reason in ("stop", "length", "abort", "error"):
            self.finished.labels(reason)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        buckets = [round(seconds, 4) for seconds in _SECONDS]
        return Histogram(_PREFIX + name, meaning, buckets=buckets, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        for name, (key, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, stats[key])
        for name, meaning, value in [
            ("num_requests_running", "Sequences that hold cache blocks", stats["running"]),
            ("num_requests_waiting", "Sequences in the queue", stats["waiting"]),
            (
                "kv_cache_usage_perc",
                "Share of the blocks in use",
                _share(stats, "used_blocks", "total_blocks"),
            ),
            ("prefix_cache_hit_rate", "Hits over queries", _share(stats, "cached_tokens", "prompt_tokens")),
        ]:
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)

    async def log_every(self, seconds: float) -> None:
        """Log a line for each interval in which the engine did something."""
        while True:
            before = self.stats
            await asyncio.sleep(seconds)
            now = self.stats
            if now == before:
                continue
            recent = {key: now[key] - before[key] for key in now}
            line = (
                f"{recent['prompt_tokens'] / seconds:.0f} prompt and {recent['output_tokens'] / seconds:.0f} "
                f"output tokens/s, {now['running']} running, {now['waiting']} waiting, "
                f"cache {_share(now, 'used_blocks', 'total_blocks'):.0%} used, "
                f"prefix hits {_share(recent, 'cached_tokens', 'prompt_tokens'):.0%}, "
                f"{recent['preemptions']} preemptions"
            )
            if recent["draft_tokens"]:
                line += f", drafts accepted {_share(recent, 'accepted_tokens', 'draft_tokens'):.0%}"
            logger.info(line)
