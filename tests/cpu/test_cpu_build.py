"""Building the kernels: the cache, the check of a fresh build, and doing without a compiler."""

import logging
import os
import shutil
import subprocess
import sys

import pytest
import torch

from nano_npu import cpu
from nano_npu.cpu import build, native


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build.has_kernels.cache_clear()
    yield tmp_path / "nano-npu"
    build.has_kernels.cache_clear()


@pytest.fixture
def own_source(monkeypatch, tmp_path):
    folder = shutil.copytree(build.SOURCE.parent, tmp_path / "csrc")
    monkeypatch.setattr(build, "SOURCE", folder / build.SOURCE.name)
    return folder


def test_a_change_to_any_source_file_makes_a_new_build(own_source):
    builds = {build.cache_stem(["cc"])}
    sources = list(own_source.iterdir())
    for path in sources:
        path.write_text(path.read_text() + "\n")
        builds.add(build.cache_stem(["cc"]))
    assert len(builds) == 1 + len(sources)


def test_without_a_compiler_torch_does_the_work_and_says_so_once(monkeypatch, empty_cache, caplog):
    monkeypatch.setenv("CC", str(empty_cache / "no-compiler"))
    with caplog.at_level(logging.INFO, "nano_npu"):
        weight = cpu.pack(torch.eye(4).bfloat16(), "linear")
        assert cpu.argmax(cpu.linear(torch.tensor([[1.0, 3, 2, 0]]), weight))[1].tolist() == [1]
    assert len(caplog.records) == 1 and "Install gcc" in caplog.text


def test_only_the_first_build_is_announced_and_checked(own_source, empty_cache, caplog, monkeypatch):
    build.SOURCE.write_text("int answer(void) { return 42; }")
    checked = []
    monkeypatch.setattr(native, "use", id)  # this library has no kernels
    monkeypatch.setattr(build, "check_kernels", lambda: checked.append(True))
    with caplog.at_level(logging.INFO, "nano_npu"):
        assert [build.load([]).answer() for _ in range(2)] == [42, 42]
    assert len(checked) == 1
    assert len(caplog.records) == 1 and "Building the CPU kernels" in caplog.text


@pytest.mark.slow
def test_a_build_with_wrong_answers_gives_way_to_the_portable_one(own_source, empty_cache, caplog):
    wrong_root = "#include <math.h>\n#ifndef PORTABLE\n#define sqrtf(x) (x)\n#endif\n"
    build.SOURCE.write_text(wrong_root + build.SOURCE.read_text())
    seed = torch.get_rng_state()
    with cpu.warm_up(), torch.device("meta"):  # the check is deaf to its caller's modes
        assert build.has_kernels()
    assert torch.equal(seed, torch.get_rng_state())
    assert "failed their check" in caplog.text and "npu_rms_norm" in caplog.text
    (kept,) = empty_cache.iterdir()
    assert kept.name.startswith(os.path.basename(native.loaded().dll._name).removesuffix(".so"))
    y, _ = cpu.npu_rms_norm(torch.full((1, 4), 3.0), torch.ones(4))
    torch.testing.assert_close(y, torch.ones(1, 4))


def test_processes_build_at_once_and_fix_a_damaged_cache(tmp_path):
    source = tmp_path / "small.c"
    source.write_text("char table[99999] = {1}; int answer(void) { return 42; }")
    script = (
        "import pathlib; from nano_npu.cpu import build, native;"
        f"build.SOURCE = pathlib.Path({str(source)!r});"
        "native.use = id; build.check_kernels = dict;"  # this library has no kernels to check
        "assert build.load([]).answer() == 42"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}

    def build_thrice():
        builders = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(3)]
        assert [builder.wait() for builder in builders] == [0, 0, 0]
        (built,) = (tmp_path / "nano-npu").iterdir()
        return built

    built = build_thrice()
    whole = built.read_bytes()
    half = whole[: len(whole) // 2]
    for damaged in (b"", half, half.ljust(len(whole), b"\0")):
        built.write_bytes(damaged)
        assert build_thrice().read_bytes() == whole
