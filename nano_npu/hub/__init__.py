"""Finding a model's folder: on the disk, or on a hub, of which only the files that we read are fetched."""

import re
from pathlib import Path

from nano_npu.hub.download import download_files

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt"]
# Subfolders mostly hold other formats or earlier checkpoints, and "consolidated" the same weights again.
_UNWANTED = ["*/*", "consolidated*.safetensors*"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_LISTS_OF_WEIGHTS = ("*.safetensors.index.json", "quant_model_description*.json")


def find_folder(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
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

    at_top = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    folder = download_files(model, revision, allow_patterns=at_top, ignore_patterns=_UNWANTED)
    below = [_NAMED_TEMPLATES, "config.json"]  # the hub warns if nothing matches
    if weights:
        below += _weights_in_subfolders(folder)
    return download_files(model, revision, allow_patterns=below)


def _weights_in_subfolders(folder: Path) -> list[str]:
    """Those that the folder's own lists name."""
    names = set()
    for pattern in _LISTS_OF_WEIGHTS:
        for path in folder.glob(pattern):
            names.update(re.findall(r'"([^"/]+/[^"]+\.safetensors)"', path.read_text(errors="replace")))
    return sorted(names)
