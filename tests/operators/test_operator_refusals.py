"""No operator of `nano_npu.cpu` ignores an argument, and each is as unkind as the card."""

import inspect

import pytest
import torch

from nano_npu import cpu, operators

PARAMETERS = {name: inspect.signature(getattr(cpu, name)).parameters for name in operators.__all__}
ROWS, HEADS, IDS = torch.ones(2, 16), torch.ones(2, 1, 16), torch.tensor([[0], [1]], dtype=torch.int32)
BATCH = {"input_layout": "TND", "actual_seq_lengths": [2], "actual_seq_lengths_kv": [2]}


@pytest.mark.parametrize("name", operators.__all__)
def test_every_argument_is_read_or_refused(name):
    body = inspect.getsource(getattr(operators, name)).split(") ->", 1)[1].split('"""')[-1]
    required = [
        [HEADS] if "group" in name else HEADS for p in PARAMETERS[name].values() if p.default is p.empty
    ]
    for argument, parameter in PARAMETERS[name].items():
        if parameter.annotation is Unsupported:
            with pytest.raises(NotImplementedError, match=argument):
                getattr(cpu, name)(*required, **{argument: torch.ones(1)})
        elif argument != "expert_capacity":  # the card reads it only under drop_pad_mode=1
            assert argument in body


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"sparse_mode": 9}, NotImplementedError),
        ({"input_layout": "NSD"}, NotImplementedError),
        ({"atten_mask": torch.zeros(2, 2, dtype=torch.bool)}, NotImplementedError),
        ({"sparse_mode": 3}, ValueError),
        ({"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=torch.int8).tril_()}, ValueError),
        ({"actual_seq_lengths": [1]}, ValueError),
        ({"num_heads": 2}, ValueError),
        ({"query_rope": HEADS}, ValueError),
        ({"block_table": IDS.T + 1, "block_size": 1}, IndexError),
        ({"block_table": IDS.T, "block_size": 128}, ValueError),
    ],
)
def test_attention_refuses(change, error):
    with pytest.raises(error):
        operators.npu_fused_infer_attention_score(HEADS, HEADS, HEADS, **BATCH | change)


def test_rows_that_the_card_leaves_alone_are_nan_under_test(monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", "1")
    rows, *_ = cpu.npu_moe_init_routing_v2(ROWS, IDS, expert_num=2, active_expert_range=[0, 1])
    (y,) = cpu.npu_grouped_matmul(
        [ROWS], [torch.ones(1, 16, 4)], group_list=torch.tensor([1]), group_type=0, split_item=2
    )
    for result in (rows, y):
        assert result.isnan().all(1).tolist() == [False, True]
    values, scales = operators.npu_dequant_swiglu_quant(ROWS, group_index=torch.tensor([1]), quant_mode=1)
    assert scales.isnan().tolist() == [False, True] and values.shape == (2, 8)


def test_the_w4a8_kernel_overwrites_the_rows_that_it_counts():
    x = torch.full((2, 16), 0x35, dtype=torch.int8)
    cpu.npu_grouped_matmul(
        [x],
        [torch.ones(1, 16, 1, dtype=torch.int32)],
        scale=[torch.ones(1, 1, 8, dtype=torch.int64)],
        bias=[torch.ones(1, 8)],
        per_token_scale=[torch.ones(2)],
        group_list=torch.tensor([1]),
        group_type=0,
        split_item=2,
        output_dtype=torch.float16,
    )
    assert x.view(torch.uint8).tolist() == [[0x33] * 8 + [0xDD] * 8, [0x35] * 16]  # 3, and 5 - 8


def test_a_grouped_matmul_needs_its_group_type():
    with pytest.raises(ValueError, match="needs group_type"):
        cpu.npu_grouped_matmul([ROWS], [torch.ones(1, 16, 4)], group_list=torch.tensor([2]), split_item=2)
