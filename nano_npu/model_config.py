"""Reads a model's JSON files, in any of the forms that different tools and versions write."""

import json
import re
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from nano_npu.config import EngineConfig, check_number
from nano_npu.request import SamplingParams, as_token_ids

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The rotary settings that do not depend on the scaling type.
_UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "head_dim",
    "max_position_embeddings",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "sliding_window",
)
# The lowest valid value of each number that `check_numbers` checks.
_LOWEST = dict.fromkeys([*_SIZES, "rms_norm_eps", "partial_rotary_factor"], 0) | {
    "rope_theta": 1,
    "factor": 0.001,
}
_ROPE_NEEDS = {  # the keys that each type of rope scaling requires
    "linear": ["factor"],
    "yarn": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
}
# Keys that an override may well add to a config. They are listed only to catch their misspellings.
_OPTIONAL_KEYS = """architectures attention_factor beta_fast beta_slow bos_token_id dtype eos_token_id
    index_topk_freq index_topk_pattern language_model_only layer_types max_window_layers moe_intermediate_size
    mrope_interleaved mrope_section mscale_all_dim mtp_num_hidden_layers original_max_position_embeddings
    quantization_config rope_interleave rope_parameters rope_scaling rope_type text_config tie_word_embeddings
    type use_sliding_window"""
_LFS_POINTER = b"version https://git-lfs"


class ModelConfig:
    """config.json's keys as attributes, with a multimodal model's `text_config` lifted to the top."""

    def __init__(self, folder: Path, overrides: dict[str, Any] | None = None) -> None:
        self.folder = self.tokenizer_folder = folder
        top = _with_numbers(read_json(folder / "config.json"))
        # The top level wins: transformers writes a conflicting `tie_word_embeddings` into `text_config`.
        saved = top | _section(top, "text_config") | _without_nulls(top)
        changes = _with_numbers(overrides or {})
        changes = _section(changes, "text_config") | changes
        self._given = saved | changes  # with its nulls
        self.values = _without_nulls(self._given)
        for key in ("text_config", "vision_config"):  # a nested config is overridden key by key
            if changes.get(key):
                self.values[key] = _section(saved, key) | _section(changes, key)
        if self.get("language_model_only"):
            self.values["vision_config"] = None
        _refuse_misspellings(changes, {*_all_keys(top), *_LOWEST, *_OPTIONAL_KEYS.split()})
        self.generation = _with_numbers(read_json_if_present(folder / "generation_config.json"))
        saved_rope = _with_rope_of(_without_nulls(saved), {})
        self._rope = _with_rope_of(changes, saved_rope)

    @classmethod
    def of(cls, config: EngineConfig) -> "ModelConfig":
        """Read the model that the options name. `hub.with_folders` has made that name a folder."""
        model = cls(Path(config.model), config.hf_overrides)
        # Trainers save the tokenizer with an adapter, and its chat template is the one that was trained on.
        if config.adapter and Path(config.adapter, "tokenizer.json").exists():
            model.tokenizer_folder = Path(config.adapter)
        if config.max_images == 0:  # the vision tower is then not loaded
            model.values["vision_config"] = None
        return model

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):  # pickle and copy probe for such names
            raise AttributeError(key)
        # Python also comes here when a property raises `MissingKey`. Run it again, to name the right key.
        if derived := vars(ModelConfig).get(key):
            return derived.__get__(self)
        if key not in self.values:
            raise MissingKey(f"{self.folder / 'config.json'} has no {key!r}; use the model's own file")
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def use_defaults(self, defaults: dict[str, Any]) -> None:
        """Fill in the keys that are missing. A null is not missing: it turns a setting off."""
        self.values |= {key: defaults[key] for key in defaults.keys() - self._given}
        self._rope = _with_rope_of(defaults, {}) | self._rope

    def layer_is(self, key: str, index: int, kind: Any, default: bool) -> bool:
        """Return whether the list `key` gives layer `index` this kind, or `default` without such a list."""
        kinds = self.get(key)
        if not kinds or index == self.num_hidden_layers:  # no list covers the MTP layer
            return default
        if index >= len(kinds):
            raise ValueError(f"{key} in config.json or hf_overrides needs an entry for each layer")
        return kinds[index] == kind

    def check_numbers(self) -> None:
        """Reject a typing mistake, such as NaN, zero or a word, in the numbers that every family reads."""
        for key, value in (self.values | self._rope).items():
            if key in _LOWEST:
                check_number(
                    f"{key} in config.json or hf_overrides", value, _LOWEST[key], whole=key in _SIZES
                )
        kind = self._rope.get("rope_type", self._rope.get("type"))
        if kind is None and self._rope.keys() - _UNSCALED_ROPE:
            raise ValueError("the rope scaling in config.json or hf_overrides has no 'rope_type'; add it")
        for key in _ROPE_NEEDS.get(str(kind), ()):
            if key not in self._rope:
                raise ValueError(
                    f"the rope scaling {kind!r} in config.json or hf_overrides has no {key!r}; add it"
                )

    @property
    def architecture(self) -> str | None:
        names = self.get("architectures")
        if isinstance(names, list):
            names = next(iter(names), None)
        return None if names is None else str(names)

    @property
    def dtype(self) -> str:
        return self.get("dtype") or self.get("torch_dtype", "bfloat16")

    @property
    def head_dim(self) -> int:
        return self.get("head_dim") or self.hidden_size // self.num_attention_heads

    @property
    def num_key_value_heads(self) -> int:
        return self.get("num_key_value_heads") or self.num_attention_heads

    @property
    def num_experts(self) -> int:
        """The number of routed experts in each MoE layer; 0 in a dense model."""
        return self.get("num_experts") or self.get("num_local_experts") or self.get("n_routed_experts", 0)

    @property
    def rope(self) -> dict[str, Any]:
        """The rotary settings, with the names that transformers 5 uses."""
        defaults = {
            "rope_type": self._rope.get("type", "default"),
            "rope_theta": 10000.0,
            "partial_rotary_factor": 1.0,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        return defaults | self._rope

    @property
    def context_len(self) -> int:
        """The longest sequence that the model was made for."""
        rope = self.rope
        # A model with a second rope for its windows already counts the scaling in its length.
        if rope["rope_type"] not in ("linear", "yarn") or self.get("rope_local_base_freq"):
            return self.max_position_embeddings
        # Scaling is often added to a config by hand, with `max_position_embeddings` left as it was.
        stretched = int(rope.get("factor", 1) * rope["original_max_position_embeddings"])
        return max(self.max_position_embeddings, stretched)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        # A chat model's config.json may list only the end-of-text token, and its tokenizer the end-of-turn.
        tokens: list[int] = []
        end_of_turn = _tokenizer_eos(self.tokenizer_folder)
        for ids in (self.generation.get("eos_token_id"), self.get("eos_token_id"), end_of_turn):
            if ids is not None:
                listed = ids if isinstance(ids, list) else [ids]
                tokens += as_token_ids(f"eos_token_id in {self.folder}", listed)
        return frozenset(token for token in tokens if 0 <= token < self.vocab_size)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The `SamplingParams` that generation_config.json recommends."""
        given = _without_nulls({key: self.generation.get(key) for key in _SAMPLING_DEFAULTS})
        try:
            SamplingParams(**given)
        except ValueError as error:
            raise ValueError(f"fix {self.folder / 'generation_config.json'}: {error}") from None
        return given


class MissingKey(ValueError, AttributeError):
    """A missing config key. It is a ValueError for the user, and an AttributeError for `getattr`."""


# Alternative forms, and overrides


def _with_numbers(value: Any) -> Any:
    """Convert values such as 4096.0 or "4096", which some tools write, to valid tensor sizes."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", value):
        value = float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**31:
        return int(value)
    return value


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    section = values.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} in config.json or hf_overrides must be a JSON object, not {section!r:.80}")
    return section


