"""Tiny random models of every family, saved as the real ones are published, and transformers' answers.

Token ids 0 to 255 are the bytes, and `SPECIAL` follows. Greedy decoding keeps to the bytes, so it runs until
`max_tokens`. Built folders are shared between tests and processes: `copy` one before changing it.
"""

import hashlib
import json
import os
import random
import re
import shutil
import tempfile
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

TEXT_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32")
# Made of the others' parts. tests/models/test_families.py covers them, and any other test of one is slow.
DERIVED_FAMILIES = ("mistral", "mixtral", "glm4_moe", "glm_moe_dsa", "qwen3_next")
DERIVED_FAMILIES += ("smollm3", "gemma3_text", "glm4_moe_lite")
TEXT_FAMILIES += DERIVED_FAMILIES
VISION_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
FAMILIES = TEXT_FAMILIES + VISION_FAMILIES

_NAMES = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
SPECIAL = {f"<|{name}|>": token_id for token_id, name in enumerate(_NAMES, 256)}
BOS, IM_START, EOS, VISION_START, VISION_END, IMAGE, VIDEO = SPECIAL.values()
VOCAB_SIZE = 320  # as in the real models, the last rows belong to no token

# Values for `rope_scaling`, with original lengths so short that a short prompt feels them.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# An image token covers 32 x 32 pixels, so an image becomes 4 to 64 tokens.
PREPROCESSOR = {
    "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 64 * 32 * 32},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
}


# Configs, in the spelling of the published files.


def config(family, real_heads=False, dtype="bfloat16", **overrides):
    """config.json's content. Overrides go to the language model, and `vision_config`'s are merged."""
    top = {
        "architectures": [_ARCHITECTURES[family]],
        "model_type": family,
        "tie_word_embeddings": overrides.pop("tie_word_embeddings", False),
    }
    vision = overrides.pop("vision_config", {})
    text = _language_config(family, real_heads) | overrides
    if family in TEXT_FAMILIES:
        return top | {"torch_dtype": dtype} | text
    if family.startswith("qwen3_5"):
        layers, period = text["num_hidden_layers"], text["full_attention_interval"]
        kinds = ["linear_attention" if (i + 1) % period else "full_attention" for i in range(layers)]
        text.setdefault("layer_types", kinds)
    return top | {
        "text_config": {"model_type": f"{family}_text", "dtype": dtype} | text,
        "vision_config": _vision_config(family, real_heads, text["hidden_size"]) | vision,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": VISION_START,
        "vision_end_token_id": VISION_END,
    }


