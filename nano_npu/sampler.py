"""Sampling: from logits to tokens, for a whole batch at once and without waiting for the device.

This file decides:

- The order of the stages: logits processors (bias, penalties, the user's own and grammars; see `logits.py`),
  temperature, min-p, top-k, top-p. By default, log-probabilities come from the logits before all of these.
  See `Sampler.sample`.
- How a token is drawn, and which stages a batch can skip: `_Filters.pick`.
- What a seeded sample depends on: the seed, which of the `n` outputs it is in, and its position. See
  `_seed_at`.
- When sampling fails a request: `PendingSamples.wait`.

Logits are [S, V], for S samples and a vocabulary of V tokens. `upload` and `download` only start a copy. The
host blocks only in `wait`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nano_npu.device import Device, Download
from nano_npu.logits import LogitsProcessor, ProcessorChain, ProcessorInput
from nano_npu.operators import limits
from nano_npu.plan import Chunk, Result
from nano_npu.request import Logprob, Logprobs

GREEDY_BELOW = 1e-5  # a lower temperature means greedy sampling
_ROOM_FOR_TIES = 32  # candidates beyond the top k; 16-bit logits are often equal
NOT_FINITE = RuntimeError(
    "the logits are not finite: the model overflowed (try dtype bfloat16) or has corrupt weights, "
    "or the request's constraints forbid every token"
)

Filter = tuple[float, int, float, float]  # temperature, top_k, top_p, min_p


@dataclass
class SamplingBatch:
    """The sampling settings of a step.

    The dicts are keyed by sample, and empty unless a request needs them.
    """

    filters: list[Filter] = field(default_factory=list)  # [S]
    seeds: dict[int, int] = field(default_factory=dict)
    num_logprobs: dict[int, int] = field(default_factory=dict)
    processor_inputs: list[ProcessorInput] = field(default_factory=list)


def make_sampling(chunks: list[Chunk]) -> SamplingBatch:
    """Collect the sampling settings of a launched step.

    The previous step is committed by now, so every earlier token is known.
    """
    sampling = SamplingBatch()
    for chunk in chunks:
        request = chunk.request
        params = request.params
        samples = chunk.samples
        sampling.filters += [request.filter] * len(samples)
        if request.finished or not samples:  # it may have ended since the launch
            continue
        if params.seed is not None:
            for position, sample in enumerate(samples, start=chunk.end - len(samples)):
                sampling.seeds[sample] = _seed_at(params.seed, request.choice, position)
        if params.logprobs is not None:
            sampling.num_logprobs |= dict.fromkeys(samples, params.logprobs)
        if request.processors:
            sampling.processor_inputs.append(ProcessorInput.take_from(request, samples))
    return sampling


def _seed_at(seed: int, choice: int, position: int) -> int:
    """Derive a sample's seed from its position, so that batching and preemption cannot change the sample."""
    high, low = divmod(seed % 2**64, 2**32)  # `hash` gives collisions for larger integers
    return hash((high, low, choice, position)) % 2**63


class PendingLogprobs(NamedTuple):
    """Log-probabilities that are being copied to the host."""

    download: Download
    num_top: list[int]  # how many of the most likely tokens to report for each row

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
    """Sampled tokens that are being copied to the host."""

    download: Download  # the tokens and their winning scores
    errors: dict[int, Exception]  # of the logits processors, by sample
    samples_with_logprobs: list[int]
    logprobs: PendingLogprobs | None

    def wait(self) -> Result:
        token_ids, scores = self.download.wait()
        errors: dict[int, Exception] = {}
        if not math.isfinite(sum(scores)):  # one check for the whole batch, in the usual case
            errors = {sample: NOT_FINITE for sample, score in enumerate(scores) if not math.isfinite(score)}
        logprobs = {}
        if self.logprobs:
            logprobs = dict(zip(self.samples_with_logprobs, self.logprobs.wait(), strict=True))
        return Result(token_ids, errors | self.errors, logprobs, prompt_logprobs={}, failed={})


class Sampler:
    """Applies the logits processors and each row's filters, and picks a token."""

    def __init__(
        self, device: Device, processors: Sequence[LogitsProcessor], logprobs_mode: str = "raw_logprobs"
    ) -> None:
        self.device = device
        self.reports_raw = logprobs_mode.startswith("raw")
        self.reports_logits = logprobs_mode.endswith("logits")
        self.processors = ProcessorChain(device, processors)
        self.filters: _Filters | None = None

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> tuple[Tensor, PendingSamples]:
        """Sample a token for each row of `logits`.

        Returns the tokens on the device, and their pending copy.
        """
        with_logprobs = list(sampling.num_logprobs)
        if with_logprobs:
            rows = self.device.upload(np.array(with_logprobs))
            reported = logits.index_select(0, rows)  # a copy, from before anything changes the logits

        errors = self.processors.apply(logits, sampling.processor_inputs)
        if not self.filters or self.filters.rows != sampling.filters:  # usually the same as in the last step
            self.filters = _Filters(self.device, sampling.filters, vocab_size=logits.shape[1])
        scores, token_ids = self.filters.pick(logits, sampling.seeds)

        pending_logprobs = None
        if with_logprobs:
            if not self.reports_raw:
                reported = self.filters.processed(logits).index_select(0, rows)
            num_top = list(sampling.num_logprobs.values())
            pending_logprobs = self._report(reported, token_ids.index_select(0, rows), num_top)
        return token_ids, PendingSamples(
            self.device.download([token_ids, scores]), errors, with_logprobs, pending_logprobs
        )

    def score(self, logits: Tensor, token_ids: list[int], num_top: int) -> PendingLogprobs:
        """Compute the log-probabilities of given tokens, such as a prompt's."""
        on_device = self.device.upload(np.array(token_ids))
        return self._report(logits, on_device, [num_top] * len(token_ids))

    def _report(self, logits: Tensor, token_ids: Tensor, num_top: list[int]) -> PendingLogprobs:
        logprobs = logits if self.reports_logits else logits.log_softmax(1)
        chosen = logprobs.gather(1, token_ids[:, None])
        ranks = 1 + (logprobs > chosen).sum(1)
        top = logprobs.topk(max(*num_top, 1))
        download = self.device.download([token_ids, chosen[:, 0], ranks, top.indices, top.values])
        return PendingLogprobs(download, num_top)


