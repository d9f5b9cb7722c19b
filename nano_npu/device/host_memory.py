"""The host memory that this process may still use, within its container's limits and its own rlimits."""

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Exceeding a limit kills the process or fails a step. A machine that is full would only evict cached files.
_ROOM_FOR_STEPS = 2**29  # bytes kept free under a limit, or half of what is left if that is less
_RLIMITS = {resource.RLIMIT_DATA: "VmData", resource.RLIMIT_AS: "VmSize"}  # and what each one counts


# For cgroups 2 and 1, by the controller's name in /proc/self/cgroup: the files of the limits, the file of
# the usage, and the prefix of the keys in memory.stat.
_CGROUP_FILES = {
    "": (["memory.max", "memory.high"], "memory.current", ""),
    "memory": (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"),
}


def free_host_memory(num_ranks: int = 1, root: Path = Path("/")) -> int:
    """Return the free bytes for one of `num_ranks` processes, which share the machine and the container."""
    if not (root / "proc/meminfo").exists():  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // num_ranks
    on_machine = _read_sizes(root / "proc/meminfo")["MemAvailable"] // num_ranks
    under_limits = [room // num_ranks for room in _room_in_cgroups(root)]
    for kind, counted in _RLIMITS.items():
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            under_limits.append(limit - _read_sizes(root / "proc/self/status")[counted])
    return min([on_machine, *(max(room - _ROOM_FOR_STEPS, room // 2) for room in under_limits)])


@contextmanager
def refusing_what_does_not_fit() -> Iterator[None]:
    """Turn any library's out-of-memory error on the host into a `ValueError` with advice. For start-up."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and os.strerror(errno.ENOMEM) not in str(error):
            raise
        raise ValueError(
            "the model does not fit in the host memory that this process may use; raise the limit of its "
            "container or of `ulimit`, or use a smaller or quantised model"
        ) from None


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the free bytes under each limit of this cgroup and its parents. A container may see only one."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_files, usage_file, prefix = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            stat = _read_sizes(folder / "memory.stat")
            # Cached files count as usage, but the kernel frees them when it must.
            cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            for name in limit_files:
                limit = _read(folder / name)
                if limit.isdigit():  # or else it is missing, or "max"
                    yield int(limit) - int(_read(folder / usage_file) or 0) + cached


def _read_sizes(path: Path) -> dict[str, int]:
    """Return sizes in bytes, from lines such as `VmData: 12 kB` and `active_file 4096`."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", _read(path), re.MULTILINE)
    return {name: int(number) * (1024 if in_kib else 1) for name, number, in_kib in lines}


def _read(path: Path) -> str:
    """Return a file's text, or "" if this kernel or sandbox does not show the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