def _language_config(family, real):
    values = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "hidden_size": 128 if real else 64,
        "intermediate_size": 384 if real else 128,
        "hidden_act": "silu",
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000.0,
    }
    # Neither the hidden size nor half of it, or a transposed expert could not be told by its shape.
    experts = {"moe_intermediate_size": 256 if real else 96, "num_experts_per_tok": 2}
    if family.startswith("deepseek"):
        return values | experts | _deepseek_config(family, real)
    if family.startswith("glm"):
        return values | experts | _glm_config(family, real)
    if family.startswith("qwen3") or real:
        values["head_dim"] = 128 if real else 32
    if family == "qwen2":
        values |= {"sliding_window": 8, "use_sliding_window": False}
    if family == "mistral":
        values["sliding_window"] = 7
    if family == "smollm3":
        values |= {"no_rope_layer_interval": 2, "pad_token_id": None}
    if family == "gemma3_text":
        values |= {"hidden_activation": "gelu_pytorch_tanh", "head_dim": 256 if real else 32}
        values |= {"sliding_window": 6, "sliding_window_pattern": 2, "num_hidden_layers": 3}
        values |= {"query_pre_attn_scalar": 300 if real else 20, "rope_local_base_freq": 100.0}
        values["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
        del values["hidden_act"]
    if family == "mixtral":
        width = experts.pop("moe_intermediate_size")
        values |= experts | {"intermediate_size": width, "num_local_experts": 8, "sliding_window": None}
    if family.endswith("moe") or family == "qwen3_next":
        values |= experts | {"num_experts": 8, "mlp_only_layers": []}
    if family in ("qwen3_moe", "qwen3_vl_moe", "qwen3_next"):
        values |= {"norm_topk_prob": True, "decoder_sparse_step": 1}
    mrope = {"rope_type": "default", "mrope_interleaved": True}
    if family.startswith("qwen3_vl"):
        values["num_hidden_layers"] = 3  # one more than the deepstack features
        values["rope_scaling"] = mrope | {"mrope_section": [24, 20, 20] if real else [6, 5, 5]}
    if family.startswith("qwen3_5"):
        mrope |= {"rope_theta": values.pop("rope_theta"), "partial_rotary_factor": 0.25}
        values |= _delta_config(real) | {
            "attn_output_gate": True,
            "rope_parameters": mrope | {"mrope_section": [11, 11, 10] if real else [2, 1, 1]},
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "mtp_use_dedicated_embeddings": False,
        }
    if family == "qwen3_5_moe":
        values["shared_expert_intermediate_size"] = values.pop("intermediate_size")
    if family == "qwen3_next":
        values |= _delta_config(real) | {
            "partial_rotary_factor": 0.25,
            "shared_expert_intermediate_size": 128,
        }
    return values


def _delta_config(real):
    return {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "head_dim": 256 if real else 32,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128 if real else 16,
        "linear_value_head_dim": 128 if real else 32,
    }


def _glm_config(family, real):
    values = {
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }
    if family == "glm4_moe":
        attention = {"head_dim": 128 if real else 32, "partial_rotary_factor": 0.5}
        return values | attention | {"attention_bias": True, "use_qk_norm": True}
    values |= {
        "num_key_value_heads": 4,
        "q_lora_rank": 128 if real else 32,
        "kv_lora_rank": 512 if real else 48,
        "qk_nope_head_dim": 192 if real else 24,
        "qk_rope_head_dim": 64 if real else 8,
        "v_head_dim": 256 if real else 32,
        "rope_interleave": True,
    }
    if family == "glm4_moe_lite":
        return values
    return values | {
        "indexer_rope_interleave": True,
        "index_n_heads": 32,
        "index_head_dim": 128 if real else 16,
        "index_topk": 128 if real else 16,  # in bfloat16, rounding changes which few keys are picked
    }


def _deepseek_config(family, real):
    mscale = 0.707 if family == "deepseek_v2" else 1.0
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128, "beta_fast": 32}
    values = {
        "num_key_value_heads": 4,
        "kv_lora_rank": 512 if real else 48,
        "qk_nope_head_dim": 128 if real else 32,
        "qk_rope_head_dim": 64 if real else 16,
        "v_head_dim": 128 if real else 16,
        "rope_scaling": yarn | {"beta_slow": 1, "mscale": mscale, "mscale_all_dim": mscale},
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
    }
    if family == "deepseek_v2":
        return values | {
            "q_lora_rank": None,
            "n_routed_experts": 8,
            "n_shared_experts": 2,
            "n_group": 1,
            "topk_group": 1,
            "topk_method": "greedy",
            "scoring_func": "softmax",
            "norm_topk_prob": False,
            "routed_scaling_factor": 1.0,
        }
    if family == "deepseek_v32":
        # With few heads, ReLU ties scores at zero.
        values |= {"index_n_heads": 32, "index_head_dim": 128 if real else 32, "index_topk": 16}
    return values | {
        "q_lora_rank": 128 if real else 32,
        "n_routed_experts": 16,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }


def _vision_config(family, real, out_size):
    return {
        "model_type": family,
        "depth": 2,
        "deepstack_visual_indexes": [0, 1] if family.startswith("qwen3_vl") else [],
        "hidden_size": 144 if real else 32,  # the real heads are 72 wide
        "num_heads": 2,
        "intermediate_size": 96,
        "out_hidden_size": out_size,
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
        "num_position_embeddings": 25,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
    }


# Folders.


def build(family, real_heads=False, dtype="bfloat16", seed=0, **overrides):
    """A model's folder. `real_heads` gives it the published head sizes, which a card needs."""
    values = config(family, real_heads, str(dtype).removeprefix("torch."), **overrides)
    return cached(family, [values, seed], lambda folder: write_model(folder, values, seed))


def cached(name, key, write):
    """The folder that `write(folder)` fills, made only once for this key and this version of the file."""
    source = [Path(__file__).read_text(), version("transformers"), key]
    digest = hashlib.sha256(json.dumps(source, sort_keys=True, default=str).encode()).hexdigest()
    folder = Path(tempfile.gettempdir(), f"nano-npu-tiny-{os.getuid()}", f"{name}-{digest[:12]}")
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, name)).mkdir()
            write(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process was quicker, with the same content
                    raise
    return folder


def copy(folder, destination):
    return Path(shutil.copytree(folder, destination, dirs_exist_ok=True))


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2))


