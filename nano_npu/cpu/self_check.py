"""Holds a fresh build to the definitions, since no test has met this machine's compiler and processor.

The calls are small, and between them they use everything that csrc/vector.h asks of an instruction set.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from nano_npu import operators
from nano_npu.cpu import extras, kernels
from nano_npu.cpu.packing import INT4, PACKED_DTYPES, Packed, PackedScales

K = 96
N = 72  # more than one item of a matmul, and no whole number of them
GROUP_SIZE = 32
ROW_COUNTS = (1, 2, 11)  # each has tiles of its own
TOLERANCE = 1e-3  # as a share of a result's largest value

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]  # a definition and its arguments


class WrongAnswer(Exception):
    """A kernel's result differs from its definition's."""


def check_kernels() -> None:
    # A thread of its own is outside the caller's capture, warm-up and torch modes.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_check_all).result()


def _check_all() -> None:
    inputs = _Inputs()
    for calls in (_matmuls(inputs), _attention(inputs), _others(inputs)):
        for definition, args, kwargs in calls:
            _check(definition, args, kwargs)


def _check(definition: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = definition.__name__
    expected = _first(definition(*args, **kwargs))
    if name in PACKED_DTYPES:
        x, weight, *rest = args
        if "antiquant_group_size" in kwargs:
            rest = [PackedScales(scales) for scales in rest]
        args = (x, Packed(weight, transposed=name == "linear"), *rest)
    actual = _first(getattr(kernels, name)(*args, **kwargs))

    tolerance = max(TOLERANCE, torch.finfo(expected.dtype).eps)
    error = (actual - expected).abs().max() / expected.abs().max()
    if not error <= tolerance:  # or NaN
        raise WrongAnswer(f"{name} is off by {error:.1%}")


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


class _Inputs:
    """Random tensors, which leave torch's global seed alone."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, generator=self.generator)

    def bytes(self, *shape: int) -> Tensor:
        return torch.randint(-128, 128, shape, dtype=torch.int8, generator=self.generator)


def _matmuls(inputs: _Inputs) -> Iterator[Call]:
    for m in ROW_COUNTS:
        x = inputs.floats(m, K)
        for dtype in PACKED_DTYPES["linear"]:
            yield extras.linear, (x, inputs.floats(N, K, dtype=dtype)), {}
        yield extras.linear, (x.bfloat16(), inputs.floats(N, K, dtype=torch.bfloat16)), {}

        int8 = inputs.bytes(K, N)
        scale = inputs.floats(N)
        yield operators.npu_quant_matmul, (inputs.bytes(m, K), int8, scale), {"output_dtype": torch.float32}
        yield operators.npu_weight_quant_batchmatmul, (x, int8, scale), {}
        for weight in (int8, inputs.bytes(K, N // 2).view(INT4)):
            args = (x, weight, inputs.floats(K // GROUP_SIZE, N), inputs.floats(K // GROUP_SIZE, N))
            yield operators.npu_weight_quant_batchmatmul, args, {"antiquant_group_size": GROUP_SIZE}


def _attention(inputs: _Inputs) -> Iterator[Call]:
    """A decode with a prefill, and a decode alone."""
    query = inputs.floats(20, 3, 32)
    key = inputs.floats(80, 1, 32, dtype=torch.float16)
    value = inputs.floats(80, 1, 32, dtype=torch.float16)
    heads = {"input_layout": "TND", "num_heads": 3, "num_key_value_heads": 1, "scale": 0.2}
    lengths = {"actual_seq_lengths": [1, 20], "actual_seq_lengths_kv": [41, 80]}
    yield operators.npu_fused_infer_attention_score, (query, key, value), heads | lengths

    pages = {
        "input_layout": "BSH",
        "block_table": torch.tensor([[1, 0]], dtype=torch.int32),
        "block_size": 40,
    }
    args = (query[:1].view(1, 1, -1), key.view(2, 40, -1), value.view(2, 40, -1))
    yield operators.npu_fused_infer_attention_score, args, heads | pages | {"actual_seq_lengths_kv": [70]}


def _others(inputs: _Inputs) -> Iterator[Call]:
    x = inputs.floats(3, 1000)
    yield operators.npu_rms_norm, (x, inputs.floats(1000)), {}
    yield operators.npu_swiglu, (x.half(),), {}
    yield extras.argmax, (x,), {}
    yield extras.gumbel, ([1, 2], 100), {}
