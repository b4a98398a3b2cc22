"""Random steps, compiled and compared with the plain loop and with finite differences.

    python -m tests.support.random_steps --seeds 0 1000

tries seeds 0 to 999 and prints each failing step as source. ``--show`` prints every step before it runs.
The steps of the seeds from 1000000 on hold ``while_loop`` and ``cond``.
"""

import argparse
import faulthandler
import re
import sys
import traceback
import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from unittest import mock

import numpy as np

import loopgrad as lg
from loopgrad.autodiff import scanning
from loopgrad.graph import check as graph_check
from loopgrad.pytree import map_leaves
from tests.support import oracle
from tests.support.numpy_calls import NAMES
from tests.support.step_writer import StepWriter

# (T, B), with None for no batch axis. The long and the wide ones cross chunks and fill several threads.
SIZES = [(0, 3), (1, 1), (1, 5), (2, 2), (3, 3), (4, 4), (5, 1), (5, 7), (7, 8), (6, 9), (4, 17), (3, 33)]
SIZES += [(0, None), (1, None), (6, None), (70, None), (2, 130), (20, 13), (40, 70), (270, 1), (130, 3)]
COMPILED_CONTROL_FLOW = {"while_loop": lg.while_loop, "cond": lg.cond, "each": lg.vmap}
FIRST_WITH_CONTROL_FLOW = 1_000_000  # the seeds from here on have while_loop and cond in their steps


def tied(result):
    """Each output made to depend on the state, since a sum of closed-over values alone is a constant."""
    state, ys = result
    never = np.isnan(state["h0"].reshape(len(state["h0"]), -1)[:, 0])
    return state, map_leaves(lambda y: y + never.reshape(-1, *[1] * (y.ndim - 1)), ys)


def sum_outputs(result, axis):
    return result[0], map_leaves(lambda y: y.sum(axis), result[1])


@dataclass
class Trial:
    source: str
    weights: dict  # the arrays that are differentiated, by kind and name
    fixed: dict  # and those that are not
    options: dict
    threads: int
    tolerance: float
    second_order: bool
    unrolled: bool = True  # whether a scan in the step may be
    summed: bool = False  # with lengths: the step adds up its outputs over the rows
    mapped: bool = False  # whether the whole scan is also run under vmap, on two sets of weights

    def __str__(self):
        names = " ".join(name for arrays in self.weights.values() for name in arrays)
        T = len(next(iter((self.weights["x"] | self.fixed["x"]).values())))
        options = self.options | {"summed": self.summed, "unrolled": self.unrolled, "mapped": self.mapped}
        return f"{self.source}\n# T = {T}, {options}, {self.threads} threads; gradients for {names}"

    @cached_property
    def code(self):
        return compile(self.source, "<random step>", "exec")

    def run(self, weights, *, compiled, float32=np.float32):
        scope = NAMES | {"float32": float32, "float64": np.float64}
        scope["scan"] = lg.scan if compiled else oracle.loop
        scope |= COMPILED_CONTROL_FLOW if compiled else oracle.PLAIN_CONTROL_FLOW
        exec(self.code, scope)
        fixed = self.fixed if float32 is np.float32 else oracle.cast(self.fixed, float32)
        w, r, h, x = (dict(sorted((weights[kind] | fixed[kind]).items())) for kind in "wrhx")
        step, options = partial(scope["step"], w), dict(self.options)
        if compiled and self.summed:
            return lg.scan(lambda h, x: sum_outputs(tied(step(r, h, x)), 0), h, x, **options)
        if compiled:
            return lg.scan(partial(step, r), h, x, **options)
        if (lengths := options.pop("lengths", None)) is None:
            return oracle.loop(partial(step, r), h, x, **options)
        result = oracle.loop_by_rows(
            lambda rows: partial(step, {k: r[k][rows] for k in r}), h, x, lengths, **options
        )
        return sum_outputs(result, 1) if self.summed else result

    def outcome(self, weights, *, compiled):
        run = partial(self.run, compiled=compiled)
        results, gradients = oracle.results_and_gradients(run, weights)
        found = {"without grad": run(weights), "under grad": results, "gradient": gradients}
        if self.second_order:
            found["curvature"] = oracle.curvature(
                lambda p: oracle.score(run(p)), weights, oracle.direction(weights)
            )
        if self.mapped:
            both = map_leaves(lambda a: np.stack([a, a * a.dtype.type(0.9)]), weights)
            each = lg.vmap if compiled else oracle.one_by_one
            found["under vmap"] = each(partial(oracle.results_and_gradients, run))(both)
        return found


