"""Prints the accuracy table: each task with its default settings on public data, as the mean of three seeds.

    python -m benchmarks.accuracy [ROW ...] [--data FOLDER] [--seeds N]

Each run is ``loopgrad train`` on a file of the training part, then ``loopgrad evaluate`` on the test part;
or, for a forecasting competition, ``loopgrad predict``. The row ``alone`` trains many short series one by
one, in this process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from loopgrad.tasks.series import train_series

ROOT = Path(__file__).resolve().parents[1]
LOOPGRAD = [sys.executable, "-c", "from loopgrad.cli import main; main()"]
COVERAGE = (0.72, 0.88)
"""Where the share of test values inside the 80% band must lie."""
LOST_CLAIMS = 0.25
"""The largest share of the claimed wins over the baseline that may then lose to it."""

Split = Callable[[Path, Path], tuple[list, list]]
"""From the data's folder and a scratch folder to the arguments of ``train``, and those of ``evaluate``."""


class Result(NamedTuple):
    """A score as ``--json`` gives it, and the time that training took."""

    score: dict
    wall_seconds: float
    cpu_seconds: float


def every_fifth_row(name: str, header: bool = True) -> Split:
    """Tests on every fifth row of a table, and trains on the others."""

    def split(data: Path, scratch: Path) -> tuple[list, list]:
        lines = (data / name).read_bytes().splitlines()
        for part, is_test in (("train", False), ("test", True)):
            rows = [row for i, row in enumerate(lines[header:]) if (i % 5 == 4) == is_test]
            (scratch / part).write_bytes(b"\n".join(lines[:header] + rows))
        return [scratch / "train"], [scratch / "test"]

    return split


def last_fifth(name: str) -> Split:
    """Tests on the last fifth of a series, with the earlier rows as history."""

    def split(data: Path, scratch: Path) -> tuple[list, list]:
        header, *rows = (data / name).read_bytes().splitlines()
        cut = int(0.8 * len(rows))
        (scratch / "train").write_bytes(b"\n".join([header, *rows[:cut]]))
        return [scratch / "train"], [data / name, "--last", len(rows) - cut]

    return split


def as_published(training: str, test: str) -> Split:
    """Uses a training file and a test file as they are."""
    return lambda data, scratch: ([data / training], [data / test])


def archive(name: str) -> Split:
    """Uses the two files of a set from the UCR or UEA archive."""
    return as_published(f"ts/{name}_TRAIN.ts", f"ts/{name}_TEST.ts")


def last_two_seconds(*names: str) -> Split:
    """Tests on the last two seconds of the recordings."""

    def split(data: Path, scratch: Path) -> tuple[list, list]:
        import soundfile

        parts = tuple([scratch / f"{part}-{i}.wav" for i in range(len(names))] for part in ("train", "test"))
        for name, training, test in zip(names, *parts):
            samples, rate = soundfile.read(data / name)
            soundfile.write(training, samples[: -2 * rate], rate, "FLOAT")
            soundfile.write(test, samples[-2 * rate :], rate, "FLOAT")
        return parts

    return split


def basins_in_2002(data: Path, scratch: Path) -> tuple[list, list]:
    """Tests on the year 2002, with the two earlier years as history."""
    file = data / "camels/four_basins.csv"
    (scratch / "train").write_bytes(
        b"\n".join(x for x in file.read_bytes().splitlines() if b",2002-" not in x)
    )
    return [scratch / "train"], [file, "--last", 365]


def competition(name: str) -> Split:
    """The test file holds the steps after the training file's end."""
    return lambda data, scratch: ([data / f"forecast/{name}_train.csv"], [data / f"forecast/{name}_test.csv"])


def competition_score(model: Path, training: Path, test: Path, options: list[str]) -> dict:
    """MASE of the median, and the share of values inside the band, for one forecast from each series' end."""

    def series(file: Path) -> dict[str, np.ndarray]:
        table = pd.read_csv(file, index_col=0).rename(index=str)
        rows = table.iterrows() if "--wide" in options else table.iloc[:, -1].groupby(level=0)
        return {name: values.dropna().to_numpy(float) for name, values in rows}

    subprocess.run(
        [*LOOPGRAD, "predict", model, training, "--out", f"{model}.csv"], check=True, capture_output=True
    )
    season, past, future = int(options[options.index("--season") + 1]), series(training), series(test)
    errors, inside = [], []
    for name, rows in pd.read_csv(f"{model}.csv", index_col=0).rename(index=str).groupby(level=0):
        y, actual = past[name], future[name]
        inside += list((rows["q0.1"] <= actual) & (actual <= rows["q0.9"]))
        errors.append(scaled_errors(y, actual, rows["q0.5"].to_numpy(), season))
    value, baseline = np.nanmean(errors, axis=0)
    return {"metric": "mase", "value": value, "baseline": baseline, "coverage": np.mean(inside)}


