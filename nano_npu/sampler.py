"""From logits to tokens, for a whole batch at once and without waiting for the device."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nano_npu import limits
from nano_npu.device import Device
from nano_npu.plan import Draws, History
from nano_npu.processors import LogitsProcessor
from nano_npu.request import Logprob, Logprobs

logger = logging.getLogger(__name__)

GREEDY_BELOW = 1e-5  # a temperature
NOT_FINITE = (
    "the logits are not finite: the model overflowed (try dtype bfloat16) or has corrupt weights, "
    "or the request's constraints bar every token"
)

Drawn = tuple[list[int], dict[int, str], dict[int, Logprobs]]  # tokens, and errors and logprobs by draw


class Sampler:
    def __init__(self, device: Device, processors: Sequence[LogitsProcessor]) -> None:
        self.device, self.processors = device, processors
        self.states: dict[int, dict[int, Any]] = defaultdict(dict)  # by request, then by processor

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Callable[[], Drawn]]:
        """A token for each row of `logits`, on the device, and a function that waits for the host's copy.

        `draws.filters` has each row's temperature, top_k, top_p and min_p.
        """
        errors: dict[int, str] = {}
        if draws.num_logprobs:  # the model's own, before anything changes them
            asking = self.device.upload(np.array(list(draws.num_logprobs)))
            logprobs = logits.index_select(0, asking).log_softmax(1)
        scores = self._process(logits, draws.histories, errors) if draws.histories else logits
        filters = np.array(draws.filters, np.float32).T
        if filters[0].max() >= GREEDY_BELOW:
            scores = self._randomize(scores, filters, draws.seeds)
        best, token_ids = self.device.argmax(scores)

        wanted = [token_ids, best]
        if draws.num_logprobs:
            wanted += _top(logprobs, token_ids.index_select(0, asking), max(draws.num_logprobs.values()))
        download = self.device.download(wanted)

        def wait() -> Drawn:
            token_ids, best, *top = download()
            failures = dict.fromkeys(np.flatnonzero(~np.isfinite(best)).tolist(), NOT_FINITE)
            rows = zip(draws.num_logprobs.items(), *top, strict=True)
            return (
                token_ids,
                failures | errors,
                {draw: _logprobs(count, *row) for (draw, count), *row in rows},
            )

        return token_ids, wait

    def score(self, logits: Tensor, token_ids: list[int], num_top: int) -> Callable[[], list[Logprobs]]:
        """The log-probabilities of given tokens, such as a prompt's."""
        download = self.device.download(
            _top(logits.log_softmax(1), self.device.upload(np.array(token_ids)), num_top)
        )
        return lambda: [_logprobs(num_top, *row) for row in zip(*download(), strict=True)]

    def forget(self, request_id: int) -> None:
        for index, state in self.states.pop(request_id, {}).items():
            try:
                self.processors[index].leave(state)
            except Exception:
                logger.exception("a logits processor failed as request %d left", request_id)

    def _randomize(self, logits: Tensor, filters: np.ndarray, seeds: dict[int, int]) -> Tensor:
        """Scores whose argmax is a draw from softmax(logits / temperature), by the Gumbel trick.

        Each token has noise of its own, so the last bits of the logits, which vary with the batch, almost
        never change a seeded draw. With one number per row and a running sum, they often would.
        """
        is_random = filters[0] >= GREEDY_BELOW
        temperature, top_k, top_p, min_p = np.where(is_random, filters, np.float32([[0], [0], [1], [0]]))
        top_k[(top_k < 0) | (top_k >= logits.shape[1])] = 0
        noise = self.device.gumbel(logits.shape, seeds)
        if not (top_k.any() or top_p.min() < 1 or min_p.any()):
            return torch.addcmul(logits, noise, self.device.upload(temperature[:, None]))

        with np.errstate(divide="ignore"):
            columns = np.stack([np.where(is_random, temperature, 1), np.log(min_p), top_k, top_p, is_random])
        divisor, log_min_p, k, p, loudness = self.device.upload(columns.astype(np.float32))[..., None]
        logits = logits / divisor
        peak = logits.amax(1, keepdim=True)
        if min_p.any():
            logits = logits.masked_fill_(logits < peak + log_min_p, -torch.inf)
        by_operator = top_k.min() >= 1 and top_k.max() <= limits.MAX_TOP_K
        if top_k.any() and not by_operator:
            last = logits.topk(int(top_k.max())).values.gather(1, (k.long() - 1).clamp_(min=0))
            logits = logits.masked_fill_((logits < last) & (k > 0), -torch.inf)
        if by_operator or top_p.min() < 1:
            arguments = (p[:, 0] if top_p.min() < 1 else None, k[:, 0].int() if by_operator else None)
            logits = self.device.ops.npu_top_k_top_p(logits, *arguments)
        return torch.addcmul(
            logits - peak, noise, loudness
        )  # a NaN that a filter dropped lives on in the peak

    def _process(self, logits: Tensor, histories: list[History], errors: dict[int, str]) -> Tensor:
        for index in sorted({index for history in histories for index in history.processors}):
            users = [history for history in histories if index in history.processors]
            self._apply(index, logits, users, errors)
        return logits

    def _apply(self, index: int, logits: Tensor, users: list[History], errors: dict[int, str]) -> None:
        processor = self.processors[index]
        draws = [user.first_draw + offset for user in users for offset in range(len(user.outputs))]
        rows = self.device.upload(np.array(draws))
        try:
            for user in users:
                if index not in self.states[user.request_id]:
                    self.states[user.request_id][index] = processor.join(user.params, user.prompt)
            states = [self.states[user.request_id][index] for user in users for _ in user.outputs]
            outputs = [output for user in users for output in user.outputs]
            logits.index_copy_(0, rows, processor.apply(logits.index_select(0, rows), states, outputs))
        except Exception as error:  # a user's code may raise anything
            if len(users) == 1:
                logger.exception("a logits processor failed for request %d", users[0].request_id)
                errors |= dict.fromkeys(
                    draws, f"the logits processor {type(processor).__name__} failed: {error!r}"
                )
                return
            for user in users:  # find out whose fault it is
                self._apply(index, logits, [user], errors)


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
