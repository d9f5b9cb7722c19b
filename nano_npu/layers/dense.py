"""The parts that models are made of. Each takes its own weights from the checkpoint as it is built.

Activations are flat: [T, H] for the T tokens of a step, whichever requests they belong to.
"""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.batch import Batch
from nano_npu.checkpoint.files import Weights
from nano_npu.quant import FLOAT, Linear, Matrix, Shard, from_float, fuse, make_linear, read_matrix


def linear(*parts: Shard) -> Linear:
    """Layers that read the same input, as one matmul whose outputs lie side by side."""
    device = parts[0].weights.device
    layers = [make_linear(matrix, device) for matrix in fuse([read_matrix(part) for part in parts])]
    if len(layers) == 1:
        return layers[0]
    return lambda x: torch.cat([layer(x) for layer in layers], dim=1)  # quantised in different ways


def replicated_linear(weights: Weights, shape: tuple[int, int], bias: bool = False) -> Linear:
    """A layer that every rank holds whole. `shape` is [outputs, inputs]; `bias` insists on a stored one."""
    return linear(Shard(weights, shape, needs_bias=bias))


def column_parallel_linear(
    weights: Weights, shape: tuple[int, int], rows: slice, bias: bool = False
) -> Linear:
    """A layer split by outputs: this rank computes those in `rows`."""
    return linear(Shard(weights, shape, rows=rows, needs_bias=bias))


def row_parallel_linear(
    weights: Weights, shape: tuple[int, int], columns: slice, bias: bool = False
) -> Linear:
    """A layer split by inputs: this rank takes those in `columns`, and gives its term of a sum."""
    return linear(Shard(weights, shape, columns=columns, needs_bias=bias))


class RMSNorm:
    def __init__(self, weights: Weights, size: int, eps: float, zero_centered: bool = False) -> None:
        self.ops, self.eps = weights.device.ops, eps
        weight = (weights / "weight").load([size], dtype=torch.float32)
        self.weight = (weight + 1 if zero_centered else weight).to(weights.device.dtype)
        # Outlier suppression gives every norm a bias, though most are zero.
        has_bias = weights.has("bias") and (weights / "bias").read([size]).any()
        self.bias = (weights / "bias").load([size]) if has_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y, _ = self.ops.npu_rms_norm(x, self.weight, self.eps)
        return y if self.bias is None else y + self.bias

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum, from one kernel."""
        if residual is None:
            return self(x), x
        y, _, residual = self.ops.npu_add_rms_norm(x, residual, self.weight, self.eps)
        return y if self.bias is None else y + self.bias, residual


class LayerNorm:
    def __init__(self, weights: Weights, size: int, eps: float = 1e-6) -> None:
        self.weight, self.bias = (weights / "weight").load([size]), (weights / "bias").load([size])
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class FeedForward(Protocol):
    """The half of a layer that works on each token alone. Its result is whole: it owns its reduction."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


class MLP:
    """SwiGLU, with its width split over the attention group."""

    def __init__(self, weights: Weights, hidden_size: int, width: int, biased: bool = False) -> None:
        own, part = weights.parallel.attn_tp.shard(width), partial(Shard, needs_bias=biased)
        self.ops = weights.device.ops
        self.attn_tp = weights.parallel.attn_tp
        self.gate_up = linear(
            *(part(weights / name, (width, hidden_size), own) for name in ("gate_proj", "up_proj"))
        )
        self.down = linear(part(weights / "down_proj", (hidden_size, width), columns=own))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn_tp.all_reduce(self.partial_sum(x))

    def partial_sum(self, x: Tensor) -> Tensor:
        """This rank's term of the output's sum."""
        return self.down(self.ops.npu_swiglu(self.gate_up(x)))


def _own_tokens(weights: Weights, vocab_size: int) -> tuple[slice, int]:
    """This rank's part of the vocabulary, and the size of a full part: only the last can be smaller."""
    tp = weights.parallel.attn_tp
    size = -(-vocab_size // tp.size)
    return slice(tp.rank * size, min((tp.rank + 1) * size, vocab_size)), size


class Embedding:
    def __init__(self, weights: Weights, shape: Sequence[int]) -> None:
        self.tp, self.dtype = weights.parallel.attn_tp, weights.device.dtype
        self.own, _ = _own_tokens(weights, shape[0])
        self.table = weights.device.place(
            (weights / "weight").read(shape, self.own), weights.device.weight_dtype
        )

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self.tp.size == 1:
            return F.embedding(token_ids, self.table).to(self.dtype)
        rows = token_ids - self.own.start
        own_rows = rows.clamp(0, len(self.table) - 1)
        x = F.embedding(own_rows, self.table).to(self.dtype)
        return self.tp.all_reduce(x * (rows == own_rows)[:, None])


class LMHead:
    """From hidden states to logits. Every rank of the attention group gets them all, and samples alike."""

    def __init__(self, weights: Weights, shape: tuple[int, int], tied: Embedding | None = None) -> None:
        self.tp, self.vocab_size = weights.parallel.attn_tp, shape[0]
        own, self.part_size = _own_tokens(weights, self.vocab_size)
        if weights.quantization != "w8a16":  # 8-bit inputs cost too much accuracy here
            weights = weights.unquantized
        if tied and not weights.has("weight"):  # a stored head can differ, if a quantiser rotated it
            matrix = from_float(Matrix(weights.name, FLOAT, tied.table), weights)
            self.linear = make_linear(matrix, weights.device)
        else:
            self.linear = linear(Shard(weights, shape, own))

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.linear(x)
        if self.tp.size > 1:
            logits = self.tp.all_gather(F.pad(logits, (0, self.part_size - logits.shape[1])))
            logits = logits.view(self.tp.size, len(x), -1).transpose(0, 1).flatten(1)[:, : self.vocab_size]
        return logits.float().contiguous()
