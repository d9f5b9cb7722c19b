"""The cached part of a gated delta net: a short convolution, then the rule of `operators/delta.py`.

B requests have L tokens each. N heads have keys of size K and values of size V, and q, k and v have
C channels in all.
"""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu import operators
from nano_npu.attention import CachedLayer
from nano_npu.batch import Batch
from nano_npu.device import Device
from nano_npu.kv_cache import SCRATCH
from nano_npu.operators import limits

_NORM_EPS = 1e-6


class _Run(NamedTuple):
    """Consecutive requests of equal length, which share operator calls. A decode batch is one run."""

    requests: slice
    rows: slice
    length: int
    keeps_every_state: bool  # and not just the one after its last token


class GatedDeltaRule(CachedLayer):
    """The gated delta rule. A state slot holds the convolution's last inputs, and the rule's state."""

    def __init__(
        self, device: Device, kernel: Tensor, num_key_heads: int, state_shape: tuple[int, int, int]
    ) -> None:
        """`kernel` is [width, C] in float32, and `state_shape` is [N, V, K]."""
        self.device = device
        self.kernel = kernel
        self.num_heads, self.value_dim, self.key_dim = state_shape
        if device.limited:
            limits.check_delta_rule(num_key_heads, self.num_heads, self.key_dim, self.value_dim)
        self.width, num_channels = kernel.shape
        self.state_shapes = ((self.width - 1, num_channels), state_shape)

        key_width = num_key_heads * self.key_dim
        self.qkv_widths = [key_width, key_width, self.num_heads * self.value_dim]
        self.dtype = limits.delta_rule_dtype(device.dtype)
        # With this weight, an RMS norm gives unit length.
        self.unit_weight = device.place(torch.full([self.key_dim], self.key_dim**-0.5), self.dtype)

    def __call__(self, qkv: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        """qkv is [T, C], `log_decay` is [T, N] in float32, and `beta` is [T, N]. Returns [T, N, V]."""
        return batch.between_graphs(self._mix, qkv, log_decay, beta.to(self.dtype))

    def _mix(self, batch: Batch, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        if "runs" not in batch.shared:
            batch.shared["runs"] = _runs(batch)
        outputs = []
        for run in batch.shared["runs"]:
            q, k, v = self._heads(self._convolve(batch, run, qkv[run.rows]))
            rule = self._token_by_token if run.keeps_every_state else self._in_chunks
            arguments = {
                "g": log_decay[run.rows],
                "beta": beta[run.rows],
                "scale": self.key_dim**-0.5,
                "actual_seq_lengths": batch.on_device.query_lens[run.requests],  # each one's, not a total
            }
            outputs.append(rule(batch, run, q, k, v, arguments))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _convolve(self, batch: Batch, run: _Run, qkv: Tensor) -> Tensor:
        """Convolve with products and sums: A2 and A3 have no convolution that a graph can capture."""
        conv_states, _ = self.cache
        earlier = conv_states.index_select(0, batch.on_device.state_reads[run.requests])
        inputs = torch.cat([earlier, qkv.to(earlier.dtype).unflatten(0, (-1, run.length))], dim=1)
        windows = inputs.unfold(1, self.width, 1).mT  # [B, L, width, C]: the inputs that each token sees

        if run.keeps_every_state:
            self._save(conv_states, batch.on_device.state_writes[run.rows], windows[:, :, 1:].flatten(0, 1))
            out = (windows * self.kernel).sum(2)
        else:  # a long prompt's products would be too large to hold at once
            self._save(conv_states, _last_slots(batch, run), windows[:, -1, 1:])
            out = windows[:, :, 0] * self.kernel[0]
            for tap in range(1, self.width):
                out.addcmul_(windows[:, :, tap], self.kernel[tap])
        return F.silu(out, inplace=True).flatten(0, 1).to(self.dtype)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.split_with_sizes(self.qkv_widths, dim=1)
        return self._unit_heads(q), self._unit_heads(k), v.unflatten(1, (self.num_heads, self.value_dim))

    def _unit_heads(self, x: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, self.key_dim))
        normed, _ = self.device.ops.npu_rms_norm(heads, self.unit_weight, _NORM_EPS / self.key_dim)
        return normed

    def _token_by_token(
        self, batch: Batch, run: _Run, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]
    ) -> Tensor:
        """Run the recurrent operator.

        It works in the pool, where `before_step` has put each request's state.
        """
        _, states = self.cache
        ops: Any = self.device.ops
        if self.device.limited and run.length > limits.MAX_RECURRENT_TOKENS:
            ops = operators  # the definition (reference implementation), for this call only
        return ops.npu_recurrent_gated_delta_rule(
            q,
            k,
            v,
            states,
            ssm_state_indices=batch.on_device.state_writes[run.rows],
            num_accepted_tokens=batch.on_device.state_starts[run.requests],
            **arguments,
        )

    def _in_chunks(
        self, batch: Batch, run: _Run, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]
    ) -> Tensor:
        """Run the chunked operator.

        An NPU's kernel takes and returns bfloat16 state, whatever the pool holds.
        """
        _, states = self.cache
        state = states.index_select(0, batch.on_device.state_reads[run.requests]).to(self.dtype)
        out, state = self.device.ops.npu_chunk_gated_delta_rule(q, k, v, initial_state=state, **arguments)
        self._save(states, _last_slots(batch, run), state.to(states.dtype))
        return out

    def _save(self, pool: Tensor, slots: Tensor, states: Tensor) -> None:
        self.device.ops.npu_scatter_nd_update_(
            pool.flatten(1), slots[:, None].contiguous(), states.flatten(1)
        )

    def before_step(self, batch: Batch) -> None:
        """Copy states into place: the recurrent operator can start only from a slot that it also writes.

        A copy is needed if the request starts from zeros or a snapshot, saves a snapshot, or has fewer drafts
        than before. Most steps need none, so the copies stay outside the graph.
        """
        if "state_moves" not in batch.shared:
            batch.shared["state_moves"] = _state_moves(batch, self.device)
        if batch.shared["state_moves"] is not None:
            sources, destinations = batch.shared["state_moves"]
            _, states = self.cache
            self._save(states, destinations, states.index_select(0, sources))


