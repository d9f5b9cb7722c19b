"""A model of each family for `bench.py check`: published widths, but one layer and a small vocabulary."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Sample:
    """The shard of a model that the first of `tp_size` ranks holds."""

    config: dict[str, Any]
    tp_size: int = 1
    expert_ranks: int = 0  # the expert parallel (EP) size; with 0, each rank has a shard of every expert
    dtype: str = "auto"
    quantization: str | None = None
    least_sizes: dict[str, int] = field(default_factory=dict)  # for `tiny`, where an operator needs more

    def tiny(self) -> "Sample":
        """Return a narrow version with few heads. Head sizes stay the same, because a card restricts them."""
        sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
        sizes |= {"num_experts": 32, "n_routed_experts": 32, "q_lora_rank": 64, "index_topk": 128}
        sizes |= {"num_attention_heads": 2 * self.tp_size, "num_key_value_heads": self.tp_size}
        sizes |= {"linear_num_value_heads": 2 * self.tp_size, "linear_num_key_heads": self.tp_size}
        sizes |= {"vocab_size": 256 * self.tp_size, "index_n_heads": 16} | self.least_sizes
        config: dict[str, Any] = {key: sizes.get(key, value) for key, value in self.config.items()}
        if vision := config.get("vision_config"):
            config["vision_config"] = vision | {"hidden_size": 144, "num_heads": 2, "intermediate_size": 64}
        return replace(self, config=config, expert_ranks=min(self.expert_ranks, 4))


def _config(architecture: str, hidden: int, width: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "num_hidden_layers": 1,
        "vocab_size": 4096,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
    }


_QWEN3_MOE = _config("Qwen3MoeForCausalLM", 2048, 6144, 32, 4) | {  # 30B-A3B
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_VL = _config("Qwen3VLForConditionalGeneration", 2048, 6144, 16, 8) | {
    "rope_scaling": {"mrope_section": [24, 20, 20]},
    "vision_config": {
        "depth": 1,
        "hidden_size": 1152,
        "num_heads": 16,
        "intermediate_size": 4304,
        "out_hidden_size": 2048,
        "num_position_embeddings": 2304,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
    },
}
_QWEN3_5 = _config("Qwen3_5ForCausalLM", 5120, 17408, 24, 4) | {  # 27B
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V2 = _config("DeepseekV2ForCausalLM", 2048, 10944, 16, 16) | _LATENT  # Lite
_DEEPSEEK_V2 |= {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
_DEEPSEEK_V32 = _config("DeepseekV32ForCausalLM", 7168, 18432, 128, 128) | _LATENT | {"q_lora_rank": 1536}
_DEEPSEEK_V3 = _DEEPSEEK_V32 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,  # an eighth of it
    "n_group": 8,
    "topk_group": 4,
}
_DEEPSEEK_V32 |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}

EQUAL_HEADS = Sample(
    _config("LlamaForCausalLM", 3072, 8192, 32, 32) | {"head_dim": 96},  # CANN 8.5 rejects this size
    tp_size=8,
    least_sizes={"num_key_value_heads": 16},
)
_GLM_5 = _DEEPSEEK_V32 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
}
_GLM_4_MOE = _config("Glm4MoeForCausalLM", 4096, 10944, 96, 8) | {  # 4.5-Air
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
}

DELTA_NET = Sample(_QWEN3_5, 8)

# By the feature that a failure affects.
FAMILIES = {
    "Llama": Sample(_config("LlamaForCausalLM", 4096, 14336, 32, 8), 8),  # 3.1 8B
    "Qwen2": Sample(_config("Qwen2ForCausalLM", 3584, 18944, 28, 4), 4),  # 2.5 7B
    "Qwen3": Sample(_config("Qwen3ForCausalLM", 1024, 3072, 16, 8)),  # 0.6B
    "Qwen3-MoE": Sample(_QWEN3_MOE, 8),
    "Qwen3-VL, images": Sample(_QWEN3_VL, 4),
    "Qwen3.5, heads of 256": DELTA_NET,
    "DeepSeek-V2, MLA": Sample(_DEEPSEEK_V2, 1, 16),
    "DeepSeek-V3, MLA": Sample(_DEEPSEEK_V3, 8, 16),
    "DeepSeek-V3.2, sparse": Sample(_DEEPSEEK_V32, 8),
}
VARIANTS = {
    "GLM-4-MoE, ungrouped routing": Sample(_GLM_4_MOE, 8, 16),
    "GLM-5, values of 256": Sample(_GLM_5, 8),
    "expert parallel": Sample(_QWEN3_MOE, 4, 16),
    "W8A8 dynamic": Sample(_QWEN3_MOE, 4, 16, quantization="w8a8"),
    "W8A8 dynamic, dense": Sample(_config("Qwen3ForCausalLM", 4096, 12288, 32, 8), quantization="w8a8"),  # 8B
    "routing without renormalising": Sample(_QWEN3_MOE | {"norm_topk_prob": False}, 8),
    "W8A16": Sample(_QWEN3_MOE, 4, 16, quantization="w8a16"),
    "float16 W8A8 dynamic": Sample(_QWEN3_MOE, 4, 16, "float16", "w8a8"),
    "MLA prolog, W8A8": Sample(
        _DEEPSEEK_V32, 8, quantization="w8a8", least_sizes={"hidden_size": 1024, "q_lora_rank": 1536}
    ),
    "as many KV heads as query heads": EQUAL_HEADS,
    "float16 MLA": Sample(_DEEPSEEK_V2, 1, 16, "float16"),
}

# For the checks that are not specific to one family.
GROUPED_HEADS = FAMILIES["Llama"]
ROUTING = (VARIANTS["W8A8 dynamic"], FAMILIES["DeepSeek-V3, MLA"])
DRAFTING = [  # with two layers, which share the lengths of an update
    replace(FAMILIES[name], least_sizes={"num_hidden_layers": 2}) for name in ("Qwen3", "DeepSeek-V3, MLA")
]
