import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from loopgrad.compiler.codegen import disk_cache
from loopgrad.runtime import pool

PROGRAM = """
import numpy as np, loopgrad as lg
from loopgrad.compiler.codegen import native
from loopgrad.compiler import target
from loopgrad.compiler import tuning
compiled, real = [], native.machine_code
native.machine_code = lambda *args: compiled.append(1) or real(*args)
{setup}
def loss(w):
    return lg.scan(lambda h, x: (np.tanh(h @ w + x), None), np.zeros((2, 3)), np.ones((4, 2, 3)))[0].sum()
w = np.arange(9.0).reshape(3, 3) / 20
with lg.interpreted():
    right = lg.grad(loss)(w)
np.testing.assert_allclose(lg.grad(loss)(w), right, rtol=1e-12)
print(len(compiled))
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def start(folder, setup=""):
    command = [sys.executable, "-c", PROGRAM.format(setup=setup)]
    return subprocess.Popen(command, env=os.environ | {"LOOPGRAD_CACHE": str(folder)}, stdout=subprocess.PIPE)


def compilations(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return int(output)


@pytest.mark.slow
def test_processes_share_the_cache_and_survive_damage(tmp_path):
    folder = tmp_path / "kernels"
    assert sum(map(compilations, [start(folder), start(folder)])) >= 2
    assert compilations(start(folder)) == 0
    first, second, *others = folder.iterdir()
    first.write_bytes(first.read_bytes()[:-40] + bytes(39) + b"\1")
    second.write_bytes(b"")
    assert compilations(start(folder)) == 2
    assert compilations(start(folder)) == 0
    other_cpu = "tuning.host = lambda: target.Target(target.host().triple, 'generic', '')"
    assert compilations(start(folder, other_cpu)) == 2 + len(others)


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_costs_only_compiling(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert compilations(start(tmp_path / "file" / "kernels")) == compilations(start(tmp_path / "new")) >= 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPGRAD_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@posix
def test_only_entries_that_nobody_else_could_write_are_run(folder, monkeypatch):
    disk_cache.write("a", b"code")
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    assert disk_cache.read("a") == b"code"
    entry.chmod(0o666)
    assert disk_cache.read("a") is None
    entry.chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert disk_cache.read("a") is None


def test_an_entry_under_another_name_is_not_run(folder):
    disk_cache.write("a", b"code")
    (folder / "a.kernel").rename(folder / "b.kernel")
    assert disk_cache.read("b") is None


def test_the_oldest_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2500)
    for age, key in enumerate("abc"):
        disk_cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (1000 - age, 1000 - age))
    (folder / "notes.txt").write_bytes(bytes(5000))
    disk_cache.write("0", bytes(1000))
    assert sorted(path.name for path in folder.iterdir()) == ["0.kernel", "a.kernel", "notes.txt"]


def test_the_pool_reuses_a_block_only_when_every_view_has_died():
    lender = pool.Pool(limit=1 << 20)
    array = lender.lend(1 << 16)
    address, view = array.ctypes.data, np.ndarray((10,), np.float32, array)[2:]
    del array
    other = lender.lend(1 << 16)
    assert other.ctypes.data != address
    del view
    assert lender.lend(1 << 16).ctypes.data == address


def test_the_pool_is_bounded():
    lender = pool.Pool(limit=1 << 20)
    arrays = [lender.lend(size << 16) for size in range(1, 20)]
    del arrays
    assert 0 < lender.idle_bytes <= 1 << 20


def test_trimming_passes_over_an_entry_that_has_vanished(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 0)
    (tmp_path / f"gone{disk_cache.SUFFIX}").symlink_to(tmp_path / "nothing")
    (old := tmp_path / f"old{disk_cache.SUFFIX}").write_bytes(b"code")
    disk_cache.trim()
    assert not old.exists()


INTERRUPTED = """
import gc, numpy as np, loopgrad as lg
from loopgrad.compiler.codegen import native

def interrupted(module, machine):
    raise KeyboardInterrupt

def attempt():
    try:
        lg.jit(np.negative)(np.ones(9))
    except KeyboardInterrupt as error:
        kept = error  # this frame, the traceback and the half-compiled module now form a cycle

lg.set_threads(1)
gc.disable()
real, native.machine_code = native.machine_code, interrupted
attempt()
gc.collect()
native.machine_code = real
print(lg.jit(np.negative)(np.ones(9))[0])
"""


@pytest.mark.slow
def test_ctrl_c_while_compiling_leaves_nothing_that_crashes_when_it_is_collected(tmp_path):
    # With MALLOC_PERTURB_, glibc spoils freed memory, so that any use of it is noticed.
    env = os.environ | {"LOOPGRAD_CACHE": str(tmp_path), "MALLOC_PERTURB_": "165"}
    result = subprocess.run([sys.executable, "-c", INTERRUPTED], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "-1.0\n")
