"""python -m benchmarks [SUITE...]: Markdown tables on standard output, progress on standard error."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from .harness import Bench, Disagreement
from .report import machine
from .suites import SUITES


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Times loopgrad beside its peers. Run it on a machine that is doing nothing else.",
        epilog="suites:\n" + "\n".join(f"  {name:9}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    contenders = ["loopgrad", "pytorch", "jax", "onnxruntime"]
    add("suites", nargs="*", metavar="SUITE", help="default: all of them")
    add("--only", nargs="+", default=[], choices=contenders, help="time these contenders alone")
    add("--cell", nargs="+", default=[], help="these cells alone, such as lstm or biquad")
    add("--size", nargs="+", default=[], metavar="B,T,inputs,H", help="these sizes alone, as in the tables")
    add("--seconds", type=float, default=0.4, help="time spent on each measurement (default: 0.4)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each table")
    add("--chart", type=Path, metavar="FILE", help="draw the main suite as .svg or .png")
    options = parser.parse_args(arguments)
    options.suites = options.suites or list(SUITES)
    for name in options.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    if options.chart and ("main" not in options.suites or options.only):
        parser.error("--chart needs the main suite with every contender")
    return options


def main(arguments=None):
    options = parse(arguments)
    results = {"machine": machine(), "tables": {}}
    versions = ", ".join(f"{name} {version}" for name, version in results["machine"]["versions"].items())
    print("{processor}, {cores} cores; ".format(**results["machine"]) + versions, flush=True)
    for name in options.suites:
        with Bench(options.only, options.cell, options.size, options.seconds) as bench:
            table = SUITES[name](bench)
        if not table.rows:
            continue
        print(f"\n{table.markdown()}", flush=True)
        results["tables"][name] = asdict(table)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
        if options.chart and name == "main":
            from .chart import draw

            draw(results, options.chart)
    if not results["tables"]:
        sys.exit("no case matches --cell, --size and --only")


if __name__ == "__main__":
    try:
        main()
    except Disagreement as error:
        sys.exit(f"the answers differ, so the times mean nothing: {error}")
