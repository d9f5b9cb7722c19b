"""How long a card would be idle in a decode step, and what the step costs the host, on the null device.

    .venv-npu/bin/python tests/null_device/run.py -- .venv-npu/bin/python tests/tools/idle_time.py

The card is idle from the return of a wait that leaves it with nothing queued, until the next replay. A wait
is known by its event: one that was recorded before the latest replay leaves that replay running. The card is
also idle from a replay until the host begins its update. Times are given in `host_cost.py`'s bare loops too.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from nano_npu import LLM, SamplingParams
from tests.tools.host_cost import QWEN3_0_6B, bare_loop, median_ms

STEPS = 60
HEAD = QWEN3_0_6B | {"tie_word_embeddings": False}
EAGLE3 = HEAD | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}
DFLASH = HEAD | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 5,
    "block_size": 8,
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 7, 13, 19, 25]},
}
METHODS = {"plain": (None, 0), "eagle3": (EAGLE3, 3), "dflash": (DFLASH, 7)}  # the head, and its drafts


class Clock:
    """Notes when each replay starts, and the idle time that belongs to it."""

    def __init__(self):
        import torch

        self.replays, self.idle_since = [], None
        graph, event = torch.npu.NPUGraph, torch.npu.Event
        replay, update, record, synchronize = graph.replay, graph.update, event.record, event.synchronize
        replays_at_record = {}

        def on_replay(own):
            now = time.perf_counter()
            self.replays.append([now, now - (self.idle_since or now)])
            self.idle_since = None
            replay(own)

        def on_update(own, **arguments):
            self.replays[-1][1] += time.perf_counter() - self.replays[-1][0]
            update(own, **arguments)

        def on_record(own, *arguments):
            replays_at_record[id(own)] = len(self.replays)
            record(own, *arguments)

        def on_synchronize(own):
            synchronize(own)
            if replays_at_record.get(id(own)) == len(self.replays):
                self.idle_since = self.idle_since or time.perf_counter()

        graph.replay, graph.update = on_replay, on_update
        event.record, event.synchronize = on_record, on_synchronize


def folder(place, name, config):
    Path(place, name).mkdir()
    Path(place, name, "config.json").write_text(json.dumps(config))
    return str(Path(place, name))


def one_round(llm, clock, size, num_drafts):
    """The medians of a step's host time and idle time, in ms."""
    prompts = [{"prompt_token_ids": random.choices(range(9999), k=8)} for _ in range(size)]
    max_tokens = STEPS * (1 + num_drafts)  # on the null device, every draft is accepted
    params = SamplingParams(temperature=0.6, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    first = len(clock.replays)
    llm.generate(prompts, params, use_tqdm=False)
    replays, each = clock.replays[first:], 2 if num_drafts else 1
    steps = [replays[at : at + each] for at in range(4 * each, len(replays) - 4 * each, each)]
    host = statistics.median(later[0][0] - step[0][0] for step, later in pairwise(steps))
    idle = statistics.median(sum(gap for _, gap in step) for step in steps)
    return 1000 * host, 1000 * idle


def measure(place, methods, size):
    model, clock = folder(place, "model", QWEN3_0_6B), None
    for method in methods:
        head, num_drafts = METHODS[method]
        drafts = head and {
            "method": method,
            "model": folder(place, method, head),
            "num_speculative_tokens": num_drafts,
        }
        with LLM(
            model, device="npu", load_format="dummy", graph_bs_decode=[size], speculative_config=drafts
        ) as llm:
            clock = clock or Clock()
            loop, rounds = bare_loop(size, 512), []
            for _ in range(5):
                (bare,) = median_ms([loop], rounds=3)
                host, idle = one_round(llm, clock, size, num_drafts)
                rounds.append((host, idle, host / bare, idle / bare))
            yield method, *map(statistics.median, zip(*rounds, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--requests", type=int, default=256)
    args = parser.parse_args()
    os.environ.update(TASK_QUEUE_ENABLE="0", NULL_NPU_ZEROS="1", NULL_NPU_GIB="160")
    with tempfile.TemporaryDirectory() as place:
        rows = list(measure(place, args.methods, args.requests))
    print("| Drafts | Host ms | Idle ms | Host, in bare loops | Idle, in bare loops |\n" + "|---" * 5 + "|")
    for method, *figures in rows:
        print(f"| {method} |", " | ".join(f"{figure:.2f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
