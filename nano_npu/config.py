"""The engine's options, and the validation of users' values and classes.

Each option is a keyword of `LLM` and, with dashes, a command-line flag.
"""

import difflib
import math
import pkgutil
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

T = TypeVar("T")

GRAPH_MODES = ("none", "piecewise", "full", "full_decode_only", "full_and_piecewise")
MAX_DRAFTS = 15  # plus the token before them, this is the 16 queries that Ascend's decode kernels accept

BLOCK_METHODS = ("dflash", "dspark")  # their heads make all the drafts in one pass
HEAD_METHODS = ("eagle3", *BLOCK_METHODS)  # their heads have a folder of their own

_TYPE_NAMES = {str: "string", Sequence: "list"}


def flag(
    default: Any, help: str = "", choices: Sequence[Any] = (), low: float = 0, high: float = math.inf
) -> Any:
    """Declare an option, with its text for `--help` and the values that `check_fields` allows."""
    return field(default=default, metadata={"help": help, "choices": choices, "bounds": (low, high)})


@dataclass(frozen=True)
class SpeculativeConfig:
    """Where draft tokens come from, and how many a step verifies."""

    method: str = ""
    num_speculative_tokens: int = flag(3, low=1, high=MAX_DRAFTS)
    model: str | Path | None = None  # a draft head's folder or hub name
    prompt_lookup_min: int = flag(2, low=1)  # the shortest and longest n-gram to look up
    prompt_lookup_max: int = flag(4, low=1)

    def __post_init__(self) -> None:
        check_choice("speculative_config's method", self.method, ("ngram", "mtp", *HEAD_METHODS))
        check_fields(self)
        if self.prompt_lookup_max < self.prompt_lookup_min:
            raise ValueError(
                f"prompt_lookup_max is below prompt_lookup_min={self.prompt_lookup_min}; lower that too"
            )
        if self.method in HEAD_METHODS and not self.model:
            raise ValueError("speculative_config needs a 'model': the draft head's folder or hub name")
        if self.method not in HEAD_METHODS and self.model:
            raise ValueError(f"the {self.method} method takes no 'model'; remove it from speculative_config")


@dataclass(frozen=True)
class EngineConfig:
    """What the user asked for. `None` leaves the choice to the device, the model or the memory."""

    model: str = flag(MISSING, "a model's folder or hub name")
    revision: str | None = flag(None, "a branch, tag or commit of a model on a hub")
    adapter: str | None = flag(None, "a LoRA adapter to merge; default: the one in the model's folder")
    hf_overrides: dict[str, Any] | None = flag(None, "changes to config.json")  # noqa: RUF009
    device: str = flag("auto", "auto, npu, cpu, a registered name, or module:Class")
    dtype: str = flag("auto", "float32 is for the CPU only", ("auto", "bfloat16", "float16", "float32"))
    load_format: str = flag("auto", "dummy makes random weights from config.json", ("auto", "dummy"))
    quantization: str | None = flag(
        None,
        "detected by default; w8a8 and w8a16 quantise float weights at load",
        (None, "modelslim", "w8a8", "w8a16"),
    )
    fallback_ops: Sequence[str] = flag((), "operators to run as their plain-torch definitions")

    max_model_len: int | None = flag(None, "tokens in a prompt and its output; default: what fits", low=2)
    max_num_seqs: int | None = flag(None, "requests that run at once, over all attention groups")
    max_num_batched_tokens: int | None = flag(None, "tokens in one step of one attention group", low=1)
    max_image_tokens: int = flag(4096, "tokens that one image may take; larger images are scaled down", low=1)
    max_images: int | None = flag(None, "images that one prompt may have; default: as many as fit")
    escape_special_tokens: bool = flag(True, "read special tokens in user and tool messages as plain text")
    block_size: int = flag(128, "tokens in a cache block", low=1)
    num_blocks: int | None = flag(
        None, "usable cache blocks of one attention group; default: what fits", low=1
    )
    mamba_ssm_dtype: str = flag(
        "auto",
        "dtype of recurrent state; auto is float32 if the kernel supports it",
        ("auto", "float32", "bfloat16"),
    )
    gpu_memory_utilization: float = flag(0.9, "the share of the device's memory to fill", low=0.001, high=1)
    weights_and_cache_share: float | None = flag(
        None, "the share of memory for the weights and the cache together", low=0.001, high=1
    )
    enable_prefix_caching: bool = flag(True, "reuse the cache of earlier requests")
    overlap: bool = flag(True, "plan each step while the previous step runs")

    graph_mode: str = flag("full_decode_only", "which batches replay a graph", GRAPH_MODES)
    graph_bs_decode: Sequence[int] | None = flag(None, "sizes of the decode graphs, in requests", low=1)
    graph_bs_prefill: Sequence[int] | None = flag(None, "sizes of the other graphs, in tokens", low=1)

    tp_size: int = flag(1, "the total number of devices", low=1)
    dp_size: int = flag(1, "data-parallel attention groups among those devices", low=1)
    first_device: int = flag(0, "how many of a node's visible devices to skip")
    enable_expert_parallel: bool = flag(False, "expert parallelism (EP): spread the experts over the devices")
    moe_dispatch: str = flag(
        "auto", "how EP sends tokens to their experts", ("auto", "all_gather", "all_to_all", "mc2")
    )

    speculative_config: SpeculativeConfig | None = flag(None, 'as {"method": "ngram"}')  # noqa: RUF009
    logits_processors: Sequence[type | str] = flag((), "LogitsProcessor classes, or module:Class")
    logprobs_mode: str = flag(
        "raw_logprobs",
        "processed ones come after penalties, temperature and filters",
        ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
    )
    seed: int | None = flag(None, "the random seed for requests that have no seed")
    step_timeout: float = flag(600.0, "seconds after which a step counts as hung", low=0.1)
    trace: bool = flag(False, "log a line for each step")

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
        """Build a config from options with this engine's names. `speculative_config` may be a dict."""
        if isinstance(speculative := options.get("speculative_config"), dict):
            _check_names(speculative, SpeculativeConfig, "speculative_config key")
            options["speculative_config"] = SpeculativeConfig(**without_numpy(speculative))
        if options.get("logits_processors") is None:
            options["logits_processors"] = ()
        _check_names(options, cls, "option")
        return cls(str(model), **without_numpy(options))

    def __post_init__(self) -> None:
        check_fields(self)
        if self.max_num_seqs is not None:
            check_number("max_num_seqs", self.max_num_seqs, self.dp_size, whole=True)
        if self.tp_size % self.dp_size:
            raise ValueError(
                f"dp_size={self.dp_size} must divide tp_size={self.tp_size}, which counts all the devices"
            )


