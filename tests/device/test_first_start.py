"""What a first start can meet, and what the engine then says."""

import os
import subprocess
import tempfile

import pytest
import torch

from nano_npu import cpu
from nano_npu.config import EngineError
from nano_npu.cpu import build
from nano_npu.device import open_device
from nano_npu.device.ascend import set_ascend_defaults
from nano_npu.operators.limits import A2, A3, LimitError
from nano_npu.operators.mc2 import check_mc2


@pytest.mark.parametrize("error_type", [RuntimeError, TypeError])
def test_an_operator_that_fails_at_its_first_call_is_named(error_type, monkeypatch):
    def failing(x):
        raise error_type("error code is 561002")

    monkeypatch.setattr(cpu, "npu_swiglu", failing)
    with pytest.raises(error_type, match=r"npu_swiglu failed.*--fallback-ops npu_swiglu.*561002"):
        open_device("cpu", "auto", "bfloat16", 0, 0).ops.npu_swiglu(torch.ones(1, 2))


@pytest.mark.parametrize(("given", "used"), [("0", "0"), ("2", "1")])
def test_a_task_queue_that_cannot_capture_is_overridden(given, used, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {"TASK_QUEUE_ENABLE": given})
    set_ascend_defaults()
    assert os.environ["TASK_QUEUE_ENABLE"] == used and ("TASK_QUEUE" in caplog.text) == (given != used)


@pytest.mark.parametrize(("num_ranks", "num_experts"), [(8, 128), (16, 512)])
def test_mc2_on_an_a2_is_stricter_before_cann_9(num_ranks, num_experts):
    check_mc2(A2, num_ranks, 2048, num_experts, 8)
    check_mc2(A3, num_ranks, 2048, num_experts, 8, is_before_cann_9=True)
    check_mc2(A2, 16, 2048, 384, 8, is_before_cann_9=True)
    with pytest.raises(LimitError, match=r"before CANN 9\.0"):
        check_mc2(A2, num_ranks, 2048, num_experts, 8, is_before_cann_9=True)


def test_a_profile_that_could_not_be_written_is_an_error(tmp_path):
    device = open_device("cpu", "auto", "bfloat16", 0, 0)
    with device.profile(str(tmp_path / "new")):
        torch.ones(1)
    (trace,) = (tmp_path / "new").iterdir()
    with pytest.raises(EngineError, match="cannot write a profile"), device.profile(str(trace / "in a file")):
        torch.ones(1)


def test_a_full_kernel_cache_makes_the_build_go_elsewhere(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    with build._build_folder(tmp_path) as folder:
        assert not folder.startswith(str(tmp_path))
    assert "No space left" in caplog.text and "XDG_CACHE_HOME" in caplog.text


def test_a_full_disk_is_not_blamed_on_the_compiler(monkeypatch, caplog):
    def load(flags):
        raise subprocess.CalledProcessError(1, "cc", stderr="ld: final link failed: No space left on device")

    monkeypatch.setattr(build, "load", load)
    assert not build.has_kernels.__wrapped__()
    assert "Free some disk space" in caplog.text and "gcc" not in caplog.text
