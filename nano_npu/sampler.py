"""From logits to tokens, for a whole batch at once and without waiting for the device.

Logits are [S, V], for S samples and a vocabulary of V tokens. `upload` and `download` only start a copy;
the host blocks in `wait` alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nano_npu.device import Device, Download, limits
from nano_npu.logits.chain import ProcessorChain
from nano_npu.logits.processors import LogitsProcessor
from nano_npu.plan import Filter, Result, SamplingBatch
from nano_npu.request import Logprob, Logprobs

GREEDY_BELOW = 1e-5  # a temperature
NOT_FINITE = (
    "the logits are not finite: the model overflowed (try dtype bfloat16) or has corrupt weights, "
    "or the request's constraints bar every token"
)


class PendingLogprobs(NamedTuple):
    """Log-probabilities on their way to the host."""

    download: Download
    num_top: list[int]  # how many of the likeliest tokens each row wants

    def wait(self) -> list[Logprobs]:
        rows = []
        for count, (token, logprob, rank, top_ids, top_logprobs) in zip(
            self.num_top, zip(*self.download.wait(), strict=True), strict=True
        ):
            row = {top_ids[index]: Logprob(top_logprobs[index], index + 1) for index in range(count)}
            row.setdefault(token, Logprob(logprob, rank))
            rows.append(row)
        return rows


class PendingSamples(NamedTuple):
    """Sampled tokens on their way to the host."""

    download: Download  # the tokens, and the score by which each won
    errors: dict[int, str]  # of the logits processors, by sample
    samples_with_logprobs: list[int]
    logprobs: PendingLogprobs | None

    @classmethod
    def none(cls, device: Device) -> "PendingSamples":
        return cls(device.download([]), {}, [], None)

    def wait(self) -> Result:
        token_ids, scores = self.download.wait() or ([], [])
        errors = {sample: NOT_FINITE for sample, score in enumerate(scores) if not math.isfinite(score)}
        logprobs = {}
        if self.logprobs:
            logprobs = dict(zip(self.samples_with_logprobs, self.logprobs.wait(), strict=True))
        return Result(token_ids, errors | self.errors, logprobs, prompt_logprobs={})


class Sampler:
    """Applies the logits processors and each row's filters, and picks a token."""

    def __init__(self, device: Device, processors: Sequence[LogitsProcessor]) -> None:
        self.device = device
        self.processors = ProcessorChain(device, processors)
        self.filters: _Filters | None = None

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> tuple[Tensor, PendingSamples]:
        """A token for each row of `logits`: on the device, and on its way to the host."""
        asking = list(sampling.num_logprobs)
        if asking:  # log-probabilities are the model's own, before anything changes the logits
            rows = self.device.upload(np.array(asking))
            logprobs = logits.index_select(0, rows).log_softmax(1)

        errors = self.processors.apply(logits, sampling.processor_inputs)
        if not self.filters or self.filters.rows != sampling.filters:  # in most steps, nobody joins or leaves
            self.filters = _Filters(self.device, sampling.filters, vocab_size=logits.shape[1])
        scores, token_ids = self.device.argmax(self.filters.scores(logits, sampling.seeds))

        pending_logprobs = None
        if asking:
            num_top = list(sampling.num_logprobs.values())
            pending_logprobs = self._report(logprobs, token_ids.index_select(0, rows), num_top)
        return token_ids, PendingSamples(
            self.device.download([token_ids, scores]), errors, asking, pending_logprobs
        )

    def score(self, logits: Tensor, token_ids: list[int], num_top: int) -> PendingLogprobs:
        """The log-probabilities of given tokens, such as a prompt's."""
        on_device = self.device.upload(np.array(token_ids))
        return self._report(logits.log_softmax(1), on_device, [num_top] * len(token_ids))

    def _report(self, logprobs: Tensor, token_ids: Tensor, num_top: list[int]) -> PendingLogprobs:
        chosen = logprobs.gather(1, token_ids[:, None])
        ranks = 1 + (logprobs > chosen).sum(1)
        top = logprobs.topk(max(*num_top, 1))
        download = self.device.download([token_ids, chosen[:, 0], ranks, top.indices, top.values])
        return PendingLogprobs(download, num_top)


class _Filters:
    """A batch's temperatures, top-k, top-p and min-p, on the device. A stage runs only if some row asks."""

    def __init__(self, device: Device, rows: list[Filter], vocab_size: int) -> None:
        self.device = device
        self.rows = rows
        values = np.array(rows)
        is_random = values[:, 0] >= GREEDY_BELOW
        values[~is_random] = 0, 0, 1, 0  # a greedy row needs no filter
        temperature, top_k, top_p, min_p = values.T
        top_k[(top_k < 0) | (top_k >= vocab_size)] = 0

        self.any_random = is_random.any()
        self.any_top_p = top_p.min() < 1
        self.any_min_p = min_p.any()
        self.max_top_k = int(top_k.max())
        self.fused_top_k = (
            top_k.min() >= 1 and self.max_top_k <= limits.MAX_TOP_K
        )  # the operator has no "off"
        if self.any_random:
            divisor = np.where(is_random, temperature, 1)
            with np.errstate(divide="ignore"):
                columns = np.array([temperature, divisor, top_k, top_p, np.log(min_p)], np.float32)
            uploaded = device.upload(columns[..., None])
            self.temperature, self.divisor, self.top_k, self.top_p, self.log_min_p = uploaded  # [S, 1] each

    def scores(self, logits: Tensor, seeds: dict[int, int]) -> Tensor:
        """Scores whose argmax is a sample from softmax(logits / temperature), by the Gumbel trick.

        Each token has noise of its own, so the last bits of the logits, which vary with the batch, almost
        never change a seeded sample. With one number for each row and a running sum, they often would.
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
            last_index = (self.top_k.long() - 1).clamp_(min=0)
            last_kept = logits.topk(self.max_top_k).values.gather(1, last_index)
            logits.masked_fill_((logits < last_kept) & (self.top_k > 0), -torch.inf)
        if not (self.fused_top_k or self.any_top_p):
            return logits
        top_p = self.top_p[:, 0] if self.any_top_p else None
        top_k = self.top_k[:, 0].int() if self.fused_top_k else None
        return self.device.ops.npu_top_k_top_p(logits, top_p, top_k)
