"""Float weights, as transformers saves them. A quantised checkpoint keeps some of its layers so too."""

from nano_npu.checkpoint.base import Format, Shard, Weights
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, Matrix, refuse_scheme


class PlainFloat(Format):
    """A layer is `weight` [N, K], in 16 or 32 bits."""

    name = "float"
    gives_floats = True

    @classmethod
    def detect(cls, config: ModelConfig) -> Format:
        return cls()

    def stores(self, layer: Weights) -> bool:
        return True

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        stored = shard.weights / "weight"
        check_is_float(shard.weights.name, stored)
        return Matrix(shard.weights.name, FLOAT, stored.read(shard.shape, shard.rows, shard.columns))


def check_is_float(layer: str, stored: Weights) -> None:
    """Refuse a tensor of integers or FP8 that no format has claimed."""
    info = stored.info
    if info is None or info.is_float:  # reading a missing tensor gives the better message
        return
    if info.is_fp8:
        refuse_scheme(layer, "FP8")
    refuse_scheme(layer, f"{info.dtype}, with no entry in a quant_model_description.json")
