"""A `Checkpoint` gives tensors by name, and its `Format` turns a layer's tensors into a `Matrix`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from nano_npu.device import Device
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, Matrix, refuse_layer, refuse_scheme

Index = int | slice


class TensorInfo(NamedTuple):
    """What is known of a stored tensor before it is read. A dry run may know only that it exists."""

    shape: tuple[int, ...] | None = None
    dtype: str | None = None  # as safetensors spells it; None is the float type of the model

    @property
    def is_float(self) -> bool:
        """Whether the tensor is a 16-bit or 32-bit float. FP8 counts as a quantised format."""
        return self.dtype in (None, "BF16", "F16", "F32")

    @property
    def is_fp8(self) -> bool:
        return (self.dtype or "").startswith("F8")


class Checkpoint:
    """A source of weights. Layers read what they need by name, as they are built."""

    shapes_only = False  # if set, `read` makes all its checks, but need not return values

    def __init__(self, format: Format) -> None:
        self.format = format
        self.tensors: dict[str, TensorInfo] = {}

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        """Return `tensor[index]` in its stored dtype. The whole tensor must have the given shape."""
        raise NotImplementedError

    def read_side_file(self, file: str, name: str) -> Tensor | None:
        """Return a tensor from a file next to the weights, or None if this checkpoint reads no files."""

    def expect_layer(self, layer: str, shape: tuple[int, int]) -> None:
        """Called before a linear layer is read, so that a dry run can work out its tensors."""

    def skip(self, prefix: str) -> None:
        """Mark a tensor, or all tensors under a prefix, as not needed by this rank."""

    def finish(self) -> None:
        """Reject a checkpoint that has tensors which the model neither read nor skipped."""


@dataclass(frozen=True)
class Weights:
    """A place in a checkpoint, with what a layer needs to build itself. `weights / "mlp"` goes deeper."""

    checkpoint: Checkpoint
    device: Device
    parallel: Parallel
    quantization: str | None = None  # to apply to float weights
    name: str = ""

    def __truediv__(self, child: str | int) -> Weights:
        return replace(self, name=f"{self.name}.{child}" if self.name else str(child))

    @property
    def unquantized(self) -> Weights:
        """The same place, for a layer that must not be quantised at load."""
        return replace(self, quantization=None)

    @property
    def info(self) -> TensorInfo | None:
        """The shape and dtype of the tensor with this name, or None if the checkpoint lacks it."""
        return self.checkpoint.tensors.get(self.name)

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.info.shape if self.info else None

    def has(self, child: str) -> bool:
        return (self / child).info is not None

    def read(self, shape: Sequence[int], *index: Index) -> Tensor:
        """Return `tensor[index]` in its stored dtype. The whole tensor must have the given shape."""
        return self.checkpoint.read(self.name, shape, index)

    def load(self, shape: Sequence[int], *index: Index, dtype: torch.dtype | None = None) -> Tensor:
        """Like `read`, but put the result on the device, by default in the activations' dtype."""
        return self.device.place(self.read(shape, *index), dtype or self.device.dtype)

    def skip(self) -> None:
        self.checkpoint.skip(self.name)

    def skip_each(self, *children: str) -> None:
        for child in children:
            (self / child).skip()

    def check_is_float(self, layer: str) -> None:
        """Reject an integer or FP8 tensor that no format handles."""
        info = self.info
        if info is None or info.is_float:  # reading a missing tensor gives the better message
            return
        if info.is_fp8:
            refuse_layer(
                layer, "is quantised as FP8, but config.json has no quantization_config that says so"
            )
        refuse_scheme(layer, f"{info.dtype}, with no entry in a quant_model_description.json")


class Shard(NamedTuple):
    """The rows and columns of one stored linear layer that this rank holds."""

    weights: Weights
    shape: tuple[int, int]  # the whole layer's [N, K]: outputs, inputs
    rows: slice = slice(None)
    columns: slice = slice(None)
    needs_bias: bool = False  # otherwise it has one if the checkpoint does

    @property
    def adds_bias(self) -> bool:
        """Whether this shard adds the bias. If a layer is sharded by inputs, only the first shard does."""
        return not self.columns.start

    def with_bounds(self) -> Shard:
        """Return the same shard, with an explicit start and stop in each slice."""
        n, k = self.shape
        return self._replace(rows=slice(*self.rows.indices(n)), columns=slice(*self.columns.indices(k)))


class Format:
    """How one tool stores linear layers. To add one, write a subclass and list it in `matrices.FORMATS`."""

    name: str
    gives_floats = False  # whether its matrices are read as floats, which can be quantised at load
    file_stems: tuple[str, ...] = ()  # of its weight files, where that is not "model"

    # Tensors to ignore: a derived table, and scales for a quantised KV cache (ours is not quantised).
    unused_suffixes: tuple[str, ...] = (".inv_freq", ".q_scale", ".k_scale", ".v_scale", ".kv_scale")
    # Tensors to reject: they need a transformation of a layer's inputs that no operator here does.
    run_time_suffixes: tuple[str, ...] = (".weight_g_idx",)

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        """Return the format, if the JSON files in the model's folder declare it."""

    def stores(self, layer: Weights) -> bool:
        """Return whether this layer is in the format. Any other layer is read as plain floats."""
        info = (layer / "weight").info
        return info is None or not info.is_float

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        """Read a shard whose slices have explicit bounds. `read_matrix` adds the bias, except for STATIC."""
        raise NotImplementedError

    def read_stacked(self, shard: Shard, num_experts: int, id: int) -> Tensor:
        """Read one expert's shard as floats, from `shard.weights`: a tensor that holds all the experts."""
        stored = shard.weights
        stored.check_is_float(stored.name)
        return stored.read((num_experts, *shard.shape), id, shard.rows, shard.columns)

    def read_rotation(self, checkpoint: Checkpoint) -> Tensor | None:
        """Return Q, if the tool has turned the model's hidden states x into x @ Q."""
        return None

    # A dry run has only the JSON files. These three methods tell it what the weight files would hold.

    def declared_scheme(self, layer: str) -> str:
        """Return a layer's scheme, or FLOAT if unquantised.

        Layers of one scheme and shape are stored alike.
        """
        return FLOAT

    def expected_tensors(self, layer: str, shape: tuple[int, int]) -> dict[str, TensorInfo]:
        """Return a quantised layer's tensors, by their names within it. Plain [N] floats may be left out."""
        return {}

    def declared_floats(self) -> list[str]:
        """Return the full names of the float tensors that are known to exist."""
        return []