def _all_keys(values: Any) -> list[str]:
    """Return the keys of a JSON object, and of all the objects within it."""
    if not isinstance(values, dict):
        return []
    return [key for name, value in values.items() for key in (name, *_all_keys(value))]


def _refuse_misspellings(overrides: dict[str, Any], known: set[str]) -> None:
    for key in _all_keys(overrides):
        if key not in known and (meant := get_close_matches(str(key), known, cutoff=0.88)):
            raise ValueError(f"hf_overrides has the unknown key {key!r}; did you mean {meant[0]!r}?")


def _with_rope_of(values: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """Return `rope` updated with the settings in `values`.

    As in transformers, the older `rope_scaling` wins.
    """
    beside = _without_nulls({key: values.get(key) for key in _UNSCALED_ROPE})
    rope = rope | beside
    for name in ("rope_parameters", "rope_scaling"):
        if values.get(name, {}) != {}:  # an override of null removes the scaling
            kept = {key: rope[key] for key in _UNSCALED_ROPE if key in rope}
            section = _section(values, name)  # it may hold settings for each kind of layer
            rope = kept | beside | _without_nulls(section.get("full_attention", section))
    return rope


# Files


def refuse_lfs_pointer(path: Path) -> None:
    """Reject a Git LFS pointer: the short text that replaces a large file in a clone made without Git LFS."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is only a Git LFS pointer; run git lfs pull in its folder")


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")  # some Windows editors write a byte-order mark
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise ValueError(f"{path.parent} has no {path.name}; give a model's complete folder") from None
    except OSError as error:
        raise ValueError(f"cannot read {path} ({error.strerror})") from None
    try:
        content = json.loads(data)
    except ValueError as error:
        refuse_lfs_pointer(path)
        raise ValueError(f"{path} is not valid JSON ({error}); fix it, or restore the original") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; use the model's own file")
    return content


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Read tokenizer_config.json. Its keys override those of the older special_tokens_map.json."""
    older = read_json_if_present(folder / "special_tokens_map.json")
    return older | read_json_if_present(folder / "tokenizer_config.json")


def _tokenizer_eos(folder: Path) -> int | None:
    """Return the id of the tokenizer's `eos_token`. The small files are searched first."""
    config = read_tokenizer_config(folder)
    eos = config.get("eos_token")
    if isinstance(eos, dict):  # older files describe the token, and newer ones give just its text
        eos = eos.get("content")
    if not isinstance(eos, str):
        return None
    for token_id, token in (config.get("added_tokens_decoder") or {}).items():
        if token.get("content") == eos:
            return int(token_id)

    saved = read_json_if_present(folder / "tokenizer.json")  # transformers 5 lists added tokens only here
    for token in saved.get("added_tokens") or ():
        if token.get("content") == eos:
            return int(token["id"])
    added = read_json_if_present(folder / "added_tokens.json")
    return (read_json_if_present(folder / "vocab.json") | added).get(eos)
