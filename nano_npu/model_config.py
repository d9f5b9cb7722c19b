"""Finding a model's folder and reading its JSON files, in whichever spelling they were saved."""

import json
import re
from pathlib import Path
from typing import Any

from nano_npu.request import SamplingParams, as_token_ids

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt"]
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def find_folder(model: str, *, weights: bool = True) -> Path:
    """The folder of `model`, downloaded first if it is a hub name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise ValueError(f"{model} is a file; give the folder that holds the model's config.json")
    is_hub_name = model.count("/") == 1 and not model.startswith(("/", ".", "~"))
    if not is_hub_name:
        raise ValueError(
            f"the model folder {model} does not exist; give a folder or a hub name like Qwen/Qwen3-0.6B"
        )

    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise ValueError(
            f"{model} is not a folder, and the hub did not supply it ({str(error).splitlines()[0]}); "
            "check the name and the network, or set HF_TOKEN for a gated model"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(f"{path.parent} has no {path.name}; give a model's complete folder") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; download it again")
    return content


def _with_numbers(value: Any) -> Any:
    """Some tools write 4096 as 4096.0 or "4096", which could not be a tensor's size."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", value):
        value = float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**31:
        return int(value)
    return value


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _tokenizer_eos(tokenizer_config: dict[str, Any]) -> list[int]:
    eos = tokenizer_config.get("eos_token")
    if isinstance(eos, dict):  # older files describe the token, and newer ones give just its text
        eos = eos.get("content")
    added_tokens = tokenizer_config.get("added_tokens_decoder") or {}
    return [int(token_id) for token_id, token in added_tokens.items() if token.get("content") == eos]


class ModelConfig:
    """config.json's keys as attributes, with a multimodal model's `text_config` lifted to the top."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        top = _with_numbers(read_json(folder / "config.json"))
        # The top level wins: transformers writes a contrary `tie_word_embeddings` into `text_config`.
        self.values = _without_nulls(top.get("text_config") or {}) | _without_nulls(top)
        self.generation = _with_numbers(_read_optional_json(folder / "generation_config.json"))
        self._tokenizer_eos = _tokenizer_eos(_read_optional_json(folder / "tokenizer_config.json"))

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):  # pickle and copy probe for such names
            raise AttributeError(key)
        if key not in self.values:
            raise ValueError(f"{self.folder / 'config.json'} has no {key!r}; use the model's own file")
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    @property
    def architecture(self) -> str | None:
        names = self.get("architectures")
        return names[0] if names else None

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
        """Of the routed kind, in each layer that has any; 0 in a dense model."""
        return self.get("num_experts") or self.get("num_local_experts") or self.get("n_routed_experts", 0)

    @property
    def rope(self) -> dict[str, Any]:
        """The rotary settings as transformers 5 spells them."""
        rope = self.get("rope_parameters", {}) | self.get("rope_scaling", {})
        defaults = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": self.get("rope_theta", 10000.0),
            "partial_rotary_factor": self.get("partial_rotary_factor", 1.0),
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        return defaults | _without_nulls(rope)

    @property
    def context_len(self) -> int:
        """The longest sequence that the model was made for."""
        rope = self.rope
        if rope["rope_type"] != "yarn":
            return self.max_position_embeddings
        # YaRN is often added to a config by hand, with `max_position_embeddings` left as it was.
        stretched = int(rope.get("factor", 1) * rope["original_max_position_embeddings"])
        return max(self.max_position_embeddings, stretched)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        # A chat model's config.json may know only the end of a text, and its tokenizer the end of a turn.
        tokens: list[int] = []
        for ids in (self.generation.get("eos_token_id"), self.get("eos_token_id"), self._tokenizer_eos):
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
            raise ValueError(f"mend {self.folder / 'generation_config.json'}: {error}") from None
        return given
