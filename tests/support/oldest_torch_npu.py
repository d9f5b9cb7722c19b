"""The operators of torch_npu 2.8.0.post2 and their arguments."""

import inspect
from pathlib import Path

from nano_npu import operators
from nano_npu.operators.common import OPERATORS

LINES = Path(__file__).with_name("torch_npu_2.8.0.post2.txt").read_text().splitlines()
OLDEST = {name: arguments for name, *arguments in map(str.split, LINES) if name != "#"}

# There, a fallback gets their calls.
LATER = {name for name, declared in OPERATORS.items() if declared.older} | {"npu_chunk_gated_delta_rule"}


def check_call(name, num_positional, keywords):
    """Newer releases rename `self` and insert arguments, so a position must mean the same in both."""
    if name in LATER:
        return
    assert name in OLDEST, f"{name} is not listed"
    old = OLDEST[name]
    assert set(keywords) <= set(old), f"{name} has no {set(keywords) - set(old)}"
    if name in operators.__all__:
        new = list(inspect.signature(getattr(operators, name)).parameters)
        assert ["input" if a == "self" else a for a in old[:num_positional]] == new[:num_positional], name
