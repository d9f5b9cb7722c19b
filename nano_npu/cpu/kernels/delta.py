"""The recurrent gated delta rule: csrc/delta.c."""

from typing import Any

import torch
from torch import Tensor

from nano_npu.cpu.kernels.launch import (
    FLOATS,
    FORMATS,
    as_rows,
    converted,
    empty,
    is_dense,
    is_dense_or_none,
    launch,
    widened,
)

MAX_TOKENS = 16  # of one request
MAX_KEY_DIM = 512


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
    **others: Any,
) -> Any:
    if beta is None or g is None or scale is None or actual_seq_lengths is None or ssm_state_indices is None:
        return None
    if others or key.dim() != 3 or value.dim() != 3 or query.shape != key.shape:
        return None
    q, k, v = (as_rows(widened(x)) for x in (query, key, value))
    if q is None or k is None or v is None or k.num_tokens != v.num_tokens or v.heads % k.heads:
        return None
    num_tokens = v.num_tokens
    num_requests = len(actual_seq_lengths)
    if k.width > MAX_KEY_DIM or num_tokens > MAX_TOKENS * num_requests:
        return None

    beta = widened(beta)
    layouts = [
        state.dtype in FLOATS and is_dense(state, (len(state), v.heads, v.width, k.width), state.dtype),
        is_dense(g, (num_tokens, v.heads)),
        is_dense(beta, (num_tokens, v.heads)),
        is_dense(actual_seq_lengths, (num_requests,), torch.int32),
        is_dense_or_none(num_accepted_tokens, (num_requests,), torch.int32),
        is_dense(ssm_state_indices, (num_tokens,), torch.int32),
    ]
    if not all(layouts):
        return None

    y = empty(value.shape)
    launch(
        "delta_rule",
        num_requests * v.heads,
        v.width * k.width,
        q=q,
        k=k,
        v=v,
        log_decay=g,
        beta=beta,
        lengths=actual_seq_lengths,
        accepted=num_accepted_tokens,
        slots=ssm_state_indices,
        pool=state,
        format=FORMATS[state.dtype],
        num_slots=len(state),
        num_tokens=num_tokens,
        scale=float(scale),
        y=y,
    )
    return converted(y, value.dtype)
