"""The gated delta rule: attention whose whole past is one matrix per head.

It is plain torch, because Ascend's operators for it keep that state in bfloat16 and it needs float32.
B requests have L tokens each; N heads have keys of size K and values of size V.
"""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.attention import CachedLayer
from nano_npu.batch import Batch
from nano_npu.device import Device

CHUNK = 64  # tokens whose corrections are solved for together; a power of two
_NORM_EPS = 1e-6


class DeltaInputs(NamedTuple):
    """What the rule reads for each head of each token."""

    q: Tensor  # [B, L, N, K]
    k: Tensor  # [B, L, N, K]
    v: Tensor  # [B, L, N, V]
    log_decay: Tensor  # [B, L, N]: the log of how much of the state is kept
    beta: Tensor  # [B, L, N]: how far what the state recalls for k moves towards v


class GatedDeltaRule(CachedLayer):
    """A short causal convolution over q, k and v, and then the rule. Both keep their state in a slot."""

    def __init__(
        self, device: Device, kernel: Tensor, num_key_heads: int, state_shape: tuple[int, int, int]
    ) -> None:
        """`kernel` is [width, channels], and `state_shape` is [N, K, V]."""
        self.ops = device.ops
        self.kernel = kernel
        self.num_key_heads = num_key_heads
        self.num_heads, self.key_dim, self.value_dim = state_shape
        self.conv_width, num_channels = kernel.shape
        conv_state_shape = (self.conv_width - 1, num_channels)  # the convolution's last inputs
        self.state_shapes = (conv_state_shape, state_shape)

    def __call__(self, qkv: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        """qkv is [T, channels], and the other two are [T, N], all in float32. Returns [T, N, V]."""
        return batch.between_graphs(self._mix, qkv, log_decay, beta)

    def _mix(self, batch: Batch, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Neighbouring requests of equal length run together, so a decode batch is one run."""
        outputs = []
        requests = slice(0, 0)
        rows = slice(0, 0)
        for length, run in groupby(batch.query_lens):
            count = len(list(run))
            shape = (count, length)
            requests = slice(requests.stop, requests.stop + count)
            rows = slice(rows.stop, rows.stop + count * length)

            # Any draft may be the last one accepted, so each keeps the state that follows it. A uniform
            # batch always does so, since its graph cannot ask the host whether there are drafts.
            writes = batch.on_device.state_writes[rows].unflatten(0, shape)
            if not batch.is_uniform:
                has_drafts = batch.on_host.state_writes[rows].reshape(shape)[:, :-1].any()
                if not has_drafts:
                    writes = writes[:, -1:]

            out = self._run(
                batch.on_device.state_reads[requests],
                writes,
                qkv[rows].unflatten(0, shape),
                log_decay[rows].unflatten(0, shape),
                beta[rows].unflatten(0, shape),
            )
            outputs.append(out.flatten(0, 1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _run(self, reads: Tensor, writes: Tensor, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """`reads` is a slot for each request. `writes` has one for each of its tokens, or for the last."""
        length = qkv.shape[1]
        conv_states, states = self.cache
        conv_state = conv_states.index_select(0, reads)
        state = states.index_select(0, reads)
        conv_inputs = torch.cat([conv_state, qkv], dim=1)
        q, k, v = self._heads(F.silu(self._convolve(conv_inputs, length)))
        inputs = DeltaInputs(q, k, v, log_decay, beta)

        keeps_every_state = writes.shape[1] == length
        if not keeps_every_state:
            out, state = _chunkwise(state, inputs)
            self._save(writes[:, 0, None], conv_inputs, length - 1, state)
            return out

        outputs = []
        for token in range(length):
            outputs.append(_step(state, inputs, token))
            self._save(writes[:, token, None], conv_inputs, token, state)
        return torch.stack(outputs, dim=1)

    def _convolve(self, conv_inputs: Tensor, length: int) -> Tensor:
        """A sum of shifted products, because A2 and A3 have no convolution that a graph can hold."""
        out = conv_inputs[:, :length] * self.kernel[0]
        for tap in range(1, self.conv_width):
            out = out + conv_inputs[:, tap : tap + length] * self.kernel[tap]
        return out

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q and k get unit length, and are repeated for the value heads that share them."""
        sizes = [2 * self.num_key_heads * self.key_dim, self.num_heads * self.value_dim]
        qk, v = qkv.split(sizes, dim=-1)
        qk = qk.unflatten(-1, (-1, 1, self.key_dim))
        qk = qk * (qk.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt()
        qk = qk.expand(-1, -1, -1, self.num_heads // self.num_key_heads, -1).flatten(2, 3)
        q, k = qk.chunk(2, dim=2)
        return q * self.key_dim**-0.5, k, v.unflatten(-1, (self.num_heads, self.value_dim))

    def _save(self, slots: Tensor, conv_inputs: Tensor, token: int, state: Tensor) -> None:
        """Write both states as they are after `token` to the slots, [B, 1]."""
        slots = slots.contiguous()
        conv_state = conv_inputs[:, token + 1 : token + self.conv_width]
        for cache, value in zip(self.cache, (conv_state, state), strict=True):
            self.ops.npu_scatter_nd_update_(cache.flatten(1), slots, value.flatten(1))


def _step(state: Tensor, inputs: DeltaInputs, token: int) -> Tensor:
    """One token, in place: forget a little, then move what the state recalls for k towards v."""
    q, k, v, log_decay, beta = (x[:, token] for x in inputs)
    state *= log_decay.exp()[..., None, None]
    recalled = k[..., None, :] @ state
    correction = (v[..., None, :] - recalled) * beta[..., None, None]
    state.addcmul_(k[..., None], correction)
    return (q[..., None, :] @ state)[..., 0, :]


def _chunkwise(state: Tensor, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
    """The outputs that `_step` would give for all the tokens, and the state after the last.

    In a chunk each correction is linear in those before it, so one triangular system gives them all.
    Only the state passes from chunk to chunk.
    """
    length = inputs.q.shape[1]
    q, k, v, log_decay, beta = map(_chunked, inputs)

    # What does not depend on the state is worked out for all chunks at once.
    log_decay = log_decay.cumsum(-2)  # since the chunk began
    decay = (log_decay - log_decay.mT).tril().exp().tril()  # from token j to token i
    solve = _unit_lower_inverse((beta * k) @ k.mT * decay)
    targets = solve @ (beta * v)  # the corrections, were the chunk to start from no state
    recall = solve @ (beta * log_decay.exp() * k)  # how its starting state lessens them
    scores = q @ k.mT * decay
    q_from_start = q * log_decay.exp()
    k_to_end = k * (log_decay[..., -1:, :] - log_decay).exp()
    chunk_decay = log_decay[..., -1:, :].exp()
    del q, k  # a long prompt makes them large

    outputs = []
    for chunk in range(len(v)):
        corrections = targets[chunk] - recall[chunk] @ state
        outputs.append(q_from_start[chunk] @ state + scores[chunk] @ corrections)
        state = state * chunk_decay[chunk] + k_to_end[chunk].mT @ corrections
    out = torch.cat(outputs, dim=2).transpose(1, 2)
    return out[:, :length], state


def _chunked(x: Tensor) -> Tensor:
    """From [B, L, N, size] or [B, L, N] to [chunks, B, N, CHUNK, size]. Zeros pad it, and change no state."""
    length = x.shape[1]
    x = x.view(*x.shape[:3], -1)
    x = F.pad(x, (0, 0, 0, 0, 0, -length % CHUNK))
    return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """The inverse of 1 + the part below the diagonal, by doubling its blocks, which takes only matmuls."""
    index = torch.arange(CHUNK, device=matrix.device)
    inverse = (index[:, None] == index).to(matrix.dtype)
    for level in range(CHUNK.bit_length() - 1):
        block = index // 2**level
        below = (block[:, None] == block + 1) & (block % 2 == 0)  # joins each pair of solved blocks
        inverse = inverse - inverse @ (matrix * below) @ inverse
    return inverse
