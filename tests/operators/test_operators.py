"""The operators' cases, on the CPU's kernels and on the definitions alone."""

import pytest
import torch

from nano_npu import cpu, operators
from tests.support.operator_cases import *  # noqa: F403


@pytest.fixture(params=[cpu, operators], ids=["kernels", "definitions"])
def ops(request):
    torch.manual_seed(0)
    return request.param


# These write to their arguments, which the cases that tests/npu shares cannot see.


def test_one_call_writes_keys_and_values(ops):
    k, v = torch.randn(2, 3, 2, 8)
    caches = torch.zeros(2, 4, 5, 2, 8)
    ops.npu_scatter_pa_kv_cache(k, v, *caches, torch.tensor([7, 0, 19]), cache_mode="Norm")
    expected = torch.zeros_like(caches)
    expected[:, [1, 0, 3], [2, 0, 4]] = torch.stack([k, v])
    assert torch.equal(caches, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_joint_rope_works_in_place(ops, dtype):
    q, k = torch.ones(2, 1, 1, 1, 2, dtype=dtype)
    ops.npu_apply_rotary_pos_emb(q, k, torch.zeros_like(q), torch.ones_like(q))  # a quarter turn
    assert q.flatten().tolist() == k.flatten().tolist() == [-1, 1]
