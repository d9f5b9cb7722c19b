"""These tests need the real torch_npu, and run under tests/null_device/run.py."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("null_values") else ["*"]


@pytest.fixture
def values(monkeypatch):
    """`npu` tensors hold real values, and the card's limits are checked."""
    from null_values import computing

    monkeypatch.setenv("NANO_NPU_CHECK", "1")
    with computing():
        yield
