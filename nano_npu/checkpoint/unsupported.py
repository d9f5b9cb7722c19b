"""A `quantization_config` that no format reads. It is refused by name, at its first quantised layer."""

from typing import Any

from nano_npu.checkpoint.base import Format, Shard, Weights
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, Matrix, refuse_scheme


class UnsupportedFormat(Format):
    """Claims each layer that has no float `weight`, in order to refuse it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.name = f"{settings.get('quant_method')} {settings.get('format', '')}".strip()

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        settings = config.get("quantization_config")
        return cls(settings) if settings else None

    def stores(self, layer: Weights) -> bool:
        info = (layer / "weight").info
        return info is None or not info.is_float

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        refuse_scheme(shard.weights.name, self.name)

    def declared_scheme(self, layer: str) -> str:
        return FLOAT if layer == "lm_head" else self.name