def _state_moves(batch: Batch, device: Device) -> Tensor | None:
    """Return the slots to copy from and to, [2, moves], or None if there are none."""
    host: Any = batch.on_host
    first_rows = host.query_ends - host.query_lens
    destinations = host.state_writes[first_rows + host.state_starts - 1]
    is_elsewhere = (host.state_reads != destinations) & (destinations != SCRATCH)
    if not is_elsewhere.any():
        return None
    return device.upload(np.stack([host.state_reads[is_elsewhere], destinations[is_elsewhere]]))


def _runs(batch: Batch) -> list[_Run]:
    runs = []
    requests = slice(0, 0)
    rows = slice(0, 0)
    for length, neighbours in groupby(batch.query_lens):
        count = len(list(neighbours))
        requests = slice(requests.stop, requests.stop + count)
        rows = slice(rows.stop, rows.stop + count * length)
        # Any draft may be the last one accepted, so each keeps the state that follows it. A uniform
        # batch always does so, since its graph cannot ask the host whether there are drafts.
        slots = batch.on_host.state_writes[rows].reshape(count, length)
        has_drafts = bool((slots[:, :-1] != SCRATCH).any())
        keeps_every_state = batch.is_uniform or has_drafts or length == 1
        runs.append(_Run(requests, rows, length, keeps_every_state))
    return runs


def _last_slots(batch: Batch, run: _Run) -> Tensor:
    """Return the slot for the state after each request's last token."""
    return batch.on_device.state_writes[run.rows][run.length - 1 :: run.length]
