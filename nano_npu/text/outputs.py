"""From the engine's updates to text, and the results that `LLM` returns."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from nano_npu.request import Logprobs, SamplingParams, Update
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
    stop_reason: int | str | None = None  # the stop string or stop token; None for the model's own EOS
    error: str | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    finished: bool = True


class Completion:
    """Follows one choice: collects its tokens, decodes them as they come and watches for stop strings.

    The engine knows nothing of text, so if a stop string sets `finish_reason` the caller aborts the request.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.params = params
        self.prompt_token_ids = prompt_token_ids
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[Logprobs | None] | None = None

        self._stops = params.stop_strings
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # keeps an unfinished character
        self._held = ""  # text that may yet prove to be the start of a stop string
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(found[token].logprob for token, found in zip(self.token_ids, self.logprobs, strict=True))

    def output(self, index: int) -> CompletionOutput:
        ending = (self.finish_reason, self.stop_reason, self.error)
        return CompletionOutput(
            index, self.text, self.token_ids, self.cumulative_logprob, self.logprobs, *ending
        )

    def feed(self, update: Update) -> str:
        """Take in an update, and return the text that has become safe to show."""
        if self.finish_reason:
            return ""
        if not self.token_ids:
            self.num_cached_tokens, self.prompt_logprobs = update.num_cached_tokens, update.prompt_logprobs
        text = ""
        if self.params.detokenize:
            text = self._decode(update)
            self._pieces.append(text)
        else:
            self.token_ids += update.token_ids
        if self.logprobs is not None and update.logprobs:
            self.logprobs += update.logprobs[: len(self.token_ids) - len(self.logprobs)]
        if update.finish_reason and not self.finish_reason:
            self.finish_reason, self.error = update.finish_reason, update.error
            if update.finish_reason == "stop" and self.token_ids[-1] in (self.params.stop_token_ids or ()):
                self.stop_reason = self.token_ids[-1]
        return text

    def _decode(self, update: Update) -> str:
        hides_last = update.finish_reason == "stop" and not self.params.include_stop_str_in_output
        text = ""
        for count, token in enumerate(update.token_ids, 1):
            self.token_ids.append(token)
            if token not in self._skipped and not (hides_last and count == len(update.token_ids)):
                text += self._release(self._utf8.decode(self.tokenizer.token_bytes(token)))
                if self.finish_reason:
                    return text
        if update.finish_reason:
            text += self._held + self._utf8.decode(b"", final=True)
        return text

    def _release(self, new: str) -> str:
        """Add `new` to the held text, and give up what can be no part of a stop string."""
        if not self._stops:
            return new
        text = self._held + new
        if len(self.token_ids) > self.params.min_tokens:
            # Only a match that ends in the new text counts. The first to end wins, however tokens are cut.
            starts = {stop: text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops}
            if matches := [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]:
                end, start, self.stop_reason = min(matches)
                self.finish_reason = "stop"
                return text[: end if self.params.include_stop_str_in_output else start]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]
