"""python -m benchmarks [SUITE...]: Markdown tables on standard output, progress on standard error."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

from .environments import Unavailable
from .harness import CONTENDERS, Bench, Disagreement
from .publish import publish
from .report import describe, machine
from .suites import SUITES


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Times loopgrad beside its peers. Run it on a machine that is doing nothing else.",
        epilog="suites:\n" + "\n".join(f"  {name:10}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    contenders = [who for who in CONTENDERS if who != "numpy"]
    families = ["model", "example", "standard", "gallery", "module"]
    add("suites", nargs="*", metavar="SUITE", help="default: all of them")
    add("--only", nargs="+", default=[], choices=contenders, help="these alone; loopgrad is with jit")
    add("--family", nargs="+", default=[], choices=families, help="these cases alone")
    add("--cell", nargs="+", default=[], help="these cells alone, such as lstm or biquad")
    add("--size", nargs="+", default=[], metavar="B,T,inputs,H", help="these sizes alone, as in the tables")
    add("--seconds", type=float, default=0.3, help="time spent on each measurement (default: 0.3)")
    add("--unroll", nargs="+", type=int, default=[], metavar="N", help="also try JAX's scan unrolled N times")
    add("--text", type=Path, metavar="FILE", help="the text suite trains on this, and is left out without it")
    add("--epochs", type=int, default=2, help="of the text suite (default: 2)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each table")
    add(
        "--publish", action="store_true", help="write the tables into docs/performance.md, and draw the chart"
    )
    options = parser.parse_args(arguments)
    if options.text and not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    if "text" in options.suites and not options.text:
        parser.error("the text suite needs --text FILE")
    options.suites = options.suites or list(SUITES)
    for name in options.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    if options.publish and (options.only or options.family or options.cell or options.size):
        parser.error("--publish needs every case and every contender")
    return options


def main(arguments=None):
    options = parse(arguments)
    results = {"machine": machine(), "tables": {}}
    print(describe(results["machine"]), flush=True)
    for name in options.suites:
        start = time.monotonic()
        with Bench(options) as bench:
            table = SUITES[name](bench)
        if not table.rows:
            continue
        print(f"  {name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        print(f"\n### {table.title}\n\n{table.markdown()}", flush=True)
        results["tables"][name] = asdict(table)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if not results["tables"]:
        sys.exit("no case matches --family, --cell, --size and --only")
    if options.publish:
        publish(results)


if __name__ == "__main__":
    try:
        main()
    except Disagreement as error:
        sys.exit(f"the answers differ, so the times mean nothing: {error}")
    except Unavailable as error:
        sys.exit(str(error))
