"""FP8, AWQ, GPTQ and compressed-tensors: their libraries' own files, and the variants that those lack."""

from itertools import product

import pytest

from tests.support import formats
from tests.support.formats import PUBLISHED
from tests.support.quantized import engine


@pytest.fixture
def published(shared):
    return shared / "checkpoints/formats"


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_formats_in_float32(published, name):
    formats.check_published(published / name, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize("name, dtype", list(product(PUBLISHED, ["auto", "bfloat16"])))
def test_published_formats_in_16_bits(published, name, dtype, monkeypatch):
    monkeypatch.setenv("NANO_NPU_CHECK", str(int(dtype != "auto")))
    formats.check_published(published / name, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_formats_on_two_ranks(published, name):
    formats.check_published(published / name, dtype="float32", tp_size=2)


def test_activation_order_is_refused_by_name(published):
    with pytest.raises(ValueError, match=r"q_proj is quantised in activation order \(desc_act\)"):
        engine(published / "dense-gptq-desc-act-refusable")
