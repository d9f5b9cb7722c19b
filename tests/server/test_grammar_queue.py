"""A request waits for its grammar outside the engine, and nothing else waits with it."""

import threading

import pytest

from nano_npu import LLM, SamplingParams
from nano_npu.text import grammar_processor
from nano_npu.text.grammar_processor import Grammar
from nano_npu.text.grammars import prepare_grammar, release_grammar, translate
from tests.support import inside, tiny
from tests.support.forking import forked_ranks  # noqa: F401
from tests.support.serving import wait_for

SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "num_blocks": 8, "enforce_eager": True}


def prepare(llm, number, *grammars):
    """Whether each rank has the grammar ready."""
    return inside.executor(llm).on_every_rank(prepare_grammar, number, *grammars)


def compile_on_every_rank(llm, number, grammar):
    prepare(llm, number, grammar)
    wait_for(lambda: all(prepare(llm, number)))


def generate(llm, **structured_outputs):
    params = SamplingParams(structured_outputs=structured_outputs)
    return llm.generate("a", params, use_tqdm=False)[0].outputs[0].text


def test_a_slow_grammar_holds_up_only_its_own_request(monkeypatch):
    may_finish = threading.Event()
    compile_grammar = Grammar._compile

    def slowly(self, grammar):
        if "slow" in grammar:
            may_finish.wait()
        return compile_grammar(self, grammar)

    monkeypatch.setattr(Grammar, "_compile", slowly)
    slow, dropped, quick = (translate({"choice": [word]}) for word in ("slow", "slower", "quick"))
    with LLM(tiny.build("llama"), **SMALL) as llm:
        executor = inside.executor(llm)
        assert prepare(llm, 0, slow) == prepare(llm, 2, dropped) == [False]
        executor.on_every_rank(release_grammar, 2)
        compile_on_every_rank(llm, 4, quick)
        assert generate(llm, choice=["quick"]) == "quick" and prepare(llm, 0) == [False]
        may_finish.set()
        wait_for(lambda: all(prepare(llm, 0)))

        processor = executor.processors[-1]
        processor.latest.clear()  # as after 64 other grammars
        assert processor.kept.keys() == {0, 4} and [processor.compile(quick)] == processor.kept[4]
        for number in (0, 4):
            executor.on_every_rank(release_grammar, number)
        assert not processor.kept
        wait_for(lambda: not processor.compilations)


@pytest.mark.parametrize("dp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_rank_compiles_between_steps(dp_size):
    with LLM(tiny.build("llama"), tp_size=2, dp_size=dp_size, **SMALL) as llm:
        compile_on_every_rank(llm, 7, 'start: "ab"')
        assert prepare(llm, 7) == [True, True]
        with pytest.raises(ValueError, match="missing"):
            compile_on_every_rank(llm, 8, "start: missing")
        assert generate(llm, grammar='start: "ab"') == "ab"


def fail_once_on_rank_1(worker, stage):
    """Make the next compilation fail: when its thread starts, or later on that thread."""
    if worker.rank != 1:
        return
    owner, name = {"start": (threading.Thread, "start"), "compile": (grammar_processor, "parser_limits")}[
        stage
    ]
    original = getattr(owner, name)

    def fail(*arguments):
        setattr(owner, name, original)
        raise RuntimeError("out of resources")

    setattr(owner, name, fail)


def test_a_failure_on_any_rank_is_reported_and_not_cached():
    with LLM(tiny.build("llama"), tp_size=2, **SMALL) as llm:
        for stage, error in [("start", RuntimeError), ("compile", ValueError)]:
            grammar = f'start: "{stage}"'
            inside.executor(llm).on_every_rank(fail_once_on_rank_1, stage)
            with pytest.raises(error, match="out of resources"):
                compile_on_every_rank(llm, 0, grammar)
            compile_on_every_rank(llm, 1, grammar)
            assert generate(llm, grammar=grammar) == stage
