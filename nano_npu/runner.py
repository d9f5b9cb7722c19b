"""One rank's part in a step: upload the plan, run the model, sample, and hand back the result."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.config import EngineConfig
from nano_npu.device import Device, limits
from nano_npu.device.parallel import Parallel
from nano_npu.graph_runner import Dispatcher, FullGraph, GraphKey, GraphPool, Outputs, PiecewiseGraph
from nano_npu.inputs import Inputs
from nano_npu.layers.encoder_cache import ImageEncoder
from nano_npu.logits.processors import LogitsProcessor
from nano_npu.memory import Memory, wanted_capacity
from nano_npu.model_config import ModelConfig
from nano_npu.models.loader import load
from nano_npu.plan import BatchShape, Capacity, Plan, PromptLogprobsSpec, Result
from nano_npu.request import Logprobs
from nano_npu.sampler import Sampler

_SCORED_ROWS = 64  # prompt rows whose logits exist at once


class Runner:
    """Every rank has one, and makes the same calls in the same order. `startup.prepare` makes it ready."""

    @torch.inference_mode()
    def __init__(
        self,
        config: EngineConfig,
        model_config: ModelConfig,
        processors: Sequence[type[LogitsProcessor]],
        device: Device,
        parallel: Parallel,
    ) -> None:
        self.config, self.device, self.parallel = config, device, parallel
        self.capacity = wanted_capacity(config, model_config, device)
        self.model, self.draft_head = load(config, model_config, device, parallel)
        self.sampler = Sampler(device, [processor(model_config, device) for processor in processors])
        vision = self.model.vision
        self.encoder = vision and ImageEncoder(vision, config.max_image_tokens, self.capacity.max_num_tokens)
        self.layers = [layer.mixer.core for layer in self.model.layers]
        self.draft_layers = [self.draft_head.layer.mixer.core] if self.draft_head else []
        self.memory = Memory(config, device, self.layers + self.draft_layers)
        self.pending: deque[Callable[[], Result]] = deque()

    def resize(self, capacity: Capacity) -> None:
        """Make the buffers for `capacity`. Graphs point into the old ones, so they go."""
        self.capacity = capacity
        self.pool = GraphPool(self.device)
        self.graphs: dict[GraphKey, FullGraph | PiecewiseGraph] = {}
        self.draft_graphs: dict[GraphKey, FullGraph] = {}
        self.to_draft: tuple[GraphKey, Tensor] | None = (
            None  # the last step, and its states for the draft head
        )
        self.memory.allocate(capacity)
        self.inputs = Inputs(self.config, capacity, self.device, self.model.rope.num_axes)
        max_piecewise = limits.max_piecewise_sizes(len(self.layers) + 1, self.parallel.num_communicators)
        captures_mixed = all(layer.captures_mixed for layer in self.layers)
        self.dispatcher = Dispatcher(self.config, capacity, captures_mixed, max_piecewise)

    # A step

    @torch.inference_mode()
    def launch(self, plans: Sequence[Plan]) -> GraphKey:
        """Start a step, given each attention group's plan. It does not wait for the result."""
        # An idle group runs padding, since the others need its experts.
        choice = self.dispatcher(BatchShape.covering(plans, self.config.num_drafts))
        plan = plans[self.parallel.dp.rank]
        batch, outputs = self.run(plan, choice)
        self.pending.append(self.sample(plan, batch, outputs))
        if self.draft_head:
            self.to_draft = choice, outputs["states"]
        return choice

    def collect(self) -> Result:
        """Wait for the oldest step in flight."""
        return self.pending.popleft()()

    def forget(self, request_id: int) -> None:
        self.sampler.forget(request_id)

    def run(self, plan: Plan, choice: GraphKey) -> tuple[Batch, Outputs]:
        (batch,) = self.inputs.upload([plan], [choice.shape], static=choice.mode == "full")
        if self.encoder and plan.images:
            batch.images = self.encoder(plan.images)
        forward = self._forward if choice.mode == "eager" else self.graphs[choice.graph].replay
        return batch, forward(batch)

    def _forward(self, batch: Batch) -> Outputs:
        head = self.draft_head
        hidden, aux_states = self.model(self.inputs.token_ids(batch), batch, head.aux_layers if head else ())
        outputs = {"hidden": hidden}
        if batch.query_len:  # nearly always, every row of a decode batch is sampled
            outputs["logits"] = self.model.lm_head(hidden)
        if head:
            outputs["states"] = head.first_state(hidden, aux_states)
        return outputs

    def sample(self, plan: Plan, batch: Batch, outputs: Outputs) -> Callable[[], Result]:
        """Returns a function that waits for the result."""
        prompt_logprobs_specs = [
            (scoring.request_id, part)
            for scoring in plan.prompt_logprobs_specs
            for part in self._score(scoring, outputs)
        ]
        drawn = self._draw(plan, batch, outputs)

        def wait() -> Result:
            result = drawn()
            for request_id, part in prompt_logprobs_specs:
                result.prompt_logprobs.setdefault(request_id, []).extend(part())
            return result

        return wait

    def _draw(self, plan: Plan, batch: Batch, outputs: Outputs) -> Callable[[], Result]:
        count = len(plan.logits_indices)
        if not count:  # wait all the same, or the host could get many steps ahead
            done = self.device.download([])
            return lambda: Result(done.wait(), {}, {}, {})
        if "logits" in outputs and count == len(plan.token_ids):
            logits = outputs["logits"][:count]
        else:
            logits = self.model.lm_head(
                outputs["hidden"].index_select(0, batch.on_device.logits_indices[:count])
            )
        token_ids, drawn = self.sampler.sample(logits, plan.sampling)
        self.inputs.keep_samples(token_ids)
        return drawn

    def _score(self, scoring: PromptLogprobsSpec, outputs: Outputs) -> Iterator[Callable[[], list[Logprobs]]]:
        for start in range(0, len(scoring.token_ids), _SCORED_ROWS):
            token_ids = scoring.token_ids[start : start + _SCORED_ROWS]
            hidden = outputs["hidden"].narrow(0, scoring.first_row + start, len(token_ids))
            yield self.sampler.score(self.model.lm_head(hidden), token_ids, scoring.num_top)

    # Drafts

    @torch.inference_mode()
    def draft(self, passes: Sequence[Sequence[Plan]]) -> list[list[int]]:
        """Each request's drafts, given each attention group's plans for the head's passes."""
        assert self.to_draft
        choice, states = self.to_draft
        graph = self.draft_graphs.get(choice)
        batches = self._draft_batches(passes[self.parallel.dp.rank], choice.shape, static=graph is not None)
        outputs = graph.replay(*batches) if graph else self._draft(states, choice.shape, *batches)
        (drafts,) = self.device.download([outputs["drafts"]]).wait()
        return drafts

    def _draft_batches(self, plans: Sequence[Plan], shape: BatchShape, static: bool) -> list[Batch]:
        later = BatchShape(_num_drafters(shape), _num_drafters(shape), 1)
        return self.inputs.upload(plans, [shape] + [later] * (len(plans) - 1), static)

    def _draft(self, states: Tensor, shape: BatchShape, first: Batch, *later: Batch) -> Outputs:
        head, rows = self.draft_head, first.on_device.logits_indices[: _num_drafters(shape)]
        assert head
        hidden, states = (x.index_select(0, rows) for x in head(first.on_device.token_ids, states, first))
        drafts = [head.propose(hidden)]
        for batch in later:
            hidden, states = head(drafts[-1], states, batch)
            drafts.append(head.propose(hidden))
        return {"drafts": torch.stack(drafts, dim=1)}

    # Capture

    def capture(self, choice: GraphKey) -> None:
        """Capture on a batch of nothing but padding."""
        (batch,) = self.inputs.upload([Plan.empty()], [choice.shape], static=choice.mode == "full")
        if choice.mode == "piecewise":
            self.graphs[choice] = PiecewiseGraph(self.pool, self._forward, batch)
            return
        self.graphs[choice] = graph = FullGraph(self.pool, self._forward, [batch], self.layers)
        if self.draft_head and choice.shape.query_len:
            batches = self._draft_batches([Plan.empty()] * self.config.num_drafts, choice.shape, static=True)
            forward = partial(self._draft, graph.outputs["states"], choice.shape)
            self.draft_graphs[choice] = FullGraph(self.pool, forward, batches, self.draft_layers)


def _num_drafters(shape: BatchShape) -> int:
    """The rows of a draft head's later passes. A whole mixed graph counts a request more, for its padding."""
    return min(shape.num_requests, shape.num_tokens)
