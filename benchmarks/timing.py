"""The part that runs inside a contender's process: set a job up, time it, and keep its answer."""

import importlib
import sys
import time
import warnings

import numpy as np

_prepared = {}


def clock(run):
    start = time.perf_counter()
    answer = run()
    return time.perf_counter() - start, answer


def prepare(name, library, job, case, options):
    """Makes the first call, which compiles, and returns its seconds and its answer."""
    warnings.filterwarnings("error", ".*not compiled")
    run = getattr(importlib.import_module(f"benchmarks.contenders.{library}"), job)(case, **options)
    _prepared[name] = run
    first, answer = clock(run)
    return first, {key: np.array(value) for key, value in answer.items()}


def sample(name, seconds):
    """The times of at least one call, and of as many as fit. The first quarter only warms up."""
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        times.append(clock(_prepared[name])[0])
    return times[(len(times) + 2) // 4 :]


def forget():
    _prepared.clear()


def peak_memory():
    if sys.platform == "linux":  # there getrusage would count the parent's memory before the exec
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS
