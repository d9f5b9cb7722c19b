"""Ascend's operators in plain torch, under torch_npu's names, argument names and defaults.

Each operator is declared in one place: its *definition* (a reference implementation of what the card
computes), and below it the card's limits. `common.py` has the two decorators.

A definition covers the modes that the engine uses, and raises an error for others. Unlike the card, it also
takes float32 activations, strided inputs and any block or head size.

A definition also runs in place of a kernel that a device lacks. So it must make every tensor on its inputs'
device, and be declared `eager_only` if it reads values on the host.
"""

# ruff: noqa: F403
from nano_npu.operators.attention import *
from nano_npu.operators.common import OPERATORS
from nano_npu.operators.delta import *
from nano_npu.operators.latent import *
from nano_npu.operators.matmul import *
from nano_npu.operators.mc2 import *
from nano_npu.operators.quantizing import *
from nano_npu.operators.routing import *
from nano_npu.operators.sparse import *
from nano_npu.operators.vector import *

__all__ = sorted(OPERATORS)
