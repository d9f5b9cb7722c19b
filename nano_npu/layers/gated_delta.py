"""The gated delta rule: attention whose whole past is one matrix per head.

It is plain torch, because Ascend's operators for it keep that state in bfloat16 and it needs float32.
B requests have L tokens each; N heads have keys of size K and values of size V.
"""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.attention import CachedLayer
from nano_npu.batch import Batch
from nano_npu.device import Device

CHUNK = 64


class GatedDeltaRule(CachedLayer):
    """A short causal convolution over q, k and v, and then the rule. Both keep state in a slot."""

    def __init__(
        self, device: Device, kernel: Tensor, num_key_heads: int, state_shape: tuple[int, int, int]
    ) -> None:
        self.ops = device.ops
        self.kernel = kernel  # [width, channels]; A2 and A3 have no convolution that a graph can hold
        self.key_heads = num_key_heads
        self.state_shapes = ((len(kernel) - 1, kernel.shape[1]), state_shape)  # the last inputs; [N, K, V]

    def __call__(self, qkv: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        """qkv is [T, channels], and the other two are [T, N], all in float32. Returns [T, N, V]."""
        return batch.between_graphs(self._mix, qkv, log_decay, beta)

    def _mix(self, batch: Batch, *inputs: Tensor) -> Tensor:
        """Neighbours of equal length run together, so a decode batch is one run."""
        outputs, request, row = [], 0, 0
        for length, run in groupby(batch.query_lens):
            count = len(list(run))
            rows = slice(row, row + count * length)
            reads = batch.on_device.state_reads[request : request + count]
            writes, *own = (
                x[rows].unflatten(0, (count, length)) for x in (batch.on_device.state_writes, *inputs)
            )
            # Any draft may be the last one accepted, so each keeps the state that follows it.
            has_drafts = (
                batch.query_len or batch.on_host.state_writes[rows].reshape(count, length)[:, :-1].any()
            )
            outputs.append(self._run(reads, writes if has_drafts else writes[:, -1:], *own).flatten(0, 1))
            request, row = request + count, rows.stop
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def _run(self, reads: Tensor, writes: Tensor, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """`writes` has a slot for each of a request's tokens, or for its last one alone."""
        length, width = qkv.shape[1], len(self.kernel)
        window, state = (cache.index_select(0, reads) for cache in self.cache)
        window = torch.cat([window, qkv], dim=1)
        first, *others = (window[:, tap : tap + length] * self.kernel[tap] for tap in range(width))
        qkv = F.silu(sum(others, first))
        inputs = (*self._heads(qkv), log_decay, beta)

        def keep(column: int, token: int, state: Tensor) -> None:
            slots = writes[:, column, None].contiguous()
            for cache, value in zip(self.cache, (window[:, token + 1 : token + width], state), strict=True):
                self.ops.npu_scatter_nd_update_(cache.flatten(1), slots, value.flatten(1))

        if writes.shape[1] < length:
            out, state = _chunkwise(state, *inputs)
            keep(0, length - 1, state)
            return out
        outputs = []
        for token in range(length):
            outputs.append(_step(state, *(x[:, token] for x in inputs)))
            keep(token, token, state)
        return torch.stack(outputs, dim=1)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, key_size, value_size = self.state_shapes[1]
        qk, v = qkv.split([2 * self.key_heads * key_size, heads * value_size], dim=-1)
        qk = qk.unflatten(-1, (-1, 1, key_size))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.expand(-1, -1, -1, heads // self.key_heads, -1).flatten(2, 3).chunk(2, dim=2)
        return q * key_size**-0.5, k, v.unflatten(-1, (heads, value_size))


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """One token, in place: forget a little, then move what the state recalls for k towards v."""
    state *= log_decay.exp()[..., None, None]
    correction = (v[..., None, :] - k[..., None, :] @ state) * beta[..., None, None]
    state.addcmul_(k[..., None], correction)
    return (q[..., None, :] @ state)[..., 0, :]


def _chunkwise(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Many tokens, as `_step` would give them. Only the state passes from chunk to chunk.

    In a chunk each correction is linear in those before it, so one triangular system gives them all.
    """
    length = inputs[0].shape[1]

    def chunked(x: Tensor) -> Tensor:  # [B, L, N, size] to [chunks, B, N, CHUNK, size]; zeros change no state
        x = F.pad(x.view(*x.shape[:3], -1), (0, 0, 0, 0, 0, -length % CHUNK))
        return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, log_decay, beta = map(chunked, inputs)
    log_decay = log_decay.cumsum(-2)  # since the chunk began
    decay = (log_decay - log_decay.mT).tril().exp().tril()  # from token j to token i
    solve = _unit_lower_inverse((beta * k) @ k.mT * decay)
    wanted, recall = solve @ (beta * v), solve @ (beta * log_decay.exp() * k)
    scores = q @ k.mT * decay
    q, k = q * log_decay.exp(), k * (log_decay[..., -1:, :] - log_decay).exp()
    whole_decay = log_decay[..., -1:, :].exp()

    outputs = []
    for chunk in range(len(q)):
        corrections = wanted[chunk] - recall[chunk] @ state
        outputs.append(q[chunk] @ state + scores[chunk] @ corrections)
        state = state * whole_decay[chunk] + k[chunk].mT @ corrections
    return torch.cat(outputs, dim=2).transpose(1, 2)[:, :length], state


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """The inverse of 1 + the part below the diagonal, by doubling its blocks, which takes only matmuls."""
    index = torch.arange(CHUNK, device=matrix.device)
    inverse = (index[:, None] == index).to(matrix.dtype)
    for level in range(CHUNK.bit_length() - 1):
        block = index // 2**level
        below = (block[:, None] == block + 1) & (block % 2 == 0)  # joins each pair of solved blocks
        inverse = inverse - inverse @ (matrix * below) @ inverse
    return inverse
