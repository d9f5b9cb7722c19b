"""The results that `LLM` returns, and how the engine's updates become text: decoding and stop strings."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nano_npu.request import Logprob, Logprobs, SamplingParams, Update
from nano_npu.text.grammars import END_THINK, THINK
from nano_npu.text.tokenizer import Tokenizer


@dataclass
class CompletionOutput:
    """One of a prompt's `n` continuations."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None  # "stop", "length" or "error"
    stop_reason: int | str | None = None  # the stop string or stop token; None for the model's EOS
    error: str | None = None


@dataclass
class RequestOutput:
    """The result of one prompt."""

    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass(kw_only=True)
class ChatParams(SamplingParams):
    """The parameters of a chat's reply, with what its `Detokenizer` must know about the prompt's end."""

    begins_message: bool = True  # False if the reply continues the final message
    may_think: bool = False  # whether the reply may open with <think>; stop strings do not end reasoning
    thinking: bool = False  # whether the prompt ends inside <think>


class Completion:
    """Collects one choice's tokens, decodes them as they arrive, and detects stop strings.

    The engine sees no text. So if a stop string sets `finish_reason`, the caller must abort the request.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.params = params
        self.prompt_token_ids = prompt_token_ids
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: Exception | None = None
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[Logprobs | None] | None = None

        self._detokenizer = Detokenizer(tokenizer, params)
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return sum(logprobs[token_id].logprob for token_id, logprobs in pairs)

    def output(self, index: int) -> CompletionOutput:
        return CompletionOutput(
            index=index,
            text=self.text,
            token_ids=self.token_ids,
            cumulative_logprob=self.cumulative_logprob,
            logprobs=self.with_texts(self.logprobs),
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            error=str(self.error) if self.error else None,
        )

    def with_texts(self, positions: Any) -> Any:
        """Fill in each `decoded_token` of a list of log-probabilities, as `LLM` reports them."""
        if positions is None or not self.params.detokenize:
            return positions

        def with_text(token: int, entry: Logprob) -> Logprob:
            return entry._replace(decoded_token=self.tokenizer.token_bytes(token).decode(errors="replace"))

        return [row and {token: with_text(token, entry) for token, entry in row.items()} for row in positions]

    def feed(self, update: Update) -> str:
        """Add an update, and return the new text that is safe to show."""
        if self.finish_reason:
            return ""
        if not self.token_ids:  # the first update also reports on the prompt
            self.num_cached_tokens = update.num_cached_tokens
            self.prompt_logprobs = update.prompt_logprobs

        text = ""
        if self.params.detokenize:
            text = self._decode(update)
            self._pieces.append(text)
        else:
            self.token_ids += update.token_ids

        if self.logprobs is not None and update.logprobs:
            num_taken = len(self.token_ids) - len(self.logprobs)  # a stop string drops the tokens after it
            self.logprobs += update.logprobs[:num_taken]
        if update.finish_reason and not self.finish_reason:
            self.finish_reason = update.finish_reason
            self.error = update.error
            if update.finish_reason == "stop" and self.token_ids[-1] in (self.params.stop_token_ids or ()):
                self.stop_reason = self.token_ids[-1]
        return text

    def _decode(self, update: Update) -> str:
        """Decode an update's tokens one at a time, up to the first stop string."""
        num_shown = len(update.token_ids)
        if update.finish_reason == "stop" and not self.params.include_stop_str_in_output:
            num_shown -= 1  # the last token is the stop token

        text = ""
        for index, token_id in enumerate(update.token_ids):
            self.token_ids.append(token_id)
            if index < num_shown:
                may_stop = len(self.token_ids) > self.params.min_tokens
                text += self._detokenizer.add(token_id, may_stop)
            if self._detokenizer.matched_stop is not None:
                self.finish_reason = "stop"
                self.stop_reason = self._detokenizer.matched_stop
                return text
        if update.finish_reason:
            text += self._detokenizer.flush()
        return text


class Detokenizer:
    """Decodes one choice's tokens.

    It buffers what may be the start of a stop string, so its output is final.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.tokenizer = tokenizer
        self.stop_strings = params.stop_strings
        self.includes_stop = params.include_stop_str_in_output
        self.skipped_ids = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self.matched_stop: str | None = None  # once it is set, the text has ended
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # keeps an unfinished character
        self._held = ""  # text that may be the start of a stop string

        self._drops_space = False
        self._reply: str | None = None  # the text so far, if it may begin with reasoning
        if isinstance(params, ChatParams):
            self._drops_space = params.begins_message and tokenizer.drops_first_space
            if params.may_think:
                self._reply = THINK if params.thinking else ""

    def add(self, token_id: int, may_stop: bool) -> str:
        """Add a token, and return the new text that is safe to show."""
        if token_id in self.skipped_ids:
            return ""
        new_text = self._utf8.decode(self.tokenizer.token_bytes(token_id))
        if self._drops_space:
            new_text = new_text.removeprefix(" ")
            self._drops_space = False
        if not self.stop_strings:
            return new_text

        text = self._held + new_text
        answer_start = 0  # in `text`; negative if the answer began earlier
        if self._reply is not None:
            self._reply += new_text
            answer_start = len(text) - len(_answer_of(self._reply))

        matches = []
        for stop in self.stop_strings:
            earliest = max(0, len(self._held) - len(stop) + 1)  # a match must end in the new text
            if END_THINK not in stop:  # such a stop string is meant to end the reasoning
                earliest = max(earliest, answer_start)
            start = text.find(stop, earliest)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if may_stop and matches:
            # The match that ends first wins, so that the result does not depend on token boundaries.
            end, start, self.matched_stop = min(matches)
            return text[: end if self.includes_stop else start]

        num_safe = 0
        while not any(stop.startswith(text[num_safe:]) for stop in self.stop_strings):
            num_safe += 1
        self._held = text[num_safe:]
        return text[:num_safe]

    def flush(self) -> str:
        """Return the buffered text, when the output ends without a stop string."""
        return self._held + self._utf8.decode(b"", final=True)


def _answer_of(reply: str) -> str:
    """Return the part of an unfinished reply that is known to come after any reasoning."""
    text = reply.lstrip()
    if THINK.startswith(text[: len(THINK)]):
        return text.partition(END_THINK)[2].lstrip()
    return reply
