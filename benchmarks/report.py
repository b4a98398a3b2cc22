"""Results as plain data, and as Markdown."""

import math
import os
import platform
import statistics
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path


@dataclass
class Table:
    """Rows are dicts by column. ``None`` stands for what was not measured."""

    title: str
    rows: list[dict] = field(default_factory=list)
    figures: list[dict] = field(default_factory=list)

    def column(self, name, where=lambda row: True):
        return [row[name] for row in self.rows if row.get(name) is not None and where(row)]

    def sum_up(self, what, summary, values, *, at_least=None, at_most=None):
        """Adds one figure under the table, with its target, unless there are no values."""
        if values:
            value = summary(values)
            target = f"≥ {at_least}" if at_most is None else f"≤ {at_most}"
            met = value >= at_least if at_most is None else value <= at_most
            self.figures.append(
                {"figure": what, "cases": len(values), "measured": value, "target": target, "met": bool(met)}
            )

    def markdown(self):
        return "\n\n".join([f"### {self.title}", *(grid(rows) for rows in (self.rows, self.figures) if rows)])


geomean = statistics.geometric_mean


def ratio(a, b):
    return None if a is None or b is None else a / b


def text(value):
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "**no**"
    if isinstance(value, float):
        decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
        return f"{value:,.{decimals}f}"
    return str(value)


def grid(rows):
    columns = [name for name in rows[0] if any(text(row[name]) for row in rows)]
    numeric = [any(type(row[name]) in (int, float) for row in rows) for name in columns]
    body = [columns, *([text(row[name]) for name in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*body)]
    body.insert(1, ["-" * (w - 1) + (":" if right else "-") for w, right in zip(widths, numeric)])
    return "\n".join(
        "| "
        + " | ".join(s.rjust(w) if right else s.ljust(w) for s, w, right in zip(line, widths, numeric))
        + " |"
        for line in body
    )


def machine():
    """The processor, the cores that this process may use, and the libraries' versions."""
    processor, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if info.exists():
        names = (
            line.split(":")[1] for line in info.read_text().splitlines() if line.startswith("model name")
        )
        processor = next(names, processor).strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = {"python": platform.python_version()}
    for package in ("loopgrad", "numpy", "llvmlite", "torch", "jax", "onnxruntime"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"processor": processor, "cores": cores, "versions": versions}
