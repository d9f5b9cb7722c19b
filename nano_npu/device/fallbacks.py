"""Chooses what runs for each operator: the device's kernel, or the definition (reference implementation)."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import OutOfMemoryError, Tensor
from torch.utils._pytree import tree_map_only

from nano_npu.operators.common import OPERATORS

logger = logging.getLogger(__name__)

Operator = Callable[..., Any]


class CannotCapture(Exception):
    """Raised in `Device.warm_up` by a call that a graph cannot capture. The message says which and why."""


def check_operator_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in OPERATORS:
            known = ", ".join(sorted(OPERATORS))
            raise ValueError(f"fallback_ops names no operator {name!r}; the operators are {known}")


def is_missing_kernel(error: Exception) -> bool:
    """Whether the error says that CANN lacks an operator's kernel. That shows only on a call."""
    return "not in libopapi" in str(error)


class OperatorTable:
    """The object behind `device.ops`. Once a kernel has run, its attribute is the kernel, with no wrapper."""

    def __init__(
        self,
        kernels: object,
        turned_off: Sequence[str],
        known_missing: Mapping[str, str],
        unpack: Callable[[Tensor], Tensor],
    ) -> None:
        self.unpack = unpack
        self.warming_up = False
        self.defined: set[str] = set()  # the operators that run as their definitions
        self.missing: dict[str, str] = {}  # those whose kernel is missing, each with the reason
        self._logged: set[str] = set()

        for name, declared in OPERATORS.items():
            kernel = getattr(kernels, name, None)
            if name in turned_off:
                self._use_definition(name, "fallback_ops names it")
            elif kernel is declared.definition:  # a port's choice, which needs no warning
                self._logged.add(name)
                self._use_definition(name, "the device has no kernel for it")
            elif name in known_missing:
                self.fall_back(name, known_missing[name])
            elif kernel is None:
                self.fall_back(name, "this release lacks the operator")
            else:
                self._try_kernel(name, kernel)

    def __getattr__(self, name: str) -> Operator:
        raise AttributeError(f"{name} has no definition in nano_npu.operators")

    def _try_kernel(self, name: str, kernel: Operator) -> None:
        def first_call(*args: Any, **kwargs: Any) -> Any:
            try:
                result = kernel(*args, **kwargs)
            except (CannotCapture, OutOfMemoryError):
                raise
            except Exception as error:
                if not is_missing_kernel(error):  # such as a kernel that rejects these sizes
                    error.args = (f"{name} failed at its first call; try --fallback-ops {name}: {error}",)
                    raise
                self.fall_back(name, f"CANN lacks its kernel ({str(error).splitlines()[0]})")
                return getattr(self, name)(*args, **kwargs)
            setattr(self, name, kernel)
            return result

        setattr(self, name, first_call)

    def fall_back(self, name: str, reason: str) -> None:
        """From now on run the definition, because the kernel is missing or cannot do what is asked."""
        self.missing[name] = reason
        self._use_definition(name, reason)

    def _use_definition(self, name: str, reason: str) -> None:
        declared = OPERATORS[name]
        definition = partial(declared.older, self) if declared.older else declared.definition
        terms = "older operators" if declared.older else "plain torch"

        def call(*args: Any, **kwargs: Any) -> Any:
            if name not in self._logged:
                self._logged.add(name)
                logger.warning("%s runs as its definition in %s, which is slower: %s", name, terms, reason)
            if self.warming_up and declared.eager_only:
                raise CannotCapture(f"the definition of {name} cannot be captured: it {declared.eager_only}")
            if name in self.missing:  # weights may have been packed before the kernel was found missing
                args, kwargs = tree_map_only(Tensor, self.unpack, (args, kwargs))
            return definition(*args, **kwargs)

        self.defined.add(name)
        setattr(self, name, call)
