"""The README's chart: each whole training step's speed-up over the fastest peer."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .report import SIZE, geomean

FAMILIES = {
    "model": ("whole models", "#08519c"),
    "example": ("example cells", "#e6862e"),
    "standard": ("sizes that fit no tile", "#6baed6"),
}
CELLS = {"rnn": "RNN", "gru": "GRU", "lstm": "LSTM", "ln_lstm": "layer-norm LSTM"}


def label(row):
    if not row[SIZE]:
        return row["cell"]
    B, _, _, H = row[SIZE].split(",")
    layers = f"{row['layers']} × " if (row["layers"] or 1) > 1 else ""
    return f"{CELLS[row['cell']]} of {layers}{H}, B = {B}"


def draw(results, path):
    rows = results["tables"]["training"]["rows"]
    speed_ups = [row["speed-up"] for row in rows]
    halves = [[row for row in rows if (row["family"] == "standard") == right] for right in (False, True)]
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    for axes, half in zip(figure.subplots(1, 2, sharex=True), halves):
        colours = [FAMILIES[row["family"]][1] for row in half]
        bars = axes.barh(range(len(half)), [row["speed-up"] for row in half], 0.75, color=colours)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.bar_label(bars, fmt="%.1f×", fontsize=8, padding=3, bbox=backing)
        axes.set_yticks(range(len(half)), list(map(label, half)), fontsize=9)
        axes.set(xlim=(0, 1.14 * max(1, *speed_ups)), ylim=(max(map(len, halves)) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        peer = axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    peer.set_label("the fastest of PyTorch, JAX and JAX 0.4.31")
    keys = [Patch(color=colour, label=name) for name, colour in FAMILIES.values()]
    figure.legend(handles=[*keys, peer], loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.suptitle(
        f"One whole training step: {geomean(speed_ups):.1f} times as fast, in the geometric mean\n"
        + "float32, {cores} cores of {processor}".format(**results["machine"]),
        fontsize=11,
    )
    with matplotlib.rc_context({"svg.hashsalt": "loopgrad"}):  # the same results give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})
