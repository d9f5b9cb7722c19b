"""The operators' definitions, under their earlier name. They live in `nano_npu.operators`."""

from nano_npu.operators import *  # noqa: F403
from nano_npu.operators import __all__ as __all__
