"""Structured output: a logits processor that bars every token that would break a request's grammar."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from nano_npu.device import Device
from nano_npu.logits.processors import LogitsProcessor
from nano_npu.model_config import ModelConfig
from nano_npu.request import SamplingParams
from nano_npu.text.schemas import translate
from nano_npu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The grammar has the last word. What an earlier processor barred (the EOS under `min_tokens`, say)
# gets this logit, and is sampled only if the grammar allows nothing else.
_LAST_RESORT = -1e9


class Vocabulary:
    """A tokenizer as llguidance wants it. Tokens mean to a grammar the bytes that they add to the text."""

    def __init__(self, config: ModelConfig) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.tokenizer = Tokenizer(config.folder)
        self.tokenizer.require("structured output")
        eos_token_ids = sorted(config.eos_token_ids)
        if not eos_token_ids:
            raise ValueError("structured output needs a token to end with; set eos_token_id in config.json")

        # TokenizerWrapper reads these four by name, and calls this object to encode text.
        self.eos_token_id = eos_token_ids[0]
        self.bos_token_id = None
        self.tokens = [self.tokenizer.token_bytes(token) for token in range(config.vocab_size)]
        self.special_token_ids = [*eos_token_ids, *self.tokenizer.special_ids]
        self.trie = LLTokenizer(TokenizerWrapper(self), eos_token=eos_token_ids)

    def __call__(self, text: str) -> list[int]:
        """The tokens for text that a grammar forces: the usual ones, if they spell exactly that."""
        token_ids = self.tokenizer.encode(text, add_special_tokens=False)
        spelling = b"".join(map(self.tokenizer.token_bytes, token_ids))
        if spelling == text.encode() and set(token_ids).isdisjoint(self.special_token_ids):
            return token_ids
        return self.trie.greedy_tokenize(text)


class Cursor:
    """One request's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self.matcher = matcher
        self.consumed: list[int] = []

    def mask_after(self, output: list[int]) -> bytes:
        """A bit for each token that may follow `output`."""
        self._move_to(output)
        mask = self.matcher.compute_bitmask()
        if self.matcher.is_error():
            problem = self.matcher.get_error().splitlines()[0]
            raise ValueError(f"simplify structured_outputs: {problem:.200}")
        return mask

    def _move_to(self, output: list[int]) -> None:
        """Take back the drafts that have been rejected since, and consume what is new."""
        num_kept = min(len(self.consumed), len(output))
        while self.consumed[:num_kept] != output[:num_kept]:
            num_kept -= 1
        if num_kept < len(self.consumed):
            self.matcher.rollback(len(self.consumed) - num_kept)
        # This stops at an illegal draft. The row before bars that draft, so this row will not be used.
        num_new = self.matcher.try_consume_tokens(output[num_kept:])
        self.consumed = output[: num_kept + num_new]


class Grammar(LogitsProcessor):
    """Enforces `structured_outputs`. llguidance makes the masks on the host, and the device applies them."""

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(config, device)
        self.compile = lru_cache(maxsize=64)(self._compile)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.config)

    @cached_property
    def byte_biases(self) -> Tensor:
        """[256, 8]: what each byte of a mask adds to its eight logits. Masks travel to the device as bits."""
        every_byte = np.arange(256, dtype=np.uint8)[:, None]
        bits = np.unpackbits(every_byte, axis=1, bitorder="little")
        return self.device.upload(np.where(bits, 0, -np.inf).astype(np.float32))

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return params.structured_outputs is not None

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> Cursor:
        matcher = self.compile(translate(params.structured_outputs))
        return Cursor(matcher.deep_copy())  # the cached one stays at the start, for the next request

    def apply(self, logits: Tensor, states: list[Cursor], outputs: list[list[int]]) -> Tensor:
        num_rows, vocab_size = logits.shape
        masks = bytearray()
        for cursor, output in zip(states, outputs, strict=True):
            masks += cursor.mask_after(output)
        mask_bytes = self.device.upload(np.frombuffer(masks, np.uint8)).int()
        biases = self.byte_biases.index_select(0, mask_bytes).view(num_rows, -1)
        biases = biases[:, :vocab_size]  # a mask is padded to whole words
        return logits.clamp_(min=_LAST_RESORT).add_(biases)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self.vocabulary.trie, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"cannot use structured_outputs: {matcher.get_error():.500}")
        return matcher


class PreparedGrammar(Grammar):
    """For a server: indexes the vocabulary at start-up, since that would halt every stream for seconds."""

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(config, device)
        with suppress(ValueError):  # the model cannot do structured output, and a request for it is told why
            self.vocabulary = Vocabulary(config)


def precompile(processors: Sequence[LogitsProcessor], params: SamplingParams) -> None:
    """Leave a request's grammar in the cache. llguidance frees the GIL, so steps go on in another thread."""
    for processor in processors:
        if isinstance(processor, Grammar) and processor.applies_to(params):
            with suppress(Exception):  # the request's first step raises it again, and fails it
                processor.join(params, [])
