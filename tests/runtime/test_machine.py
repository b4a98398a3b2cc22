"""Limits on cores and memory, read from made-up /proc and /sys trees."""

import subprocess
import sys

import pytest

import loopgrad as lg
from loopgrad.runtime import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")

MB = 1 << 20
V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "37 36 0:33 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "38 36 0:34 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "40 36 0:36 {0} /sys/fs/cgroup/memory rw master:9 - cgroup cgroup rw,memory\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
IN_V1 = "4:memory:{0}\n3:cpu,cpuacct:{0}\n2:cpuset:/elsewhere\n0::/\n"


def v1(folder, quota, limit):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100_000,
        f"memory/{folder}/memory.limit_in_bytes": limit,
    }


TREES = {
    "v2, a container": (V2, "0::/", {"cpu.max": "400000 100000", "memory.max": 64 * MB}, 4, 64),
    "v2, part of a core": (V2, "0::/", {"cpu.max": "20000 100000", "memory.high": 32 * MB}, 1, 32),
    "v2, no limit": (V2, "0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, None),
    "v2, more than there is": (V2, "0::/", {"cpu.max": "6400000 100000", "memory.max": 1 << 60}, 16, None),
    "v2, nested": (
        V2,
        "0::/job/step/task",
        {
            "job/cpu.max": "125000 50000",
            "job/memory.max": 96 * MB,
            "job/step/cpu.max": "800000 100000",
            "job/step/memory.max": 48 * MB,
            "job/step/task/memory.max": "max",
            "job/other/memory.max": MB,
        },
        3,
        48,
    ),
    "v1, nested": (
        V1.format("/"),
        IN_V1.format("/a/b"),
        v1("a", 200_000, 80 * MB) | v1("a/b", -1, 1 << 62),
        2,
        80,
    ),
    "v1, no limit": (V1.format("/"), IN_V1.format("/"), v1(".", -1, 9223372036854771712), 16, None),
    "v1, a container's part": (
        V1.format(r"/docker/a\040b"),
        IN_V1.format("/docker/a b/inner"),
        v1(".", 500_000, 64 * MB) | v1("inner", -1, 40 * MB),
        5,
        40,
    ),
    "v1, a limit out of sight": (
        V1.format("/pod/box"),
        IN_V1.format("/pod/box"),
        {"memory/memory.stat": f"cache 5\nhierarchical_memory_limit {24 * MB}\ntotal_rss 7"},
        16,
        24,
    ),
    "no control groups": ("", "", {}, 16, None),
}


@pytest.mark.parametrize("name", TREES)
def test_threads_and_memory_fit_the_control_group(name, tmp_path, monkeypatch):
    mounts, groups, files, threads, megabytes = TREES[name]
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(machine, "cpu_quota", machine.cpu_quota.__wrapped__)
    monkeypatch.setattr(machine, "affinity", lambda: set(range(16)))
    monkeypatch.setattr(lg.runtime.threads, "_chosen", None)
    monkeypatch.delenv("LOOPGRAD_THREADS", raising=False)
    whole = machine.memory()
    tree = {f"sys/fs/cgroup/{path}": content for path, content in files.items()}
    for path, content in (tree | {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    assert lg.get_threads() == threads
    assert machine.memory() == (megabytes * MB if megabytes else whole)


def test_the_budgets_fit_a_limit_on_the_address_space():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, resource.getrlimit(resource.RLIMIT_AS)[1]))
import loopgrad
print(loopgrad.runtime.machine.memory(), loopgrad.runtime.pool.POOL.limit)
"""
    memory, pool = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert memory == min(3 << 30, machine.memory()) and pool == memory // 16
