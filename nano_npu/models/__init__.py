"""The model families, by the architecture in config.json, and the check that a model divides over the ranks.

The rest of the engine never refers to a family by name.
"""

from nano_npu.config import EngineConfig
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import Model
from nano_npu.models.deepseek import DeepseekV2, DeepseekV3
from nano_npu.models.gemma3 import Gemma3
from nano_npu.models.glm import Glm4Moe, Glm4MoeLite, Glm5
from nano_npu.models.llama import Llama
from nano_npu.models.mistral import Mistral, Mixtral
from nano_npu.models.qwen import Qwen2, Qwen3, Qwen3VL
from nano_npu.models.qwen3_5 import Qwen3_5, Qwen3_5Text, Qwen3Next
from nano_npu.models.smollm3 import SmolLM3

ARCHITECTURES: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "Gemma3ForCausalLM": Gemma3,
    "SmolLM3ForCausalLM": SmolLM3,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3,
    "Qwen3VLForConditionalGeneration": Qwen3VL,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VL,
    "Qwen3_5ForConditionalGeneration": Qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": Qwen3_5,
    "Qwen3_5ForCausalLM": Qwen3_5Text,
    "Qwen3_5MoeForCausalLM": Qwen3_5Text,
    "Qwen3NextForCausalLM": Qwen3Next,
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV3,
    "Glm4MoeForCausalLM": Glm4Moe,
    "Glm4MoeLiteForCausalLM": Glm4MoeLite,
    "GlmMoeDsaForCausalLM": Glm5,
}

_MAX_SUGGESTED_RANKS = 128


def find_family(config: ModelConfig) -> type[Model]:
    """Return the class that runs this model, after filling in the config's defaults and checking it."""
    architecture = config.architecture
    if architecture not in ARCHITECTURES:
        architecture = _implied_architecture(config)
    if architecture is None:
        named = config.architecture or config.get("model_type")
        raise ValueError(
            f"the architecture {named} in {config.folder / 'config.json'} is not supported; "
            f"use one of {', '.join(ARCHITECTURES)}"
        )
    family = ARCHITECTURES[architecture]
    config.use_defaults(getattr(family, "defaults", {}))
    config.check_numbers()
    family.check_config(config)
    return family


def _implied_architecture(config: ModelConfig) -> str | None:
    """Infer the architecture from `model_type`, if the saved name is missing or has a prefix like FSDP."""
    model_type = str(config.get("model_type")).removesuffix("_text")
    task = "ForConditionalGeneration" if config.get("text_config") else "ForCausalLM"
    implied = _folded(model_type + task)
    # Any other name belongs to a different task, such as classification.
    if config.architecture and not _folded(config.architecture).endswith(implied):
        return None
    return next((name for name in ARCHITECTURES if _folded(name) == implied), None)


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def check_layout(model: ModelConfig, config: EngineConfig) -> None:
    """Reject a parallel layout that would split a head, or an expert under EP.

    The error lists valid layouts.
    """
    head_count_keys = find_family(model).head_count_keys

    def obstacle(tp_size: int, dp_size: int) -> str | None:
        group_size = tp_size // dp_size
        group = f"the {group_size} ranks of an attention group"
        for key in head_count_keys:
            if model.get(key, 0) % group_size:
                return f"its {key}={model.get(key)} over {group}"
        num_kv_heads = model.num_key_value_heads
        if num_kv_heads % group_size and group_size % num_kv_heads:  # neither split nor replicated evenly
            return f"its {num_kv_heads} KV heads over {group}"
        is_expert_parallel = config.enable_expert_parallel or dp_size > 1
        if is_expert_parallel and model.num_experts % tp_size:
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
