"""The HTTP process's client of the engine: call a method, submit a job, and receive the job's updates."""

import asyncio
import itertools
import socket
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from nano_npu.config import EngineConfig
from nano_npu.request import Update
from nano_npu.server.channel import Call, Ready, Stop, frame, receive_async
from nano_npu.server.jobs import Job
from nano_npu.server.metrics import Metrics
from nano_npu.server.transport import Account, ApiError, price_of_prompt
from nano_npu.text.grammars import prepare_grammar, release_grammar
from nano_npu.text.outputs import Completion
from nano_npu.text.tokenizer import Tokenizer
from nano_npu.workers.process import Watchdog

_UPDATES_AT_ONCE = 512  # a backlog is read in parts, so that other requests can run between the parts
# All in seconds.
MAX_SILENCE = 5.0  # of a stream, before its keep-alive event. Proxies and clients close silent connections
_PING_PERIOD = 1.0
_FIRST_COMPILE_POLL = 0.002
_POLL_GROWTH = 1.3  # each poll interrupts every rank, so a grammar that takes 10 s is polled only 30 times


class Generation:
    """A job that the engine is running. Its updates queue here, so a slow client blocks no other request."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer, first_id: int, account: Account, arrival: float
    ) -> None:
        self.job = job
        self.parts = job.parts or [job]
        self.account = account
        self.arrival = arrival
        self.completions = [
            Completion(tokenizer, part.params, prompt.token_ids)
            for part in self.parts
            for prompt in part.prompts
            for _ in range(job.params.n)
        ]
        # Of the sequences: `n` for the first prompt, then `n` for the second, and so on.
        self.ids = range(first_id, first_id + len(self.completions))
        self.grammars = {given["grammar"] for part in self.parts if (given := part.params.structured_outputs)}
        self.last_token_at: dict[int, float] = {}  # by sequence id
        self.updates: deque[Update] = deque()
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error  # the first error is the cause
        self.changed.set()

    def check(self) -> None:
        if self.error:
            raise self.error

    async def take(self) -> list[Update]:
        """Wait for updates, or return none at the next ping. Raises ApiError if the request has failed."""
        if self.updates:
            await asyncio.sleep(0)
        elif not self.error:
            self.changed.clear()
            await self.changed.wait()
        self.check()
        return [self.updates.popleft() for _ in range(min(len(self.updates), _UPDATES_AT_ONCE))]

    def usage(self) -> tuple[int, int, int]:
        """Count the prompt tokens, how many of those were cached, and the output tokens."""
        one_per_prompt = self.completions[:: self.job.params.n]
        return (
            sum(len(completion.prompt_token_ids) for completion in one_per_prompt),
            sum(completion.num_cached_tokens for completion in one_per_prompt),
            sum(len(completion.token_ids) for completion in self.completions),
        )


class EngineClient:
    """The HTTP process's end of the channel."""

    def __init__(self, config: EngineConfig, max_queue: int, ready: Ready, watchdog: Watchdog) -> None:
        self.config = config
        self.max_queue = max_queue
        self.watchdog = watchdog  # each report restarts it
        self.metrics = Metrics(ready.device, ready.stats)
        self.generations: dict[int, Generation] = {}  # by the id of each sequence that has not ended
        self.unanswered: dict[int, asyncio.Future[Any]] = {}  # by the call's number
        self.call_numbers = itertools.count()
        self.next_id = 0
        self.stops = asyncio.Semaphore(0)  # counts the `Stop` messages
        self.failure: str | None = None

    async def connect(self, channel: socket.socket) -> None:
        self.reader, self.writer = await asyncio.open_connection(sock=channel)

    # To the engine

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `Engine` and return its result. For the ranks, call the method `on_every_rank`."""
        self.check_alive()
        answer = self.unanswered[self.send(method, *arguments)] = asyncio.Future[Any]()
        result = await asyncio.shield(answer)  # the caller may be cancelled before the answer comes
        self.check_alive()
        if isinstance(result, Exception):
            raise ApiError(400 if isinstance(result, ValueError) else 500, str(result))
        return result

    def send(self, method: str, *arguments: Any) -> int:
        """Start a call, and return its number."""
        number = next(self.call_numbers)
        if not self.writer.is_closing():
            self.writer.write(frame(Call(number, method, arguments)))
        return number

    async def ping(self) -> None:
        """Send a heartbeat to the engine, for ever. The answers show that the engine's loop is alive too."""
        self.watchdog.restart()
        while True:
            self.send("stats")
            for generation in self.generations.values():
                generation.changed.set()  # a silent stream may be due to send a keep-alive
            await asyncio.sleep(_PING_PERIOD)

    def check_alive(self) -> None:
        if self.failure:
            raise ApiError(503, self.failure)

    def check_room(self, num_sequences: int) -> None:
        self.check_alive()
        if len(self.generations) + num_sequences > self.max_queue:
            message = "the queue is full (--max-queue or --max-waiting); try again later"
            raise ApiError(429, message, code="queue_full")

    def open(self, job: Job, tokenizer: Tokenizer, account: Account, arrival: float) -> Generation:
        """Reserve queue space and memory for a job. The caller must `close` the generation."""
        generation = Generation(job, tokenizer, self.next_id, account, arrival)
        ids = generation.ids
        self.check_room(len(ids))
        for part in generation.parts:
            account.charge(sum(price_of_prompt(prompt, part.params) for prompt in part.prompts))
        self.generations |= dict.fromkeys(ids, generation)
        self.next_id = ids.stop
        return generation

    async def submit(self, generation: Generation) -> None:
        """Wait until the engine accepts the job, or else fail the generation."""
        first_ids = generation.ids[:: generation.job.params.n]  # of each prompt
        try:
            generation.check()
            if generation.grammars:
                await self._compile(generation)
            await asyncio.gather(
                *(
                    self.call("add_choices", first_id, part.prompts, part.params)
                    for first_id, part in zip(first_ids, generation.parts, strict=False)
                )
            )
        except ApiError as error:
            for request_id in generation.ids:  # no metric counts the sequences of a rejected request
                self.generations.pop(request_id, None)
            generation.fail(error)
        if generation.error:  # the engine may have accepted some parts, or the client has just disconnected
            self.send("abort", *generation.ids)

    async def _compile(self, generation: Generation) -> None:
        """Wait until every rank has compiled the generation's grammars."""
        grammars = generation.grammars
        delay = _FIRST_COMPILE_POLL
        while not all(await self.call("on_every_rank", prepare_grammar, generation.ids.start, *grammars)):
            grammars = set()  # the ranks have them now, so only poll
            await asyncio.sleep(delay)
            delay *= _POLL_GROWTH
            generation.check()

    def close(self, generation: Generation) -> None:
        self.drop(generation.ids, "abort")
        if generation.grammars:
            self.send("on_every_rank", release_grammar, generation.ids.start)

    def drop(self, request_ids: Iterable[int], reason: str) -> None:
        """Abort the given sequences, except those that have already ended."""
        remaining = [request_id for request_id in request_ids if request_id in self.generations]
        for request_id in remaining:
            self._end(request_id, reason)
        if remaining:
            self.send("abort", *remaining)

    def fail(self, message: str) -> None:
        """Fail every open request, and all later ones."""
        self.failure = message
        self.watchdog.stop()
        for generation in self.generations.values():
            generation.fail(ApiError(503, message))
        self.generations.clear()
        self._answer(dict.fromkeys(self.unanswered))

    # From the engine

    async def listen(self) -> None:
        """Deliver the engine's messages until its process ends."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                message = await receive_async(self.reader)
                if isinstance(message, Stop):
                    self.stops.release()
                    continue
                self.watchdog.restart()
                self.metrics.stats = message.stats
                self._answer(message.answers)
                now = time.monotonic()
                for update in message.updates:
                    # The sequence may have been dropped since the report was sent.
                    if update.request_id in self.generations:
                        self._deliver(self.generations[update.request_id], update, now)

    def _answer(self, answers: dict[int, Any]) -> None:
        for number in answers.keys() & self.unanswered.keys():
            self.unanswered.pop(number).set_result(answers[number])

    def _deliver(self, generation: Generation, update: Update, now: float) -> None:
        completion = generation.completions[update.request_id - generation.ids.start]
        try:
            generation.account.charge_output(update, completion.params)
        except ApiError as error:
            generation.fail(error)
            self.drop(generation.ids, "error")
            return
        generation.updates.append(update)
        generation.changed.set()
        last_token_at = generation.last_token_at.get(update.request_id)
        if last_token_at is None:
            self.metrics.first_token.observe(now - generation.arrival)
        else:
            self.metrics.inter_token.observe((now - last_token_at) / max(len(update.token_ids), 1))
        generation.last_token_at[update.request_id] = now
        if update.finish_reason:
            self._end(update.request_id, update.finish_reason)

    def _end(self, request_id: int, reason: str) -> None:
        generation = self.generations.pop(request_id)
        self.metrics.finished.labels(reason).inc()
        self.metrics.end_to_end.observe(time.monotonic() - generation.arrival)
