"""The model families, by the architecture that config.json names. The engine knows none by name."""

from nano_npu.model_config import ModelConfig
from nano_npu.models.deepseek import DeepseekV2, DeepseekV3
from nano_npu.models.draft_heads import DraftHead, Eagle3
from nano_npu.models.llama import Llama
from nano_npu.models.qwen import Qwen2, Qwen3, Qwen3VL
from nano_npu.models.qwen3_5 import Qwen3_5, Qwen3_5Text

__all__ = ["DraftHead", "Eagle3", "Model", "find_family"]

Model = Llama  # every family derives from it
ARCHITECTURES: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3,
    "Qwen3VLForConditionalGeneration": Qwen3VL,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VL,
    "Qwen3_5ForConditionalGeneration": Qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": Qwen3_5,
    "Qwen3_5ForCausalLM": Qwen3_5Text,
    "Qwen3_5MoeForCausalLM": Qwen3_5Text,
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV3,
}


def find_family(config: ModelConfig) -> type[Model]:
    name = (config.get("architectures") or [None])[0]
    if name not in ARCHITECTURES:
        raise ValueError(
            f"the architecture {name} in {config.folder / 'config.json'} is not supported; "
            f"use one of {', '.join(ARCHITECTURES)}"
        )
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act={config.hidden_act!r} is not supported; use a model with silu")
    if config.get("use_sliding_window"):
        raise ValueError("sliding-window attention is not supported; set use_sliding_window to false")
    return ARCHITECTURES[name]
