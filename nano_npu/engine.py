"""The engine's loop, in token ids: schedule a step, launch it, and commit its result."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nano_npu.config import EngineConfig
from nano_npu.device import Device
from nano_npu.logits.processors import LogitsProcessor, find_processors
from nano_npu.model_config import ModelConfig, find_folder
from nano_npu.models import find_family
from nano_npu.plan import Plan
from nano_npu.request import Prompt, Request, SamplingParams, Update, check_request
from nano_npu.scheduler import Chunk, Scheduler
from nano_npu.speculative import HeadProposer, NgramProposer, Proposer
from nano_npu.trace import StepTrace
from nano_npu.workers.channel import check_portable
from nano_npu.workers.executor import Executor

logger = logging.getLogger(__name__)

_TOTALS = ["steps", "graph_replays", "preemptions", "prompt_tokens", "cached_tokens", "output_tokens"]
_TOTALS += ["draft_tokens", "accepted_tokens"]


class Step(NamedTuple):
    chunks: list[list[Chunk]]  # for each attention group
    plans: list[Plan]


class Engine:
    """Runs on the calling thread: `add` requests, then call `step` while it is `busy`."""

    def __init__(self, config: EngineConfig, processors: Sequence[type[LogitsProcessor]] = ()) -> None:
        """`processors` run last, after the built-in ones and the user's."""
        folder = find_folder(config.model, weights=config.load_format != "dummy")
        self.config = config = replace(config, model=str(folder))
        self.model_config = ModelConfig(folder)
        find_family(self.model_config)  # first, since an unknown model also lacks the keys that we read
        self.eos_token_ids = self.model_config.eos_token_ids
        self.processors = [*find_processors(config.logits_processors), *processors]
        self.executor = Executor(config, self.processors)
        self.capacity = self.executor.runner.capacity
        self.schedulers = [Scheduler(config, self.capacity) for _ in range(config.dp_size)]
        self.requests: dict[int, tuple[Request, Scheduler]] = {}
        self.in_flight: deque[Step] = deque()
        self.totals: Counter[str] = Counter()
        self.tracers: list[Callable[[StepTrace], None]] = [logger.info] if config.trace else []

        self.proposer: Proposer | None = None
        self.undrafted: Step | None = None  # committed, but not yet shown to the proposer
        if config.has_draft_head:
            self.proposer = HeadProposer(config.num_drafts, self.capacity, self.executor.gather)
        elif config.speculative_config:
            self.proposer = NgramProposer(config.speculative_config, self.capacity)

    @property
    def device(self) -> Device:
        return self.executor.runner.device

    @property
    def busy(self) -> bool:
        return bool(self.requests or self.in_flight)

    def check(self, prompt: Prompt, params: SamplingParams) -> tuple[int, ...]:
        """Raise ValueError for a bad request. Returns the logits processors that apply to a good one."""
        check_request(prompt, params, self.model_config.vocab_size, self.capacity.max_model_len)
        if params.extra_args and not self.config.logits_processors:
            raise ValueError("extra_args are for your own logits processors, and none is loaded; remove them")
        if params.extra_args and self.config.tp_size > 1:
            check_portable("extra_args", params.extra_args)
        return tuple(index for index, processor in enumerate(self.processors) if processor.applies_to(params))

    def add(self, request_id: int, prompt: Prompt, params: SamplingParams, choice: int = 0) -> None:
        """Queue one of a prompt's `n` choices. Its last `Update` has a finish reason, unless aborted."""
        processors = self.check(prompt, params)
        limit = self.capacity.max_model_len
        max_len = min(len(prompt.token_ids) + (params.max_tokens or limit), limit)
        eos_ids = () if params.ignore_eos else self.eos_token_ids
        stop_ids = frozenset([*eos_ids, *(params.stop_token_ids or ())])
        request = Request(request_id, prompt, params, choice, max_len, stop_ids, processors)
        scheduler = min(self.schedulers, key=lambda group: len(group.waiting) + len(group.running))
        scheduler.add(request)
        self.requests[request_id] = request, scheduler

    def abort(self, request_id: int) -> None:
        """Drop a request, if it has not ended already."""
        if request_id in self.requests:
            request, scheduler = self.requests[request_id]
            scheduler.finish(request)
            self._forget(request_id)

    def step(self) -> list[Update]:
        # Drafting waits until now so that the caller has already sent the last step's tokens.
        if self.proposer and self.undrafted:
            self.proposer.propose(*self.undrafted)
            self.undrafted = None

        step = self._launch()
        # One step stays in flight while the next is planned, unless that plan needs its tokens on the host.
        must_wait = not step or self.proposer or any(plan.sampling.processor_inputs for plan in step.plans)
        updates = []
        while len(self.in_flight) > (1 if self.config.overlap and not must_wait else 0):
            updates += self._commit(self.in_flight.popleft())
        return updates

    def _launch(self) -> Step | None:
        chunks = [scheduler.schedule() for scheduler in self.schedulers]
        if not any(chunks):
            return None
        plans = [scheduler.plan(own) for scheduler, own in zip(self.schedulers, chunks, strict=True)]
        step = Step(chunks, plans)
        mode, padded = self.executor.call("launch", plans)
        self.in_flight.append(step)
        self.totals["steps"] += 1
        self.totals["graph_replays"] += mode != "eager"
        for tracer in self.tracers:
            tracer(StepTrace.of(chunks, mode, padded, self.stats()))
        return step

    def _commit(self, step: Step) -> list[Update]:
        results = self.executor.gather("collect")
        updates = []
        for scheduler, chunks, result in zip(self.schedulers, step.chunks, results, strict=True):
            updates += scheduler.commit(chunks, result)
        for update in updates:
            if update.finish_reason:
                self._forget(update.request_id)
        if self.proposer:
            self.undrafted = step
        return updates

    def _forget(self, request_id: int) -> None:
        request, _ = self.requests.pop(request_id)
        if request.processors:
            self.executor.call("forget", request_id)

    def stats(self) -> dict[str, int]:
        """Running totals, then the state of the queues and the pool now."""
        totals = sum((scheduler.totals for scheduler in self.schedulers), self.totals)
        total_blocks = self.capacity.num_blocks * len(self.schedulers)
        free_blocks = sum(len(scheduler.cache.pool.free) for scheduler in self.schedulers)
        return {name: totals[name] for name in _TOTALS} | {
            "running": sum(len(scheduler.running) for scheduler in self.schedulers),
            "waiting": sum(len(scheduler.waiting) for scheduler in self.schedulers),
            "used_blocks": total_blocks - free_blocks,
            "total_blocks": total_blocks,
        }

    def close(self) -> None:
        self.executor.close()
