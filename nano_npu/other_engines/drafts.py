"""Both engines' ways to ask for drafts, as our `speculative_config`."""

from typing import Any

from nano_npu.config import SpeculativeConfig, check_number
from nano_npu.other_engines.translation import Translation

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


def from_sglang(options: Translation) -> None:
    algorithm = options.take("speculative_algorithm") or options.take("speculative_algo")
    if algorithm is None:
        return
    head = options.take("speculative_draft_model_path") or options.take("speculative_draft_model")
    if head is not None and options.is_the_model(head):
        head = None

    method = str(algorithm).lower()
    if method == "nextn" or (method == "eagle" and head is None):
        method = "mtp"
    if method == "mtp" and head is not None:  # an exported copy of the layer that the model has itself
        options.theirs["speculative_draft_model_path"] = head
        head = None
    if method not in ("mtp", "eagle3", "ngram"):
        options.refuse("speculative_algorithm", f"{algorithm} drafts are not supported; {_METHODS}")

    config: dict[str, Any] = {"method": method}
    if head is not None:
        config["model"] = str(head)
    num_steps = options.take_count("speculative_num_steps")
    num_verified = options.take_count("speculative_num_draft_tokens")  # it counts the last known token too
    if num_steps:  # a chain gains one draft with each step
        config["num_speculative_tokens"] = num_steps
    elif num_verified:
        config["num_speculative_tokens"] = num_verified - 1
    options.set("speculative_config", config, "speculative_algorithm")


def from_vllm(options: Translation) -> None:
    """Ours has the same form. vLLM's has more keys, and a name for each family's MTP."""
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
    elif method in ("", "eagle") and "eagle3" in head.lower():  # vLLM goes by the head's name too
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
