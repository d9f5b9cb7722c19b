"""Each operator against a formula that shares no code with it.

A test module takes these cases with `import *`, and gives them its operators as the fixture `ops`.
"""

import math
from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, int8, int32

from tests.support.delta_cases import *  # noqa: F403

FLOATS = [float32, float16, bfloat16]
TEMPLATE = torch.ones(2048, 2048, dtype=int8).triu_(1)


def randn(*shape, dtype=float16):
    return torch.randn(shape).to(dtype)


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=int8)


def ints(values):
    return torch.tensor(values, dtype=int32)


def assert_rounds_to(actual, exact, dtype):
    """`actual` is `exact`, to within float32's sums and one rounding to `dtype`."""
    assert (actual.dtype, actual.is_contiguous()) == (dtype, True)
    slack = 2e-6 * float(exact.abs().max())
    torch.testing.assert_close(actual.double(), exact.double(), rtol=torch.finfo(dtype).eps, atol=slack)


def assert_quantises(actual, exact, low=-128, high=127):
    assert (actual - exact.double().clamp(low, high)).abs().max() <= 0.5001


def pack_int4(values):
    """Eight values to an int32, the first in the lowest four bits."""
    nibbles = (values.numpy().astype(np.int64) % 16).reshape(*values.shape[:-1], -1, 8)
    return torch.from_numpy(
        (nibbles * 16 ** np.arange(8)).sum(-1).astype(np.uint32, order="C").view(np.int32)
    )


def as_int64_scale(scale):
    return torch.from_numpy(scale.numpy().view(np.uint32).astype(np.int64))


