"""The limits of an Atlas A2 or A3 card, stated once, because torch_npu checks almost none of them.

They come from Huawei's documentation and CANN's source. Start-up applies them to a model, and op_checks.py
applies them to every operator call.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import bfloat16, float16, float32, int8, int32

from nano_npu.config import MAX_DRAFTS

MIB = 2**20

BLOCK_SIZE = 128  # the one size that every attention kernel takes
MAX_CACHE_ELEMENTS = 2**31 - 1  # in one K or V tensor
MAX_KV_LEN = 262_144
MAX_REQUESTS = 4096  # in one attention call
MAX_RECURRENT_TOKENS = 8  # of one request, in the recurrent delta rule
MAX_DELTA_HEADS = 64  # in the chunk delta rule, like the next
MAX_DELTA_HEAD_SIZE = 128
MAX_TOP_K = 1024
MAX_MATMUL_DIM = 65_535  # K and N of the quantised and grouped matmuls
MAX_STREAMS = 1800  # of an older driver's 2048; each graph holds at least one

HALF = (bfloat16, float16)
FLOAT_DTYPES = (*HALF, float32)
HEAD_SIZES = range(16, 257, 16)
W4A8_INPUTS = range(64, 18433, 64)
COUNTED_SWIGLU_WIDTHS = range(64, 10497, 64)  # of gate and up together, for SwiGLU that stops at the counts
JOINT_ROPE_SIZES = (64, 128)  # the head sizes for which queries and keys rotate in one call
MAX_JOINT_ROPE_HEADS = 76  # theirs together, which must fit on the chip
PARTIAL_ROPE_SIZES = range(32, 897, 32)  # of a head, and of its rotated part
MAX_TOKEN_MAJOR_WIDTH = 65_535  # heads times head size, in the transposing matmul's [T, N, K] before CANN 9.1
PROLOG_HIDDEN_SIZES = (*range(1024, 8193, 1024), 7680)
PROLOG_QUERY_RANKS = (1536, 2048)
PROLOG_KEY_SIZE = 128
LATENT_SIZE = 512
ROPE_SIZE = 64
INDEX_HEAD_SIZE = 128
LATENT_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)

# The first release of CANN with an operator's kernel. Before it, the operator runs as its definition.
FIRST_CANN = {
    "npu_recurrent_gated_delta_rule": "8.5",
    "npu_chunk_gated_delta_rule": "9.1",
    "npu_lightning_indexer": "8.5",
    "npu_sparse_flash_attention": "8.5",
    "npu_mla_prolog_v3": "8.5",
    "npu_moe_gating_top_k_softmax_v2": "9.0",
    "npu_scatter_pa_kv_cache": "9.0",  # the first to write a plain cache
}


A2 = "A2"
A3 = "A3"


class Mc2Limits(NamedTuple):
    """What one chip's dispatch and combine take."""

    num_ranks: Sequence[int]
    max_tokens: int  # of one rank
    hidden_sizes: range
    max_experts: int
    max_top_k: int = 16


MC2 = {
    # Fewer than 16 ranks, 192 and 384 need CANN 9.0.
    A2: Mc2Limits((*range(2, 9), 16, 32, 64, 128, 192, 256, 384), 256, range(32, 7169, 32), 512),
    A3: Mc2Limits(range(2, 769), 512, range(1024, 8193), 1024),
}


class LimitError(ValueError):
    """Something that the card would refuse, or silently get wrong."""


def allow(name: str, value: Any, allowed: Sequence[Any], remedy: str = "") -> None:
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


def up_to(limit: int) -> range:
    return range(1, limit + 1)


def check_engine(dtype: torch.dtype, block_size: int, max_num_seqs: int, num_drafts: int) -> None:
    allow("dtype", dtype, HALF, "use dtype bfloat16 or float16")
    allow("block_size", block_size, [BLOCK_SIZE], "leave block_size unset")
    most = MAX_REQUESTS - 1  # one more may be padding
    allow("max_num_seqs", max_num_seqs, up_to(most), "lower max_num_seqs or raise dp_size")
    allow("num_speculative_tokens", num_drafts, range(MAX_DRAFTS + 1), "draft fewer tokens")


def check_attention(
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    v_head_dim: int,
    rope_dim: int = 0,
    index_head_dim: int = 0,
    index_heads: int = 0,
    index_topk: int = 0,
) -> None:
    """Heads are one rank's. MLA has a `rope_dim`, which `head_dim` includes, and its heads get padded."""
    split = "raise tp_size"
    unfit = "this model can run only with device cpu"
    if rope_dim:
        allow("MLA's rope size", rope_dim, [ROPE_SIZE], unfit)
        allow("MLA's latent size", head_dim - rope_dim, [LATENT_SIZE], unfit)
        allow("MLA's value size", v_head_dim, [LATENT_SIZE], unfit)
        allow("MLA's number of KV heads", num_kv_heads, [1], unfit)
        allow("the number of heads per rank", num_heads, up_to(LATENT_HEADS[-1]), split)
    else:
        allow("the head size", head_dim, HEAD_SIZES, unfit)
        allow("the value head size", v_head_dim, [128, 192] if head_dim == 192 else [head_dim], unfit)
        allow("the number of heads per rank", num_heads, up_to(256), split)
        allow("the number of heads per KV head", num_heads / num_kv_heads, up_to(64), split)
    if index_head_dim:
        allow("index_head_dim", index_head_dim, [INDEX_HEAD_SIZE], unfit)
        allow("the number of indexer heads", index_heads, up_to(64), unfit)
        allow_index_topk("index_topk", index_topk, unfit)


