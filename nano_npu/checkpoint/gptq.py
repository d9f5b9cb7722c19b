"""The GPTQ and AWQ formats, with 4 or 8 bits.

GPTQ is read as AutoGPTQ and GPTQModel write it, with either convention for zero points. AWQ is read as
AutoAWQ writes it, in its `gemm` version. auto-round writes the same tensors as one of the two.
"""

import re
from typing import Any, ClassVar

import torch

from nano_npu.checkpoint.base import Format, Shard, TensorInfo, Weights
from nano_npu.checkpoint.unpacking import WEIGHT_ONLY, Packing, ScaleGroups
from nano_npu.model_config import ModelConfig
from nano_npu.quant import FLOAT, Matrix, refuse_scheme

Settings = dict[str, Any]

# AWQ: for each bit width, the field of a word that holds each of its outputs. The even outputs come first.
_AWQ_FIELDS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}

# These settings add work at run time, often with no tensor to show it. An `adapter` is GPTQModel's EoRA.
_RUN_TIME_SETTINGS = ("rotation", "rotation_config", "spinquant_config", "adapter")


class Gptq(Format):
    """`qweight` [K, N] packed along K, `qzeros` [G, N] packed along N, `scales` [G, N] and `g_idx` [K]."""

    name = "gptq"
    # auto-round's values of `packing_format` that mean this format, each with the layout that it stands for.
    auto_round_layouts: ClassVar = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:gptq": "gptq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
    }

    def __init__(self, settings: Settings) -> None:
        for name in filter(settings.get, _RUN_TIME_SETTINGS):
            raise ValueError(
                f"this checkpoint's quantisation sets {name}={settings[name]!r:.80}, which needs work at run "
                "time that this engine does not do; quantise the model again without it"
            )
        self.settings = settings

    @classmethod
    def detect(cls, config: ModelConfig) -> Format | None:
        settings = config.get("quantization_config", {})
        if layout := cls.auto_round_layouts.get(settings.get("packing_format")):
            return cls(settings | {"checkpoint_format": layout})
        return cls(settings) if settings.get("quant_method") == cls.name else None

    def stores(self, layer: Weights) -> bool:
        return not layer.has("weight")

    def read(self, shard: Shard, static_inputs: bool) -> Matrix:
        layer = shard.weights
        n, k = shard.shape
        settings = self.settings_of(layer.name)
        weight_packing, zero_packing = self.packings(layer.name, settings)
        groups = ScaleGroups(shard, settings.get("group_size"))

        weight = weight_packing.read(layer / "qweight", (k, n), shard.columns, shard.rows)
        scale = (layer / "scales").read((groups.count, n), groups.covered, shard.rows).float()
        _refuse_activation_order(shard, groups, settings)
        matrix = Matrix(layer.name, WEIGHT_ONLY[settings["bits"]], weight.T, scale=groups.equalize(scale.T))
        if layer.has("qzeros") or not self.is_symmetric(settings):
            zeros = zero_packing.read(layer / "qzeros", (groups.count, n), groups.covered, shard.rows)
            matrix.set_offset(groups.equalize(zeros.T))
        return matrix

    def settings_of(self, layer: str) -> Settings:
        """Return a layer's settings.

        `dynamic` maps patterns to changes; a "-:" pattern leaves its layers float. auto-round's
        `extra_config` maps names or patterns to changes.
        """
        extra = self.settings.get("extra_config") or {}
        patterns = (entry for entry in extra if "*" in entry and re.search(entry, layer))
        if changes := extra.get(layer) or extra.get(next(patterns, None)):
            return self.settings | changes
        for pattern, changes in (self.settings.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), layer):
                return self.settings | ({"bits": 16} if pattern.startswith("-:") else changes)
        return self.settings

    def packings(self, layer: str, settings: Settings) -> tuple[Packing, Packing]:
        """Return the packings of the weights and of the zero points."""
        bits = settings.get("bits")
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        word = settings.get("pack_dtype") or "int32"
        if bits not in WEIGHT_ONLY or layout not in ("gptq", "gptq_v2") or word != "int32":
            refuse_scheme(layer, f"gptq with {bits} bits in {word}, in the format {layout}")
        zeros = Packing.in_order(bits, axis=1)
        if layout == "gptq":  # it stores each zero point minus one, and a 0 borrows from the next field
            one_in_each_field = sum(1 << (bits * field) for field in zeros.fields)
            zeros = zeros._replace(correction=one_in_each_field)
        return Packing.in_order(bits, axis=0), zeros

    def is_symmetric(self, settings: Settings) -> bool:
        return settings.get("sym", True)

    def declared_scheme(self, layer: str) -> str:
        settings = self.settings_of(layer)
        is_chosen = ".layers." in layer or (layer == "lm_head" and settings.get("lm_head"))
        is_excluded = any(part in layer for part in settings.get("modules_to_not_convert") or ())
        if not is_chosen or is_excluded or settings.get("bits") == 16:
            return FLOAT
        return f"{settings.get('bits')} bits in groups of {settings.get('group_size')}"

    def expected_tensors(self, layer: str, shape: tuple[int, int]) -> dict[str, TensorInfo]:
        tensors = {"qweight": TensorInfo(dtype="I32")}
        if not self.is_symmetric(self.settings_of(layer)):  # otherwise they are all zero, and are dropped
            tensors["qzeros"] = TensorInfo(dtype="I32")
        return tensors


def _refuse_activation_order(shard: Shard, groups: ScaleGroups, settings: Settings) -> None:
    """Reject act-order. `g_idx` gives each input's group, but the operators take only contiguous groups."""
    layer = shard.weights
    k = shard.shape[1]
    if layer.has("g_idx"):
        stored = (layer / "g_idx").read([k])
        is_reordered = bool((stored != torch.arange(k, device=stored.device) // groups.size).any())
    else:
        static_groups = (settings.get("meta") or settings).get("static_groups")
        is_reordered = settings.get("desc_act", False) and groups.count > 1 and not static_groups
    if is_reordered:
        raise ValueError(
            f"the layer {layer.name} is quantised in activation order (desc_act), which no operator takes; "
            "use a checkpoint made with desc_act=False or static_groups=True"
        )


class Awq(Gptq):
    """Like GPTQ, except that the weights are also packed along N, in another order. There is no `g_idx`."""

    name = "awq"
    auto_round_layouts: ClassVar = {"auto_round:auto_awq": "gemm", "auto_round:awq": "gemm"}

    def packings(self, layer: str, settings: Settings) -> tuple[Packing, Packing]:
        bits = settings.get("bits")
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if bits not in _AWQ_FIELDS or version != "gemm":
            refuse_scheme(layer, f"awq with {bits} bits, in the version {version}")
        packing = Packing(bits, axis=1, fields=_AWQ_FIELDS[bits])
        return packing, packing

    def is_symmetric(self, settings: Settings) -> bool:
        return not settings.get("zero_point", True)
