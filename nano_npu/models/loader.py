"""Builds the model and its draft head from their checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nano_npu.attention import CachedLayer
from nano_npu.checkpoint.files import Checkpoint, SafetensorsCheckpoint, Weights
from nano_npu.config import EngineConfig
from nano_npu.device import Device
from nano_npu.device.parallel import Parallel
from nano_npu.model_config import ModelConfig, find_folder
from nano_npu.models import DraftHead, Eagle3, Model, find_family
from nano_npu.quant import FLOAT, Linear, Matrix, make_linear


@dataclass(frozen=True)
class LoadedModel:
    """One rank's part of the model, on its device."""

    model: Model
    draft_head: DraftHead | None
    device: Device
    parallel: Parallel

    @property
    def layers(self) -> list[CachedLayer]:
        return [layer.mixer.core for layer in self.model.layers]

    @property
    def draft_layers(self) -> list[CachedLayer]:
        return [self.draft_head.layer.mixer.core] if self.draft_head else []


def load(
    config: EngineConfig,
    model_config: ModelConfig,
    device: Device,
    parallel: Parallel,
    stand_in: Callable[[ModelConfig, Device], Checkpoint] | None = None,
) -> LoadedModel:
    """`stand_in` opens a checkpoint in place of its files, for a dry run."""
    is_dummy, speculative = config.load_format == "dummy", config.speculative_config
    reads_files = not stand_in and not is_dummy

    @contextmanager
    def opened(source: ModelConfig, quantization: str | None) -> Iterator[Weights]:
        if is_dummy:
            checkpoint = Checkpoint(device)
        elif stand_in:
            checkpoint = stand_in(source, device)
        else:
            checkpoint = SafetensorsCheckpoint(source, device, parallel.world.rank == 0)
        _check_quantization(quantization, checkpoint)
        yield Weights(checkpoint, device, parallel, quantization)
        checkpoint.finish()

    family = find_family(model_config)
    with opened(model_config, config.quantization) as weights:
        model = family(weights, model_config)
        head = model.make_mtp(weights) if speculative and speculative.method == "mtp" else None
    if speculative and speculative.model:
        head_config = ModelConfig(find_folder(str(speculative.model), weights=reads_files))
        unrotate = _undo_rotation(weights.checkpoint, model_config, device)
        with opened(head_config, None) as weights:
            head = Eagle3(weights, head_config, model, unrotate)
    return LoadedModel(model, head, device, parallel)


def _undo_rotation(checkpoint: Checkpoint, config: ModelConfig, device: Device) -> Linear:
    """QuaRot turns a model's hidden states x into x @ Q, and a separate head was trained on x."""
    rotations = (checkpoint.description.get("optional") or {}).get("quarot")
    if not rotations or not isinstance(checkpoint, SafetensorsCheckpoint):
        return lambda x: x
    file = checkpoint.open(config.folder / rotations["rotation_map"]["global_rotation"])
    return make_linear(Matrix("global_rotation", FLOAT, file.get_tensor("global_rotation").float()), device)


def _check_quantization(asked: str | None, checkpoint: Checkpoint) -> None:
    if asked == "modelslim" and not checkpoint.description:
        raise ValueError(
            "quantization='modelslim' needs a quant_model_description.json and the weights that it "
            "describes; for float or dummy weights, use w8a8 or w8a16"
        )
    if asked in ("w8a8", "w8a16") and (checkpoint.description or checkpoint.quantization_config):
        raise ValueError(
            f"quantization={asked!r} is for float weights, and these are quantised; leave it unset"
        )
    if "quarot" in (checkpoint.description.get("metadata") or {}):
        raise ValueError("this checkpoint needs QuaRot's online rotations; quantise it with offline ones")
