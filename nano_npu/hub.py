"""Finds a model's folder, on disk or on a hub. Only the files that the engine reads are downloaded."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nano_npu.config import EngineConfig
from nano_npu.model_config import read_json

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt"]
# Subfolders mostly hold other formats or earlier checkpoints. "consolidated" files duplicate the weights.
_UNWANTED = ["*/*", "consolidated*.safetensors*"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_LISTS_OF_WEIGHTS = ("*.safetensors.index.json", "quant_model_description*.json")

_ADAPTER_SETTINGS = "adapter_config.json"
_BASE_WEIGHTS = re.compile(r"(?!adapter|\.).*\.safetensors|pytorch_model")

_MODELSCOPE_SWITCHES = ("VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE")


def with_folders(config: EngineConfig, *, weights: bool = True) -> EngineConfig:
    """Replace the names of the model, its adapter and its draft head with folders, which the engine needs."""
    weights = weights and config.load_format != "dummy"
    model = find_folder(config.model, config.revision, weights=weights)
    adapter = config.adapter and str(find_folder(config.adapter, weights=weights))
    if (model / _ADAPTER_SETTINGS).exists():
        adapter = adapter or str(model)
        model = _base_of(model, weights)
    drafts = config.speculative_config
    if drafts and drafts.model:
        drafts = replace(drafts, model=find_folder(str(drafts.model), weights=weights))
    return replace(config, model=str(model), adapter=adapter, speculative_config=drafts)


def _base_of(adapter: Path, weights: bool) -> Path:
    """Return the folder of an adapter's base model: its own folder, or else the model that it names."""
    has_weights = any(map(_BASE_WEIGHTS.match, os.listdir(adapter)))
    if (adapter / "config.json").exists() and (has_weights or not weights):
        return adapter
    settings = read_json(adapter / _ADAPTER_SETTINGS)
    try:
        return find_folder(
            str(settings.get("base_model_name_or_path")), settings.get("revision"), weights=weights
        )
    except ValueError as error:
        raise ValueError(
            f"{adapter} holds only a LoRA adapter; to merge it, give its base as the model and this folder "
            f"as `adapter`, because its base_model_name_or_path was not found: {error}"
        ) from None


def find_folder(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Return the folder of `model`, downloading it first if it is a hub name."""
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

    at_top = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    folder = download_files(model, revision, allow_patterns=at_top, ignore_patterns=_UNWANTED)
    below = [_NAMED_TEMPLATES, "config.json"]  # the hub warns if nothing matches
    if weights:
        below += _weights_in_subfolders(folder)
    return download_files(model, revision, allow_patterns=below)


def _weights_in_subfolders(folder: Path) -> list[str]:
    """Return the weight files in subfolders that the folder's index files name."""
    lists = [path.read_text(errors="replace") for each in _LISTS_OF_WEIGHTS for path in folder.glob(each)]
    return sorted(set(re.findall(r'"([^"/]+/[^"]+\.safetensors)"', "".join(lists))))


def download_files(model: str, revision: str | None, **patterns: Any) -> Path:
    """Download the files that match `allow_patterns` and not `ignore_patterns`. Returns their cache folder.

    They come from the Hugging Face Hub, or from ModelScope if an environment variable selects it.
    """
    from huggingface_hub import constants, snapshot_download  # slow to import, and a folder does not need it

    download: Callable[..., Any] = snapshot_download
    hub = "the hub"
    token_variable = "HF_TOKEN"
    if any(os.environ.get(name, "").lower() in ("1", "true") for name in _MODELSCOPE_SWITCHES):
        download = _modelscope_download()
        hub = "ModelScope"
        token_variable = "MODELSCOPE_API_TOKEN"

    try:
        return Path(download(model, revision=revision, local_files_only=constants.HF_HUB_OFFLINE, **patterns))
    except Exception as error:  # a hub's errors share no base class with those of its HTTP client
        reason = str(error).partition("\n")[0]
        if cached := getattr(error, "snapshot_path", None):  # offline; the missing files may not be needed
            logger.warning("using what is cached of %s: %s", model, reason)
            return Path(cached)
        raise ValueError(
            f"{model} is not a folder, and {hub} did not supply it ({reason}); "
            f"check the name, the revision and the network, or set {token_variable} for a gated model"
        ) from error


def _modelscope_download() -> Callable[..., Any]:
    try:
        from modelscope.hub.snapshot_download import snapshot_download
    except ImportError as error:
        raise ValueError(
            f"{' or '.join(_MODELSCOPE_SWITCHES)} is set, but ModelScope cannot be imported ({error}); "
            "run pip install modelscope"
        ) from error
    return snapshot_download
