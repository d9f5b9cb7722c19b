"""A mixture of experts, with shapes that depend on the token count alone, so that a graph can hold it.

There are E experts of width I, and each token chooses k.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint.files import Weights
from nano_npu.layers.dense import linear
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, Grouped, Matrix, Shard, from_float, fuse, read_matrix

Router = Callable[[Tensor], tuple[Tensor, Tensor]]  # from [T, H] to the choices' weights and ids, [T, k] each


def softmax_router(weights: Weights, config: ModelConfig, normalize: bool) -> Router:
    ops, k = weights.device.ops, config.num_experts_per_tok
    gate = linear(Shard(weights.unquantized, (config.num_experts, config.hidden_size)))

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        topk_weights, ids, _ = ops.npu_moe_gating_top_k_softmax(gate(x), None, k)
        return topk_weights / topk_weights.sum(1, keepdim=True) if normalize else topk_weights, ids

    return route


def grouped_router(
    weights: Weights, config: ModelConfig, sigmoid: bool, num_groups: int, top_groups: int
) -> Router:
    """Chooses the best groups of experts first, and then experts within them. It works in float32."""
    device, num_experts, k = weights.device, config.num_experts, config.num_experts_per_tok
    gate = (weights / "weight").load([num_experts, config.hidden_size], dtype=torch.float32)
    gate = device.pack(gate, "linear")
    bias = (weights / "e_score_correction_bias").load([num_experts], dtype=torch.float32) if sigmoid else None
    normalize, gain = config.get("norm_topk_prob", sigmoid), config.get("routed_scaling_factor", 1.0)

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        logits = device.linear(x.float(), gate)
        topk_weights, ids, _ = device.ops.npu_moe_gating_top_k(
            logits,
            k,
            bias=bias,
            k_group=top_groups,
            group_count=num_groups,
            group_select_mode=int(sigmoid),  # a group scores by its best expert, or by its best two
            norm_type=int(sigmoid),
            routed_scaling_factor=1.0,
            eps=1e-20,
        )
        # The operator normalises sigmoid weights always, and softmax weights never.
        if sigmoid and not normalize:
            topk_weights = logits.gather(1, ids.long()).sigmoid()
        elif normalize and not sigmoid:
            topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
        return topk_weights * gain, ids

    return route


class _Expert(NamedTuple):
    id: int
    gate_up: list[Matrix]  # fused into one, unless the two are quantised differently
    down: Matrix


def _read_expert(weights: Weights, config: ModelConfig, id: int, own: slice) -> _Expert:
    """The part `own` of one expert's width."""
    count, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
    if not weights.has("gate_up_proj"):
        expert = weights / id
        parts = [Shard(expert / name, (width, hidden), own) for name in ("gate_proj", "up_proj")]
        parts.append(Shard(expert / "down_proj", (hidden, width), columns=own))
        *gate_up, down = (read_matrix(part, static_inputs=False) for part in parts)
        return _Expert(id, fuse(gate_up), down)

    # All the experts are in two tensors, which some checkpoints store transposed.
    shapes = {"gate_up_proj": (count, 2 * width, hidden), "down_proj": (count, hidden, width)}
    transposed = any((weights / name).shape != shape for name, shape in shapes.items())

    def read(name: str, rows: slice, columns: slice) -> Matrix:
        stored, (_, n, k) = weights / name, shapes[name]
        if transposed:
            weight = stored.read((count, k, n), id, columns, rows).T
        else:
            weight = stored.read((count, n, k), id, rows, columns)
        return from_float(Matrix(stored.name, FLOAT, weight), weights)

    halves = (own, slice(own.start + width, own.stop + width))
    gate_up = [read("gate_up_proj", rows, slice(None)) for rows in halves]
    return _Expert(id, fuse(gate_up), read("down_proj", slice(None), own))


def _read_experts(weights: Weights, config: ModelConfig, ids: range, own: slice) -> Iterator[_Expert]:
    """Where only shapes count, one stands for the neighbours that are described alike, to save time."""

    def likeness(id: int) -> object:
        names = (f"{weights.name}.{id}.{part}_proj.weight" for part in ("gate", "up", "down"))
        return id if weights.device.holds_values else [*map(weights.checkpoint.description.get, names)]

    for _, (first, *others) in groupby(ids, likeness):
        yield (expert := _read_expert(weights, config, first, own))
        yield from (expert._replace(id=id) for id in others)


class Experts:
    """Consecutive experts that are quantised alike. Their result leaves out the choices of any others."""

    def __init__(self, experts: list[_Expert], num_experts: int, weights: Weights) -> None:
        self.ops, self.num_experts = weights.device.ops, num_experts
        self.first, self.last = experts[0].id, experts[-1].id + 1
        self.gate_up = [
            Grouped(part, weights.device) for part in zip(*(e.gate_up for e in experts), strict=True)
        ]
        self.down = Grouped([expert.down for expert in experts], weights.device)

    def __call__(self, x: Tensor, topk_weights: Tensor, ids: Tensor) -> Tensor:
        quantize = all(part.takes_int8 for part in self.gate_up)
        # A row for each choice, sorted by expert. `row_indices` says where each went; -1 is elsewhere.
        rows, row_indices, counts, scale = self.ops.npu_moe_init_routing_v2(
            x,
            ids,
            active_num=ids.numel(),
            expert_num=self.num_experts,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[self.first, self.last],
            quant_mode=1 if quantize else -1,
        )
        gate_up = [part(rows, counts, scale if quantize else None) for part in self.gate_up]
        rows = self.ops.npu_swiglu(torch.cat(gate_up, 1) if gate_up[1:] else gate_up[0])
        del gate_up  # with many attention groups, each of these tensors takes a GiB or two
        rows = self.down(rows, counts)
        if self.last - self.first < self.num_experts:
            # The kernel does not check for -1, but it skips a row whose weight is zero.
            topk_weights, row_indices = (
                topk_weights.masked_fill(row_indices.view_as(ids) < 0, 0),
                row_indices.clamp(min=0),
            )
        return self.ops.npu_moe_token_unpermute(rows, row_indices, probs=topk_weights)


class MoE:
    """`shared` gives this rank's term of the shared experts' output."""

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        router: Router,
        shared: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.router, self.shared, self.dp = router, shared, weights.parallel.dp
        self.attn_tp = weights.parallel.attn_tp
        world, count, width = weights.parallel.world, config.num_experts, config.moe_intermediate_size
        whole = weights.parallel.whole_experts
        ids = range(count)[world.shard(count)] if whole else range(count)
        for id in set(range(count)).difference(ids):
            (weights / id).skip()
        own = slice(0, width) if whole else world.shard(width)
        experts = _read_experts(weights, config, ids, own)
        runs = groupby(experts, key=lambda expert: [matrix.kind for matrix in (*expert.gate_up, expert.down)])
        self.experts = [Experts(list(run), count, weights) for _, run in runs]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        y = self._routed(x)
        return self.attn_tp.all_reduce(y + self.shared(x) if self.shared else y)

    def _routed(self, x: Tensor) -> Tensor:
        """Every rank sees every group's tokens, and answers for its own experts.

        This is the only exchange of tokens. MC2's dispatch and combine would replace it, to save traffic.
        """
        x = self.dp.all_gather(x)
        topk_weights, ids = self.router(x)
        first, *others = (experts(x, topk_weights, ids) for experts in self.experts)
        return self.dp.reduce_scatter(sum(others, first))
