"""Gives each contender its own process, has them take turns, and checks that they agree."""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

from .timing import measure

# Each contender's module, and the forms in which it is tried; the fastest one counts.
CONTENDERS = {
    "loopgrad": ("ours", [{}]),
    "pytorch": ("pytorch", [{}]),
    "jax": ("jax_scan", [{"hoist": False}, {"hoist": True}]),
    "onnxruntime": ("onnx_runtime", [{"threads": 1}, {"threads": 0}]),
    "numpy": ("blas", [{}]),
}
TOLERANCE = 1e-3  # of each array's norm: float32 sums over 100,000 terms, in different orders


class Disagreement(Exception):
    """Two contenders did not compute the same thing, so their times cannot be compared."""


def check_agreement(case, timings):
    """Compares every array of every answer with the first one's."""
    answers = {who: timing.answer for who, timing in timings.items()}
    first = next(iter(answers), None)
    for who, answer in answers.items():
        for name, value in answer.items():
            expected = answers[first][name].astype(np.float64)
            error, norm = np.linalg.norm(value - expected), np.linalg.norm(expected)
            if not error <= TOLERANCE * norm:  # written so that a NaN fails
                raise Disagreement(
                    f"{case}: {name!r} from {who} is {error:.3g} away from {first}'s, of norm {norm:.3g}"
                )


def use_cache(folder):
    os.environ["LOOPGRAD_CACHE"] = folder


class Bench(ExitStack):
    """One run: its filters, its time for each measurement, and the processes that it has started."""

    def __init__(self, only=(), cells=(), sizes=(), seconds=0.5):
        super().__init__()
        self.only, self.cells, self.sizes, self.seconds = only, cells, sizes, seconds
        self.processes = {}

    def select(self, cases):
        return [
            case
            for case in cases
            if (not self.cells or case.cell in self.cells) and (not self.sizes or case.size in self.sizes)
        ]

    def wants(self, who):
        return not self.only or who in self.only

    def empty_cache(self):
        return self.enter_context(tempfile.TemporaryDirectory(prefix="loopgrad-benchmark-"))

    def new_process(self, cache=None):
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, use_cache, (cache or self.empty_cache(),))

    def time(self, who, job, case, **options):
        """One measurement in the contender's standing process."""
        if who not in self.processes:
            self.processes[who] = self.enter_context(self.new_process())
        return self.ask(self.processes[who], who, job, case, options, self.seconds)

    def time_afresh(self, who, job, case, *, cache=None, seconds=0, **options):
        """One measurement in a process that has done nothing else."""
        with self.new_process(cache) as process:
            return self.ask(process, who, job, case, options, seconds)

    def ask(self, process, who, job, case, options, seconds):
        time.sleep(min(0.15, self.seconds))  # the last contender's threads spin for a while
        timing = process.submit(measure, CONTENDERS[who][0], job, case, options, seconds).result()
        label = " ".join([who, job, case.cell, case.size, *(f"{k}={v}" for k, v in options.items())])
        print(f"  {label}: {timing.median * 1e3:.2f} ms", file=sys.stderr)
        return timing

    def race(self, job, case, contenders):
        """Each wanted contender's timing in its fastest form. Every form must give the same answer."""
        tried, best = {}, {}
        for who in filter(self.wants, contenders):
            forms = {f"{who} {form or ''}": self.time(who, job, case, **form) for form in CONTENDERS[who][1]}
            best[who] = min(forms.values(), key=lambda timing: timing.median)
            tried |= forms
        check_agreement(case, tried)
        return best
