"""Prometheus metrics and the periodic status line. The names follow vLLM's."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

logger = logging.getLogger(__name__)

_PREFIX = "nano_npu:"
_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]  # seconds
_COUNTERS = {  # name: the key in the engine's stats, and what it counts
    "prompt_tokens": ("prompt_tokens", "Prompt tokens admitted, cached or not"),
    "generation_tokens": ("output_tokens", "Tokens generated"),
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked up in the cache"),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens found in the cache"),
    "num_preemptions": ("preemptions", "Sequences preempted, to be recomputed"),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens verified"),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens accepted"),
    "steps": ("steps", "Steps launched"),
    "graph_replays": ("graph_replays", "Steps that replayed a graph"),
    "overlapped_steps": ("overlapped_steps", "Steps that were launched while the previous step was running"),
}


class Metrics:
    """Counters and gauges are read from the engine's stats. Latencies are observed in this process."""

    def __init__(self, device: str, stats: dict[str, int]) -> None:
        self.stats = stats  # from the engine's latest report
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
        return Histogram(_PREFIX + name, meaning, buckets=_BUCKETS, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this at each scrape."""
        stats = self.stats
        for name, (key, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, stats[key])
        for name, meaning, value in (
            ("num_requests_running", "Sequences that hold cache blocks", stats["running"]),
            ("num_requests_waiting", "Sequences in the queue", stats["waiting"]),
            ("kv_cache_usage_perc", "Fraction of the KV cache blocks in use", _cache_usage(stats)),
            ("prefix_cache_hit_rate", "Hits divided by queries", _hit_rate(stats)),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)

    async def log_every(self, seconds: float) -> None:
        """Log a line for each interval in which the engine did something."""
        while True:
            before = self.stats
            await asyncio.sleep(seconds)
            if self.stats != before:
                logger.info(_status_line(before, self.stats, seconds))


@dataclass
class OfModel:
    """Adds the label `model_name` to a registry's metrics. Dashboards select a server by that label."""

    registry: CollectorRegistry
    model_name: str

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            metric.samples = [
                sample._replace(labels={**sample.labels, "model_name": self.model_name})
                for sample in metric.samples
            ]
            yield metric


def _status_line(before: dict[str, int], now: dict[str, int], seconds: float) -> str:
    recent = {key: now[key] - before[key] for key in now}
    prompt_rate = recent["prompt_tokens"] / seconds
    output_rate = recent["output_tokens"] / seconds
    parts = [
        f"{prompt_rate:.0f} prompt and {output_rate:.0f} output tokens/s",
        f"{now['running']} running",
        f"{now['waiting']} waiting",
        f"cache {_cache_usage(now):.0%} used",
        f"prefix hits {_hit_rate(recent):.0%}",
        f"{recent['preemptions']} preemptions",
    ]
    if recent["draft_tokens"]:
        parts.append(f"drafts accepted {recent['accepted_tokens'] / recent['draft_tokens']:.0%}")
    return ", ".join(parts)


def _cache_usage(stats: dict[str, int]) -> float:
    return stats["used_blocks"] / max(stats["total_blocks"], 1)


def _hit_rate(stats: dict[str, int]) -> float:
    return stats["cached_tokens"] / max(stats["prompt_tokens"], 1)
