"""How far back can a net learn to look? The verb of a Korean sentence agrees with the subject at its start.

    python examples/korean_endings.py [--quick] [--out FOLDER]

trains each net on each gap between the two, prints accuracy and gradient flow, and draws them.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import loopgrad as lg
from loopgrad.show.flow import page

SUBJECTS = [
    ["나는", "동생이", "친구가", "아이가"],
    ["할머니께서", "할아버지께서", "선생님께서", "어머니께서"],
]
ADVERBS = [
    "오늘",
    "아침에",
    "집에서",
    "혼자",
    "조용히",
    "천천히",
    "다시",
    "잠깐",
    "방에서",
    "편하게",
    "또",
    "일찍",
]
VERBS = {  # for each object, the plain verb and the honorific one
    "밥을": ("먹는다", "드신다"),
    "책을": ("읽는다", "읽으신다"),
    "잠을": ("잔다", "주무신다"),
    "편지를": ("쓴다", "쓰신다"),
}
WORDS = [*SUBJECTS[0], *SUBJECTS[1], *ADVERBS, *VERBS]
ENDINGS = [verb for pair in VERBS.values() for verb in pair]

EMBEDDING, HIDDEN, BATCH, RATE = 16, 32, 32, 0.01
# The layer, and what is added at the start to the bias of the gate that keeps the state.
NETS = {
    "RNN": (lg.nn.RNN, 0),
    "GRU": (lg.nn.GRU, 0),
    "LSTM": (lg.nn.LSTM, 0),
    "GRU, gate open": (lg.nn.GRU, 4),
    "LSTM, gate open": (lg.nn.LSTM, 4),
}
FULL = {"gaps": (5, 10, 20, 40, 80), "seeds": 5, "updates": 300}
QUICK = {"gaps": (2, 30), "seeds": 1, "updates": 120}


def sentences(rng, gap, count):
    """Draws word ids, (gap + 2, count), for a subject, ``gap`` adverbs and an object; and the verbs' ids."""
    subject, thing = rng.integers(2 * len(SUBJECTS[0]), size=count), rng.integers(len(VERBS), size=count)
    adverbs = WORDS.index(ADVERBS[0]) + rng.integers(len(ADVERBS), size=(gap, count))
    honorific = subject >= len(SUBJECTS[0])
    return np.vstack([subject, adverbs, len(WORDS) - len(VERBS) + thing]), 2 * thing + honorific


def new_net(name, rng):
    """Makes an untrained net of one of the kinds in NETS."""
    layer, opening = NETS[name]
    rnn = layer(EMBEDDING, HIDDEN, rng=rng)
    bias = rnn.cells[0].bias_hh.copy()
    bias[HIDDEN : 2 * HIDDEN] += opening  # the second gate: an LSTM's f, a GRU's z
    if layer is lg.nn.LSTM:
        bias[:HIDDEN] -= opening  # its i lets in as little as a GRU's 1 - z does, so that c does not pile up
    return {
        "embedding": lg.nn.Embedding(len(WORDS), EMBEDDING, rng=rng),
        "rnn": rnn.replace(cells=(rnn.cells[0].replace(bias_hh=bias),)),
        "head": lg.nn.Linear(HIDDEN, len(ENDINGS), rng=rng),
    }


def scores(net, words):
    """Returns the logits of the verb, (count, len(ENDINGS)), from the output at the last word."""
    ys, _ = net["rnn"](net["embedding"](words))
    return net["head"](ys[-1])


def loss(net, words, verbs):
    return np.mean(lg.cross_entropy(scores(net, words), verbs))


def train(net, rng, gap, updates):
    optimizer = lg.optim.Adam(RATE)

    @lg.jit
    def update(net, words, verbs):
        grads = lg.grad(loss)(net, words, verbs)
        return optimizer.step(net, lg.optim.clip_by_global_norm(grads, 1.0))

    for _ in range(updates):
        net = update(net, *sentences(rng, gap, BATCH))
    return net


