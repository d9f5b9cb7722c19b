"""Linear layers, norms, the MLP, the embedding and the LM head. Each reads its weights as it is built.

Activations are flat: [T, H] for the T tokens of a step, whichever requests they belong to.
"""

from collections.abc import Callable, Sequence
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint import Shard, Weights, read_matrix
from nano_npu.device.base import Operators
from nano_npu.device.parallel import Group
from nano_npu.operators import limits
from nano_npu.quant import (
    FLOAT,
    Activations,
    Linear,
    Matrix,
    Quantized,
    make_fused_linear,
    make_linear,
    quantize,
)


def linear(*shards: Shard) -> Linear:
    """Read layers that take the same input, and fuse them into one matmul."""
    return make_fused_linear([read_matrix(shard) for shard in shards], shards[0].weights.device)


def stored_fused(weights: Weights, shards: Sequence[Shard]) -> list[Shard]:
    """Map the shards to a checkpoint that stores their layers as one, `weights`, with concatenated rows."""
    num_rows = sum(shard.shape[0] for shard in shards)
    moved = []
    first_row = 0
    for shard in shards:
        num_outputs, num_inputs = shard.shape
        start, stop, _ = shard.rows.indices(num_outputs)
        rows = slice(first_row + start, first_row + stop)
        moved.append(shard._replace(weights=weights, shape=(num_rows, num_inputs), rows=rows))
        first_row += num_outputs
    return moved


def replicated_linear(weights: Weights, shape: tuple[int, int], bias: bool = False) -> Linear:
    """Read a layer that is replicated on every rank. `shape` is [outputs, inputs]; `bias` requires a bias."""
    return linear(Shard(weights, shape, needs_bias=bias))


def column_parallel_linear(
    weights: Weights, shape: tuple[int, int], rows: slice, bias: bool = False
) -> Linear:
    """Read a layer that is sharded by outputs: this rank computes those in `rows`."""
    return linear(Shard(weights, shape, rows=rows, needs_bias=bias))


def row_parallel_linear(
    weights: Weights, shape: tuple[int, int], columns: slice, bias: bool = False
) -> Linear:
    """Read a layer that is sharded by inputs: this rank takes those in `columns`.

    The layer returns a partial sum; the caller must all-reduce it.
    """
    return linear(Shard(weights, shape, columns=columns, needs_bias=bias))


class RMSNorm:
    """`x / rms(x) * weight`. A `zero_centered` norm stores its weight minus one."""

    def __init__(self, weights: Weights, size: int, eps: float, zero_centered: bool = False) -> None:
        self.ops = weights.device.ops
        self.eps = eps
        weight = (weights / "weight").load([size], dtype=torch.float32)
        if zero_centered:
            weight = weight + 1
        self.weight = weight.to(weights.device.dtype)
        # A quantiser's outlier suppression gives every norm a bias, though most are zero.
        self.bias: Tensor | None = None
        if weights.has("bias") and (weights / "bias").read([size]).any():
            self.bias = (weights / "bias").load([size])

    def __call__(self, x: Tensor) -> Tensor:
        y, _ = self.ops.npu_rms_norm(x, self.weight, self.eps)
        if self.bias is not None:
            y = y + self.bias
        return y

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum, from one kernel."""
        if residual is None:
            return self(x), x
        y, _, residual = self.ops.npu_add_rms_norm(x, residual, self.weight, self.eps)
        if self.bias is not None:
            y = y + self.bias
        return y, residual


class LayerNorm:
    """`(x - mean) / deviation * weight + bias`."""

    def __init__(self, weights: Weights, size: int, eps: float = 1e-6) -> None:
        self.weight = (weights / "weight").load([size])
        self.bias = (weights / "bias").load([size])
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


# The half of a layer that works on each token alone, such as an MLP. It does its own all-reduce.
FeedForward = Callable[[Tensor, Batch], Tensor]


def swiglu(ops: Operators, gate_up: Tensor, as_int8: bool, counts: Tensor | None = None) -> Activations:
    """Compute `silu(gate) * up`.

    The kernel that also quantises can skip the rows after the experts' `counts`.
    """
    if not as_int8:
        return ops.npu_swiglu(gate_up)
    if not limits.swiglu_takes_counts(gate_up.shape[1], gate_up.dtype):
        counts = None
    values, scale = ops.npu_dequant_swiglu_quant(
        gate_up,
        group_index=counts,
        activate_left=True,
        quant_mode=1,  # a scale for each row
    )
    return Quantized(values, scale)


class MLP:
    """SwiGLU, with its width split over the attention group."""

    def __init__(self, weights: Weights, hidden_size: int, width: int, biased: bool = False) -> None:
        self.ops = weights.device.ops
        self.attn_tp = weights.parallel.attn_tp
        self.gate_up = linear(*self.gate_up_shards(weights, hidden_size, width, biased))
        # Only this layer reads the input, so the previous norm may quantise it.
        self.sole_reader = self.gate_up
        local_width = self.attn_tp.shard(width)
        self.down = row_parallel_linear(weights / "down_proj", (hidden_size, width), local_width, biased)

    def gate_up_shards(self, weights: Weights, hidden_size: int, width: int, biased: bool) -> list[Shard]:
        """Return where the checkpoint has this rank's rows of gate and up. They are fused into one matmul."""
        rows = self.attn_tp.shard(width)
        return [
            Shard(weights / "gate_proj", (width, hidden_size), rows, needs_bias=biased),
            Shard(weights / "up_proj", (width, hidden_size), rows, needs_bias=biased),
        ]

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.attn_tp.all_reduce(self.partial_sum(x))

    def partial_sum(self, x: Activations) -> Tensor:
        """Return this rank's partial sum of the output; the caller must all-reduce it."""
        return self.down(self.activate(self.gate_up(x)))

    def activate(self, gate_up: Tensor) -> Activations:
        """Compute the input of down_proj from gate and up concatenated, [T, 2 * width]."""
        return swiglu(self.ops, gate_up, as_int8=self.down.takes_int8)


