"""Calls into the C kernels of csrc/. Each function has its operator's name, arguments and result.

A function raises `NoKernel` for a call that its kernel does not cover, and the definition then runs instead.
C trusts its arguments, so shapes, dtypes and strides are checked here, and indices in C.

Nothing here may compute with torch, because a graph replays only the launches. Kernels compute in float32,
like the definitions: 16-bit activations are widened before a launch, and the results are rounded after it.
"""

# ruff: noqa: F403
from nano_npu.cpu.kernels.attention import *
from nano_npu.cpu.kernels.elementwise import *
from nano_npu.cpu.kernels.matmul import *
from nano_npu.cpu.kernels.moe import *
