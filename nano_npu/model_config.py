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
    if model.startswith(("/", ".", "~")) or model.count("/") != 1:
        raise ValueError(
            f"the model folder {model} does not exist; give a folder or a hub name like Qwen/Qwen3-0.6B"
        )

    from huggingface_hub import snapshot_download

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
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**31 else value


def _tokenizer_eos(path: Path) -> list[int]:
    config = read_json(path) if path.exists() else {}
    eos = config.get("eos_token")
    text = eos.get("content") if isinstance(eos, dict) else eos
    listed = config.get("added_tokens_decoder") or {}
    return [int(token_id) for token_id, token in listed.items() if token.get("content") == text]


class ModelConfig:
    """config.json's keys as attributes, with a multimodal model's `text_config` lifted to the top."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        top = _with_numbers(read_json(folder / "config.json"))
        # The top level wins: transformers writes a contrary `tie_word_embeddings` into `text_config`.
        pairs = [*(top.get("text_config") or {}).items(), *top.items()]
        self.values = {key: value for key, value in pairs if value is not None}
        generation = folder / "generation_config.json"
        self.generation = _with_numbers(read_json(generation)) if generation.exists() else {}
        self._tokenizer_eos = _tokenizer_eos(folder / "tokenizer_config.json")

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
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
        return defaults | {key: value for key, value in rope.items() if value is not None}

    @property
    def context_len(self) -> int:
        """The longest sequence that the model was made for."""
        rope = self.rope
        stretch = rope.get("factor", 1) if rope["rope_type"] == "yarn" else 0
        return max(self.max_position_embeddings, int(stretch * rope["original_max_position_embeddings"]))

    @property
    def eos_token_ids(self) -> frozenset[int]:
        # A chat model's config.json may know only the end of a text, and its tokenizer the end of a turn.
        found = (self.generation.get("eos_token_id"), self.get("eos_token_id"), self._tokenizer_eos)
        lists = [ids if isinstance(ids, list) else [ids] for ids in found if ids is not None]
        tokens = [token for ids in lists for token in as_token_ids(f"eos_token_id in {self.folder}", ids)]
        return frozenset(token for token in tokens if 0 <= token < self.vocab_size)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The `SamplingParams` that generation_config.json recommends."""
        given = {
            key: self.generation[key] for key in _SAMPLING_DEFAULTS if self.generation.get(key) is not None
        }
        try:
            SamplingParams(**given)
        except ValueError as error:
            raise ValueError(f"mend {self.folder / 'generation_config.json'}: {error}") from None
        return given
