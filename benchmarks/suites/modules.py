"""Speed of unedited PyTorch modules under ``loopgrad.torch.jit``."""

import sys
from dataclasses import dataclass

from ..cases import Standard
from ..harness import ROUNDS, Entry, Process, check_agreement
from ..report import SIZE, Table, geomean


@dataclass(frozen=True)
class Module(Standard):
    """A module of an installed library, by the name of its class."""

    library: str = "torchrecurrent"
    layers: int = 1
    family = "module"


MODULES = [
    Module("LEM", 16, 240, 6, 40),
    Module("coRNN", 16, 200, 6, 40),
    Module("MultiplicativeLSTM", 16, 200, 6, 40),
    Module("PeepholeLSTM", 16, 200, 6, 40),
    Module("MGU", 16, 150, 6, 40, layers=2),
    Module("CfC", 16, 150, 6, 32, "ncps"),
    Module("LTC", 16, 80, 6, 16, "ncps"),
    Module("Leaky", 16, 150, 10, 48, "snnTorch"),
    Module("RSynaptic", 16, 150, 10, 48, "snnTorch"),
    Module("CRF", 16, 150, 12, 12, "pytorch-crf"),
]
OURS, THEIRS = "loopgrad.torch.jit", "pytorch-loop"


def measure(bench, case, pytorch):
    """One row. Ours starts in a new process with an empty cache, and then takes turns with PyTorch."""
    ours = Entry(OURS, "gradient", case, {"jit": True})
    theirs = [Entry(THEIRS, "gradient", case, {"threads": threads}) for threads in (1, None)]
    with Process(OURS, bench.empty_cache()) as process:
        calls = int(Entry(THEIRS, "operator_calls", case).prepare(pytorch).answer["calls"])
        processes = {str(entry): pytorch for entry in theirs} | {str(ours): process}
        timings = {str(entry): entry.prepare(processes[str(entry)]) for entry in [*theirs, ours]}
        check_agreement(case, timings)
        # A module that keeps its state in attributes is recorded again once those are set.
        later = sum(process.call("sample", str(ours), 0)[0] for _ in range(2))
        for _ in range(ROUNDS):
            for name, timing in timings.items():
                timing.times += processes[name].call("sample", name, bench.options.seconds / ROUNDS)
    pytorch.call("forget")
    mine, best = timings[str(ours)], min(timings[str(entry)].median for entry in theirs)
    print(f"  {ours}: {mine.median * 1e3:.3f} ms, PyTorch {best * 1e3:.1f} ms", file=sys.stderr)
    return {
        "library": case.library,
        "module": case.cell + (f", {case.layers} layers" if case.layers > 1 else ""),
        SIZE: case.size,
        "calls": calls,
        "PyTorch ms": best * 1e3,
        "loopgrad ms": mine.median * 1e3,
        "speed-up": best / mine.median,
        "first step, s": mine.first,
        "next two, s": later,
    }


def libraries(bench):
    """unedited modules of PyTorch libraries under loopgrad.torch.jit, forward and backward"""
    table = Table("Unedited PyTorch modules")
    if cases := bench.select(MODULES) if bench.wants(OURS) else []:
        pytorch = bench.enter_context(Process(THEIRS, bench.empty_cache()))
        table.rows = [measure(bench, case, pytorch) for case in cases]
    table.sum_up("speed-up, geometric mean (the mark is 25)", geomean, table.column("speed-up"))
    table.sum_up("speed-up, worst (the mark is 5)", min, table.column("speed-up"))
    table.sum_up("first step in seconds, worst (the mark is 5)", max, table.column("first step, s"))
    return table
