"""The CPU figures of docs/performance.md that need no other engine.

    python -m tests.tools.measure_cpu [NAME ...]

Each engine gets a process of its own, so that its peak memory is its own. This one never imports torch.
"""

import json
import multiprocessing
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import nano_npu
from nano_npu import SamplingParams
from nano_npu.hub import find_folder
from nano_npu.memory import CacheMemory
from tests.support import inside

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [topics[name] for name in ("objects", "execmodel", "exceptions", "import")]  # Python's manual
MIB = 2**20
HEAD_WEIGHTS, LAYER_WEIGHTS = 49152 * 576, 576 * (960 + 576 + 3 * 1536)
# Two of Qwen3-30B-A3B's layers, with half of their experts and a small vocabulary.
MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 2}
MOE |= {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
MOE |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 1024}


def apart(function, *args, **kwargs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args, **kwargs).result()


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)


def start(model=MODEL, **options):
    return nano_npu.LLM(model, device="cpu", enable_prefix_caching=False, **{"max_num_seqs": 1} | options)


@contextmanager
def dummy(changes, **options):
    """An engine with random weights, and SmolLM2's config but for `changes`."""
    config = json.loads((find_folder(MODEL) / "config.json").read_text()) | changes
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with start(folder, load_format="dummy", **options) as llm:
            yield llm


def seconds(llm, requests, num_in, num_out, repeats=1, **params):
    params = SamplingParams(**{"temperature": 0} | params, max_tokens=num_out, ignore_eos=True)
    prompts = [random.choices(range(1000), k=num_in) for _ in range(requests)]
    times = []
    for _ in range(repeats):
        begin = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        times.append(time.perf_counter() - begin)
    return min(times)


def build_ceilings(folder):
    source = Path(__file__).with_name("ceilings.c")
    headers = Path(nano_npu.__file__).parent / "cpu" / "csrc"
    program = Path(folder, "ceilings")
    flags = ["-O2", "-march=native", "-fopenmp", "-fno-strict-aliasing", f"-I{headers}"]
    subprocess.run(["cc", *flags, source, "-o", program, "-lm"], check=True)
    return program


def ceilings():
    """The memory's bandwidth bounds a decode, and the arithmetic a prefill."""
    with tempfile.TemporaryDirectory() as folder:
        figures = subprocess.check_output([build_ceilings(folder)], input="\n", text=True).strip()
    info = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    names = re.findall(r"^(model name|cpu family|model|CPU part)\s*: (.*)", info, re.MULTILINE)
    print(f"Ceilings, {figures} ({', '.join(' '.join(name) for name in names)})")


