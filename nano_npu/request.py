"""A request: its parameters and their validation, its progress, and what each step reports about it."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nano_npu.config import check_fields, check_number, flag, without_numpy


def as_token_ids(name: str, values: Any) -> list[int]:
    """Convert any sequence of integers, including numpy's, to a list of Python ints."""
    with suppress(TypeError):
        if not isinstance(values, str | bytes | dict):
            items = list(values)
            if bool not in set(map(type, items)):
                return list(map(operator.index, items))
    raise ValueError(f"{name} must be a list of integer token ids, not {values!r:.80}")


@dataclass(kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names and defaults are vLLM's."""

    n: int = flag(1, low=1)
    temperature: float = 1.0
    top_k: int = flag(0, low=-1)  # 0 and -1 keep every token
    top_p: float = flag(1.0, high=1)
    min_p: float = flag(0.0, high=1)
    seed: int | None = flag(None, low=-(2**63))
    presence_penalty: float = flag(0.0, low=-2, high=2)
    frequency_penalty: float = flag(0.0, low=-2, high=2)
    repetition_penalty: float = flag(1.0, low=0.001, high=1000)
    logit_bias: dict[int, float] | None = None
    structured_outputs: dict[str, Any] | None = None
    extra_args: dict[str, Any] | None = None  # for the user's own logits processors

    max_tokens: int | None = flag(16, low=1)  # None: up to max_model_len
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Iterable[int] | None = None

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        vars(self).update(without_numpy(vars(self)))
        if self.stop_token_ids is not None:
            self.stop_token_ids = as_token_ids("stop_token_ids", self.stop_token_ids)
        stop = self.stop_strings
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be a string or a list of strings, none empty, not {self.stop!r:.80}")
        check_fields(self)
        if self.top_p == 0:
            raise ValueError("top_p must be above 0; for the likeliest token alone, set temperature to 0")
        for bias in (self.logit_bias or {}).values():
            check_number("each value of logit_bias", bias, -100, 100)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}")
        if stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids without it")

    @property
    def stop_strings(self) -> Sequence[str]:
        if self.stop is None:
            return ()
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def stop_ids(self, eos_token_ids: frozenset[int]) -> frozenset[int]:
        """Return all the tokens that end the output, given the model's EOS tokens."""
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
    """The input of a request. Each image appears in it as a run of placeholder tokens."""

    token_ids: list[int]
    images: Sequence[Image] = ()
    # [L + 1, 3]: M-RoPE position minus cache position. The last row applies to every output token.
    rope_offsets: np.ndarray | None = None
    cache_salt: bytes = b""  # only prompts with the same salt share blocks of the prefix cache

    @cached_property
    def extreme_ids(self) -> tuple[int, int]:
        """The lowest and highest token id.

        A long prompt takes milliseconds to scan. The HTTP process does that, and the result is pickled with
        the prompt, so the decode loop does not scan it again.
        """
        return extreme_ids("the prompt", self.token_ids)


class PromptTooLong(ValueError):
    """The one error for a prompt that does not fit. Raise it as `PromptTooLong(size, max_model_len)`.

    `size` is text that says how long the prompt is. A custom `__init__` would break pickling.
    """

    def __str__(self) -> str:
        size, max_model_len = self.args
        return (
            f"the prompt is too long: it has {size}, but the maximum context length is {max_model_len} "
            f"tokens; shorten it, lower max_tokens, or raise max_model_len={max_model_len}"
        )


class RequestError(ValueError):
    """A failure during generation that the request itself caused, such as a grammar that allows no token."""


def check_length(prompt_len: int, max_model_len: int, output_len: int = 1) -> None:
    if prompt_len + output_len > max_model_len:
        raise PromptTooLong(f"{prompt_len} tokens and the output needs {output_len}", max_model_len)


def extreme_ids(name: str, values: Any) -> tuple[int, int]:
    ids = as_token_ids(name, values)
    return min(ids, default=0), max(ids, default=0)


def check_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise ValueError(
                f"token id {token} in {name} is out of range; the vocabulary is 0 to {vocab_size - 1}"
            )


def check_request(
    prompts: Sequence[Prompt], params: SamplingParams, vocab_size: int, max_model_len: int
) -> None:
    """Reject a request that this model cannot serve, before it can affect other requests."""
    params.__post_init__()  # its fields may have been assigned since it was made
    for prompt in prompts:
        if not prompt.token_ids:
            raise ValueError("the prompt is empty; give at least one token")
        check_length(len(prompt.token_ids), max_model_len)
        check_ids("the prompt", prompt.extreme_ids, vocab_size)
    for name in ("stop_token_ids", "logit_bias"):
        check_ids(name, extreme_ids(name, list(getattr(params, name) or ())), vocab_size)
    for name in ("logprobs", "prompt_logprobs"):
        check_number(name, getattr(params, name) or 0, 0, vocab_size, whole=True)


class Logprob(NamedTuple):
    """One token's log-probability at one position."""

    logprob: float
    rank: int  # 1 for the most likely token
    decoded_token: str | None = None  # the engine leaves it None; `LLM` fills it in unless `detokenize=False`


# One position: the most likely tokens in order, then the chosen token if it is not among them.
Logprobs = dict[int, Logprob]


@dataclass(slots=True)
class Update:
    """What one step added to one request. The last update has a `finish_reason`."""

    request_id: int
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # "stop", "length" or "error"
    error: Exception | None = None
    # Only the first update has these two.
    num_cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None


@dataclass(eq=False)
class Request:
    """One sequence. Each step moves `num_launched` towards `len(tokens)`.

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
    drafts: list[int] = field(default_factory=list)  # draft tokens: guesses at the next tokens
    drafts_are_filler: bool = False  # they only make a batch uniform, and statistics ignore them
    num_computed: int = 0
    num_launched: int = 0
    sample_index: int = 0  # where its next token is among the samples of the step in flight
    num_processed: int = 0  # the number of tokens that were sent to its logits processors
    finished: bool = False
    is_tainted: bool = False  # whether its blocks may hold a NaN
    num_cached_tokens: int | None = None  # the length of its prefix cache hit when it was first admitted
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])

    # The cache's bookkeeping.
    table_row: int = 0  # its row of the block table while it runs
    num_blocks: int = 0
    hashes: list[bytes] = field(default_factory=list)  # one per full block
    awaited_hash: bytes = b""  # while it waits: a block of its prompt that a running request is computing

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        self.prompt_len = len(self.tokens)
        params = self.params
        self.filter = (params.temperature, params.top_k, params.top_p, params.min_p)  # for the sampler

    @property
    def is_running(self) -> bool:
        return self.num_blocks > 0

    @property
    def is_in_flight(self) -> bool:
        return self.num_launched > self.num_computed

    @property
    def num_skippable(self) -> int:
        """The number of tokens that a prefix cache hit may cover.

        This excludes the last token, and any other token whose logits are needed.
        """
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_len:
            return len(self.prompt_logprobs) - 1
        return len(self.tokens) - 1

    def next_update(self) -> Update:
        """Return a new update with no tokens yet."""
        update = Update(self.id, [])
        if self.params.logprobs is not None:
            update.logprobs = []
        if len(self.tokens) == self.prompt_len:
            update.num_cached_tokens = self.num_cached_tokens or 0
            if self.params.prompt_logprobs is not None:
                update.prompt_logprobs = self.prompt_logprobs
        return update
