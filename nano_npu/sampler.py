"""From logits to tokens, for a whole batch at once and without waiting for the device."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nano_npu.device import Device, limits
from nano_npu.logits.processors import LogitsProcessor
from nano_npu.plan import Filter, ProcessorInput, Result, SamplingBatch
from nano_npu.request import Logprob, Logprobs

logger = logging.getLogger(__name__)

GREEDY_BELOW = 1e-5  # a temperature
NOT_FINITE = (
    "the logits are not finite: the model overflowed (try dtype bfloat16) or has corrupt weights, "
    "or the request's constraints bar every token"
)


class _Filters:
    """A batch's settings, on the device. Each stage runs only if some row asks for it."""

    def __init__(self, device: Device, rows: list[Filter], vocab_size: int) -> None:
        self.device, self.rows = device, rows
        values = np.array(rows)
        is_random = values[:, 0] >= GREEDY_BELOW
        values[~is_random] = 0, 0, 1, 0
        temperature, top_k, top_p, min_p = values.T
        top_k[(top_k < 0) | (top_k >= vocab_size)] = 0
        self.any_random, self.any_top_p, self.any_min_p = is_random.any(), top_p.min() < 1, min_p.any()
        self.max_top_k = int(top_k.max())
        self.fused_top_k = top_k.min() >= 1 and self.max_top_k <= limits.MAX_TOP_K  # it has no "off"
        if self.any_random:
            with np.errstate(divide="ignore"):
                columns = [temperature, np.where(is_random, temperature, 1), top_k, top_p, np.log(min_p)]
            uploaded = device.upload(np.array(columns, np.float32)[..., None])
            self.temperature, self.divisor, self.top_k, self.top_p, self.log_min_p = uploaded

    def scores(self, logits: Tensor, seeds: dict[int, int]) -> Tensor:
        """Scores whose argmax is a draw from softmax(logits / temperature), by the Gumbel trick.

        Each token has noise of its own, so the last bits of the logits, which vary with the batch, almost
        never change a seeded draw. With one number per row and a running sum, they often would.
        """
        if not self.any_random:
            return logits
        noise = self.device.gumbel(logits.shape, seeds)
        if not (self.max_top_k or self.any_top_p or self.any_min_p):
            return torch.addcmul(logits, noise, self.temperature)
        # The likeliest token is now at 0. A NaN has spread over its row, so no filter can hide it.
        logits = (logits - logits.amax(1, keepdim=True)).div_(self.divisor)
        return torch.addcmul(self._truncated(logits), noise, self.temperature.sign())

    def _truncated(self, logits: Tensor) -> Tensor:
        if self.any_min_p:
            logits.masked_fill_(logits < self.log_min_p, -torch.inf)
        if self.max_top_k and not self.fused_top_k:
            last = logits.topk(self.max_top_k).values.gather(1, (self.top_k.long() - 1).clamp_(min=0))
            logits.masked_fill_((logits < last) & (self.top_k > 0), -torch.inf)
        if not (self.fused_top_k or self.any_top_p):
            return logits
        top_p = self.top_p[:, 0] if self.any_top_p else None
        top_k = self.top_k[:, 0].int() if self.fused_top_k else None
        return self.device.ops.npu_top_k_top_p(logits, top_p, top_k)


