"""Each of the limits passes a call that a card takes, and fails calls that it does not."""

from unittest.mock import Mock

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64

from nano_npu import cpu, operators
from nano_npu.attention import AttentionSpec, IndexSpec, LatentSpec
from nano_npu.operators import limits
from nano_npu.operators.common import Checked
from nano_npu.operators.limits import LimitError


def t(*shape, dtype=bfloat16):
    """Of any size, since it holds no values."""
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(values, dtype=int32):
    return torch.tensor(values, dtype=dtype)


PAGES = {"block_table": ints([[1, 2], [3, 0]])}
SPARSE = PAGES | {"layout_query": "TND", "actual_seq_lengths_query": ints([3, 4])}
FUSED = PAGES | {"input_layout": "TND", "block_size": 128, "sparse_mode": 3}
FUSED |= {"atten_mask": t(2048, 2048, dtype=int8)}
LATENT = {"query": t(4, 16, 512), "query_rope": t(4, 16, 64)}
GROUPS = {"group_list": ints([3, 1], int64), "group_list_type": 1, "group_type": 0, "split_item": 2}
INTEGER_GROUPS = GROUPS | {"x": [t(4, 64, dtype=int8)], "output_dtype": bfloat16}
INTEGER_GROUPS |= {"per_token_scale": [t(4, dtype=float32)]}

EXCHANGE = {"expert_ids": ints([[0, 1], [2, 3]]), "ep_world_size": 2, "ep_rank_id": 0, "moe_expert_num": 8}
EXCHANGE |= {"x_active_mask": ints([1, 0], torch.bool), "group_ep": "all", "tp_world_size": 1}
DELTA = {"query": t(4, 2, 128), "key": t(4, 2, 128), "value": t(4, 6, 128), "beta": t(4, 6)}
DELTA |= {"actual_seq_lengths": ints([1, 3]), "g": t(4, 6, dtype=float32), "scale": 0.1}

