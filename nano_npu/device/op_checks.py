"""The card's limits, applied to each operator call. `NANO_NPU_CHECK=1` and `--dry-run` turn this on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64

from nano_npu.device.limits import (
    A2,
    A3,
    BLOCK_SIZE,
    COUNTED_SWIGLU_WIDTHS,
    FLOAT_DTYPES,
    HALF,
    HEAD_SIZES,
    INDEX_HEAD_SIZE,
    JOINT_ROPE_SIZES,
    LATENT_HEADS,
    LATENT_SIZE,
    MAX_CACHE_ELEMENTS,
    MAX_DELTA_HEAD_SIZE,
    MAX_DELTA_HEADS,
    MAX_JOINT_ROPE_HEADS,
    MAX_KV_LEN,
    MAX_MATMUL_DIM,
    MAX_RECURRENT_TOKENS,
    MAX_REQUESTS,
    MAX_TOKEN_MAJOR_WIDTH,
    MAX_TOP_K,
    MC2,
    PARTIAL_ROPE_SIZES,
    PROLOG_HIDDEN_SIZES,
    PROLOG_KEY_SIZE,
    PROLOG_QUERY_RANKS,
    ROPE_SIZE,
    W4A8_INPUTS,
    LimitError,
    allow,
    allow_index_topk,
    check_mc2,
    up_to,
)
from nano_npu.device.protocols import Operators


def checked(ops: Operators, has_values: Callable[[], bool]) -> Operators:
    """`ops`, with each call checked first. Indices are read from the device only while `has_values()`."""
    return _Checked(ops, _Rules(has_values))


@dataclass
class _Checked:
    """Operators that raise `LimitError` in place of a call that a card would refuse or get wrong."""

    _ops: Operators
    _rules: "_Rules"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = getattr(self._ops, name)
        rule = getattr(self._rules, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                rule(*args, **kwargs)
            except LimitError as error:
                raise LimitError(f"{name}: {error}") from None
            return operator(*args, **kwargs)

        return call


ANY = range(1, 2**63)  # an axis of any size but zero
Axis = int | Sequence[int]


def _tensor(
    name: str, x: Any, dtypes: Sequence[torch.dtype], *axes: Axis, dense: bool = False, optional: bool = False
) -> None:
    """Check dtype, and any `axes` given. Weights may be packed objects that have only a shape and a dtype."""
    if x is None:
        if optional:
            return
        raise LimitError(f"{name} is missing")
    allow(f"{name}'s dtype", x.dtype, dtypes)
    allow(f"{name}'s rank", len(x.shape), [len(axes)] if axes else up_to(8))
    for axis, (size, allowed) in enumerate(zip(x.shape, axes or [ANY] * len(x.shape), strict=True)):
        if size == 0 and allowed is ANY:
            raise LimitError(f"{name} is empty; skip the call")
        allow(f"{name}.shape[{axis}]", size, [allowed] if isinstance(allowed, int) else allowed)
    if dense and not x.is_contiguous():
        raise LimitError(f"{name} is not contiguous; call .contiguous() on it")


def _counts(name: str, totals: Any, total: int) -> list[int]:
    """Each request's share of a list of running totals."""
    if not isinstance(totals, list | tuple):
        raise LimitError(f"{name} must be a list on the host")
    counts = [end - start for start, end in pairwise([0, *totals])]
    allow(f"the length of {name}", len(totals), up_to(MAX_REQUESTS))
    allow(f"the smallest step of {name}", min(counts), range(total + 1), "pass running totals")
    allow(f"the last of {name}", totals[-1], [total], "every row, padding too, must belong to a request")
    return counts


def _num_outputs(weight: Any) -> int:
    """N of a [..., K, N] weight. An int32 holds eight int4 values."""
    return weight.shape[-1] * (8 if weight.dtype == int32 else 1)


class _Spelling(NamedTuple):
    """The keywords in which the two versions of fused attention differ."""

    heads: str
    q_lens: str
    kv_lens: str
    lse: str


_V1 = _Spelling("num_heads", "actual_seq_lengths", "actual_seq_lengths_kv", "softmax_lse_flag")
_V2 = _Spelling("num_query_heads", "actual_seq_qlen", "actual_seq_kvlen", "return_softmax_lse")


