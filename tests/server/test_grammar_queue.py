"""A request waits for its grammar outside the engine, and nothing waits with it."""

import threading

import pytest

from nano_npu import LLM, SamplingParams
from nano_npu.request import Prompt
from nano_npu.text.grammar_processor import Grammar
from tests.support import inside, tiny
from tests.support.forking import forked_ranks  # noqa: F401
from tests.support.serving import wait_for

SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "num_blocks": 8, "enforce_eager": True}


def add(first_id, word):
    params = SamplingParams(n=2, structured_outputs={"choice": [word]})
    return Add(first_id, [Prompt([1])], params)


def test_a_slow_grammar_holds_up_only_its_own_request(monkeypatch):
    may_finish = threading.Event()
    compile_grammar = Grammar._compile

    def slowly(self, grammar):
        if "slow" in grammar:
            may_finish.wait()
        return compile_grammar(self, grammar)

    monkeypatch.setattr(Grammar, "_compile", slowly)
    with LLM(tiny.build("llama"), **SMALL) as llm:
        queue = GrammarQueue(inside.executor(llm).order_grammars)
        slow, dropped, quick = add(0, "slow"), add(2, "slower"), add(4, "quick")
        for request in (slow, dropped, quick):
            queue.put(request)
        queue.abort([2, 3])
        assert wait_for(lambda: queue.take_compiled(set())) == [(quick, None)]
        may_finish.set()
        assert wait_for(lambda: queue.take_compiled({5})) == [(slow, None)]

        grammar = find_grammar(inside.executor(llm).processors)
        grammar.compile.cache_clear()  # as after 64 others
        assert (
            grammar.kept.keys() == {0, 4}
            and grammar.compile('start: CHOICE\nCHOICE: "quick"') is grammar.kept[4]
        )
        assert queue.take_compiled(set()) == [] and not grammar.kept


@pytest.mark.parametrize("dp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_rank_compiles_between_steps(dp_size):
    with LLM(tiny.build("llama"), tp_size=2, dp_size=dp_size, **SMALL) as llm:
        executor = inside.executor(llm)
        executor.order_grammars(GrammarOrder({7: 'start: "ab"', 8: "start: missing"}, [], []))
        check = GrammarOrder({}, [7, 8], [])
        wait_for(lambda: len(executor.order_grammars(check)) == 2)
        problems = executor.order_grammars(check)
        assert problems[7] is None and "missing" in problems[8]
        params = SamplingParams(structured_outputs={"grammar": 'start: "ab"'})
        assert llm.generate("a", params, use_tqdm=False)[0].outputs[0].text == "ab"
