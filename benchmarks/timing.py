"""The part that runs inside a contender's process: set a job up, time it, and keep its answer."""

import importlib
import statistics
import sys
import time
import warnings
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Timing:
    first: float  # seconds for the first call, compilation included
    median: float  # seconds for a call once warm
    peak: int  # the most bytes that the process has held so far
    answer: dict


def clock(run):
    start = time.perf_counter()
    answer = run()
    return time.perf_counter() - start, answer


def repeat(run, seconds, at_least):
    times = []
    end = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < end:
        times.append(clock(run)[0])
    return times


def peak_memory():
    if sys.platform == "linux":  # there getrusage would count the parent's memory before the exec
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS


def measure(library, job, case, options, seconds):
    """Times a job for about ``seconds``; with 0, only its first call."""
    warnings.filterwarnings("error", ".*not compiled")
    run = getattr(importlib.import_module(f"benchmarks.contenders.{library}"), job)(case, **options)
    first, answer = clock(run)
    answer = {name: np.array(value) for name, value in answer.items()}
    times = [first]
    if seconds:
        warm = repeat(run, seconds / 4, at_least=1)
        times = repeat(run, seconds, at_least=5 if warm[-1] < seconds else 3)
    return Timing(first, statistics.median(times), peak_memory(), answer)