def _local_tokens(attn_tp: Group, vocab_size: int) -> slice:
    """Return this rank's shard of the vocabulary.

    All shards have one size, except that the last can be smaller.
    """
    shard_size = ceil(vocab_size / attn_tp.size)
    start = attn_tp.rank * shard_size
    return slice(start, min(start + shard_size, vocab_size))


class Embedding:
    """From token ids to hidden states, with the vocabulary split over the attention group."""

    def __init__(self, weights: Weights, shape: Sequence[int]) -> None:
        self.attn_tp = weights.parallel.attn_tp
        self.dtype = weights.device.dtype
        self.local_tokens = _local_tokens(self.attn_tp, vocab_size=shape[0])
        table = (weights / "weight").read(shape, self.local_tokens)
        self.table = weights.device.place(table, weights.device.weight_dtype)

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self.attn_tp.size == 1:
            return F.embedding(token_ids, self.table).to(self.dtype)
        # A token that belongs to another rank looks up an arbitrary row here, and is then zeroed.
        rows = token_ids - self.local_tokens.start
        local_rows = rows.clamp(0, len(self.table) - 1)
        x = F.embedding(local_rows, self.table).to(self.dtype)
        is_local = rows == local_rows
        return self.attn_tp.all_reduce(x * is_local[:, None])


class LMHead:
    """From hidden states to logits.

    Every rank of the attention group gets all logits, and samples the same.
    """

    def __init__(self, weights: Weights, shape: tuple[int, int], tied: Embedding | None = None) -> None:
        self.attn_tp = weights.parallel.attn_tp
        self.vocab_size = shape[0]
        self.shard_size = ceil(self.vocab_size / self.attn_tp.size)
        if weights.quantization != "w8a16":  # 8-bit inputs cost too much accuracy here
            weights = weights.unquantized
        if tied and not weights.has("weight"):  # a stored head can differ, if a quantiser rotated it
            matrix = quantize(Matrix(weights.name, FLOAT, tied.table), weights.quantization, weights.device)
            self.linear = make_linear(matrix, weights.device)
        else:
            self.linear = column_parallel_linear(weights, shape, _local_tokens(self.attn_tp, self.vocab_size))

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.linear(x)
        if self.attn_tp.size > 1:
            logits = self._gather(logits)
        return logits.float().contiguous()

    def _gather(self, logits: Tensor) -> Tensor:
        """Concatenate the ranks' shards. All-gather needs them all to have the same size."""
        num_rows, num_local = logits.shape
        logits = self.attn_tp.all_gather(F.pad(logits, (0, self.shard_size - num_local)))
        by_rank = logits.view(self.attn_tp.size, num_rows, self.shard_size)
        return by_rank.transpose(0, 1).flatten(1)[:, : self.vocab_size]
