"""Our operators' signatures agree with torch_npu's, and its operators accept the calls that test ours."""

import inspect

import pytest
import torch
import torch_npu
from torch.utils._pytree import tree_map_only

from nano_npu import cpu, operators
from nano_npu.operators.attention import V1_NAMES
from nano_npu.operators.limits import A2, A3
from nano_npu.operators.mc2 import mc2_layout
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
    """Ours take a subset of the arguments. An argument that is optional there may be required here."""
    schema = getattr(torch_npu, name).default._schema.arguments
    real = {
        a.name: (a.kwarg_only, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in schema
    }
    ours = dict(inspect.signature(getattr(cpu, name)).parameters)
    if name == "npu_fused_infer_attention_score_v2":  # its options are the first version's, renamed
        v2_names = {v1: v2 for v2, v1 in V1_NAMES.items()}
        first = inspect.signature(operators.npu_fused_infer_attention_score).parameters
        assert list(ours) == ["query", "key", "value", "options"]
        ours = {v2_names.get(argument, argument): p for argument, p in first.items()}
    elif name in operators.MC2_OPERATORS:
        assert ours.pop("layout").kind is inspect.Parameter.VAR_KEYWORD
        assert {*mc2_layout(A2, ""), *mc2_layout(A3, "")} <= real.keys() - ours.keys()

    positional = [argument for argument, p in ours.items() if p.kind is not p.KEYWORD_ONLY]
    assert positional == list(real)[: len(positional)]
    assert {argument for argument, (_, default) in real.items() if default is inspect.Parameter.empty} <= {
        *ours
    }
    for argument, p in ours.items():
        keyword_only, default = real[argument]
        assert keyword_only == (p.kind is p.KEYWORD_ONLY), argument
        assert p.default is p.empty or p.default == default, argument
