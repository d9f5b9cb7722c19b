"""Rehearse Qwen3-235B-A22B in W8A8 on an A3 node's 16 devices: the real torch_npu, on the null device.

    .venv-npu/bin/python tests/null_device/run.py -- .venv-npu/bin/python tests/tools/rehearsal.py [--eagle3]

Every rank is a real process, the weights are dummies, and rank 0 checks the card's limits at each call. It
fills each device with 27 requests of 5,000 tokens, prints rank 0's figures, and checks them.
"""

import argparse
import io
import json
import os
import random
import re
import statistics
import tempfile
import time
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from nano_npu import SamplingParams
from nano_npu.cli.dry_run import dry_run
from nano_npu.cli.flags import add_engine_flags, engine_options
from nano_npu.config import EngineConfig
from nano_npu.device import GIB
from nano_npu.device.ascend import Npu
from nano_npu.llm import start_engine
from nano_npu.memory import CacheMemory
from nano_npu.request import Prompt
from nano_npu.workers import channel as links
from nano_npu.workers import worker
from tests.support import inside

_COMMON = {
    "head_dim": 128,
    "hidden_size": 4096,
    "max_position_embeddings": 40960,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
}
MODEL = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "decoder_sparse_step": 1,
    "intermediate_size": 12288,
    "mlp_only_layers": [],
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 94,
}
EAGLE3 = _COMMON | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "draft_vocab_size": 32000,
    "intermediate_size": 24576,
    "num_hidden_layers": 1,
}
TAPS = {"eagle_aux_hidden_state_layer_ids": [1, 46, 90]}
FLAGS = (
    "--device npu --load-format dummy --quantization w8a8 --nnodes 1 --tp {ranks} --dp-size {ranks} "
    "--context-length 8192 --max-running-requests {requests} --cuda-graph-bs-decode 1 2 4 8 16 20 24 26 27 "
    "--max-num-batched-tokens 5888"
)
DEVICE_GIB, REQUESTS_PER_DEVICE, REQUEST_LEN, DECODE_STEPS = 61, 27, 5000, 8
MAX_KERNELS_A_LAYER = 22
MAX_KERNELS_OUTSIDE_LAYERS = 24


def engine_config(scratch, args):
    def folder(name, config):
        (scratch / name).mkdir()
        (scratch / name / "config.json").write_text(json.dumps(config))
        return str(scratch / name)

    flags = FLAGS.format(ranks=args.ranks, requests=REQUESTS_PER_DEVICE * args.ranks).split()
    flags += ["--model-path", folder("model", MODEL | {"num_hidden_layers": args.layers})]
    if args.eagle3:
        aux_layers = {key: [min(tap, args.layers - 1) for tap in own] for key, own in TAPS.items()}
        head = folder("head", EAGLE3 | {"eagle_config": aux_layers})
        speculation = {"method": "eagle3", "model": head, "num_speculative_tokens": 3}
        flags += ["--speculative-config", json.dumps(speculation)]
    parser = argparse.ArgumentParser()
    add_engine_flags(parser)
    return EngineConfig.from_options(**engine_options(parser.parse_args(flags)))


def planned_gib(config):
    """What --dry-run says of the weights, the activations and the cache."""
    with redirect_stdout(io.StringIO()) as plan:
        assert dry_run(config, DEVICE_GIB) == 0, plan.getvalue()
    return map(float, re.findall(r"([\d.]+) GiB per device", plan.getvalue()))


def start_observed(config):
    """The engine, the bytes of its weights, and the calls that each of its graphs holds."""
    weights, contents, prepare, capture, spawn = [], {}, worker.start_runner, Npu.capture, links.spawn

    def weigh_and_prepare(config, loaded, *args):
        weights.append(loaded.device.runtime.memory_allocated())
        return prepare(config, loaded, *args)

    @contextmanager
    def counting_capture(device, graph, *args, **kwargs):
        from null_device import count_calls

        with count_calls() as contents[id(graph)], capture(device, graph, *args, **kwargs):
            yield

    def spawn_unchecked(*args):  # the others make the same calls, and checking them all takes minutes
        with patch.dict(os.environ, NANO_NPU_CHECK="0"):
            return spawn(*args)

    with (
        patch.object(worker, "start_runner", weigh_and_prepare),
        patch.object(Npu, "capture", counting_capture),
        patch.object(links, "spawn", spawn_unchecked),
    ):
        return start_engine(config), weights[0], contents


