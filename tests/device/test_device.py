"""Choosing a device, and what is said when the card cannot be used."""

import glob
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nano_npu.device import Device, DeviceOptions, ascend, open_device
from nano_npu.device.ascend import ASCEND_DEFAULTS, check_versions


@pytest.mark.parametrize(
    ("ours", "theirs"), [("2.8.0+cpu", "2.8.0.post1"), ("2.13.0", "2.13.0+git1"), ("2.10.0", "2.10.0.post4")]
)
def test_matching_versions_pass(ours, theirs):
    assert check_versions(ours, theirs) is None


@pytest.mark.parametrize(
    ("ours", "theirs"), [("2.8.0", "2.8.0"), ("2.7.1", "2.7.1.post2"), ("2.10.0", "2.9.0")]
)
def test_old_or_mismatched_versions_are_refused(ours, theirs):
    with pytest.raises(RuntimeError, match=f"found torch {ours} and torch_npu {theirs}; install"):
        check_versions(ours, theirs)


@pytest.mark.parametrize(("name", "device_files"), [("npu", []), ("auto", ["/dev/davinci0"])])
def test_a_card_that_is_asked_for_or_present_never_becomes_the_cpu(name, device_files, monkeypatch):
    monkeypatch.setattr(glob, "glob", lambda _: device_files)
    monkeypatch.setattr(ascend.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match="needs torch_npu, which is not installed"):
        open_device(name, "auto", "bfloat16", 0, 0)


def test_an_older_chip_is_refused(monkeypatch):
    npu = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=id,
        get_device_name=lambda _: "Ascend310P3",
        get_soc_version=lambda: 202,
    )
    monkeypatch.setattr(ascend, "import_torch_npu", lambda: SimpleNamespace(npu=npu))
    with pytest.raises(RuntimeError, match="Ascend310P3 is not an Atlas A2"):
        open_device("npu", "auto", "bfloat16", 0, 0)


def test_without_cann_the_remedy_is_given_and_the_users_settings_stand(tmp_path):
    (tmp_path / "torch_npu.py").write_text(
        f"import os\nprint(*map(os.getenv, {list(ASCEND_DEFAULTS)}))\nraise ImportError('libhccl.so')"
    )
    script = "from nano_npu.device import open_device; open_device('auto', 'auto', 'bfloat16', 0, 0)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "TASK_QUEUE_ENABLE": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert result.stdout.split() == ["auto", "expandable_segments:True", "0"]
    assert "libhccl.so" in result.stderr.splitlines()[-1] and "set_env.sh" in result.stderr.splitlines()[-1]


def test_noise_that_is_made_ahead_is_used_once_and_never_for_a_seed():
    device = Device(DeviceOptions(), torch.device("cpu"))
    shapes = [(1, 500)] * 40 + [(2, 500), (1, 500), (1, 7), (1, 2**21 + 1)]
    drawn = [device.gumbel(shape, {}) for shape in shapes]
    assert [noise.shape for noise in drawn] == shapes
    assert len({noise[0, 0].item() for noise in drawn}) == len(drawn)
    assert not device.spare_noise  # a large batch's is not kept
    assert torch.cat(drawn[:40]).mean() == pytest.approx(np.euler_gamma, abs=0.04)

    seeded = device.gumbel((1, 500), {0: 7})
    device.gumbel((1, 500), {})
    assert torch.equal(device.gumbel((1, 500), {0: 7}), seeded)
