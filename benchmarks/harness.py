"""Gives each contender its own process, has them take turns, and checks that they agree."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from .timing import forget, peak_memory, prepare, sample

# Each contender's module, and the forms in which it is tried; the fastest one counts.
CONTENDERS = {
    "loopgrad": ("ours", [{}]),
    "pytorch": ("pytorch", [{}]),
    "jax": ("jax_scan", [{"hoist": False}, {"hoist": True}]),
    "onnxruntime": ("onnx_runtime", [{"threads": 1}, {"threads": 0}]),
    "numpy": ("blas", [{}]),
}
TOLERANCE = 1e-3  # of each array's norm: float32 sums over 100,000 terms, in different orders
ROUNDS = 3  # contenders take turns, so that a slow spell of the machine falls on all of them


@dataclass(frozen=True)
class Entry:
    """Who runs which job on which case."""

    who: str
    job: str
    case: object
    options: dict = field(default_factory=dict)

    def __str__(self):
        options = (f"{name}={value}" for name, value in self.options.items())
        return " ".join([self.who, self.job, self.case.cell, self.case.size, *options])

    def prepare(self, process):
        library, _ = CONTENDERS[self.who]
        return process.submit(prepare, str(self), library, self.job, self.case, self.options).result()


@dataclass
class Timing:
    first: float  # seconds for the first call, compilation included
    answer: dict
    times: list = field(default_factory=list)  # seconds for each later call
    peak: int | None = None  # the most bytes that its process held, if it had one to itself

    @property
    def median(self):
        return statistics.median(self.times)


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

    def __init__(self, only=(), cells=(), sizes=(), seconds=0.4):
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

    def select_ours(self, cases):
        """For the suites that have no peers."""
        return self.select(cases) if self.wants("loopgrad") else []

    def empty_cache(self):
        return self.enter_context(tempfile.TemporaryDirectory(prefix="loopgrad-benchmark-"))

    def new_process(self, cache=None):
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, use_cache, (cache or self.empty_cache(),))

    def process(self, who):
        if who not in self.processes:
            self.processes[who] = self.enter_context(self.new_process())
        return self.processes[who]

    def time(self, *entries):
        """A timing for each entry, from its contender's standing process."""
        timings = [Timing(*entry.prepare(self.process(entry.who))) for entry in entries]
        for _ in range(ROUNDS):
            for entry, timing in zip(entries, timings):
                time.sleep(self.seconds / 5)  # the last contender's threads spin for a while
                turn = self.process(entry.who).submit(sample, str(entry), self.seconds / ROUNDS)
                timing.times += turn.result()
        for entry, timing in zip(entries, timings):
            self.process(entry.who).submit(forget).result()
            print(f"  {entry}: {timing.median * 1e3:.2f} ms", file=sys.stderr)
        return timings

    def time_afresh(self, entry, *, cache=None, again=False):
        """The first call, and with ``again`` the second, in a process that has done nothing else."""
        with self.new_process(cache) as process:
            timing = Timing(*entry.prepare(process))
            if again:
                timing.times = process.submit(sample, str(entry), 0).result()
            timing.peak = process.submit(peak_memory).result()
        print(f"  {entry}: first call {timing.first * 1e3:.0f} ms", file=sys.stderr)
        return timing

    def race(self, job, case, contenders):
        """Each wanted contender's timing in its fastest form. Every form must give the same answer."""
        wanted = filter(self.wants, contenders)
        entries = [Entry(who, job, case, form) for who in wanted for form in CONTENDERS[who][1]]
        timings = self.time(*entries)
        check_agreement(case, {f"{e.who} {e.options or ''}": timing for e, timing in zip(entries, timings)})
        slowest_first = sorted(zip(entries, timings), key=lambda pair: -pair[1].median)
        return {entry.who: timing for entry, timing in slowest_first}
