"""The gated delta rule: attention whose whole past is one matrix for each head.

B requests have L tokens each, T in all. N heads have values of size V, and keys of size K, which several
heads may share. A head's state is [V, K]. Neither operator normalises q or k.

The card also takes requests of unequal lengths. These definitions do not, so that they need not read the
lengths on the host: they raise if the shapes show it, and otherwise give such a request NaN.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_npu.operators.common import Unsupported, refuses_unsupported, rounded, unwrapped

_CHUNK = 64  # tokens whose corrections are solved for together; a power of two


class _RuleInputs(NamedTuple):
    """What the rule reads for each head of each token, in float32."""

    q: Tensor  # [B, L, N, K]
    k: Tensor  # [B, L, N, K]
    v: Tensor  # [B, L, N, V]
    log_decay: Tensor  # [B, L, N]: the log of how much of the state is kept
    beta: Tensor  # [B, L, N]: how far what the state recalls for k moves towards v


@refuses_unsupported
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor | None = None,
    scale: float | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Unsupported = None,
) -> Tensor:
    """Token by token, on a pool of states [slots, N, V, K]. Returns [T, N, V].

    The state after token t goes to the slot `ssm_state_indices[t]`. A request starts from one of the slots
    that it writes: that of its token number `num_accepted_tokens`, counted from 1, or else of its first.
    """
    if beta is None or scale is None or actual_seq_lengths is None or ssm_state_indices is None:
        raise ValueError("the recurrent rule needs beta, scale, actual_seq_lengths and ssm_state_indices")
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


def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None,
    scale: float | None = None,
    g: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for long requests, from states [B, N, V, K]. Returns [T, N, V], and the last states."""
    if beta is None or initial_state is None or actual_seq_lengths is None:
        raise ValueError("the chunk rule needs beta, initial_state and actual_seq_lengths")
    inputs = _by_request(query, key, value, g, beta, 1.0 if scale is None else scale, actual_seq_lengths)
    out, state = _chunkwise(initial_state.float(), inputs)
    return _flat(out, actual_seq_lengths, value.dtype), rounded(state, initial_state.dtype)


def _by_request(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, scale: float, lengths: Tensor
) -> _RuleInputs:
    """From [T, ...] to [B, L, ...], with q and k repeated for the heads that share them."""
    if len(v) % len(lengths):
        raise NotImplementedError("the gated delta rule is defined only for requests of equal length")

    def for_each_head(x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, v.shape[1] // x.shape[1], -1).flatten(1, 2)

    log_decay = torch.zeros_like(beta) if g is None else g
    flat = (for_each_head(q.float() * scale), for_each_head(k), v, log_decay, beta)
    return _RuleInputs(*(x.float().unflatten(0, (len(lengths), -1)) for x in flat))


def _flat(out: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    """From [B, L, N, V] back to [T, N, V]."""
    has_other_length = lengths != out.shape[1]
    out.masked_fill_(has_other_length[:, None, None, None], torch.nan)
    return rounded(out.flatten(0, 1), dtype)


def _step(state: Tensor, inputs: _RuleInputs, token: int) -> Tensor:
    """One token, in place: forget a little, then move what the state recalls for k towards v."""
    q, k, v, log_decay, beta = (x[:, token, :, None] for x in inputs)  # a row for each head
    state *= log_decay.exp()[..., None]
    recalled = k @ state.mT
    correction = (v - recalled) * beta[..., None]
    state.addcmul_(correction.mT, k)
    return (q @ state.mT)[:, :, 0]


def _chunkwise(state: Tensor, inputs: _RuleInputs) -> tuple[Tensor, Tensor]:
    """The outputs that `_step` would give for all the tokens, and the state after the last.

    In a chunk each correction is linear in those before it, so one triangular system gives them all.
    Only the state passes from chunk to chunk.
    """
    length = inputs.q.shape[1]
    q, k, v, log_decay, beta = map(_chunked, inputs)

    # What does not depend on the state is worked out for all chunks at once.
    log_decay = log_decay.cumsum(-2)  # since the chunk began
    decay = (log_decay - log_decay.mT).tril().exp().tril()  # from token j to token i
    solve = _unit_lower_inverse((beta * k) @ k.mT * decay)
    targets = solve @ (beta * v)  # the corrections, were the chunk to start from no state
    recall = solve @ (beta * log_decay.exp() * k)  # how its starting state lessens them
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
    """From [B, L, N, size] or [B, L, N] to [chunks, B, N, 64, size]. Zeros pad it, and change no state."""
    length = x.shape[1]
    x = x.reshape(*x.shape[:3], -1)
    x = F.pad(x, (0, 0, 0, 0, 0, -length % _CHUNK))
    return x.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """The inverse of 1 + the part below the diagonal, by doubling its blocks, which takes only matmuls."""
    index = torch.arange(_CHUNK, device=matrix.device)
    inverse = (index[:, None] == index).to(matrix.dtype)
    for level in range(_CHUNK.bit_length() - 1):
        block = index // 2**level
        below = (block[:, None] == block + 1) & (block % 2 == 0)  # joins each pair of solved blocks
        inverse = inverse - inverse @ (matrix * below) @ inverse
    return inverse
