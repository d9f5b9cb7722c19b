"""A mixture of experts (MoE): the routers and the layer. `dispatch.py` runs the experts.

There are E experts of width I, and each token chooses k.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import ExpertNames, Weights
from nano_npu.checkpoint.experts import ExpertSizes, read_experts
from nano_npu.layers.dense import replicated_linear
from nano_npu.layers.dispatch import Choices, Experts, LocalExperts, Router, dispatcher_for
from nano_npu.model_config import ModelConfig

USUAL_NAMES = ExpertNames()


class SoftmaxRouter:
    """Takes the k largest of a softmax over the experts. With `normalize`, their weights sum to one."""

    def __init__(self, weights: Weights, config: ModelConfig, normalize: bool) -> None:
        self.ops = weights.device.ops
        self.top_k = config.num_experts_per_tok
        self.normalize = normalize
        self.gate = replicated_linear(weights.unquantized, (config.num_experts, config.hidden_size))

    def __call__(self, x: Tensor) -> Choices:
        logits = self.gate(x)
        if self.normalize:
            topk_weights, topk_ids, _ = self.ops.npu_moe_gating_top_k_softmax_v2(
                logits, k=self.top_k, renorm=1
            )
        else:
            topk_weights, topk_ids, _ = self.ops.npu_moe_gating_top_k_softmax(logits, None, self.top_k)
        return Choices(topk_weights, topk_ids)


class GroupedRouter:
    """Chooses the best groups of experts first, and then experts within them. It works in float32."""

    def __init__(
        self, weights: Weights, config: ModelConfig, sigmoid: bool, num_groups: int, top_groups: int
    ) -> None:
        self.device = weights.device
        self.top_k = config.num_experts_per_tok
        self.sigmoid = sigmoid
        self.num_groups = num_groups
        self.top_groups = top_groups
        self.normalize = config.get("norm_topk_prob", sigmoid)
        self.scaling_factor = config.get("routed_scaling_factor", 1.0)

        gate = (weights / "weight").load([config.num_experts, config.hidden_size], dtype=torch.float32)
        self.gate = self.device.pack(gate, "linear")
        self.bias: Tensor | None = None  # it affects which experts are chosen, but not their weights
        if sigmoid:
            self.bias = (weights / "e_score_correction_bias").load([config.num_experts], dtype=torch.float32)

    def __call__(self, x: Tensor) -> Choices:
        logits = self.device.linear(x.float(), self.gate)
        topk_weights, topk_ids, _ = self.device.ops.npu_moe_gating_top_k(
            logits,
            self.top_k,
            bias=self.bias,
            k_group=self.top_groups,
            group_count=self.num_groups,
            group_select_mode=int(self.sigmoid),  # a group scores by 0: its best expert, 1: its best two
            norm_type=int(self.sigmoid),  # 0: softmax, 1: sigmoid
            routed_scaling_factor=self.scaling_factor,
            eps=1e-20,
        )
        # The operator normalises sigmoid weights always, and softmax weights never.
        if self.sigmoid and not self.normalize:
            topk_weights = logits.gather(1, topk_ids.long()).sigmoid() * self.scaling_factor
        elif self.normalize and not self.sigmoid:
            topk_weights = topk_weights / topk_weights.sum(1, keepdim=True) * self.scaling_factor
        return Choices(topk_weights, topk_ids)


# The names that the families and the porting guide use to build a router.
softmax_router = SoftmaxRouter
grouped_router = GroupedRouter


class MoE:
    """An MoE layer: route, dispatch, compute, combine. Like every `FeedForward`, it does its own all-reduce.

    `shared` returns this rank's partial sum of the shared experts' output. `width` is the width of one
    expert, for a family whose config does not call it `moe_intermediate_size`.
    """

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        router: Router,
        shared: Callable[[Tensor], Tensor] | None = None,
        expert_names: ExpertNames = USUAL_NAMES,
        width: int | None = None,
    ) -> None:
        self.router = router
        self.shared = shared

        sizes = ExpertSizes(config.num_experts, config.hidden_size, width or config.moe_intermediate_size)
        world = weights.parallel.world
        local_ids = range(sizes.num_experts)
        local_width = slice(0, sizes.width)
        if weights.parallel.expert_parallel:
            local_ids = local_ids[world.shard(sizes.num_experts)]
        else:
            local_width = world.shard(sizes.width)
        stacks = read_experts(weights, sizes, expert_names, local_ids, local_width)
        runs = [Experts(run, weights.device) for run in stacks]
        self.experts = LocalExperts(weights, runs, sizes.num_experts)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        dispatcher = dispatcher_for(batch, self.experts)
        routed = dispatcher.routed(x, self.router, self.experts)
        shared = self.shared(x) if self.shared else None
        return dispatcher.finalize(routed, shared)