@np.errstate(all="ignore")
def generate(seed, calls=False):
    rng = np.random.default_rng(seed)
    control_flow = seed >= FIRST_WITH_CONTROL_FLOW
    # The plain loop takes the rows of such a step one by one, which is slow.
    sizes = [(T, B) for T, B in SIZES if T * (B or 1) <= 16] if control_flow else SIZES
    T, B = sizes[rng.integers(len(sizes))]
    dtypes = [[np.float32], [np.float64], [np.float32, np.float64]][rng.choice(3, p=[0.45, 0.4, 0.15])]
    apart = B is not None and T * B <= 400 and rng.random() < 0.4
    writer = StepWriter(rng, T, () if B is None else (B,), dtypes, apart, calls)
    operations = writer.choose([2, 6, 12, 20] if T < 50 and not control_flow else [2, 6])
    source = writer.compose(operations, control_flow)

    options = {"lengths": rng.integers(T + 1, size=B).tolist()} if apart else {}
    for name, values in {"reverse": [True], "truncate": [1, 2, 3, 16], "memory": [0, 3000, 100_000]}.items():
        if writer.chance(0.25):
            options[name] = writer.choose(values)
    if apart:
        for x in writer.arrays["x"].values():
            x[np.arange(T)[:, None] >= options["lengths"]] = np.nan if x.dtype.kind == "f" else 10**9

    weights, fixed = ({kind: {} for kind in "wrhx"} for _ in range(2))
    for kind, arrays in writer.arrays.items():
        share = writer.choose([0.3, 0.8, 1])
        for name, a in arrays.items():
            wanted = name in writer.trained or (a.dtype.kind == "f" and writer.chance(share))
            (weights if wanted else fixed)[kind][name] = a
    tolerance = 1e-4 if np.float32 in dtypes else 1e-11
    threads, second_order = writer.choose([1, 2, 3, 8]), writer.chance(0.2)
    return Trial(
        source,
        weights,
        fixed,
        options,
        threads,
        tolerance,
        second_order,
        summed=apart and writer.chance(0.4),
        unrolled=writer.chance(0.5),
        mapped=T * (B or 1) <= 100 and writer.chance(0.2),
    )


def distance(a, b):
    return np.max(np.abs(a - b), initial=0)


def wobble(trial, expected):
    """How far each of the loop's own results moves when the weights move by a few roundings."""
    moves = dict.fromkeys(expected, 0)
    for k in range(6):
        v, size = oracle.direction(trial.weights, k // 2), (-1) ** k * trial.tolerance / 100
        nudged = map_leaves(lambda a, d, size=size: np.asarray(a + size * d), trial.weights, v)
        for name, leaf in oracle.named_leaves(trial.outcome(nudged, compiled=False)).items():
            moves[name] = max(moves[name], distance(leaf, expected[name]))
    return moves


def compare_with_the_loop(trial, actual):
    """Raises on a difference. Returns False if there was one that rounding explains: a kink, or chaos."""
    expected = oracle.named_leaves(trial.outcome(trial.weights, compiled=False))
    actual, errors = oracle.named_leaves(actual), {}
    assert actual.keys() == expected.keys()
    for name, e in expected.items():
        a = actual[name]
        assert (a.shape, a.dtype) == (e.shape, e.dtype), f"{name}: {a.dtype}{a.shape}, not {e.dtype}{e.shape}"
        if not distance(a, e) <= trial.tolerance * np.max(np.abs(e), initial=0.1):
            errors[name] = distance(a, e)
    if errors:
        moves = wobble(trial, expected)
        faults = {name: f"{error:.3g}" for name, error in errors.items() if not error <= 2 * moves[name]}
        assert not faults, f"the largest differences from the loop are {faults}"
    return not errors


def compare_with_differences(trial, gradients):
    """A step may cross a kink, so one of three directions, each with a shorter step, has to agree."""
    weights, tried = oracle.cast(trial.weights, np.float64), []
    size = 0.1 + np.sqrt(oracle.dot(*[oracle.cast(gradients, np.float64)] * 2))
    for k, h in enumerate((1e-6, 1e-7, 1e-8)):
        v = oracle.direction(weights, k)
        slope = oracle.slope(
            lambda p: oracle.score(trial.run(p, compiled=False, float32=np.float64)), weights, v, h
        )
        tried.append((float(oracle.dot(gradients, v)), float(slope)))
        if abs(tried[-1][0] - slope) <= max(1e-5, 10 * trial.tolerance) * size:
            return
    raise AssertionError(f"slopes from the gradient, and from differences: {tried}")


def check(trial):
    """Raises on a fault. Returns whether the step was well enough conditioned for the full comparison."""
    with warnings.catch_warnings(), np.errstate(all="ignore"), oracle.threads(trial.threads):
        warnings.simplefilter("error")
        with mock.patch.object(scanning, "MOST_UNROLLED", scanning.MOST_UNROLLED if trial.unrolled else 0):
            actual = trial.outcome(trial.weights, compiled=True)
        sharp = compare_with_the_loop(trial, actual)
        if (
            sharp
            and "truncate" not in trial.options
            and not re.search("stop_gradient|surrogate", trial.source)
        ):
            compare_with_differences(trial, actual["gradient"])
    return sharp


def main(check_seed=lambda seed: check(generate(seed, calls=True))):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 200), metavar=("FIRST", "END"))
    parser.add_argument("--show", action="store_true", help="print each step before running it")
    options = parser.parse_args()
    faulthandler.enable()
    graph_check.checks_every_rewrite = True
    seeds, failed, blunt = range(*options.seeds), [], []
    for seed in seeds:
        trial = generate(seed, calls=True)
        print(
            f"seed {seed}", end="\r", file=sys.stderr, flush=True
        )  # the last one shown, should a kernel crash
        if options.show:
            print(f"\n# seed {seed}\n{trial}", flush=True)
        try:
            if not check_seed(seed):
                blunt.append(seed)
        except Exception:
            failed.append(seed)
            print(f"\n# seed {seed} FAILED\n{trial}\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{len(seeds)} steps; failed: {failed}; differed only as far as rounding moves the loop: {blunt}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