# An operator, a call within the limits, and (what the error says, the change that breaks a limit).
CASES = [
    ("npu_rms_norm", {"input": t(4, 64), "gamma": t(64)}, [
        ("rank is 1", {"input": t(64)}),
        ("rank is 9", {"input": t(*[1] * 8, 64)}),
        ("input is empty", {"input": t(0, 64)}),
        ("gamma's dtype", {"gamma": t(64, dtype=float16)}),
    ]),
    ("npu_add_rms_norm", {"x1": t(4, 64), "x2": t(4, 64), "gamma": t(64)}, [
        ("gamma's dtype", {"gamma": t(64, dtype=float32)}),
        ("x2.shape", {"x2": t(1, 64)}),
    ]),
    ("npu_add_rms_norm_dynamic_quant", {"x1": t(4, 64), "x2": t(4, 64), "gamma": t(64)}, [
        ("x1's dtype", {"x1": t(4, 64, dtype=float32)}),
        ("beta's dtype", {"beta": t(64, dtype=float32)}),
    ]),
    ("npu_add_rms_norm_quant", {
        "x1": t(4, 64), "x2": t(4, 64), "gamma": t(64), "scales1": t(64), "zero_points1": t(64),
    }, [
        ("scales1's dtype", {"scales1": t(64, dtype=float32)}),
        ("zero_points1.shape", {"zero_points1": t(1)}),
    ]),
    ("npu_dequant_swiglu_quant", {"x": t(4, 64), "group_index": ints([3, 0], int64)}, [
        ("not contiguous", {"x": t(4, 128)[:, :64]}),
        ("with group_index, x's dtype", {"x": t(4, 64, dtype=float16)}),
        ("x's width is 10560", {"x": t(4, 10560)}),
        ("rows in group_index is 5", {"group_index": ints([3, 2], int64)}),
    ]),
    ("npu_moe_gating_top_k_softmax_v2", {"x": t(4, 8), "k": 8, "renorm": 1}, [("k is 9", {"k": 9})]),
    ("npu_swiglu", {"input": t(4, 64)}, [
        ("not contiguous", {"input": t(4, 128)[:, :64]}),
        ("modulo 2", {"input": t(4, 63)}),
    ]),
    ("npu_gelu", {"input": t(4, 64)}, [("dtype", {"input": t(4, 64, dtype=torch.float64)})]),
    ("npu_rotary_mul", {"input": t(1, 2000, 8, 64), "r1": t(1, 2000, 1, 64), "r2": t(1, 2000, 1, 64)}, [
        (r"input.shape\[0\] is 2000", {"input": t(2000, 1, 8, 64)}),
        ("r1's dtype", {"r1": t(1, 2000, 1, 64, dtype=float32)}),
        (r"r1.shape\[3\]", {"r1": t(1, 2000, 1, 32)}),
    ]),
    ("npu_apply_rotary_pos_emb", {
        "query": t(1, 4, 64, 128), "key": t(1, 4, 8, 128), "cos": t(1, 4, 1, 128), "sin": t(1, 4, 1, 128),
    }, [
        ("is 96, but an Ascend card needs 64 or 128", {"query": t(1, 4, 64, 96)}),
        ("key is not contiguous", {"key": t(1, 4, 16, 128)[:, :, :8]}),
        ("heads of query and key is 80", {"key": t(1, 4, 16, 128)}),
    ]),
    ("npu_mrope", {
        "positions": ints([0, 1], int64), "query": t(2, 512), "key": t(2, 256), "cos_sin_cache": t(2, 64),
        "head_size": 256, "mrope_section": [0, 0, 0],
    }, [
        (r"cos_sin_cache.shape\[1\] is 48", {"cos_sin_cache": t(2, 48)}),
        ("a value in positions is 2", {"positions": ints([0, 2], int64)}),
    ]),
    ("npu_scatter_pa_kv_cache", {
        "key": t(2, 2, 64), "value": t(2, 2, 64), "key_cache": t(2, 128, 2, 64),
        "value_cache": t(2, 128, 2, 64), "slot_mapping": ints([0, 255]), "cache_mode": "Norm",
    }, [
        ("the default writes tiles", {"cache_mode": "PA_NZ"}),
        ("value is not contiguous", {"value": t(2, 6, 64)[:, 4:]}),
        ("a value in slot_mapping is 256", {"slot_mapping": ints([0, 256])}),
    ]),
    ("npu_kv_rmsnorm_rope_cache", {
        "kv": t(2, 1, 1, 576), "gamma": t(512), "cos": t(2, 1, 1, 64), "sin": t(2, 1, 1, 64),
        "index": ints([0, 255], int64), "k_cache": t(2, 128, 1, 64), "ckv_cache": t(2, 128, 1, 512),
        "cache_mode": "PA",
    }, [
        ("index's dtype", {"index": ints([0, 255])}),
        ("ckv_cache.shape", {"k_cache": t(2, 128, 1, 512), "ckv_cache": t(2, 128, 1, 64)}),
        ("the default is not paged", {"cache_mode": "Norm"}),
    ]),
    ("npu_transpose_batchmatmul", {
        "input": t(128, 4, 512), "weight": t(128, 512, 128), "perm_x1": [0, 1, 2],
    }, [
        ("put the heads first", {"input": t(4, 128, 512), "perm_x1": [1, 0, 2]}),
        ("weight is not contiguous", {"weight": t(128, 128, 512).mT}),
    ]),
    ("npu_mla_prolog_v3", {
        "token_x": t(2, 1024, dtype=int8), "weight_dq": t(1024, 1536, dtype=int8),
        "weight_uq_qr": t(1536, 384, dtype=int8), "weight_uk": t(2, 128, 512),
        "weight_dkv_kr": t(1024, 576, dtype=int8), "rmsnorm_gamma_cq": t(1536), "rmsnorm_gamma_ckv": t(512),
        "rope_sin": t(2, 64), "rope_cos": t(2, 64), "kv_cache": t(2, 128, 1, 512),
        "kr_cache": t(2, 128, 1, 64), "cache_index": ints([0, 255], int64), "weight_quant_mode": 2,
        "dequant_scale_x": t(2, 1, dtype=float32), "dequant_scale_w_dq": t(1, 1536, dtype=float32),
        "dequant_scale_w_uq_qr": t(1, 384, dtype=float32), "dequant_scale_w_dkv_kr": t(1, 576, dtype=float32),
    }, [
        ("weight_uk's dtype", {"weight_uk": t(2, 128, 512, dtype=float16)}),
        ("is 512, but an Ascend card needs 1536", {"weight_dq": t(1024, 512, dtype=int8)}),
        ("dequant_scale_x's rank", {"dequant_scale_x": t(2, dtype=float32)}),
        ("a value in cache_index is -1", {"cache_index": ints([0, -1], int64)}),
    ]),
    ("npu_interleave_rope", {"x": t(4, 8, 1, 64), "cos": t(4, 1, 1, 64), "sin": t(4, 1, 1, 64)}, [
        ("is 32, but an Ascend card needs 64", {"x": t(4, 8, 1, 32)}),
    ]),
    ("npu_scatter_nd_update_", {
        "input": t(256, 2, 64), "indices": ints([[0], [255]]), "updates": t(2, 2, 64),
    }, [
        ("a value in indices is -1", {"indices": ints([[0], [-1]])}),
        ("a value in indices is 256", {"indices": ints([[0], [256]])}),
        ("rank is 1", {"indices": ints([0, 1])}),
        ("updates's dtype", {"updates": t(2, 2, 64, dtype=float32)}),
    ]),
    ("npu_top_k_top_p", {"logits": t(2, 5000), "p": t(2), "k": ints([1, 1024])}, [
        ("a value in k is 1025", {"k": ints([1, 1025])}),
        ("p's dtype", {"p": t(2, dtype=float32)}),
        ("p is missing", {"p": None, "k": None}),
    ]),
    ("npu_fused_infer_attention_score", FUSED | {
        "query": t(4, 8, 128), "key": t(4, 128, 256), "value": t(4, 128, 256), "num_heads": 8,
        "num_key_value_heads": 2, "actual_seq_lengths": [3, 4], "actual_seq_lengths_kv": [200, 1],
    }, [
        ("query's dtype is torch.float32", {"query": t(4, 8, 128, dtype=float32)}),
        ("query is not contiguous", {"query": t(4, 12, 128)[:, :8]}),
        ("head size is 72", {"query": t(4, 8, 72), "key": t(4, 128, 144), "value": t(4, 128, 144)}),
        (r"key.shape\[1\] is 128", {"key": t(4, 128, 2, 128)}),
        (r"key.shape\[1\] is 16", {"key": t(4, 16, 256)}),
        ("lower num_blocks", {"key": t(2**16, 128, 256), "value": t(2**16, 128, 256)}),
        ("block_size is 0", {"block_size": 0}),
        ("must be a list on the host", {"actual_seq_lengths_kv": ints([200, 1])}),
        ("must be a list on the host", {"actual_seq_lengths": ints([3, 4])}),
        ("pass running totals", {"actual_seq_lengths": [3, 1]}),
        ("padding too", {"actual_seq_lengths": [2, 3]}),
        ("length of actual_seq_lengths_kv", {"actual_seq_lengths_kv": [200]}),
        ("is 257", {"actual_seq_lengths_kv": [257, 1]}),
        ("new tokens too", {"actual_seq_lengths_kv": [2, 1]}),
        ("block_table's dtype", {"block_table": ints([[1, 2], [3, 0]], int64)}),
        ("a value in block_table is 4", {"block_table": ints([[1, 2], [4, 0]])}),
        ("sparse_mode is 2", {"sparse_mode": 2}),
        ("input_layout is NTD", {"input_layout": "NTD"}),
        ("atten_mask.shape", {"atten_mask": t(4, 256, dtype=int8)}),
        ("atten_mask must be None", {"sparse_mode": 0}),
    ]),
    ("npu_fused_infer_attention_score_v2", FUSED | LATENT | {
        "key": t(4, 1, 128, 512), "value": t(4, 1, 128, 512), "key_rope": t(4, 1, 128, 64),
        "num_query_heads": 16, "num_key_value_heads": 1, "actual_seq_qlen": [3, 4],
        "actual_seq_kvlen": [9, 1],
    }, [
        ("pad the heads", {"query": t(4, 12, 512), "query_rope": t(4, 12, 64), "num_query_heads": 12}),
        ("key_rope is missing", {"key_rope": None}),
        ("softmax_lse_flag", {"return_softmax_lse": True}),
    ]),
    ("npu_lightning_indexer", SPARSE | {
        "query": t(4, 64, 128), "key": t(4, 128, 1, 128), "weights": t(4, 64),
        "layout_key": "PA_BSND", "actual_seq_lengths_key": ints([200, 1]),
    }, [
        ("sparse_count is 2049", {"sparse_count": 2049}),
        ("sparse_mode is 4", {"sparse_mode": 4}),
        ("weights's dtype", {"weights": t(4, 64, dtype=float32)}),
        ("pass running totals", {"actual_seq_lengths_query": ints([3, 1])}),
        ("is 257", {"actual_seq_lengths_key": ints([257, 1])}),
    ]),
    ("npu_sparse_flash_attention", SPARSE | LATENT | {
        "key": t(4, 128, 1, 512), "value": t(4, 128, 1, 512), "key_rope": t(4, 128, 1, 64),
        "sparse_indices": t(4, 1, 2048, dtype=int32), "scale_value": 0.1, "attention_mode": 2,
        "layout_kv": "PA_BSND", "actual_seq_lengths_kv": ints([200, 1]),
    }, [
        ("attention_mode is 0", {"attention_mode": 0}),
        ("layout_kv is BSND", {"layout_kv": "BSND"}),
    ]),
    ("npu_quantize", {
        "input": t(4, 64), "scales": t(64), "zero_points": t(64), "dtype": torch.qint8, "axis": -1,
        "div_mode": False,
    }, [
        ("scales's dtype", {"scales": t(64, dtype=float32)}),
        ("zero_points.shape", {"zero_points": t(1)}),
    ]),
    ("npu_dynamic_quant", {"input": t(4, 64)}, [("dtype", {"input": t(4, 64, dtype=float32)})]),
    ("npu_quant_matmul", {
        "x1": t(4, 64, dtype=int8), "x2": t(64, 32, dtype=int8), "scale": t(32, dtype=float32),
        "output_dtype": bfloat16,
    }, [
        ("is 65536", {"x2": t(64, 65536, dtype=int8)}),
        ("scale's dtype", {"scale": t(32, dtype=int64)}),
        ("scale's rank", {"scale": t(32, 1, dtype=float32)}),
        ("bias's dtype", {"output_dtype": float16, "bias": t(32, dtype=float32)}),
        ("output_dtype", {"output_dtype": float32}),
    ]),
    ("npu_weight_quant_batchmatmul", {
        "x": t(4, 64), "weight": t(64, 32, dtype=int8), "antiquant_scale": t(32),
    }, [
        ("bias's dtype", {"bias": t(32)}),
        ("antiquant_scale's dtype", {"antiquant_scale": t(32, dtype=float32)}),
        ("antiquant_group_size is 64", {"antiquant_group_size": 64}),
    ]),
    ("npu_grouped_matmul", GROUPS | {"x": [t(4, 64)], "weight": [t(2, 64, 32)]}, [
        ("split_item is 0", {"split_item": 0}),
        ("group_list must be a tensor", {"group_list": [3, 1]}),
        ("group_list's dtype", {"group_list": ints([3, 1])}),
        ("rows in group_list is 5", {"group_list": ints([3, 2], int64)}),
        ("group_list_type is 1", {"weight": [t(1, 64, 32)], "group_list": ints([4], int64)}),
        ("antiquant_offset is missing",
         {"weight": [t(2, 64, 32, dtype=int8)], "antiquant_scale": [t(2, 32)]}),
    ]),
    ("npu_grouped_matmul", INTEGER_GROUPS | {"weight": [t(2, 64, 32, dtype=int8)], "scale": [t(2, 32)]}, [
        ("scale's dtype", {"scale": [t(2, 32, dtype=float32)]}),
    ]),
    ("npu_grouped_matmul", INTEGER_GROUPS | {
        "weight": [t(2, 64, 4, dtype=int32)], "scale": [t(2, 1, 32, dtype=int64)],
        "bias": [t(2, 32, dtype=float32)],
    }, [
        ("scale's rank", {"scale": [t(2, 32, dtype=int64)]}),
        ("bias is missing", {"bias": None}),
        ("x's width is 96", {"x": [t(4, 96, dtype=int8)], "weight": [t(2, 96, 4, dtype=int32)]}),
    ]),
    ("npu_recurrent_gated_delta_rule", DELTA | {
        "state": t(4, 6, 128, 128), "ssm_state_indices": ints([0, 1, 2, 3]),
    }, [
        ("query's dtype", {"query": t(4, 2, 128, dtype=float16)}),
        ("g's dtype", {"g": t(4, 6)}),
        ("pass lengths, not totals", {"actual_seq_lengths": ints([1, 4])}),
        ("a value in actual_seq_lengths is 0", {"actual_seq_lengths": ints([0, 4])}),
        ("a slot for each", {"state": t(3, 6, 128, 128)}),
        ("a value in ssm_state_indices is -1", {"ssm_state_indices": ints([0, 1, 2, -1])}),
        ("a value in num_accepted_tokens is 0", {"num_accepted_tokens": ints([0, 1])}),
    ]),
    ("npu_chunk_gated_delta_rule", DELTA | {"initial_state": t(2, 6, 128, 128)}, [
        ("initial_state's dtype", {"initial_state": t(2, 6, 128, 128, dtype=float32)}),
        ("head size is 256", {"value": t(4, 6, 256)}),
    ]),
    ("npu_moe_gating_top_k_softmax", {"x": t(4, 8), "k": 8}, [("k is 9", {"k": 9})]),
    ("npu_moe_gating_top_k", {"x": t(4, 16), "k": 4, "group_count": 4}, [
        ("group_count is 2", {"group_count": 8}),
        ("bias's dtype", {"bias": t(16, dtype=float32)}),
    ]),
    ("npu_moe_init_routing_v2", {
        "x": t(2, 64), "expert_idx": ints([[0], [7]]), "expert_num": 8, "quant_mode": -1,
        "expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "active_expert_range": [0, 4],
    }, [
        ("caches its first default", {"active_expert_range": []}),
        ("default differs by version", {"quant_mode": None}),
        ("a value in expert_idx is 8", {"expert_idx": ints([[0], [8]])}),
    ]),
    ("npu_moe_distribute_dispatch_v2", EXCHANGE | {"x": t(2, 1024), "quant_mode": 2}, [
        ("quant_mode is 1", {"quant_mode": 1}),
        ("A3, the hidden size is 512", {"x": t(2, 512)}),
        ("A2, the hidden size is 8192", {"x": t(2, 8192), "comm_alg": "fullmesh"}),
        ("A2, the number of ranks is 12", {"ep_world_size": 12, "comm_alg": "fullmesh"}),
        ("the number of experts is 9", {"moe_expert_num": 9}),
        ("experts per token is 17", {"expert_ids": t(2, 17, dtype=int32)}),
        (r"shape\[0\] is 513", {"x": t(513, 1024), "expert_ids": t(513, 2, dtype=int32)}),
        ("a value in expert_ids is 8", {"expert_ids": ints([[0, 1], [2, 8]])}),
        ("must come first", {"x_active_mask": ints([0, 1], torch.bool)}),
    ]),
    ("npu_moe_distribute_combine_v2", EXCHANGE | {
        "expand_x": t(8, 1024), "assist_info_for_combine": t(1024, dtype=int32),
        "ep_send_counts": t(8, dtype=int32), "expert_scales": t(2, 2, dtype=float32),
        "tp_send_counts": t(1, dtype=int32),
    }, [
        ("expert_scales's dtype", {"expert_scales": t(2, 2)}),
        (r"expand_x.shape\[0\] is 4", {"expand_x": t(4, 1024)}),
        ("tp_send_counts is missing", {"tp_send_counts": None}),
    ]),
    ("npu_moe_token_unpermute", {
        "permuted_tokens": t(2, 64), "sorted_indices": ints([1, 0]), "probs": t(1, 2),
    }, [
        ("a value in sorted_indices is -1", {"sorted_indices": ints([1, -1])}),
    ]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "call", "faults"), CASES, ids=[case[0] for case in CASES])
