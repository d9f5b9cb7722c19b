"""Compares each call on a device with the same call on the host, on the same inputs.

For one of Ascend's operators, the host runs its definition (reference implementation).
"""

import math
import os
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from nano_npu.cpu import extras
from nano_npu.device import Device
from nano_npu.device.fallbacks import is_missing_kernel
from nano_npu.operators.common import OPERATORS, Declaration
from nano_npu.operators.mc2 import MC2_OPERATORS

# Relative to a row's largest value. One bfloat16 step is up to 0.008, and a card rounds at other points.
TOLERANCE = 0.02
PLAIN_TORCH = "plain torch"  # the one check under which all of torch's own operators pass
NOTHING_TO_COMPARE = "the expected result has no finite value to compare"

_NO_FIXED_RESULT = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}

Errors = list[float | None]


class Finding(NamedTuple):
    """One row of the report."""

    check: str  # an operator, a graph or a collective
    status: str  # "pass", "fail" or "missing"
    error: float | None = None
    detail: str = ""
    place: str = ""  # the part of the model that made the call

    @classmethod
    def measured(cls, check: str, error: float | None, detail: str = "") -> "Finding":
        if error is None:
            return cls(check, "fail", None, NOTHING_TO_COMPARE)
        return cls(check, "pass" if error <= TOLERANCE else "fail", error, detail)

    @classmethod
    def raised(cls, check: str, error: Exception, detail: str = "") -> "Finding":
        status = "missing" if is_missing_kernel(error) else "fail"
        return cls(check, status, None, f"{type(error).__name__}: {error}\n{detail}".strip())


def worst(findings: Sequence[Finding]) -> list[Finding]:
    """Return each check's first failure, or else its largest error. Failures come first, in their order."""
    by_check: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda x: -(x.error or 0) if x.status == "pass" else -math.inf):
        by_check.setdefault(finding.check, finding)
    return list(by_check.values())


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
        expected = expected.int() if expected.dtype == torch.bool else expected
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


class Audit(TorchDispatchMode):
    """Compares the calls inside this context: Ascend's operators by wrappers, and plain torch as a mode.

    The engine continues with the host's result, so an error affects no later call.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.findings: list[Finding] = []
        self.places: dict[int, str] = {}  # by the id of a part of the model
        self.is_paused = False  # also inside an operator, whose own calls are not compared
        self._weights: dict[int, tuple[Any, Tensor]] = {}  # by id: a packed weight, and what was packed
        self._wrappers = {
            name: partial(self._call, getattr(device.ops, name), declared.definition)
            for name, declared in OPERATORS.items()
        }
        vars(device.ops).update(self._wrappers)  # in place, because a loaded model holds `device.ops`
        vars(device)["linear"] = partial(self._call, device.linear, extras.linear)

    def keep_unpacked_weights(self) -> None:
        """Give the definitions each weight as it was before packing, so that the packing is checked too."""

        def keeping(pack: Callable[..., Any], weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            with self.paused():
                packed = pack(weight, *args, **kwargs)
                self._weights[id(packed)] = packed, weight.cpu()
            return packed

        for name in ("pack", "pack_scales"):
            setattr(self.device, name, partial(keeping, getattr(self.device, name)))

    def paused(self) -> Any:
        return patch.object(self, "is_paused", True)

    def add(self, finding: Finding) -> None:
        if finding.status != "pass":  # find the innermost part that is running
            callers = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None))
            finding = finding._replace(place=next(filter(None, map(self.places.get, callers)), ""))
        self.findings.append(finding)

    def _to_host(self, value: Any) -> Any:
        if id(value) in self._weights:
            return self._weights[id(value)][1]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        is_tensor = hasattr(value, "shape")  # or a packed weight
        return self.device.unpack(value).to("cpu", copy=True) if is_tensor else value

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        has_no_fixed_result = "empty" in name or _NO_FIXED_RESULT & set(function.tags)
        if self.is_paused or function.namespace != "aten" or has_no_fixed_result:
            return function(*args, **kwargs)
        before = tree_map(self._to_host, (args, kwargs)) if function._schema.is_mutable else None
        result = function(*args, **kwargs)
        first, *_ = outputs = tree_leaves(result) or [None]
        if not isinstance(first, Tensor) or first.device.type != self.device.where.type:
            return result
        if function.is_view and first.untyped_storage() is args[0].untyped_storage():  # no kernel has run
            return result

        host_args, host_kwargs = before or tree_map(self._to_host, (args, kwargs))
        expected = tree_leaves(function(*host_args, **host_kwargs))
        errors = _COMPARISONS.get(name, _compare)(tree_map(self._to_host, outputs), expected, host_args)
        error = max(filter(None, errors), default=0.0)
        if error <= TOLERANCE:
            self.add(Finding(PLAIN_TORCH, "pass", error))
            return result
        self.add(Finding(str(function), "fail", error, f"called with {describe(args)} {describe(kwargs)}"))
        for output, values in zip(outputs, expected, strict=True):
            output.copy_(values)
        return result

    def _call(
        self, operator: Callable[..., Any], definition: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        # The data between MC2's two operators is opaque, so collectives.py checks them as a pair.
        is_compared = not self.is_paused and definition.__name__ not in MC2_OPERATORS
        with self.paused():
            result = (
                self._compared(operator, definition, args, kwargs)
                if is_compared
                else operator(*args, **kwargs)
            )
        vars(self.device.ops).update(self._wrappers)  # a kernel's first call replaces its entry
        return result

    def _compared(
        self, operator: Callable[..., Any], definition: Callable[..., Any], args: Any, kwargs: Any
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
            if finding.status == "pass" and name in self.device.table.missing:  # its definition has run
                finding = Finding(name, "missing", None, self.device.table.missing[name])
            self.add(finding)
        except Exception as error:
            self.add(Finding.raised(name, error, call))
        if name.endswith("_"):  # in place
            return args[0]
        return tree_map_only(Tensor, self.device.place, expected)


def _compare(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    pairs = zip(actual, expected, strict=True)
    return [difference(ours, theirs) for ours, theirs in pairs if theirs is not None and theirs.numel()]


def _compare_caches(declared: Declaration, on_device: dict[str, Any], on_host: dict[str, Any]) -> Errors:
    """Compare every slot, except a slot that is written several times: any of those writes may win."""
    slots, counts = on_host[declared.slots].long().unique(return_counts=True)
    contested = slots[counts > 1]

    def by_slot(cache: Tensor) -> Tensor:
        return (
            cache.cpu()[..., None].flatten(0, declared.slot_axes - 1).flatten(1).index_fill(0, contested, 0)
        )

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


def _compare_ranked(actual: Sequence[Tensor], expected: Sequence[Tensor], args: Any) -> Errors:
    """Compare indices into the last axis by the values that they select, because ties may go either way."""

    def values(x: Tensor) -> Tensor:
        return x if x.dtype == args[0].dtype else args[0].gather(-1, x.view(*args[0].shape[:-1], -1))

    return _compare(tree_map(values, actual), tree_map(values, expected), args)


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
    **dict.fromkeys(["argmax", "max", "sort", "topk"], _compare_ranked),
    "npu_dynamic_quant": _compare_quantised,
    "npu_dequant_swiglu_quant": _compare_quantised,
    "npu_add_rms_norm_dynamic_quant": _compare_quantised_norm,
    "npu_moe_gating_top_k_softmax_v2": _compare_routing,
    "npu_moe_gating_top_k": _compare_routing,
    "npu_moe_gating_top_k_softmax": _compare_routing,
    "npu_lightning_indexer": _compare_picks,
    "npu_top_k_top_p": _compare_filtered,
}
