"""Text as it streams: whole characters, stop strings, and tokens cut at the right place."""

import random

import pytest

from nano_npu.request import Logprob, SamplingParams, Update
from nano_npu.text.outputs import ChatParams, Completion
from nano_npu.text.tokenizer import Tokenizer
from tests.support.sentencepiece import write_sentencepiece


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


def stream(tokenizer, ids, run=1, reason="length", kind=SamplingParams, **params):
    """Feed `ids` in runs, as speculation delivers them. Returns the completion and the pieces of text."""
    completion = Completion(tokenizer, kind(max_tokens=None, logprobs=0, **params), [1])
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


@pytest.mark.parametrize(
    ("thinking", "stop", "kept", "rest"),
    [
        (True, "Q:", "A Q: is easy.</think>42 ", "Q: more"),
        (True, "\n", "One\ntwo\n</think>\n\n42", "\nmore"),
        (False, "\n", "\n<think>\nOne\n</think>\n\n42", "\nmore"),
        (False, "Q:", "42 <think> ", "Q: more"),
        (False, "<end>", "", "<end> more"),
        (True, "</think>", "So.", "</think>42"),
    ],
)
def test_a_stop_string_ends_a_chats_answer_and_not_its_reasoning(tokenizer, thinking, stop, kept, rest):
    ids = tokenizer.encode(kept + rest)
    completion, _ = stream(tokenizer, ids, kind=ChatParams, may_think=True, thinking=thinking, stop=stop)
    assert (completion.text, completion.stop_reason) == (kept, stop)


def test_only_a_new_message_drops_the_space_before_its_first_word(tokenizer, tmp_path):
    write_sentencepiece(tmp_path)
    pieces = Tokenizer(tmp_path)
    ids = pieces.encode("ab ab")
    assert stream(pieces, ids, kind=ChatParams)[0].text == pieces.backend.decode(ids) == "ab ab"
    assert stream(pieces, ids, kind=ChatParams, begins_message=False)[0].text == " ab ab"
    assert stream(pieces, ids)[0].text == " ab ab"
    assert stream(tokenizer, tokenizer.encode(" ab"), kind=ChatParams)[0].text == " ab"
