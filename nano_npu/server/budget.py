"""The memory that requests may hold in the HTTP process, each alone and all together.

It is estimated from sizes, and charged before it is spent. The prices are those of CPython's objects.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nano_npu.request import Prompt, SamplingParams, Update
from nano_npu.server.errors import ApiError

MIB = 2**20

# Prices, in bytes.
BODY_BYTE = 8  # while a body becomes a prompt: as it came, parsed, rendered and tokenised
PARSED_BODY_BYTE = 2  # after that
JSON_VALUE = 48
_TOKEN = 48
_LOGPROB = 512  # as the engine sent it, as an entry of a reply, and as JSON

# Large requests leave a part of the budget alone, so that they can never shut out ordinary ones.
_LARGE_REQUEST = MIB
_SHARE_OF_LARGE_REQUESTS = 0.75


class Budget:
    """The bytes that all the open requests share."""

    def __init__(self, size_mib: float) -> None:
        self.size = int(size_mib * MIB)
        self.used = 0
        self.lock = threading.RLock()  # workers charge too


class Account:
    """What one request holds of the budget, from its first byte until its reply has been sent."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.held = 0
        self.is_closed = False

    def charge(self, num_bytes: int) -> None:
        """Raises ApiError if there is no room. Only the request that asks for more is ever refused."""
        budget = self.budget
        with budget.lock:
            needed = self.held + num_bytes
            limit = budget.size
            if needed > _LARGE_REQUEST:
                limit = int(limit * _SHARE_OF_LARGE_REQUESTS)
            if needed > limit:
                problem = f"the request needs over {limit / MIB:.0f} MiB of memory"
                remedy = "split it, ask for fewer logprobs, or raise --max-request-memory-mib"
                raise ApiError(413, f"{problem}; {remedy}", code="request_too_large")
            if budget.used + num_bytes > limit:
                message = "other requests hold the memory (--max-request-memory-mib); try again later"
                raise ApiError(429, message, code="memory_full")
            self._add(num_bytes)

    def charge_output(self, update: Update, params: SamplingParams) -> None:
        """Output is charged as it comes, since most requests stop far short of their `max_tokens`."""
        if self.is_closed:  # the abort is on its way
            return
        price = len(update.token_ids) * _price_of_position(params.logprobs)
        if params.logprobs is None:
            self._add(price)  # bare tokens are cheap, so a request that was admitted is never ended for them
        else:
            self.charge(price)

    @contextmanager
    def holding(self, num_bytes: int) -> Iterator[None]:
        """Count memory that is spent already, so that a refusal would save nothing."""
        self._add(num_bytes)
        try:
            yield
        finally:
            self.refund(num_bytes)

    def refund(self, num_bytes: int) -> None:
        self._add(-num_bytes)

    def close(self) -> None:
        self.is_closed = True
        self.refund(self.held)

    def _add(self, num_bytes: int) -> None:
        with self.budget.lock:
            self.held += num_bytes
            self.budget.used += num_bytes


def price_of_prompt(prompt: Prompt, params: SamplingParams) -> int:
    """With its `n` choices, each of which may repeat it in the reply."""
    pixels = sum(image.pixels.nbytes for image in prompt.images)
    return pixels + params.n * len(prompt.token_ids) * _price_of_position(params.prompt_logprobs)


def _price_of_position(num_top_logprobs: int | None) -> int:
    if num_top_logprobs is None:
        return _TOKEN
    return _TOKEN + (1 + num_top_logprobs) * _LOGPROB
