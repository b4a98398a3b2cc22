"""Gives each contender its own process, has them take turns, and checks that they agree."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .environments import python_for

ROOT = Path(__file__).parent.parent


class Contender(NamedTuple):
    title: str
    library: str  # a module of ``contenders``
    forms: tuple = ({},)  # it is tried in each, and the fastest counts


JAX_FORMS = {"hoist": False}, {"hoist": True}
CONTENDERS = {
    "loopgrad": Contender("loopgrad", "ours"),
    "eager": Contender("eager", "ours", ({"jit": False},)),
    "pytorch": Contender("PyTorch", "pytorch"),
    "loopgrad.torch": Contender("loopgrad.torch", "pytorch", ({"home": "loopgrad.torch"},)),
    "pytorch-loop": Contender("PyTorch", "torch_modules"),
    "loopgrad.torch.jit": Contender("loopgrad.torch.jit", "torch_modules"),
    "jax": Contender("JAX", "jax_scan", JAX_FORMS),
    "jax-0.4.31": Contender("JAX 0.4.31", "jax_scan", JAX_FORMS),
    "onnxruntime": Contender("ONNX Runtime", "onnx_runtime", ({"threads": 1}, {"threads": 0})),
    "statsmodels": Contender("statsmodels", "state_space"),
    "gcc": Contender("GCC", "exported_c", ({"compiler": "gcc"},)),
    "clang": Contender("Clang", "exported_c", ({"compiler": "clang"},)),
    "c-by-hand": Contender("C by hand", "by_hand"),
    "numpy": Contender("NumPy", "blas"),
}
TOLERANCE = 1e-3  # of each array's norm: float32 sums over 100,000 terms, in different orders
# Adam's first step is the gradient's sign, which rounding decides where the gradient is nearly 0.
TOLERANCES = {"change of the weights": 0.03}
ROUNDS = 3  # contenders take turns, so that a slow spell of the machine falls on all of them
BEHIND = 1.5  # a form that takes this many times as long as its contender's best gets no further turn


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
        library = CONTENDERS[self.who].library
        return Timing(*process.call("prepare", str(self), library, self.job, self.case, self.options))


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
        if answer.keys() != answers[first].keys():
            raise Disagreement(f"{case}: {who} gives {sorted(answer)}, but {first} {sorted(answers[first])}")
        for name, value in answer.items():
            expected = answers[first][name].astype(np.float64)
            error, norm = np.linalg.norm(value - expected), np.linalg.norm(expected)
            if not error <= TOLERANCES.get(name, TOLERANCE) * norm:  # written so that a NaN fails
                raise Disagreement(
                    f"{case}: {name!r} from {who} is {error:.3g} away from {first}'s, of norm {norm:.3g}"
                )


class Process(subprocess.Popen):
    """A contender's ``worker``, with ``cache`` as its folder of machine code."""

    def __init__(self, who, cache):
        command = [python_for(who), "-m", "benchmarks.worker", CONTENDERS[who].library]
        environment = os.environ | {"LOOPGRAD_CACHE": cache}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, env=environment)
        self.who = who

    def call(self, name, *arguments):
        pickle.dump((name, arguments), self.stdin, protocol=4)
        self.stdin.flush()
        if not self.stdout.peek(1):
            raise RuntimeError(f"{self.who}'s process ended with status {self.wait()}")
        failure, result = pickle.load(self.stdout)
        if failure:
            raise RuntimeError(f"{self.who} failed:\n{failure}")
        return result


class Bench(ExitStack):
    """One suite's run: the command's options, and the processes that it has started."""

    def __init__(self, options):
        super().__init__()
        self.options, self.processes = options, {}

    def select(self, cases):
        wanted = {part: getattr(self.options, part) for part in ("family", "cell", "size")}
        return [
            case
            for case in cases
            if all(not values or getattr(case, part) in values for part, values in wanted.items())
        ]

    def wants(self, who):
        return not self.options.only or who in self.options.only

    def select_ours(self, cases):
        """For the suites that have no peers."""
        return self.select(cases) if self.wants("loopgrad") else []

    def empty_cache(self):
        return self.enter_context(tempfile.TemporaryDirectory(prefix="loopgrad-benchmark-"))

    def forms(self, who, case):
        _, library, forms = CONTENDERS[who]
        if library != "jax_scan":
            return forms
        forms = getattr(case, "jax_forms", forms)
        return [*forms, *(form | {"unroll": unroll} for form in forms for unroll in self.options.unroll)]

    def time(self, *entries, rivals=False):
        """A timing for each entry, from its contender's standing process.

        With ``rivals``, a contender's entries are forms of one job, of which only the fastest matters.
        """
        own = {entry.who: [other for other in entries if other.who == entry.who] for entry in entries}
        for who in own.keys() - self.processes.keys():
            self.processes[who] = self.enter_context(Process(who, self.empty_cache()))

        def prepare(who):
            return {str(entry): entry.prepare(self.processes[who]) for entry in own[who]}

        with ThreadPoolExecutor() as pool:  # compilation is not timed here, so all do it at once
            timings = {name: timing for some in pool.map(prepare, own) for name, timing in some.items()}
        turns = {who: list(map(str, some)) for who, some in own.items()}
        for _ in range(ROUNDS):
            for who, names in turns.items():
                time.sleep(self.options.seconds / 5)  # the last contender's threads spin for a while
                for name in names:
                    timings[name].times += self.processes[who].call(
                        "sample", name, self.options.seconds / ROUNDS
                    )
                if rivals:
                    best = min(timings[name].median for name in names)
                    names[:] = [name for name in names if timings[name].median <= BEHIND * best]
        for who in own:
            self.processes[who].call("forget")
        for name, timing in timings.items():
            print(f"  {name}: {timing.median * 1e3:.3f} ms", file=sys.stderr)
        return [timings[str(entry)] for entry in entries]

    def time_afresh(self, entry, *, cache=None, again=0):
        """The first call, and ``again`` more, in a process that has done nothing else."""
        with Process(entry.who, cache or self.empty_cache()) as process:
            timing = entry.prepare(process)
            for _ in range(again):
                timing.times += process.call("sample", str(entry), 0)
            timing.peak = process.call("peak_memory")
        print(f"  {entry}: first call {timing.first * 1e3:.0f} ms", file=sys.stderr)
        return timing

    def race(self, job, case, contenders):
        """Each wanted contender's timing in its fastest form. Every form must give the same answer."""
        entries = [
            Entry(who, job, case, form)
            for who in contenders
            if self.wants(who)
            for form in self.forms(who, case)
        ]
        timings = self.time(*entries, rivals=True)
        check_agreement(case, {f"{e.who} {e.options or ''}": timing for e, timing in zip(entries, timings)})
        slowest_first = sorted(zip(entries, timings), key=lambda pair: -pair[1].median)
        return {entry.who: timing for entry, timing in slowest_first}
