"""Translates vLLM's and SGLang's options to ours.

`table` lists the options. Each rule in this file takes a few of them and sets ours. `translate` runs the
rules.
"""

import json
import logging
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from nano_npu.config import (
    BLOCK_METHODS,
    GRAPH_MODES,
    HEAD_METHODS,
    EngineConfig,
    check_choice,
    check_number,
    without_numpy,
)
from nano_npu.hub import find_folder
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

_SWITCHES = (  # their switches, our option, and the value that they stand for
    ("disable_radix_cache", "enable_prefix_caching", False),
    ("disable_overlap_schedule", "overlap", False),
    ("enforce_eager disable_cuda_graph disable_decode_cuda_graph", "graph_mode", "none"),
    ("language_model_only disable_multimodal", "max_images", 0),
    ("enable_ep_moe enable_deepep_moe", "enable_expert_parallel", True),
)
_DISPATCH_METHODS = (  # their option, its value, and our moe_dispatch; `auto` covers their other values
    ("deepep_mode", "normal", "all_to_all"),
    ("all2all_backend", "allgather_reducescatter", "all_gather"),
)
_VLLM_UNITS = {"k": 1000, "K": 1024, "m": 10**6, "M": 2**20}
_SGLANG_UNITS = {"k": 1000, "Ki": 1024, "M": 10**6, "Mi": 2**20}
_NEARLY_ALL_MEMORY = 0.98  # the rest is for memory that the profile run does not measure
_LARGEST_GRAPH = 4096  # tokens or requests; a higher maximum adds no more graphs

_METHODS = "the methods are ngram, EAGLE3, DFlash, DSpark and the model's own MTP layer"
_UNSUPPORTED_METHODS = ("eagle", "draft_model", "medusa", "mlp_speculator", "suffix", "standalone")
# Of vLLM's speculative_config. They change only how fast drafts come, or how many are accepted.
_IGNORED_KEYS = """enforce_eager draft_tensor_parallel_size disable_padded_drafter_batch disable_by_batch_size
max_model_len quantization attention_backend moe_backend draft_sample_method use_local_argmax_reduction
enable_adaptive_verification dspark_draft_topk"""
_SPEC_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


class Nodes(NamedTuple):
    """The nodes that a command line asks `serve` to join."""

    size: int
    rank: int
    address: str | None  # the first node's, as host:port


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
                count = _without_unit(self.take(name), _SGLANG_UNITS)
                check_number(self.spell(name), count, 1, whole=True)
                return count
        return None

    def take_object(self, name: str) -> dict[str, Any]:
        """Take a JSON option. The result is a copy, and is empty if the option was not given."""
        given = self.theirs.pop(name, {})
        if not isinstance(given, dict):
            raise ValueError(f"{self.spell(name)} must be a JSON object, not {given!r:.80}")
        return dict(given)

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
    for their_name, name in ALIASES.items():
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

    for name in ours.keys() & TOKEN_COUNTS:
        ours[name] = _without_unit(ours[name], _VLLM_UNITS)