class Sampler:
    def __init__(self, device: Device, processors: Sequence[LogitsProcessor]) -> None:
        self.device, self.processors = device, processors
        self.states: dict[int, dict[int, Any]] = defaultdict(dict)  # by request, then by processor
        self.filters: _Filters | None = None

    def sample(self, logits: Tensor, draws: SamplingBatch) -> tuple[Tensor, Callable[[], Result]]:
        """A token for each row of `logits`, on the device, and a function that waits for a host copy."""
        errors: dict[int, str] = {}
        if draws.num_logprobs:  # the model's own, before anything changes them
            asking = self.device.upload(np.array(list(draws.num_logprobs)))
            logprobs = logits.index_select(0, asking).log_softmax(1)
        scores = self._process(logits, draws.processor_inputs, errors) if draws.processor_inputs else logits
        if not self.filters or self.filters.rows != draws.filters:  # in most steps, nobody joins or leaves
            self.filters = _Filters(self.device, draws.filters, logits.shape[1])
        best, token_ids = self.device.argmax(self.filters.scores(scores, draws.seeds))

        wanted = [token_ids, best]
        if draws.num_logprobs:
            wanted += _top(logprobs, token_ids.index_select(0, asking), max(draws.num_logprobs.values()))
        download = self.device.download(wanted)

        def wait() -> Result:
            token_ids, best, *top = download.wait()
            failures = {draw: NOT_FINITE for draw, score in enumerate(best) if not math.isfinite(score)}
            rows = zip(draws.num_logprobs.items(), *top, strict=True)
            found = {draw: _logprobs(count, *row) for (draw, count), *row in rows}
            return Result(token_ids, failures | errors, found, {})

        return token_ids, wait

    def score(self, logits: Tensor, token_ids: list[int], num_top: int) -> Callable[[], list[Logprobs]]:
        """The log-probabilities of given tokens, such as a prompt's."""
        download = self.device.download(
            _top(logits.log_softmax(1), self.device.upload(np.array(token_ids)), num_top)
        )
        return lambda: [_logprobs(num_top, *row) for row in zip(*download.wait(), strict=True)]

    def forget(self, request_id: int) -> None:
        for index, state in self.states.pop(request_id, {}).items():
            try:
                self.processors[index].leave(state)
            except Exception:
                logger.exception("a logits processor failed as request %d left", request_id)

    def _process(
        self, logits: Tensor, processor_inputs: list[ProcessorInput], errors: dict[int, str]
    ) -> Tensor:
        for index in sorted({index for history in processor_inputs for index in history.processors}):
            users = [history for history in processor_inputs if index in history.processors]
            self._apply(index, logits, users, errors)
        return logits

    def _apply(self, index: int, logits: Tensor, users: list[ProcessorInput], errors: dict[int, str]) -> None:
        processor = self.processors[index]
        draws = [user.first_sample + offset for user in users for offset in range(len(user.outputs))]
        rows = self.device.upload(np.array(draws))
        try:
            for user in users:
                if index not in self.states[user.request_id]:
                    self.states[user.request_id][index] = processor.join(user.params, user.prompt)
            states = [self.states[user.request_id][index] for user in users for _ in user.outputs]
            outputs = [output for user in users for output in user.outputs]
            logits.index_copy_(0, rows, processor.apply(logits.index_select(0, rows), states, outputs))
        except Exception as error:  # a user's code may raise anything
            if len(draws) == 1:
                logger.exception("a logits processor failed for request %d", users[0].request_id)
                errors[draws[0]] = f"the logits processor {type(processor).__name__} failed: {error!r}"
                return
            # Find the rows at fault. One that follows a rejected draft will fail nothing.
            for user in users:
                for draw, output in enumerate(user.outputs, user.first_sample):
                    self._apply(index, logits, [user._replace(first_sample=draw, outputs=[output])], errors)


def _top(logprobs: Tensor, token_ids: Tensor, count: int) -> list[Tensor]:
    """For each row: the token, its log-probability, how many are likelier, and the `count` likeliest."""
    own = logprobs.gather(1, token_ids[:, None])
    values, indices = logprobs.topk(max(count, 1))
    return [token_ids, own[:, 0], (logprobs > own).sum(1), indices, values]


def _logprobs(
    count: int, token: int, own: float, likelier: int, ids: list[int], values: list[float]
) -> Logprobs:
    top = {
        id: Logprob(value, rank) for rank, id, value in zip(range(1, count + 1), ids, values, strict=False)
    }
    top.setdefault(token, Logprob(own, likelier + 1))
    return top
