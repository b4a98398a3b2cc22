"""The cores and memory that this process may use, which in a container or a batch job are not the host's.

They set the default number of threads, the size of the buffer pool and ``scan``'s default memory budget.

Linux enforces such limits through *control groups* (cgroups): a tree of folders whose files hold the limits.
A process is bound by its own group and by every group above it. Version 1 has a tree for each *controller*
("cpu", "memory"), and version 2 has one tree for all. Where these files are absent, there is no such limit.
"""

import math
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

ROOT = Path("/")  # Tests point this at a made-up file system.
_ASSUMED_MEMORY = 8 << 30  # Bytes, on Windows, which has neither sysconf nor resource limits.

# A line of /proc/self/cgroup, such as "4:cpu,cpuacct:/job" in version 1, or "0::/job" in version 2.
_MEMBERSHIP = re.compile(r"^\d+:(?P<controllers>[^:\n]*):(?P<path>.*)$", re.MULTILINE)
# A line of /proc/self/mountinfo, such as "33 25 0:28 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu".
_MOUNT = re.compile(
    r"^(?:\S+ ){3}(?P<root>\S+) (?P<mount_point>\S+) .*- (?P<file_system>\S+) \S+ (?P<options>\S+)$",
    re.MULTILINE,
)


def affinity() -> set[int]:
    """Returns the numbers of the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores() -> int:
    """Returns how many threads can be kept busy: the allowed cores, or the CPU quota if that is lower."""
    count = len(affinity())
    return min(count, cpu_quota() or count)


@cache
def cpu_quota() -> int | None:
    """Returns the tightest cgroup quota of CPU time, rounded up to whole cores, or None if there is none."""
    quotas = []
    for group in _cgroup_folders("cpu"):
        # A quota is so many microseconds of CPU time in each period. Version 2 has both in one file.
        numbers = _positive_numbers(group / "cpu.max")
        if not numbers:
            numbers = _positive_numbers(group / "cpu.cfs_quota_us")
            numbers += _positive_numbers(group / "cpu.cfs_period_us")
        if len(numbers) == 2:
            quota, period = numbers
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def memory() -> int:
    """Returns the bytes that we may use: the least of physical memory, ulimits and cgroup limits."""
    if sys.platform == "win32":
        return _ASSUMED_MEMORY
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        soft_limit, _ = resource.getrlimit(kind)
        limits.append(soft_limit)
    for group in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _positive_numbers(group / name)
        # In version 1, this file also shows the limits of groups above the part of the tree that is mounted.
        stat = _read_or_empty(group / "memory.stat")
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", stat, re.MULTILINE))
    return min(limit for limit in limits if limit > 0)  # An unlimited resource is -1.


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control group and of those above it, in both cgroup versions."""
    group_by_file_system = {}
    for line in _MEMBERSHIP.finditer(_read_or_empty(ROOT / "proc/self/cgroup")):
        if not line["controllers"]:
            group_by_file_system["cgroup2"] = PurePosixPath(line["path"])
        elif controller in line["controllers"].split(","):
            group_by_file_system["cgroup"] = PurePosixPath(line["path"])

    for mount in _MOUNT.finditer(_read_or_empty(ROOT / "proc/self/mountinfo")):
        group = group_by_file_system.get(mount["file_system"])
        if group is None:
            continue
        if mount["file_system"] == "cgroup" and controller not in mount["options"].split(","):
            continue
        # A container may have only its own part of the tree mounted.
        mounted_part = _unescape(mount["root"])
        inside = group.relative_to(mounted_part) if group.is_relative_to(mounted_part) else PurePosixPath()
        mount_point = ROOT / _unescape(mount["mount_point"]).lstrip("/")
        for path in (inside, *inside.parents):
            yield mount_point / path


def _unescape(path: str) -> str:
    """Decodes the octal escapes in which mountinfo writes a path's spaces and other special characters."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _read_or_empty(path: Path) -> str:
    """Returns a file's text, or "" if it cannot be read, as on a system without cgroups."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _positive_numbers(path: Path) -> list[int]:
    """Returns the positive integers in a cgroup file. With no limit, it is absent or says "max" or -1."""
    return [int(word) for word in _read_or_empty(path).split() if word.isdecimal() and int(word) > 0]
