"""The gated delta rule: linear attention, which keeps its whole history in one state matrix per head.

B requests have L tokens each, T in all. N heads have values of size V, and keys of size K, which several
heads may share. A head's state is [V, K]. Neither operator normalises q or k.

The card also takes requests of unequal lengths. These definitions do not, so that they need not read the
lengths on the host. They raise an error if the shapes show unequal lengths, and otherwise return NaN for
a request of another length.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32, int32

from nano_npu.operators.common import ANY, Call, limits_of, operator, rounded, unwrapped
from nano_npu.operators.limits import MAX_DELTA_HEAD_SIZE, MAX_DELTA_HEADS, MAX_RECURRENT_TOKENS, allow, up_to

_CHUNK = 64  # tokens whose corrections are solved for together; a power of two


class _RuleInputs(NamedTuple):
    """What the rule reads for each head of each token, in float32."""

    q: Tensor  # [B, L, N, K]
    k: Tensor  # [B, L, N, K]
    v: Tensor  # [B, L, N, V]
    log_decay: Tensor  # [B, L, N]: the log of how much of the state is kept
    beta: Tensor  # [B, L, N]: how far the state's value for k moves towards v


@operator(since_cann="8.5", writes=["state"], slots="ssm_state_indices", slot_axes=1)
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor,
) -> Tensor:
    """Apply the rule token by token, on a pool of states [slots, N, V, K]. Returns [T, N, V].

    The state after token t goes to the slot `ssm_state_indices[t]`. A request starts from one of the slots
    that it writes: the slot of its token number `num_accepted_tokens` (1-based), or else of its first token.
    """
    inputs = _by_request(query, key, value, g, beta, scale, actual_seq_lengths)
    slots = unwrapped(ssm_state_indices, len(state)).view(len(actual_seq_lengths), -1)
    first_slots = slots[:, 0]
    if num_accepted_tokens is not None:
        first_slots = slots.gather(1, num_accepted_tokens.long()[:, None] - 1)[:, 0]
    current = state.index_select(0, first_slots).float()
    outputs = []
    for token in range(slots.shape[1]):
        outputs.append(_step(current, inputs, token))
        state.index_put_((slots[:, token],), current.to(state.dtype))
    return _flat(torch.stack(outputs, dim=1), actual_seq_lengths, value.dtype)


@limits_of(npu_recurrent_gated_delta_rule)
def _(call: Call) -> None:
    """Whether the kernel takes float32 state depends on the release; `choose_state_dtype` finds out."""
    state = call.dense("state", [bfloat16, float32], ANY, *_shared_limits(call))
    allow("the larger head size", max(state.shape[2:]), up_to(512))
    allow("the number of tokens", len(call.query), up_to(len(state)), "the pool needs a slot for each")
    call.tensor("ssm_state_indices", [int32], len(call.query))
    call.values("ssm_state_indices", range(len(state)))
    call.tensor("num_accepted_tokens", [int32], len(call.actual_seq_lengths), optional=True)
    for name in ("actual_seq_lengths", "num_accepted_tokens"):
        call.values(name, up_to(MAX_RECURRENT_TOKENS))


@operator(since_cann="9.1")
def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor,
) -> tuple[Tensor, Tensor]:
    """Apply the rule to long requests, from states [B, N, V, K]. Returns [T, N, V], and the last states."""
    inputs = _by_request(query, key, value, g, beta, scale, actual_seq_lengths)
    out, state = _chunkwise(initial_state.float(), inputs)
    return _flat(out, actual_seq_lengths, value.dtype), rounded(state, initial_state.dtype)


@limits_of(npu_chunk_gated_delta_rule)
def _(call: Call) -> None:
    heads, *sizes = _shared_limits(call)
    allow("the number of heads", heads, up_to(MAX_DELTA_HEADS))
    allow("the larger head size", max(sizes), up_to(MAX_DELTA_HEAD_SIZE))
    call.tensor("initial_state", [bfloat16], len(call.actual_seq_lengths), heads, *sizes)


def _shared_limits(call: Call) -> tuple[int, int, int]:
    """Check the arguments that both operators take. Returns the shape of a state, [N, V, K]."""
    tokens, key_heads, key_dim = call.tensor("query", [bfloat16], ANY, ANY, ANY).shape
    call.tensor("key", [bfloat16], tokens, key_heads, key_dim)
    _, heads, value_dim = call.tensor("value", [bfloat16], tokens, ANY, ANY).shape
    allow("value's heads modulo query's", heads % key_heads, [0])
    call.tensor("beta", [bfloat16], tokens, heads)
    call.tensor("g", [float32], tokens, heads)
    lengths = call.tensor("actual_seq_lengths", [int32], ANY)
    if call.has_values:
        allow("the sum of actual_seq_lengths", int(lengths.cpu().sum()), [tokens], "pass lengths, not totals")
    return heads, value_dim, key_dim


def _by_request(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, lengths: Tensor
) -> _RuleInputs:
    """Reshape [T, ...] to [B, L, ...], and repeat q and k for the heads that share them."""
    if len(v) % len(lengths):
        raise NotImplementedError("the gated delta rule is defined only for requests of equal length")

    def for_each_head(x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, v.shape[1] // x.shape[1], -1).flatten(1, 2)

    flat = (for_each_head(q.float() * scale), for_each_head(k), v, g, beta)
    return _RuleInputs(*(x.float().unflatten(0, (len(lengths), -1)) for x in flat))


def _flat(out: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    """Reshape [B, L, N, V] back to [T, N, V]. A request whose length is not L gets NaN."""
    has_other_length = lengths != out.shape[1]
    out.masked_fill_(has_other_length[:, None, None, None], torch.nan)
    return rounded(out.flatten(0, 1), dtype)


def _step(state: Tensor, inputs: _RuleInputs, token: int) -> Tensor:
    """Apply one token to the state, in place: decay the state, then move its value for k towards v."""
    q, k, v, log_decay, beta = (x[:, token, :, None] for x in inputs)  # a row for each head
    state *= log_decay.exp()[..., None]
    recalled = k @ state.mT
    correction = (v - recalled) * beta[..., None]
    state.addcmul_(correction.mT, k)
    return (q @ state.mT)[:, :, 0]


def _chunkwise(state: Tensor, inputs: _RuleInputs) -> tuple[Tensor, Tensor]:
    """Return the outputs that `_step` would give for all the tokens, and the final state.

    In a chunk each correction is linear in those before it, so one triangular system gives them all.
    Only the state passes from chunk to chunk.
    """
    length = inputs.q.shape[1]
    q, k, v, log_decay, beta = map(_chunked, inputs)

    # The terms that do not depend on the state are computed for all chunks at once.
    log_decay = log_decay.cumsum(-2)  # since the chunk began
    decay = (log_decay - log_decay.mT).tril().exp().tril()  # from token j to token i
    solve = _unit_lower_inverse((beta * k) @ k.mT * decay)
    targets = solve @ (beta * v)  # the corrections if the chunk started from a zero state
    recall = solve @ (beta * log_decay.exp() * k)  # how the chunk's initial state reduces the corrections
    scores = q @ k.mT * decay
    q_from_start = q * log_decay.exp()
    k_to_end = k * (log_decay[..., -1:, :] - log_decay).exp()
    chunk_decay = log_decay[..., -1:, :].exp()
    del q, k  # a long prompt makes them large

    outputs = []
    for chunk in range(len(v)):
        corrections = targets[chunk] - recall[chunk] @ state.mT
        outputs.append(q_from_start[chunk] @ state.mT + scores[chunk] @ corrections)
        state = state * chunk_decay[chunk] + corrections.mT @ k_to_end[chunk]
    out = torch.cat(outputs, dim=2).transpose(1, 2)
    return out[:, :length], state


def _chunked(x: Tensor) -> Tensor:
    """Reshape [B, L, N, size] or [B, L, N] to [chunks, B, N, 64, size]. The zero padding changes no state."""
    length = x.shape[1]
    x = x.reshape(*x.shape[:3], -1)
    x = F.pad(x, (0, 0, 0, 0, 0, -length % _CHUNK))
    return x.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """Invert I + the part below the diagonal. Doubling the size of the solved blocks needs only matmuls."""
    index = torch.arange(_CHUNK, device=matrix.device)
    inverse = (index[:, None] == index).to(matrix.dtype)
    for level in range(_CHUNK.bit_length() - 1):
        block = index // 2**level
        below = (block[:, None] == block + 1) & (block % 2 == 0)  # joins each pair of solved blocks
        inverse = inverse - inverse @ (matrix * below) @ inverse
    return inverse
