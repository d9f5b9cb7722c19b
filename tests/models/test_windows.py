"""The CPU's attention kernel with a sliding window, against torch's attention with an explicit mask."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from nano_npu.cpu import has_kernels, kernels

MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
BLOCK = 16
BATCHES = {  # each request's new tokens, and its length
    "decodes": [(1, 1), (1, 33), (1, 300), (1, 700)],
    "as many tokens as requests": [(3, 90), (0, 0), (1, 40), (0, 5)],
    "mixed": [(1, 131), (2, 33), (5, 70), (37, 340), (150, 150)],
}


@pytest.mark.parametrize("window", [1, 2, 31, 65, 260, 2**31])
@pytest.mark.parametrize("requests", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (4, 4)])
def test_a_query_sees_only_its_window(heads, kv_heads, requests, window):
    assert has_kernels()  # this loads them
    ends = list(accumulate(new for new, _ in requests))
    q = torch.randn(ends[-1], heads, 32)
    table = torch.randperm(len(requests) * 44, dtype=torch.int32).view(len(requests), -1)
    keys, values = torch.randn(2, table.numel(), BLOCK, kv_heads * 32)
    out, _ = kernels.npu_fused_infer_attention_score(
        *(q, keys, values),
        input_layout="TND",
        num_heads=heads,
        num_key_value_heads=kv_heads,
        scale=0.3,
        actual_seq_lengths=ends,
        actual_seq_lengths_kv=[length for _, length in requests],
        block_table=table,
        block_size=BLOCK,
        sparse_mode=4,
        atten_mask=MASK,
        pre_tokens=window - 1,
        next_tokens=0,
    )
    for (new, length), end, blocks in zip(requests, ends, table, strict=True):
        k, v = (x[blocks].view(-1, kv_heads, 32)[:length].transpose(0, 1) for x in (keys, values))
        age = torch.arange(length - new, length)[:, None] - torch.arange(length)
        rows = slice(end - new, end)
        expected = F.scaled_dot_product_attention(
            q[rows].transpose(0, 1), k, v, (age >= 0) & (age < window), scale=0.3, enable_gqa=True
        )
        torch.testing.assert_close(out[rows], expected.transpose(0, 1), atol=1e-4, rtol=0)