class EngineError(RuntimeError):
    """A failure whose message gives the cause and the fix, so that it needs no traceback."""


# Checks of a user's values, which requests and the server share


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Raise ValueError unless the value is a finite number from `low` to `high`. `whole` requires an int."""
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and abs(value) < 2**64):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {'an integer' if whole else 'a number'} {bounds}, not {value!r}")


def check_fields(options: Any) -> None:
    """Check each field of a dataclass against its type, and against the choices or bounds of its `flag`.

    A number without a `flag` must not be negative.
    """
    for option in fields(options):
        name = option.name
        value = getattr(options, name)
        types = get_args(option.type) if isinstance(option.type, UnionType) else [option.type]
        kinds: list[Any] = [get_origin(each) or each for each in types]
        bounds = option.metadata.get("bounds", [0])
        if value is None and NoneType in kinds:
            continue
        if choices := (True, False) if bool in kinds else option.metadata.get("choices"):
            check_choice(name, value, choices)
        elif int in kinds or float in kinds:
            check_number(name, value, *bounds, whole=int in kinds)
        elif not any(isinstance(value, list | tuple | range if kind is Sequence else kind) for kind in kinds):
            raise ValueError(f"{name} must be a {_TYPE_NAMES.get(kinds[0], 'dict')}, not {value!r:.80}")
        elif Sequence[int] in types:
            for item in value:
                check_number(f"each of {name}", item, *bounds, whole=True)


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
    """Replace numpy's numbers, which scripts often pass, with Python's."""
    return {name: _with_python_numbers(value) for name, value in values.items()}


def _with_python_numbers(value: Any) -> Any:
    """Convert a number, or a list or dict of numbers. A value with no numpy numbers is returned as it is."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple) and any(isinstance(item, np.generic) for item in value):
        return [_python_scalar(item) for item in value]
    if isinstance(value, dict) and any(isinstance(item, np.generic) for item in (*value, *value.values())):
        return {_python_scalar(key): _python_scalar(item) for key, item in value.items()}
    return _python_scalar(value)


def _python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


# A user's own classes: devices and logits processors


def import_class(entry: type | str, base: type[T], what: str) -> type[T]:
    """Return the subclass of `base` that `entry` gives, either as a class or as "module:Class"."""
    try:
        found = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"cannot load the {what} {entry!r} ({error}); "
            "write it as module:Class, with the module on PYTHONPATH"
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"the {what} {entry!r} must be a subclass of {base.__name__}")
    return found


def importable_name(found: type, what: str) -> str:
    """Return the "module:Class" under which another process can import a class."""
    if found.__module__ == "__main__" or "<locals>" in found.__qualname__:
        raise ValueError(
            f"the other ranks cannot import the {what} {found.__qualname__}; "
            "define it at the top level of a module other than the main script"
        )
    return f"{found.__module__}:{found.__qualname__}"
