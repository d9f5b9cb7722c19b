"""AWQ, as AutoAWQ writes it in its `gemm` version."""

from nano_npu.checkpoint.gptq import Gptq, Settings
from nano_npu.checkpoint.unpacking import Packing
from nano_npu.quant import refuse_scheme

# By bits, the field of a word that holds each of its outputs: the even ones come first.
_FIELDS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}


class Awq(Gptq):
    """GPTQ's tensors, but that weights too are packed along N, and in another order. There is no `g_idx`."""

    name = "awq"

    def packings(self, layer: str, settings: Settings) -> tuple[Packing, Packing]:
        bits = settings.get("bits")
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if bits not in _FIELDS or version != "gemm":
            refuse_scheme(layer, f"awq with {bits} bits, in the version {version}")
        packing = Packing(bits, axis=1, fields=_FIELDS[bits])
        return packing, packing

    def is_symmetric(self, settings: Settings) -> bool:
        return not settings.get("zero_point", True)
