"""torch_npu's operators, with the faults of some releases worked round. No layer asks for a version."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from packaging.version import InvalidVersion, Version
from torch import Tensor

from nano_npu import operators
from nano_npu.device.fallbacks import CannotCapture, Operator

logger = logging.getLogger(__name__)

_FIRST_TO_UPDATE_MLA = Version("2.8.0.post2")  # of torch_npu
_SPLIT_MAX_QUERIES = 16  # of a request, for attention to split its keys over the cores
_EQUAL_HEADS_SIZES = (64, 128)  # the head sizes that CANN 8.5 takes with as many KV heads as query heads


class Cann:
    """The installed release. If it does not name itself, nothing can be said of what it is older than."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self.release: tuple[int, ...] | None = Version(name).release
        except InvalidVersion:
            self.release = None

    def is_before(self, version: str) -> bool:
        return self.release is not None and self.release < Version(version).release

    def may_be_before(self, version: str) -> bool:
        return self.release is None or self.is_before(version)


def mended_kernels(torch_npu: Any, cann: Cann, is_warming_up: Callable[[], bool]) -> SimpleNamespace:
    """An attribute for each operator that torch_npu has. Most are its own, untouched."""
    kernels = {name: getattr(torch_npu, name) for name in operators.__all__ if hasattr(torch_npu, name)}

    def mend(name: str, wrap: Callable[..., Operator], *details: Any) -> None:
        if name in kernels:
            kernels[name] = wrap(kernels[name], *details)

    if cann.may_be_before("9.1"):
        mend("npu_fused_infer_attention_score", _without_equal_heads, cann)
    if cann.is_before("9.0"):
        mend("npu_sparse_flash_attention", _advising_an_upgrade, cann)
    if Version(torch_npu.__version__) < _FIRST_TO_UPDATE_MLA:
        mend("npu_fused_infer_attention_score_v2", _outside_graphs, is_warming_up)
    return SimpleNamespace(**kernels)


def _without_equal_heads(attention: Operator, cann: Cann) -> Operator:
    """Where equal numbers of query and KV heads would go wrong, pass each query head twice."""
    refuses_sizes = cann.may_be_before("9.0")
    merges_wrongly = not cann.is_before("9.0")

    def goes_wrong(query: Tensor, options: dict[str, Any]) -> bool:
        if options["input_layout"] != "TND" or "query_rope" in options:  # those calls go to other kernels
            return False
        if options["num_heads"] != options["num_key_value_heads"]:
            return False
        if refuses_sizes and query.shape[-1] not in _EQUAL_HEADS_SIZES:
            return True
        # 9.0 merges a split wrongly for a request of one token. Only these two counts are fixed in a graph.
        may_split = len(query) <= _SPLIT_MAX_QUERIES * len(options["actual_seq_lengths"])
        return merges_wrongly and may_split

    def call(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        if not goes_wrong(query, options):
            return attention(query, key, value, **options)
        options["num_heads"] *= 2
        doubled = torch.stack([query, query], dim=2).flatten(1, 2)  # neighbours share a KV head
        out, log_sum = attention(doubled, key, value, **options)
        if options.get("softmax_lse_flag"):
            log_sum = log_sum[:, ::2].contiguous()
        return out[:, ::2].contiguous(), log_sum

    return call


def _advising_an_upgrade(attention: Operator, cann: Cann) -> Operator:
    has_advised = False

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_advised
        if not has_advised:
            has_advised = True
            logger.warning("CANN %s has races in its sparse attention kernels; use 9.0 or later", cann.name)
        return attention(*args, **kwargs)

    return call


def _outside_graphs(attention: Operator, is_warming_up: Callable[[], bool]) -> Operator:
    """A graph would replay this call with the lengths of its capture, and raise nothing."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_warming_up():
            raise CannotCapture(
                f"torch_npu before {_FIRST_TO_UPDATE_MLA} cannot update MLA's call in a graph"
            )
        return attention(*args, **kwargs)

    return call