def _attention_tensors(
    query: Tensor, key: Tensor, value: Tensor, layout: str, kw: dict[str, Any], names: _Spelling
) -> None:
    heads = kw.get(names.heads, 1)
    kv_heads = kw.get("num_key_value_heads") or heads
    _tensor("query", query, HALF, *(heads if axis == "N" else ANY for axis in layout), dense=True)
    size = query.shape[-1] // heads if layout == "BSH" else query.shape[-1]

    kv_layout = layout
    block: Axis = ANY
    if kw.get("block_table") is not None:  # a paged cache is [P, 128, Nkv * D] or [P, Nkv, 128, D]
        kv_layout = "BSH" if key.dim() == 3 else "BNSD"
        block = BLOCK_SIZE
        allow("num_key_value_heads", kw.get("num_key_value_heads", 0), [kv_heads], "always pass it")
    v_size = 128 if size == 192 and value.numel() < key.numel() else size
    _tensor("key", key, [query.dtype], *_axes(kv_layout, kv_heads, size, block), dense=True)
    _tensor("value", value, [query.dtype], *_axes(kv_layout, kv_heads, v_size, block), dense=True)

    has_rope = kw.get("query_rope") is not None or kw.get("key_rope") is not None
    if has_rope:
        allow("with rope inputs, query's head size", size, [128, LATENT_SIZE])
        query_axes = _axes(layout, heads, ROPE_SIZE, ANY)
        key_axes = _axes(kv_layout, kv_heads, ROPE_SIZE, block)
        _tensor("query_rope", kw.get("query_rope"), [query.dtype], *query_axes, dense=True)
        _tensor("key_rope", kw.get("key_rope"), [query.dtype], *key_axes, dense=True)
    if has_rope and size == LATENT_SIZE:
        allow(names.heads, heads, LATENT_HEADS, "pad the heads")
        allow("num_key_value_heads", kv_heads, [1])
        allow(names.lse, kw.get(names.lse, False), [False])
    else:
        allow("query's head size", size, HEAD_SIZES if layout == "TND" else range(16, 513, 16))
        allow(names.heads, heads, up_to(256))
        allow(f"{names.heads} / num_key_value_heads", heads / kv_heads, up_to(64))


def _axes(layout: str, num_heads: int, size: int, num_tokens: Axis) -> list[Axis]:
    sizes: dict[str, Axis] = {"N": num_heads, "D": size, "H": num_heads * size, "S": num_tokens}
    return [sizes.get(axis, ANY) for axis in layout]


def _attention_lengths(
    query: Tensor, key: Tensor, layout: str, kw: dict[str, Any], names: _Spelling
) -> tuple[Sequence[int], Sequence[int]]:
    """Each request's queries and keys. In TND both lists are running totals, except a paged cache's."""
    q_lens = kw.get(names.q_lens)
    kv_lens = kw.get(names.kv_lens)
    is_paged = kw.get("block_table") is not None
    if layout == "TND":
        q_lens = _counts(names.q_lens, q_lens, len(query))
        if not is_paged:
            kv_lens = _counts(names.kv_lens, kv_lens, len(key))
    else:
        q_lens = q_lens or [query.shape[layout.index("S")]] * len(query)
        if not is_paged and kv_lens is None:
            kv_lens = [key.shape[layout.index("S")]] * len(query)
    if not isinstance(kv_lens, list | tuple):
        raise LimitError(f"{names.kv_lens} must be a list on the host")
    allow(f"the length of {names.kv_lens}", len(kv_lens), [len(q_lens)])
    return q_lens, kv_lens


# The dtypes that npu_quant_matmul takes: (output, has pertoken_scale) -> (scale, bias).
_QUANT_MATMUL: dict[Any, tuple[list[torch.dtype], list[torch.dtype]]] = {
    (bfloat16, False): ([float32, bfloat16], [int32, bfloat16, float32]),
    (bfloat16, True): ([float32, bfloat16], [int32, bfloat16, float32]),
    (float16, False): ([int64, float32], [int32]),
    (float16, True): ([float32], [int32, float16, float32]),
    (int8, False): ([int64, float32], [int32]),
    (int32, False): ([float32, bfloat16], [int32]),
}


