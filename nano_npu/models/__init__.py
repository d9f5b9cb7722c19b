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
    if config.architecture not in ARCHITECTURES:
        raise ValueError(
            f"the architecture {config.architecture} in {config.folder / 'config.json'} is not supported; "
            f"use one of {', '.join(ARCHITECTURES)}"
        )
    family = ARCHITECTURES[config.architecture]
    family.check_config(config)
    return family


def check_layout(model_config: ModelConfig, config: EngineConfig) -> None:
    """Refuse a `tp_size` and `dp_size` that do not divide this model."""
    check_divides(model_config, find_family(model_config).head_count_keys, config)
