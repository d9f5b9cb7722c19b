"""The host memory that this process may still take, within the limits of its container and its own."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# Passing a limit kills the process or fails a step, where a full machine would only evict some files.
_ROOM_FOR_STEPS = 2**29  # bytes kept free under a limit, or half of what is left if that is less
_RLIMITS = {resource.RLIMIT_DATA: "VmData", resource.RLIMIT_AS: "VmSize"}  # and what each one counts


class _CgroupLayout(NamedTuple):
    """Where one version of cgroups keeps its numbers."""

    mount: str
    limit_files: tuple[str, ...]
    usage_file: str
    cached_files: tuple[str, ...]  # in memory.stat. They count as usage, but give way


_CGROUP_LAYOUTS = {  # by the controller's name in /proc/self/cgroup
    "": _CgroupLayout(
        mount="sys/fs/cgroup",
        limit_files=("memory.max", "memory.high"),
        usage_file="memory.current",
        cached_files=("active_file", "inactive_file"),
    ),
    "memory": _CgroupLayout(
        mount="sys/fs/cgroup/memory",
        limit_files=("memory.limit_in_bytes",),
        usage_file="memory.usage_in_bytes",
        cached_files=("total_active_file", "total_inactive_file"),
    ),
}


def free_host_memory(num_ranks: int = 1, root: Path = Path("/")) -> int:
    """Bytes for one of `num_ranks` processes, which share the machine and the container."""
    if not (root / "proc/meminfo").exists():  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // num_ranks
    on_machine = _read_sizes(root / "proc/meminfo")["MemAvailable"] // num_ranks
    under_limits = [room // num_ranks for room in _room_in_cgroups(root)]
    under_limits += _room_under_rlimits(root)
    return min([on_machine, *(max(room - _ROOM_FOR_STEPS, room // 2) for room in under_limits)])


@contextmanager
def refusing_what_does_not_fit() -> Iterator[None]:
    """Around a stage of start-up: a failure to get host memory, in any library's words, becomes a refusal."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and os.strerror(errno.ENOMEM) not in str(error):
            raise
        raise ValueError(
            "the model does not fit in the host memory that this process may use; raise the limit of its "
            "container or of `ulimit`, or take a smaller or quantised model"
        ) from None


def _room_under_rlimits(root: Path) -> Iterator[int]:
    for kind, counted in _RLIMITS.items():
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - _read_sizes(root / "proc/self/status")[counted]


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """The limits of the process's group and of all those above it. A container may see only the top one."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if layout := _CGROUP_LAYOUTS.get(controller):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield from _room_in_cgroup(root / layout.mount / folder, layout)


def _room_in_cgroup(folder: Path, layout: _CgroupLayout) -> Iterator[int]:
    for name in layout.limit_files:
        limit = _read(folder / name)
        if limit.isdigit():  # or else it is missing, or "max"
            stat = _read_sizes(folder / "memory.stat")
            cached = sum(stat.get(key, 0) for key in layout.cached_files)
            yield int(limit) - int(_read(folder / layout.usage_file) or 0) + cached


def _read_sizes(path: Path) -> dict[str, int]:
    """In bytes, from lines such as `VmData: 12 kB` and `active_file 4096`."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", _read(path), re.MULTILINE)
    return {name: int(number) * (1024 if in_kib else 1) for name, number, in_kib in lines}


def _read(path: Path) -> str:
    """Empty if this kernel or sandbox does not show the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
