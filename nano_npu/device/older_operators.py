"""The definitions of some recent operators in terms of older ones, for the calls that the engine makes.

They are what CANN 8.5 falls back to. In plain torch they would sort and index, which a card does slowly.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nano_npu.device.protocols import Operators


def _softmax_then_divide(ops: Operators, x: Tensor, *, k: int, renorm: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, ids, _ = ops.npu_moe_gating_top_k_softmax(x, None, k)
    if renorm:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, ids, x.new_empty(0)


IN_OLDER_OPERATORS: dict[str, Callable[..., Any]] = {
    "npu_moe_gating_top_k_softmax_v2": _softmax_then_divide,
}
