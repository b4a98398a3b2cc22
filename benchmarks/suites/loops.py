"""Plain Python loops under ``jit``, against the same models written with ``scan``."""

from dataclasses import replace

from ..harness import Entry, check_agreement
from ..loops import CASES
from ..report import SIZE, Table


def against_scans(bench):
    """the gradient through a NumPy loop of 500 steps, against the same model as a scan"""
    table = Table("Python loops against scans")
    for case in bench.select_ours(CASES):
        entries = [Entry("loopgrad", "gradient", replace(case, form=form)) for form in ("loop", "scan")]
        loop, scan = bench.time(*entries)
        check_agreement(case, {"scan": scan, "loop": loop})
        first_loop, first_scan = (bench.time_afresh(entry).first for entry in entries)
        times = {
            "loop ms": loop.median * 1e3,
            "scan ms": scan.median * 1e3,
            "ratio": loop.median / scan.median,
        }
        firsts = {"loop's first call s": first_loop, "scan's first call s": first_scan}
        table.rows.append({"model": case.cell, SIZE: case.size} | times | firsts)
    table.sum_up("time to the scan's, worst", max, table.column("ratio"))
    table.sum_up("seconds for the first call, worst", max, table.column("loop's first call s"))
    return table
