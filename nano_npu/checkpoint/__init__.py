"""Reading weights. A layer names its place with `Weights`, and what its rank holds with `Shard`.

`base.py` has the interfaces, `files.py` the sources of tensors, and `matrices.py` the table of formats.
"""

from nano_npu.checkpoint.base import Checkpoint, Shard, Weights
from nano_npu.checkpoint.experts import ExpertNames
from nano_npu.checkpoint.matrices import read_float, read_matrix

__all__ = ["Checkpoint", "ExpertNames", "Shard", "Weights", "read_float", "read_matrix"]
