"""The engine's options. Each is a keyword of `LLM` and, with dashes, a flag."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

GRAPH_MODES = ("none", "piecewise", "full", "full_decode_only", "full_and_piecewise")
MAX_DRAFTS = 15  # with the token before them, the 16 queries that Ascend's decode kernels take


@dataclass(frozen=True)
class SpeculativeConfig:
    """Where drafts come from, and how many a step verifies."""

    method: str = ""
    num_speculative_tokens: int = 3
    model: str | None = None  # an EAGLE3 head's folder or hub name
    prompt_lookup_min: int = 2  # the shortest and longest n-gram to look up
    prompt_lookup_max: int = 4

    def __post_init__(self) -> None:
        check_choice("speculative_config's method", self.method, ("ngram", "eagle3", "mtp"))
        check_number("num_speculative_tokens", self.num_speculative_tokens, 1, MAX_DRAFTS, whole=True)
        check_number("prompt_lookup_min", self.prompt_lookup_min, 1, whole=True)
        check_number("prompt_lookup_max", self.prompt_lookup_max, 1, whole=True)
        if self.prompt_lookup_max < self.prompt_lookup_min:
            raise ValueError(
                f"prompt_lookup_max is below prompt_lookup_min={self.prompt_lookup_min}; lower that too"
            )
        if self.method == "eagle3" and not self.model:
            raise ValueError("speculative_config needs a 'model': the EAGLE3 head's folder or hub name")
        if self.method != "eagle3" and self.model:
            raise ValueError(f"the {self.method} method takes no 'model'; remove it from speculative_config")


def flag(default: Any, help: str, choices: Sequence[Any] = ()) -> Any:
    """An option, with what `--help` says of it."""
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class EngineConfig:
    """What the user asked for. `None` leaves the choice to the device, the model or the memory."""

    model: str = field(metadata={"help": "a model's folder or hub name", "choices": ()})
    revision: str | None = flag(None, "a branch, tag or commit of a model on a hub")
    hf_overrides: dict[str, Any] | None = flag(None, "changes to config.json")  # noqa: RUF009
    device: str = flag("auto", "auto, npu, cpu, a registered name, or module:Class")
    dtype: str = flag("auto", "float32 is for the CPU only", ("auto", "bfloat16", "float16", "float32"))
    load_format: str = flag("auto", "dummy makes random weights from config.json", ("auto", "dummy"))
    quantization: str | None = flag(
        None, "detected; w8a8 and w8a16 quantise float weights at load", (None, "modelslim", "w8a8", "w8a16")
    )
    fallback_ops: Sequence[str] = flag((), "operators to run as their definitions in plain torch")

    max_model_len: int | None = flag(None, "tokens in a prompt and its output; default: what fits")
    max_num_seqs: int | None = flag(None, "requests that run at once, over all attention groups")
    max_num_batched_tokens: int | None = flag(None, "tokens in one step of one attention group")
    max_image_tokens: int = flag(4096, "tokens that one image may take; larger images are scaled down")
    escape_special_tokens: bool = flag(
        True, "read special tokens in user and tool messages as plain text", (True, False)
    )
    block_size: int = flag(128, "tokens in a cache block")
    num_blocks: int | None = flag(None, "usable cache blocks of one attention group; default: what fits")
    mamba_ssm_dtype: str = flag(
        "auto", "of recurrent state; auto is float32 if the kernel takes it", ("auto", "float32", "bfloat16")
    )
    gpu_memory_utilization: float = flag(0.9, "the share of the device's memory to fill")
    weights_and_cache_share: float | None = flag(None, "the share that weights and cache may take together")
    enable_prefix_caching: bool = flag(True, "reuse the cache of earlier requests", (True, False))
    overlap: bool = flag(True, "plan each step while the one before it runs", (True, False))

    graph_mode: str = flag("full_decode_only", "which batches replay a graph", GRAPH_MODES)
    graph_bs_decode: Sequence[int] | None = flag(None, "sizes of the decode graphs, in requests")
    graph_bs_prefill: Sequence[int] | None = flag(None, "sizes of the other graphs, in tokens")

    tp_size: int = flag(1, "all the devices of the engine")
    dp_size: int = flag(1, "attention groups among those devices")
    first_device: int = flag(0, "how many of a node's visible devices to skip")
    enable_expert_parallel: bool = flag(False, "give each device whole experts", (True, False))
    moe_dispatch: str = flag(
        "auto", "how tokens reach whole experts", ("auto", "all_gather", "all_to_all", "mc2")
    )

    speculative_config: SpeculativeConfig | None = flag(None, 'as {"method": "ngram"}')  # noqa: RUF009
    logits_processors: Sequence[type | str] = flag((), "LogitsProcessor classes, or module:Class")
    seed: int | None = flag(None, "seeds the samples of requests that bring no seed")
    step_timeout: float = flag(600.0, "seconds after which a step counts as hung")
    trace: bool = flag(False, "log a line for each step", (True, False))

    @property
    def attn_tp_size(self) -> int:
        """The ranks of one attention group."""
        return self.tp_size // self.dp_size

    @property
    def expert_parallel(self) -> bool:
        return self.enable_expert_parallel or self.dp_size > 1

    @property
    def num_drafts(self) -> int:
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0

    @property
    def has_draft_head(self) -> bool:
        """Whether drafts come from a model, which has a cache of its own."""
        return self.speculative_config is not None and self.speculative_config.method != "ngram"

    @classmethod
    def from_options(cls, model: Any, **options: Any) -> "EngineConfig":
        """Take options by our own names, with `speculative_config` perhaps as a dict."""
        if isinstance(speculative := options.get("speculative_config"), dict):
            _check_names(speculative, SpeculativeConfig, "speculative_config key")
            options["speculative_config"] = SpeculativeConfig(**without_numpy(speculative))
        if options.get("logits_processors") is None:
            options["logits_processors"] = ()
        _check_names(options, cls, "option")
        return cls(str(model), **without_numpy(options))

    def __post_init__(self) -> None:
        for option in fields(self):
            if choices := option.metadata["choices"]:
                check_choice(option.name, getattr(self, option.name), choices)
        self._check_numbers()
        self._check_types()
        if self.tp_size % self.dp_size:
            raise ValueError(
                f"dp_size={self.dp_size} must divide tp_size={self.tp_size}, which counts all the devices"
            )

    def _check_numbers(self) -> None:
        for name in ("block_size", "max_image_tokens", "tp_size", "dp_size"):
            check_number(name, getattr(self, name), 1, whole=True)
        check_number("first_device", self.first_device, 0, whole=True)
        check_optional_count("max_model_len", self.max_model_len, 2)
        check_optional_count("max_num_seqs", self.max_num_seqs, self.dp_size)
        check_optional_count("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_optional_count("num_blocks", self.num_blocks, 1)
        check_optional_count("seed", self.seed, 0)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0.001, 1)
        if self.weights_and_cache_share is not None:
            check_number("weights_and_cache_share", self.weights_and_cache_share, 0.001, 1)
        check_number("step_timeout", self.step_timeout, 0.1)
        for name in ("graph_bs_decode", "graph_bs_prefill"):
            sizes = getattr(self, name)
            if not isinstance(sizes, list | tuple | range | None):
                raise ValueError(f"{name} must be a list of sizes, not {sizes!r}")
            for size in sizes or ():
                check_number(f"each of {name}", size, 1, whole=True)

    def _check_types(self) -> None:
        for name in ("logits_processors", "fallback_ops"):
            if not isinstance(getattr(self, name), list | tuple):
                raise ValueError(f"{name} must be a list, not {getattr(self, name)!r}")
        if not isinstance(self.device, str):
            raise ValueError(f"device must be a name or module:Class, as a string, not {self.device!r}")
        if not isinstance(self.revision, str | None):
            raise ValueError(f"revision must be a branch, tag or commit, as a string, not {self.revision!r}")
        if not isinstance(self.hf_overrides, dict | None):
            raise ValueError(f"hf_overrides must be a dict of config.json's keys, not {self.hf_overrides!r}")
        if not isinstance(self.speculative_config, SpeculativeConfig | None):
            raise ValueError(f"speculative_config must be a dict, not {self.speculative_config!r}")


class EngineError(RuntimeError):
    """A failure whose message names the cause and the remedy, so that it needs no traceback."""


# Checks of a user's values, which requests and the server share


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Refuse anything but a finite number from `low` to `high`."""
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and abs(value) < 2**64):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {'an integer' if whole else 'a number'} {bounds}, not {value!r}")


def check_optional_count(name: str, value: Any, low: int) -> None:
    if value is not None:
        check_number(name, value, low, whole=True)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(value == choice and isinstance(value, type(choice)) for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def _check_names(options: dict[str, Any], owner: type, what: str) -> None:
    known = [option.name for option in fields(owner)]
    for name in options.keys() - known:
        close = difflib.get_close_matches(str(name), known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
        raise ValueError(f"unknown {what} {name!r}; {hint}")


def without_numpy(values: dict[str, Any]) -> dict[str, Any]:
    """Scripts often draw their numbers from numpy, whose scalars are not Python's."""
    return {name: _with_python_numbers(value) for name, value in values.items()}


def _with_python_numbers(value: Any) -> Any:
    """A number, or a list or dict of them. One without numpy's stays the same object."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple) and any(isinstance(item, np.generic) for item in value):
        return [_python_scalar(item) for item in value]
    if isinstance(value, dict) and any(isinstance(item, np.generic) for item in (*value, *value.values())):
        return {_python_scalar(key): _python_scalar(item) for key, item in value.items()}
    return _python_scalar(value)


def _python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