@dataclass
class _Rules:
    """One method per operator, taking that operator's arguments."""

    has_values: Callable[[], bool]

    def _values(self, name: str, x: Tensor | None, allowed: range) -> None:
        if x is not None and self.has_values():
            for value in x.cpu().aminmax():
                allow(f"a value in {name}", int(value), allowed)

    def _block_table(self, table: Any, num_requests: int, num_blocks: int) -> None:
        _tensor("block_table", table, [int32], num_requests, ANY, dense=True)
        self._values("block_table", table, range(num_blocks))

    def npu_rms_norm(self, input: Tensor, gamma: Tensor, epsilon: float = 0) -> None:
        _tensor("input", input, FLOAT_DTYPES)
        allow("input's rank", input.dim(), range(2, 9))
        _tensor("gamma", gamma, [input.dtype, float32], *input.shape[-gamma.dim() :])

    def npu_add_rms_norm(self, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 0) -> None:
        _tensor("x1", x1, FLOAT_DTYPES)
        _tensor("x2", x2, [x1.dtype], *x1.shape)
        _tensor("gamma", gamma, [x1.dtype], *x1.shape[-gamma.dim() :])

    def npu_add_rms_norm_dynamic_quant(self, x1: Tensor, x2: Tensor, gamma: Tensor, **kw: Any) -> None:
        _tensor("x1", x1, HALF, ANY, ANY)
        self.npu_add_rms_norm(x1, x2, gamma)
        _tensor("beta", kw.get("beta"), [x1.dtype], x1.shape[1], optional=True)

    def npu_add_rms_norm_quant(
        self,
        x1: Tensor,
        x2: Tensor,
        gamma: Tensor,
        scales1: Tensor,
        zero_points1: Tensor | None,
        beta: Tensor | None = None,
        **_: Any,
    ) -> None:
        self.npu_add_rms_norm_dynamic_quant(x1, x2, gamma, beta=beta)
        scales, zero_points = (bfloat16, bfloat16) if x1.dtype == bfloat16 else (float32, int32)
        _tensor("scales1", scales1, [scales], x1.shape[1])
        _tensor("zero_points1", zero_points1, [zero_points], x1.shape[1], optional=True)

    def npu_dequant_swiglu_quant(self, x: Tensor, **kw: Any) -> None:
        _tensor("x", x, HALF, ANY, ANY, dense=True)
        allow("x's width modulo 2", x.shape[1] % 2, [0])
        counts = kw.get("group_index")
        if counts is not None:
            allow("with group_index, x's dtype", x.dtype, [bfloat16])
            allow("with group_index, x's width", x.shape[1], COUNTED_SWIGLU_WIDTHS)
            _tensor("group_index", counts, [int64], ANY)
            if self.has_values():
                allow("the rows in group_index", int(counts.cpu().sum()), range(len(x) + 1))

    def npu_swiglu(self, input: Tensor, dim: int = -1) -> None:
        _tensor("input", input, FLOAT_DTYPES, dense=True)
        allow("input's width modulo 2", input.shape[dim] % 2, [0])

    def npu_gelu(self, input: Tensor, **_: Any) -> None:
        _tensor("input", input, FLOAT_DTYPES)

    def npu_rotary_mul(self, input: Tensor, r1: Tensor, r2: Tensor, *_: Any, **__: Any) -> None:
        _tensor(
            "input", input, FLOAT_DTYPES, up_to(999), ANY, ANY, range(2, 895, 2)
        )  # so tokens are not axis 0
        allow("input's number of heads", min(input.shape[1:3]), up_to(999))
        _tensor("r1", r1, [input.dtype], *((1, size) for size in input.shape[:3]), input.shape[3])
        _tensor("r2", r2, [input.dtype], *r1.shape)

    def npu_apply_rotary_pos_emb(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> None:
        _tensor("query", query, FLOAT_DTYPES, ANY, ANY, ANY, JOINT_ROPE_SIZES, dense=True)
        batch, tokens, heads, size = query.shape
        _tensor("key", key, [query.dtype], batch, tokens, ANY, size, dense=True)
        allow("the heads of query and key", heads + key.shape[2], up_to(MAX_JOINT_ROPE_HEADS))
        _tensor("cos", cos, [query.dtype], batch, tokens, 1, size, dense=True)
        _tensor("sin", sin, [query.dtype], *cos.shape, dense=True)

    def npu_mrope(
        self, positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, head_size: int, **_: Any
    ) -> None:
        allow("head_size", head_size, PARTIAL_ROPE_SIZES)
        whole_heads = range(head_size, 2**31, head_size)
        _tensor("positions", positions, [int64], ANY)
        _tensor("query", query, FLOAT_DTYPES, len(positions), whole_heads, dense=True)
        _tensor("key", key, [query.dtype], len(positions), whole_heads, dense=True)
        _tensor("cos_sin_cache", cos_sin_cache, [query.dtype], ANY, range(32, head_size + 1, 32), dense=True)
        self._values("positions", positions, range(len(cos_sin_cache)))

    def npu_interleave_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        _tensor("x", x, HALF, ANY, ANY, ANY, ROPE_SIZE, dense=True)
        _tensor("cos", cos, [x.dtype], len(x), 1, (1, x.shape[2]), ROPE_SIZE, dense=True)
        _tensor("sin", sin, [x.dtype], *cos.shape, dense=True)

    def npu_scatter_nd_update_(self, input: Tensor, indices: Tensor, updates: Tensor) -> None:
        _tensor("input", input, (*FLOAT_DTYPES, int8, int64, torch.bool))
        _tensor("indices", indices, [int32, int64])
        allow("indices' rank", indices.dim(), range(2, 9))
        allow("indices.shape[-1]", indices.shape[-1], up_to(input.dim()))
        _tensor("updates", updates, [input.dtype], *indices.shape[:-1], *input.shape[indices.shape[-1] :])
        if self.has_values():
            for index, size in zip(indices.cpu().unbind(-1), input.shape, strict=False):
                self._values("indices", index, range(size))

    def _slots(
        self, name: str, slots: Any, dtypes: list[torch.dtype], num_tokens: int, cache: Tensor
    ) -> None:
        _tensor(name, slots, dtypes, num_tokens, dense=True)
        self._values(name, slots, range(len(cache) * cache.shape[1]))

    def npu_scatter_pa_kv_cache(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        **kw: Any,
    ) -> None:
        allow("cache_mode", kw.get("cache_mode"), ["Norm"], "the default writes tiles")
        _tensor("key", key, FLOAT_DTYPES, ANY, ANY, ANY, dense=True)
        _tensor("value", value, [key.dtype], *key.shape[:2], ANY, dense=True)
        _tensor("key_cache", key_cache, [key.dtype], ANY, ANY, *key.shape[1:], dense=True)
        _tensor("value_cache", value_cache, [key.dtype], *key_cache.shape[:2], *value.shape[1:], dense=True)
        self._slots("slot_mapping", slot_mapping, [int32, int64], len(key), key_cache)

    def _latent_caches(self, latents: Tensor, keys: Tensor, dtype: torch.dtype) -> None:
        _tensor("the latents' cache", latents, [dtype], ANY, range(16, 1025, 16), 1, LATENT_SIZE, dense=True)
        _tensor("the rotated keys' cache", keys, [dtype], *latents.shape[:3], ROPE_SIZE, dense=True)

    def npu_kv_rmsnorm_rope_cache(
        self,
        kv: Tensor,
        gamma: Tensor,
        cos: Tensor,
        sin: Tensor,
        index: Tensor,
        k_cache: Tensor,
        ckv_cache: Tensor,
        **kw: Any,
    ) -> None:
        allow("cache_mode", kw.get("cache_mode"), ["PA"], "the default is not paged")
        _tensor("kv", kv, HALF, ANY, 1, 1, LATENT_SIZE + ROPE_SIZE)
        _tensor("gamma", gamma, [kv.dtype], LATENT_SIZE)
        _tensor("cos", cos, [kv.dtype], len(kv), 1, 1, ROPE_SIZE)
        _tensor("sin", sin, [kv.dtype], *cos.shape)
        self._latent_caches(ckv_cache, k_cache, kv.dtype)
        self._slots("index", index, [int64], len(kv), k_cache)

    def npu_transpose_batchmatmul(self, input: Tensor, weight: Tensor, **kw: Any) -> None:
        sizes = range(16, MAX_MATMUL_DIM, 16)
        _tensor("weight", weight, FLOAT_DTYPES, ANY, sizes, sizes, dense=True)
        heads, size, _ = weight.shape
        if kw.get("perm_x1") == [1, 0, 2]:
            _tensor("input", input, [weight.dtype], ANY, heads, size)
            allow("heads times their size", heads * size, up_to(MAX_TOKEN_MAJOR_WIDTH), "put the heads first")
        else:
            _tensor("input", input, [weight.dtype], heads, ANY, size)

    def npu_mla_prolog_v3(
        self,
        token_x: Tensor,
        weight_dq: Any,
        weight_uq_qr: Any,
        weight_uk: Tensor,
        weight_dkv_kr: Any,
        rmsnorm_gamma_cq: Tensor,
        rmsnorm_gamma_ckv: Tensor,
        rope_sin: Tensor,
        rope_cos: Tensor,
        kv_cache: Tensor,
        kr_cache: Tensor,
        **kw: Any,
    ) -> None:
        """Only the form in which the input and all three matrices are int8."""
        allow("weight_quant_mode", kw.get("weight_quant_mode", 0), [2])
        _tensor("token_x", token_x, [int8], ANY, PROLOG_HIDDEN_SIZES, dense=True)
        _tensor("weight_uk", weight_uk, [bfloat16], LATENT_HEADS, PROLOG_KEY_SIZE, LATENT_SIZE, dense=True)
        tokens, hidden_size = token_x.shape
        _tensor("weight_dq", weight_dq, [int8], hidden_size, PROLOG_QUERY_RANKS)
        q_rank = weight_dq.shape[1]
        _tensor("weight_uq_qr", weight_uq_qr, [int8], q_rank, len(weight_uk) * (PROLOG_KEY_SIZE + ROPE_SIZE))
        _tensor("weight_dkv_kr", weight_dkv_kr, [int8], hidden_size, LATENT_SIZE + ROPE_SIZE)
        _tensor("dequant_scale_x", kw.get("dequant_scale_x"), [float32], tokens, 1, dense=True)
        for name, weight in (("dq", weight_dq), ("uq_qr", weight_uq_qr), ("dkv_kr", weight_dkv_kr)):
            scale = f"dequant_scale_w_{name}"
            _tensor(scale, kw.get(scale), [float32], 1, weight.shape[1], dense=True)
        _tensor("rmsnorm_gamma_cq", rmsnorm_gamma_cq, [bfloat16], q_rank)
        _tensor("rmsnorm_gamma_ckv", rmsnorm_gamma_ckv, [bfloat16], LATENT_SIZE)
        _tensor("rope_sin", rope_sin, [bfloat16], tokens, ROPE_SIZE, dense=True)
        _tensor("rope_cos", rope_cos, [bfloat16], tokens, ROPE_SIZE, dense=True)
        self._latent_caches(kv_cache, kr_cache, bfloat16)
        self._slots("cache_index", kw.get("cache_index"), [int64], tokens, kv_cache)

    def npu_top_k_top_p(self, logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> None:
        _tensor("logits", logits, FLOAT_DTYPES, ANY, ANY)
        _tensor("p", p, [logits.dtype], len(logits), optional=k is not None)
        _tensor("k", k, [int32], len(logits), optional=True)
        self._values("k", k, up_to(min(MAX_TOP_K, logits.shape[1])))

    def npu_fused_infer_attention_score(self, query: Tensor, key: Tensor, value: Tensor, **kw: Any) -> None:
        self._attention(query, key, value, kw, _V1)

    def npu_fused_infer_attention_score_v2(
        self, query: Tensor, key: Tensor, value: Tensor, **kw: Any
    ) -> None:
        self._attention(query, key, value, kw, _V2)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, kw: dict[str, Any], names: _Spelling
    ) -> None:
        layout = kw.get("input_layout", "BSH").split("_")[0]
        allow("input_layout", layout, ["TND", "BSH", "BSND", "BNSD"])
        _attention_tensors(query, key, value, layout, kw, names)
        q_lens, kv_lens = _attention_lengths(query, key, layout, kw, names)

        table = kw.get("block_table")
        if table is not None:
            allow("block_size", kw.get("block_size", 0), [BLOCK_SIZE])
            allow("key's number of elements", key.numel(), up_to(MAX_CACHE_ELEMENTS), "lower num_blocks")
            self._block_table(table, len(q_lens), len(key))
            longest = min(MAX_KV_LEN, table.shape[1] * BLOCK_SIZE)
            for length in (min(kv_lens), max(kv_lens)):
                allow(f"a value in {names.kv_lens}", length, range(longest + 1))

        mode = kw.get("sparse_mode", 0)
        mask = kw.get("atten_mask")
        allow("sparse_mode", mode, [0, 3, 4] if layout == "TND" else range(5))
        if mode > 1:
            _tensor("atten_mask", mask, [int8, torch.bool, torch.uint8], 2048, 2048, dense=True)
        elif layout == "TND" and mask is not None:
            raise LimitError("atten_mask must be None with sparse_mode 0 in TND")
        if mode == 3 and any(0 < keys < queries for queries, keys in zip(q_lens, kv_lens, strict=True)):
            raise LimitError(f"{names.kv_lens} must count each request's new tokens too")

    def _sparse_batch(self, query: Tensor, key: Tensor, kw: dict[str, Any], suffix: str) -> None:
        """The two sparse operators spell their keys' arguments with different suffixes."""
        allow("layout_query", kw.get("layout_query", "BSND"), ["TND"])
        allow(f"layout_{suffix}", kw.get(f"layout_{suffix}", "BSND"), ["PA_BSND"])
        allow("sparse_mode", kw.get("sparse_mode", 3), [0, 3])
        _tensor("key", key, [query.dtype], ANY, range(16, 1025, 16), 1, query.shape[-1], dense=True)
        q_name = "actual_seq_lengths_query"
        kv_name = f"actual_seq_lengths_{suffix}"
        _tensor(q_name, kw.get(q_name), [int32], ANY, dense=True)
        _tensor(kv_name, kw.get(kv_name), [int32], len(kw[q_name]), dense=True)
        self._block_table(kw.get("block_table"), len(kw[q_name]), len(key))
        self._values(kv_name, kw[kv_name], range(kw["block_table"].shape[1] * key.shape[1] + 1))
        if self.has_values():
            _counts(q_name, kw[q_name].tolist(), len(query))

    def npu_lightning_indexer(self, query: Tensor, key: Tensor, weights: Tensor, **kw: Any) -> None:
        _tensor("query", query, HALF, ANY, up_to(64), INDEX_HEAD_SIZE, dense=True)
        _tensor("weights", weights, [query.dtype], *query.shape[:2], dense=True)
        allow_index_topk("sparse_count", kw.get("sparse_count", 2048))
        self._sparse_batch(query, key, kw, "key")

    def npu_sparse_flash_attention(
        self, query: Tensor, key: Tensor, value: Tensor, sparse_indices: Tensor, scale_value: float, **kw: Any
    ) -> None:
        _tensor("query", query, HALF, ANY, LATENT_HEADS, LATENT_SIZE, dense=True)
        _tensor("value", value, [query.dtype], *key.shape, dense=True)
        _tensor("query_rope", kw.get("query_rope"), [query.dtype], *query.shape[:2], ROPE_SIZE, dense=True)
        _tensor("key_rope", kw.get("key_rope"), [query.dtype], *key.shape[:3], ROPE_SIZE, dense=True)
        _tensor("sparse_indices", sparse_indices, [int32], len(query), 1, ANY, dense=True)
        allow("attention_mode", kw.get("attention_mode", 0), [2])
        self._sparse_batch(query, key, kw, "kv")

    def _delta_rule(self, query: Tensor, key: Tensor, value: Tensor, kw: dict[str, Any]) -> None:
        _tensor("query", query, [bfloat16], ANY, ANY, ANY)
        _tensor("key", key, [bfloat16], *query.shape)
        _tensor("value", value, [bfloat16], len(query), ANY, ANY)
        allow("value's heads modulo query's", value.shape[1] % query.shape[1], [0])
        _tensor("beta", kw.get("beta"), [bfloat16], *value.shape[:2])
        _tensor("g", kw.get("g"), [float32], *value.shape[:2], optional=True)
        lengths: Any = kw.get("actual_seq_lengths")
        _tensor("actual_seq_lengths", lengths, [int32], ANY)
        if self.has_values():
            allow("the sum of actual_seq_lengths", int(lengths.cpu().sum()), [len(query)], "pass no totals")

    def npu_recurrent_gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, state: Tensor, **kw: Any
    ) -> None:
        """Whether the kernel takes float32 state is for `choose_state_dtype` to find out."""
        self._delta_rule(query, key, value, kw)
        _tensor("state", state, [bfloat16, float32], ANY, *value.shape[1:], key.shape[2], dense=True)
        allow("the larger head size", max(state.shape[2:]), up_to(512))
        allow("the number of tokens", len(query), up_to(len(state)), "the pool needs a slot for each")
        _tensor("ssm_state_indices", kw.get("ssm_state_indices"), [int32], len(query))
        self._values("ssm_state_indices", kw["ssm_state_indices"], range(len(state)))
        lengths = kw["actual_seq_lengths"]
        accepted = kw.get("num_accepted_tokens")
        _tensor("num_accepted_tokens", accepted, [int32], len(lengths), optional=True)
        self._values("actual_seq_lengths", lengths, up_to(MAX_RECURRENT_TOKENS))
        self._values("num_accepted_tokens", accepted, up_to(MAX_RECURRENT_TOKENS))

    def npu_chunk_gated_delta_rule(self, query: Tensor, key: Tensor, value: Tensor, **kw: Any) -> None:
        self._delta_rule(query, key, value, kw)
        allow("the number of heads", value.shape[1], up_to(MAX_DELTA_HEADS))
        allow("the larger head size", max(key.shape[2], value.shape[2]), up_to(MAX_DELTA_HEAD_SIZE))
        state_shape = (len(kw["actual_seq_lengths"]), *value.shape[1:], key.shape[2])
        _tensor("initial_state", kw.get("initial_state"), [bfloat16], *state_shape)

    def npu_quantize(
        self,
        input: Tensor,
        scales: Tensor,
        zero_points: Any,
        dtype: Any,
        axis: int = 1,
        div_mode: bool = True,
    ) -> None:
        _tensor("input", input, FLOAT_DTYPES)
        _tensor("scales", scales, [float32, bfloat16] if div_mode else [input.dtype])
        allow("the size of scales", scales.numel(), (1, input.shape[axis if div_mode or axis == -2 else -1]))
        offsets = [int8, torch.uint8, int32, bfloat16] if div_mode else [input.dtype]
        _tensor("zero_points", zero_points, offsets, *scales.shape, optional=True)

    def npu_dynamic_quant(self, input: Tensor, **kw: Any) -> None:
        _tensor("input", input, HALF)
        allow("input's rank", input.dim(), range(2, 9))
        _tensor("smooth_scales", kw.get("smooth_scales"), [input.dtype], optional=True)

    def npu_quant_matmul(self, x1: Tensor, x2: Any, scale: Tensor, **kw: Any) -> None:
        leading_axes = [ANY] * max(1, x1.dim() - 1)
        _tensor("x1", x1, [int8], *leading_axes, up_to(MAX_MATMUL_DIM))
        _tensor("x2", x2, [int8], x1.shape[-1], up_to(MAX_MATMUL_DIM))
        output = kw.get("output_dtype") or int8
        per_token = kw.get("pertoken_scale")
        allow("output_dtype", output, HALF if per_token is not None else (*HALF, int8, int32))
        scales, biases = _QUANT_MATMUL[output, per_token is not None]
        _tensor("scale", scale, scales, (1, x2.shape[1]))
        _tensor("pertoken_scale", per_token, [float32], x1.shape[-2], optional=True)
        _tensor("bias", kw.get("bias"), biases, x2.shape[1], optional=True)

    def npu_weight_quant_batchmatmul(
        self,
        x: Tensor,
        weight: Any,
        antiquant_scale: Tensor,
        antiquant_offset: Tensor | None = None,
        quant_scale: Tensor | None = None,
        quant_offset: Tensor | None = None,
        bias: Tensor | None = None,
        antiquant_group_size: int = 0,
        **_: Any,
    ) -> None:
        _tensor("x", x, HALF, ANY, up_to(MAX_MATMUL_DIM))
        _tensor("weight", weight, [int8, int32], x.shape[1], ANY)
        k = x.shape[1]
        n = _num_outputs(weight)
        allow("weight's number of outputs", n, up_to(MAX_MATMUL_DIM))
        allow("antiquant_group_size", antiquant_group_size, range(0, k, 32))
        if antiquant_group_size:
            axes = [-(-k // antiquant_group_size), n]
        else:
            axes = [n] if antiquant_scale.dim() == 1 else [1, n]
        _tensor("antiquant_scale", antiquant_scale, [x.dtype], *axes)
        _tensor("antiquant_offset", antiquant_offset, [x.dtype], *axes, optional=True)
        _tensor("bias", bias, [float32 if x.dtype == bfloat16 else float16], optional=True)

    def npu_grouped_matmul(self, x: list[Tensor], weight: list[Any], **kw: Any) -> None:
        """Only the form that a graph can hold: single tensors, and a `group_list` on the device."""
        allow("the lengths of x and weight", (len(x), len(weight)), [(1, 1)])
        allow("split_item", kw.get("split_item", 0), [2, 3])
        allow("group_type", kw.get("group_type"), [0])
        (rows,) = x
        (stack,) = weight
        _tensor("x", rows, (*FLOAT_DTYPES, int8), ANY, up_to(MAX_MATMUL_DIM), dense=True)
        _tensor("weight", stack, [rows.dtype, int8, int32], up_to(1024), rows.shape[1], ANY)
        is_int4 = stack.dtype == int32
        is_w4a8 = is_int4 and rows.dtype == int8
        output = kw.get("output_dtype") or rows.dtype
        m, k = rows.shape
        n = _num_outputs(stack)
        experts = stack.shape[0]
        allow("weight's number of outputs", n, up_to(MAX_MATMUL_DIM))
        groups = [count for count in up_to(k // 32) if k % count == 0] or [1]  # how many a column may have

        def single(name: str, dtypes: list[torch.dtype], *axes: Axis, optional: bool = False) -> None:
            _tensor(name, (kw.get(name) or [None])[0], dtypes, *axes, optional=optional)

        if is_w4a8:
            allow("with int4 weights, x's width", k, W4A8_INPUTS)
            allow("output_dtype", output, HALF)
            single("scale", [int64], experts, groups, n)
            single("bias", [float32], experts, n)
            single("per_token_scale", [float32], m)
        elif rows.dtype == int8:
            allow("output_dtype", output, (*HALF, int32))
            scale_dtype = bfloat16 if output == bfloat16 else float32
            single("scale", [scale_dtype], experts, n, optional=output == int32)
            single("bias", [int32], experts, n, optional=True)
            single("per_token_scale", [float32], m, optional=True)
        else:
            allow("output_dtype", output, [rows.dtype])
            single("bias", [float16 if output == float16 else float32], experts, n, optional=True)
            if stack.dtype != rows.dtype:
                _tensor("x", rows, HALF)
                is_grouped = is_int4 and any(scale.dim() == 3 for scale in kw.get("antiquant_scale") or [])
                axes: list[Axis] = [experts, groups, n] if is_grouped else [experts, n]
                single("antiquant_scale", [rows.dtype], *axes)
                single("antiquant_offset", [rows.dtype], *axes)
        self._group_list(kw, experts, m, is_w4a8)

    def _group_list(self, kw: dict[str, Any], experts: int, num_rows: int, is_w4a8: bool) -> None:
        counts = kw.get("group_list")
        if not isinstance(counts, Tensor):
            raise LimitError("group_list must be a tensor")
        _tensor("group_list", counts, [int64], experts)
        allow("group_list_type", kw.get("group_list_type") or 0, [0, 1] if experts > 1 else [0])
        if self.has_values():
            is_counts = kw.get("group_list_type") == 1 or is_w4a8
            totals = (counts.cpu().cumsum(0) if is_counts else counts).tolist()
            allow("the rows in group_list", totals[-1], range(num_rows + 1))
            _counts("group_list", totals, totals[-1])

    def npu_moe_gating_top_k_softmax(self, x: Tensor, finished: Any = None, k: int = 1) -> None:
        _tensor("x", x, FLOAT_DTYPES)
        allow("x's rank", x.dim(), [2, 3])
        allow("k", k, up_to(min(1024, x.shape[-1])))

    def npu_moe_gating_top_k_softmax_v2(self, x: Tensor, k: int = 1, **_: Any) -> None:
        self.npu_moe_gating_top_k_softmax(x, k=k)

    def npu_moe_gating_top_k(
        self, x: Tensor, k: int, group_count: int = 1, k_group: int = 1, **kw: Any
    ) -> None:
        _tensor("x", x, FLOAT_DTYPES, ANY, up_to(2048))
        _tensor("bias", kw.get("bias"), [x.dtype], x.shape[1], optional=True)
        allow("the number of experts / group_count", x.shape[1] / group_count, range(3, 2049))
        allow("k_group", k_group, up_to(group_count))
        allow("k", k, up_to(x.shape[1] // group_count * k_group))
        allow("renorm", kw.get("renorm", 0), [0])

    def npu_moe_init_routing_v2(self, x: Tensor, expert_idx: Tensor, expert_num: int = -1, **kw: Any) -> None:
        _tensor("x", x, (*FLOAT_DTYPES, int8), ANY, ANY)
        _tensor("expert_idx", expert_idx, [int32], len(x), ANY)
        allow("expert_num", expert_num, up_to(10240))
        allow("quant_mode", kw.get("quant_mode"), [-1, 1], "always pass it: its default differs by version")
        allow("expert_tokens_num_type", kw.get("expert_tokens_num_type", 0), [1, 2])
        allow("expert_tokens_num_flag", kw.get("expert_tokens_num_flag", False), [True])
        active = kw.get("active_expert_range", [])
        allow("the length of active_expert_range", len(active), [2], "torch_npu caches its first default")
        allow("active_expert_range[0]", active[0], range(expert_num))
        allow("active_expert_range[1]", active[1], range(active[0] + 1, expert_num + 1))
        self._values("expert_idx", expert_idx, range(expert_num))

    def npu_moe_distribute_dispatch_v2(self, x: Tensor, expert_ids: Tensor, **kw: Any) -> None:
        _tensor("x", x, HALF, len(expert_ids), ANY, dense=True)
        allow("quant_mode", kw.get("quant_mode", 0), [0, 2], "2 is the one that quantises each token")
        self._mc2(x.shape[1], expert_ids, kw)

    def npu_moe_distribute_combine_v2(
        self,
        expand_x: Tensor,
        expert_ids: Tensor,
        assist_info_for_combine: Tensor,
        ep_send_counts: Tensor,
        expert_scales: Tensor,
        **kw: Any,
    ) -> None:
        self._mc2(expand_x.shape[-1], expert_ids, kw)
        num_tokens, top_k = expert_ids.shape
        max_rows = num_tokens * min(kw["moe_expert_num"], kw["ep_world_size"] * top_k)
        _tensor("expand_x", expand_x, HALF, max_rows, ANY, dense=True)
        _tensor("assist_info_for_combine", assist_info_for_combine, [int32], ANY)
        _tensor("ep_send_counts", ep_send_counts, [int32], ANY)
        _tensor("expert_scales", expert_scales, [float32], num_tokens, top_k, dense=True)
        if kw.get("tp_world_size"):
            _tensor("tp_send_counts", kw.get("tp_send_counts"), [int32], ANY)

    def _mc2(self, hidden_size: int, expert_ids: Tensor, kw: dict[str, Any]) -> None:
        """Only an A2 takes this `comm_alg`, and it must be given one, so that tells the chips apart."""
        chip = A2 if kw.get("comm_alg") == "fullmesh" else A3
        _tensor("expert_ids", expert_ids, [int32], up_to(MC2[chip].max_tokens), ANY, dense=True)
        check_mc2(chip, kw["ep_world_size"], hidden_size, kw["moe_expert_num"], expert_ids.shape[1])
        allow("ep_rank_id", kw["ep_rank_id"], range(kw["ep_world_size"]))
        mask = kw.get("x_active_mask")
        _tensor("x_active_mask", mask, [torch.bool], len(expert_ids), dense=True, optional=True)
        self._values("expert_ids", expert_ids, range(kw["moe_expert_num"]))
        if mask is not None and self.has_values():
            is_active = mask.tolist()
            if is_active != sorted(is_active, reverse=True):
                raise LimitError("x_active_mask's true values must come first: the kernel only counts them")

    def npu_moe_token_unpermute(
        self, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, **_: Any
    ) -> None:
        _tensor("permuted_tokens", permuted_tokens, FLOAT_DTYPES, ANY, ANY)
        _tensor("probs", probs, FLOAT_DTYPES, ANY, up_to(512), optional=True)
        _tensor("sorted_indices", sorted_indices, [int32], ANY if probs is None else probs.numel())
        self._values("sorted_indices", sorted_indices, range(len(permuted_tokens)))