def fill(engine, count):
    """Step until all the requests have their prompts in the cache, and are decoding."""
    params = SamplingParams(temperature=0.6, max_tokens=None, ignore_eos=True, detokenize=False)
    for id in range(count):
        engine.add(id, Prompt(random.Random(id).choices(range(MODEL["vocab_size"]), k=REQUEST_LEN)), params)
    for _ in range(3):
        while len(engine.step()) < count:
            assert len(inside.requests(engine)) == count and not engine.stats()["preemptions"], engine.stats()


def rehearse(config, num_layers):
    planned_weights, planned_activations, planned_cache = planned_gib(config)
    engine, weights, contents = start_observed(config)
    from null_device import count_calls

    with closing(engine):
        runner, count, traces, times = inside.runner(engine), config.max_num_seqs, [], []
        fill(engine, count)
        engine.tracers.append(traces.append)
        with count_calls() as calls:
            for _ in range(DECODE_STEPS):
                start = time.process_time()
                assert len(engine.step()) == count
                times.append(time.process_time() - start)
        stats, peak = engine.stats(), runner.device.runtime.max_memory_reserved() / GIB
        key = runner.graphs.choose(traces[-1].shape)
        graphs = [owner.graphs[key].graph for owner in (runner.graphs, runner.drafter) if owner]
        in_graphs = [contents[id(graph)] for graph in graphs]
        num_mc2_calls = sum(count for name, count in in_graphs[0].items() if "MoeDistribute" in name)
        cache = CacheMemory(config, inside.loaded(engine)).num_bytes(engine.capacity) / GIB
        planned = planned_weights + planned_cache
        figures = {
            "Weights, GiB": f"{weights / GIB:.2f} (planned {planned_weights:.2f})",
            "KV cache, GiB": f"{cache:.2f} (planned {planned_cache:.2f})",
            "Peak reserved, GiB": f"{peak:.2f} (planned {planned + planned_activations:.2f})",
            "Requests running": stats["running"],
            "Blocks in use": f"{stats['used_blocks']} of {stats['total_blocks']}",
            "Replays a step": calls.replays / DECODE_STEPS,
            "Launches inside the graphs": sum(own.launches for own in in_graphs),
            "MC2 calls among those": num_mc2_calls,
            "Collectives inside the graphs": sum(own.collectives for own in in_graphs),
            "Launches outside, updates included": calls.launches / DECODE_STEPS,
            "Collectives outside": calls.collectives / DECODE_STEPS,
            "Syncs a step": calls.syncs / DECODE_STEPS,
            "Host CPU ms a step": f"{1000 * statistics.median(times):.1f}",
        }
        del runner, graphs
    for name, value in figures.items():
        print(f"{name}: {value}")

    assert stats["running"] == count and not stats["preemptions"] and not stats["cached_tokens"]
    assert stats["used_blocks"] * config.block_size >= count * REQUEST_LEN and peak <= DEVICE_GIB
    assert abs(weights / GIB / planned_weights - 1) < 0.02
    assert calls.replays == DECODE_STEPS * (1 + config.has_draft_head) and not calls.collectives
    assert num_mc2_calls == 2 * num_layers and not any(own.collectives for own in in_graphs)
    assert in_graphs[0].launches <= MAX_KERNELS_A_LAYER * num_layers + MAX_KERNELS_OUTSIDE_LAYERS
    assert planned_activations <= 4
    assert {trace.shape.query_len for trace in traces} == {1 + config.num_drafts}
    print("The rehearsal passed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--eagle3", action="store_true", help="add the EAGLE3 head, with three drafts")
    parser.add_argument("--layers", type=int, default=MODEL["num_hidden_layers"], help="default: %(default)s")
    parser.add_argument("--ranks", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--cann", default="9.1.0", help="default: %(default)s")
    args = parser.parse_args()
    os.environ.update(NULL_NPU_SOC="Ascend910_9382", NULL_NPU_CANN=args.cann, NULL_NPU_ZEROS="1")
    os.environ.update(NULL_NPU_COUNT=str(args.ranks), NULL_NPU_GIB=str(DEVICE_GIB))
    # Without the launch thread, which spins while it waits, CPU time is the host's real work.
    os.environ.update(NANO_NPU_CHECK="1", TASK_QUEUE_ENABLE="0")
    with tempfile.TemporaryDirectory() as scratch:
        rehearse(engine_config(Path(scratch), args), args.layers)


if __name__ == "__main__":
    main()
