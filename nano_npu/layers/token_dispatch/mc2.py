"""The method for decode: two operators that exchange the tokens themselves, and that a graph can hold."""

from typing import Any

from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.device import Device, limits
from nano_npu.device.parallel import Parallel
from nano_npu.layers.token_dispatch.base import ExpertGroups, LocalExperts, Router, SlicedDispatcher


class Mc2Dispatcher(SlicedDispatcher):
    """A rank routes its own tokens, and each goes straight to the ranks of its experts."""

    def __init__(self, device: Device, parallel: Parallel, batch: Batch) -> None:
        # All ranks must pass the same number of rows. Those that are masked are not sent.
        super().__init__(parallel.attn_tp, batch, group_rows=batch.step.shape.num_tokens)
        assert parallel.exchange.mc2
        self.ops = device.ops
        self.options = mc2_options(
            device, parallel.exchange.mc2.name, parallel.world.rank, parallel.world.size
        )
        self.options["x_active_mask"] = ~self.is_padding[:, 0]

    def routed(self, x: Tensor, router: Router, experts: LocalExperts) -> Tensor:
        (run,) = experts.runs
        x = self.local_slice(x)
        topk_weights, topk_ids = router(x)
        rows, scale, assist, counts, ep_counts, tp_counts, expand_scales = (
            self.ops.npu_moe_distribute_dispatch_v2(
                x,
                topk_ids,
                moe_expert_num=experts.num_experts,
                quant_mode=2 if run.takes_int8 else 0,  # int8 with a scale for each row, or as they are
                expert_token_nums_type=1,  # counts, not running totals
                **self.options,
            )
        )
        hidden = run.activate(rows, ExpertGroups(counts, scale if run.takes_int8 else None))
        y = self.ops.npu_moe_distribute_combine_v2(
            run.down(hidden, counts),
            topk_ids,
            assist,
            ep_counts,
            topk_weights.float(),
            moe_expert_num=experts.num_experts,
            tp_send_counts=tp_counts,
            expand_scales=expand_scales,
            **self.options,
        )
        # Masked rows are never written, and a NaN among them would reach the cache's scratch block.
        return y.masked_fill_(self.is_padding, 0)


def mc2_options(device: Device, communicator: str, rank: int, size: int) -> dict[str, Any]:
    """The arguments that both operators take. Each chip refuses the other's."""
    options = {"group_ep": communicator, "ep_world_size": size, "ep_rank_id": rank}
    if device.chip == limits.A3:
        return options | {"group_tp": communicator, "tp_world_size": 1, "tp_rank_id": 0}
    return options | {"comm_alg": "fullmesh"}
