"""The sources of tensors: a folder of safetensors files, or random values for `load_format="dummy"`."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from nano_npu.checkpoint.base import Checkpoint, Index, TensorInfo
from nano_npu.checkpoint.matrices import PlainFloat, find_format
from nano_npu.device import Device
from nano_npu.model_config import ModelConfig, read_json, refuse_lfs_pointer
from nano_npu.quant import refuse_layer

logger = logging.getLogger(__name__)

# The pages of an open file stay in memory once read, so the files are closed after this many bytes.
_MAX_MAPPED_BYTES = 2**25

_QUANTISED_ROLES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")


class SafetensorsCheckpoint(Checkpoint):
    """Reads safetensors files. A rank reads only its own slices. Every tensor must be read or skipped."""

    def __init__(self, config: ModelConfig, progress: tqdm) -> None:
        super().__init__(find_format(config))
        self.folder = config.folder
        self.places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name in that file
        self.open_files: dict[Path, Any] = {}
        self.mapped_bytes = 0
        self._find_tensors()

        self.unread = {name for name in self.places if not name.endswith(self.format.unused_suffixes)}
        self.skipped: set[str] = set()
        self.progress = progress
        progress.reset(total=len(self.unread))

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        layer = name.removesuffix(".weight")
        if layer.endswith("embed_tokens") and any(layer + role in self.tensors for role in _QUANTISED_ROLES):
            refuse_layer(layer, "is a quantised embedding, which no operator looks up")
        if name not in self.tensors:
            raise ValueError(
                f"the tensor {name} is missing from {self.folder}; check that config.json belongs to these "
                "weights, and that all their files are there"
            )
        if self.mapped_bytes > _MAX_MAPPED_BYTES:
            self.open_files = {}
            self.mapped_bytes = 0
        path, key = self.places[name]
        stored = self._open(path).get_slice(key)
        if stored.get_shape() != list(shape):
            raise ValueError(
                f"the tensor {name} is {stored.get_shape()}, but config.json implies {list(shape)}; "
                "use the config that came with these weights"
            )
        view = stored[(*index, ...)]
        tensor = view.to("meta") if self.shapes_only else _copy(view)  # a view would keep the file mapped
        self.mapped_bytes += tensor.nbytes
        if name in self.unread:
            self.unread.remove(name)
            self.progress.update()
        return tensor

    def read_side_file(self, file: str, name: str) -> Tensor:
        return self._open(self.folder / file).get_tensor(name)

    def skip(self, prefix: str) -> None:
        self.skipped.add(prefix)

    def finish(self) -> None:
        self.progress.update(len(self.unread))
        for name in sorted(self.unread):
            if not self._is_skipped(name):
                path, key = self.places[name]
                raise ValueError(
                    f"{path} holds an unexpected tensor, {key}. Ignoring it could give wrong "
                    "answers; check that config.json belongs to these weights"
                )

    def _is_skipped(self, name: str) -> bool:
        while name and name not in self.skipped:  # try each shorter prefix
            name, _, _ = name.rpartition(".")
        return bool(name)

    def _find_tensors(self) -> None:
        paths, weight_map = self._find_files()
        for path in paths:
            for name in self._open(path).keys():  # noqa: SIM118
                if name.endswith(self.format.run_time_suffixes):
                    raise ValueError(
                        f"the tensor {name} asks to rotate, clip, scale or reorder inputs at run time, which "
                        "this engine does not do; quantise the model again with methods that fold into the "
                        "weights"
                    )
                # Where two files hold a tensor, only the index can say which is right.
                if name in self.places and name not in weight_map:
                    raise ValueError(
                        f"both {self.places[name][0]} and {path} hold {name}; remove the stale file"
                    )
                if name not in self.places or self.folder / weight_map[name] == path:
                    self._add(name, path, name)
            self.open_files = {}  # there may be a file for each tensor

    def _add(self, name: str, path: Path, key: str) -> None:
        stored = self._open(path).get_slice(key)
        self.places[name] = path, key
        self.tensors[name] = TensorInfo(tuple(stored.get_shape()), stored.get_dtype())

    def _find_files(self) -> tuple[list[Path], dict[str, str]]:
        """Return the files, and their index's map from tensors to file names (empty without an index)."""
        for stem in (*self.format.file_stems, "model", "[!.]*"):  # last, any file that is not hidden
            if indexes := sorted(self.folder.glob(f"{stem}.safetensors.index.json")):
                return self._follow_index(indexes[0])
            if paths := sorted(self.folder.glob(f"{stem}.safetensors")):
                return paths, {}
        raise ValueError(
            f"{self.folder} has no .safetensors weights; download them, convert other formats with "
            "transformers' save_pretrained, or use load_format='dummy'"
        )

    def _follow_index(self, index: Path) -> tuple[list[Path], dict[str, str]]:
        """Return the files that an index lists.

        It may be stale: saving into a folder again can leave it behind.
        """
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
            raise ValueError(f"{index} has no weight_map from tensors to files; correct it or remove it")
        shards = [self.folder / name for name in sorted(set(weight_map.values()))]
        whole = index.with_name(index.name.removesuffix(".index.json"))
        if whole.exists() and whole not in shards:  # transformers too prefers the single file
            logger.warning("reading %s, and not the shards that %s lists", whole, index.name)
            return [whole], {}
        others = sorted(self.folder.glob(f"{whole.stem}-*.safetensors"))
        if others and not any(shard.exists() for shard in shards):
            raise ValueError(
                f"{index} lists other shards than those here, such as {others[0].name}; remove it"
            )
        return shards, weight_map

    def _open(self, path: Path) -> Any:
        if path not in self.open_files:
            if not path.is_file():
                raise ValueError(f"the weight shard {path} is missing; download it again, as safetensors")
            try:
                refuse_lfs_pointer(path)
                self.open_files[path] = safe_open(path, "pt")
            except OSError as error:
                raise ValueError(f"cannot read {path} ({error})") from None
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or corrupt ({error}); download it again") from None
        return self.open_files[path]


