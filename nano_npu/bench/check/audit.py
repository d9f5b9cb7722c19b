"""Compares each call of a device's operator with its definition (reference implementation) on the host."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from nano_npu import operators
from nano_npu.cpu import extras
from nano_npu.device import Device
from nano_npu.device.fallbacks import is_missing_kernel
from nano_npu.operators.common import OPERATORS, Declaration

# Relative to a row's largest value. One bfloat16 step is up to 0.008, and a card rounds at other points.
TOLERANCE = 0.02

Errors = list[float | None]


class Finding(NamedTuple):
    """One row of the report."""

    check: str  # an operator, a graph or a collective
    status: str  # "pass", "fail" or "missing"
    error: float | None = None
    detail: str = ""

    @classmethod
    def measured(cls, check: str, error: float | None, detail: str = "") -> "Finding":
        if error is None:
            return cls(check, "fail", None, "the expected result has no finite value to compare")
        return cls(check, "pass" if error <= TOLERANCE else "fail", error, detail)

    @classmethod
    def raised(cls, check: str, error: Exception, detail: str = "") -> "Finding":
        status = "missing" if is_missing_kernel(error) else "fail"
        return cls(check, status, None, f"{type(error).__name__}: {error}\n{detail}".strip())


def worst(findings: Sequence[Finding]) -> list[Finding]:
    """Return the worst finding of each check."""
    ranked = sorted(findings, key=lambda finding: (finding.status != "pass", finding.error or 0))
    return sorted({finding.check: finding for finding in ranked}.values())


def difference(actual: Tensor, expected: Tensor) -> float | None:
    """Return the largest error, relative to its row.

    In `expected`, NaN or an integer type's maximum means that any value is acceptable.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"got {describe(actual)} in place of {describe(expected)}")
    if expected.is_floating_point():
        defined = expected.isfinite()
        sizes = expected.float().nan_to_num(0, 0, 0).abs()
        unit = sizes.amax(-1, keepdim=True).clamp(min=float(sizes.mean()) or 1)
        errors = (actual.float() - expected.float()).abs() / unit
    elif expected.dtype == torch.int8:  # quantised values may round the other way
        defined = (expected != 127).any(-1, keepdim=True)
        errors = ((actual.float() - expected).abs() - 1).clamp(min=0) / 127
    else:
        defined = expected != torch.iinfo(expected.dtype).max
        errors = (actual != expected).float()
    return float(errors.nan_to_num(math.inf, math.inf).where(defined, 0).max()) if defined.any() else None