def reaching(net, words, verbs):
    """The gradient's norm at the subject, as a share of that at the last word."""
    (flow,) = lg.gradient_flow(loss, net, words, verbs)
    return flow.norms[0] / flow.norms[-1]


def trial(name, gap, seed, updates):
    """Accuracy on new sentences, and the gradient that reaches the subject before and after training."""
    words, verbs = sentences(np.random.default_rng([gap, seed, 1]), gap, 1000)
    rng = np.random.default_rng([gap, seed, 2])
    fresh = new_net(name, rng)
    net = train(fresh, rng, gap, updates)
    flows = [reaching(each, words[:, :BATCH], verbs[:BATCH]) for each in (fresh, net)]
    return np.mean(scores(net, words).argmax(1) == verbs), *flows


def tables(results, gaps):
    """Formats the results as three Markdown tables, with a row for each net and a column for each gap."""

    def table(title, cell):
        rows = [["gap", *map(str, gaps)], ["---"] * (len(gaps) + 1)]
        rows += [[name, *map(cell, found)] for name, found in results.items()]
        return "\n".join([title, "", *[f"| {' | '.join(row)} |" for row in rows]])

    return "\n\n".join(
        [
            table(
                "Mean accuracy (seeds above 95%)",
                lambda r: f"{r[:, 0].mean():.0%} ({np.sum(r[:, 0] > 0.95)})",
            ),
            table("Median gradient at the subject, before training", lambda r: f"{np.median(r[:, 1]):.1e}"),
            table("The same after training", lambda r: f"{np.median(r[:, 2]):.1e}"),
        ]
    )


def draw(results, gaps, path):
    """Plots accuracy and gradient flow against the gap, with a band from the lowest to the highest seed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.9), layout="constrained")
    titles = ["Accuracy on the verb", "Gradient at the subject, before training", "and after training"]
    panels = figure.subplots(1, 3)
    for k, (axes, title) in enumerate(zip(panels, titles)):
        for i, (name, found) in enumerate(results.items()):
            values, style = found[..., k], {"color": f"C{i}", "marker": "os^Dv"[i], "markersize": 4}
            axes.plot(gaps, np.median(values, 1) if k else values.mean(1), label=name, **style)
            axes.fill_between(gaps, values.min(1), values.max(1), color=f"C{i}", alpha=0.12, linewidth=0)
        axes.set(xscale="log", yscale="log" if k else "linear", xlabel="gap, in words")
        axes.set_xticks(gaps, map(str, gaps))
        axes.minorticks_off()
        axes.set_title(title, fontsize=10, loc="left")
        axes.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def draw_sentence(path, updates, gap=20):
    """Draws how the gradient flows back through one sentence, in each of three trained nets."""
    words, verbs = sentences(np.random.default_rng(2), gap, 1)
    flows = []
    for name in ("RNN", "GRU, gate open", "LSTM, gate open"):
        rng = np.random.default_rng([gap, 0, 2])
        (flow,) = lg.gradient_flow(loss, train(new_net(name, rng), rng, gap, updates), words, verbs)
        flow.title = name
        flows.append(flow)
    about = f"the loss of predicting {ENDINGS[verbs[0]]}"
    page.save(path, flows, [WORDS[i] for i in words[:, 0]], about, details=False)


def main(out, gaps, seeds, updates):
    """Gives, for each net, (gaps, seeds, 3) results of ``trial``."""
    results = {}
    for name in NETS:
        found = [trial(name, gap, seed, updates) for gap, seed in itertools.product(gaps, range(seeds))]
        results[name] = np.reshape(found, (len(gaps), seeds, 3))
    print(tables(results, gaps))
    out.mkdir(parents=True, exist_ok=True)
    draw(results, gaps, out / "korean-gaps.png")
    draw_sentence(out / "korean-sentence.png", updates)
    print(f"\nWrote korean-gaps.png and korean-sentence.png in {out}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="two gaps and one seed")
    parser.add_argument("--out", type=Path, default=Path(), metavar="FOLDER")
    options = parser.parse_args()
    main(options.out, **(QUICK if options.quick else FULL))
