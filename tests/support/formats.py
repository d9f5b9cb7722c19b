"""Checkpoints in FP8, AWQ, GPTQ and compressed-tensors, and what they are held to."""

from safetensors.torch import load_file

from tests.support import quantized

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
