"""Stops special tokens typed by a user from acting like the template's own special tokens.

A template returns one string, in which the two kinds look the same. So typed tokens are masked before
rendering, and restored afterwards with their positions recorded. Only special tokens outside those positions
get their special ids.
"""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import tokenizers

from nano_npu.request import PromptTooLong
from nano_npu.text.tokenizer import Tokenizer

Span = tuple[int, int]  # a start and an end in a text

_TAG = re.compile(r"[<\[\uff5c].+[>\]\uff5c]")  # like </tool_response>, [INST], or text in full-width pipes


class SpecialTokens:
    """One tokenizer's special tokens. `encode` can treat some of them as plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        templates = "".join(tokenizer.templates.values())
        # Some tokenizers do not flag as special the tags around turns, reasoning and tool results.
        texts = [
            token.content
            for token in tokenizer.added.values()
            if token.special or (_TAG.fullmatch(token.content) and token.content in templates)
        ]
        self.pattern = re.compile(_any_of(texts) or "(?!)")  # "(?!)" matches nothing
        secret = secrets.token_hex(8)
        self._aliases = {text: f"<{secret}-{index}>" for index, text in enumerate(texts)}

    def encode(self, text: str, typed: Sequence[Span]) -> list[int]:
        """Return the ids of a rendered conversation, treating each span of `typed` as plain text."""
        pieces = []
        position = 0
        for start, end in typed:
            pieces += [self._with_aliases(text[position:start]), text[start:end]]
            position = end
        pieces.append(self._with_aliases(text[position:]))

        twin, real_ids = self._twin
        token_ids = self.tokenizer.encode_with(twin, "".join(pieces), add_special_tokens=False)
        return [real_ids.get(token_id, token_id) for token_id in token_ids]

    def _with_aliases(self, text: str) -> str:
        return self.pattern.sub(lambda match: self._aliases[match[0]], text)

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows the special tokens only by alias, and a map from its added ids to real ids.

        Encoding the text piece by piece would be simpler, but would change the tokens at the boundaries.
        """
        backend = self.tokenizer.require("text")
        twin = tokenizers.Tokenizer(backend.model)  # the vocabulary is shared, not copied
        if backend.normalizer is not None:
            twin.normalizer = backend.normalizer
        if backend.pre_tokenizer is not None:
            twin.pre_tokenizer = backend.pre_tokenizer

        added = {}
        for real_id, token in self.tokenizer.added.items():
            added[real_id] = tokenizers.AddedToken(
                self._aliases.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
        twin.add_tokens(list(added.values()))
        twin_ids = {token.content: twin_id for twin_id, token in twin.get_added_tokens_decoder().items()}
        return twin, {twin_ids[token.content]: real_id for real_id, token in added.items()}


class Masks:
    """Replaces one conversation's typed special tokens with digits, which no template filter changes."""

    def __init__(self, special_tokens: SpecialTokens, max_model_len: int) -> None:
        self.pattern = special_tokens.pattern
        self.max_model_len = max_model_len
        self._edge = str(secrets.randbits(64))  # on both sides of a token's index
        self._typed: list[str] = []
        self._aside_tags = (f"<tool_response>_{self._edge}_", f"_{self._edge}_</tool_response>")

    def hide(self, text: str, end_tags: Sequence[str]) -> str:
        """Mask the special tokens in `text`, and escape the `end_tags` that could close its wrapper.

        Some wrappers are plain text to the tokenizer, so only a change of the text can tell a typed tag from
        the template's. A backslash after the tag's first character does that, as JSON escapes a slash.
        """
        text = self.pattern.sub(self._mask, text)
        for tag in end_tags:
            text = text.replace(tag, tag[0] + "\\" + tag[1:])
        return text

    def hide_in_parts(self, texts: list[str], end_tags: Sequence[str]) -> list[str]:
        """Like `hide`, for parts that a template may trim and join. One token may span several parts."""
        texts = [self.hide(text, end_tags) for text in texts]
        for joined in ("".join(texts), "".join(map(str.strip, texts))):
            if self.hide(joined, end_tags) != joined:
                return [self.hide("".join(texts), end_tags)]
        return texts

    def as_aside(self, text: str) -> str:
        """Mark a user message's text as no new question. `restore` removes the marks.

        At a new question, templates drop the earlier reasoning, which would also cost the prefix cache. They
        make an exception for a user message that is wrapped in <tool_response>.
        """
        return text.join(self._aside_tags)

    def restore(self, rendered: str) -> tuple[str, list[Span]]:
        """Return the rendered text with the typed tokens restored, and their spans."""
        for tag in self._aside_tags:
            rendered = rendered.replace(tag, "")
        pieces = re.split(rf"{self._edge}(\d+?){self._edge}", rendered)  # text, index, text, ...
        spans = []
        position = 0
        for number in range(1, len(pieces), 2):
            pieces[number] = self._typed[int(pieces[number])]
            start = position + len(pieces[number - 1])
            position = start + len(pieces[number])
            spans.append((start, position))
        return "".join(pieces), spans

    def _mask(self, match: re.Match[str]) -> str:
        if len(self._typed) == self.max_model_len:  # each becomes at least one token
            raise PromptTooLong(f"more than {self.max_model_len} tokens", self.max_model_len)
        self._typed.append(match[0])
        return f"{self._edge}{len(self._typed) - 1}{self._edge}"


def _any_of(texts: list[str]) -> str:
    """Return a regex that matches the longest of `texts`. It is a trie, so many texts cost no more time."""
    branches = []
    for first, group in groupby(sorted(filter(None, texts)), key=lambda text: text[0]):
        branches.append(re.escape(first) + _any_of([text[1:] for text in group]))
    if not branches:
        return ""
    optional = "?" if "" in texts else ""
    return f"(?:{'|'.join(branches)}){optional}"
