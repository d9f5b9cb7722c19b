"""FP8 weights. An A2 or A3 cannot multiply by them, so each matrix becomes floats as it is read."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, gcd, prod

from torch import Tensor

from nano_npu.checkpoint.base import Format, Shard, TensorInfo, Weights
from nano_npu.checkpoint.unpacking import covering, spread
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, Matrix, refuse_layer

FP8 = "FP8"


class Fp8(Format):
    """`weight` [N, K], and a scale for the matrix, for each row, or for each block of rows and columns.

    The scale is named `weight_scale_inv` or `weight_scale`. In both cases the weight is multiplied by it.
    """

    name = "fp8"
    gives_floats = True

    def __init__(self, block: Sequence[int] | None) -> None:
        are_integers = isinstance(block, list) and list(map(type, block)) == [int, int]
        if block is not None and not (are_integers and min(block) > 0):
            raise ValueError(f"the FP8 block in config.json must be two positive integers, not {block!r}")
        self.block = block

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        settings = config.get("quantization_config", {})
        is_modelopts = settings.get("quant_algo") in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        if is_modelopts or settings.get("quant_method") in ("fp8", "fbgemm_fp8"):
            return cls(settings.get("weight_block_size"))
        return None

    def stores(self, layer: Weights) -> bool:
        info = (layer / "weight").info
        return info is not None and info.is_fp8

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        layer = shard.weights
        layer.skip_each("input_scale", "activation_scale")  # inputs stay float
        values = (layer / "weight").read(shard.shape, shard.rows, shard.columns)
        scales = layer / ("weight_scale" if layer.has("weight_scale") else "weight_scale_inv")
        return Matrix(layer.name, FLOAT, self._scaled(values, shard, scales))

    def read_stacked(self, shard: Shard, num_experts: int, id: int) -> Tensor:
        stored = shard.weights
        if not (stored.info and stored.info.is_fp8):
            return super().read_stacked(shard, num_experts, id)
        values = stored.read((num_experts, *shard.shape), id, shard.rows, shard.columns)
        return self._scaled(
            values, shard, replace(stored, name=stored.name + "_scale_inv"), [num_experts], [id]
        )

    def declared_scheme(self, layer: str) -> str:
        return FLOAT if layer == "lm_head" else FP8  # any other float layer is planned at the same size

    def expected_tensors(self, layer: str, shape: tuple[int, int]) -> dict[str, TensorInfo]:
        return {"weight": TensorInfo(shape, "F8_E4M3"), "weight_scale": TensorInfo((1,))}

    def _scaled(
        self, values: Tensor, shard: Shard, scales: Weights, stack: Sequence[int] = (), at: Sequence[int] = ()
    ) -> Tensor:
        """Return `values` times their scales.

        For stacked experts, `at` indexes leading axes of the shape `stack`.
        """
        if scales.info and scales.info.dtype == "U8":
            refuse_layer(shard.weights.name, "is quantised as MXFP8")
        n, k = shard.shape
        shape = (scales.shape or ())[len(stack) :]
        if prod(shape) == 1:  # a scale for the matrix
            height = n
            width = k
        elif shape in ((n,), (n, 1)) or not self.block:  # for each row
            height = 1
            width = k
            shape = (n, 1)[: len(shape)]  # so that reading rejects any other shape
        else:  # for each block; the last blocks can be partial, so the shapes do not give the block size
            height, width = self.block
            shape = (ceil(n / height), ceil(k / width))
        by_block = scales.read((*stack, *shape), *at).float().reshape(ceil(n / height), -1)

        by_block = by_block[covering(shard.rows, height), covering(shard.columns, width)]
        by_row = spread(by_block, 0, shard.rows, height)
        group_size = gcd(width, shard.columns.start, shard.columns.stop)
        by_group = spread(by_row, 1, shard.columns, width, group_size)
        floats = Matrix(shard.weights.name, FP8, values, scale=by_group).dequantize()
        return floats.to(shard.weights.device.converted_dtype)
