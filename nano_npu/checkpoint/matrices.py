"""From a stored linear layer to a `Matrix`, whichever tool wrote it."""

from torch import Tensor

from nano_npu.checkpoint.awq import Awq
from nano_npu.checkpoint.base import Format, Shard, Weights
from nano_npu.checkpoint.compressed_tensors import CompressedTensors
from nano_npu.checkpoint.fp8 import Fp8
from nano_npu.checkpoint.gptq import Gptq
from nano_npu.checkpoint.modelslim import ModelSlim
from nano_npu.checkpoint.plain import PlainFloat
from nano_npu.checkpoint.unsupported import UnsupportedFormat
from nano_npu.model_config import ModelConfig
from nano_npu.quant import DYNAMIC, FLOAT, STATIC, W8A16, Matrix, quantize

# A folder's format is the first that it announces, and plain floats if it announces none.
FORMATS: tuple[type[Format], ...] = (
    ModelSlim,
    Fp8,
    Awq,
    Gptq,
    CompressedTensors,
    UnsupportedFormat,  # any other quantization_config, so it stays last
)

# The values of the `quantization` option that quantise float weights as they load.
SCHEMES_AT_LOAD = {"w8a8": DYNAMIC, "w8a16": W8A16}


def find_format(config: ModelConfig) -> Format:
    if not isinstance(config.get("quantization_config", {}), dict):
        raise ValueError("quantization_config in config.json or hf_overrides must be a JSON object")
    for candidate in FORMATS:
        if format := candidate.detect(config):
            return format
    return PlainFloat()


def check_quantization(option: str | None, format: Format) -> None:
    """Refuse a `quantization` option that does not fit the weights."""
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
    """Without `static_inputs`, a STATIC layer is read as a DYNAMIC one, whose weights are the same."""
    shard = shard.with_bounds()
    layer = shard.weights
    layer.checkpoint.expect_layer(layer.name, shard.shape)
    format = layer.checkpoint.format
    if not format.stores(layer):
        format = PlainFloat()
    matrix = format.read(shard, static_inputs)

    if shard.needs_bias or layer.has("bias"):
        bias = (layer / "bias").read(shard.shape[:1], shard.rows)
        if shard.adds_bias and matrix.scheme != STATIC:  # whose integer bias contains it already
            matrix.bias = bias
    return quantize_if_asked(matrix, layer)


def read_float(shard: Shard) -> Tensor:
    """[N, K] in floats, for a layer that is used in a way that no quantised operator covers."""
    matrix = read_matrix(shard._replace(weights=shard.weights.unquantized), static_inputs=False)
    matrix.check_unbiased()
    return matrix.dequantize()


def quantize_if_asked(matrix: Matrix, weights: Weights) -> Matrix:
    """Apply the `quantization` option to a float matrix."""
    if matrix.scheme != FLOAT or weights.quantization not in SCHEMES_AT_LOAD:
        return matrix
    return quantize(matrix, SCHEMES_AT_LOAD[weights.quantization], weights.device)
