from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of published configs, tokenizers and data sets that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def smollm():
    """The folder of the one real chat model, downloaded on first use."""
    from nano_npu.model_config import find_folder

    return find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
