"""The operators' cases, on the CPU's kernels and on the definitions alone."""

import pytest
import torch

from nano_npu import cpu, operators
from tests.support.operator_cases import *  # noqa: F403


@pytest.fixture(params=[cpu, operators], ids=["kernels", "definitions"])
def ops(request):
    torch.manual_seed(0)
    return request.param
