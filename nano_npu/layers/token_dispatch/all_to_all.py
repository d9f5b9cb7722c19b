"""The method for prefill: a rank receives exactly its experts' rows, so the host must know how many."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.device import Device
from nano_npu.device.parallel import Parallel
from nano_npu.layers.token_dispatch.base import Choices, LocalExperts, Router, SlicedDispatcher


class AllToAllDispatcher(SlicedDispatcher):
    """A rank routes its own tokens, sorts their choices by expert, and sends each rank its part."""

    def __init__(self, device: Device, parallel: Parallel, batch: Batch) -> None:
        super().__init__(parallel.attn_tp, batch, group_rows=len(batch.on_device.token_ids))
        self.device = device
        self.world = parallel.world
        self.exchange = parallel.exchange

    def routed(self, x: Tensor, router: Router, experts: LocalExperts) -> Tensor:
        x = self.local_slice(x)
        topk_weights, topk_ids = router(x)
        topk_ids.masked_fill_(self.is_padding, experts.padding_id)
        all_experts = range(experts.num_experts)
        rows, groups, row_indices = experts.sort(x, topk_ids, all_experts, experts.allows_int8_rows)

        # This is the layer's one wait for the device. Every rank gets the same table.
        (counts,) = self.device.download([self.world.all_gather(groups.counts)]).wait()
        counts = np.reshape(counts, (self.world.size, self.world.size, -1))  # [source, destination, expert]

        results = x.new_empty(rows.shape)
        for round_counts in rounds(counts, self.exchange.round_rows):
            self._run_round(rows, groups.scale, round_counts, experts, results)
        return experts.unsort(results, row_indices, topk_weights)

    def _run_round(
        self, rows: Tensor, scale: Tensor | None, counts: np.ndarray, experts: LocalExperts, results: Tensor
    ) -> None:
        """If this rank is among the round's sources, `results` gets the experts' output for its `rows`."""
        arriving = counts[:, self.world.rank]  # [source, expert], in the order of the rows
        receive_sizes = arriving.sum(1).tolist()
        send_sizes = counts[self.world.rank].sum(1).tolist()
        num_rows = max(sum(receive_sizes), 1)  # a card's operators refuse empty inputs
        if self.exchange.is_profiling:
            num_rows = self.exchange.round_rows

        def send(values: Tensor) -> Tensor:
            received = values.new_empty(num_rows, *values.shape[1:])
            self.world.all_to_all(received, values, receive_sizes, send_sizes)
            return received

        # Here each row is a token with a single choice, whose weight its own rank will apply.
        ids = np.full((num_rows, 1), experts.padding_id, np.int32)
        ids[: arriving.sum(), 0] = np.tile(experts.ids, self.world.size).repeat(arriving.flatten())
        choices = Choices(rows.new_ones(ids.shape, dtype=torch.float32), self.device.upload(ids))
        y = experts(send(rows), choices, None if scale is None else send(scale))
        self.world.all_to_all(results, y, send_sizes, receive_sizes)


def rounds(counts: np.ndarray, max_rows: int) -> Iterator[np.ndarray]:
    """Split the table [source, destination, expert] by source, so that no rank gets over `max_rows` at once.

    One round is usual. Where many tokens choose the same experts, a step takes longer and no more memory.
    A single source never has that many rows.
    """
    this_round = np.zeros_like(counts)
    arriving = np.zeros(len(counts), int)
    for source, sending in enumerate(counts.sum(2)):
        if (arriving + sending).max() > max_rows:
            yield this_round
            this_round = np.zeros_like(counts)
            arriving[:] = 0
        this_round[source] = counts[source]
        arriving += sending
    yield this_round
