"""Translates vLLM's and SGLang's options to ours.

`table` lists the options. Each rule in this file takes a few of them and sets ours. `translate` runs the
rules.
"""

import json
import logging
import math
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from nano_npu.config import (
    GRAPH_MODES,
    EngineConfig,
    SpeculativeConfig,
    check_choice,
    check_number,
    without_numpy,
)
from nano_npu.other_engines.table import (
    ALIASES,
    CALL_PARSERS,
    REFUSED,
    ROWS,
    THINK_PARSERS,
    TOKEN_COUNTS,
    VALUES,
)

logger = logging.getLogger(__name__)

_SWITCHES = {  # theirs: our option, and the value that it stands for
    "disable_radix_cache": ("enable_prefix_caching", False),
    "disable_overlap_schedule": ("overlap", False),
    "enforce_eager": ("graph_mode", "none"),
    "disable_cuda_graph": ("graph_mode", "none"),
    "enable_ep_moe": ("enable_expert_parallel", True),
    "enable_deepep_moe": ("enable_expert_parallel", True),
}
_DISPATCH_METHODS = (  # their option, its value, and our moe_dispatch; `auto` covers their other values
    ("deepep_mode", "normal", "all_to_all"),
    ("all2all_backend", "allgather_reducescatter", "all_gather"),
)
_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_NEARLY_ALL_MEMORY = 0.98  # the rest is for memory that the profile run does not measure
_LARGEST_GRAPH = 4096  # tokens or requests; a higher maximum adds no more graphs

_METHODS = "the methods are ngram, EAGLE3 and the model's own MTP layer"
_UNSUPPORTED_METHODS = ("eagle", "draft_model", "medusa", "mlp_speculator", "suffix", "dflash", "standalone")
_IGNORED_KEYS = (  # of vLLM's speculative_config
    "enforce_eager",
    "draft_tensor_parallel_size",
    "disable_padded_drafter_batch",
    "disable_by_batch_size",
    "max_model_len",
    "quantization",
    "attention_backend",
    "moe_backend",
)


class Translation:
    """Options during translation.

    Rules take options from `theirs` and set `ours`. The rest have no effect.
    """

    def __init__(self, options: dict[str, Any], as_flags: bool, serving: bool) -> None:
        self.ours = {name: value for name, value in options.items() if name not in ROWS}
        self.theirs = {name: value for name, value in options.items() if name in ROWS and value is not None}
        self.as_flags = as_flags  # whether the user wrote flags, and not keywords
        self.serving = serving  # whether the server's options are included

    def take(self, name: str) -> Any:
        return self.theirs.pop(name, None)

    def take_count(self, *names: str) -> int | None:
        """Take a positive integer option that has any of these names."""
        for name in names:
            if name in self.theirs:
                check_number(self.spell(name), self.theirs[name], 1, whole=True)
                return self.take(name)
        return None

    def ignore_keys(self, name: str, keys: dict[str, Any]) -> None:
        """Record the keys of a JSON option that have no effect, so that the log names them."""
        self.theirs |= {f"{name}.{key}": value for key, value in keys.items()}

    def set(self, name: str, value: Any, source: str) -> None:
        """Give our option `name` the value that their option `source` means."""
        if self.ours.get(name) not in (None, value):
            raise ValueError(
                f"{self.spell(source)} means {name}={value!r}, "
                f"but that is also given as {self.ours[name]!r}; give only one"
            )
        self.ours[name] = value

    def is_the_model(self, name: Any) -> bool:
        return Path(str(name)) == Path(str(self.ours.get("model")))

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise ValueError(f"{self.spell(name)} is refused: {reason}")

    def spell(self, name: str) -> str:
        if not self.as_flags:
            return name
        option, dot, key = name.partition(".")
        return "--" + option.replace("_", "-") + dot + key


# Names and values


def aliases(options: Translation) -> None:
    for name, their_names in ALIASES.items():
        for their_name in their_names:
            if (value := options.ours.pop(their_name, None)) is not None:
                options.set(name, value, their_name)


