"""Options and output that commands share."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from loopgrad.tasks.paths import check_output, fresh_path
from loopgrad.tasks.score import Score

__all__ = ["check_output", "fresh_path"]

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that `loopgrad train` wrote.")]
CellOption = Annotated[
    str | None, typer.Option("--cell", metavar="FILE.py:NAME", help="The model's cell, if it is your own.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]


def say(text: str) -> None:
    """A message, on standard error."""
    console.print(text)


def print_json(result: dict[str, Any]) -> None:
    """Strict JSON on standard output: what is not finite becomes null."""
    loose = json.dumps(result, default=lambda array: array.tolist())
    print(json.dumps(json.loads(loose, parse_constant=lambda _: None)))


def figure(value: float) -> str:
    """Four significant digits, and no exponent for everyday sizes."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 and math.isfinite(value) else f"{value:#.4g}"


def measure(score: Score) -> str:
    return f"{score.metric_name} {figure(score.value)}"


def score_lines(score: Score) -> list[str]:
    baseline = f"baseline {figure(score.baseline)} ({score.baseline_name})"
    lines = [f"{measure(score)} on {score.count:,} items; {baseline}", *score.remarks]
    return lines if score.warning is None else [*lines, score.warning]
