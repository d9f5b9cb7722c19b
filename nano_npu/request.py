"""A request: what it asks for, how far it has come, and what each step reports about it."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nano_npu.config import check_choice, check_number, check_optional_count, without_numpy


def as_token_ids(name: str, values: Any) -> list[int]:
    """Any sequence of integers, numpy's included, as a list of Python's."""
    with suppress(TypeError):
        if not isinstance(values, str | bytes | dict):
            items = list(values)
            if bool not in set(map(type, items)):
                return list(map(operator.index, items))
    raise ValueError(f"{name} must be a list of integer token ids, not {values!r:.80}")


@dataclass(kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names and defaults are vLLM's."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    structured_outputs: dict[str, Any] | None = None
    extra_args: dict[str, Any] | None = None  # for the user's own logits processors

    max_tokens: int | None = 16  # None: up to max_model_len
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        vars(self).update(without_numpy(vars(self)))
        self._check_sampling()
        self._check_ending()
        self._check_output()

    def _check_sampling(self) -> None:
        check_number("n", self.n, 1, whole=True)
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, -1, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:
            raise ValueError("top_p must be above 0; for the likeliest token alone, set temperature to 0")
        check_number("min_p", self.min_p, 0, 1)
        check_optional_count("seed", self.seed, -(2**63))
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        for name in ("logit_bias", "structured_outputs", "extra_args"):
            if not isinstance(getattr(self, name), dict | None):
                raise ValueError(f"{name} must be a dict, not {getattr(self, name)!r:.80}")
        for bias in (self.logit_bias or {}).values():
            check_number("each value of logit_bias", bias, -100, 100)

    def _check_ending(self) -> None:
        check_optional_count("max_tokens", self.max_tokens, 1)
        check_number("min_tokens", self.min_tokens, 0, whole=True)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}")
        check_choice("ignore_eos", self.ignore_eos, (True, False))
        if self.stop_token_ids is not None:
            self.stop_token_ids = as_token_ids("stop_token_ids", self.stop_token_ids)
        stop = self.stop_strings
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be a string or a list of strings, none empty, not {self.stop!r:.80}")

    def _check_output(self) -> None:
        check_optional_count("logprobs", self.logprobs, 0)
        check_optional_count("prompt_logprobs", self.prompt_logprobs, 0)
        for name in ("detokenize", "skip_special_tokens", "include_stop_str_in_output"):
            check_choice(name, getattr(self, name), (True, False))
        if self.stop_strings and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids without it")

    @property
    def stop_strings(self) -> Sequence[str]:
        if self.stop is None:
            return ()
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def stop_ids(self, eos_token_ids: frozenset[int]) -> frozenset[int]:
        """All the tokens that end the output, given the model's own."""
        asked = frozenset(self.stop_token_ids or ())
        return asked if self.ignore_eos else asked | eos_token_ids


@dataclass(frozen=True)
class Image:
    """One image of a prompt, ready for the vision tower."""

    start: int  # the position of its first placeholder token
    num_tokens: int
    digest: bytes  # of the pixels and the grid
    grid: tuple[int, int]  # patches down and across
    pixels: np.ndarray  # uint8 [patches, channels, pixels of a patch], so that it is cheap to queue and send
    levels: np.ndarray  # float32 [channels, 256]: the normalised value of each byte


@dataclass(frozen=True)
class Prompt:
    """What a request continues. An image stands in it as a run of placeholder tokens."""

    token_ids: list[int]
    images: Sequence[Image] = ()
    # [L + 1, 3]: M-RoPE position minus cache position. The last row holds for every output token.
    rope_offsets: np.ndarray | None = None