def test_calls(name, call, faults):
    ops = Mock()
    operator = getattr(Checked(ops, lambda: True), name)
    assert operator(**call) is getattr(ops, name).return_value
    for message, change in faults:
        with pytest.raises(LimitError, match=f"^{name}: .*{message}"):
            operator(**call | change)
    assert len(ops.mock_calls) == 1


def test_every_operator_has_a_rule():
    assert {name for name, *_ in CASES} == set(operators.__all__)


def test_a_default_that_differs_by_version_must_be_passed():
    call = next(call for name, call, _ in CASES if name == "npu_moe_init_routing_v2").copy()
    del call["quant_mode"]
    with pytest.raises(LimitError, match="default differs by version"):
        Checked(Mock(), lambda: True).npu_moe_init_routing_v2(**call)


@pytest.mark.parametrize(("name", "call"), [case[:2] for case in CASES], ids=[case[0] for case in CASES])
def test_no_operator_ignores_an_unknown_keyword(name, call):
    """The calls are valid otherwise. MC2 takes any keyword as part of its layout, and checks the layout."""
    error = NotImplementedError if name in operators.MC2_OPERATORS else TypeError
    for ops in (operators, cpu):
        with pytest.raises(error, match="unheard_of"):
            getattr(ops, name)(**call, unheard_of=[t(1)])


