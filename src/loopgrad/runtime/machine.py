"""The cores and memory that this process may use, which in a container or a batch job are not the host's."""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def affinity() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cores() -> int:
    """How many threads can be kept busy."""
    count = len(affinity())
    return min(count, cpu_quota() or count)


@cache
def cpu_quota() -> int | None:
    """The tightest quota of CPU time, in cores rounded up, if there is one."""
    quotas = [
        _counts(group / "cpu.max")
        or _counts(group / "cpu.cfs_quota_us") + _counts(group / "cpu.cfs_period_us")
        for group in _groups("cpu")
    ]
    return min((-(-quota[0] // quota[1]) for quota in quotas if len(quota) == 2), default=None)


def memory() -> int:
    """Bytes of physical memory, or the tightest limit on this process; 8 GiB where the system is silent."""
    if sys.platform == "win32":
        return 8 << 30
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _counts(group / name)
        # In version 1 this shows the limits of groups above the mount too.
        stat = _read(group / "memory.stat")
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", stat, re.MULTILINE))
    return min(limit for limit in limits if limit > 0)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in cgroup versions 1 and 2."""
    own = {}
    for names, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _read(ROOT / "proc/self/cgroup"), re.MULTILINE):
        if not names or controller in names.split(","):
            own["cgroup" if names else "cgroup2"] = PurePosixPath(path)
    mounts = _read(ROOT / "proc/self/mountinfo")
    for top, place, kind, options in re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .*- (\S+) \S+ (\S+)$", mounts, re.MULTILINE
    ):
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have only its own part of the tree mounted.
            top = _unescaped(top)
            below = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
            for path in (below, *below.parents):
                yield ROOT / _unescaped(place).lstrip("/") / path


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _counts(path: Path) -> list[int]:
    """A file's positive numbers. With no limit, it is absent or says "max" or -1."""
    return [int(word) for word in _read(path).split() if word.isdecimal() and int(word)]
