"""Prints the accuracy table: each task with its default settings on public data, as the mean of three seeds.

    python -m benchmarks.accuracy [ROW ...] [--data FOLDER] [--seeds N]

Each run is ``loopgrad train`` on a file of the training part, then ``loopgrad evaluate`` on the test part;
or, for a forecasting competition, ``loopgrad predict``.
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

ROOT = Path(__file__).resolve().parents[1]
LOOPGRAD = [sys.executable, "-c", "from loopgrad.cli import main; main()"]
Split = Callable[[Path, Path], tuple[list, list]]  # (data, scratch) -> arguments of train and of evaluate


def every_fifth_row(name: str, header: bool = True) -> Split:
    def split(data: Path, scratch: Path) -> tuple[list, list]:
        lines = (data / name).read_bytes().splitlines()
        for part, is_test in (("train", False), ("test", True)):
            rows = [row for i, row in enumerate(lines[header:]) if (i % 5 == 4) == is_test]
            (scratch / part).write_bytes(b"\n".join(lines[:header] + rows))
        return [scratch / "train"], [scratch / "test"]

    return split


def last_fifth(name: str) -> Split:
    def split(data: Path, scratch: Path) -> tuple[list, list]:
        header, *rows = (data / name).read_bytes().splitlines()
        cut = int(0.8 * len(rows))
        (scratch / "train").write_bytes(b"\n".join([header, *rows[:cut]]))
        return [scratch / "train"], [data / name, "--last", len(rows) - cut]

    return split


def as_published(training: str, test: str) -> Split:
    return lambda data, scratch: ([data / training], [data / test])


def archive(name: str) -> Split:
    return as_published(f"ts/{name}_TRAIN.ts", f"ts/{name}_TEST.ts")


def last_two_seconds(*names: str) -> Split:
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
    import numpy as np
    import pandas as pd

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
        if unit := np.abs(y[season:] - y[:-season]).mean():
            forecasts = rows["q0.5"].to_numpy(), np.resize(y[-season:], len(actual))
            errors.append([np.abs(forecast - actual).mean() / unit for forecast in forecasts])
    value, baseline = np.mean(errors, axis=0)
    return {"metric": "mase", "value": value, "baseline": baseline, "coverage": np.mean(inside)}


@dataclass(frozen=True)
class Row:
    task: str
    split: Split
    mark: float | None  # None where it is the mean over SMALL_SETS that counts
    target: str | None = None
    options: str = ""
    coverage: tuple[float, float] | None = None  # where the share inside the 80% band must lie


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
        (0.72, 0.88),
    ),
    "M4": Row(
        "series", competition("m4_hourly"), 0.77, None, "--wide --season 24 --horizon 48", (0.72, 0.88)
    ),
    "carparts": Row("series", competition("carparts"), 0.85, None, "--wide --season 12 --horizon 12"),
    "basins": Row("series", basins_in_2002, 0.70, "q", "--group basin --horizon 0"),
    "JapaneseVowels": Row("sequences", archive("JapaneseVowels"), 0.95),
    "BasicMotions": Row("sequences", archive("BasicMotions"), 0.95),
    "GunPoint": Row("sequences", archive("GunPoint"), 0.92),
    **{name: Row("sequences", archive(name), None) for name in SMALL_SETS},
    "NSMC": Row("sequences", as_published("labelled/nsmc_train_20k.tsv", "labelled/nsmc_test_5k.tsv"), 0.81),
    "SMS": Row("sequences", every_fifth_row("labelled/sms.tsv", header=False), 0.975),
    "flanger": Row("audio", last_two_seconds("audio/flanger-input.wav", "audio/flanger-target.wav"), 0.025),
    "chorales": Row("example", as_published("music/jsb-chorales-quarter.json", ""), 8.54),
}


def run(*command: object) -> tuple[dict, float, float]:
    """The command's JSON, and its wall and CPU seconds."""
    start, before = time.perf_counter(), os.times()
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return json.loads(done.stdout), time.perf_counter() - start, cpu


def measure(row: Row, data: Path, seed: int) -> tuple[dict, float, float]:
    """The test score, and the seconds that training took."""
    with tempfile.TemporaryDirectory() as scratch:
        training, test = row.split(data, Path(scratch))
        if row.task == "example":
            return run(sys.executable, ROOT / "examples" / "chorales.py", *training, "--seed", seed)
        model = Path(scratch) / "model.safetensors"
        options = [
            "--out",
            model,
            "--seed",
            seed,
            "--json",
            *(["--target", row.target] if row.target else []),
            *row.options.split(),
        ]
        _, wall, cpu = run(*LOOPGRAD, "train", row.task, *training, *options)
        if "--season" in options:
            return competition_score(model, training[0], test[0], options), wall, cpu
        score = run(*LOOPGRAD, "evaluate", model, *test, "--json")[0]
        if "nse" in score:  # Each series' own mean scores 0.
            score = {"metric": "nse", "value": score["nse"], "baseline": 0.0}
        return score, wall, cpu


def main(args: list[str] | None = None) -> int:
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
        mean, metric = statistics.mean(score["value"] for score in scores), scores[0]["metric"]
        met = row.mark is None or (mean >= row.mark if metric in ("accuracy", "nse") else mean <= row.mark)
        means[name] = mean
        each = ", ".join(f"{score['value']:#.4g}" for score in scores)
        if row.coverage:
            inside = statistics.mean(score["coverage"] for score in scores)
            met, each = (
                met and row.coverage[0] <= inside <= row.coverage[1],
                f"{each}; {inside:.1%} in the band",
            )
        missed += not met
        cells = [
            name,
            metric,
            f"{mean:#.4g}",
            each,
            *([row.mark, "yes" if met else "NO"] if row.mark else ["", ""]),
        ]
        cells += [f"{scores[0]['baseline']:#.3g}", f"{max(walls):.0f}", f"{max(cpus):.0f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    if means.keys() >= set(SMALL_SETS):
        mean = statistics.mean(means[name] for name in SMALL_SETS)
        missed += mean < SMALL_SETS_MARK
        verdict = "yes" if mean >= SMALL_SETS_MARK else "NO"
        print(f"| the three small sets | accuracy | {mean:#.4g} | | {SMALL_SETS_MARK} | {verdict} | | | |")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
