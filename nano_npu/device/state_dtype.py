"""The dtype of recurrent state: float32, which only the newest kernels take, or bfloat16."""

import logging

import torch

from nano_npu.device import limits
from nano_npu.device.base import Device

logger = logging.getLogger(__name__)

_OPERATOR = "npu_recurrent_gated_delta_rule"


def choose_state_dtype(device: Device, option: str, num_drafts: int) -> torch.dtype:
    """What `mamba_ssm_dtype` means on this device. The log says so, and where a definition must stand in."""
    if num_drafts >= limits.MAX_RECURRENT_TOKENS and device.limited:
        logger.warning(
            "with more than %d drafts, %s verifies them as its definition in plain torch, which is slower",
            limits.MAX_RECURRENT_TOKENS - 1,
            _OPERATOR,
        )

    chosen = "bfloat16" if option == "bfloat16" else "float32"
    why = f"mamba_ssm_dtype is {option}"
    if chosen == "float32" and (refusal := _float32_refusal(device)):
        if option == "auto":
            chosen = "bfloat16"
            why += f", and {refusal}"
        else:
            device.table.fall_back(_OPERATOR, f"{why}, and {refusal}")
    logger.info("recurrent state is kept in %s: %s", chosen, why)
    return getattr(torch, chosen)


def _float32_refusal(device: Device) -> str | None:
    """torch_npu passes on any dtype, so only a real call shows whether CANN's kernel takes it."""
    if not device.holds_values:  # a dry run plans for the larger
        return None
    size = limits.MAX_DELTA_HEAD_SIZE
    value = 1 + 2**-12  # bfloat16 would round it
    state = device.place(torch.full((1, 1, size, size), value))
    zeros = device.zeros((1, 1, size), limits.delta_rule_dtype(device.dtype))
    try:  # one token that forgets nothing and writes nothing
        device.table.npu_recurrent_gated_delta_rule(
            zeros,
            zeros,
            zeros,
            state,
            beta=device.zeros((1, 1), zeros.dtype),
            g=device.zeros((1, 1), torch.float32),
            scale=1.0,
            actual_seq_lengths=device.place(torch.ones(1, dtype=torch.int32)),
            ssm_state_indices=device.zeros([1], torch.int32),
        )
        has_changed = bool((state != value).any())
    except RuntimeError as error:
        return f"the kernel refuses float32 state ({str(error).splitlines()[0]})"
    return "the kernel does not keep float32 state intact" if has_changed else None
