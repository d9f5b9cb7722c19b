"""The memory that a cache on the host may take, from files as Linux writes them."""

import mmap
import resource

import pytest
import torch

from nano_npu.device.host_memory import free_host_memory, refusing_what_does_not_fit

GIB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal:  {2**27} kB\nMemAvailable:   {2**26} kB\n"}  # 64 GiB are free
POD = "sys/fs/cgroup/pod"


def free(root, files, num_ranks=1):
    for name, content in (MACHINE | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return free_host_memory(num_ranks, root) / GIB


@pytest.fixture(autouse=True)
def rlimits(monkeypatch):
    limits = {}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2)
    return limits


def test_without_limits_the_ranks_share_the_machine(tmp_path):
    assert free(tmp_path, {}, num_ranks=4) == 16


def test_a_limit_on_a_group_above_counts_and_cached_files_give_way(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/container",
        f"{POD}/container/memory.max": "max",
        f"{POD}/memory.max": 8 * GIB,
        f"{POD}/memory.current": 7 * GIB,
        f"{POD}/memory.stat": f"active_file {4 * GIB}\ninactive_file {2 * GIB}\nfile_mapped {GIB}",
    }
    assert free(tmp_path, files) == 7 - 0.5
    assert free(tmp_path, files, num_ranks=2) == 3.5 - 0.5


def test_an_older_container_sees_its_group_at_the_top(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB // 2,
    }
    assert free(tmp_path, files) == 0.25


@pytest.mark.parametrize(("kind", "expected"), [(resource.RLIMIT_DATA, 2.5), (resource.RLIMIT_AS, 1.5)])
def test_each_rank_has_its_own_rlimit(tmp_path, rlimits, kind, expected):
    rlimits[kind] = 4 * GIB
    status = f"Name:\tpython\nVmSize:\t {2**21} kB\nVmData:\t {2**20} kB"
    assert free(tmp_path, {"proc/self/status": status}, num_ranks=2) == expected


@pytest.mark.parametrize(
    "allocate", [bytes, lambda size: mmap.mmap(-1, size), lambda size: torch.empty(size, dtype=torch.uint8)]
)
def test_each_librarys_failure_to_allocate_is_a_refusal(allocate):
    with pytest.raises(ValueError, match="does not fit"), refusing_what_does_not_fit():
        allocate(2**60)
    with pytest.raises(RuntimeError, match="negative"), refusing_what_does_not_fit():
        torch.empty(-1)