def describe(value: Any) -> str:
    """Describe arguments or results without the tensors' values, for a bug report."""
    if isinstance(value, dict):
        return ", ".join(f"{name}={describe(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)


class Audit:
    """Replaces `device.ops`. The engine gets each definition's result, so an error affects no later call."""

    def __init__(self, device: Device, findings: list[Finding]) -> None:
        self._device = device
        self._ops = device.ops
        self._findings = findings
        self._weights: dict[int, tuple[Any, Tensor]] = {}  # by id: a packed weight, and what was packed
        linear = partial(self._call, device.linear, extras.linear)
        pack = partial(self._pack, device.pack)
        pack_scales = partial(self._pack, device.pack_scales)
        vars(device).update(ops=self, linear=linear, pack=pack, pack_scales=pack_scales)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._ops, name), getattr(operators, name))

    def _pack(self, pack: Callable[..., Any], weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Pack a weight, and keep the original for the definitions, so that the packing is checked too."""
        packed = pack(weight, *args, **kwargs)
        self._weights[id(packed)] = packed, weight.cpu()
        return packed

    def _to_host(self, value: Any) -> Any:
        if id(value) in self._weights:
            return self._weights[id(value)][1]
        return value.to("cpu", copy=True) if isinstance(value, Tensor) else value

    def _call(
        self, operator: Callable[..., Any], definition: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        name = definition.__name__
        host_args, host_kwargs = tree_map(self._to_host, (args, kwargs))
        with patch.dict(os.environ, NANO_NPU_CHECK="1"):  # marks the rows that a card leaves unwritten
            expected = definition(*host_args, **host_kwargs)
        call = f"called with {describe(host_args)} {describe(host_kwargs)}"
        try:
            actual = tree_leaves(tree_map(self._to_host, operator(*args, **kwargs)))
            declared = OPERATORS.get(name)
            errors = []
            outputs = tree_leaves(expected)
            if declared and declared.writes:
                on_host = declared.bind(*host_args, **host_kwargs)
                errors = _compare_caches(declared, declared.bind(*args, **kwargs), on_host)
                outputs = [
                    None if any(x is on_host[cache] for cache in declared.writes) else x for x in outputs
                ]
            errors += _COMPARISONS.get(name, _compare)(actual, outputs, host_args)
            error = max((error for error in errors if error is not None), default=None)
            finding = Finding.measured(name, error, call)
            if finding.status == "pass" and name in self._device.table.missing:  # its definition has run
                finding = Finding(name, "missing", None, self._device.table.missing[name])
            self._findings.append(finding)
        except Exception as error:
            self._findings.append(Finding.raised(name, error, call))
        if name.endswith("_"):  # in place
            return args[0]
        return tree_map_only(Tensor, self._device.place, expected)


def _compare(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    pairs = zip(actual, expected, strict=True)
    return [difference(ours, theirs) for ours, theirs in pairs if theirs is not None and theirs.numel()]


def _compare_caches(declared: Declaration, on_device: dict[str, Any], on_host: dict[str, Any]) -> Errors:
    """Compare every slot, except a slot that is written several times: any of those writes may win."""
    slots, counts = on_host[declared.slots].long().unique(return_counts=True)
    contested = slots[counts > 1]

    def by_slot(cache: Tensor) -> Tensor:
        return cache.cpu().flatten(0, declared.slot_axes - 1).flatten(1).index_fill(0, contested, 0)

    errors: Errors = [0.0]
    for name in declared.writes:
        ours = by_slot(on_device[name])
        theirs = by_slot(on_host[name])
        if not torch.equal(ours, theirs):
            errors.append(difference(ours, theirs))
    return errors


def _compare_quantised(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    """Compare (int8 values, scales). The integers of a row whose scale is NaN are ignored."""
    values, scales = expected
    return _compare(actual, (values.masked_fill(scales.isnan()[..., None], 127), scales), args)


def _compare_quantised_norm(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    """The results are (int8, -, the sum, scales, -)."""
    quantised = _compare_quantised((actual[0], actual[3]), (expected[0], expected[3]), args)
    return [*quantised, difference(actual[2], expected[2])]


def _compare_routing(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    """Compare the chosen experts in any order. Experts with equal logits are interchangeable."""

    def chosen(topk_weights: Tensor, ids: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        logits, order = args[0].gather(1, ids.long()).sort(1)
        return logits, topk_weights.gather(1, order)

    return _compare(chosen(*actual), chosen(*expected), args)


def _disagreement(actual: Tensor, expected: Tensor) -> float:
    """Return the largest fraction of a row's picks that differs. One may differ, due to rounding."""
    added = (actual & ~expected).sum(-1)
    dropped = (expected & ~actual).sum(-1)
    changed = (added.maximum(dropped) - 1).clamp(min=0)
    return float((changed / expected.sum(-1).clamp(min=1)).max())


def _compare_picks(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    both = torch.stack([actual[0], expected[0]]).long() + 1  # -1 pads a row
    picked = torch.zeros(*both.shape[:-1], int(both.max()) + 1, dtype=torch.bool).scatter_(-1, both, True)
    return [_disagreement(*picked)]


def _compare_filtered(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    dropped = actual[0].isneginf()
    values = difference(actual[0], expected[0].masked_fill(dropped, torch.nan))
    return [_disagreement(~dropped, ~expected[0].isneginf()), values]


_COMPARISONS = {
    "npu_dynamic_quant": _compare_quantised,
    "npu_dequant_swiglu_quant": _compare_quantised,
    "npu_add_rms_norm_dynamic_quant": _compare_quantised_norm,
    "npu_moe_gating_top_k_softmax_v2": _compare_routing,
    "npu_moe_gating_top_k": _compare_routing,
    "npu_moe_gating_top_k_softmax": _compare_routing,
    "npu_lightning_indexer": _compare_picks,
    "npu_top_k_top_p": _compare_filtered,
}
