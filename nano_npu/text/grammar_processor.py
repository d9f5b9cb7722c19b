"""Structured output: a logits processor that bars every token that would break a request's grammar."""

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
from nano_npu.text.grammars import check_can_constrain, is_mark, parser_limits, start_compiling, translate
from nano_npu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The grammar has the last word. What an earlier processor barred (the EOS under `min_tokens`, say)
# gets this logit, and is sampled only if the grammar allows nothing else.
_LAST_RESORT = -1e9

_MAX_ROLLBACK = 16  # tokens: only drafts are ever taken back, and a step has fewer than this


class Vocabulary:
    """A tokenizer as llguidance wants it. Tokens mean to a grammar the bytes that they add to the text."""

    def __init__(self, config: ModelConfig) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.tokenizer = Tokenizer(config.folder)
        check_can_constrain(self.tokenizer, config)
        eos_token_ids = sorted(config.eos_token_ids)

        # TokenizerWrapper reads these four by name, and calls this object to encode text.
        self.eos_token_id = eos_token_ids[0]
        self.bos_token_id = None
        self.tokens = [self.tokenizer.token_bytes(token) for token in range(config.vocab_size)]
        added = self.tokenizer.added
        special_ids = [token for token in self.tokenizer.special_ids if not is_mark(added[token].content)]
        self.special_token_ids = [*eos_token_ids, *special_ids]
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
        self.num_settled = 0  # tokens that have been consumed for good
        self.recent: list[int] = []  # those consumed since, which may yet be taken back

    def mask_after(self, output: list[int]) -> bytes:
        """A bit for each token that may follow `output`."""
        self._move_to(output)
        mask = self.matcher.compute_bitmask()
        if self.matcher.is_error():
            problem = self.matcher.get_error().splitlines()[0]
            raise RequestError(
                f"the grammar cannot go on; simplify structured_outputs or the schema ({problem:.200})"
            )
        return mask

    def _move_to(self, output: list[int]) -> None:
        """Take back the drafts that have been rejected since, and consume what is new."""
        wanted = output[self.num_settled :]
        num_kept = min(len(self.recent), len(wanted))
        while self.recent[:num_kept] != wanted[:num_kept]:
            num_kept -= 1
        if num_kept < len(self.recent):
            self.matcher.rollback(len(self.recent) - num_kept)
        # This stops at an illegal draft. The row before bars that draft, so this row will not be used.
        num_consumed = num_kept + self.matcher.try_consume_tokens(wanted[num_kept:])

        num_settling = max(num_consumed - _MAX_ROLLBACK, 0)
        self.num_settled += num_settling
        self.recent = wanted[num_settling:num_consumed]


class Grammar(LogitsProcessor):
    """Enforces `structured_outputs`. llguidance makes the masks on the host, and the device applies them."""

    # Any other error, such as a signal handler's, leaves the cursors half changed. It must stop the engine.
    request_errors = ValueError

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(config, device)
        # A compiled grammar stays in memory while it is among the latest, or a server's request keeps it.
        self.compilations: WeakValueDictionary[str, Future[LLMatcher]] = WeakValueDictionary()
        self.latest: deque[Future[LLMatcher]] = deque(maxlen=64)
        self.kept: dict[int, Future[LLMatcher]] = {}  # see `grammars.prepare_grammar`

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
        matcher = self.compile(translate(params.structured_outputs)).result()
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

    def compile(self, grammar: str) -> Future["LLMatcher"]:
        """Find a grammar's compilation, or start it. One that failed is started again."""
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
        Cursor(matcher.deep_copy()).mask_after([])  # one with no first token is refused now
        return matcher


class PreparedGrammar(Grammar):
    """For a server: indexes the vocabulary at start-up, since that would halt every stream for seconds."""

    def __init__(self, config: ModelConfig, device: Device) -> None:
        super().__init__(config, device)
        with suppress(ValueError):  # the model cannot do structured output, and a request for it is told why
            self.vocabulary = Vocabulary(config)
