"""From tokens to text as they come, holding back what may yet prove to be a stop string."""

import codecs
from typing import NamedTuple

from nano_npu.request import SamplingParams
from nano_npu.text.tokenizer import Tokenizer


class _Match(NamedTuple):
    """Where a stop string is in the text. Matches sort by their ends."""

    end: int
    start: int
    stop_string: str


class Detokenizer:
    """Decodes one choice's tokens. The text that it has returned is never taken back."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.tokenizer = tokenizer
        self.stop_strings = params.stop_strings
        self.includes_stop = params.include_stop_str_in_output
        self.skipped_ids = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self.matched_stop: str | None = None  # once it is set, the text has ended
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # keeps an unfinished character
        self._held = ""  # text that may be the start of a stop string

    def add(self, token_id: int, may_stop: bool) -> str:
        """Take in a token, and return the text that has become safe to show."""
        if token_id in self.skipped_ids:
            return ""
        text = self._held + self._utf8.decode(self.tokenizer.token_bytes(token_id))
        if not self.stop_strings:
            return text

        if may_stop and (match := self._first_match(text)):
            self.matched_stop = match.stop_string
            end = match.end if self.includes_stop else match.start
            return text[:end]

        num_safe = 0
        while not any(stop.startswith(text[num_safe:]) for stop in self.stop_strings):
            num_safe += 1
        self._held = text[num_safe:]
        return text[:num_safe]

    def flush(self) -> str:
        """What is still held back when the output ends without a stop string."""
        return self._held + self._utf8.decode(b"", final=True)

    def _first_match(self, text: str) -> _Match | None:
        """The stop string that ends first, so that the result does not depend on how tokens are cut."""
        matches = []
        for stop in self.stop_strings:
            earliest = max(0, len(self._held) - len(stop) + 1)  # it must end in the new text
            start = text.find(stop, earliest)
            if start >= 0:
                matches.append(_Match(start + len(stop), start, stop))
        return min(matches, default=None)
