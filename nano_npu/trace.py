"""A record of one step, for `--trace` and the benchmark's timeline."""

from dataclasses import dataclass
from typing import NamedTuple

from nano_npu.plan import BatchShape, Chunk, GraphKey, Step


class ChunkTrace(NamedTuple):
    """One request's rows in the step."""

    request_id: int
    kind: str  # "prefill", "decode" or "verify"
    start: int
    end: int
    num_cached: int  # the length of the prefix cache hit, in the first step after it

    @classmethod
    def of(cls, chunk: Chunk) -> "ChunkTrace":
        request = chunk.request
        kind = "prefill"
        if len(chunk.samples) > 1:
            kind = "verify"
        elif chunk.start >= max(request.prompt_len, len(request.tokens) - 1):
            kind = "decode"
        num_cached = chunk.start if chunk.start == request.num_cached_tokens else 0
        return cls(request.id, kind, chunk.start, chunk.end, num_cached)

    def __str__(self) -> str:
        hit = f" ({self.num_cached} cached)" if self.num_cached else ""
        return f"#{self.request_id} {self.kind} {self.start}+{self.end - self.start}{hit}"


@dataclass
class StepTrace:
    """A step of all the attention groups, as it was launched."""

    chunks: list[ChunkTrace]
    mode: str  # "eager", "piecewise" or "full"
    shape: BatchShape  # padded
    stats: dict[str, int]  # the engine's

    @classmethod
    def of(cls, step: Step, key: GraphKey, stats: dict[str, int]) -> "StepTrace":
        chunks = [ChunkTrace.of(chunk) for chunks in step.chunks_by_group for chunk in chunks]
        return cls(chunks, key.mode, key.shape, stats)

    def __str__(self) -> str:
        stats = self.stats
        return (
            f"step {stats['steps']} | {self.mode}, {self.shape.num_tokens} rows"
            f" | blocks {stats['used_blocks']}/{stats['total_blocks']} | waiting {stats['waiting']}"
            f" | preemptions {stats['preemptions']} | {', '.join(map(str, self.chunks))}"
        )