def each_series_alone(training: Path, test: Path, seed: int) -> Result:
    """Trains a model on each series of ``series,date,value`` by itself, and scores its one forecast.

    A claimed win is lost if the forecast's squared error is above that of the baseline which the claim named.
    The seconds are those of the slowest series after the first, which compiles.
    """
    futures = pd.read_csv(test).groupby("series")["value"]
    errors, inside, seconds, counts = [], [], [], {"refused": 0, "claimed": 0, "lost": 0}
    for name, rows in pd.read_csv(training).groupby("series"):
        table, past, actual = (
            rows[["date", "value"]],
            rows["value"].to_numpy(),
            futures.get_group(name).to_numpy(),
        )
        wall, cpu = time.perf_counter(), time.process_time()
        try:
            trained = train_series(table, horizon=len(actual), seed=seed)
        except ValueError:
            counts["refused"] += 1
            continue
        seconds.append((time.perf_counter() - wall, time.process_time() - cpu))
        forecast = trained.model.predict_frame(table)
        season = round(365.25 / pd.to_datetime(rows["date"]).diff().mean().days)
        errors.append(scaled_errors(past, actual, forecast["q0.5"].to_numpy(), season))
        inside += list((forecast["q0.1"] <= actual) & (actual <= forecast["q0.9"]))
        if trained.score.beats_baseline:
            rule = plain_rule(trained.score.baseline_name, past, len(actual), season)
            counts["claimed"] += 1
            counts["lost"] += np.sum((forecast["prediction"] - actual) ** 2) > np.sum((rule - actual) ** 2)
    value, baseline = np.nanmean(errors, axis=0)
    score = {"metric": "mase", "value": value, "baseline": baseline, "coverage": np.mean(inside)}
    return Result(score | counts, *np.max(seconds[1:], axis=0))


def scaled_errors(past: np.ndarray, actual: np.ndarray, forecast: np.ndarray, season: int) -> list[float]:
    """One series' MASE for a forecast, and for the seasonal naive rule; NaN if its seasons never changed."""
    unit = np.abs(past[season:] - past[:-season]).mean() or np.nan
    return [
        np.abs(each - actual).mean() / unit for each in (forecast, np.resize(past[-season:], len(actual)))
    ]


def plain_rule(name: str, past: np.ndarray, horizon: int, season: int) -> np.ndarray:
    """The forecast of the baseline that a score names."""
    recent = max(12, season)
    rules = {
        "the last value": past[-1],
        "the value a season earlier": past[-season:],
        f"the mean of the last {recent} steps": past[-recent:].mean(),
        "the mean so far": past.mean(),
    }
    return np.resize(rules[name], horizon)


@dataclass(frozen=True)
class Row:
    """A row of the table: a task on some data, and the mark that its mean score must reach."""

    task: str
    split: Split
    mark: float | None  # None where it is the mean over SMALL_SETS that counts
    target: str | None = None
    options: str = ""
    has_band: bool = False  # whether COVERAGE is a mark too


SMALL_SETS, SMALL_SETS_MARK = ("ArrowHead", "ItalyPowerDemand", "OSULeaf"), 0.87
ROWS = {
    "penguins": Row("table", every_fifth_row("tables/penguins.csv"), 0.97, "species"),
    "digits": Row("table", every_fifth_row("tables/digits.csv", header=False), 0.95),
    "wine": Row("table", every_fifth_row("tables/winequality-red.csv"), 0.55),
    "temperatures": Row("series", last_fifth("series/daily-min-temperatures.csv"), 2.23),
    "sunspots": Row("series", last_fifth("series/monthly-sunspots.csv"), 18.8),
    "airline": Row("series", last_fifth("series/airline-passengers.csv"), 20),
    "pollution": Row("series", last_fifth("series/pollution.csv"), 21.3, "pm2.5"),
    "ETTh1": Row("series", last_fifth("series/ETTh1.csv"), 0.654),
    "M3": Row(
        "series",
        competition("m3_monthly"),
        0.865,
        None,
        "--group series --season 12 --horizon 18",
        has_band=True,
    ),
    "M4": Row(
        "series", competition("m4_hourly"), 0.77, None, "--wide --season 24 --horizon 48", has_band=True
    ),
    "carparts": Row("series", competition("carparts"), 0.85, None, "--wide --season 12 --horizon 12"),
    "alone": Row("short series", competition("m3_alone"), 1.39, has_band=True),
    "basins": Row("series", basins_in_2002, 0.70, "q", "--group basin --horizon 0"),
    "JapaneseVowels": Row("sequences", archive("JapaneseVowels"), 0.95),
    "BasicMotions": Row("sequences", archive("BasicMotions"), 0.95),
    "GunPoint": Row("sequences", archive("GunPoint"), 0.92),
    **{name: Row("sequences", archive(name), None) for name in SMALL_SETS},
    "NSMC": Row("sequences", as_published("labelled/nsmc_train_20k.tsv", "labelled/nsmc_test_5k.tsv"), 0.81),
    "SMS": Row("sequences", every_fifth_row("labelled/sms.tsv", header=False), 0.975),
    "flanger": Row("audio", last_two_seconds("audio/flanger-input.wav", "audio/flanger-target.wav"), 0.025),
    "amp": Row("audio", last_two_seconds("audio/amp-input.wav", "audio/amp-target.wav"), 0.015),
    "chorales": Row("example", as_published("music/jsb-chorales-quarter.json", ""), 8.54),
}


