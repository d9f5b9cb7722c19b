"""Keeps the special tokens that a user types from acting as the template's own.

A template gives one string, in which the two look alike. So typed ones are masked before it runs, and
put back afterwards with their places noted. Only the special tokens outside those places get their ids.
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

_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")  # as in <|user|>, with ASCII or full-width bars


class SpecialTokens:
    """One tokenizer's special tokens, and encoding that reads some of them as plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        templates = "".join(tokenizer.templates.values())
        # Some tokenizers do not flag the tokens that open their turns as special.
        texts = [
            token.content
            for token in tokenizer.added.values()
            if token.special or (_BARRED.fullmatch(token.content) and token.content in templates)
        ]
        self.pattern = re.compile(_any_of(texts) or "(?!)")  # the second matches nothing
        secret = secrets.token_hex(8)
        self._aliases = {text: f"<{secret}-{index}>" for index, text in enumerate(texts)}

    def encode(self, text: str, typed: Sequence[Span]) -> list[int]:
        """The ids of a rendered conversation, with plain text at each span of `typed`."""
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
        """A tokenizer that knows the special tokens only by alias, and the real id of each that it adds.

        Encoding the text piece by piece would be simpler, but would change the tokens at the cuts.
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
    """Stands in for one conversation's typed tokens with digits, which no filter of a template changes."""

    def __init__(self, special_tokens: SpecialTokens, max_model_len: int) -> None:
        self.pattern = special_tokens.pattern
        self.max_model_len = max_model_len
        self._edge = str(secrets.randbits(64))  # on both sides of a token's index
        self._typed: list[str] = []

    def hide(self, text: str) -> str:
        return self.pattern.sub(self._mask, text)

    def hide_in_parts(self, texts: list[str]) -> list[str]:
        """For texts that a template may trim and join, so that a token could be cut across them."""
        texts = [self.hide(text) for text in texts]
        if self.pattern.search("".join(texts)) or self.pattern.search("".join(map(str.strip, texts))):
            return [self.hide("".join(texts))]
        return texts

    def restore(self, rendered: str) -> tuple[str, list[Span]]:
        """The text as the template would have written it, and where the typed tokens are."""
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
        if len(self._typed) == self.max_model_len:  # each will be a token at least
            raise PromptTooLong(f"more than {self.max_model_len} tokens", self.max_model_len)
        self._typed.append(match[0])
        return f"{self._edge}{len(self._typed) - 1}{self._edge}"


def _any_of(texts: list[str]) -> str:
    """A pattern for the longest of `texts`. As a trie, it costs the same for a thousand as for ten."""
    branches = []
    for first, group in groupby(sorted(filter(None, texts)), key=lambda text: text[0]):
        branches.append(re.escape(first) + _any_of([text[1:] for text in group]))
    if not branches:
        return ""
    optional = "?" if "" in texts else ""
    return f"(?:{'|'.join(branches)}){optional}"
