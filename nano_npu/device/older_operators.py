"""The definitions of some recent operators in terms of older ones, for the calls that the engine makes.

They are what CANN 8.5 falls back to. In plain torch they would sort and index, which a card does slowly.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nano_npu.device.protocols import Operators
from nano_npu.operators.common import only


def _softmax_then_divide(ops: Operators, x: Tensor, *, k: int, renorm: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, ids, _ = ops.npu_moe_gating_top_k_softmax(x, None, k)
    if renorm:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, ids, x.new_empty(0)


def _two_scatters(
    ops: Operators,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    cache_mode: str,
) -> None:
    only("cache_mode", cache_mode, "Norm")
    ops.npu_scatter_nd_update_(key_cache.flatten(0, 1), slots[:, None], key)
    ops.npu_scatter_nd_update_(value_cache.flatten(0, 1), slots[:, None], value)


IN_OLDER_OPERATORS: dict[str, Callable[..., Any]] = {
    "npu_moe_gating_top_k_softmax_v2": _softmax_then_divide,
    "npu_scatter_pa_kv_cache": _two_scatters,
}
