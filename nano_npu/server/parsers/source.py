"""A reply's text as it arrives, for readers that are written as if it were all there.

A reader is a generator: `yield` means "wait for more text", and `yield from` calls another reader. A reader
goes on only when no further text could change its result, so how the reply was cut up never matters.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_INSIDE_STRING = re.compile(r'(?:[^"\\]+|\\.)*', re.DOTALL)
_BETWEEN_BRACKETS_AND_STRINGS = re.compile(r"[\s\d,:.+\-Eaeflnrstu]*")  # the letters of true, false and null


class Source:
    """The text that has not been given out yet, and a reader's position in it."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False

    def take(self) -> str:
        """Remove the text before the position, and return it."""
        taken = self.text[: self.position]
        self.text = self.text[self.position :]
        self.position = 0
        return taken

    def skip_space(self) -> Reader[None]:
        while not self._skip(_SPACE) and not self.has_ended:
            yield

    def at_end(self) -> Reader[bool]:
        """Skip whitespace, and say whether that was all."""
        yield from self.skip_space()
        return self.position == len(self.text)

    def peek(self, *marks: str) -> Reader[str | None]:
        """Which of `marks` comes next, after any whitespace."""
        start = self.position
        mark = yield from self.accept(*marks)
        self.position = start
        return mark

    def accept(self, *marks: str) -> Reader[str | None]:
        """The same, but it moves past the mark, if there is one."""
        start = self.position
        yield from self.skip_space()
        while True:
            for mark in marks:
                if self.text.startswith(mark, self.position):
                    self.position += len(mark)
                    return mark
            if self.has_ended or not self._may_become(marks, self.position):
                self.position = start
                return None
            yield

    def expect(self, *marks: str) -> Reader[None]:
        if not (yield from self.accept(*marks)):
            raise ValueError(f"{marks[0]} is missing")

    def until(self, *marks: str) -> Reader[tuple[str, str | None]]:
        """Move up to the first of `marks`, or else to the end. Returns the text before it, and the mark."""
        start = self.position
        while not (mark := self._advance(marks)) and not self.has_ended:
            yield
        return self.text[start : self.position], mark

    def pour(self, sink: Callable[[str], None], *marks: str) -> Reader[str | None]:
        """The same, but it gives out the text as it comes, apart from whitespace that may touch a mark."""
        num_held = 0  # characters of whitespace, which need no second look
        while True:
            mark = self._advance(marks)
            end = self.position
            if mark or (marks and not self.has_ended):
                new_text = self.text[num_held:end].rstrip()
                end = num_held + len(new_text) if new_text else 0
            if end:
                text = self.text[:end]
                self.text = self.text[end:]
                self.position -= end
                sink(text)
            num_held = self.position
            if mark or self.has_ended:
                return mark
            yield

    def json(self) -> Reader[str]:
        """The text of a JSON object, array or string. It stops at the first sign that this is none."""
        yield from self.skip_space()
        start = self.position
        depth = 0
        while True:
            while depth and not self._skip(_BETWEEN_BRACKETS_AND_STRINGS):
                yield from self._wait()
            character = self.text[self.position : self.position + 1]
            if character in ("{", "["):
                depth += 1
            elif character in ("}", "]") and depth:
                depth -= 1
            elif character == '"':
                yield from self._to_closing_quote()
            else:
                raise ValueError("not JSON")
            self.position += 1
            if depth == 0:
                return self.text[start : self.position]

    def _to_closing_quote(self) -> Reader[None]:
        self.position += 1
        while not self._skip(_INSIDE_STRING) or self.text[self.position] != '"':
            yield from self._wait()

    def _wait(self) -> Reader[None]:
        if self.has_ended:
            raise ValueError("the reply was cut short")
        yield

    def _skip(self, pattern: re.Pattern[str]) -> bool:
        """Move past a pattern that may match nothing. Returns whether any text follows."""
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return self.position < len(self.text)

    def _advance(self, marks: Sequence[str]) -> str | None:
        """Move up to the first mark, or else as far as no mark can begin."""
        if marks and (match := _any_of(marks).search(self.text, self.position)):
            self.position = match.start()
            return match[0]
        longest = max(map(len, marks), default=0)
        self.position = max(self.position, len(self.text) - longest)
        while self.position < len(self.text):
            if not self.has_ended and self._may_become(marks, self.position):
                break
            self.position += 1
        return None

    def _may_become(self, marks: Sequence[str], position: int) -> bool:
        """Whether more text could turn the text from `position` into a mark."""
        num_left = len(self.text) - position
        return any(num_left < len(mark) and mark.startswith(self.text[position:]) for mark in marks)


@lru_cache
def _any_of(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, marks)))
