"""The README's chart. ``python -m benchmarks.chart RESULTS.json OUT.svg`` draws it from a saved run."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import geomean
from .suites.speed import SIZE

CELLS = {
    "rnn": ("RNN", "#9ecae1"),
    "gru": ("GRU", "#4292c6"),
    "lstm": ("LSTM", "#08519c"),
    "ln_lstm": ("layer-norm LSTM", "#e6862e"),
}


def draw(results, path):
    rows = results["tables"]["main"]["rows"]
    sizes = list(dict.fromkeys(row[SIZE] for row in rows))
    speed_ups = [row["speed-up"] for row in rows]
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for k, (cell, (label, colour)) in enumerate(CELLS.items()):
        if own := [row for row in rows if row["cell"] == cell]:
            places = [sizes.index(row[SIZE]) + (k - 1.5) * 0.21 for row in own]
            bars = axes.bar(places, [row["speed-up"] for row in own], 0.2, color=colour, label=label)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(bars, fmt="%.1f×", fontsize=8, padding=2, bbox=backing)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="the faster of PyTorch and JAX")
    labels = ["H = {3}\nB = {0}, T = {1}".format(*size.split(",")) for size in sizes]
    axes.set_xticks(range(len(sizes)), labels)
    axes.set_ylim(0, 1.12 * max(1, *speed_ups))
    axes.set_ylabel("times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"One training gradient: {geomean(speed_ups):.1f} times as fast, in the geometric mean")
    axes.set_title(
        "float32, {cores} cores of {processor}".format(**results["machine"]), fontsize=9, color="#555"
    )
    with matplotlib.rc_context({"svg.hashsalt": "loopgrad"}):  # the same results give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    source, target = sys.argv[1:]
    draw(json.loads(Path(source).read_text()), target)
