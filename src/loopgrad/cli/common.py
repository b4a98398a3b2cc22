"""The options that several commands share, and how they print messages, scores and JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from loopgrad.tasks.score import Score, figure

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that `loopgrad train` wrote.")]
CellOption = Annotated[
    str | None, typer.Option("--cell", metavar="FILE.py:NAME", help="The model's cell, if it is your own.")
]
LanguageOption = Annotated[
    str, typer.Option(metavar="CODE", help="The language of what is shown: en (English) or ko (Korean).")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]


def say(text: str) -> None:
    """Prints a message on standard error, so that standard output holds only results."""
    console.print(text)


def print_json(result: Mapping[str, object]) -> None:
    """Prints strict JSON on standard output. Arrays become lists, and NaN and infinity become null."""
    loose = json.dumps(result, default=lambda array: array.tolist())
    print(json.dumps(json.loads(loose, parse_constant=lambda _: None)))


def measure(score: Score) -> str:
    """The metric's name and its value, such as "accuracy 0.9500"."""
    return f"{score.metric_name} {figure(score.value)}"


def score_lines(score: Score) -> list[str]:
    """A score in words: the value beside the baseline's, the remarks, and a warning if it is no better."""
    lines = list(score.remarks)
    if score.count:
        baseline = f"baseline {figure(score.baseline)} ({score.baseline_name})"
        lines.insert(0, f"{measure(score)} on {score.count:,} items; {baseline}")
    return lines if score.warning is None else [*lines, score.warning]
