"""The method that serves every step. Its traffic and memory grow with the number of attention groups."""

from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.device import Device
from nano_npu.device.parallel import Parallel
from nano_npu.layers.token_dispatch.base import Choices, LocalExperts, Router, padded, row_numbers


class AllGatherDispatcher:
    """Every rank sees every attention group's tokens, and answers for the experts that it holds."""

    def __init__(self, device: Device, parallel: Parallel, batch: Batch) -> None:
        self.dp = parallel.dp
        self.attn_tp = parallel.attn_tp
        self.batch_rows = len(batch.on_device.token_ids)
        self.longest = self.batch_rows
        if self.dp.size > 1:  # the collectives need one size
            self.longest = batch.step.shape.num_tokens

        # Rows of padding are alike, so they would all choose the same experts, and hold up those ranks.
        self.is_padding: Tensor | None = None
        if parallel.whole_experts and parallel.world.size > 1:
            num_tokens = self.dp.all_gather(batch.on_device.num_tokens)
            rows = row_numbers(0, self.longest, like=num_tokens)
            self.is_padding = (rows >= num_tokens[:, None]).view(-1, 1)

    def routed(self, x: Tensor, router: Router, experts: LocalExperts) -> Tensor:
        # Each rank routes all the tokens, which saves gathering their choices too.
        x = self.dp.all_gather(padded(x, self.longest))
        topk_weights, topk_ids = router(x)
        if self.is_padding is not None:
            topk_ids.masked_fill_(self.is_padding, experts.padding_id)
        y = experts(x, Choices(topk_weights, topk_ids))
        return self.dp.reduce_scatter(y)[: self.batch_rows]

    def finalize(self, routed: Tensor, shared: Tensor | None) -> Tensor:
        if shared is not None:
            routed = routed + shared
        return self.attn_tp.all_reduce(routed)
