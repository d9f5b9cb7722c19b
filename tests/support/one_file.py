"""The course's engine in one file, and a workload that strains it."""

import importlib.util
import sys

from tests.support import tiny
from tests.support.serving import ROOT

PATH = ROOT / "docs" / "course" / "one_file.py"
MAX_TOKENS = 12
STEM = tiny.prompt(128, seed=1)
# Two share a block. All cross the end of a block while they decode, which the five blocks cannot hold.
PROMPTS = [STEM + tiny.prompt(122, seed=2), tiny.prompt(123, seed=3), STEM + tiny.prompt(121, seed=4)]
STARVED = {"num_blocks": 5, "max_num_seqs": 4, "max_num_tokens": 100}


def load():
    spec = importlib.util.spec_from_file_location("one_file", PATH)
    module = sys.modules["one_file"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def strained(engine):
    """Return the outputs for `PROMPTS`, and each step's chunks as (start, end)."""
    steps, hits, schedule, admit = [], [], engine.scheduler.schedule, engine.scheduler.cache.admit

    def note_step():
        chunks = schedule()
        steps.append([(start, end) for _, start, end in chunks])
        return chunks

    def note_admission(request):
        if is_admitted := admit(request):
            hits.append(request.num_computed)
        return is_admitted

    engine.scheduler.schedule, engine.scheduler.cache.admit = note_step, note_admission
    engine.eos_token_ids = []
    outputs = engine.generate(PROMPTS, MAX_TOKENS)
    assert hits[:3] == [0, 0, 128], "the third prompt hits the first one's block"
    assert len(hits) > len(PROMPTS), "a request is preempted, and admitted again"
    assert len(engine.scheduler.cache.free) == STARVED["num_blocks"]
    return outputs, steps
