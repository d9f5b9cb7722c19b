"""One rank's part of a step: upload the plan, run the model, sample, and return the result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nano_npu.batch import Batch, InputBuffer
from nano_npu.config import EngineConfig
from nano_npu.device import Download
from nano_npu.graph_runner import GraphRunner, Outputs
from nano_npu.kv_cache import Capacity
from nano_npu.logits import LogitsProcessor
from nano_npu.models.loader import LoadedModel
from nano_npu.models.vision import ImageEncoder
from nano_npu.plan import BatchShape, GraphKey, Plan, Result
from nano_npu.sampler import NOT_FINITE, PendingLogprobs, PendingSamples, Sampler, SamplingBatch
from nano_npu.speculative import Drafter

_SCORED_ROWS = 64  # prompt rows whose logits are computed at once


class PendingStep(NamedTuple):
    """A step's result that is being copied to the host."""

    plan: Plan
    row_sums: Download | None  # of the hidden states, to detect NaN; None if the samples already do that
    samples: PendingSamples | None
    prompt_logprobs: list[tuple[int, PendingLogprobs]]  # with the request's id

    def wait(self) -> Result:
        result = self.samples.wait() if self.samples else Result([], {}, {}, {}, {})
        for request_id, logprobs in self.prompt_logprobs:
            result.prompt_logprobs.setdefault(request_id, []).extend(logprobs.wait())
        if self.row_sums:
            (sums,) = self.row_sums.wait()
            bad_rows = np.flatnonzero(~np.isfinite(sums))
            bad_chunks = np.searchsorted(np.cumsum(self.plan.query_lens), bad_rows, side="right")
            result.failed.update(dict.fromkeys(bad_chunks.tolist(), NOT_FINITE))
        return result