class _Filters:
    """A batch's temperatures, top-k, top-p and min-p, on the device. A stage runs only if a row needs it."""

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
        self.all_have_top_k = top_k[is_random].all() and self.max_top_k <= limits.MAX_TOP_K
        if self.all_have_top_k:
            top_k[~is_random] = 1
        # The best token always has more probability than this. A smaller top_p can round to 0, and some
        # kernels then keep no token.
        top_p = top_p.clip(min=0.5 / vocab_size)
        if self.any_random:
            divisor = np.where(is_random, temperature, 1)
            with np.errstate(divide="ignore"):
                columns = np.array([temperature, divisor, top_k, top_p, np.log(min_p)], np.float32)
            uploaded = device.upload(columns[..., None])
            self.temperature, self.divisor, self.top_k, self.top_p, self.log_min_p = uploaded  # [S, 1] each

    def pick(self, logits: Tensor, seeds: dict[int, int]) -> tuple[Tensor, Tensor]:
        """Return each row's winning score and its token.

        This is the Gumbel-max trick: the argmax of logits / temperature + Gumbel noise is a sample from their
        softmax. The score is that largest sum. Rounding errors in the logits vary with the batch. Because
        each token has its own noise, they almost never change a seeded sample. With one random number for
        each row and a cumulative sum, they often would.
        """
        device = self.device
        if not self.any_random:
            return device.argmax(logits)
        if self.all_have_top_k:
            return self._pick_among_top_k(logits, seeds)
        noise = device.gumbel(logits.shape, seeds)
        if not (self.max_top_k or self.any_top_p or self.any_min_p):
            return device.argmax(torch.addcmul(logits, noise, self.temperature))
        filtered = self._truncate(self._scale(logits - logits.amax(1, keepdim=True)))
        return device.argmax(torch.addcmul(filtered, noise, self.temperature.sign()))

    def _pick_among_top_k(self, logits: Tensor, seeds: dict[int, int]) -> tuple[Tensor, Tensor]:
        """Do the same as `pick` when every row has a top-k, with only two passes over the vocabulary."""
        device = self.device
        vocab_size = logits.shape[1]
        best, best_ids = device.argmax(logits)
        values, candidates = logits.topk(min(self.max_top_k + _ROOM_FOR_TIES, vocab_size))

        noise = device.gumbel(candidates.shape, {})
        if seeds:  # seeded noise must depend on the token id, not on the token's rank
            rows = device.upload(np.array(list(seeds)))
            seeded = device.gumbel((len(seeds), vocab_size), dict(enumerate(seeds.values())))
            noise.index_copy_(0, rows, seeded.gather(1, candidates.index_select(0, rows)))

        # The operator's time grows with the tokens that it keeps, so it never gets the whole vocabulary.
        values = self._scale(values - best[:, None])
        values = device.ops.npu_top_k_top_p(values, self.top_p[:, 0], self.top_k[:, 0].int())
        scores, winners = device.argmax(values + noise)
        sampled_ids = candidates.gather(1, winners[:, None])[:, 0]
        return scores, torch.where(self.temperature[:, 0] > 0, sampled_ids, best_ids)

    def processed(self, logits: Tensor) -> Tensor:
        """Return the logits whose softmax a row is sampled from. A greedy row's are unchanged."""
        if not self.any_random:
            return logits
        largest = logits.amax(1, keepdim=True)
        filtered = self._truncate(self._scale(logits - largest)) + largest / self.divisor
        return torch.where(self.temperature > 0, filtered, logits)

    def _scale(self, logits: Tensor) -> Tensor:
        """Apply temperature and min-p to logits whose maximum is 0.

        Subtracting the maximum has spread any NaN over its whole row, so no filter can hide the NaN.
        """
        logits.div_(self.divisor)
        if self.any_min_p:
            logits.masked_fill_(logits < self.log_min_p, -torch.inf)
        return logits

    def _truncate(self, logits: Tensor) -> Tensor:
        """Apply top-k and then top-p. Some rows may use neither."""
        if self.max_top_k:
            last_index = (self.top_k.long() - 1).clamp_(min=0)
            last_kept = logits.topk(self.max_top_k).values.gather(1, last_index)
            logits.masked_fill_((logits < last_kept) & (self.top_k > 0), -torch.inf)
        if self.any_top_p:
            logits = self.device.top_p(logits, self.top_p)
        return logits
