"""Whether a model divides over the ranks that were asked for."""

from collections.abc import Sequence

from nano_npu.config import EngineConfig
from nano_npu.model_config import ModelConfig

_MAX_SUGGESTED_RANKS = 128


def check_divides(model: ModelConfig, head_count_keys: Sequence[str], config: EngineConfig) -> None:
    """Refuse a layout that would cut through a head or a whole expert, and name those that would not."""

    def obstacle(tp_size: int, dp_size: int) -> str | None:
        group_size = tp_size // dp_size
        group = f"the {group_size} ranks of an attention group"
        for key in head_count_keys:
            if model.get(key, 0) % group_size:
                return f"its {key}={model.get(key)} over {group}"
        num_kv_heads = model.num_key_value_heads
        if num_kv_heads % group_size and group_size % num_kv_heads:  # neither split nor replicated evenly
            return f"its {num_kv_heads} KV heads over {group}"
        has_whole_experts = config.enable_expert_parallel or dp_size > 1
        if has_whole_experts and model.num_experts % tp_size:
            return f"its {model.num_experts} experts over {tp_size} ranks"
        return None

    tp_size = config.tp_size
    dp_size = config.dp_size
    reason = obstacle(tp_size, dp_size)
    if reason is None:
        return

    remedies = []
    multiples = range(dp_size, _MAX_SUGGESTED_RANKS + 1, dp_size)
    if tp_sizes := [str(size) for size in multiples if not obstacle(size, dp_size)]:
        remedies.append(f"tp_size {', '.join(tp_sizes)} with dp_size={dp_size}")
    divisors = [size for size in range(1, tp_size + 1) if tp_size % size == 0]
    if dp_sizes := [str(size) for size in divisors if not obstacle(tp_size, size)]:
        remedies.append(f"dp_size {', '.join(dp_sizes)} with tp_size={tp_size}")
    raise ValueError(
        f"tp_size={tp_size} with dp_size={dp_size} does not divide this model: it cannot spread {reason}. "
        f"These do: {'; or '.join(remedies) or 'tp_size=1'}"
    )
