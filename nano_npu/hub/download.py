"""Downloading from the Hugging Face Hub or, if the environment says so, from ModelScope."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_MODELSCOPE_SWITCHES = ("VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE")


def download_files(model: str, revision: str | None, **patterns: Any) -> Path:
    """The folder in the hub's cache, with the files that match `allow_patterns` and no `ignore_patterns`."""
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
        if cached := getattr(error, "snapshot_path", None):  # offline, and what is missing may not be needed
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
