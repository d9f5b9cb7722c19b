"""A reply's text as it arrives, for readers that are written as if the text were complete.

A reader is a generator: `yield` means "wait for more text", and `yield from` calls another reader. A reader
continues only when no further text could change its result, so it does not matter how the reply was split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_INSIDE_STRING = re.compile(r'(?:[^"\\]+|\\.)*', re.DOTALL)
_BETWEEN_BRACKETS_AND_STRINGS = re.compile(r"[\s\d,:.+\-Eaeflnrstu]*")  # the letters of true, false and null


@dataclass
class Source:
    """The text that has not been returned yet, and a reader's position in it."""

    text: str = ""
    position: int = 0
    has_ended: bool = False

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
        """Skip whitespace, and return whether the reply ends there."""
        yield from self.skip_space()
        return self.position == len(self.text)

    def peek(self, *tags: str) -> Reader[str | None]:
        """Return the tag that comes next after any whitespace, or None if it is not one of `tags`."""
        start = self.position
        tag = yield from self.accept(*tags)
        self.position = start
        return tag

    def accept(self, *tags: str) -> Reader[str | None]:
        """Like `peek`, but also move past the tag."""
        start = self.position
        yield from self.skip_space()
        while True:
            for tag in tags:
                if self.text.startswith(tag, self.position):
                    self.position += len(tag)
                    return tag
            if self.has_ended or not self._may_become(tags, self.position):
                self.position = start
                return None
            yield

    def expect(self, *tags: str) -> Reader[None]:
        if not (yield from self.accept(*tags)):
            raise ValueError(f"{tags[0]} is missing")

    def until(self, *tags: str) -> Reader[tuple[str, str | None]]:
        """Move up to the first of `tags`, or else to the end. Returns the text before it, and the tag."""
        start = self.position
        while not (tag := self._advance(tags)) and not self.has_ended:
            yield
        return self.text[start : self.position], tag

    def stream_until(self, sink: Callable[[str], None], *tags: str) -> Reader[str | None]:
        """Like `until`, but pass the text to `sink` as it arrives. Whitespace before a tag is not passed."""
        num_held = 0  # characters of buffered whitespace, which need not be scanned again
        while True:
            tag = self._advance(tags)
            end = self.position
            if tag or (tags and not self.has_ended):
                new_text = self.text[num_held:end].rstrip()
                end = num_held + len(new_text) if new_text else 0
            if end:
                text = self.text[:end]
                self.text = self.text[end:]
                self.position -= end
                sink(text)
            num_held = self.position
            if tag or self.has_ended:
                return tag
            yield

    def json(self) -> Reader[str]:
        """Return the text of a JSON object, array or string.

        Raises ValueError as soon as it cannot be one.
        """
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

    def _advance(self, tags: Sequence[str]) -> str | None:
        """Move up to the first tag. If there is none, stop where an incomplete tag might begin."""
        if tags and (match := _any_of(tags).search(self.text, self.position)):
            self.position = match.start()
            return match[0]
        longest = max(map(len, tags), default=0)
        self.position = max(self.position, len(self.text) - longest)
        while self.position < len(self.text):
            if not self.has_ended and self._may_become(tags, self.position):
                break
            self.position += 1
        return None

    def _may_become(self, tags: Sequence[str], position: int) -> bool:
        """Whether more text could turn the text from `position` into a tag."""
        num_left = len(self.text) - position
        return any(num_left < len(tag) and tag.startswith(self.text[position:]) for tag in tags)


@lru_cache
def _any_of(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tags)))
