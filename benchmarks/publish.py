"""Writes results into the manual. ``python -m benchmarks.publish RESULTS.json`` does so from a saved run."""

import json
import re
import sys
from pathlib import Path

from .harness import ROOT
from .report import Table, describe


def publish(results, docs=ROOT / "docs"):
    """Replaces what stands between ``<!-- NAME -->`` and ``<!-- /NAME -->`` for each table, and the chart."""
    parts = {name: Table(**table).markdown() for name, table in results["tables"].items()}
    path = docs / "performance.md"
    page = path.read_text(encoding="utf-8")
    for name, part in (parts | {"machine": describe(results["machine"])}).items():
        found = re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", page, re.DOTALL)
        if not found:
            raise ValueError(f"{path} has no place marked <!-- {name} -->")
        page = f"{page[: found.start(1)]}\n\n{part}\n\n{page[found.end(1) :]}"
    path.write_text(page, encoding="utf-8")
    if "training" in parts:
        from .chart import draw

        draw(results, docs / "images" / "benchmark.svg")


if __name__ == "__main__":
    (source,) = sys.argv[1:]
    publish(json.loads(Path(source).read_text()))
