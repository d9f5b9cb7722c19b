"""An operator raises an error for a mode that it does not cover, and has the same traps as the card's."""

import pytest
import torch

from nano_npu import cpu, operators

ROWS, HEADS, IDS = torch.ones(2, 16), torch.ones(2, 1, 16), torch.tensor([[0], [1]], dtype=torch.int32)
BATCH = {"input_layout": "TND", "actual_seq_lengths": [2], "actual_seq_lengths_kv": [2]}
ROUTING = {"expert_num": 2, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
GROUPS = {"group_list": torch.tensor([2]), "group_type": 0, "split_item": 2}
INT8, ONES = torch.ones(16, 16, dtype=torch.int8), torch.ones(16)
STACK, CACHE, SLOTS = torch.ones(1, 16, 4), torch.ones(1, 2, 1, 16), IDS[:, 0]
SPARSE = {"actual_seq_lengths_query": SLOTS, "actual_seq_lengths_key": SLOTS, "block_table": IDS}

# Each call is valid but for one mode, which the card has and we do not.
MODES = [
    lambda ops: ops.npu_mrope(SLOTS.long(), ROWS, ROWS, ROWS, 16, mrope_section=[2, 3, 3]),
    lambda ops: ops.npu_scatter_pa_kv_cache(HEADS, HEADS, CACHE, CACHE, SLOTS),
    lambda ops: ops.npu_transpose_batchmatmul(HEADS, torch.ones(2, 16, 4), perm_x1=[0, 2, 1]),
    lambda ops: ops.npu_fused_infer_attention_score(HEADS, HEADS, HEADS),
    lambda ops: ops.npu_fused_infer_attention_score_v2(HEADS, HEADS, HEADS, **BATCH),
    lambda ops: ops.npu_lightning_indexer(HEADS, CACHE, ROWS[:, :1], **SPARSE),
    lambda ops: ops.npu_quantize(ROWS, ONES, ONES, torch.quint8, -1, False),
    lambda ops: ops.npu_quantize(ROWS, ONES, ONES, torch.qint8, -2, False),
    lambda ops: ops.npu_add_rms_norm_dynamic_quant(ROWS, ROWS, ONES, output_mask=[True, True]),
    lambda ops: ops.npu_dequant_swiglu_quant(ROWS, activate_left=True),
    lambda ops: ops.npu_quant_matmul(INT8, ops.pack(INT8, "npu_quant_matmul"), ONES),
    lambda ops: ops.npu_quant_matmul(
        INT8, ops.pack(INT8, "npu_quant_matmul"), ONES, output_dtype=torch.int32
    ),
    lambda ops: ops.npu_quant_matmul(INT8.view(torch.int32), INT8.view(torch.int32), ONES),
    lambda ops: ops.npu_weight_quant_batchmatmul(
        ROWS, ops.pack(INT8, "npu_weight_quant_batchmatmul"), ONES, None, ONES
    ),
    lambda ops: ops.npu_grouped_matmul(
        [ROWS], [ops.pack(STACK, "npu_grouped_matmul")], **GROUPS | {"split_item": 0}
    ),
    lambda ops: ops.npu_grouped_matmul(
        [ROWS], [ops.pack(STACK, "npu_grouped_matmul")], **GROUPS, group_list_type=2
    ),
    lambda ops: ops.npu_grouped_matmul(
        [ROWS], [ops.pack(STACK, "npu_grouped_matmul")], **GROUPS, scale=[ONES]
    ),
    lambda ops: ops.npu_moe_gating_top_k_softmax(ROWS, torch.tensor([True, False]), 2),
    lambda ops: ops.npu_moe_gating_top_k_softmax_v2(ROWS, renorm=2),
    lambda ops: ops.npu_moe_gating_top_k(ROWS, 2, norm_type=2),
    lambda ops: ops.npu_moe_init_routing_v2(ROWS, IDS, **ROUTING | {"expert_tokens_num_type": 2}),
    lambda ops: ops.npu_moe_init_routing_v2(ROWS, IDS, **ROUTING, quant_mode=0),
    lambda ops: ops.npu_moe_init_routing_v2(ROWS, IDS, **ROUTING, quant_mode=1, scale=ROWS),
    lambda ops: ops.npu_moe_distribute_dispatch_v2(
        ROWS, IDS, "all", 2, 0, 2, x_active_mask=IDS.bool(), comm_alg="fullmesh"
    ),
]


@pytest.mark.parametrize("call", MODES, ids=range(len(MODES)))
def test_an_unknown_mode_is_refused_and_never_ignored(call):
    """The CPU tries its kernel and then the definition, so this covers both."""
    with pytest.raises(NotImplementedError):
        call(cpu)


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
    rows, *_ = cpu.npu_moe_init_routing_v2(ROWS, IDS, active_expert_range=[0, 1], **ROUTING)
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
