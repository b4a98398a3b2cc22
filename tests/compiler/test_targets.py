import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.compiler import Executable
from loopgrad.compiler.codegen import native
from loopgrad.compiler.target import host
from loopgrad.graph.trace import to_graph
from tests.support import harness


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", harness.X86)
@pytest.mark.parametrize("seed", harness.seeds(range(6), quick=1))
def test_random_steps_run_with_guards(name, seed):
    if name not in harness.runnable():
        pytest.skip(f"this CPU has no {name}")
    harness.check(100 * len(name) + seed, harness.runnable()[name])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the guards need mprotect")
def test_the_guards_stop_a_stray_read():
    code = (
        "import ctypes, numpy as np; from tests.support.harness import fenced;"
        "x = fenced((3,), np.dtype('f4'), True); print(ctypes.string_at(x.ctypes.data, 12), flush=True);"
        "ctypes.string_at(x.ctypes.data, 13)"
    )
    root = str(harness.__file__).rpartition("tests")[0]
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=root)
    assert result.stdout and result.returncode < 0


def busy_loss(p, xs, ids):
    """A step with every kind of code in it."""

    def step(h, x):
        x, i = x
        a = lg.take(p["table"], i) + h @ p["w"] + x
        parts = [np.sin(a), np.tan(a), np.floor(a), a % 0.7, abs(a) ** 1.3, np.sqrt(np.cosh(a)), np.arctan(a)]
        h = np.tanh(sum(parts)) * lg.softmax(a)
        return h, lg.cross_entropy(h, i) + (i // 2) ** i + np.log1p(np.argmax(a, -1))

    return lg.scan(step, np.zeros_like(xs[0]), (xs, ids), lengths=[3, 1, 2])[1].sum()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", harness.TARGETS)
def test_code_for_every_target_verifies_and_calls_nothing_outside(name, monkeypatch):
    listings = []

    stub = native.new_machine(host()).emit_object(
        native.llvm.parse_assembly("define void @kernel() { ret void }")
    )

    def listed(module, machine):
        listings.append(machine.emit_assembly(module))
        return stub

    def loss(p, xs, ids):
        return busy_loss(p, xs, ids) + np.max(np.cumsum(xs[0] @ p["w"], 0))

    monkeypatch.setattr(native, "machine_code", listed)
    monkeypatch.setattr(native.disk_cache, "read", lambda key: None)
    monkeypatch.setattr(native.disk_cache, "write", lambda key, code: None)
    p = {"table": np.ones((5, 21), np.float32), "w": np.ones((21, 21), np.float32)}
    xs, ids = np.ones((3, 3, 21), np.float32), np.ones((3, 3), int)
    graph, _ = to_graph(
        lambda *w: lg.grad(loss)(dict(zip(p, w)), xs, ids).values(), p.values(), fixed=True, keeps_loops=True
    )
    target = replace(harness.TARGETS[name], features=harness.TARGETS[name].features + ",")  # shares no code
    with harness.using(harness.Tuning(target)):
        Executable(graph)
    assert len(listings) > 8
    assert (
        sum({"sse2": "mulps", "avx2": "ymm", "avx512": "zmm", "aarch64": "fmla"}[name] in x for x in listings)
        > 2
    )
    for text in listings:
        assert not re.search({"sse2": "ymm|vmul", "avx2": "zmm"}.get(name, "(?!)"), text)
        # Calls go by absolute address, so every symbol whose address is taken must be defined here.
        named = re.findall(r"(?:movabsq\s+\$|:abs_g0_nc:|\bcallq\s+|\tbl\t|:got:)([A-Za-z_]\w*)", text)
        assert set(named) <= set(re.findall(r"^(\w+):", text, re.MULTILINE))
