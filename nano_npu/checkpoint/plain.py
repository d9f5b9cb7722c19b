"""Float weights, as transformers saves them. A quantised checkpoint keeps some of its layers so too."""

from nano_npu.checkpoint.base import Format, Shard, Weights
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, Matrix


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
        stored.check_is_float(shard.weights.name)
        return Matrix(shard.weights.name, FLOAT, stored.read(shard.shape, shard.rows, shard.columns))
