"""The model families, by the architecture that config.json names. The engine knows none by name."""

from nano_npu.config import EngineConfig
from nano_npu.model_config import ModelConfig
from nano_npu.models.base import DraftHead, Model
from nano_npu.models.deepseek import DeepseekV2, DeepseekV3
from nano_npu.models.draft_heads import Eagle3
from nano_npu.models.glm import Glm4Moe, Glm5
from nano_npu.models.layout import check_divides
from nano_npu.models.llama import Llama
from nano_npu.models.mistral import Mistral, Mixtral
from nano_npu.models.qwen import Qwen2, Qwen3, Qwen3VL
from nano_npu.models.qwen3_5 import Qwen3_5, Qwen3_5Text
from nano_npu.models.qwen3_next import Qwen3Next

__all__ = ["ARCHITECTURES", "DraftHead", "Eagle3", "Model", "check_layout", "find_family"]

ARCHITECTURES: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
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
    "GlmMoeDsaForCausalLM": Glm5,
}


def find_family(config: ModelConfig) -> type[Model]:
    """The class that runs this model, once it has accepted the config."""
    architecture = config.architecture
    if architecture not in ARCHITECTURES:
        architecture = _implied_architecture(config)
    if architecture is None:
        named = config.architecture or config.get("model_type")
        raise ValueError(
            f"the architecture {named} in {config.folder / 'config.json'} is not supported; "
            f"use one of {', '.join(ARCHITECTURES)}"
        )
    config.check_numbers()
    family = ARCHITECTURES[architecture]
    family.check_config(config)
    return family


def _implied_architecture(config: ModelConfig) -> str | None:
    """The one that `model_type` stands for, if the saved name is missing or has a prefix such as FSDP."""
    model_type = str(config.get("model_type")).removesuffix("_text")
    task = "ForConditionalGeneration" if config.get("vision_config") else "ForCausalLM"
    implied = _folded(model_type + task)
    # Any other name is that of another head, such as a classifier's.
    if config.architecture and not _folded(config.architecture).endswith(implied):
        return None
    return next((name for name in ARCHITECTURES if _folded(name) == implied), None)


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def check_layout(model_config: ModelConfig, config: EngineConfig) -> None:
    """Refuse a `tp_size` and `dp_size` that do not divide this model."""
    check_divides(model_config, find_family(model_config).head_count_keys, config)
