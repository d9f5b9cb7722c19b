"""Reading weights: the files, and the formats that matrices are stored in."""

from nano_npu.checkpoint.files import Shard, Weights

__all__ = ["Shard", "Weights"]
