"""The 2×128 text model on one MPI rank and on several, of one thread each: python -m benchmarks.ranks FILE

Runs the real command. The epoch's time, as the model file records it, includes validation; kernels are
compiled beforehand. The whole command's time also counts starting Python and MPI, and the closing sample.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from loopgrad.tasks import model_file

from .loopback import launch
from .text import SETTINGS


def train(ranks, file, folder):
    """Seconds for the epoch, and for the whole command."""
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    line = [
        "-m",
        "loopgrad",
        "train",
        "text",
        file,
        *flags,
        "--epochs=1",
        "--dropout=0",
        "--force",
        "--out",
        folder / "model",
    ]
    start = time.perf_counter()
    subprocess.run(
        **launch(ranks, *line, LOOPGRAD_THREADS="1", OPENBLAS_NUM_THREADS="1"),
        capture_output=True,
        check=True,
    )
    whole = time.perf_counter() - start
    return model_file.read(folder / "model")[1].history[-1].seconds, whole


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text = options.file.read_text(encoding="utf-8")
        (folder / "short.txt").write_text("".join(sorted(set(text))) + text[:10_000], encoding="utf-8")
        train(1, folder / "short.txt", folder)
        rounds = []
        for _ in range(options.rounds):
            one, many = (train(ranks, options.file, folder) for ranks in (1, options.ranks))
            rounds.append([a / b for a, b in zip(one, many)])
            print(
                f"epoch: {one[0]:.1f} s on 1 rank, {many[0]:.1f} s on {options.ranks}; "
                f"whole command: {one[1]:.1f} s and {many[1]:.1f} s",
                flush=True,
            )
    epoch, whole = map(statistics.median, zip(*rounds))
    print(f"median speed-up: {epoch:.2f} for the epoch, {whole:.2f} for the whole command")


if __name__ == "__main__":
    main()