class Runner:
    """Runs steps on one rank. All ranks make the same calls in the same order. See `memory.start_runner`."""

    def __init__(
        self,
        config: EngineConfig,
        loaded: LoadedModel,
        processors: Sequence[LogitsProcessor],
        capacity: Capacity,
    ) -> None:
        self.config = config
        self.capacity = capacity
        self.device = loaded.device
        self.model = loaded.model
        self.cached_layers = loaded.layers + loaded.draft_layers

        is_recurrent = any(layer.state_shapes for layer in self.cached_layers)
        self.inputs = InputBuffer(config, capacity, self.device, self.model.rope.num_axes, is_recurrent)
        self.graphs = GraphRunner(config, capacity, loaded, self.inputs, self._forward)
        self.sampler = Sampler(self.device, processors, config.logprobs_mode)
        # Each of these holds one step at most.
        self.unsampled: list[tuple[Plan, Batch, Outputs]] = []
        self.pending: list[PendingStep] = []

        self.drafter = None
        if loaded.draft_head:
            self.drafter = Drafter(loaded.draft_head, config.num_drafts, self.inputs, capacity.max_model_len)
        self.encoder = None
        if self.model.vision:
            self.encoder = ImageEncoder(self.model.vision, config.max_image_tokens, capacity.max_num_tokens)

    def capture_graphs(self, only_largest: bool = False) -> None:
        self.graphs.capture_all(only_largest)
        if self.drafter:
            self.drafter.capture(self.graphs)

    # The engine's calls

    @torch.inference_mode()
    def launch(self, plan: Plan, shape: BatchShape) -> GraphKey:
        """Start a step's forward pass, and do not wait for it. `shape` covers the plans of all groups."""
        key = self.graphs.choose(shape)  # an idle group runs padding, since the others need its experts
        batch, outputs = self.run(plan, key)
        self.unsampled.append((plan, batch, outputs))
        if self.drafter:
            self.drafter.follow(batch, outputs["draft_states"])
        return key

    @torch.inference_mode()
    def sample(self, sampling: SamplingBatch) -> None:
        """Queue the sampling after the launched forward pass, and start copying its result to the host."""
        self.pending.append(self.run_sampler(sampling, *self.unsampled.pop()))

    @torch.inference_mode()
    def collect(self) -> Result:
        """Wait for the step that was sampled last. A draft head starts as soon as the result is here."""
        step = self.pending.pop()
        return self.drafter.run(step.plan, step.wait) if self.drafter else step.wait()

    def collect_drafts(self) -> list[int]:
        assert self.drafter
        return self.drafter.wait()

    def forget(self, request_id: int) -> None:
        """Drop what the logits processors keep for a request that has ended."""
        self.sampler.processors.forget(request_id)

    # The parts of a step

    def run(self, plan: Plan, key: GraphKey) -> tuple[Batch, Outputs]:
        for block in plan.dirty_blocks:  # one by one, because a card's `index_fill_` copies the whole cache
            for layer in self.cached_layers:
                for cache in layer.cache[: len(layer.token_shapes)]:
                    cache[block].zero_()
        batch = self.inputs.upload(plan, key)
        if self.encoder and plan.images:
            batch.images = self.encoder(plan.images)
        return batch, self.graphs.run(key, batch)

    def _forward(self, batch: Batch) -> Outputs:
        """Run everything that a graph captures. This must not read a tensor's values on the host."""
        token_ids = self.inputs.token_ids(batch)
        aux_layers = self.drafter.head.aux_layers if self.drafter else ()
        # The model computes the same as in transformers. Only its attention differs: see `attention.py`.
        hidden, aux_states = self.model(token_ids, batch, aux_layers)

        outputs = {"hidden": hidden}
        if batch.is_uniform:  # nearly always, every row of such a batch is sampled
            outputs["logits"] = self.model.lm_head(hidden)
        if self.drafter:
            outputs["draft_states"] = self.drafter.head.first_state(hidden, aux_states)
        return outputs

    def run_sampler(self, sampling: SamplingBatch, plan: Plan, batch: Batch, outputs: Outputs) -> PendingStep:
        samples = None
        if plan.logits_indices:
            token_ids, samples = self.sampler.sample(self._logits(plan, batch, outputs), sampling)
            self.inputs.keep_samples(token_ids)

        # NaN must not enter the prefix cache. Sampling detects NaN only in sampled rows, and a logits
        # processor can hide it. In those cases, check the sum of each hidden state.
        all_are_sampled = samples and len(plan.logits_indices) == len(plan.token_ids)
        row_sums = None
        if not all_are_sampled or sampling.processor_inputs:  # an idle group also waits for this download
            sums = outputs["hidden"].sum(1, dtype=torch.float32)
            row_sums = self.device.download([sums[: len(plan.token_ids)]])
        return PendingStep(plan, row_sums, samples, list(self._score_prompts(plan, outputs["hidden"])))

    def _logits(self, plan: Plan, batch: Batch, outputs: Outputs) -> Tensor:
        """Return the logits of the sampled rows, [S, vocabulary]."""
        num_samples = len(plan.logits_indices)
        if "logits" in outputs and num_samples == len(plan.token_ids):
            is_padded = num_samples < len(batch.on_host.token_ids)  # even a slice costs the host time
            return outputs["logits"][:num_samples] if is_padded else outputs["logits"]
        rows = batch.on_device.logits_indices[:num_samples]
        return self.model.lm_head(outputs["hidden"].index_select(0, rows))

    def _score_prompts(self, plan: Plan, hidden: Tensor) -> Iterator[tuple[int, PendingLogprobs]]:
        for spec in plan.prompt_logprobs_specs:
            for start in range(0, len(spec.token_ids), _SCORED_ROWS):
                token_ids = spec.token_ids[start : start + _SCORED_ROWS]
                logits = self.model.lm_head(hidden.narrow(0, spec.first_row + start, len(token_ids)))
                yield spec.request_id, self.sampler.score(logits, token_ids, spec.num_top)