def read_weights(folder):
    """Every tensor, as a copy that outlives a change to its file."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for path in files for name, tensor in load_file(path).items()}


def write_weights(folder, weights, file="model.safetensors"):
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    save_file(tensors, Path(folder, file), metadata={"format": "pt"})


def write_model(folder, values, seed):
    import transformers

    write_json(folder / "config.json", values)
    write_json(folder / "generation_config.json", {"eos_token_id": [EOS, BOS]})
    _write_tokenizer(folder)
    if "vision_config" in values:
        write_json(folder / "preprocessor_config.json", PREPROCESSOR)
    model_class = getattr(transformers, values["architectures"][0])
    with torch.random.fork_rng(devices=[]):
        fresh = model_class(transformers.AutoConfig.from_pretrained(folder)).state_dict()
    generator, tied = torch.Generator().manual_seed(seed), values["tie_word_embeddings"]
    weights = {name: random_weight(name, tensor, generator) for name, tensor in fresh.items()}
    weights["lm_head.weight"][256:] /= 16
    if tied:
        embedding = next(name for name in weights if name.endswith("embed_tokens.weight"))
        weights[embedding] = weights.pop("lm_head.weight")
    dtype = values.get("torch_dtype") or values["text_config"]["dtype"]
    write_weights(folder, published(weights, values["model_type"], getattr(torch, dtype)))


def random_weight(name, fresh, generator):
    """A value for a freshly initialised tensor, large enough that dropping or misplacing it shows."""
    noise = torch.randn(fresh.shape, generator=generator)
    if name.endswith(("A_log", "dt_bias")):
        return noise / 2 - 1  # the state then remembers some ten tokens
    if name.endswith("bias"):
        return noise / 5
    if fresh.dim() == 1:  # a norm, whose neutral weight is one or zero
        return fresh.float() + noise / 4
    if "embed_tokens" in name or "pos_embed" in name:
        return noise
    fan_in = fresh[0].numel() if "patch_embed" in name else fresh.shape[-1]
    return noise * fan_in**-0.5 * (2 if name.endswith("head.weight") else 1)


def published(weights, family, dtype):
    """Tensors as transformers holds them in memory, turned into those of the family's checkpoints."""
    saved = {}
    for name, tensor in weights.items():
        stays_float = name.endswith(("e_score_correction_bias", "A_log", "linear_attn.norm.weight"))
        tensor = tensor.to(torch.float32 if stays_float else dtype)
        fused = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if not fused or (family == "qwen3_5_moe" and not name.startswith("mtp.")):
            saved[name] = tensor
        elif family == "qwen3_vl_moe":
            saved[name] = tensor.transpose(1, 2)
        else:
            parts = fused[2].split("_")
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    saved[f"{fused[1]}.{expert}.{part}_proj.weight"] = rows.clone()
    if family == "mixtral":
        return {_mixtral_name(name): tensor for name, tensor in saved.items()}
    return saved


def _mixtral_name(name):
    for usual, own in {
        "mlp": "block_sparse_moe",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }.items():
        name = name.replace(usual, own)
    return name


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # The alphabet's letters below 256 stand for themselves, and the others, in order, for the bytes left.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings | named)


# Inputs.


def prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def image(width=96, height=64, seed=0):
    from PIL import Image

    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))


# The reference.


@lru_cache(maxsize=8)
def reference(folder):
    """The folder as transformers loads it, in float32."""
    import transformers

    model_class = getattr(transformers, read_config(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    model.generation_config = transformers.GenerationConfig()  # no stop token, penalty or sampling
    return model.eval().requires_grad_(False)


@cache
def _image_processor(folder):
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder)


def inputs(folder, token_ids, images=()):
    """The reference's arguments. Each image stands in `token_ids` as one placeholder, or already expanded."""
    pictures = {}
    if images:
        pictures = dict(_image_processor(folder)(images=list(images), return_tensors="pt"))
        sizes = (pictures["image_grid_thw"].prod(-1) // PREPROCESSOR["merge_size"] ** 2).tolist()
        if token_ids.count(IMAGE) == len(images):
            token_ids = [t for token in token_ids for t in [token] * (sizes.pop(0) if token == IMAGE else 1)]
        pictures["mm_token_type_ids"] = (torch.tensor([token_ids]) == IMAGE).int()
    ids = torch.tensor([token_ids])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | pictures


def logits(folder, token_ids, images=()):
    """[tokens, vocabulary], from one pass without a cache."""
    return reference(folder)(**inputs(folder, token_ids, images), use_cache=False).logits[0]


def greedy(folder, prompt_ids, n, images=()):
    """The next `n` tokens. A stop token does not end them."""
    output = reference(folder).generate(**inputs(folder, prompt_ids, images), max_new_tokens=n)
    return output[0, -n:].tolist()
