"""A contender's process: ``python -m benchmarks.worker LIBRARY`` sets jobs up and times them on request."""

import importlib
import os
import pickle
import sys
import time
import traceback
import warnings

import numpy as np

_prepared = {}


def clock(run):
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def prepare(name, library, job, case, options):
    """Makes the first call, which compiles, and returns its seconds and its answer."""
    warnings.filterwarnings("error", ".*not compiled")
    run, read = getattr(importlib.import_module(f"benchmarks.contenders.{library}"), job)(case, **options)
    _prepared[name] = run
    first, result = clock(run)
    return first, {key: np.array(value) for key, value in read(result).items()}


def sample(name, seconds):
    """The times of at least one call, and of as many as fit. The first quarter only warms up."""
    run, times, end = _prepared[name], [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        times.append(clock(run)[0])
    return times[(len(times) + 2) // 4 :]


def forget():
    _prepared.clear()


def peak_memory():
    if sys.platform == "linux":  # there getrusage would count the parent's memory before the exec
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS


def serve(library):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not fall among the replies
    if library == "jax_scan":
        from unittest.mock import Mock

        # The cells import loopgrad, which an older JAX's environment lacks. JAX never calls it.
        sys.modules["loopgrad"] = Mock()
    if library in ("pytorch", "torch_modules"):
        importlib.import_module("torch").set_flush_denormal(True)  # as XLA and our kernels do
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, globals()[name](*arguments)
        except Exception:
            reply = traceback.format_exc(), None
        pickle.dump(reply, replies, protocol=4)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
