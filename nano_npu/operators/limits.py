"""The limits of an Atlas A2 or A3 card that several modules need, and the checks at start-up.

torch_npu checks almost none of the limits. They come from Huawei's documentation and CANN's source.
The limits on each call are below that operator's definition (reference implementation).
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import bfloat16, float16, float32, int8, int32

MIB = 2**20

BLOCK_SIZE = 128  # the one size that every attention kernel takes
MAX_CACHE_ELEMENTS = 2**31 - 1  # in one K or V tensor
MAX_KV_LEN = 262_144
MAX_HEADS = 256
MAX_HEADS_PER_KV_HEAD = 64
MAX_REQUESTS = 4096  # in one attention call
MAX_RECURRENT_TOKENS = 8  # of one request, in the recurrent delta rule
MAX_DELTA_HEADS = 64  # in the chunk delta rule
MAX_DELTA_HEAD_SIZE = 128  # in the chunk delta rule
MAX_TOP_K = 1024
MAX_MATMUL_DIM = 65_535  # K and N of the quantised and grouped matmuls
MAX_SCATTER_AXIS = 1_228_800  # torch's scatter along a longer axis runs on the AI CPU, which is slow
MAX_STREAMS = 1800  # an older driver has 2048 in all; each graph uses at least one

HALF = (bfloat16, float16)
FLOAT_DTYPES = (*HALF, float32)
HEAD_SIZES = range(16, 257, 16)
W4A8_INPUTS = range(64, 18433, 64)
COUNTED_SWIGLU_WIDTHS = range(64, 10497, 64)  # of gate and up together, for SwiGLU with expert counts
JOINT_ROPE_SIZES = (64, 128)  # the head sizes for which queries and keys rotate in one call
MAX_JOINT_ROPE_HEADS = 76  # query heads plus key heads, which must fit in on-chip memory
PARTIAL_ROPE_SIZES = range(32, 897, 32)  # of a head, and of its rotated part
MAX_TOKEN_MAJOR_WIDTH = 65_535  # heads times head size, in the transposing matmul's [T, N, K] before CANN 9.1
OLD_MATMUL_SIDES = range(128, MAX_MATMUL_DIM, 128)  # of the transposing matmul's weight before CANN 9.0
LATENT_SIZE = 512
ROPE_SIZE = 64
LATENT_BLOCK_SIZES = range(16, 1025, 16)
INDEX_HEADS = range(1, 65)
INDEX_HEAD_SIZE = 128
LATENT_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)

CPU_ONLY = "this model can run only with device cpu"  # the remedy for a size that no option can change

# Where HCCL runs all collectives. If it is unset, only those of graphs run on the vector cores ("AIV").
EXPANSION_MODE = "HCCL_OP_EXPANSION_MODE"

A2 = "A2"
A3 = "A3"


class LimitError(ValueError):
    """A call or an option that the card would reject, or silently get wrong."""


def allow(name: str, value: Any, allowed: Sequence[Any], remedy: str = "") -> None:
    """Raise `LimitError` unless `value` is in `allowed`."""
    if value not in allowed:
        message = f"{name} is {value}, but an Ascend card needs {_spelled(allowed)}"
        raise LimitError(f"{message}; {remedy}" if remedy else message)


def _spelled(allowed: Sequence[Any]) -> str:
    if not isinstance(allowed, range):
        return " or ".join(map(str, allowed))
    steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
    return f"{allowed.start} to {allowed.stop - 1}{steps}"


def allow_index_topk(name: str, count: int, remedy: str = "") -> None:
    allow(name, count, up_to(2048) if count <= 2048 else range(3072, 8193, 1024), remedy)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def up_to(limit: int) -> range:
    return range(1, limit + 1)


def check_engine(dtype: torch.dtype, block_size: int, max_num_seqs: int) -> None:
    allow("dtype", dtype, HALF, "use dtype bfloat16 or float16")
    allow("block_size", block_size, [BLOCK_SIZE], "leave block_size unset")
    most = MAX_REQUESTS - 1  # one more may be padding
    allow("max_num_seqs", max_num_seqs, up_to(most), "lower max_num_seqs or raise dp_size")


def check_delta_rule(num_key_heads: int, num_heads: int, key_dim: int, value_dim: int) -> None:
    """Check a gated delta net's sizes. The head counts are those of one rank."""
    allow("the delta rule's larger head size", max(key_dim, value_dim), up_to(MAX_DELTA_HEAD_SIZE), CPU_ONLY)
    allow("the delta rule's number of heads per rank", num_heads, up_to(MAX_DELTA_HEADS), "raise tp_size")
    allow("the delta rule's heads per key head", num_heads / num_key_heads, up_to(MAX_DELTA_HEADS), CPU_ONLY)


def delta_rule_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the delta rule's inputs, for activations of `dtype`. The kernels lack float16."""
    return bfloat16 if dtype == float16 else dtype


def check_matmul(layer: str, n: int, k: int, num_groups: int, w4a8_kernel: bool) -> None:
    """Check one rank's shard of a quantised or grouped matmul, whose K inputs have `num_groups` scales."""
    allow(f"the longer side of {layer}", max(n, k), up_to(MAX_MATMUL_DIM), "raise tp_size or keep it float")
    if num_groups > 1:
        allow(f"the group size of {layer}", k // num_groups, range(32, k + 1, 32), "quantise it again")
    if w4a8_kernel:
        remedy = "lower tp_size or set enable_expert_parallel"
        allow(f"the number of inputs of the W4A8 layer {layer}", k, W4A8_INPUTS, remedy)


def fits_nz(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether a [..., K, N] weight divides into NZ tiles, of 16 rows by 32 bytes. int32 means packed int4."""
    if dtype not in (*HALF, int8, int32):
        return False
    return shape[-2] % 16 == 0 and shape[-1] * dtype.itemsize % 32 == 0


def swiglu_takes_counts(width: int, dtype: torch.dtype) -> bool:
    """Whether the quantising SwiGLU can take the experts' counts. `width` is that of gate and up together."""
    return dtype == bfloat16 and width in COUNTED_SWIGLU_WIDTHS


def max_piecewise_sizes(num_pieces: int, num_communicators: int) -> int:
    """Return how many graph sizes fit in the streams. Each piece needs a stream, and collectives add more."""
    if os.environ.get(EXPANSION_MODE, "AIV") == "AIV":
        return MAX_STREAMS // (num_pieces * (1 + num_communicators))
    return (MAX_STREAMS - 40 * num_communicators) // (num_pieces * (1 + 2 * num_communicators))


def is_out_of_streams(error: RuntimeError) -> bool:
    signs = ("207008", "Insufficient_Stream_Resources", "Alloc sq cq fail")
    return any(sign in str(error) for sign in signs)
