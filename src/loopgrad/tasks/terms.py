"""The terms that reports use, and putting each definition right after the term's first use."""

import re
from collections.abc import Iterable
from html import escape, unescape
from typing import NamedTuple


class Term(NamedTuple):
    """A term, the regular expression that finds its uses, and its meaning."""

    name: str
    pattern: str
    meaning: str


TERMS = [
    Term(
        "validation",
        r"[Vv]alidat",
        "Testing on rows that the model was not trained on. Those rows are the validation part.",
    ),
    Term(
        "baseline",
        r"\bbaseline",
        "A plain rule for comparison. A model is worth using only if it does better.",
    ),
    Term(
        "RMSE",
        r"\bRMSE",
        "Root mean squared error: the usual size of an error, in the target's own units. Lower is better.",
    ),
    Term(
        "MASE",
        r"\bMASE",
        "Mean absolute scaled error: the mean error of the median forecast, divided by the series' mean "
        "change over one season (or one step) in its earlier rows. Lower is better.",
    ),
    Term(
        "quantile",
        r"\bquantile|\bq0\.\d",
        "A value that the truth should stay under with a given chance: 90% for q0.9. The median is q0.5.",
    ),
    Term(
        "band",
        r"\bband\b",
        "The range between two quantiles. An honest 80% band holds about 80% of the actual values.",
    ),
    Term(
        "NSE",
        r"\bNSE",
        "Nash-Sutcliffe efficiency: 1 for exact predictions, and 0 for those as good as the series' mean.",
    ),
    Term("accuracy", r"\baccuracy", "The share of the rows that get the right class."),
    Term("error rate", r"\berror rate", "The share of the rows that get a wrong class."),
    Term(
        "cross-entropy",
        r"cross-entropy",
        "The mean of minus the logarithm of the probability given to the right class. Lower is better.",
    ),
    Term(
        "nats per character",
        r"\bnats\b",
        "The mean of minus the natural logarithm of the probability given to each next character. Lower is "
        "better, and 0 is certainty.",
    ),
    Term(
        "error to signal",
        r"error to signal",
        "The power of the error, divided by that of the target sound: 0 is exact, and silence scores 1.",
    ),
    Term("plain gain", r"plain gain", "The input sound, only made louder or quieter."),
    Term(
        "epoch", r"\bepoch", "One round of training, after which the model is scored. Epoch 0 is before any."
    ),
    Term("loss", r"\bloss\b", "A measure of the errors that training tries to lower."),
    Term(
        "last fit",
        r"last fit",
        "A little more training at the end, on the validation part too, so that no row is wasted.",
    ),
    Term(
        "net", r"\bnet\b", "The neural network. A recurrent one reads a sequence step by step, with a memory."
    ),
    Term(
        "exponential smoothing and Theta",
        r"\bsmoothing\b|\bTheta\b",
        "Two classical ways to forecast, which follow a series' level, trend and season, and weigh recent "
        "values most.",
    ),
    Term(
        "linear path",
        r"linear path",
        "A weighted sum of the latest values, which gives a first forecast for the net to correct.",
    ),
    Term("season", r"\bseason", "The number of steps after which a pattern repeats, such as 7 for days."),
    Term(
        "confusion matrix",
        r"[Cc]onfusion matrix",
        "It counts the rows of each actual class by their predicted class. Mistakes lie off the diagonal.",
    ),
    Term(
        "gradient",
        r"\b[Gg]radient",
        "How much a result would change with a small change in something earlier. Training learns only from "
        "what the gradient reaches.",
    ),
]


def with_definitions(blocks: Iterable[str]) -> str:
    """The blocks of HTML, each followed by the definitions of the terms that it is the first to use."""
    undefined, parts = list(TERMS), []
    for block in blocks:
        text, used = unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", block, flags=re.DOTALL)), []
        # A definition may itself use a term.
        while found := [term for term in undefined if re.search(term.pattern, text)]:
            used += found
            undefined = [term for term in undefined if term not in found]
            text = " ".join(term.meaning for term in found)
        parts.append(block)
        if used:
            entries = (f"<div><dt>{escape(x.name)}</dt> <dd>{escape(x.meaning)}</dd></div>" for x in used)
            parts.append(f'<dl class="terms">{"".join(entries)}</dl>')
    return "\n".join(parts)
