"""More cases for `operator_cases.py`: the gated delta rule against transformers' own loop."""

import pytest
import torch
import torch.nn.functional as F

__all__ = ["test_the_chunk_rule", "test_the_recurrent_rule"]

NUM_KEY_HEADS, NUM_HEADS, KEY_DIM, VALUE_DIM = 2, 4, 16, 32


def delta_inputs(count, length):
    num_tokens = count * length
    q, k = F.normalize(torch.randn(2, num_tokens, NUM_KEY_HEADS, KEY_DIM), dim=-1).bfloat16()
    v = torch.randn(num_tokens, NUM_HEADS, VALUE_DIM).bfloat16()
    return (q, k, v), {
        "beta": torch.rand(num_tokens, NUM_HEADS).bfloat16(),
        "g": -torch.rand(num_tokens, NUM_HEADS) / 4,
        "scale": KEY_DIM**-0.5,
        "actual_seq_lengths": torch.full([count], length, dtype=torch.int32),
    }


def reference(qkv, keywords, states, num_tokens=None):
    """The outputs [B, L, N, V] of each request's first `num_tokens`, and its state after them."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    q, k, v, g, beta = (
        x.float().unflatten(0, (len(states), -1))[:, :num_tokens]
        for x in (*qkv, keywords["g"], keywords["beta"])
    )
    q, k = (x.repeat_interleave(NUM_HEADS // NUM_KEY_HEADS, dim=2) for x in (q, k))
    out, states = torch_recurrent_gated_delta_rule(q, k, v, g, beta, states.float().mT, True)
    return out, states.mT


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.float(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("accepted", [None, [3, 2]])
def test_the_recurrent_rule(ops, state_dtype, accepted):
    qkv, keywords = delta_inputs(2, 3)
    slots = torch.tensor([[5, 1, 6], [2, 7, 3]], dtype=torch.int32)
    before = torch.randn(8, NUM_HEADS, VALUE_DIM, KEY_DIM).to(state_dtype)
    starts = before[[6, 7] if accepted else [5, 2]]
    counts = accepted and torch.tensor(accepted, dtype=torch.int32)

    pool = before.clone()
    out = ops.npu_recurrent_gated_delta_rule(
        *qkv, pool, ssm_state_indices=slots.flatten(), num_accepted_tokens=counts, **keywords
    )
    assert_near(out, reference(qkv, keywords, starts)[0].flatten(0, 1), torch.bfloat16)
    for token in range(3):
        assert_near(pool[slots[:, token]], reference(qkv, keywords, starts, token + 1)[1], state_dtype)
    assert pool[[0, 4]].equal(before[[0, 4]])


@pytest.mark.parametrize("length", [1, 64, 150])
def test_the_chunk_rule(ops, length):
    qkv, keywords = delta_inputs(2, length)
    starts = torch.randn(2, NUM_HEADS, VALUE_DIM, KEY_DIM).bfloat16()
    out, states = ops.npu_chunk_gated_delta_rule(*qkv, initial_state=starts, **keywords)
    expected_out, expected_states = reference(qkv, keywords, starts)
    assert_near(out, expected_out.flatten(0, 1), torch.bfloat16)
    assert_near(states, expected_states, torch.bfloat16)
