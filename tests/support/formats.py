"""Checkpoints in FP8, AWQ, GPTQ and compressed-tensors, and what they are held to."""

import re
from math import ceil

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support import quantized, tiny

# Written by each format's own library. The first six quantise only weights.
WEIGHTS_ONLY = ("dense-awq", "moe-gptq-asym", "dense-gptq-8bit", "dense-ct-w4a16", "moe-fp8", "deepseek-fp8")
PUBLISHED = (*WEIGHTS_ONLY, "dense-ct-w8a8-dynamic", "dense-ct-w8a8-static", "dense-ct-fp8-channel")


def check_published(folder, **options):
    expected = load_file(folder / "expected.safetensors")
    with quantized.engine(folder, **options) as llm:
        quantized.check_expected(llm, folder)
        found = quantized.logprobs(llm, expected["input_ids"].tolist())
    cosine = quantized.cosines(found, expected["logits"]).mean()
    error = (found - expected["logits"].log_softmax(-1)).abs().max()
    print(f"{folder.name} {options}: mean cosine {cosine:.4f}, largest error {error:.1e}")
    if folder.name in WEIGHTS_ONLY and options.get("dtype") == "float32":
        assert error < 1e-4


# Writers. Each takes a float matrix, and returns its tensors and the float matrix that they stand for.

LINEAR = r"layers\.\d+\..*\.(\w*_proj\w*|w[123k]|wq_b|shared_expert_gate)"


def converted(source, folder, announcement, write, layers=LINEAR):
    """Returns a quantised folder, and a float one with exactly the weights that it stands for."""
    floats = tiny.read_weights(source)
    tensors = dict(floats)
    for name, weight in floats.items():
        layer = name.removesuffix(".weight")
        if weight.dim() == 2 and re.search(f"({layers})$", layer):
            del tensors[name]
            stored, floats[name] = write(weight.float())
            tensors |= {f"{layer}.{role}": tensor.contiguous() for role, tensor in stored.items()}
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            each, each_float = zip(*(write(matrix.float()) for matrix in weight), strict=True)
            floats[name] = torch.stack(each_float)
            for role in each[0]:
                tensors[name + role.removeprefix("weight")] = torch.stack([stored[role] for stored in each])
    tiny.write_weights(tiny.copy(source, folder / "float"), floats)
    tiny.write_weights(tiny.copy(source, folder / "quantized"), tensors)
    config = tiny.read_config(source) | {"quantization_config": announcement}
    tiny.write_json(folder / "quantized/config.json", config)
    return folder / "quantized", folder / "float"


def fp8(block, scale_name="weight_scale_inv", scale_shape=None):
    """`block` is the rows and columns that share a scale, and -1 is all. Returns what `converted` takes."""

    def write(weight):
        n, k = weight.shape
        height, width = (whole if size < 0 else size for size, whole in zip(block, (n, k), strict=True))
        scale = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
        for_each = scale[torch.arange(n) // height][:, torch.arange(k) // width]
        values = (weight / for_each).to(torch.float8_e4m3fn)
        stored = {"weight": values, scale_name: scale if scale_shape is None else scale.reshape(scale_shape)}
        if scale_name == "weight_scale":
            stored["input_scale"] = torch.tensor(0.1)
        return stored, values.float() * for_each

    return {"quant_method": "fp8", "weight_block_size": block if min(block) > 0 else None}, write


def _rounded(weight, bits, group_size):
    """Unsigned values [K, N], zero points and scales [G, N], each input's group, and the floats [N, K]."""
    n, k = weight.shape
    size = k if group_size < 0 else group_size
    group = torch.arange(k) // size
    scale = torch.stack([part.abs().amax(1) for part in weight.split(size, 1)]) / 2 ** (bits - 1)
    scale = scale.half()
    generator = torch.Generator().manual_seed(n)
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, (ceil(k / size), n), generator=generator)
    zeros[0, 1::5] = 0  # which the first convention cannot store in its own field
    values = (weight.T / scale[group] + zeros[group]).round().clamp(0, 2**bits - 1).long()
    return values, zeros, scale, group, ((values - zeros[group]) * scale[group].float()).T.contiguous()


def _words(values, bits, order=None, less=0):
    """Packs each row. `order` says which of a word's values each field holds, from the lowest."""
    per_word = 32 // bits
    values = F.pad(values, (0, -values.shape[1] % per_word)).unflatten(1, (-1, per_word))
    words = sum((values[..., i] - less) << bits * field for field, i in enumerate(order or range(per_word)))
    return torch.from_numpy(words.numpy().astype(np.int32))


def gptq(bits=4, group_size=32, layout="gptq"):
    def write(weight):
        values, zeros, scale, group, floats = _rounded(weight, bits, group_size)
        stored = {
            "qweight": _words(values.T, bits).T,
            "qzeros": _words(zeros, bits, less=int(layout == "gptq")),
        }
        return stored | {"scales": scale, "g_idx": group.int()}, floats

    settings = {"bits": bits, "group_size": group_size, "sym": False, "checkpoint_format": layout}
    return {"quant_method": "gptq", **settings}, write


def awq(bits=4, group_size=32):
    def write(weight):
        values, zeros, scale, _, floats = _rounded(weight, bits, group_size)
        order = [0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3]
        stored = {"qweight": _words(values, bits, order), "qzeros": _words(zeros, bits, order)}
        return stored | {"scales": scale}, floats

    return {"quant_method": "awq", "bits": bits, "group_size": group_size, "version": "GEMM"}, write


def packed_by_compressed_tensors(source, folder, groups, prompt):
    """A dense model, rounded to nearest and saved by that library. `prompt` calibrates static inputs."""
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(
        False
    )
    inputs = {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]}))
    model(torch.tensor([prompt]))
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))

    def calibrate(layer, role, values, args):
        scale, zero = calculate_qparams(values.amin(-1), values.amax(-1), args)
        for name, value in ((f"{role}_scale", scale), (f"{role}_zero_point", zero)):
            if hasattr(layer, name):
                getattr(layer, name).data = value

    for layer in inputs:
        if scheme := getattr(layer, "quantization_scheme", None):
            calibrate(layer, "weight", _by_scale(layer.weight, scheme.weights), scheme.weights)
            if scheme.input_activations and not scheme.input_activations.dynamic:
                calibrate(layer, "input", inputs[layer].reshape(1, -1), scheme.input_activations)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def _by_scale(weight, args):
    """The values that share a scale, along the last axis."""
    n, k = weight.shape
    if args.strategy == "tensor":
        return weight.view(1, -1)
    height, width = args.block_structure or (1, args.group_size or k)
    return weight.view(n // height, height, k // width, width).transpose(1, 2).flatten(2)


def transformers_logprobs(folder, prompts):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(prompts)).logits.log_softmax(-1)
