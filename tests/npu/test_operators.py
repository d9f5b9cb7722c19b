"""The CPU's operators have the real ones' signatures, and the real ones accept the calls that test them."""

import inspect

import pytest
import torch
import torch_npu
from torch.utils._pytree import tree_map_only

from nano_npu import cpu, operators
from tests.support.operator_cases import *  # noqa: F403


def upload(x):
    """An upload is always dense, but torch_npu tells a transposed weight by its strides."""
    return x.T.to("npu").T if x.dim() == 2 and not x.is_contiguous() else x.to("npu")


class ThroughTorchNpu:
    """Takes and returns CPU tensors. The null device fails a result that is not shaped as torch_npu's."""

    def __getattr__(self, name):
        def call(*args, **kwargs):
            operator = getattr(torch_npu, name)
            uploaded, kwargs = tree_map_only(torch.Tensor, upload, (args, kwargs))
            result = operator(*uploaded, **kwargs)
            for argument, on_host, on_card in zip(
                operator.default._schema.arguments, args, uploaded, strict=False
            ):
                if argument.is_write:
                    on_host.copy_(on_card.cpu())
            return tree_map_only(torch.Tensor, lambda x: x.cpu(), result)

        return call


@pytest.fixture
def ops(values):
    torch.manual_seed(0)
    return ThroughTorchNpu()


@pytest.mark.parametrize("name", operators.__all__)
def test_names_order_and_defaults_are_torch_npus(name):
    real = [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in getattr(torch_npu, name).default._schema.arguments
    ]
    ours = inspect.signature(getattr(cpu, name)).parameters.values()
    assert [(p.name, p.kind is p.KEYWORD_ONLY, p.default) for p in ours] == real
