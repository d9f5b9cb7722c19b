"""Each C kernel against its definition, on awkward shapes, in the build for this CPU and in the others."""

import re
import weakref
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from nano_npu import cpu, operators
from nano_npu.cpu import build as builder
from nano_npu.cpu import extras, kernels, native
from nano_npu.cpu.kernels.launch import converted, launch_once, rows_of, widened
from nano_npu.cpu.packing import PackedScales
from nano_npu.operators.limits import HALF
from tests.support import kernel_builds

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
INDICES = [torch.int32, torch.int64]
MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def struct_fields():
    """The fields of each kernel's struct, read from the C source: a name, and whether it is a `Rows`."""
    source = "".join(path.read_text() for path in builder.SOURCE.parent.glob("*.[ch]"))
    source = re.sub(r"//.*|\[\d*\]", "", source)
    structs = {name: body for body, name in re.findall(r"typedef struct {([^}]*)} (\w+);", source)}
    exported = re.findall(r"^Error (\w+)\(const (\w+) \*a, i64 \w+\)", source, re.MULTILINE)
    return {
        kernel: [
            (name, declaration.split()[0] == "Rows")
            for declaration in re.findall(r"[^;]+;", structs[struct])
            for name in re.findall(r"(\w+)\)?[,;]", declaration)
        ]
        for kernel, struct in exported
    }


OTHER_BUILDS = [pytest.param(name, marks=pytest.mark.slow) for name in kernel_builds.OTHERS]


@pytest.fixture(scope="module", params=["native", "portable", *OTHER_BUILDS])
def build(request, tmp_path_factory):
    """Three threads, so that shares are uneven. The kernels are called directly, so none can fall back.

    Every call must also name the fields of its kernel's struct, in order.
    """
    names = struct_fields()

    threads = torch.get_num_threads()
    with (
        kernel_builds.using(request.param, tmp_path_factory.mktemp("build")),
        pytest.MonkeyPatch.context() as patch,
    ):
        unchecked_encode = native.encode

        def checked_encode(kernel, items, items_per_job, fields, prefetch):
            given = [(name, isinstance(value, native.Rows)) for name, value in fields.items()]
            assert given == names[kernel], names[kernel]
            return unchecked_encode(kernel, items, items_per_job, fields, prefetch)

        patch.setattr(native, "encode", checked_encode)
        torch.set_num_threads(3)
        yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def same(name, *args, tolerance=2e-5, **kwargs):
    """The kernel, given packed weights, equals the definition given plain ones."""
    expected = getattr(extras if name == "linear" else operators, name)(*args, **kwargs)
    if name == "npu_grouped_matmul":
        args = (args[0], [cpu.pack(args[1][0], name)])
    elif "matmul" in name or name == "linear":
        args = (args[0], cpu.pack(args[1], name), *args[2:])
    actual = getattr(kernels, name)(*args, **kwargs)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        last_bit = torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0
        assert_close(ours, theirs, atol=tolerance, rtol=max(tolerance, last_bit), equal_nan=True)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def heads_of(tokens, heads, width, dtype=torch.float32):
    """A slice of a wider projection, between NaNs."""
    x = torch.full((tokens, heads * width + 5), torch.nan, dtype=dtype)[:, 2:-3]
    return x.normal_().unflatten(1, (heads, width))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("tokens", "heads", "width"), [(1, 1, 2), (3, 2, 22), (70, 3, 64)])
def test_norms_rope_and_swiglu(build, dtype, tokens, heads, width):
    x, gamma = heads_of(tokens, heads, width, dtype), torch.randn(width, dtype=dtype)
    same("npu_rms_norm", x, gamma, 0.01)
    same("npu_add_rms_norm", x[:, 0], torch.randn(tokens, width, dtype=dtype), gamma)
    same("npu_rotary_mul", x[None], *heads_of(tokens, 2, width, dtype)[None].chunk(2, 2))
    same("npu_swiglu", torch.randn(tokens, heads * width, dtype=dtype) * 40)


