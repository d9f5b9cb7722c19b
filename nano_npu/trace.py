"""A record of one step, for `--trace` and the benchmark's timeline."""

from dataclasses import dataclass
from typing import NamedTuple

from nano_npu.plan import BatchShape
from nano_npu.scheduler import Chunk


class ChunkTrace(NamedTuple):
    request_id: int
    kind: str  # "prefill", "decode" or "verify"
    start: int
    end: int
    num_cached: int  # the prefix hit, in the step that begins there

    def __str__(self) -> str:
        hit = f" ({self.num_cached} cached)" if self.num_cached else ""
        return f"#{self.request_id} {self.kind} {self.start}+{self.end - self.start}{hit}"


@dataclass
class StepTrace:
    chunks: list[ChunkTrace]
    mode: str  # "eager", "piecewise" or "full"
    shape: BatchShape  # padded
    stats: dict[str, int]  # the engine's, as the step was launched

    @classmethod
    def of(
        cls, groups: list[list[Chunk]], mode: str, shape: BatchShape, stats: dict[str, int]
    ) -> "StepTrace":
        chunks = []
        for request, start, end, num_samples in (chunk for group in groups for chunk in group):
            is_decode = start >= max(request.prompt_len, len(request.tokens) - 1)
            kind = "verify" if num_samples > 1 else "decode" if is_decode else "prefill"
            num_cached = start if start == request.num_cached_tokens else 0
            chunks.append(ChunkTrace(request.id, kind, start, end, num_cached))
        return cls(chunks, mode, shape, stats)

    def __str__(self) -> str:
        stats = self.stats
        return (
            f"step {stats['steps']} | {self.mode}, {self.shape.num_tokens} rows"
            f" | blocks {stats['used_blocks']}/{stats['total_blocks']} | waiting {stats['waiting']}"
            f" | preemptions {stats['preemptions']} | {', '.join(map(str, self.chunks))}"
        )
