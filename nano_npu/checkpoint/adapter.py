"""A LoRA adapter, as PEFT saves it. It is merged into each matrix as that matrix is read.

A layer with the weight W [N, K] gets two thin matrices, A [r, K] and B [N, r], and becomes W + scale * B @ A.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from nano_npu.checkpoint.base import Index
from nano_npu.checkpoint.files import SafetensorsCheckpoint
from nano_npu.checkpoint.matrices import PlainFloat
from nano_npu.config import check_number
from nano_npu.model_config import ModelConfig, read_json

# The settings that are honoured here, or that the adapter's tensors already show, or that only training uses.
# Any other setting must be off, since PEFT keeps gaining variants that are not a sum of matrices.
_MERGEABLE = re.compile(
    "peft_type=LORA"
    # The other initialisations, such as PiSSA and LoftQ, also change the base weights before training.
    "|init_lora_weights=(True|gaussian|eva|orthogonal|mica|nora)"
    "|(r|lora_alpha|(rank|alpha)_pattern|use_rslora|use_dora"
    "|(target|exclude)_modules|layers_to_transform|layers_pattern|modules_to_save|bias|ensure_weight_tying"
    "|lora_dropout|fan_in_fan_out|megatron_core|qalora_group_size|(eva|loftq|velora|runtime)_config"
    "|base_model_name_or_path|revision|task_type|inference_mode|auto_mapping|peft_version)=.*"
)

_TIED = re.compile("embed_tokens|lm_head")


class AdaptedCheckpoint(SafetensorsCheckpoint):
    """The base weights and an adapter's tensors, as one checkpoint.

    So `finish` rejects any tensor of the adapter that was not merged. A whole tensor in the adapter, such as
    a bias or one of `modules_to_save`, replaces that of the base.
    """

    def __init__(self, config: ModelConfig, progress: tqdm, folder: Path, dtype: torch.dtype) -> None:
        super().__init__(config, progress)
        self.dtype = dtype  # of the merged matrices
        self.settings = read_json(folder / "adapter_config.json")
        path = folder / "adapter_model.safetensors"
        keys = self._open(path).keys()
        obstacles = [
            f"its {name}={value}"
            for name, value in self.settings.items()
            if value and not _MERGEABLE.fullmatch(f"{name}={value}")
        ]
        if not isinstance(self.format, PlainFloat):
            obstacles.append(f"the quantised base weights ({self.format.name})")
        if not keys:
            obstacles.append("its empty file of weights")
        if obstacles:
            raise ValueError(
                f"the adapter in {folder} cannot be merged exactly, because of {obstacles[0]}; merge it into "
                "float weights with PEFT's merge_and_unload, and load the result"
            )

        # PEFT adapts a tied embedding and head separately, so each needs its own name for the shared table.
        if config.get("tie_word_embeddings") and any(map(_TIED.search, keys)):
            table = min(filter(_TIED.search, self.places), key=len)
            for name in {"model.embed_tokens.weight", "lm_head.weight"} - self.places.keys():
                self._add(name, *self.places[table])
        for key in keys:
            name = key.removeprefix("base_model.model.").replace(".base_layer", "")
            self._add(name, path, key)
            self.unread.add(name)

    def read(self, name: str, shape: Sequence[int], index: Sequence[Index]) -> Tensor:
        layer = name.removesuffix("weight")
        is_embedding = layer + "lora_embedding_A" in self.tensors
        if len(shape) != 2 or not (is_embedding or layer + "lora_A.weight" in self.tensors):
            return super().read(name, shape, index)

        def read(role: str, shape: Sequence[int], *index: Index) -> Tensor:
            return SafetensorsCheckpoint.read(self, layer + role, shape, index).float()

        n, k = shape
        rows, columns, *_ = *index, slice(None), slice(None)
        rank = self._setting("r", "rank_pattern", layer)
        if is_embedding:  # its table is the transpose of B @ A
            change = read("lora_embedding_A", [rank, n]).T[rows] @ read("lora_embedding_B", [k, rank]).T
        else:
            change = read("lora_B.weight", [n, rank], rows) @ read("lora_A.weight", [rank, k])
        alpha = self._setting("lora_alpha", "alpha_pattern", layer)
        change *= alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)

        weight = change.add_(read("weight", shape, rows))
        if self.settings.get("use_dora") and not is_embedding:  # DoRA learns the length of each whole row
            weight *= (read("lora_magnitude_vector", [n], rows) / weight.norm(dim=1))[:, None]
        return weight[:, columns].to(self.dtype)

    def _setting(self, name: str, patterns: str, layer: str) -> Any:
        """Return a layer's rank or alpha. As in PEFT, the first pattern that ends the layer's name wins."""
        value = self.settings.get(name, 8)  # PEFT's default for both
        for pattern, own_value in (self.settings.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer.rstrip(".")):
                value = own_value
                break
        check_number(f"{name} in adapter_config.json", value, 0)
        return value