def run(*command: object) -> Result:
    """Runs a command that prints a score as JSON, and times it."""
    start, before = time.perf_counter(), os.times()
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Result(json.loads(done.stdout), time.perf_counter() - start, cpu)


def measure(row: Row, data: Path, seed: int) -> Result:
    """Trains a row's model, and gives its test score with the seconds that training took."""
    with tempfile.TemporaryDirectory() as scratch:
        training, test = row.split(data, Path(scratch))
        if row.task == "example":
            return run(sys.executable, ROOT / "examples" / "chorales.py", *training, "--seed", seed)
        if row.task == "short series":
            return each_series_alone(training[0], test[0], seed)
        model = Path(scratch) / "model.safetensors"
        options = ["--out", model, "--seed", seed, "--json", *row.options.split()]
        if row.target:
            options += ["--target", row.target]
        trained = run(*LOOPGRAD, "train", row.task, *training, *options)
        if "--season" in options:
            return trained._replace(score=competition_score(model, training[0], test[0], options))
        score = run(*LOOPGRAD, "evaluate", model, *test, "--json").score
        if "nse" in score:  # Each series' own mean scores 0.
            score = {"metric": "nse", "value": score["nse"], "baseline": 0.0}
        return trained._replace(score=score)


def check(row: Row, scores: list[dict]) -> tuple[bool, list[str]]:
    """Whether the seeds' scores meet all of a row's marks, and the further figures that those concern."""
    mean, figures = statistics.mean(score["value"] for score in scores), []
    if row.mark is None:
        met = True
    else:
        met = mean >= row.mark if scores[0]["metric"] in ("accuracy", "nse") else mean <= row.mark
    if row.has_band:
        inside = statistics.mean(score["coverage"] for score in scores)
        met = met and COVERAGE[0] <= inside <= COVERAGE[1]
        figures.append(f"{inside:.1%} in the band")
    if row.task == "short series":
        refused, claimed, lost = (
            sum(score[key] for score in scores) for key in ("refused", "claimed", "lost")
        )
        met = met and not refused and lost <= LOST_CLAIMS * claimed
        figures.append(f"over all seeds, {refused} refused, and {lost} of {claimed} claimed wins lost")
    return met, figures


def main(args: list[str] | None = None) -> int:
    """Prints the table in Markdown. The exit status is 1 if a mark is missed."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"rows or tasks; default all: {', '.join(ROWS)}"
    )
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(args)
    if unknown := set(options.rows) - set(ROWS) - {row.task for row in ROWS.values()}:
        parser.error(f"there is no row called {', '.join(sorted(unknown))}")
    if not options.data.is_dir():
        parser.error(f"there is no folder {options.data}; docs/accuracy.md lists the files that --data needs")

    print("| data | measure | mean | each seed | mark | met | baseline | seconds | CPU seconds |")
    print("|---" * 9 + "|")
    missed, means = 0, {}
    for name, row in ROWS.items():
        if options.rows and not {name, row.task} & set(options.rows):
            continue
        scores, walls, cpus = zip(*(measure(row, options.data, seed) for seed in range(options.seeds)))
        means[name] = statistics.mean(score["value"] for score in scores)
        met, figures = check(row, list(scores))
        missed += not met
        each_seed = ", ".join(f"{score['value']:#.4g}" for score in scores)
        cells = [name, scores[0]["metric"], f"{means[name]:#.4g}", "; ".join([each_seed, *figures])]
        cells += [str(row.mark), "yes" if met else "NO"] if row.mark else ["", ""]
        cells += [f"{scores[0]['baseline']:#.3g}", f"{max(walls):.1f}", f"{max(cpus):.1f}"]
        print("|", " | ".join(cells), "|", flush=True)
    if means.keys() >= set(SMALL_SETS):
        mean = statistics.mean(means[name] for name in SMALL_SETS)
        missed += mean < SMALL_SETS_MARK
        verdict = "yes" if mean >= SMALL_SETS_MARK else "NO"
        print(f"| the three small sets | accuracy | {mean:#.4g} | | {SMALL_SETS_MARK} | {verdict} | | | |")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
