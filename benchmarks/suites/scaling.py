"""Checks that time and memory grow no faster than the job. There are no peers here."""

from dataclasses import replace

from ..cases import MODELS, ODD, Standard, Synthetic
from ..harness import Entry, check_agreement
from ..report import SIZE, Table


def steps(bench):
    """ten times the steps, also when the gradient vanishes or is subnormal"""
    table = Table("Ten times the steps")
    losses = {
        "on every output": "gradient",
        "on every output, subnormal gradients": "subnormal_gradient",
        "on the final state, vanishing gradients": "final_state_gradient",
    }
    for case in bench.select_ours([Standard("rnn", 1, 10_000, 8, 32), Standard("gru", 8, 2000, 1, 64)]):
        both = case, replace(case, T=10 * case.T)
        timings = bench.time(*(Entry("loopgrad", job, each) for job in losses.values() for each in both))
        ms = [timing.median * 1e3 for timing in timings]
        plain = ms[1]
        for loss, short, long in zip(losses, ms[::2], ms[1::2]):
            times = {
                "T ms": short,
                "10 T ms": long,
                "growth": long / short,
                "to the first loss": long / plain,
            }
            table.rows.append({"cell": case.cell, SIZE: case.size, "loss": loss} | times)
    table.sum_up("growth, worst", max, table.column("growth"))
    table.sum_up("time to the first loss's, worst", max, table.column("to the first loss"))
    return table


def peak(bench):
    """the peak memory of three training steps, with jit and without"""
    table = Table("Peak memory of a process that takes three training steps")
    for case in bench.select_ours(MODELS + [case for case in ODD if case.B == 1000]):
        timings = {
            name: bench.time_afresh(Entry("loopgrad", "training_step", case, {"jit": jit}), again=2)
            for name, jit in (("jit", True), ("eager", False))
        }
        check_agreement(case, timings)
        peaks = {f"{name} MB": timing.peak / 1e6 for name, timing in timings.items()}
        share = {"share": timings["jit"].peak / timings["eager"].peak}
        table.rows.append({"family": case.family, "cell": case.cell, SIZE: case.size} | peaks | share)
    table.sum_up("jit's peak as a share of eager's, worst", max, table.column("share"))
    return table


def memory(bench):
    """500,000 steps with memory=64 MiB against no bound (which needs about 6 GB)"""
    table = Table("A gradient through 500,000 steps, with and without a bound on memory")
    for case in bench.select_ours([Standard("gru", 8, 500_000, 1, 64)]):
        timings = {
            name: bench.time_afresh(
                Entry("loopgrad", "final_state_gradient", case, {"memory": limit}), again=1
            )
            for name, limit in (("64 MiB", 64 << 20), ("unbounded", 1 << 60))
        }
        check_agreement(case, timings)
        for name, timing in timings.items():
            figures = {"s": timing.median, "peak of the process, MB": timing.peak / 1e6}
            table.rows.append({"cell": case.cell, SIZE: case.size, "memory": name} | figures)
        bounded, unbounded = timings.values()
        table.sum_up("time with 64 MiB to unbounded", max, [bounded.median / unbounded.median])
    return table


def compilation(bench):
    """the time to compile steps of up to 2,000 operations and 200 scalar states"""
    table = Table("The first gradient of a large step, compilation included")
    counts = {"operations": (200, 600, 2000), "states": (20, 60, 200)}
    for case in bench.select_ours([Synthetic(kind, n) for kind in counts for n in counts[kind]]):
        seconds = bench.time_afresh(Entry("loopgrad", "gradient", case)).first
        table.rows.append(
            {"step": case.cell, "count": case.count, "s": seconds, "ms each": seconds * 1e3 / case.count}
        )
    table.sum_up("seconds, worst", max, table.column("s"))
    return table
