from pathlib import Path

import pytest

from tests.support import tiny


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every feature is tried with every family. For those that add no part of their own, that is slow."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("family") in tiny.DERIVED_FAMILIES:
            item.add_marker(pytest.mark.slow)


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
    from nano_npu.hub import find_folder

    return find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