def _without_unit(value: Any, units: dict[str, int]) -> Any:
    """Convert a count such as "32k" to a number. Any other value is returned as it is."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)(\D+)", str(value))
    if match and match[2] in units:
        return round(float(match[1]) * units[match[2]])
    return value


def switches(options: Translation) -> None:
    for their_names, name, value in _SWITCHES:
        for their_name in filter(options.take, their_names.split()):
            options.set(name, value, their_name)
    if (overlap := options.take("async_scheduling")) is not None:
        options.set("overlap", overlap, "async_scheduling")


def image_limit(options: Translation) -> None:
    if options.ours.get("max_images") == 0:  # as in vLLM, --language-model-only overrides a limit
        return
    for name in ("limit_mm_per_prompt", "limit_mm_data_per_request"):
        limits = options.take_object(name)
        count = limits.pop("image", None)
        if isinstance(count, dict):  # its other keys only size vLLM's profile run
            count = count.get("count")
        if count is not None:
            options.set("max_images", count, name)
        options.ignore_keys(name, limits)  # video and audio are always rejected


def profiler(options: Translation) -> None:
    if not options.serving:
        return
    config = options.take_object("profiler_config")
    if folder := config.pop("torch_profiler_dir", None):
        options.set("profile_folder", folder, "profiler_config")
    options.ignore_keys("profiler_config", config)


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
    if options.take_object("structured_outputs_config").keys() - {"backend"}:
        options.refuse(
            "structured_outputs_config", "only its backend may be given; use --reasoning-parser for a parser"
        )
    if not options.serving:  # only the server parses replies
        return
    if (name := options.take("tool_call_parser")) not in (None, "auto"):
        if str(name) not in CALL_PARSERS:
            known = ", ".join(CALL_PARSERS)
            options.refuse("tool_call_parser", f"the format {name} is not supported; these are: {known}")
        options.set("tool_call_format", CALL_PARSERS[name], "tool_call_parser")
    if (name := options.take("reasoning_parser")) not in (None, "auto"):
        if str(name).replace("-", "_") not in THINK_PARSERS:
            options.refuse("reasoning_parser", f"the format {name} is not supported, only <think> tags")
        options.set("reasoning", True, "reasoning_parser")


# Devices


def layout(options: Translation) -> None:
    """Translate the parallel sizes. Their replica is our attention group, and our sizes count all groups."""
    num_attention_groups = options.take_count("attn_dp_size", "attention_data_parallel_size")
    if num_attention_groups not in (None, 1):
        options.set("dp_size", num_attention_groups, "attn_dp_size")
        options.theirs["enable_dp_attention"] = True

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


def nodes(options: Translation) -> None:
    """Set `nodes`, which is no option of the engine, if `serve` must start torchrun."""
    size, rank = _size_and_rank(options)
    check_number(options.spell("node_rank"), rank, 0, size - 1, whole=True)
    if options.take("headless") and rank == 0:
        options.refuse("headless", "the first node serves; give it only to the others")
    if size == 1:
        return
    address = _first_nodes_address(options)
    started = os.getenv("GROUP_WORLD_SIZE")  # torchrun's count of nodes
    if started == str(size):
        return
    if started or not options.serving:
        options.refuse(
            "nnodes", f"in a script, several nodes start with torchrun --nnodes {size}; the counts must agree"
        )
    options.ours["nodes"] = Nodes(size, rank, address)


def _size_and_rank(options: Translation) -> tuple[int, Any]:
    """Return the number of nodes, and this node's index. vLLM can give both in replicas."""
    num_replicas = _our_count(options, "dp_size") or 1
    num_local = options.take_count("data_parallel_size_local") or num_replicas
    first = options.take("data_parallel_start_rank") or 0
    if num_replicas % num_local or first not in range(0, num_replicas, num_local):
        options.refuse(
            "data_parallel_size_local",
            "each node must have an equal share of data_parallel_size, from its data_parallel_start_rank on",
        )
    if first and not options.theirs.get("headless"):  # in vLLM, this node would also serve
        options.refuse("data_parallel_start_rank", "only the first node serves; add --headless")
    size = options.take_count("nnodes") or 1
    needed = num_replicas // num_local
    if 1 < size < needed:
        options.refuse("nnodes", f"data_parallel_size_local needs {needed} nodes")
    if first and size > needed and "node_rank" not in options.theirs:
        options.refuse("data_parallel_start_rank", "a replica spans several nodes here; add --node-rank")
    return max(size, needed), options.take("node_rank") or first // num_local


