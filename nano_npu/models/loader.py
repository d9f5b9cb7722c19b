"""Builds the model and its draft head from their checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from tqdm.auto import tqdm

from nano_npu.attention import CachedLayer
from nano_npu.checkpoint import Checkpoint, Weights
from nano_npu.checkpoint.adapter import AdaptedCheckpoint
from nano_npu.checkpoint.files import DummyCheckpoint, SafetensorsCheckpoint
from nano_npu.checkpoint.matrices import check_quantization
from nano_npu.config import EngineConfig
from nano_npu.device import Device, DeviceOptions
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig
from nano_npu.models import find_family
from nano_npu.models.base import DraftHead, Model
from nano_npu.models.draft_heads import make_head, read_head_config
from nano_npu.quant import FLOAT, Matrix, make_linear


@dataclass(frozen=True)
class LoadedModel:
    """One rank's shard of the model, on its device."""

    model: Model
    draft_head: DraftHead | None
    device: Device
    parallel: Parallel

    @property
    def layers(self) -> list[CachedLayer]:
        return [layer.mixer.core for layer in self.model.layers]

    @property
    def draft_layers(self) -> list[CachedLayer]:
        return list(self.draft_head.cached_layers) if self.draft_head else []

    @property
    def outline(self) -> object:
        """What the rest of the engine was sized for, so that new weights must keep it."""
        sizes = attrgetter("vocab_size", "hidden_size", "num_attention_heads", "num_experts", "context_len")
        caches = [(layer.token_shapes, layer.state_shapes) for layer in self.layers]
        return sizes(self.model.config), caches, not self.model.vision


def load(
    config: EngineConfig,
    model_config: ModelConfig,
    device: Device,
    parallel: Parallel,
    stand_in: Callable[[ModelConfig], Checkpoint] | None = None,
) -> LoadedModel:
    """Load this rank's shard of the model. For a dry run, `stand_in` opens a checkpoint without its files."""
    speculative = config.speculative_config
    shapes_only = device.where.type == "meta"
    show_progress = parallel.world.rank == 0 and not shapes_only and config.load_format != "dummy"

    @contextmanager
    def open_weights(source: ModelConfig, quantization: str | None, adapter: str | None) -> Iterator[Weights]:
        checkpoint: Checkpoint
        with tqdm(desc="Loading weights", unit="tensor", disable=not show_progress) as progress:
            if config.load_format == "dummy":
                checkpoint = DummyCheckpoint(device)
            elif stand_in:
                checkpoint = stand_in(source)
            elif adapter:
                checkpoint = AdaptedCheckpoint(source, progress, Path(adapter), device.converted_dtype)
            else:
                checkpoint = SafetensorsCheckpoint(source, progress)
            checkpoint.shapes_only = shapes_only
            check_quantization(quantization, checkpoint.format)
            yield Weights(checkpoint, device, parallel, quantization)
            checkpoint.finish()

    family = find_family(model_config)
    family.check_context(model_config, config.max_model_len or model_config.context_len)
    draft_head: DraftHead | None = None
    # Read this first, so that a wrong head is rejected before the model's weights are loaded.
    head_config = read_head_config(speculative) if speculative and speculative.model else None
    with open_weights(model_config, config.quantization, config.adapter) as weights:
        model = family(weights, model_config)
        if speculative and speculative.method == "mtp":  # its layer is in the model's checkpoint
            draft_head = model.make_mtp(weights)

    if speculative and head_config:  # a head with a folder of its own
        unrotate = _undo_rotation(weights.checkpoint, device)
        with open_weights(head_config, None, None) as head_weights:
            draft_head = make_head(speculative, head_weights, head_config, model, unrotate)
    return LoadedModel(model, draft_head, device, parallel)


def check_replacement(config: EngineConfig, model_config: ModelConfig, loaded: LoadedModel) -> None:
    """Reject weights that cannot replace `loaded`, by building a model that has only their shapes."""
    device = Device(DeviceOptions(), torch.device("cpu"))
    device.where = torch.device("meta")  # set afterwards, because the constructor needs a real device
    with _WithoutValues():
        replacement = load(config, model_config, device, loaded.parallel)
    if replacement.outline != loaded.outline:
        raise ValueError(
            f"{model_config.folder} holds another model: its layers, heads, experts, vocabulary, context or "
            "vision tower differ from those of the running one; make a new LLM for it"
        )


class _WithoutValues(TorchFunctionMode):
    """Answers the few questions that loading asks about values: a scale is one, and an offset is absent."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answers = {Tensor.__float__: 1.0, Tensor.__bool__: False}
        if function in answers and args[0].is_meta:
            return answers[function]
        return function(*args, **kwargs or {})


def _undo_rotation(checkpoint: Checkpoint, device: Device) -> Callable[[Tensor], Tensor]:
    """Return a function that undoes a quantiser's rotation of the hidden states.

    A quantiser may turn a model's hidden states x into x @ Q, but a separate draft head was trained on x.
    """
    rotation = checkpoint.format.read_rotation(checkpoint)
    if rotation is None:
        return lambda x: x
    # A linear layer multiplies by the transpose of its matrix, which for a rotation is the inverse.
    return make_linear(Matrix("the rotation of the hidden states", FLOAT, rotation.float()), device)
