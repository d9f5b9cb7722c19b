"""Read a reply with a parser, however it is cut, and write one by a random walk through a grammar."""

import json
import random
from dataclasses import replace
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from nano_npu.text.grammars import parser_limits


def read(text, parser, every_cut=True):
    """(reasoning, content, calls), after checking that no way to cut the text changes them."""
    rng = random.Random(0)
    places = range(len(text) + 1)
    cuts = [[], places, *(sorted(rng.choices(places, k=8)) for _ in range(20 if every_cut else 2))]
    if every_cut:
        cuts += [[at] for at in places]
    results = []
    for cut in cuts:
        fresh = replace(parser)
        edges = [0, *cut]
        deltas = [fresh.feed(text[start:end]) for start, end in zip(edges, cut, strict=False)]
        deltas.append(fresh.feed(text[edges[-1] :], final=True))
        calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
        results.append(("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls))
        assert results[-1] == results[0], (text, cut)
    return results[0]


@cache
def byte_tokenizer():
    return LLTokenizer("byte")


def matcher_for(grammar):
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0, limits=parser_limits())
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(grammar, text):
    matcher = matcher_for(grammar)
    data = list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def random_sentence(matcher, rng, phrases, max_len=3000):
    """It tries `phrases` everywhere, to reach the marks and to hide them in values. None if too long."""
    matcher = matcher.deep_copy()
    data = []
    while len(data) < max_len:
        if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.2):
            return bytes(data).decode()
        phrase = list(rng.choice(phrases).encode())
        if matcher.validate_tokens(phrase) < len(phrase):
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), (bytes(data), matcher.get_error())
            allowed = [byte for byte in range(255) if mask[byte]]
            phrase = rng.sample([byte for byte in allowed if byte < 128] or allowed, k=min(len(allowed), 1))
        assert matcher.consume_tokens(phrase), (bytes(data), matcher.get_error())
        data += phrase
    return None
