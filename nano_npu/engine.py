"""The engine's loop: schedule a step, launch it, and commit its result. It handles token ids, not text.

This file decides:

- The order of the work in a step, and how the host's work overlaps the device's: `Engine.step`.
- Which requests are accepted, and how they are added and aborted: `Engine.check`, `add` and `abort`.
- What happens after an exception in the middle of a step: the engine stops. See `_Guard`.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, TypeVar

from nano_npu.config import EngineConfig, EngineError
from nano_npu.device import Device
from nano_npu.model_config import ModelConfig
from nano_npu.plan import Step, make_plan
from nano_npu.request import Prompt, Request, SamplingParams, Update, check_request
from nano_npu.sampler import make_sampling
from nano_npu.scheduler import Balancer, Scheduler
from nano_npu.speculative import make_proposer
from nano_npu.trace import StepTrace
from nano_npu.workers.channel import check_portable
from nano_npu.workers.executor import Executor

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TOTALS = (
    "steps",
    "graph_replays",
    "overlapped_steps",
    "preemptions",
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "draft_tokens",
    "accepted_tokens",
)


class Engine:
    """The inference engine.

    It runs on the calling thread: `add` requests, then call `step` while it is `busy`.
    """

    def __init__(self, config: EngineConfig, model_config: ModelConfig, executor: Executor) -> None:
        self.config = config
        self.model_config = model_config
        self.eos_token_ids = model_config.eos_token_ids  # read now, so that a bad file fails at start-up
        self.executor = executor
        self.capacity = executor.capacity
        self.schedulers = [Scheduler(config, self.capacity) for _ in range(config.dp_size)]
        self.balancer = Balancer(self.schedulers)
        self.proposer = make_proposer(config, self.capacity, executor.collect_drafts)  # None without drafts
        # Speculative decoding cannot overlap: the next plan depends on how many drafts were accepted.
        self.overlap = config.overlap and not self.proposer

        self.requests: dict[int, tuple[Request, Scheduler]] = {}
        self.in_flight: Step | None = None  # launched, and not yet committed
        self.guard = _Guard()
        self.totals: Counter[str] = Counter()
        self.unlogged: list[StepTrace] = []  # for `--trace`: a step whose times are not known yet
        self.tracers: list[Callable[[StepTrace], None]] = [self.unlogged.append] if config.trace else []

    @property
    def device(self) -> Device:
        return self.executor.device

    @property
    def busy(self) -> bool:
        return bool(self.requests or self.in_flight)

    # A step

    def step(self) -> list[Update]:
        """Launch a step, and return the requests' new tokens. With overlap, they come from the previous step.

        The device runs the model while the host commits the previous step. Sampling is launched last, so that
        penalties and grammars see every earlier token.
        """
        start = time.perf_counter()
        self.device.seconds_waited = 0
        with self.guard:
            if self.proposer:  # done here, so that the caller has already sent the last step's tokens
                self.proposer.propose()
            step = self._launch()
            updates = self._commit()
            if self.proposer:
                self.proposer.collect()
            if step:
                self.executor.sample([make_sampling(chunks) for chunks in step.chunks_by_group])
                self.in_flight = step
            if not self.overlap:
                updates += self._commit()
        if self.unlogged:  # a step with little waiting is limited by the host
            wait = self.device.seconds_waited
            host = time.perf_counter() - start - wait
            logger.info("%s | host %.2f ms, wait %.2f ms", self.unlogged.pop(), 1000 * host, 1000 * wait)
        return updates

    def _launch(self) -> Step | None:
        """Schedule a step, if any request can run, and start its forward pass."""
        chunks_by_group = self.balancer.schedule()  # with one group, just `Scheduler.schedule`
        if not any(chunks_by_group):
            return None
        plans = [
            make_plan(chunks, scheduler.cache.table, scheduler.cache.take_dirty())
            for chunks, scheduler in zip(chunks_by_group, self.schedulers, strict=True)
        ]
        step = Step(chunks_by_group, plans)
        graph_key = self.executor.launch(step.plans)

        self.totals["steps"] += 1
        if graph_key.is_graph:
            self.totals["graph_replays"] += 1
        if self.in_flight:
            self.totals["overlapped_steps"] += 1
        for tracer in self.tracers:
            tracer(StepTrace.of(step, graph_key, self.stats()))
        return step

    def _commit(self) -> list[Update]:
        """Wait for the step in flight, if there is one, and give each request its part of the result."""
        step = self.in_flight
        if step is None:
            return []
        self.in_flight = None
        results = self.executor.collect()
        updates = []
        for scheduler, chunks, result in zip(self.schedulers, step.chunks_by_group, results, strict=True):
            updates += scheduler.commit(chunks, result)
        for update in updates:
            if update.finish_reason:
                self._forget(update.request_id)
        if self.proposer:
            self.proposer.follow(step)
        return updates

    # Between steps: adding and removing requests

    def check(self, prompts: Sequence[Prompt], params: SamplingParams) -> tuple[int, ...]:
        """Raise ValueError for a bad request.

        Otherwise return the indices of the logits processors that it needs.
        """
        check_request(prompts, params, self.model_config.vocab_size, self.capacity.max_model_len)
        if params.extra_args and not self.config.logits_processors:
            raise ValueError("extra_args are for your own logits processors, and none is loaded; remove them")
        if params.extra_args and self.config.tp_size > 1:
            check_portable("extra_args", params.extra_args)
        processors = enumerate(self.executor.processors)
        return tuple(index for index, processor in processors if processor.applies_to(params))

    def add(self, request_id: int, prompt: Prompt, params: SamplingParams) -> None:
        """Queue a request. Its last `Update` has a finish reason, unless it is aborted."""
        self.add_choices(request_id, [prompt], params)

    def add_choices(self, first_id: int, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        """Queue the `n` choices of each prompt, with consecutive ids.

        If one prompt is bad, none is queued.
        """
        processors = self.check(prompts, params)
        stop_ids = params.stop_ids(self.eos_token_ids)
        with self.guard:
            for request_id, (prompt, choice) in enumerate(product(prompts, range(params.n)), first_id):
                max_len = self.capacity.max_model_len
                if params.max_tokens:
                    max_len = min(max_len, len(prompt.token_ids) + params.max_tokens)
                request = Request(request_id, prompt, params, choice, max_len, stop_ids, processors)
                scheduler = self.balancer.group_for(request)
                scheduler.add(request)
                self.requests[request_id] = request, scheduler

    def abort(self, *request_ids: int) -> None:
        """Abort these requests. Ids of requests that have already ended are ignored."""
        for request_id in request_ids:
            if request_id in self.requests and not self.guard.failure:
                request, scheduler = self.requests[request_id]
                with self.guard:
                    scheduler.finish(request)
                    self._forget(request_id)

    def _forget(self, request_id: int) -> None:
        request, _ = self.requests.pop(request_id)
        if request.processors:  # the ranks keep nothing else for a request
            self.executor.forget(request_id)

    def reset_prefix_cache(self) -> bool:
        """Clear the prefix cache. If any request is unfinished, do nothing and return False."""
        if self.requests:
            return False
        with self.guard:
            for scheduler in self.schedulers:
                scheduler.cache.forget_prefixes()
        return True

    def on_every_rank(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Call `function(worker, *arguments)` on every rank, between steps, and return the ranks' results.

        If the function raises on any rank, that error is raised here and the engine keeps running. The
        function is sent by name, so it must be at the top level of a module other than the main script.
        """
        return self.executor.on_every_rank(function, *arguments)

    def stats(self) -> dict[str, int]:
        """Return the running totals, and the current state of the queues and the cache."""
        totals = sum((scheduler.totals for scheduler in self.schedulers), self.totals)
        return {name: totals[name] for name in _TOTALS} | {
            "running": sum(len(scheduler.running) for scheduler in self.schedulers),
            "waiting": sum(len(scheduler.waiting) for scheduler in self.schedulers),
            "used_blocks": sum(scheduler.cache.num_used for scheduler in self.schedulers),
            "total_blocks": self.capacity.num_blocks * len(self.schedulers),
        }

    def close(self) -> None:
        self.executor.close()


class _Guard:
    """Wraps each change of the engine's state. If a change is interrupted, the engine stops permanently.

    A signal handler can raise between any two lines. A half-finished step would give wrong tokens without an
    error.
    """

    def __init__(self) -> None:
        self.failure: str | None = None

    def __enter__(self) -> None:
        if self.failure:
            raise EngineError(f"the engine has stopped, so make a new one: {self.failure}")
        self.failure = "a step was interrupted"  # set first, since `__exit__` can be interrupted too

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: object) -> None:
        self.failure = None if error is None else f"a step was cut short by {error!r}"
