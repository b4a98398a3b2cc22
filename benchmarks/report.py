"""Results as plain data, and as Markdown."""

import math
import platform
import statistics
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

import loopgrad as lg

SIZE = "B,T,inputs,H"


@dataclass
class Table:
    """Rows are dicts by column. ``None`` stands for what was not measured."""

    title: str
    rows: list[dict] = field(default_factory=list)
    figures: list[dict] = field(default_factory=list)

    def column(self, name, where=lambda row: True):
        return [row[name] for row in self.rows if row.get(name) is not None and where(row)]

    def sum_up(self, what, summary, values):
        """Adds one figure to the table's summary, unless there are no values."""
        if values:
            self.figures.append({"figure": what, "cases": len(values), "measured": summary(values)})

    def markdown(self):
        return "\n\n".join(grid(rows) for rows in (self.figures, self.rows) if rows)


geomean = statistics.geometric_mean


def ratio(a, b):
    return None if a is None or b is None else a / b


def text(value):
    if value is None:
        return ""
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
    """The processor, the cores that this process may use, NumPy's BLAS and the libraries' versions."""
    processor, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if info.exists():
        names = (
            line.split(":")[1] for line in info.read_text().splitlines() if line.startswith("model name")
        )
        processor = next(names, processor).strip()
    cores = lg.get_threads()
    versions = {"python": platform.python_version()}
    for package in ("loopgrad", "numpy", "llvmlite", "torch", "jax", "onnxruntime", "statsmodels"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    # The kernel decides NumPy's rate, and OPENBLAS_CORETYPE can force a slower one than the processor's own.
    blas = [
        f"{info['internal_api']} {info['version']}, {info.get('architecture', 'default')} kernel"
        for info in threadpool_info()
        if info["user_api"] == "blas"
    ]
    return {"processor": processor, "cores": cores, "versions": versions, "blas": next(iter(blas), "unknown")}


def describe(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return "{processor}, {cores} cores; {0}. NumPy's BLAS: {blas}.".format(versions, **machine)
