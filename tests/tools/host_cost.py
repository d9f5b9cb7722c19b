"""What a decode step costs the host, with the real torch_npu on the null device.

    .venv-npu/bin/python tests/null_device/run.py -- .venv-npu/bin/python tests/tools/host_cost.py

The yardstick is the bare loop: `replay()`, and `update()` with plain lists, of a graph that holds nothing but
the model's attention calls. The two are timed in turns, so that the machine's load affects both alike.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from nano_npu import LLM, SamplingParams
from nano_npu.request import Prompt
from tests.support import inside

QWEN3_0_6B = {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
CASES = ((1, 512), (32, 512), (256, 512), (256, 3500))  # requests, and the tokens in each prompt
PARAMS = SamplingParams(temperature=0.6, max_tokens=None, ignore_eos=True, detokenize=False)
_request_ids = count()


def dummy_llm(config, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(folder, device="npu", load_format="dummy", **options)


@contextmanager
def decoding(engine, num_requests, prompt_len, params=PARAMS):
    """Bring the engine to where each step decodes all of these requests."""
    ids = [next(_request_ids) for _ in range(num_requests)]
    for id in ids:
        engine.add(id, Prompt(random.Random(id).choices(range(256), k=prompt_len)), params)
    for _ in range(3):
        while len(engine.step()) < num_requests:
            assert len(inside.requests(engine)) == num_requests and not engine.stats()["preemptions"]
    yield
    for id in ids:
        engine.abort(id)
    while engine.busy:
        engine.step()


def per_step(engine, steps=4):
    """The mean counts of some steps."""
    from null_device import count_calls

    with count_calls() as calls:
        for _ in range(steps):
            engine.step()
    totals = {name: getattr(calls, name) for name in ("launches", "syncs", "replays")}
    return {name: total / steps for name, total in (totals | {"uploads": calls["copy_to_device"]}).items()}


def bare_loop(num_requests, context):
    """A function that replays and updates once."""
    import torch
    import torch_npu

    heads, kv_heads, size = (
        QWEN3_0_6B[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    query = torch.empty(num_requests, 1, heads * size, dtype=torch.bfloat16, device="npu")
    cache = query.new_empty(64, 128, kv_heads * size)
    table = torch.zeros(num_requests, QWEN3_0_6B["max_position_embeddings"] // 128, dtype=torch.int32).npu()
    graph, lengths = torch.npu.NPUGraph(), [context] * num_requests
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        outputs = [
            torch_npu.npu_fused_infer_attention_score(
                *(query, cache, cache),
                input_layout="BSH",
                num_heads=heads,
                num_key_value_heads=kv_heads,
                scale=size**-0.5,
                actual_seq_lengths_kv=lengths,
                block_table=table,
                block_size=128,
            )
            for _ in range(QWEN3_0_6B["num_hidden_layers"])
        ]

    def step():
        graph.replay()
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": lengths}])

    step.tensors = query, cache, table, outputs  # the graph holds them weakly
    return step


def median_ms(functions, rounds=12, steps=10):
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            for _ in range(steps):
                function()
            own.append((time.perf_counter() - start) * 1000 / steps)
    return [statistics.median(own) for own in times]


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    # The longest case needs more cache than one card has.
    os.environ.update(TASK_QUEUE_ENABLE="0", NULL_NPU_ZEROS="1", NULL_NPU_GIB="160")
    rows = []
    for mode, cases in (("full_decode_only", CASES), ("none", CASES[1:2])):
        with dummy_llm(QWEN3_0_6B, graph_mode=mode, graph_bs_decode=[case[0] for case in CASES]) as llm:
            for case in cases:
                with decoding(llm.engine, *case):
                    counts = per_step(llm.engine)
                    ours, bare = median_ms([llm.engine.step, bare_loop(*case)])
                times = (f"{value:.2f}" for value in (ours, bare, ours / bare))
                rows.append(
                    [mode, *case, *times, *(f"{counts[name]:g}" for name in ("launches", "syncs", "uploads"))]
                )
    print("| Graphs | Requests | Context | Host ms | Bare loop ms | Ratio | Launches | Syncs | Uploads |")
    for row in [["---"] * 9, *rows]:
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