@pytest.mark.parametrize("dtype", HALF)
def test_conversions_are_torchs_to_the_bit(build, dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    assert_close(widened(every), every.float(), atol=0, rtol=0, equal_nan=True)
    ordered = every.float().sort().values
    halfway, any_bits = ordered[1:] / 2 + ordered[:-1] / 2, torch.randint(2**32, (999,)).int()
    x = torch.cat((halfway, torch.cat((any_bits, torch.tensor([-1], dtype=torch.int32))).view(torch.float32)))
    assert_close(converted(x, dtype), x.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 13, 64])
def test_quantizing(build, dtype, width):
    x = torch.randn(70, width, dtype=dtype)
    x[0], x[1, 0], x[2, -1] = 0, torch.nan, -torch.inf
    same("npu_dynamic_quant", x)
    factors, zeros = torch.rand(width, dtype=dtype) * 99, torch.randn(width, dtype=dtype) * 9
    same("npu_quantize", x[2:], factors, zeros, torch.qint8, -1, False)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("index_dtype", INDICES)
def test_scatter_writes_only_its_slots_and_saturates(build, dtype, index_dtype):
    cache, updates = torch.randn(9, 2, 11).to(dtype), heads_of(3, 2, 11)
    updates[0, 0, :3] = torch.tensor([1e6, -1e6, torch.nan])
    expected, limit = cache.clone(), torch.finfo(dtype).max
    expected[[8, 0, 4]] = updates.clamp(-limit, limit).to(dtype)
    assert (
        kernels.npu_scatter_nd_update_(cache, torch.tensor([[8], [0], [4]], dtype=index_dtype), updates)
        is cache
    )
    assert_close(cache, expected, atol=0, rtol=0, equal_nan=True)
    for slot in (-1, 9):
        with pytest.raises(IndexError):
            kernels.npu_scatter_nd_update_(cache, torch.tensor([[slot]], dtype=index_dtype), updates[:1])


