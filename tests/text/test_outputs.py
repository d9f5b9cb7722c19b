"""Text as it streams: whole characters, stop strings, and tokens cut at the right place."""

import random

import pytest

from nano_npu.request import Logprob, SamplingParams, Update
from nano_npu.text.outputs import Completion
from nano_npu.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


def stream(tokenizer, ids, run=1, reason="length", **params):
    """Feed `ids` in runs, as speculation delivers them. Returns the completion and the pieces of text."""
    completion = Completion(tokenizer, SamplingParams(max_tokens=None, logprobs=0, **params), [1])
    pieces = []
    for start in range(0, len(ids), run):
        tokens = ids[start : start + run]
        logprobs = [{token: Logprob(-1.0, 1)} for token in tokens]
        pieces.append(
            completion.feed(Update(0, tokens, logprobs, reason if start + run >= len(ids) else None))
        )
    assert "".join(pieces) == completion.text
    assert [next(iter(position)) for position in completion.logprobs] == completion.token_ids
    return completion, pieces


def test_characters_are_never_split(tokenizer):
    text = "昇腾 👩‍👩‍👧 naïve"
    completion, pieces = stream(tokenizer, tokenizer.encode(text))
    assert completion.text == text
    assert "" in pieces  # some tokens were parts of a character


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_decode_as_they_would_all_at_once(tokenizer, skip):
    rng = random.Random(0)
    for _ in range(100):
        ids = rng.choices(range(rng.choice([300, 49152])), k=20)  # the first 300 are special tokens and bytes
        completion, _ = stream(tokenizer, ids, rng.randint(1, 4), skip_special_tokens=skip)
        assert completion.text == tokenizer.backend.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_against_a_plain_search(tokenizer, include):
    rng = random.Random(0)
    reasons = set()
    for _ in range(300):
        text = "".join(rng.choices("ab 腾", k=24))
        stops = ["".join(rng.choices("ab 腾", k=rng.randint(2, 4))) for _ in range(2)]
        ids = tokenizer.encode(text)
        completion, _ = stream(
            tokenizer, ids, rng.randint(1, 4), stop=stops, include_stop_str_in_output=include
        )
        reasons.add(completion.finish_reason)

        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
        if end is None:
            assert (completion.text, completion.token_ids, completion.finish_reason) == (text, ids, "length")
            continue
        stop = max((stop for stop in stops if text[:end].endswith(stop)), key=len)
        assert completion.text == text[: end if include else end - len(stop)]
        assert (completion.finish_reason, completion.stop_reason) == ("stop", stop)
        count = next(count for count in range(len(ids) + 1) if stop in tokenizer.decode(ids[:count]))
        assert completion.token_ids == ids[:count]
    assert reasons == {"stop", "length"}


def test_only_the_start_of_a_stop_string_is_held_back(tokenizer):
    _, pieces = stream(tokenizer, tokenizer.encode("one two three two"), stop="two four")
    assert pieces == ["one", " ", "two three", " two"]


def test_stop_strings_wait_for_min_tokens(tokenizer):
    completion, _ = stream(tokenizer, tokenizer.encode("one two one two one"), stop="two", min_tokens=2)
    assert completion.text == "one two one "


@pytest.mark.parametrize(("include", "text"), [(False, "one"), (True, "one two")])
def test_a_stop_token_is_kept_but_not_shown(tokenizer, include, text):
    ids = tokenizer.encode("one two")
    completion, _ = stream(
        tokenizer, ids, 2, "stop", stop_token_ids=ids[1:], include_stop_str_in_output=include
    )
    assert (completion.text, completion.token_ids, completion.stop_reason) == (text, ids, ids[1])
