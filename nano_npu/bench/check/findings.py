"""The outcome of a check, and how far a result may stray from the expected one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_npu.device.fallbacks import is_missing_kernel

# Of a row's largest value. One step of bfloat16 is up to 0.008 of it, and a card rounds in other places.
TOLERANCE = 0.02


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
    """One finding for each check."""
    ranked = sorted(findings, key=lambda finding: (finding.status != "pass", finding.error or 0))
    return sorted({finding.check: finding for finding in ranked}.values())


def difference(actual: Tensor, expected: Tensor) -> float | None:
    """The largest error, relative to its row. NaN and an integer's maximum mark what may be anything."""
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
    """Arguments or results without their values, for a bug report."""
    if isinstance(value, dict):
        return ", ".join(f"{name}={describe(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)
