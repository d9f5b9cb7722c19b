"""Structured output: a logits processor that masks every token that a request's grammar forbids."""

from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from nano_npu.device import Device
from nano_npu.logits import LogitsProcessor
from nano_npu.model_config import ModelConfig
from nano_npu.request import RequestError, SamplingParams
from nano_npu.text.grammars import check_can_constrain, is_tag, parser_limits, start_compiling, translate
from nano_npu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The grammar has priority. A token that an earlier processor masked (such as EOS under `min_tokens`) gets
# this logit, so it is sampled only if the grammar allows nothing else.
_LAST_RESORT = -1e9

_MAX_ROLLBACK = 16  # tokens; only draft tokens are rolled back, and a step has fewer than this


class Vocabulary:
    """Adapts a tokenizer to llguidance. The grammar sees each token as the bytes that it adds to the text."""

    def __init__(self, config: ModelConfig) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.tokenizer = Tokenizer(config.tokenizer_folder)
        check_can_constrain(self.tokenizer, config)
        eos_token_ids = sorted(config.eos_token_ids)

        # TokenizerWrapper reads these four by name, and calls this object to encode text.
        self.eos_token_id = eos_token_ids[0]
        self.bos_token_id = None
        self.tokens = [self.tokenizer.token_bytes(token) for token in range(config.vocab_size)]
        added = self.tokenizer.added
        special_ids = [token for token in self.tokenizer.special_ids if not is_tag(added[token].content)]
        self.special_token_ids = [*eos_token_ids, *special_ids]
        self.trie = LLTokenizer(TokenizerWrapper(self), eos_token=eos_token_ids)

    def __call__(self, text: str) -> list[int]:
        """Encode text that the grammar forces. Use the usual tokens if they decode to exactly that text."""
        token_ids = self.tokenizer.encode(text, add_special_tokens=False)
        spelling = b"".join(map(self.tokenizer.token_bytes, token_ids))
        if spelling == text.encode() and set(token_ids).isdisjoint(self.special_token_ids):
            return token_ids
        return self.trie.greedy_tokenize(text)


class Cursor:
    """One request's position in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self.matcher = matcher
        self.num_settled = 0  # consumed tokens that can no longer be rolled back
        self.recent: list[int] = []  # tokens consumed after those, which may still be rolled back

    def mask_after(self, output: list[int]) -> bytes:
        """Return a bit for each token of the vocabulary, set if the token may follow `output`."""
        self._move_to(output)
        mask = self.matcher.compute_bitmask()
        if self.matcher.is_error():
            problem = self.matcher.get_error().splitlines()[0]
            raise RequestError(
                f"the grammar cannot go on; simplify structured_outputs or the schema ({problem:.200})"
            )
        return mask

    def _move_to(self, output: list[int]) -> None:
        """Roll back the rejected draft tokens, and consume the new tokens."""
        wanted = output[self.num_settled :]
        num_kept = min(len(self.recent), len(wanted))
        while self.recent[:num_kept] != wanted[:num_kept]:
            num_kept -= 1
        if num_kept < len(self.recent):
            self.matcher.rollback(len(self.recent) - num_kept)
        # This stops at a forbidden draft token. The previous row masks that token, so this row is not used.
        num_consumed = num_kept + self.matcher.try_consume_tokens(wanted[num_kept:])

        num_settling = max(num_consumed - _MAX_ROLLBACK, 0)
        self.num_settled += num_settling
        self.recent = wanted[num_settling:num_consumed]


class Grammar(LogitsProcessor):
    """Enforces `structured_outputs`. llguidance makes the masks on the host, and the device applies them."""

    # Any other error, such as a signal handler's, may leave the cursors inconsistent. It stops the engine.
    request_errors = ValueError

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(config, device)
        # A compiled grammar stays in memory while `latest` or `kept` refers to it.
        self.compilations: WeakValueDictionary[str, Future[LLMatcher]] = WeakValueDictionary()
        self.latest: deque[Future[LLMatcher]] = deque(maxlen=64)
        self.kept: dict[int, list[Future[LLMatcher]]] = {}  # by request; see `grammars.prepare_grammar`

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.config)

    @cached_property
    def byte_biases(self) -> Tensor:
        """[256, 8]: the biases that each byte of a mask adds to its eight logits.

        Masks are uploaded as bits.
        """
        every_byte = np.arange(256, dtype=np.uint8)[:, None]
        bits = np.unpackbits(every_byte, axis=1, bitorder="little")
        return self.device.upload(np.where(bits, 0, -np.inf).astype(np.float32))

    @classmethod
    def applies_to(cls, params: SamplingParams) -> bool:
        return params.structured_outputs is not None

    def join(self, params: SamplingParams, prompt_token_ids: list[int]) -> Cursor:
        matcher = self.compile(translate(params.structured_outputs)).result()
        return Cursor(matcher.deep_copy())  # the cached matcher stays at the start, for the next request

    def apply(self, logits: Tensor, states: list[Cursor], outputs: list[list[int]]) -> Tensor:
        num_rows, vocab_size = logits.shape
        masks = bytearray()
        for cursor, output in zip(states, outputs, strict=True):
            masks += cursor.mask_after(output)
        mask_bytes = self.device.upload(np.frombuffer(masks, np.uint8)).int()
        biases = self.byte_biases.index_select(0, mask_bytes).view(num_rows, -1)
        biases = biases[:, :vocab_size]  # a mask is padded to whole words
        return logits.clamp_(min=_LAST_RESORT).add_(biases)

    def compile(self, grammar: str) -> Future["LLMatcher"]:
        """Return a grammar's cached compilation, or start one. A failed compilation is started again."""
        compilation = self.compilations.get(grammar)
        if compilation is None or (compilation.done() and compilation.exception()):
            compilation = self.compilations[grammar] = start_compiling(self._compile, grammar)
            self.latest.append(compilation)
        return compilation

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        lark = LLMatcher.grammar_from_lark(grammar)
        matcher = LLMatcher(self.vocabulary.trie, lark, log_level=0, limits=parser_limits())
        if matcher.is_error():
            raise ValueError(f"cannot use structured_outputs: {matcher.get_error():.500}")
        Cursor(matcher.deep_copy()).mask_after([])  # reject a grammar that allows no first token
        return matcher


class PreparedGrammar(Grammar):
    """A server's `Grammar`.

    It indexes the vocabulary at start-up, as that would stall streams for seconds.
    """

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(config, device)
        _ = config.eos_token_ids  # read on every rank now, since the model's folder may be moved later
        with suppress(ValueError):  # the model has no structured output; a request for it gets the error
            self.vocabulary = Vocabulary(config)
