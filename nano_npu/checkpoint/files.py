"""Where weights come from: safetensors files, or random numbers. Layers pull what they need by name."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm.auto import tqdm

from nano_npu.device import Device
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig, read_json

Index = int | slice

# Stored by some writers, and of no use: a derived table, ModelSlim's second copy of each norm, and
# scales for a quantised cache or attention, which ours are not.
_UNUSED = re.compile(r"\.(inv_freq|module\.(weight|bias)|(kv_cache_|fa3?_[qkv]\.)(scale|offset)|[kv]_scale)$")
_RUN_TIME_WORK = re.compile(r"\.(heads_rotation|kronecker_rotation_[mn]|clip_ratio|mul_scale|weight_g_idx)$")


def read_description(folder: Path) -> dict[str, Any]:
    return next(map(read_json, sorted(folder.glob("quant_model_description*.json"))), {})


class Checkpoint:
    """Random weights of whatever shape is asked for, made on the device. It holds no optional tensor."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors spells them
        self.description: dict[str, Any] = {}  # ModelSlim's: the type of each tensor
        self.quantization_config: dict[str, Any] = {}

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        part = torch.empty(shape, device="meta")[tuple(index)]
        bound = (3 / shape[-1]) ** 0.5
        centre = float(len(shape) == 1 and name.endswith(".weight"))  # a norm
        # Seeded by name, so that ranks agree on what they replicate.
        generator = self.device.seeded(zlib.crc32(name.encode()))
        values = torch.empty(
            part.shape, dtype=self.device.weight_dtype or torch.bfloat16, device=self.device.where
        )
        return values.uniform_(centre - bound, centre + bound, generator=generator)

    def skip(self, prefix: str) -> None:
        """Account for a tensor, or all under a prefix, that this rank has no use for."""

    def finish(self) -> None:
        """Refuse a checkpoint that holds more than the model took."""


class SafetensorsCheckpoint(Checkpoint):
    """A folder of safetensors files. A rank reads only the slices that it asks for."""

    _REMAP_BYTES = 2**25

    def __init__(self, config: ModelConfig, device: Device, show_progress: bool) -> None:
        super().__init__(device)
        self.folder, self.description = config.folder, read_description(config.folder)
        self.quantization_config = config.get("quantization_config", {})
        self.paths: dict[str, Path] = {}
        self.open_files: dict[Path, Any] = {}
        self.mapped_bytes = 0
        self._find_tensors()
        for name in filter(_RUN_TIME_WORK.search, self.paths):
            raise ValueError(
                f"the tensor {name} asks to rotate, clip, scale or reorder inputs at run time, which this "
                "engine does not do; quantise the model again with methods that fold into the weights"
            )
        self.unread = {name for name in self.paths if not _UNUSED.search(name)}
        self.skipped: set[str] = set()
        self.progress = tqdm(
            desc="Loading weights", total=len(self.unread), unit="tensor", disable=not show_progress
        )

    def _find_tensors(self) -> None:
        paths, listed = self._find_files()
        for path in paths:
            file = self.open(path)
            for name in file.keys():  # noqa: SIM118
                if name in self.paths and name not in listed:
                    raise ValueError(f"both {self.paths[name]} and {path} hold {name}; remove the stale file")
                if name not in self.paths or listed[name] == path.name:
                    stored = file.get_slice(name)
                    self.paths[name], self.shapes[name] = path, tuple(stored.get_shape())
                    self.dtypes[name] = stored.get_dtype()

    def _find_files(self) -> tuple[list[Path], dict[str, str]]:
        """The files, and what their index says: the file of each tensor."""
        for stem in ["quant_model_weight*"] * bool(self.description) + ["model", "[!.]*"]:
            for index in sorted(self.folder.glob(f"{stem}.safetensors.index.json")):
                listed = read_json(index).get("weight_map")
                if not (listed and isinstance(listed, dict) and set(map(type, listed.values())) == {str}):
                    raise ValueError(f"{index} has no weight_map from tensors to files; download it again")
                return [self.folder / name for name in sorted(set(listed.values()))], listed
            if paths := sorted(self.folder.glob(f"{stem}.safetensors")):
                return paths, {}
        raise ValueError(
            f"{self.folder} has no .safetensors weights; download them, convert other formats with "
            "transformers' save_pretrained, or use load_format='dummy'"
        )

    def open(self, path: Path) -> Any:
        if path not in self.open_files:
            if not path.is_file():
                raise ValueError(f"the weight shard {path} is missing; download it again")
            try:
                self.open_files[path] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is truncated or corrupt ({error}); download it again") from None
        return self.open_files[path]

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        if name not in self.shapes:
            raise ValueError(f"the tensor {name} is missing from {self.folder}; download the model again")
        if self.shapes[name] != tuple(shape):
            raise ValueError(
                f"the tensor {name} is {list(self.shapes[name])}, but config.json implies {list(shape)}; "
                "use the config that came with these weights"
            )
        if self.mapped_bytes > self._REMAP_BYTES:  # pages of an open file stay in memory once read
            self.open_files, self.mapped_bytes = {}, 0
        tensor = self.open(self.paths[name]).get_slice(name)[(*index, ...)].clone()
        self.mapped_bytes += tensor.nbytes
        self.progress.update(name in self.unread)
        self.unread.discard(name)
        return tensor

    def skip(self, prefix: str) -> None:
        self.skipped.add(prefix)

    def finish(self) -> None:
        self.progress.update(len(self.unread))
        self.progress.close()
        for name in sorted(self.unread):
            words = name.split(".")
            if not any(".".join(words[:end]) in self.skipped for end in range(1, len(words) + 1)):
                raise ValueError(
                    f"{self.paths[name]} holds an unexpected tensor, {name}. Ignoring it could give wrong "
                    "answers; check that config.json belongs to these weights"
                )


@dataclass(frozen=True)
class Weights:
    """A place in a checkpoint, with what a layer needs to build itself. `weights / "mlp"` goes deeper."""

    checkpoint: Checkpoint
    device: Device
    parallel: Parallel
    quantization: str | None = None  # to apply to float weights
    name: str = ""

    def __truediv__(self, child: str | int) -> "Weights":
        return replace(self, name=f"{self.name}.{child}" if self.name else str(child))

    @property
    def unquantized(self) -> "Weights":
        return replace(self, quantization=None)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the tensor of this name, if the checkpoint holds one."""
        return self.checkpoint.shapes.get(self.name)

    def has(self, child: str) -> bool:
        return (self / child).shape is not None

    def read(self, shape: Sequence[int], *index: Index) -> Tensor:
        """Part of a tensor of the given shape, as it is stored."""
        return self.checkpoint.read(self.name, shape, index)

    def load(self, shape: Sequence[int], *index: Index, dtype: torch.dtype | None = None) -> Tensor:
        """The same on the device, by default in the activations' dtype."""
        return self.device.place(self.read(shape, *index), dtype or self.device.dtype)

    def skip(self) -> None:
        self.checkpoint.skip(self.name)


class Shard(NamedTuple):
    """One rank's share of one stored layer."""

    weights: Weights
    shape: tuple[int, int]  # the whole layer's [N, K]
    rows: slice = slice(None)
    columns: slice = slice(None)
    needs_bias: bool = False  # otherwise it has one if the checkpoint does
