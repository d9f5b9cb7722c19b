"""Draws a run as one HTML page: each request's work at each step, with the batch and cache use below."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import groupby

import jinja2

from nano_npu.trace import StepTrace


@dataclass
class Span:
    """Consecutive steps in which a request did one kind of work, and the positions that they computed."""

    kind: str
    first_step: int
    num_steps: int
    start: int
    end: int


def lanes(steps: Sequence[StepTrace]) -> list[list[Span]]:
    """Return each request's spans. The requests are in order of arrival."""
    by_request: dict[int, list[Span]] = {}
    for index, step in enumerate(steps):
        for request_id, kind, start, end, num_cached in step.chunks:
            lane = by_request.setdefault(request_id, [])
            if kind == "prefill" and any(start < span.end for span in lane):
                kind = "recompute"  # it was preempted
            elif kind == "prefill" and num_cached:
                kind = "hit"

            if lane and lane[-1].kind == kind and lane[-1].first_step + lane[-1].num_steps == index:
                lane[-1].num_steps += 1
                lane[-1].end = end
            else:
                lane.append(Span(kind, first_step=index, num_steps=1, start=start, end=end))
    return [by_request[request_id] for request_id in sorted(by_request)]


def draw(steps: Sequence[StepTrace], title: str) -> str:
    page = resources.files(__package__).joinpath("timeline.html").read_text(encoding="utf-8")
    template = jinja2.Template(page, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        title=title,
        steps=steps,
        lanes=lanes(steps),
        modes=[(mode, len(list(run))) for mode, run in groupby(step.mode for step in steps)],
        tokens=[sum(chunk.end - chunk.start for chunk in step.chunks) for step in steps],
        blocks=[step.stats["used_blocks"] for step in steps],
    )