def _first_nodes_address(options: Translation) -> str | None:
    """Return host:port. The default ports are vLLM's."""
    if host := options.take("master_addr"):
        return f"{host}:{options.take_count('master_port') or 29501}"
    if host := options.take("data_parallel_address"):
        return f"{host}:{options.take_count('data_parallel_rpc_port') or 29550}"
    return options.take("dist_init_addr") or options.take("nccl_init_addr")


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
    compilation = options.take_object("compilation_config")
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
        drafts = options.ours.get("speculative_config")
        tokens_per_request = 1 + EngineConfig.from_options("", speculative_config=drafts).num_drafts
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
    if method not in ("mtp", "ngram", *HEAD_METHODS):
        options.refuse("speculative_algorithm", f"{algorithm} drafts are not supported; {_METHODS}")

    config: dict[str, Any] = {"method": method}
    if head is not None:
        config["model"] = str(head)
    if (count := _sglangs_num_drafts(options, method, head)) is not None:
        config["num_speculative_tokens"] = count
    options.set("speculative_config", config, "speculative_algorithm")


def _sglangs_num_drafts(options: Translation, method: str, head: Any) -> int | None:
    # Each step adds one draft token to a chain. A block of drafts always takes one step.
    name = "speculative_dspark_block_size" if method in BLOCK_METHODS else "speculative_num_steps"
    # These include the last known token.
    num_verified = options.take_count("speculative_num_draft_tokens", "speculative_dflash_block_size")
    if count := options.take_count(name):
        return count
    if num_verified:
        return num_verified - 1
    if method in BLOCK_METHODS and (size := _peek_at_config(head).get("block_size")):
        return size - 1 if method == "dflash" else size
    return None


def drafts_from_vllm(options: Translation) -> None:
    """Translate vLLM's `speculative_config`. It has more keys than ours, and a name for each family's MTP."""
    given = options.ours.get("speculative_config")
    if not isinstance(given, dict | None):
        return
    config = dict(given or {})
    for name, key in _SPEC_FLAGS.items():
        if (value := options.take(name)) is not None and config.setdefault(key, value) != value:
            options.refuse(name, f"speculative_config also has {key}; give only one")
    match _peek_at_config(options.ours.get("model")):
        case {"speculators_config": {"verifier": {"name_or_path": verifier}}}:
            # The model is a draft head, which names the model that it drafts for.
            config["model"] = options.ours["model"]
            options.ours["model"] = verifier
    if given is None and not config:
        return
    ignored = [key for key in _IGNORED_KEYS.split() if key in config]
    options.ignore_keys("speculative_config", {key: config.pop(key) for key in ignored})
    if config.pop("speculative_token_tree", None):
        options.refuse("speculative_config", "a tree of drafts is not supported, only a chain")

    method = str(config.get("method", ""))
    head = str(config.get("model") or "")
    head_config = _peek_at_config(head)
    match head_config:
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": count}, *_]}}:
            config.setdefault("num_speculative_tokens", count)
    clues = f"{head_config.get('speculators_model_type')} {head_config.get('architectures')} {head}"
    inferred = re.search("|".join(HEAD_METHODS), clues.lower())

    if method.endswith("mtp"):
        config["method"] = "mtp"
        if head and options.is_the_model(head):
            del config["model"]
    elif method in ("", "eagle") and inferred:
        config["method"] = inferred[0]
    elif method in _UNSUPPORTED_METHODS:
        options.refuse("speculative_config", f"{method} drafts are not supported; {_METHODS}")
    options.ours["speculative_config"] = config


def _peek_at_config(model: Any) -> dict[str, Any]:
    """Return the config.json of what may be a draft head. If that fails, loading it will report the cause.

    A hub is asked only if the name suggests a head whose config has settings for drafting.
    """
    name = str(model)
    if os.path.isdir(name) or re.search("speculator|dflash|dspark", name.lower()):
        with suppress(OSError, TypeError, ValueError):
            return dict(json.loads((find_folder(name, weights=False) / "config.json").read_bytes()))
    return {}


_RULES = (  # in order: a rule may read what earlier rules have set
    aliases,
    values,
    switches,
    model_files,
    image_limit,
    origins,
    profiler,
    parsers,
    layout,
    nodes,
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
