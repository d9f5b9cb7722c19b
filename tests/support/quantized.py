"""Quantised checkpoints made from tiny float models, and the measures that they are held to."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from nano_npu import LLM, SamplingParams
from tests.support import quantized, tiny

# Written by ModelSlim itself, with the logits of its own simulation.
MODELSLIM = ("dense-w8a8", "dense-w8a8-dynamic", "dense-w8a8-mix", "moe-w8a8", "moe-w4a8", "moe-w4a16")
DESCRIPTION = "quant_model_description.json"
PROMPTS = [tiny.prompt(32, seed) for seed in range(2)]
# Fused parts differ from each other, and so do the experts. Expert 7 is alone of its kind.
MIXED = {
    r"experts\.[01]\.": "W4A16/32",
    r"experts\.[23]\.gate": "FLOAT",
    r"experts\.[45]\.up": "W8A16/64",
    r"experts\.6\.down": "W8A16",
    r"experts\.7\.": "W4A8_DYNAMIC",
    "k_proj": "FLOAT",
    "v_proj": "W4A16/64",
    "[qo]_proj": "W8A8",
    "": "W8A8_DYNAMIC",
}
_LINEAR = re.compile(r"(.*\.(\w*_proj\w*|out_proj|attn\.qkv|attn\.proj|linear_fc\d|wq_b|wk))\.weight")


def slow_except(cases, *usual):
    """Test parameters, of which only the `usual` ones run by default."""
    return [pytest.param(*case, marks=() if case in usual else pytest.mark.slow) for case in cases]


def usually(names, *usual):
    """Like `slow_except`, for a test with one parameter."""
    return slow_except([(name,) for name in names], *[(name,) for name in usual])


def biased_moe():
    return tiny.build("qwen3_moe", real_heads=True, attention_bias=True, num_hidden_layers=1)


def real_heads(family):
    """Sparse attention keeps every key here, or rounding would change which."""
    return tiny.build(family, real_heads=True, **{"index_topk": 128} if family == "deepseek_v32" else {})


def engine(folder, **options):
    """Two prompts of 32 tokens make an eager step and a decode step. One alone replays a whole graph."""
    sizes = {"max_model_len": 128, "num_blocks": 4, "max_num_seqs": 2, "max_num_batched_tokens": 63}
    graphs = {"graph_mode": "full", "graph_bs_decode": [2], "graph_bs_prefill": [32]}
    return LLM(folder, **sizes | graphs | options)


def logprobs(llm, prompts):
    """[prompts, tokens, vocabulary]: what follows each token."""
    size = llm.engine.model_config.vocab_size
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=size, prompt_logprobs=size)
    results = llm.generate(prompts, params, use_tqdm=False)
    rows = [result.prompt_logprobs[1:] + result.outputs[0].logprobs for result in results]
    return torch.tensor([[[row[token].logprob for token in range(size)] for row in own] for own in rows])


def answers(folder, **options):
    with engine(folder, **{"graph_mode": "none"} | options) as llm:
        return logprobs(llm, PROMPTS)


def cosines(found, expected):
    """Of each position. Log-probabilities are logits less a constant, so both are centred."""
    return torch.cosine_similarity(*(x - x.mean(-1, keepdim=True) for x in (found, expected)), dim=-1)


def check_expected(llm, folder):
    """Eager and replayed. Only the mean is bounded, since a near tie in a router can pick another expert."""
    expected = load_file(folder / "expected.safetensors")
    prompts, logits = expected["input_ids"].tolist(), expected["logits"]
    assert cosines(logprobs(llm, prompts), logits).mean() >= 0.995
    assert (llm.stats()["steps"], llm.stats()["graph_replays"]) == (2, 1)
    assert cosines(torch.cat([logprobs(llm, [prompt]) for prompt in prompts]), logits).mean() >= 0.995
    assert (llm.stats()["steps"], llm.stats()["graph_replays"]) == (4, 3)


def reference(folder):
    return torch.stack([tiny.logits(folder, prompt) for prompt in PROMPTS]).log_softmax(-1)


def assert_near(found, floats):
    """Rounding the inputs moves every position a little, and makes a few choose other experts."""
    cosine = cosines(found, reference(floats))
    assert cosine.median() > 0.995 and cosine.mean() > 0.98


def read(folder):
    """The tensors and the description of a ModelSlim folder."""
    tensors = {name: x for path in folder.glob("quant*.safetensors") for name, x in load_file(path).items()}
    return tensors, json.loads((folder / DESCRIPTION).read_text())


def write(folder, config, tensors, description, file="quant_model_weights.safetensors", named=DESCRIPTION):
    folder.mkdir(exist_ok=True)
    tiny.write_json(folder / "config.json", config)
    tiny.write_json(folder / named, description)
    tiny.write_weights(folder, tensors, file)
    return folder


def modelslim(source, folder, schemes):
    """Returns a quantised folder, and a float one with exactly the weights that it stands for.

    `schemes` maps patterns of layer names to "SCHEME" or "SCHEME/group size"; the first match counts.
    """
    tensors, floats, description = {}, tiny.read_weights(source), {}
    for name, weight in floats.items():
        match = _LINEAR.fullmatch(name) if weight.dim() == 2 else None
        found = (scheme for pattern, scheme in schemes.items() if re.search(pattern, name))
        scheme, _, group = (next(found, "FLOAT") if match else "FLOAT").partition("/")
        stored = {name: weight}
        if scheme != "FLOAT":
            layer, floats[name] = _layer(weight.float(), floats.get(f"{match[1]}.bias", 0), scheme, group)
            stored = {f"{match[1]}.{role}": tensor for role, tensor in layer.items()}
        tensors |= stored
        description |= dict.fromkeys(stored, scheme)
    tiny.write_weights(tiny.copy(source, folder / "float"), floats)
    (tiny.copy(source, folder / "quantized") / "model.safetensors").unlink()
    return write(folder / "quantized", tiny.read_config(source), tensors, description), folder / "float"


def _layer(weight, bias, scheme, group):
    """The group "all" gives the whole matrix one scale. Weight-only schemes get offsets."""
    (n, k), top = weight.shape, 7 if scheme.startswith("W4") else 127
    groups = weight.view(1, 1, -1) if group == "all" else weight.view(n, -1, int(group or k))
    scale = groups.abs().amax(2, keepdim=True) / top
    offset = torch.randint(-2, 3, scale.shape, generator=torch.Generator().manual_seed(n)) * ("A16" in scheme)
    integers = ((groups / scale).round() + offset).clamp(-top - 1, top)
    floats, integers = ((integers - offset) * scale).view(n, k), integers.view(n, k).to(torch.int8)
    scale, offset = (x.view(1) if group == "all" else x[..., 0] for x in (scale, offset.float()))

    layer = {"weight": integers, "weight_scale": scale, "weight_offset": offset}
    if scheme.startswith("W4"):
        pairs = integers.T if scheme == "W4A16" and not group else integers
        packed = pairs[::2] & 15 | pairs[1::2] << 4
        layer["weight"] = packed if pairs is integers else packed.T
    if scheme == "W4A8_DYNAMIC":
        layer["scale_bias"] = 8 * floats.sum(1, keepdim=True)
        if group:
            first = scale.amin(1, keepdim=True)
            layer |= {"weight_scale": first, "weight_scale_second": scale / first}
            layer |= {"weight_offset": torch.zeros(n, 1), "weight_offset_second": offset.long()}
    if scheme in ("W8A8", "W8A8_MIX"):
        input_scale, input_offset = torch.tensor([1 / 16]), torch.tensor([5.0])
        deq_scale = input_scale * scale.flatten()
        quant_bias = (bias / deq_scale - input_offset * integers.sum(1)).round().int()
        layer |= {"input_scale": input_scale, "input_offset": input_offset}
        layer |= {"deq_scale": deq_scale, "quant_bias": quant_bias}
    return layer, floats


def compressed_tensors(source, folder, **settings):
    """The same pair of folders, with the experts quantised, packed and unpacked by that library."""
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["re:.*experts.*"], weights=QuantizationArgs(num_bits=4, **settings))
    tensors, floats = tiny.read_weights(source), tiny.read_weights(source)
    for name in [name for name in floats if "experts" in name]:
        weight = tensors.pop(name).float()
        groups = weight.view(len(weight), -1, scheme.weights.group_size or weight.shape[1])
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        packed = Compressor.compress(
            {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        floats[name] = Compressor.decompress(packed, scheme)["weight"]
        tensors |= {name.removesuffix("weight") + role: tensor for role, tensor in packed.items()}
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    announced = {"quantization_config": config.model_dump(mode="json")}
    tiny.write_weights(tiny.copy(source, folder / "float"), floats)
    tiny.write_weights(tiny.copy(source, folder / "quantized"), tensors)
    tiny.write_json(folder / "quantized/config.json", tiny.read_config(source) | announced)
    return folder / "quantized", folder / "float"


def rotate(source, folder):
    """QuaRot: fold each norm into the layers that it feeds, and turn the residual stream."""
    weights = {name: x.float() for name, x in tiny.read_weights(source).items()}
    turn, _ = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))
    fed_by = {
        r"self_attn\.[qkv]_proj": "input_layernorm",
        r"mlp\.(gate|up)_proj": "post_attention_layernorm",
        "lm_head": "model.norm",
    }
    rotated = {name: torch.ones_like(x) for name, x in weights.items() if "norm" in name}
    for name, x in weights.items():
        if "o_proj" in name or "down_proj" in name:
            rotated[name] = turn.T @ x
        elif "norm" not in name:
            norms = [re.sub(layer, norm, name) for layer, norm in fed_by.items() if re.search(layer, name)]
            rotated[name] = x * (weights[norms[0]] if norms else 1) @ turn
    (folder / "optional").mkdir()
    tiny.write_weights(folder, {"global_rotation": turn}, "optional/quarot.safetensors")
    optional = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    return quantized.write(folder, tiny.read_config(source), rotated, {"optional": optional})