def test_values_are_not_read_during_a_capture():
    ops = Mock()
    Checked(ops, lambda: False).npu_scatter_nd_update_(t(8, 64), t(2, 1, dtype=int32), t(2, 64))
    ops.npu_scatter_nd_update_.assert_called_once()


def checker(spec_class):
    return lambda **fields: spec_class(**fields).check_limits()


ENGINE = limits.check_engine, {"dtype": bfloat16, "block_size": 128, "max_num_seqs": 4095}
GQA = checker(AttentionSpec), {"num_heads": 64, "num_kv_heads": 1, "head_dim": 256, "scale": 1}
MLA = checker(LatentSpec), {"num_heads": 64, "latent_dim": 512, "rope_dim": 64, "scale": 1}
DSA = checker(IndexSpec), {"num_heads": 64, "head_dim": 128, "top_k": 2048}


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [
        (ENGINE, {"dtype": float32}, "use dtype bfloat16"),
        (
            ENGINE,
            {"block_size": 16},
            "block_size is 16, but an Ascend card needs 128; leave block_size unset",
        ),
        (ENGINE, {"max_num_seqs": 4096}, "needs 1 to 4095"),
        (GQA, {"head_dim": 72}, "in steps of 16"),
        (GQA, {"num_heads": 128}, "per KV head"),
        (MLA, {"latent_dim": 256}, "latent size"),
        (MLA, {"rope_dim": 32}, "rope size"),
        (MLA, {"num_heads": 256}, "raise tp_size"),
        (DSA, {"head_dim": 64}, "index_head_dim"),
        (DSA, {"num_heads": 65}, "indexer heads"),
        (DSA, {"top_k": 2500}, "index_topk"),
    ],
)
def test_start_up(start, change, message):
    check, options = start
    check(**options)
    with pytest.raises(LimitError, match=message):
        check(**options | change)


@pytest.mark.parametrize(("dtype", "width"), [(bfloat16, 16), (int8, 32), (int32, 8)])
def test_nz_takes_whole_tiles(dtype, width):
    assert limits.fits_nz((3, 16, width), dtype)
    assert not limits.fits_nz((8, width), dtype)
    assert not limits.fits_nz((16, width // 2), dtype)
    assert not limits.fits_nz((16, width), float32)


@pytest.mark.parametrize(("mode", "sizes"), [("AIV", 18), ("HOST", 11)])
def test_the_stream_budget_of_48_layers_is_vllm_ascends(monkeypatch, mode, sizes):
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", mode)
    assert limits.max_piecewise_sizes(49, 1) == sizes


def test_running_out_of_streams_is_told_from_other_errors():
    assert limits.is_out_of_streams(RuntimeError("capture failed, error code is 207008"))
    assert not limits.is_out_of_streams(RuntimeError("out of memory"))
