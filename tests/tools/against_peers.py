"""SmolLM2-135M on a CPU, against llama.cpp, transformers and the memory's bandwidth, in interleaved turns.

    python -m tests.tools.against_peers LLAMA_BATCHED_BENCH F16_GGUF Q8_0_GGUF [--turns N] [--only WORKLOAD]

In each turn every engine runs a workload once. A ratio is ours over the best peer's in that turn. The table
has the median of the turns, and their range.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from functools import partial
from subprocess import PIPE

import torch
from transformers import AutoModelForCausalLM

from tests.tools.measure_cpu import HEAD_WEIGHTS, LAYER_WEIGHTS, MODEL, build_ceilings, seconds, start

WORKLOADS = {"decode": (1, 128, 128), "prefill": (1, 1024, 1), "batch": (32, 128, 64)}  # requests, in, out
STEP_BYTES = 2 * (HEAD_WEIGHTS + 30 * LAYER_WEIGHTS)
AGAINST = [
    ("default", ["F16 on", "F16 off", "transformers"]),
    ("w8a16", ["Q8_0 on", "Q8_0 off"]),
    ("default", ["ceiling"]),
]


def rate(timed, workload):
    """Tokens a second, given `timed(requests, tokens in, tokens out)` in seconds."""
    requests, num_in, num_out = WORKLOADS[workload]
    total = timed(requests, num_in, num_out)
    if workload == "decode":  # after the first token
        return (num_out - 1) / (total - timed(requests, num_in, 1))
    return (num_in if workload == "prefill" else requests * num_out) / total


def transformers_seconds(model, requests, num_in, num_out):
    ids = torch.randint(1000, (requests, num_in))
    begin = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=num_out, max_new_tokens=num_out)
    return time.perf_counter() - begin


def llama_rate(program, gguf, flash_attention, workload):
    """llama.cpp runs only its forward passes, with no sampling."""
    requests, num_in, num_out = WORKLOADS[workload]
    flags = f"-t {torch.get_num_threads()} -fa {flash_attention} -c {2 * requests * num_in}"
    flags += f" -npp {num_in} -ntg {num_out} -npl {requests} --output-format jsonl"
    output = subprocess.check_output(
        [program, "-m", gguf, *flags.split()], text=True, stderr=subprocess.DEVNULL
    )
    (row,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {
        "decode": num_out / row["t_tg"],
        "prefill": num_in / row["t_pp"],
        "batch": requests * num_out / row["t"],
    }[workload]


def ceiling_rate(process, workload):
    print(file=process.stdin, flush=True)
    gigabytes = re.search(r"([\d.]+) GB/s", process.stdout.readline())[1]
    return float(gigabytes) * 1e9 / STEP_BYTES


def summary(values, digits):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(engines, workload, num_turns):
    # transformers decodes several times slower than llama.cpp, and only a decode is bound by memory.
    left_out = "transformers" if workload == "decode" else "ceiling"
    turns = [
        {name: run(workload) for name, run in engines.items() if name != left_out} for _ in range(num_turns)
    ]
    for name in turns[0]:
        print(f"| {workload} | {name}, tokens a second | {summary([turn[name] for turn in turns], 0)} |")
    for ours, peers in AGAINST:
        if peers := [peer for peer in peers if peer != left_out]:
            ratios = [turn[ours] / max(turn[peer] for peer in peers) for turn in turns]
            print(f"| {workload} | {ours} over {', '.join(peers)} | {summary(ratios, 2)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("llama_batched_bench", "f16", "q8_0"):
        parser.add_argument(name)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()

    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    timers = {
        "default": partial(seconds, start(max_num_seqs=32)),
        "w8a16": partial(seconds, start(max_num_seqs=32, quantization="w8a16")),
        "transformers": partial(transformers_seconds, reference),
    }
    for timed in timers.values():
        timed(1, 1024, 2)  # a warm-up
    engines = {name: partial(rate, timed) for name, timed in timers.items()}
    for name, gguf in (("F16", args.f16), ("Q8_0", args.q8_0)):
        for flash_attention in ("on", "off"):
            engines[f"{name} {flash_attention}"] = partial(
                llama_rate, args.llama_batched_bench, gguf, flash_attention
            )
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([build_ceilings(folder)], stdin=PIPE, stdout=PIPE, text=True) as ceilings,
    ):
        engines["ceiling"] = partial(ceiling_rate, ceilings)
        engines["ceiling"]("decode")  # wait until it has filled its memory
        for workload in args.only:
            compare(engines, workload, args.turns)


if __name__ == "__main__":
    main()