def save_pairs(pairs: Any, folder: Path) -> None:
    """Write pairs of a name and a tensor, or a dict of them, as a checkpoint.

    Each tensor gets its own file, so the host holds one at a time.
    """
    try:
        for number, (name, tensor) in enumerate(pairs.items() if isinstance(pairs, Mapping) else pairs):
            save_file({name: tensor.detach().contiguous()}, folder / f"{number}.safetensors")
    except (TypeError, AttributeError, ValueError) as error:
        raise ValueError(
            f"the weights must be a folder, or pairs of a name and a tensor ({error})"
        ) from error


def _copy(tensor: Tensor) -> Tensor:
    """Like `clone`, but several times faster for a large tensor, because numpy requests huge pages."""
    if tensor.numel() == 0:  # torch cannot view an empty array as another dtype
        return tensor.clone()
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class DummyCheckpoint(Checkpoint):
    """Random floats of any requested shape, so that a model runs from its config.json alone.

    They are made on the device. This checkpoint has no optional tensors.
    """

    def __init__(self, device: Device) -> None:
        super().__init__(PlainFloat())
        self.device = device

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        wanted_shape = torch.empty(shape, device="meta")[tuple(index)].shape
        dtype = self.device.weight_dtype or torch.bfloat16
        values = torch.empty(wanted_shape, dtype=dtype, device=self.device.where)

        is_norm = len(shape) == 1 and name.endswith(".weight")
        centre = 1.0 if is_norm else 0.0
        bound = (3 / shape[-1]) ** 0.5  # so that a matmul keeps the variance of its input
        # Seeded by name, so that ranks agree on what they replicate.
        generator = self.device.seeded(zlib.crc32(name.encode()))
        return values.uniform_(centre - bound, centre + bound, generator=generator)
