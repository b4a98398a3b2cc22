"""Prints how each task's time and memory grow when its largest public file is made ten times as long.

    python -m benchmarks.task_growth [--data FOLDER]

Each run is a whole ``loopgrad train`` of one epoch, reading included, with its kernels already compiled.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy import LOOPGRAD, ROOT

FILES = {
    "table": ["tables/digits.csv"],
    "series": ["series/pollution.csv"],
    "sequences": ["labelled/nsmc_train_20k.tsv"],
    "audio": ["audio/flanger-input.wav", "audio/flanger-target.wav"],
}


def repeat(task: str, source: Path, copy: Path, times: int) -> Path:
    if task == "audio":
        import soundfile

        samples, rate = soundfile.read(source)
        soundfile.write(copy, np.concatenate([samples] * times), rate)
        return copy
    lines = source.read_text("utf-8").strip().split("\n")
    header, rows = ([], lines) if task == "table" else (lines[:1], lines[1:])
    rows = rows * times
    if task == "series":  # The counter and the hours must go on.
        hours = (np.datetime64("2010-01-01T00") + np.arange(len(rows)).astype("m8[h]")).tolist()
        rows = [f"{i},{t:%Y,%m,%d,%H},{row.split(',', 5)[5]}" for i, (t, row) in enumerate(zip(hours, rows))]
    copy.write_text("\n".join(header + rows), "utf-8")
    return copy


def cost(task: str, files: list[Path], model: Path) -> tuple[float, float]:
    """CPU seconds, and the peak memory in MB."""
    options = ["--epochs", "1", "--out", model, "--force", *(["--target", "pm2.5"] * (task == "series"))]
    child = subprocess.Popen(
        [*LOOPGRAD, "train", task, *files, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"train {task} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    data = parser.parse_args().data
    print("| task | CPU seconds | at ten times | peak MB | at ten times |\n|---|---|---|---|---|")
    for task, names in FILES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder, costs = Path(scratch), []
            for times in (1, 1, 10):  # The first run compiles.
                files = [repeat(task, data / name, folder / Path(name).name, times) for name in names]
                costs.append(cost(task, files, folder / "model"))
        (seconds, memory), (more_seconds, more_memory) = costs[1:]
        print(
            f"| {task} | {seconds:.1f} | {more_seconds:.1f} | {memory:.0f} | {more_memory:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
