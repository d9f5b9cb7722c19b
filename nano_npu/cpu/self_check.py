"""Compares a new build with the definitions, because this compiler and processor may be untested.

The calls are small, but together they use every function that csrc/vector.h needs from an instruction set.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from nano_npu import operators
from nano_npu.cpu import extras, kernels
from nano_npu.cpu.packing import INT4, PACKED_DTYPES, Packed, PackedScales

K = 96
N = 72  # more than one item of a matmul, and not a multiple of an item's width
GROUP_SIZE = 32
ROW_COUNTS = (1, 2, 11)  # each count uses different tiles
TOLERANCE = 1e-3  # relative to a result's largest value


class WrongAnswer(Exception):
    """A kernel's result differs from its definition's."""


def check_kernels() -> None:
    # In a new thread, the caller's capture, warm-up and torch modes have no effect.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_check_all).result()


def _check_all() -> None:
    generator = torch.Generator().manual_seed(0)  # torch's global seed is left alone
    floats = partial(torch.randn, generator=generator)
    integers = partial(torch.randint, -128, 128, dtype=torch.int8, generator=generator)

    for m in ROW_COUNTS:
        x = floats(m, K)
        for dtype in PACKED_DTYPES["linear"]:
            _check(extras.linear, x, floats(N, K, dtype=dtype))
        _check(extras.linear, x.bfloat16(), floats(N, K).bfloat16())

        int8 = integers((K, N))
        _check(operators.npu_quant_matmul, integers((m, K)), int8, floats(N), output_dtype=torch.float32)
        weight_only = partial(_check, operators.npu_weight_quant_batchmatmul, x)
        weight_only(int8, floats(N))
        for weight in (int8, integers((K, N // 2)).view(INT4)):
            weight_only(weight, *floats(2, K // GROUP_SIZE, N), antiquant_group_size=GROUP_SIZE)

    # A decode with a prefill, and a decode alone.
    query = floats(20, 3, 32)
    key, value = floats(2, 80, 1, 32).half()
    attention = partial(
        _check, operators.npu_fused_infer_attention_score, num_heads=3, num_key_value_heads=1, scale=0.2
    )
    attention(
        query, key, value, input_layout="TND", actual_seq_lengths=[1, 20], actual_seq_lengths_kv=[41, 80]
    )
    attention(
        query[:1].view(1, 1, -1),
        key.view(2, 40, -1),
        value.view(2, 40, -1),
        block_table=torch.tensor([[1, 0]]).int(),
        block_size=40,
        actual_seq_lengths_kv=[70],
    )

    x = floats(3, 1000)
    _check(operators.npu_rms_norm, x, floats(1000))
    _check(operators.npu_swiglu, x.half())
    _check(extras.argmax, x)
    _check(extras.gumbel, [1, 2], 100)


def _check(definition: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Compare the first result of a kernel with that of its definition."""
    name = definition.__name__
    expected = tree_leaves(definition(*args, **kwargs))[0]
    if name in PACKED_DTYPES:
        x, weight, *rest = args
        if "antiquant_group_size" in kwargs:
            rest = [PackedScales(scales) for scales in rest]
        args = (x, Packed(weight, transposed=name == "linear"), *rest)
    actual = tree_leaves(getattr(kernels, name)(*args, **kwargs))[0]

    tolerance = max(TOLERANCE, torch.finfo(expected.dtype).eps)
    error = (actual - expected).abs().max() / expected.abs().max()
    if not error <= tolerance:  # or NaN
        raise WrongAnswer(f"{name} is off by {error:.1%}")