def divergences(texts, settings):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    prompts = [ids[:256] for ids in AutoTokenizer.from_pretrained(MODEL)(texts)["input_ids"]]

    def reference_logits():
        return torch.cat([reference(torch.tensor([ids[:-1]])).logits[0] for ids in prompts])

    expected = reference_logits().log_softmax(1)

    def kl(logits):
        return float((expected.exp() * (expected - logits.log_softmax(1))).sum(1).mean())

    def divergence(options):
        with start(**options) as llm:
            model, logits = inside.model(llm), []
            head = model.lm_head
            model.lm_head = lambda x: logits.append(head(x)) or logits[-1]
            for ids in prompts:
                llm.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        return kl(torch.cat([rows for rows in logits if len(rows) > 1]))  # a lone row is a sampled token's

    def q8_0(x):
        """llama.cpp's rounding of both sides of a matmul: a float16 scale for each 32 values."""
        groups = x.unflatten(-1, (-1, 32))
        scale = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-12)
        return ((groups / scale).round() * scale.half()).flatten(-2)

    for layer in reference.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(q8_0(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: q8_0(*inputs))
    return [*map(divergence, settings), kl(reference_logits())]


def accuracy():
    settings = [{}, {"quantization": "w8a16"}]
    for options, value in zip(
        [*settings, "simulated Q8_0"], apart(divergences, TEXTS, settings), strict=True
    ):
        print(f"KL from float32, {options or 'default'}: {value:.1e}")


def launch():
    script = f"import nano_npu as n; n.LLM({MODEL!r}).generate('Hi', n.SamplingParams(max_tokens=1)); print()"
    times = []
    for _ in range(3):
        begin = time.perf_counter()
        with subprocess.Popen([sys.executable, "-uc", script], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            times.append(time.perf_counter() - begin)
    print("Launch to first token, s:", *(f"{value:.1f}" for value in times))


def overhead(quantization):
    with start(quantization=quantization, max_num_seqs=32, max_model_len=2048, num_blocks=32) as llm:
        seconds(llm, 32, 32, 4)
        memory = CacheMemory(llm.engine.config, inside.loaded(llm))
        cache = memory.num_bytes(llm.engine.capacity) / MIB
    weights = (1 if quantization else 2) * (HEAD_WEIGHTS + 30 * LAYER_WEIGHTS) / MIB
    return (
        f"peak {peak_mib():.0f} MiB = {weights:.0f} + cache {cache:.0f} + {peak_mib() - weights - cache:.0f}"
    )


def memory():
    for quantization in (None, "w8a16"):
        print(f"Memory, {quantization or 'default'}: {apart(overhead, quantization)}")


def growth(workloads, **options):
    with dummy(
        {"num_hidden_layers": 3, "vocab_size": 4096}, max_num_seqs=32, num_blocks=128, **options
    ) as llm:
        idle = peak_mib()
        return [(seconds(llm, *workload, repeats=2), peak_mib() - idle) for workload in workloads]


def scaling():
    def work(requests, num_in, num_out):  # multiplications in a layer: its weights, and attention
        length = num_in + num_out - 1
        return requests * length * (LAYER_WEIGHTS + 576 * length)

    for small, large, options in [
        ((32, 32, 16), (320, 32, 16), {}),
        ((1, 800, 1), (1, 8000, 1), {}),
        ((1, 800, 1), (1, 8000, 1), {"max_num_batched_tokens": 8000}),
    ]:
        (small_s, small_mib), (large_s, large_mib) = apart(growth, [small, large], **options)
        print(
            f"Scaling, {small} to {large} {options or ''}: work x{work(*large) / work(*small):.1f}, "
            f"time x{large_s / small_s:.1f}, peak memory +{small_mib:.0f} to +{large_mib:.0f} MiB"
        )


def draw_costs(vocab_size):
    with dummy({"num_hidden_layers": 1, "vocab_size": vocab_size}, max_num_seqs=8) as llm:
        settings = [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.9}]
        settings.append({"temperature": 1, "top_p": 0.9, "top_k": 20})
        greedy, *others = (seconds(llm, 8, 1, 8, repeats=5, **params) for params in settings)
        return ", ".join(f"{(value - greedy) / 64 * 1e3:.2f}" for value in others)


def sampling():
    for size in (49152, 151936):
        print(f"Sampling from {size}, ms a row (temperature, + top-p, + top-k): {apart(draw_costs, size)}")


def bandwidth(changes, num_weights, **options):
    """GB/s of 16-bit weights in decoding."""
    with dummy(changes, **options) as llm:
        return 2 * num_weights * 32 / seconds(llm, 1, 1, 32, repeats=5) / 1e9


def experts():
    attention, expert = 2048 * 128 * 2 * (32 + 4), 2048 * 768 * 3
    moe = apart(bandwidth, MOE, 2 * (attention + 8 * expert + 64 * 2048) + 1024 * 2048)
    dense, halves = (
        apart(bandwidth, {}, HEAD_WEIGHTS + 30 * LAYER_WEIGHTS, dtype=dtype) for dtype in ("auto", "bfloat16")
    )
    print(f"Weights read in decoding, GB/s: MoE {moe:.1f}, SmolLM2 {dense:.1f}, in bfloat16 {halves:.1f}")


if __name__ == "__main__":
    measures = {f.__name__: f for f in (ceilings, accuracy, launch, memory, scaling, sampling, experts)}
    if unknown := set(sys.argv[1:]) - set(measures):
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(measures)}")
    for name in sys.argv[1:] or measures:
        measures[name]()
