"""The grammar's masks, without a model. test_sampler.py runs them in the engine."""

import json
import random
import re

import pytest
import tokenizers
import torch

from nano_npu.device import open_device
from nano_npu.model_config import ModelConfig
from nano_npu.request import SamplingParams
from nano_npu.text.grammar_processor import Grammar, PreparedGrammar
from nano_npu.text.grammars import to_grammar
from tests.support import tiny
from tests.support.sentencepiece import write_sentencepiece


def grammar_for(folder):
    return Grammar(ModelConfig(folder), open_device("cpu", "float32", "bfloat16", 0, 0))


@pytest.fixture(scope="module")
def grammar(smollm):
    return grammar_for(smollm)


def join(grammar, **structured_outputs):
    return grammar.join(SamplingParams(structured_outputs=structured_outputs), [1])


def allowed(grammar, states, outputs):
    logits = grammar.apply(torch.zeros(len(states), grammar.config.vocab_size), states, outputs)
    return [row.isfinite().nonzero().flatten().tolist() for row in logits]


def walk(grammar, rng, **structured_outputs):
    """The text of a random path through the masks."""
    state, output = join(grammar, **structured_outputs), []
    while (token := rng.choice(allowed(grammar, [state], [output])[0])) not in grammar.config.eos_token_ids:
        output.append(token)
    return b"".join(map(grammar.vocabulary.tokenizer.token_bytes, output)).decode()


def test_json_is_valid_and_compact(grammar):
    properties = {
        "n": {"type": "integer", "minimum": 3, "maximum": 40},
        "tags": {"type": "array", "items": {"enum": ["a", "昇", None]}, "minItems": 1, "maxItems": 3},
    }
    schema = {"properties": properties, "required": ["n", "tags"], "additionalProperties": False}
    schema |= {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    for seed in range(10):
        value = json.loads(text := walk(grammar, random.Random(seed), json=schema))
        assert text == json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        assert 3 <= value["n"] <= 40
        assert 1 <= len(value["tags"]) <= 3
        assert set(value["tags"]) <= {"a", "昇", None}


def test_regex(grammar):
    pattern = r"\d{2,4}/[a-cé]{1,3}( x)?"
    for seed in range(10):
        assert re.fullmatch(pattern, walk(grammar, random.Random(seed), regex=pattern))


@pytest.mark.parametrize(
    "text", ["ab", " ab a", 'say "x|y"\\\n', "<|im_end|>", "</s>", "\x7f", "cafe\u0301 👍", ""]
)
def test_a_choice_comes_out_to_the_letter(grammar, tmp_path, text):
    write_sentencepiece(tmp_path)
    tiny.write_json(tmp_path / "config.json", {"vocab_size": 270, "eos_token_id": 1})
    for each in (grammar, grammar_for(tmp_path)):
        assert walk(each, random.Random(0), choice=[text]) == text


def test_masks_hold_exactly_the_legal_tokens():
    grammar = grammar_for(tiny.build("llama"))
    state, ends = join(grammar, regex="a[bc]?"), [tiny.BOS, tiny.EOS]
    outputs = [[], [*b"a"], [*b"ab"], [*b"ab", tiny.EOS]]
    assert allowed(grammar, 4 * [state], outputs) == [[*b"a"], [*b"bc", *ends], ends, ends]
    # Neither special tokens nor the rows that belong to no token count as text.
    assert max(allowed(grammar, [join(grammar, regex="(?s:.)+")], [[]])[0]) < 256


def test_drafts_leave_no_trace(grammar):
    rng, pattern = random.Random(0), r"([a-z]{1,9}, |\d+; ){2,6}"
    for _ in range(5):
        state, output = join(grammar, regex=pattern), []

        def afresh(output):
            return allowed(grammar, [join(grammar, regex=pattern)], [output])[0]

        while not grammar.config.eos_token_ids.intersection(output):
            rows, masks = [output], [afresh(output)]
            for _ in range(rng.randint(0, 3)):
                rows.append([*rows[-1], rng.choice(masks[-1])])
                masks.append(afresh(rows[-1]))
            illegal = [[*rows[-1], 1], [*rows[-1], 1, masks[-1][0]]]
            assert allowed(grammar, [state] * (len(rows) + 2), rows + illegal)[:-2] == masks
            accepted = rng.randrange(len(rows))
            output = [*rows[accepted], rng.choice(masks[accepted])]


def test_a_cursor_keeps_only_what_can_be_taken_back():
    grammar = grammar_for(tiny.build("llama"))
    state = join(grammar, regex="(ab)*")
    output = [*b"ab"] * 500
    assert allowed(grammar, [state], [[*output, *b"ababababababab", ord("a")]]) == [[*b"b"]]
    assert len(state.recent) == 16
    assert allowed(grammar, [state], [output]) == [[*b"a", tiny.BOS, tiny.EOS]]


def test_a_mark_is_text_even_if_the_tokenizer_calls_it_special(tmp_path):
    folder = tiny.copy(tiny.build("llama"), tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["</think>"])
    backend.save(str(folder / "tokenizer.json"))
    grammar = grammar_for(folder)
    state = join(grammar, regex="a", after_thought=True)
    assert allowed(grammar, [state], [[backend.token_to_id("</think>")]]) == [[*b"\n a"]]


def test_a_grammar_that_breaks_down_says_so(grammar):
    state = join(grammar, regex="a+")
    state.matcher.consume_token(1)
    with pytest.raises(ValueError, match="simplify structured_outputs"):
        allowed(grammar, [state], [[]])
    assert allowed(grammar, [join(grammar, regex="a+")], [[]]) != [[]]


def test_a_model_without_a_tokenizer_still_serves(tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config("llama"))
    grammar = PreparedGrammar(ModelConfig(tmp_path), open_device("cpu", "float32", "bfloat16", 0, 0))
    with pytest.raises(ValueError, match="needs a tokenizer"):
        join(grammar, regex="a")


@pytest.mark.parametrize(
    ("structured_outputs", "message"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"json_object": False}, "must be true"),
        ({"choice": []}, "one or more strings"),
        ({"regex": 5}, "must be a string"),
        ({"regex": "(a"}, "cannot use"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": r"(a)\1"}, "cannot use"),
        ({"regex": "\ud800"}, "cannot use"),
        ({"grammar": "start: missing"}, "cannot use"),
        ({"json": "{"}, "cannot use"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/$defs/missing"}}, "cannot use"),
    ],
)
def test_bad_grammars(structured_outputs, message):
    with pytest.raises(ValueError, match=message):
        to_grammar(structured_outputs)