SHAPES = [(1, 1, 1), (2, 37, 33), (3, 64, 16), (7, 5, 70), (11, 130, 47), (401, 33, 40), (1, 8, 4099)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_linear(build, dtype, m, k, n):
    weight = torch.randn(n, k).to(dtype)
    same("linear", torch.randn(m, k), weight)
    same("linear", torch.randn(m, k), weight, torch.randn(n))
    same("linear", torch.randn(m, k, dtype=dtype), weight, torch.randn(n, dtype=dtype))


@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_int8_matmuls(build, m, k, n):
    x, weight, scale, bias = torch.randn(m, k), int8(k, n), torch.rand(n) / 100 / k**0.5, torch.randn(n)
    same("npu_weight_quant_batchmatmul", x, weight, scale, tolerance=2e-4)
    same(
        "npu_weight_quant_batchmatmul", x, weight.T.contiguous().T, scale, bias * 9, bias=bias, tolerance=2e-4
    )
    same("npu_weight_quant_batchmatmul", x.bfloat16(), weight, scale.bfloat16(), bias=bias, tolerance=2e-4)
    same("npu_quant_matmul", int8(m, k), weight, scale, output_dtype=torch.float16)
    x, options = int8(m, k), {"output_dtype": torch.float32}
    same("npu_quant_matmul", x, weight, scale, bias=int8(n).int() * 99, **options)
    same("npu_quant_matmul", x, weight, scale, pertoken_scale=torch.rand(m), bias=bias, **options)


def int4(*shape):
    """Eight to an int32, along the last axis."""
    return int8(*shape[:-1], shape[-1] // 2).view(torch.int32)


@pytest.mark.parametrize("weights", [int4, int8])
@pytest.mark.parametrize(
    ("m", "k", "n", "group_size"),
    [(1, 1, 8, 8), (2, 37, 40, 16), (3, 64, 16, 32), (5, 300, 72, 128), (203, 96, 136, 24), (1, 16, 4104, 8)],
)
def test_scales_per_group(build, weights, m, k, n, group_size):
    name, x, weight = "npu_weight_quant_batchmatmul", torch.randn(m, k), weights(k, n)
    shape = (-(-k // group_size), n)
    scale, offset = torch.rand(shape) / (6 if weights is int4 else 100) / k**0.5, torch.randn(shape) * 3
    call = {"antiquant_group_size": group_size, "tolerance": 2e-4}
    same(name, x, weight, scale, **call)
    same(name, x, weight, scale, offset, bias=torch.randn(n), **call)
    for dtype in HALF:
        same(name, x.to(dtype), weight, scale.to(dtype), offset.to(dtype), **call)
    same(name, x, weight, scale[0], offset[0], tolerance=2e-4)

    for terms, size in (((scale, offset), group_size), ((scale[0], offset[0]), 0)):
        rest = (*terms, None, None, torch.randn(n), size)
        exact = kernels.npu_weight_quant_batchmatmul(x, cpu.pack(weight, name, exact=True), *rest)
        assert_close(exact, operators.npu_weight_quant_batchmatmul(x, weight, *rest), atol=5e-6, rtol=1e-6)

    packed = cpu.pack(weight, name)
    assert torch.equal(packed.unpack(), weight)
    whole = kernels.npu_weight_quant_batchmatmul(x, packed, scale, offset, antiquant_group_size=group_size)
    for rows in range(1, 6):
        part = kernels.npu_weight_quant_batchmatmul(
            x[-rows:], packed, scale, offset, None, None, None, group_size
        )
        assert torch.equal(part, whole[-rows:])


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize(
    ("weights", "m", "k", "n"),
    [(int4, 1, 96, 8), (int4, 1, 40, 328), (int4, 2, 96, 72), (int4, 7, 96, 136), (int8, 1, 64, 37)],
)
def test_packed_scales_are_as_narrow_as_they_can_be_and_change_nothing(build, stored, weights, m, k, n):
    x = torch.randn(m, k)
    weight = cpu.pack(weights(k, n), "npu_weight_quant_batchmatmul")
    scale = torch.rand(-(-k // 32), n).to(stored).float()
    offset = torch.randint(-8, 8, scale.shape).float()
    packed = [PackedScales(scale), PackedScales(offset)]
    assert [terms.panels.dtype for terms in packed] == [stored, torch.bfloat16]
    assert torch.equal(packed[0].unpack(), scale)

    def product(*terms):
        return kernels.npu_weight_quant_batchmatmul(x, weight, *terms, antiquant_group_size=32)

    assert torch.equal(product(*packed), product(scale, offset))
    assert torch.equal(product(packed[0]), product(scale))


def test_packed_scales_serve_calls_that_have_no_kernel():
    x, weight, scale, offset = torch.randn(2, 64), int4(64, 24), torch.rand(2, 24), torch.randn(2, 24)
    packed = cpu.pack(weight, "npu_weight_quant_batchmatmul")
    expected = operators.npu_weight_quant_batchmatmul(x, weight, scale, offset, antiquant_group_size=32)
    for call in (
        (weight, PackedScales(scale), PackedScales(offset)),
        (packed, PackedScales(scale), offset),
        (packed, scale, PackedScales(offset)),
    ):
        assert torch.equal(cpu.npu_weight_quant_batchmatmul(x, *call, antiquant_group_size=32), expected)


@pytest.mark.parametrize("group_size", [512, 560, 4096])
def test_the_largest_sums_of_int4_do_not_overflow(build, group_size):
    x = torch.zeros(1, 4096)
    x[0, 1 : 2 * 510 : 2] = 1  # all meets upper nibbles, and is as much as still gets the finest rounding
    sevens = torch.full((4096, 4), 0x77777777, dtype=torch.int32)
    scale = torch.ones(-(-4096 // group_size), 32)
    same("npu_weight_quant_batchmatmul", x, sevens, scale, antiquant_group_size=group_size, tolerance=2e-4)


@pytest.mark.parametrize("groups", [(), (3,)])
def test_experts_in_int4(build, groups):
    x, weight, shape = torch.randn(15, 48), int4(5, 48, 40), (5, *groups, 40)
    call = {
        "group_list": torch.tensor([0, 1, 9, 0, 2]),
        "group_list_type": 1,
        "group_type": 0,
        "split_item": 2,
    }
    terms = {"antiquant_scale": [torch.rand(shape) / 40], "antiquant_offset": [torch.randn(shape)]}
    same("npu_grouped_matmul", [x], [weight], **terms, **call, tolerance=2e-4)
    assert torch.equal(cpu.pack(weight, "npu_grouped_matmul").unpack(), weight)


def test_int4_packed_along_k_is_refused():
    x, weight, scale = torch.randn(3, 16), int4(5, 16).T, torch.rand(5)
    with pytest.raises(RuntimeError):
        cpu.npu_weight_quant_batchmatmul(x, cpu.pack(weight, "npu_weight_quant_batchmatmul"), scale)


def test_int8_sums_do_not_overflow_and_bad_rows_stay_apart(build):
    x = torch.tensor([1.0, 0.0, torch.nan, -3e20])[:, None].repeat(1, 20000)
    weight = torch.full((20000, 3), -128, dtype=torch.int8)
    same("npu_weight_quant_batchmatmul", x, weight, torch.ones(3), tolerance=2e-3)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_a_row_does_not_depend_on_its_batch(build, dtype):
    x, bias = torch.randn(203, 75), torch.randn(50)
    if dtype == torch.int8:
        name, rest = "npu_weight_quant_batchmatmul", (torch.rand(50), torch.rand(50))
        weight = cpu.pack(int8(75, 50), name)
    else:
        name, rest, weight = "linear", (), cpu.pack(torch.randn(50, 75).to(dtype), "linear")
    whole = getattr(cpu, name)(x, weight, *rest, bias=bias)
    for rows in range(1, 9):
        assert torch.equal(getattr(cpu, name)(x[-rows:], weight, *rest, bias=bias), whole[-rows:])


@pytest.mark.parametrize("check", ["0", "1"])
def test_grouped_matmul(build, monkeypatch, check):
    monkeypatch.setenv("NANO_NPU_CHECK", check)  # three rows have no expert
    counts, x, scale = torch.tensor([0, 1, 9, 0, 2]), torch.randn(15, 21), torch.rand(5, 35) / 500
    call = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    for dtype in FLOATS:
        same("npu_grouped_matmul", [x], [torch.randn(5, 35, 21).to(dtype).mT], bias=[scale], **call)
        same("npu_grouped_matmul", [x.to(dtype)], [torch.randn(5, 21, 35).to(dtype)], **call)
    fewer_rows = call | {"group_list": torch.tensor([0, 1, 0, 0, 1])}  # than experts
    same("npu_grouped_matmul", [x[:2]], [torch.randn(5, 21, 35)], **fewer_rows)
    weight = [int8(5, 21, 35)]
    terms = {"antiquant_scale": [scale], "antiquant_offset": [torch.randn(5, 35)]}
    same("npu_grouped_matmul", [x], weight, **terms, **call, tolerance=2e-4)
    call |= {"group_list": counts.cumsum(0), "group_list_type": 0, "output_dtype": torch.float32}
    same(
        "npu_grouped_matmul", [int8(15, 21)], weight, scale=[scale], per_token_scale=[torch.rand(15)], **call
    )
    with pytest.raises(ValueError, match="group_list"):
        kernels.npu_grouped_matmul([x[:11]], [cpu.pack(weight[0], "npu_grouped_matmul")], **terms, **call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("experts", "k", "groups"), [(2, 2, 1), (15, 1, 3), (60, 7, 4), (256, 8, 8)])
def test_gating(build, dtype, experts, k, groups):
    x = torch.randn(50, experts, dtype=dtype)
    x[0], x[1], x[2] = 0, x[1].round(), torch.nan  # ties, and a row that must still get real experts
    same("npu_moe_gating_top_k_softmax", x, None, k)
    rule = {"group_count": groups, "k_group": (groups + 1) // 2, "routed_scaling_factor": 2.5}
    same("npu_moe_gating_top_k", x, k, **rule)
    bias = torch.randn(experts, dtype=dtype)
    same("npu_moe_gating_top_k", x, k, **rule, bias=bias, norm_type=1, group_select_mode=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "k", "own"), [(1, 1, [0, 7]), (5, 3, [2, 4]), (300, 4, [1, 7])])
def test_rows_go_to_their_experts_and_back(build, monkeypatch, dtype, tokens, k, own):
    x, ids = torch.randn(tokens, 21, dtype=dtype), torch.randint(7, (tokens, k), dtype=torch.int32)
    call = {"expert_num": 7, "active_expert_range": own}
    call |= {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    for check in "01":
        monkeypatch.setenv("NANO_NPU_CHECK", check)
        same("npu_moe_init_routing_v2", x, ids, **call)
        same("npu_moe_init_routing_v2", x, ids, **call, quant_mode=1)
    rows, places, *_ = kernels.npu_moe_init_routing_v2(x, ids, **call)
    shares = torch.rand(tokens, k, dtype=dtype) + 0.1
    same("npu_moe_token_unpermute", rows, places, shares * (places.view_as(ids) >= 0))
    for place in (-1, len(rows)):
        with pytest.raises(IndexError):
            kernels.npu_moe_token_unpermute(rows, places.fill_(place), shares)


def paged(requests, heads, kv_heads, width, block, dtype, causal=True):
    """An attention call for (new tokens, length) pairs. What no request owns is NaN or a bad block id."""
    blocks = [-(-length // block) for _, length in requests]
    key, value = torch.full((2, sum(blocks) + 1, block, kv_heads * width), torch.nan, dtype=dtype)
    table = torch.full((len(requests), max(blocks) + 1), -7, dtype=torch.int32)
    for row, ids, (_, length) in zip(table, torch.randperm(sum(blocks)).split(blocks), requests, strict=True):
        row[: len(ids)] = ids
        slots = (ids[:, None] * block + torch.arange(block)).flatten()[:length]
        for cache in (key, value):
            cache.flatten(0, 1)[slots] = torch.randn(length, kv_heads * width).to(dtype)
    ends = list(accumulate(new for new, _ in requests))
    query = heads_of(ends[-1], heads, width, dtype if dtype == torch.bfloat16 else torch.float32)
    return (query, key, value), {
        "input_layout": "TND",
        "block_table": table,
        "block_size": block,
        "actual_seq_lengths": ends,
        "actual_seq_lengths_kv": [length for _, length in requests],
        "num_heads": heads,
        "num_key_value_heads": kv_heads,
        "scale": 3 * width**-0.5,
        **({"sparse_mode": 3, "atten_mask": MASK} if causal else {}),
    }


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "block"), [(9, 3, 64, 128), (2, 2, 6, 4), (7, 1, 75, 5), (100, 1, 8, 16)]
)
def test_paged_attention(build, dtype, heads, kv_heads, width, block):
    mixed = [(0, 3), (1, 1), (1, 131), (0, 0), (2, 33), (4, 4), (1, 0), (3, 2), (37, 140), (99, 99), (0, 9)]
    for requests, causal in ((mixed, True), (mixed, False), ([(1, 64)], False)):
        args, kwargs = paged(requests, heads, kv_heads, width, block, dtype, causal)
        same("npu_fused_infer_attention_score", *args, **kwargs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "block"), [(9, 3, 64, 128), (6, 6, 32, 4), (7, 1, 75, 5), (4, 4, 6, 16)]
)
def test_a_decode_is_cut_into_parts_that_do_not_depend_on_the_batch(
    build, dtype, heads, kv_heads, width, block
):
    requests = [(1, length) for length in (1, 0, 32, 33, 255, 256, 700, 1100)]
    (q, k, v), call = paged(requests, heads, kv_heads, width, block, dtype, causal=False)
    q = q.flatten(1)[:, None]
    call |= {"input_layout": "BSH", "actual_seq_lengths": None}
    same("npu_fused_infer_attention_score", q, k, v, **call)

    whole, _ = kernels.npu_fused_infer_attention_score(q, k, v, **call)
    call |= {"block_table": call["block_table"][-1:], "actual_seq_lengths_kv": [1100]}
    alone, _ = kernels.npu_fused_infer_attention_score(q[-1:], k, v, **call)
    assert torch.equal(alone, whole[-1:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_decode_without_query_lengths(build, dtype):
    q, (k, v) = torch.randn(3, 1, 4 * 20, dtype=dtype), torch.randn(2, 5, 4, 2 * 20, dtype=dtype)
    call = {"input_layout": "BSH", "num_heads": 4, "num_key_value_heads": 2, "block_size": 4}
    call |= {"block_table": torch.tensor([[4, 1], [2, 0], [3, 0]]).int(), "actual_seq_lengths_kv": [7, 1, 4]}
    same("npu_fused_infer_attention_score", q, k, v, **call)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("tokens", "width"), [(1, 2), (3, 22), (70, 64)])
def test_fused_operators(build, dtype, tokens, width):
    (x, residual), (gamma, beta) = (
        torch.randn(2, tokens, width, dtype=dtype),
        torch.randn(2, width, dtype=dtype),
    )
    q, k = torch.randn(tokens, 3 * (width + 6), dtype=dtype), torch.randn(tokens, width + 6, dtype=dtype)
    same("npu_mrope", torch.randperm(tokens), q, k, x, width + 6, mrope_section=[0, 0, 0])
    same("npu_moe_gating_top_k_softmax_v2", x, k=2, renorm=1)

    for name, args, kwargs in [
        ("npu_add_rms_norm_dynamic_quant", (x, residual, gamma), {"beta": beta}),
        ("npu_add_rms_norm_quant", (x, residual, gamma, torch.rand(width) / 8 + 0.01, int8(width).int()), {}),
        ("npu_dequant_swiglu_quant", (x,), {"activate_left": True, "quant_mode": 1}),
    ]:
        actual, expected = (getattr(module, name)(*args, **kwargs) for module in (kernels, operators))
        assert (actual[0].int() - expected[0]).abs().max() <= 1  # a value near a half may round either way
        assert_close(actual[1:], expected[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("key_dim", "value_dim", "accepted"), [(5, 3, [2, 3]), (32, 21, [1] * 6), (128, 8, [4])]
)
def test_recurrent_delta_rule(build, dtype, key_dim, value_dim, accepted):
    q, k = (heads_of(6, 2, key_dim, dtype).div_(key_dim**0.5) for _ in range(2))
    v, state = heads_of(6, 4, value_dim, dtype), torch.randn(8, 4, value_dim, key_dim)
    call = {"beta": torch.rand(6, 4, dtype=dtype), "g": -torch.rand(6, 4), "scale": 0.3}
    call["actual_seq_lengths"] = torch.full([len(accepted)], 6 // len(accepted)).int()
    call["num_accepted_tokens"] = torch.tensor(accepted).int()
    call["ssm_state_indices"] = torch.tensor([7, 0, 1, 2, 5, 4]).int()
    expected_state = state.clone()
    expected = operators.npu_recurrent_gated_delta_rule(q, k, v, expected_state, **call)
    assert_close(kernels.npu_recurrent_gated_delta_rule(q, k, v, state, **call), expected)
    assert_close(state, expected_state)
    call["ssm_state_indices"][0] = 8
    with pytest.raises(IndexError):
        kernels.npu_recurrent_gated_delta_rule(q, k, v, state, **call)


def test_attention_without_pages(build):
    q, (k, v) = torch.randn(50, 4, 20), torch.randn(2, 61, 2, 20)
    call = {"input_layout": "TND", "num_heads": 4, "num_key_value_heads": 2, "scale": 0.3}
    call |= {"actual_seq_lengths": [1, 9, 50], "actual_seq_lengths_kv": [5, 13, 61]}
    same("npu_fused_infer_attention_score", q, k, v, **call)
    same("npu_fused_infer_attention_score", q, k, v, **call, sparse_mode=3, atten_mask=MASK)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"actual_seq_lengths": [1, 4]}, ValueError),
        ({"actual_seq_lengths": [4, 3]}, ValueError),
        ({"actual_seq_lengths_kv": [5, 99]}, ValueError),
        ({"actual_seq_lengths_kv": [5, 9]}, IndexError),
        ({"atten_mask": 1 - MASK}, ValueError),
        ({"atten_mask": None}, ValueError),
        ({"block_size": 2}, ValueError),
    ],
)
def test_attention_refuses_what_would_read_astray(change, error):
    args, kwargs = paged([(1, 5), (2, 7)], 2, 1, 8, 4, torch.float16)
    with pytest.raises(error):
        cpu.npu_fused_infer_attention_score(*args, **kwargs | change)


@pytest.mark.parametrize("width", [1, 13, 1500])
def test_argmax(build, width):
    x = torch.randn(6, width + 1)[:, 1:]
    x[0], x[1], x[2] = -torch.inf, x[1].round(), torch.arange(width)
    x[3, width // 2 :: 3], x[4, -1] = torch.nan, torch.nan
    assert_close(kernels.argmax(x), extras.argmax(x), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 13, 1501])
@pytest.mark.parametrize("kind", ["spread", "flat", "tied", "masked", "bfloat16"])
def test_top_k_top_p(build, width, kind):
    x = torch.randn(8, width) * 3
    x = {
        "flat": 5 + x / 1e5,
        "tied": x.round(),
        "masked": torch.cat((x[:, :1], x[:, 1:].masked_fill(x[:, 1:] < 2, -torch.inf)), 1),
        "bfloat16": x.bfloat16(),
    }.get(kind, x)
    p = torch.tensor([0, 0.013, 0.317, 0.517, 0.913, 0.953, 0.9913, 1])
    k = torch.tensor([5, 1, width, 2, 50, 1024, 7, 9999], dtype=torch.int32)
    for arguments in ((p, None), (None, k), (p, k), (p.flip(0), k)):
        same("npu_top_k_top_p", x, *arguments, tolerance=0)
    with pytest.raises(IndexError):
        kernels.npu_top_k_top_p(x, p, k - 1)


def test_top_k_top_p_keeps_a_broken_row_broken(build):
    x = torch.randn(3, 20)
    x[0, 19], x[1, 3], x[2] = torch.nan, torch.inf, -torch.inf
    y = kernels.npu_top_k_top_p(x, torch.full([3], 0.5), torch.full([3], 2, dtype=torch.int32))
    assert not y.amax(1).isfinite().any()


def test_gumbel(build):
    seeds = [0, 1, 2, 2**32, 2**63 - 1]
    noise = kernels.gumbel(seeds, 100_003)
    assert_close(noise, extras.gumbel(seeds, 100_003), atol=1e-5, rtol=1e-5)
    assert torch.equal(kernels.gumbel([2], 11)[0], noise[2, :11])
    uniform = noise.neg().exp().neg().exp()
    assert (uniform.sort().values - torch.linspace(0, 1, 100_003)).abs().max() < 0.0065
    shifted = torch.cat((uniform[:, 1:], uniform[:, :-1]))
    assert (shifted.corrcoef() - torch.eye(10)).abs().max() < 0.015


def test_gumbel_noise_of_consecutive_seeds_draws_from_the_softmax():
    chances = torch.tensor([0.5, 0.3, 0.15, 0.04, 0.01])
    draws = cpu.argmax(chances.log() + cpu.gumbel(list(range(100_000)), 5))[1]
    assert_close(draws.bincount() / 100_000, chances, atol=0.005, rtol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_converts_other_activations(dtype):
    x, weight, bias = torch.randn(9, 5).to(dtype).T, torch.randn(7, 9).bfloat16(), torch.randn(7).to(dtype)
    for stored in (weight, cpu.pack(weight, "linear")):
        assert_close(cpu.linear(x, stored, bias), extras.linear(x, weight, bias))
        assert cpu.linear(x[:0], stored).shape == (0, 7)
        with pytest.raises(RuntimeError, match="shapes"):
            cpu.linear(x[:, 1:], stored)


def test_a_packed_weight_serves_calls_that_have_no_kernel():
    x, weight, scale = torch.randn(3, 12), int8(12, 5), torch.rand(3, 5)
    packed = cpu.pack(weight, "npu_weight_quant_batchmatmul")
    assert (packed.shape, packed.dtype) == (weight.shape, weight.dtype)
    expected = operators.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=4)
    source = weakref.ref(weight)
    del weight
    assert source() is None
    assert_close(cpu.npu_weight_quant_batchmatmul(x, packed, scale, antiquant_group_size=4), expected)


@pytest.mark.parametrize("extra", [{}, {"byte": 0, "surplus": 0}, {"byte": rows_of(torch.ones(1))}])
def test_these_tests_catch_a_call_that_does_not_fit_its_struct(build, extra):
    y = torch.ones(1, 4)
    with pytest.raises(AssertionError, match="row_size"):
        launch_once("fill", y=y, row_size=y.nbytes, **extra)
    assert y.all()