# Vector operators


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "gamma_rank"), [((5, 48), 1), ((2, 3, 4, 16), 1), ((3, 4, 16), 2)])
def test_rms_norms(ops, dtype, shape, gamma_rank):
    x, residual = (randn(*shape, dtype=dtype) / 512 for _ in range(2))  # so small that epsilon counts
    gamma = randn(*shape[-gamma_rank:], dtype=dtype)
    y, rstd = ops.npu_rms_norm(x, gamma)
    assert_rounds_to(y, F.rms_norm(x.double(), gamma.shape, gamma.double(), 1e-6), dtype)
    assert_rounds_to(x.float() * rstd, F.rms_norm(x.double(), gamma.shape, eps=1e-6), float32)

    y, _, total = ops.npu_add_rms_norm(x, residual, gamma, 1e-5)
    exact = x.double() + residual.double()
    assert_rounds_to(y, F.rms_norm(exact, gamma.shape, gamma.double(), 1e-5), dtype)
    assert torch.equal(total, x + residual)


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations(ops, dtype):
    x = randn(6, 10, dtype=dtype) * 3
    v = x.double()
    assert_rounds_to(ops.npu_swiglu(x), v[:, :5] / (1 + (-v[:, :5]).exp()) * v[:, 5:], dtype)
    assert_rounds_to(ops.npu_gelu(x), v / 2 * (1 + (v / 2**0.5).erf()), dtype)
    inner = (2 / math.pi) ** 0.5 * (v + 0.044715 * v**3)
    assert_rounds_to(ops.npu_gelu(x, approximate="tanh"), v / 2 * (1 + inner.tanh()), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_ropes_multiply_complex_numbers(ops, dtype):
    x, angles = randn(1, 7, 3, 64, dtype=dtype), torch.randn(1, 7, 1, 32)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    turn, v = torch.complex(cos.double(), sin.double()), x.double()
    halves = torch.complex(v[..., :32], v[..., 32:]) * turn
    pairs = torch.complex(v[..., ::2], v[..., 1::2]) * turn

    twice = cos.repeat(1, 1, 1, 2), sin.repeat(1, 1, 1, 2)
    assert_rounds_to(ops.npu_rotary_mul(x, *twice), torch.cat((halves.real, halves.imag), -1), dtype)
    y = ops.npu_interleave_rope(*(t.reshape(7, -1, 1, 64) for t in (x, *twice)))
    assert_rounds_to(y, torch.cat((pairs.real, pairs.imag), -1).view(7, 3, 1, 64), dtype)


def angles(num_tokens, size, dtype):
    """cos and sin [T, size], as two equal halves, and the same as complex numbers [T, size / 2]."""
    angle = torch.randn(num_tokens, size // 2)
    cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)
    return cos.repeat(1, 2), sin.repeat(1, 2), torch.complex(cos.double(), sin.double())


def turned(real, imaginary, turn):
    y = torch.complex(real.double(), imaginary.double()) * turn
    return torch.cat((y.real, y.imag), -1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_ropes_of_queries_and_keys_together(ops, dtype):
    q, k = randn(7, 3, 64, dtype=dtype), randn(7, 1, 64, dtype=dtype)
    cos, sin, turn = angles(7, 64, dtype)
    ys = ops.npu_apply_rotary_pos_emb(
        q[None].clone(), k[None].clone(), cos[None, :, None], sin[None, :, None]
    )
    for x, y in zip((q, k), ys, strict=True):
        assert_rounds_to(y[0], turned(*x.chunk(2, -1), turn[:, None]), dtype)

    cos, sin, turn = angles(9, 32, dtype)
    table, positions = torch.cat((cos[:, :16], sin[:, :16]), 1), torch.randperm(9)[:7]
    ys = ops.npu_mrope(positions, q.flatten(1), k.flatten(1), table, 64, mrope_section=[0, 0, 0])
    for x, y in zip((q, k), ys, strict=True):
        exact = torch.cat((turned(x[..., :16], x[..., 16:32], turn[positions, None]), x[..., 32:]), -1)
        assert_rounds_to(y, exact.flatten(1), dtype)


@pytest.mark.parametrize("perm_x1", [[0, 1, 2], [1, 0, 2]])
def test_transposing_matmul(ops, perm_x1):
    x, w = randn(3, 5, 32), randn(3, 32, 16)
    y = ops.npu_transpose_batchmatmul(x.permute(perm_x1).contiguous(), w, perm_x1=perm_x1, perm_y=[1, 0, 2])
    assert_rounds_to(y, torch.einsum("ntk,nkf->tnf", x.double(), w.double()), float16)


def test_the_latent_is_normed_and_its_key_rotated_into_their_slots(ops):
    kv, gamma, slots = randn(3, 576) / 256, randn(512), torch.tensor([17, 0, 5])
    cos, sin, turn = angles(3, 64, float16)
    keys, latents, _, _ = ops.npu_kv_rmsnorm_rope_cache(
        *(kv[:, None, None], gamma, cos[:, None, None], sin[:, None, None], slots),
        *(torch.zeros(2, 16, 1, size, dtype=float16) for size in (64, 512)),
        cache_mode="PA",
    )
    exact = torch.zeros(32, 576, dtype=torch.float64)
    exact[slots, :512] = F.rms_norm(kv[:, :512].double(), [512], gamma.double(), 1e-5)
    exact[slots, 512:] = turned(kv[:, 512::2], kv[:, 513::2], turn)
    assert_rounds_to(latents.view(32, 512), exact[:, :512], float16)
    assert_rounds_to(keys.view(32, 64), exact[:, 512:], float16)


@pytest.mark.parametrize("dtype", [*FLOATS, int8])
def test_scatter(ops, dtype):
    cache, indices, updates = integers(5, 3, 4).to(dtype), ints([[4], [0], [2]]), integers(3, 3, 4).to(dtype)
    expected = cache.clone()
    for (slot,), update in zip(indices.tolist(), updates, strict=True):
        expected[slot] = update
    assert torch.equal(ops.npu_scatter_nd_update_(cache, indices, updates), expected)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("slot", [-1, 5])
def test_scatter_refuses_a_slot_outside_the_cache(ops, dtype, slot):
    with pytest.raises(IndexError):
        ops.npu_scatter_nd_update_(randn(5, 4, dtype=dtype), ints([[slot]]), randn(1, 4, dtype=dtype))


@pytest.mark.parametrize(
    ("p", "k"), [([0.9, 0.3, 0.0], None), (None, [1, 7, 50]), ([1.0, 0.5, 0.8], [9, 3, 20])]
)
def test_top_k_top_p(ops, p, k):
    logits = torch.randn(3, 50) * 2
    kept = ops.npu_top_k_top_p(logits, p and torch.tensor(p), k and ints(k))
    for row in range(3):
        best = logits[row].argsort(descending=True)[: k[row] if k else None]
        mass = list(accumulate(logits[row, best].double().softmax(0).tolist()))
        best = best[: 1 + sum(total < p[row] for total in mass)] if p else best
        assert torch.equal(kept[row], torch.full((50,), -torch.inf).index_put_((best,), logits[row, best]))


def test_top_k_keeps_ties(ops):
    kept = ops.npu_top_k_top_p(torch.tensor([[2.0, 1.0, 3.0, 2.0]]), None, ints([2]))
    assert kept.tolist() == [[2, -math.inf, 3, 2]]


# Attention


def attention(q, k, v, scale, visible=None):
    """One request, with tensors as [tokens, heads, size] and `visible` as [queries, keys]."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True).transpose(0, 1)


def causal(num_queries, num_keys):
    return torch.ones(num_queries, num_keys, dtype=torch.bool).tril(num_keys - num_queries)


def paged(requests, block):
    """Requests of [tokens, heads, size] as a shuffled cache [P, block, heads, size], and its table."""
    width = max(-(-len(x) // block) for x in requests)
    table = torch.arange(len(requests) * width, 0, -1, dtype=int32).view(-1, width)
    cache = torch.full((table.numel() + 1, block, *requests[0].shape[1:]), torch.nan, dtype=requests[0].dtype)
    for row, request in zip(table, requests, strict=True):
        for position, token in enumerate(request):
            cache[row[position // block], position % block] = token
    return cache, table


def one_request(q, k):
    return {"input_layout": "TND", "actual_seq_lengths": [len(q)], "actual_seq_lengths_kv": [len(k)]}


def test_a_decode_with_every_default(ops):
    q, k, v = randn(2, 1, 16), randn(2, 9, 16), randn(2, 9, 16)
    exact = (q.double() @ k.double().mT).softmax(-1) @ v.double()
    pages = {"block_table": ints([[0], [1]]), "block_size": 9}
    out, _ = ops.npu_fused_infer_attention_score(q, k, v, actual_seq_lengths_kv=[9, 9], **pages)
    assert_rounds_to(out, exact, float16)
    out, _ = ops.npu_fused_infer_attention_score_v2(q, k, v, actual_seq_kvlen=[9, 9], **pages)
    assert_rounds_to(out, exact, float16)


def test_attention_stays_exact_at_huge_scores(ops):
    q, k, v = randn(8, 1, 128), randn(64, 1, 128), torch.ones(64, 1, 128, dtype=float16)
    k[1::2] = k[::2]
    assert torch.equal(
        ops.npu_fused_infer_attention_score(q, k, v, scale=4096.0, **one_request(q, k))[0], v[:8]
    )


@pytest.mark.parametrize("layout", ["TND", "TND_NTD"])
def test_attention_layouts_and_lse(ops, layout):
    q, k, v = randn(2, 3, 4, 16), randn(2, 5, 2, 16), randn(2, 5, 2, 16)
    out, lse = ops.npu_fused_infer_attention_score_v2(
        *(x.flatten(0, 1) for x in (q, k, v)),
        num_query_heads=4,
        num_key_value_heads=2,
        softmax_scale=0.3,
        input_layout=layout,
        return_softmax_lse=True,
        actual_seq_qlen=[3, 6],
        actual_seq_kvlen=[5, 10],
    )
    exact = torch.cat([attention(*request, 0.3) for request in zip(q, k, v, strict=True)])
    assert_rounds_to(out, exact if layout == "TND" else exact.transpose(0, 1), float16)
    scores = torch.einsum("bsnd,blnd->bsnl", q.double(), k.double().repeat_interleave(2, 2)) * 0.3
    assert_rounds_to(lse, scores.exp().sum(-1, keepdim=True).log().flatten(0, 1), float32)


@pytest.mark.parametrize("mode", [0, 3, 4])
def test_attention_masks(ops, mode):
    q, k, v = randn(4, 2, 16), randn(9, 2, 16), randn(9, 2, 16)
    i, j = torch.arange(4)[:, None], torch.arange(9)
    visible = {0: None, 3: j <= i + 5, 4: (i + 5 - 2 <= j) & (j <= i + 5 + 1)}[mode]
    out, _ = ops.npu_fused_infer_attention_score(
        *(q, k, v),
        num_heads=2,
        sparse_mode=mode,
        atten_mask=TEMPLATE if mode else None,
        **one_request(q, k),
        **({"pre_tokens": 2, "next_tokens": 1} if mode == 4 else {}),
    )
    assert_rounds_to(out, attention(q, k, v, 1.0, visible), float16)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_paged", [False, True])
def test_attention_on_a_mixed_batch(ops, dtype, is_paged):
    q_lens, kv_lens = [5, 1, 3, 1], [5, 17, 12, 1]
    qs = [randn(length, 6, 16, dtype=dtype) for length in q_lens]
    ks, vs = ([randn(length, 2, 16, dtype=dtype) for length in kv_lens] for _ in range(2))
    if is_paged:
        (k, table), (v, _) = paged(ks, 4), paged(vs, 4)
        k, v, where = k.flatten(2), v.flatten(2), {"block_table": table, "block_size": 4}
    else:
        k, v, where, kv_lens = torch.cat(ks), torch.cat(vs), {}, list(accumulate(kv_lens))
    out, _ = ops.npu_fused_infer_attention_score(
        *(torch.cat(qs), k, v),
        num_heads=6,
        num_key_value_heads=2,
        scale=0.25,
        input_layout="TND",
        actual_seq_lengths=list(accumulate(q_lens)),
        actual_seq_lengths_kv=kv_lens,
        sparse_mode=3,
        atten_mask=TEMPLATE,
        **where,
    )
    exact = [attention(q, k, v, 0.25, causal(len(q), len(k))) for q, k, v in zip(qs, ks, vs, strict=True)]
    assert_rounds_to(out, torch.cat(exact), dtype)


def test_absorbed_latent_attention(ops):
    q, keys = randn(2, 4, 576), [randn(length, 1, 576) for length in (3, 20)]
    cache, table = paged(keys, 16)
    latent, rope = (part.transpose(1, 2).contiguous() for part in cache.split(512, -1))
    out, _ = ops.npu_fused_infer_attention_score_v2(
        *(q[..., :512].contiguous(), latent, latent),
        query_rope=q[..., 512:].contiguous(),
        key_rope=rope,
        num_query_heads=4,
        num_key_value_heads=1,
        softmax_scale=0.07,
        input_layout="TND_NTD",
        actual_seq_qlen=[1, 2],
        actual_seq_kvlen=[3, 20],
        block_table=table,
        block_size=16,
    )
    exact = [attention(q[i : i + 1], k, k[..., :512], 0.07) for i, k in enumerate(keys)]
    assert_rounds_to(out, torch.cat(exact).transpose(0, 1), float16)


def test_the_indexer_picks_keys_and_sparse_attention_reads_them(ops):
    new, kv_lens = 3, [11, 4]
    index_q, weights, q = randn(2, new, 8, 128), randn(2, new, 8), randn(2, new, 4, 576)
    index_keys, keys = ([randn(length, 1, size) for length in kv_lens] for size in (128, 576))
    (index_cache, table), (cache, _) = paged(index_keys, 4), paged(keys, 4)
    batch = {"block_table": table, "actual_seq_lengths_query": ints([3, 6]), "layout_query": "TND"}
    for_indexer = batch | {"actual_seq_lengths_key": ints(kv_lens), "layout_key": "PA_BSND"}
    for_attention = batch | {"actual_seq_lengths_kv": ints(kv_lens), "layout_kv": "PA_BSND"}

    def queries(x):
        return x.flatten(0, 1).contiguous()

    picks, _ = ops.npu_lightning_indexer(
        queries(index_q), index_cache, queries(weights), sparse_count=5, **for_indexer
    )
    latent, rope = (part.contiguous() for part in cache.split(512, -1))
    out, *_ = ops.npu_sparse_flash_attention(
        *(queries(q[..., :512]), latent, latent, picks, 0.05),
        query_rope=queries(q[..., 512:]),
        key_rope=rope,
        attention_mode=2,
        **for_attention,
    )
    for request, token in np.ndindex(2, new):
        seen = index_keys[request][: kv_lens[request] - new + token + 1, 0].double()
        scores = weights[request, token].double() @ (index_q[request, token].double() @ seen.T).clamp(min=0)
        best = scores.argsort(descending=True)[:5].tolist()
        assert picks.view(2, new, 5)[request, token].tolist() == best + [-1] * (5 - len(best))
        k = keys[request][best]
        exact = attention(q[request, token][None], k, k[..., :512], 0.05)[0]
        assert_rounds_to(out.view(2, new, 4, 512)[request, token], exact, float16)


# Quantisation and matmuls


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantize_by_default_divides_along_axis_1(ops):
    x, scales, zeros = torch.randn(20, 3) * 9, torch.rand(3) / 8 + 0.01, ints([3, 0, 7])
    dtype = torch.qint8
    expected = torch.quantize_per_channel(x, scales, zeros, 1, dtype).int_repr()
    torch.testing.assert_close(ops.npu_quantize(x, scales, zeros, dtype), expected)


def test_quantize_multiplies_rounds_to_even_and_saturates(ops):
    x, twos = torch.tensor([[0.25, 0.75, -1.25, 99, -99, 1, 2, 3]]).half(), torch.full((8,), 2).half()
    assert ops.npu_quantize(x, twos, twos, torch.qint8, -1, False).tolist() == [[2, 4, 0, 127, -128, 4, 6, 8]]


def test_dynamic_quant(ops):
    for x in (randn(2, 3, 16), randn(6, 16)):
        values, scale = ops.npu_dynamic_quant(x)
        assert_rounds_to(scale, x.double().abs().amax(-1) / 127, float32)
        assert_quantises(values, x.double() / scale[..., None])
        assert not ops.npu_dynamic_quant(x * 0)[0].any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("has_beta", [False, True])
def test_norms_that_quantise(ops, dtype, has_beta):
    x, residual = (randn(5, 44, dtype=dtype) / 512 for _ in range(2))  # so small that epsilon counts
    gamma, beta = randn(44, dtype=dtype), randn(44, dtype=dtype) if has_beta else None
    exact = F.rms_norm(x.double() + residual.double(), [44], gamma.double(), 1e-5) + (beta if has_beta else 0)
    values, _, total, scale, _ = ops.npu_add_rms_norm_dynamic_quant(
        x, residual, gamma, beta=beta, epsilon=1e-5, output_mask=[True, False]
    )
    assert torch.equal(total, x + residual)
    assert_rounds_to(scale, exact.abs().amax(1) / 127, float32)
    assert_quantises(values, exact / scale[:, None])

    scales, zeros = torch.rand(44) / 64 + 0.01, integers(44, bits=4).to(int32 if dtype == float16 else dtype)
    values, _, total = ops.npu_add_rms_norm_quant(x, residual, gamma, scales, zeros, beta, epsilon=1e-5)
    assert torch.equal(total, x + residual)
    assert_quantises(values, exact / scales + zeros)


@pytest.mark.parametrize("counts", [None, torch.tensor([3, 0, 2])])
@pytest.mark.parametrize("left", [True, False])
def test_swiglu_that_quantises(ops, left, counts):
    x = randn(7, 64, dtype=bfloat16) * 3
    gate, up = x.double().chunk(2, 1)[:: 1 if left else -1]
    counted = slice(None if counts is None else 5)
    exact = (gate / (1 + (-gate).exp()) * up)[counted]
    values, scale = ops.npu_dequant_swiglu_quant(x, group_index=counts, activate_left=left, quant_mode=1)
    assert_rounds_to(scale[counted], exact.abs().amax(1) / 127, float32)
    assert_quantises(values[counted], exact / scale[counted, None])


def test_quant_matmul(ops):
    x, w, scale = integers(5, 64), integers(64, 16), torch.rand(16) / 500
    sums, per_token = x.long() @ w.long(), torch.rand(5)
    bias, float_bias = torch.randint(-9999, 9999, (16,), dtype=int32), torch.randn(16)
    y = ops.npu_quant_matmul(x, w, as_int64_scale(scale), bias=bias, output_dtype=float16)
    assert_rounds_to(y, (sums + bias) * scale, float16)
    y = ops.npu_quant_matmul(x, w, scale, pertoken_scale=per_token, bias=float_bias, output_dtype=bfloat16)
    assert_rounds_to(y, sums * scale * per_token[:, None] + float_bias, bfloat16)


def test_quant_matmul_broadcasts_batches_and_one_scale(ops):
    x, w, scale = integers(1, 5, 32, bits=4), integers(3, 32, 8, bits=4), torch.rand(1)
    exact = (x.long() @ w.long()) * scale
    assert_rounds_to(ops.npu_quant_matmul(x, w, scale, output_dtype=bfloat16), exact, bfloat16)


@pytest.mark.parametrize(("bits", "group"), [(8, 0), (8, 32), (4, 0), (4, 32)])
def test_weight_quant_matmul_adds_its_offset(ops, bits, group):
    x, w, bias = randn(5, 96), integers(96, 16, bits=bits), randn(16)
    scale, offset = (randn(96 // (group or 96), 16) for _ in range(2))
    row = torch.arange(96) // (group or 96)
    weight = w if bits == 8 else pack_int4(w)
    y = ops.npu_weight_quant_batchmatmul(x, weight, scale, offset, bias=bias, antiquant_group_size=group)
    assert_rounds_to(y, x.double() @ ((w.double() + offset[row]) * scale[row]) + bias, float16)
    if not group:
        y = ops.npu_weight_quant_batchmatmul(x, weight, scale[0])
        assert_rounds_to(y, x.double() @ (w.double() * scale), float16)


@pytest.mark.parametrize("scheme", ["float", "w8a8", "w8a16", "w4a16", "w4a8"])
def test_grouped_matmul_on_a_stack(ops, scheme):
    counts, expert = torch.tensor([2, 0, 4]), [0, 0, 2, 2, 2, 2]  # and a seventh row of no expert
    x = integers(7, 64) if scheme.endswith("a8") else randn(7, 64)
    w = randn(3, 64, 16) if scheme == "float" else integers(3, 64, 16, bits=int(scheme[1]))
    scale, offset, per_token = (torch.rand(3, 2, 16) / 64).half(), randn(3, 2, 16), torch.rand(7)
    halves = torch.arange(64) // 32
    exact, extras = w.double(), {}
    if scheme == "w8a8":
        exact, extras = exact * scale[:, :1], {"scale": scale[:, 0].float()}
    elif scheme == "w8a16":
        exact = (exact + offset[:, :1]) * scale[:, :1]
        extras = {"antiquant_scale": scale[:, 0], "antiquant_offset": offset[:, 0]}
    elif scheme == "w4a16":
        exact = (exact + offset[:, halves]) * scale[:, halves]
        extras = {"antiquant_scale": scale, "antiquant_offset": offset}
    elif scheme == "w4a8":
        exact = exact * scale[:, halves]
        extras = {"scale": as_int64_scale(scale.float()), "bias": 8 * exact.sum(1).float()}
    if scheme.endswith("a16"):  # the kernel multiplies by weights that it has written out in x's dtype
        exact = exact.half().double()
    exact = torch.einsum("mk,mkn->mn", x[:6].double(), exact[expert])
    if x.dtype == int8:
        exact, extras["per_token_scale"] = exact * per_token[:6, None], per_token

    totals = counts if scheme == "w4a8" else counts.cumsum(0)
    for kind, group_list in [(1, counts), (0, totals), (None, totals)]:
        (y,) = ops.npu_grouped_matmul(
            [x.clone()],
            [pack_int4(w) if scheme[1] == "4" else w],
            group_list=group_list,
            group_list_type=kind,
            group_type=0,
            split_item=2,
            output_dtype=float16,
            **{name: [value.contiguous()] for name, value in extras.items()},
        )
        assert_rounds_to(y[:6], exact, float16)


# Experts


def test_softmax_routing(ops):
    logits = torch.randn(3, 8)
    expected = logits.double().softmax(-1).topk(2)
    weights, ids, rows = ops.npu_moe_gating_top_k_softmax(logits, None, 2)
    assert_rounds_to(weights, expected.values, float32)
    assert torch.equal(ids, expected.indices.int())
    assert rows.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert torch.equal(ops.npu_moe_gating_top_k_softmax(logits)[1], expected.indices[:, :1].int())

    weights, ids, _ = ops.npu_moe_gating_top_k(logits, 2)
    assert_rounds_to(weights, expected.values, float32)
    assert torch.equal(ids, expected.indices.int())


@pytest.mark.parametrize("renorm", [0, 1])
def test_renormalising_softmax_routing(ops, renorm):
    logits = torch.randn(3, 8)
    exact, best = logits.double().softmax(-1).topk(3)
    weights, ids, _ = ops.npu_moe_gating_top_k_softmax_v2(logits, k=3, renorm=renorm)
    assert_rounds_to(weights, exact / exact.sum(1, keepdim=True) if renorm else exact, float32)
    assert torch.equal(ids, best.int())


@pytest.mark.parametrize("mode", [0, 1])
def test_grouped_sigmoid_routing(ops, mode):
    logits, bias = torch.randn(9, 24), torch.randn(24) / 4
    options = {"k_group": 2, "group_count": 6, "group_select_mode": mode, "routed_scaling_factor": 2.5}
    weights, ids, _ = ops.npu_moe_gating_top_k(logits, 3, bias=bias, norm_type=1, **options)
    exact = 1 / (1 + (-logits.double()).exp())
    for token, swayed in enumerate((exact + bias).tolist()):
        worth = [sum(sorted(swayed[start : start + 4])[-1 - mode :]) for start in range(0, 24, 4)]
        allowed = [expert for expert in range(24) if worth[expert // 4] >= sorted(worth)[-2]]
        best = sorted(allowed, key=swayed.__getitem__, reverse=True)[:3]
        assert ids[token].tolist() == best
        assert_rounds_to(weights[token], 2.5 * exact[token, best] / exact[token, best].sum(), float32)


def test_init_routing(ops):
    x, ids = randn(3, 8), ints([[3, 0], [1, 3], [4, 1]])
    options = {"expert_num": 5, "active_expert_range": [1, 4], "expert_tokens_num_flag": True}
    options |= {"expert_tokens_num_type": 1}
    rows, row_idx, counts, _ = ops.npu_moe_init_routing_v2(x, ids, **options)
    assert torch.equal(rows[:4], x[[1, 2, 0, 1]])
    assert (row_idx.tolist(), counts.tolist()) == ([2, -1, 0, 3, -1, 1], [2, 0, 2])

    options |= {"row_idx_type": 1, "quant_mode": 1}
    rows, row_idx, counts, scales = ops.npu_moe_init_routing_v2(x, ids, **options)
    assert (row_idx[:4].tolist(), counts.tolist()) == ([2, 5, 0, 3], [2, 0, 2])
    assert_rounds_to(scales[:4], x[[1, 2, 0, 1]].double().abs().amax(1) / 127, float32)
    assert_quantises(rows[:4], x[[1, 2, 0, 1]] / scales[:4, None])


def test_unpermute_skips_weights_of_zero(ops):
    rows, order = randn(4, 8, dtype=bfloat16), ints([2, 0, 3, 1])
    assert torch.equal(ops.npu_moe_token_unpermute(rows, order, torch.ones(4, 1)), rows[[2, 0, 3, 1]])
    rows[3] = torch.nan
    y = ops.npu_moe_token_unpermute(rows, order, torch.tensor([[0.25, 0.5], [0, 2]]))
    assert_rounds_to(y, torch.stack((rows[2].double() / 4 + rows[0].double() / 2, rows[1] * 2)), bfloat16)
