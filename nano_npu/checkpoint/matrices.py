"""From a stored linear layer to a `Matrix`: the table of formats, and the format of plain float weights."""

from copy import copy
from typing import Any

from torch import Tensor

from nano_npu.checkpoint.base import Format, Shard
from nano_npu.checkpoint.compressed_tensors import CompressedTensors
from nano_npu.checkpoint.fp8 import Fp8
from nano_npu.checkpoint.gptq import Awq, Gptq
from nano_npu.checkpoint.modelslim import ModelSlim
from nano_npu.model_config import ModelConfig, read_json_if_present
from nano_npu.quant import FLOAT, SCHEMES_AT_LOAD, STATIC, Matrix, quantize, refuse_scheme


class PlainFloat(Format):
    """Float weights, as transformers saves them: `weight` [N, K], in 16 or 32 bits.

    A quantised checkpoint also keeps some of its layers in this form.
    """

    name = "float"
    gives_floats = True

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        stored = shard.weights / "weight"
        stored.check_is_float(shard.weights.name)
        return Matrix(shard.weights.name, FLOAT, stored.read(shard.shape, shard.rows, shard.columns))


class UnsupportedFormat(Format):
    """A `quantization_config` that no format reads. It is rejected by name, at its first quantised layer."""

    def __init__(self, settings: dict[str, Any]) -> None:
        keys = ("quant_method", "format", "packing_format", "quant_algo")
        self.name = " ".join(str(settings[key]) for key in keys if key in settings)

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        settings = config.get("quantization_config")
        return cls(settings) if settings else None

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        refuse_scheme(shard.weights.name, self.name)

    def declared_scheme(self, layer: str) -> str:
        return FLOAT if layer == "lm_head" else self.name


# A folder's format is the first of these that it declares, or plain floats if it declares none.
FORMATS: tuple[type[Format], ...] = (
    ModelSlim,
    Fp8,
    Awq,
    Gptq,
    CompressedTensors,
    UnsupportedFormat,  # any other quantization_config, so it stays last
)


# The files beside config.json in which tools keep their settings, each with the method that it implies.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
    "hf_quant_config.json": "modelopt",
}
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "method": "quant_method"}


def _read_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the quantiser's settings, from wherever it wrote them. Those in config.json win."""
    settings = config.get("quantization_config") or config.get("compression_config", {})
    if not isinstance(settings, dict):
        raise ValueError("quantization_config in config.json or hf_overrides must be a JSON object")
    for file, method in _SETTINGS_FILES.items():
        if saved := read_json_if_present(config.folder / file):
            saved = {
                _SYNONYMS.get(key, key): value for key, value in saved.get("quantization", saved).items()
            }
            settings = {"quant_method": method} | saved | settings
    return settings


def find_format(config: ModelConfig) -> Format:
    config = copy(config)  # so that each format finds all the settings in one place
    config.values = config.values | {"quantization_config": _read_settings(config)}
    for candidate in FORMATS:
        if format := candidate.detect(config):
            return format
    return PlainFloat()


def check_quantization(option: str | None, format: Format) -> None:
    """Reject a `quantization` option that does not match the weights."""
    if option == ModelSlim.name and not isinstance(format, ModelSlim):
        raise ValueError(
            "quantization='modelslim' needs a quant_model_description.json and the weights that it "
            "describes; for float or dummy weights, use w8a8 or w8a16"
        )
    if option in SCHEMES_AT_LOAD and not format.gives_floats:
        raise ValueError(
            f"quantization={option!r} is for float weights, and these are quantised; leave it unset"
        )


def read_matrix(shard: Shard, static_inputs: bool = True) -> Matrix:
    """Read a shard in any format.

    Without `static_inputs`, a STATIC layer is read as DYNAMIC, whose weights are the same.
    """
    shard = shard.with_bounds()
    layer = shard.weights
    layer.checkpoint.expect_layer(layer.name, shard.shape)
    format = layer.checkpoint.format
    if not format.stores(layer):
        format = PlainFloat()
    matrix = format.read(shard, static_inputs)

    if shard.needs_bias or layer.has("bias"):
        bias = (layer / "bias").read(shard.shape[:1], shard.rows)
        if shard.adds_bias and matrix.scheme != STATIC:  # STATIC's integer bias already includes it
            matrix.bias = bias
    return quantize(matrix, layer.quantization, layer.device)


def read_float(shard: Shard) -> Tensor:
    """Read a shard as floats [N, K], for a use that no quantised operator supports."""
    matrix = read_matrix(shard._replace(weights=shard.weights.unquantized), static_inputs=False)
    matrix.check_unbiased()
    return matrix.dequantize()
