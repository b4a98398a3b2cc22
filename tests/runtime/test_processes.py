import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.graph import trace

SETUP = """
import os, sys, threading, numpy as np, loopgrad as lg
lg.set_threads(2)
def run(steps, f=np.tanh, H=64):
    w = np.eye(H, dtype="f4")
    return lg.scan(lambda h, _: (f(h @ w) + 1, None), np.ones((16, H), "f4"), steps=steps)[0]
right = run(2000)
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.mark.slow
@posix
def test_a_child_forked_while_another_thread_compiles_can_scan():
    code = """
busy = threading.Thread(target=lambda: [run(5, H=H) for H in range(20, 26)])
busy.start()
for _ in range(3):
    if (pid := os.fork()) == 0:
        os._exit(not (np.array_equal(run(2000), right) and np.isfinite(run(2000, np.sin)).all()))
    assert os.waitpid(pid, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", SETUP + code], check=True, timeout=120)


@pytest.mark.slow
@posix
@pytest.mark.parametrize(
    "scan",
    ["run(10**12)", "lg.scan(lambda h, _: (np.sin(np.roll(h, 1)), None), np.ones(50_000), steps=10**12)"],
    ids=["rows", "shares of one row"],
)
def test_ctrl_c_ends_a_scan_that_would_take_days(scan):
    code = f"""
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print("running", flush=True)
    {scan}
except KeyboardInterrupt:
    assert np.array_equal(run(2000), right)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.01  # every worker has gone to sleep
    print("stopped")
"""
    with subprocess.Popen([sys.executable, "-c", SETUP + code], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=120)[0] == "stopped\n"
        finally:
            process.kill()


def test_kernels_flush_subnormals_and_leave_the_caller_as_it_was():
    final, _ = lg.scan(lambda h, _: (h / 2, None), np.ones(3, np.float32), steps=135)
    assert not final.any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_a_step_past_the_limit_is_refused():
    def step(h, _):
        for _ in range(trace.MOST_OPERATIONS + 1):
            h = -h
        return h, None

    with pytest.raises(TypeError, match="at most 20,000 operations"):
        lg.scan(step, np.ones(3), steps=2)


@pytest.mark.slow
@posix
@pytest.mark.parametrize("product", ["a @ w", "np.linalg.solve(w, a)"])
def test_a_fork_while_another_thread_is_in_blas_hangs_neither_side(product):
    code = f"""
import signal
a, done = np.eye(300) + 0.001, threading.Event()
gradient = lg.grad(lambda w: np.sum({product}))
right = gradient(a)
def keep_busy():
    while not done.is_set():
        gradient(a)
for _ in range(2):
    threading.Thread(target=keep_busy).start()
try:
    for _ in range(12):
        if (pid := os.fork()) == 0:
            signal.alarm(100)
            os._exit(not np.allclose(gradient(a), right))
        assert os.waitpid(pid, 0)[1] == 0
finally:
    done.set()
"""
    subprocess.run([sys.executable, "-c", SETUP + code], check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_where_executable_memory_is_forbidden_a_scan_runs_in_numpy():
    code = """
import ctypes, sys, numpy as np, loopgrad as lg
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit(77)
cube = lambda w: lg.scan(lambda h, _: (h * w, None), np.ones(4), steps=3)[0].sum()
assert lg.value_and_grad(cube)(2.0) == (32, 48)
assert np.allclose(lg.cross_entropy(np.zeros((4000, 64)), np.zeros(4000, int)), np.log(64))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    if result.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert result.returncode == 0, result.stderr
    assert "forbids executable memory" in result.stderr
