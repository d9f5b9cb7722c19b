"""What the graph tests run, on either device."""

import torch

from nano_npu import SamplingParams
from nano_npu.batch import InputBuffer
from nano_npu.layers.dense import Embedding
from nano_npu.request import Prompt
from tests.support import inside, tiny

GRAPH_SIZES = {"graph_bs_decode": [1, 2, 4, 8], "graph_bs_prefill": [8, 24]}
# When each request arrives, its prompt's length, and its output's.
ARRIVALS = ((0, 5, 16), (2, 1, 9), (4, 19, 8), (5, 40, 7), (7, 3, 3), (7, 9, 4), (17, 12, 3))
MODES = {
    "none": {"eager"},
    "piecewise": {"piecewise", "eager"},
    "full": {"full", "eager"},
    "full_decode_only": {"full", "eager"},
    "full_and_piecewise": {"full", "piecewise", "eager"},
}


def grow_and_shrink(llm, graph_mode=None, logprobs=None):
    """Greedy requests that come and go. Returns each one's prompt, tokens and logprobs.

    Given the `graph_mode`, it checks that every graph of that mode was used.
    """
    engine, steps = llm.engine, []
    engine.tracers.append(steps.append)
    results = [(tiny.prompt(length, id), [], []) for id, (_, length, _) in enumerate(ARRIVALS)]
    for now in range(30):
        for id, (arrival, _, count) in enumerate(ARRIVALS):
            if arrival == now:
                params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=logprobs)
                engine.add(id, Prompt(results[id][0]), params)
        for update in engine.step():
            results[update.request_id][1].extend(update.token_ids)
            results[update.request_id][2].extend(update.logprobs or ())
    assert [len(tokens) for _, tokens, _ in results] == [count for *_, count in ARRIVALS]
    if graph_mode:
        assert {step.mode for step in steps} == MODES[graph_mode]
        used = {(step.mode, step.shape.num_tokens) for step in steps if step.mode != "eager"}
        assert used == {(mode, shape.num_tokens) for mode, shape in inside.graphs(engine)}
    return results


def poison_padding(monkeypatch):
    """From here on, new engines give their padding rows a token whose embedding is NaN."""
    poison, fill, build = tiny.VOCAB_SIZE - 1, InputBuffer._fill, Embedding.__init__

    def fill_with_poison(self, host, plan, *args):
        fill(self, host, plan, *args)
        host.token_ids[len(plan.token_ids) :] = poison

    def build_with_poison(self, *args):
        build(self, *args)
        self.table[poison] = torch.nan

    monkeypatch.setattr(InputBuffer, "_fill", fill_with_poison)
    monkeypatch.setattr(Embedding, "__init__", build_with_poison)