def check_delta_rule(num_key_heads: int, num_heads: int, key_dim: int, value_dim: int) -> None:
    """Heads are one rank's."""
    unfit = "this model can run only with device cpu"
    allow("the delta rule's larger head size", max(key_dim, value_dim), up_to(MAX_DELTA_HEAD_SIZE), unfit)
    allow("the delta rule's number of heads per rank", num_heads, up_to(MAX_DELTA_HEADS), "raise tp_size")
    allow("the delta rule's heads per key head", num_heads / num_key_heads, up_to(MAX_DELTA_HEADS), unfit)


def delta_rule_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of its operands, for activations of this dtype. The kernels have no float16."""
    return bfloat16 if dtype == float16 else dtype


def check_matmul(layer: str, n: int, k: int, num_groups: int, w4a8_kernel: bool) -> None:
    """One rank's part of a quantised or grouped matmul, whose K inputs have `num_groups` scales."""
    allow(f"the longer side of {layer}", max(n, k), up_to(MAX_MATMUL_DIM), "raise tp_size or keep it float")
    if num_groups > 1:
        allow(f"the group size of {layer}", k // num_groups, range(32, k + 1, 32), "quantise it again")
    if w4a8_kernel:
        remedy = "lower tp_size or set enable_expert_parallel"
        allow(f"the number of inputs of the W4A8 layer {layer}", k, W4A8_INPUTS, remedy)


def check_mc2(chip: str, num_ranks: int, hidden_size: int, num_experts: int, top_k: int) -> None:
    limits = MC2[chip]
    remedy = "use another moe_dispatch"
    allow(f"for MC2 on an {chip}, the number of ranks", num_ranks, limits.num_ranks, remedy)
    allow(f"for MC2 on an {chip}, the hidden size", hidden_size, limits.hidden_sizes, remedy)
    expert_counts = range(num_ranks, limits.max_experts + 1, num_ranks)
    allow(f"for MC2 on an {chip}, the number of experts", num_experts, expert_counts, remedy)
    allow("for MC2, the number of experts a token", top_k, up_to(limits.max_top_k), remedy)


def mc2_buffer_mib(
    chip: str, num_ranks: int, num_tokens: int, hidden_size: int, num_experts: int, top_k: int
) -> int:
    """The buffer for `num_tokens` a rank. An A3 refuses a smaller one, but an A2 may overrun it."""
    row_bytes = 2 * hidden_size  # int8 rows get the same room
    if chip == A3:  # where CANN's documentation and its source differ, this takes the larger
        dispatch_bytes = num_experts * _round_up(_round_up(row_bytes, 32) + 64, 512)
        combine_bytes = (top_k + 1) * _round_up(row_bytes, 512)
        half = num_tokens * (dispatch_bytes + combine_bytes)
    else:
        max_rows = num_ranks * num_tokens * min(num_experts // num_ranks, top_k)
        half = max_rows * row_bytes + 2 * MIB
    return _round_up(2 * half, MIB) // MIB  # calls alternate between the two halves


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def fits_nz(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether a [..., K, N] weight is whole NZ tiles, of 16 rows by 32 bytes. int32 means packed int4."""
    if dtype not in (*HALF, int8, int32) or len(shape) < 2:
        return False
    return shape[-2] % 16 == 0 and shape[-1] * dtype.itemsize % 32 == 0


def fits_mla_prolog(dtype: torch.dtype, hidden_size: int, q_rank: int, num_heads: int, key_dim: int) -> bool:
    has_sizes = hidden_size in PROLOG_HIDDEN_SIZES and q_rank in PROLOG_QUERY_RANKS
    has_heads = num_heads in LATENT_HEADS and key_dim == PROLOG_KEY_SIZE
    return dtype == bfloat16 and has_sizes and has_heads


def swiglu_takes_counts(width: int, dtype: torch.dtype) -> bool:
    """Whether the quantising SwiGLU can stop at the experts' counts, for rows of gate and up this wide."""
    return dtype == bfloat16 and width in COUNTED_SWIGLU_WIDTHS


def max_piecewise_sizes(num_pieces: int, num_communicators: int) -> int:
    """How many sizes fit in the device's streams. Each piece is a graph, and collectives add streams."""
    if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV":
        return MAX_STREAMS // (num_pieces * (1 + num_communicators))
    return (MAX_STREAMS - 40 * num_communicators) // (num_pieces * (1 + 2 * num_communicators))


def is_out_of_streams(error: Exception) -> bool:
    signs = ("207008", "Insufficient_Stream_Resources", "Alloc sq cq fail")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