def values(options: Translation) -> None:
    ours = options.ours
    for name, spellings in VALUES.items():
        value = str(ours.get(name))
        if value not in spellings:
            continue
        if spellings[value] is None:
            options.theirs[name] = ours.pop(name)
        else:
            ours[name] = spellings[value]

    for name in TOKEN_COUNTS:
        if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", str(ours.get(name))):
            ours[name] = round(float(match[1]) * _UNITS[match[2]])


def switches(options: Translation) -> None:
    for their_name, (name, value) in _SWITCHES.items():
        if options.take(their_name):
            options.set(name, value, their_name)
    if (overlap := options.take("async_scheduling")) is not None:
        options.set("overlap", overlap, "async_scheduling")


def model_files(options: Translation) -> None:
    for name in ("tokenizer", "tokenizer_path"):
        tokenizer = options.take(name)
        if tokenizer is not None and not options.is_the_model(tokenizer):
            options.refuse(name, "the tokenizer is read from the model's folder; put its files there")
    for key in ("rope_scaling", "rope_theta"):
        if (value := options.take(key)) is not None:
            options.ours["hf_overrides"] = {key: value} | (options.ours.get("hf_overrides") or {})


def origins(options: Translation) -> None:
    """Parse `--allowed-origins` if it is one JSON list, as in vLLM."""
    match options.ours.get("allowed_origins"):
        case [str(text)] if text.startswith("["):
            try:
                options.ours["allowed_origins"] = json.loads(text)
            except ValueError:
                raise ValueError(f"--allowed-origins {text} is not JSON; put it in single quotes") from None


def parsers(options: Translation) -> None:
    if not options.serving:  # only the server parses replies
        return
    if (name := options.take("tool_call_parser")) not in (None, "auto"):
        matching = [ours for ours, theirs in CALL_PARSERS.items() if name in theirs]
        if not matching:
            known = ", ".join(CALL_PARSERS)
            options.refuse("tool_call_parser", f"the format {name} is not supported; these are: {known}")
        options.set("tool_call_format", matching[0], "tool_call_parser")
    if (name := options.take("reasoning_parser")) not in (None, "auto"):
        if str(name).replace("-", "_") not in THINK_PARSERS:
            options.refuse("reasoning_parser", f"the format {name} is not supported, only <think> tags")
        options.set("reasoning", True, "reasoning_parser")


# Devices


def layout(options: Translation) -> None:
    """Translate the parallel sizes. Their replica is our attention group, and our sizes count all groups."""
    _check_nodes(options)
    num_groups = options.take_count("data_parallel_size")
    num_devices = options.take_count("tensor_parallel_size")
    if num_groups:
        options.set("dp_size", num_groups, "data_parallel_size")

    if num_groups and not options.theirs.get("enable_dp_attention"):
        if num_devices or "tp_size" not in options.ours:
            num_devices = (num_devices or 1) * num_groups
        if num_seqs := _our_count(options, "max_num_seqs"):
            options.ours["max_num_seqs"] = num_seqs * num_groups
    if num_devices:
        options.set("tp_size", num_devices, "tensor_parallel_size")


def _check_nodes(options: Translation) -> None:
    source = "nnodes"
    num_nodes = options.take_count("nnodes")
    if num_local := options.take_count("data_parallel_size_local"):
        num_replicas = options.theirs.get("data_parallel_size", num_local)
        check_number(options.spell("data_parallel_size"), num_replicas, num_local, whole=True)
        source = "data_parallel_size_local"
        num_nodes = math.ceil(num_replicas / num_local)
    if num_nodes and str(num_nodes) != os.environ.get("GROUP_WORLD_SIZE", "1"):  # torchrun's count of nodes
        options.refuse(
            source,
            f"several nodes start with torchrun: on each, run torchrun --nnodes {num_nodes} --node-rank RANK "
            "--nproc-per-node DEVICES --master-addr HOST serve.py --tp-size ALL_DEVICES ...",
        )


