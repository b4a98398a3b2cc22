"""Speed, as ratios to the peers in the same run."""

from ..cases import EXAMPLES, Model, Standard, Synthetic
from ..cells import GATES
from ..harness import Entry, check_agreement
from ..report import Table, geomean, ratio

SIZE = "B,T,inputs,H"
SIZES = [(1, 1000, 8, 32), (32, 1000, 1, 32), (32, 100, 16, 64), (64, 100, 64, 256), (64, 100, 128, 512)]
MAIN = [Standard(cell, *size) for size in SIZES for cell in GATES]
# Sizes that fit no tile, as a Latin square: each cell meets each B and each H once.
ODD = [
    Standard(list(GATES)[(i + j) % 4], B, 100, 7, H)
    for i, H in enumerate((5, 20, 100, 127))
    for j, B in enumerate((1, 3, 50, 1000))
]
NAMES = {"loopgrad": "loopgrad", "pytorch": "PyTorch", "jax": "JAX", "onnxruntime": "ONNX Runtime"}


def compare(bench, job, case, peers, compilation=False):
    """One row: each contender's milliseconds, and the faster peer's time over ours."""
    fused = [peer for peer in peers if (peer, case.cell) != ("pytorch", "ln_lstm")]  # it has no such layer
    timings = bench.race(job, case, ["loopgrad", *fused])
    ms = {who: timing.median * 1e3 for who, timing in timings.items()}
    row = {"cell": case.cell, SIZE: case.size} | {
        f"{NAMES[who]} ms": ms.get(who) for who in ["loopgrad", *peers]
    }
    row["speed-up"] = ratio(min((ms[who] for who in peers if who in ms), default=None), ms.get("loopgrad"))
    for who in ("loopgrad", "jax") if compilation else ():
        timing = timings.get(who)
        row[f"{NAMES[who]} compiles, s"] = timing and max(0.0, timing.first - timing.median)
    return row


def main(bench):
    """the 20 standard cases against PyTorch and JAX"""
    cases = bench.select(MAIN)
    table = Table("One float32 gradient against the faster peer")
    table.rows = [compare(bench, "gradient", case, ["pytorch", "jax"], compilation=True) for case in cases]
    table.sum_up("speed-up, geometric mean", geomean, table.column("speed-up"), at_least=2.0)
    table.sum_up("speed-up, worst", min, table.column("speed-up"), at_least=1.1)
    small = table.column("speed-up", lambda row: row[SIZE].endswith(",32"))
    table.sum_up("speed-up at H = 32, geometric mean", geomean, small, at_least=3.0)
    return table


def flops(bench):
    """the standard cases with H of 256 and 512, as a share of the FLOP/s of NumPy's large product"""
    n = 2048
    table = Table(f"Useful FLOP/s as a share of those of NumPy's {n} × {n} float32 product")
    for case in bench.select_ours([case for case in MAIN if case.H >= 256]):
        product = Entry("numpy", "product", Synthetic("square", n))
        ours, numpy = bench.time(Entry("loopgrad", "gradient", case), product)
        rate, limit = case.flops / ours.median / 1e9, 2 * n**3 / numpy.median / 1e9
        rates = {"loopgrad GFLOP/s": rate, "NumPy GFLOP/s": limit, "share": rate / limit}
        table.rows.append({"cell": case.cell, SIZE: case.size} | rates)
    table.sum_up("share, geometric mean", geomean, table.column("share"), at_least=0.8)
    table.sum_up("share, worst", min, table.column("share"), at_least=0.8)
    return table


def other_cells(bench):
    """the example cells, and sizes that fit no tile, against JAX"""
    table = Table("The example cells, and sizes that fit no tile, against JAX")
    table.rows = [compare(bench, "gradient", case, ["jax"], True) for case in bench.select(EXAMPLES + ODD)]
    table.sum_up("speed-up, geometric mean", geomean, table.column("speed-up"), at_least=2.0)
    slow = table.column("speed-up", lambda row: row["JAX ms"] > 1)
    table.sum_up("speed-up, worst where JAX takes over 1 ms", min, slow, at_least=1.0)
    return table


def predict(bench):
    """one second of sound through an LSTM, against ONNX Runtime"""
    table = Table("Prediction alone against ONNX Runtime")
    cases = bench.select([Standard("lstm", 1, 44_100, 1, 32)])
    table.rows = [compare(bench, "prediction", case, ["onnxruntime"]) for case in cases]
    table.sum_up("speed-up", min, table.column("speed-up"), at_least=1.2)
    return table


def lengths(bench):
    """rows of uneven length against the same rows padded"""
    table = Table("Lengths spread evenly from 0 to T")
    cases = [Standard(cell, *size) for size in SIZES[1:4] for cell in ("gru", "lstm")]
    for case in bench.select_ours(cases):
        entries = (Entry("loopgrad", job, case) for job in ("gradient", "uneven_gradient"))
        padded, uneven = (timing.median for timing in bench.time(*entries))
        times = {"padded ms": padded * 1e3, "with lengths ms": uneven * 1e3, "share": uneven / padded}
        table.rows.append({"cell": case.cell, SIZE: case.size} | times)
    table.sum_up("share of the padded time, geometric mean", geomean, table.column("share"), at_most=0.7)
    table.sum_up("share of the padded time, worst", max, table.column("share"), at_most=0.7)
    return table


def first_gradient(bench):
    """the first gradient in a new process, against JAX's, and from the disk cache"""
    table = Table("The first gradient in a new process, compilation included")
    for case in bench.select([Standard(cell, *SIZES[2]) for cell in GATES] + EXAMPLES):
        timings, cache = {}, bench.empty_cache()
        if bench.wants("loopgrad"):
            for name in ("loopgrad ms", "from the disk cache ms"):
                timings[name] = bench.time_afresh(Entry("loopgrad", "gradient", case), cache=cache)
        if bench.wants("jax"):
            timings["JAX ms"] = bench.time_afresh(Entry("jax", "gradient", case, {"hoist": False}))
        check_agreement(case, timings)
        ms = {name: timing.first * 1e3 for name, timing in timings.items()}
        speed_up = ratio(ms.get("JAX ms"), ms.get("loopgrad ms"))
        table.rows.append({"cell": case.cell, SIZE: case.size, **ms, "speed-up": speed_up})
    table.sum_up("speed-up, geometric mean", geomean, table.column("speed-up"), at_least=1.0)
    table.sum_up("speed-up, worst", min, table.column("speed-up"), at_least=1.0)
    table.sum_up("from the disk cache, worst, ms", max, table.column("from the disk cache ms"), at_most=50)
    return table


def model(bench):
    """a whole training step: embedding, layers, read-out, cross-entropy, clipping and Adam"""
    table = Table("One training step of a model with an embedding, a read-out and Adam")
    cases = [
        Model("gru", 8, 50, 16, 32),
        Model("gru", 32, 100, 16, 64),
        Model("lstm", 50, 50, 64, 128, layers=2),
        Model("lstm", 32, 64, 64, 256, symbols=1700),
    ]
    for case in bench.select(cases):
        row = compare(bench, "training_step", case, ["pytorch", "jax"])
        table.rows.append({"cell": case.cell, "layers": case.layers, "symbols": case.symbols} | row)
    table.sum_up("speed-up, worst", min, table.column("speed-up"), at_least=1.0)
    return table