def check_request(
    prompts: Sequence[Prompt], params: SamplingParams, vocab_size: int, max_model_len: int
) -> None:
    """Refuse a request that this model cannot serve, before it can disturb the others."""

    def check_ids(name: str, values: Iterable[Any]) -> None:
        ids = as_token_ids(name, values)
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < vocab_size:
                raise ValueError(
                    f"token id {token} in {name} is out of range; the vocabulary is 0 to {vocab_size - 1}"
                )

    params.__post_init__()  # its fields may have been assigned since
    for prompt in prompts:
        if not prompt.token_ids:
            raise ValueError("the prompt is empty; give at least one token")
        if len(prompt.token_ids) >= max_model_len:
            raise ValueError(
                f"the prompt is too long: its {len(prompt.token_ids)} tokens leave no room for output within "
                f"max_model_len={max_model_len}; shorten it or raise max_model_len"
            )
        check_ids("the prompt", prompt.token_ids)
    check_ids("stop_token_ids", params.stop_token_ids or ())
    check_ids("logit_bias", list(params.logit_bias or ()))
    for name in ("logprobs", "prompt_logprobs"):
        check_number(name, getattr(params, name) or 0, 0, vocab_size, whole=True)


class Logprob(NamedTuple):
    """One token's log-probability at one position."""

    logprob: float
    rank: int  # 1 for the likeliest token


# One position: the likeliest tokens in order, then the chosen token if it is not among them.
Logprobs = dict[int, Logprob]


@dataclass(slots=True)
class Update:
    """What one step added to one request. The last one has a `finish_reason`."""

    request_id: int
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # "stop", "length" or "error"
    error: str | None = None
    # The first update alone has these two.
    num_cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None


@dataclass(eq=False)
class Request:
    """One sequence. A step closes some of the gap between `num_launched` and `len(tokens)`.

    |------- in the cache -------|--- in the step in flight ---|--- still to do ---|
    0                       num_computed                  num_launched        len(tokens)

    When `num_launched` reaches `len(tokens)`, the next token is being sampled on the device. Overlap then
    launches that token too, so `num_launched` is one past `len(tokens)` until the sample is committed.
    """

    id: int
    prompt: Prompt
    params: SamplingParams
    choice: int  # which of the prompt's `n` continuations this is
    max_len: int  # the length at which it ends
    stop_ids: frozenset[int]
    processors: tuple[int, ...] = ()  # the logits processors that apply, by index

    tokens: list[int] = field(init=False)  # the prompt and the committed output
    drafts: list[int] = field(default_factory=list)  # guesses at what follows
    drafts_are_filler: bool = False  # they only make a batch uniform, and count in no statistics
    num_computed: int = 0
    num_launched: int = 0
    sample_index: int = 0  # where its next token is among the samples of the step in flight
    num_processed: int = 0  # the tokens that its logits processors have been told of
    finished: bool = False
    is_tainted: bool = False  # whether its blocks may hold a NaN
    num_cached_tokens: int | None = None  # the prefix hit when it was first admitted
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])

    # The cache's bookkeeping.
    table_row: int = 0  # its row of the block table while it runs
    num_blocks: int = 0
    hashes: list[bytes] = field(default_factory=list)  # one per full block

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        self.prompt_len = len(self.tokens)

    @property
    def is_running(self) -> bool:
        return self.num_blocks > 0

    @property
    def is_in_flight(self) -> bool:
        return self.num_launched > self.num_computed

    @property
    def final_token_is_in_flight(self) -> bool:
        """Whether a launched step will bring it to `max_len`."""
        return self.num_launched + 1 >= self.max_len

    @property
    def num_skippable(self) -> int:
        """The tokens that a prefix hit may cover: not the last, nor any other whose logits are wanted."""
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_len:
            return len(self.prompt_logprobs) - 1
        return len(self.tokens) - 1

    def seed_at(self, position: int) -> int:
        """A sample depends on the seed and its position alone, so batching and preemption cannot move it."""
        assert self.params.seed is not None
        high, low = divmod(self.params.seed % 2**64, 2**32)  # a tuple's hash would confuse larger integers
        return hash((high, low, self.choice, position)) % 2**63

    def next_update(self) -> Update:
        """An update with no tokens yet."""
        update = Update(self.id, token_ids=[])
        if self.params.logprobs is not None:
            update.logprobs = []
        if len(self.tokens) == self.prompt_len:
            update.num_cached_tokens = self.num_cached_tokens or 0
            if self.params.prompt_logprobs is not None:
                update.prompt_logprobs = self.prompt_logprobs
        return update

    def append(self, token: int) -> str | None:
        """Add an output token. Returns the finish reason, if that ends the request."""
        self.tokens.append(token)
        if token in self.stop_ids:
            return "stop"
        if len(self.tokens) == self.max_len:
            return "length"
        return None