def expert_parallel(options: Translation) -> None:
    """Translate expert parallelism (EP). SGLang enables it with an EP size, or with an all-to-all backend."""
    if options.take("moe_a2a_backend") not in (None, "none"):
        options.set("enable_expert_parallel", True, "moe_a2a_backend")

    size = options.take_count("ep_size", "ep", "expert_parallel_size")
    if size in (None, 1):
        return
    if size != options.ours.get("tp_size"):
        options.refuse("ep_size", "expert parallelism uses all the devices, so it must equal tp_size")
    options.set("enable_expert_parallel", True, "ep_size")


def dispatch(options: Translation) -> None:
    for their_name, their_value, method in _DISPATCH_METHODS:
        if options.theirs.get(their_name) == their_value:
            options.take(their_name)
            options.set("moe_dispatch", method, their_name)


# Sizes


def step_size(options: Translation) -> None:
    """Translate SGLang's chunk size. -1 disables chunking there, but here it keeps our default size."""
    is_total = options.take("enable_dp_attention")
    if options.theirs.get("chunked_prefill_size") == -1:
        return
    num_tokens = options.take_count("chunked_prefill_size")
    if num_tokens is None:
        return
    if is_total:
        num_tokens = max(num_tokens // (_our_count(options, "dp_size") or 1), 1)
    if cap := options.take_count("max_prefill_tokens"):
        num_tokens = min(num_tokens, cap)
    options.set("max_num_batched_tokens", num_tokens, "chunked_prefill_size")


def cache_size(options: Translation) -> None:
    if options.ours.get("weights_and_cache_share") is not None:  # activations may use the rest
        options.ours.setdefault("gpu_memory_utilization", _NEARLY_ALL_MEMORY)
    if num_tokens := options.take_count("max_total_tokens"):
        block_size = _our_count(options, "block_size") or EngineConfig.block_size
        options.set("num_blocks", math.ceil(num_tokens / block_size), "max_total_tokens")


def _our_count(options: Translation, name: str) -> int | None:
    """Return one of our options, checked early because a rule computes with it."""
    if (count := options.ours.get(name)) is not None:
        check_number(name, count, 1, whole=True)
    return count


# Graphs


def graphs(options: Translation) -> None:
    if options.ours.get("graph_mode") == "none":  # as in their engines, eager overrides the rest
        return
    given = options.theirs.pop("compilation_config", {})
    if not isinstance(given, dict):
        raise ValueError(f"{options.spell('compilation_config')} must be a JSON object, not {given!r:.80}")
    compilation = dict(given)
    for key in ("cudagraph_capture_sizes", "max_cudagraph_capture_size"):  # each is also an option
        if (value := compilation.pop(key, None)) is not None:
            options.theirs.setdefault(key, value)
    if (mode := compilation.pop("cudagraph_mode", None)) is not None:
        check_choice("cudagraph_mode", str(mode).lower(), GRAPH_MODES)
        options.set("graph_mode", mode.lower(), "compilation_config")
    options.ignore_keys("compilation_config", compilation)
    if options.take("enable_piecewise_cuda_graph"):
        options.set("graph_mode", "full_and_piecewise", "enable_piecewise_cuda_graph")

    if sizes := _sizes_in_tokens(options):
        tokens_per_request = 1 + num_drafts(options)
        in_requests = sorted({math.ceil(size / tokens_per_request) for size in sizes})
        options.set("graph_bs_decode", in_requests, "cudagraph_capture_sizes")
        options.set("graph_bs_prefill", sizes, "cudagraph_capture_sizes")
    if "graph_bs_decode" in options.ours:  # a list of sizes overrides a maximum
        return
    if largest := options.take_count("cuda_graph_max_bs", "cuda_graph_max_bs_decode"):
        options.ours["graph_bs_decode"] = _sizes_up_to(largest)


def _sizes_in_tokens(options: Translation) -> list[int]:
    """Return vLLM's list of graph sizes, or else the sizes up to its maximum."""
    for name in ("cudagraph_capture_sizes", "cuda_graph_sizes"):
        if (sizes := options.take(name)) is None:
            continue
        if not isinstance(sizes, list | tuple):
            raise ValueError(f"{options.spell(name)} must be a list of sizes, not {sizes!r:.80}")
        for size in sizes:
            check_number(f"each of {options.spell(name)}", size, 1, whole=True)
        if name == "cuda_graph_sizes" and len(sizes) == 1:  # in this older option, one size is a maximum
            return _sizes_up_to(sizes[0])
        return list(sizes)
    if largest := options.take_count("max_cudagraph_capture_size"):
        return _sizes_up_to(largest)
    return []


def _sizes_up_to(largest: int) -> list[int]:
    largest = min(largest, _LARGEST_GRAPH)
    ladder = (1, 2, 4, 8, *range(16, largest, 16))
    return [size for size in ladder if size < largest] + [largest]


# Speculative decoding


def drafts_from_sglang(options: Translation) -> None:
    algorithm = options.take("speculative_algorithm") or options.take("speculative_algo")
    if algorithm is None:
        return
    head = options.take("speculative_draft_model_path") or options.take("speculative_draft_model")
    if head is not None and options.is_the_model(head):
        head = None

    method = str(algorithm).lower()
    if method == "nextn" or (method == "eagle" and head is None):
        method = "mtp"
    if method == "mtp" and head is not None:  # an exported copy of the model's own MTP layer
        options.theirs["speculative_draft_model_path"] = head
        head = None
    if method not in ("mtp", "eagle3", "ngram"):
        options.refuse("speculative_algorithm", f"{algorithm} drafts are not supported; {_METHODS}")

    config: dict[str, Any] = {"method": method}
    if head is not None:
        config["model"] = str(head)
    num_steps = options.take_count("speculative_num_steps")
    num_verified = options.take_count("speculative_num_draft_tokens")  # includes the last known token
    if num_steps:  # each step adds one draft token to the chain
        config["num_speculative_tokens"] = num_steps
    elif num_verified:
        config["num_speculative_tokens"] = num_verified - 1
    options.set("speculative_config", config, "speculative_algorithm")


def drafts_from_vllm(options: Translation) -> None:
    """Translate vLLM's `speculative_config`. It has more keys than ours, and a name for each family's MTP."""
    given = options.ours.get("speculative_config")
    if not isinstance(given, dict):
        return
    config = {key: value for key, value in given.items() if key not in _IGNORED_KEYS}
    options.ignore_keys("speculative_config", {key: given[key] for key in _IGNORED_KEYS if key in given})
    if config.pop("speculative_token_tree", None):
        options.refuse("speculative_config", "a tree of drafts is not supported, only a chain")

    method = str(config.get("method", ""))
    head = str(config.get("model") or "")
    if method.endswith("mtp"):
        config["method"] = "mtp"
        if head and options.is_the_model(head):
            del config["model"]
    elif method in ("", "eagle") and "eagle3" in head.lower():  # vLLM also infers it from the name
        config["method"] = "eagle3"
    elif method in _UNSUPPORTED_METHODS:
        options.refuse("speculative_config", f"{method} drafts are not supported; {_METHODS}")
    options.ours["speculative_config"] = config


def num_drafts(options: Translation) -> int:
    config = options.ours.get("speculative_config")
    if isinstance(config, SpeculativeConfig):
        return config.num_speculative_tokens
    if not isinstance(config, dict):
        return 0
    count = config.get("num_speculative_tokens", SpeculativeConfig.num_speculative_tokens)
    check_number("num_speculative_tokens", count, 1, whole=True)
    return count


_RULES = (  # in order: a rule may read what earlier rules have set
    aliases,
    values,
    switches,
    model_files,
    origins,
    parsers,
    layout,
    expert_parallel,
    dispatch,
    step_size,
    cache_size,
    drafts_from_sglang,
    drafts_from_vllm,
    graphs,
)


def translate(options: dict[str, Any], *, as_flags: bool = False, serving: bool = False) -> dict[str, Any]:
    """Return the options under our names. Our own names and unknown names pass through unchanged."""
    translation = Translation(without_numpy(options), as_flags, serving)
    for row in REFUSED:
        for name in row.names:
            if row.is_asked_for_by(translation.take(name)):
                translation.refuse(name, row.meaning.replace("`", ""))
    for rule in _RULES:
        rule(translation)
    if translation.theirs:
        names = ", ".join(map(translation.spell, translation.theirs))
        logger.warning("accepted from another engine, with no effect here: %s", names)
    return translation.ours
