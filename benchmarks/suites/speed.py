"""Speed, as ratios to the peers in the same run."""

import shutil
import statistics

from ..cases import EXAMPLES, GALLERY, MAIN, MODELS, ODD, SIZES, Standard, Synthetic
from ..cells import GATES
from ..harness import CONTENDERS, Entry, check_agreement
from ..report import SIZE, Table, geomean, ratio

JAXES = ["jax", "jax-0.4.31"]


def heading(case):
    return {"cell": case.cell, SIZE: case.size}


def compare(bench, job, case, peers, ours=("loopgrad", "eager"), unit="ms"):
    """Each contender's time, and the fastest peer's over ours."""
    # PyTorch has a layer for three cells. A loop written in Python is no contender.
    able = [peer for peer in peers if peer != "pytorch" or case.cell in ("rnn", "gru", "lstm")]
    scale = {"ms": 1e3, "µs": 1e6}[unit]
    times = {who: timing.median * scale for who, timing in bench.race(job, case, [*ours, *able]).items()}
    row = {f"{CONTENDERS[who].title} {unit}": times.get(who) for who in [*ours, *peers]}
    fastest = min((times[who] for who in peers if who in times), default=None)
    return row | {
        "speed-up": ratio(fastest, times.get("loopgrad")),
        "eager's": ratio(fastest, times.get("eager")),
    }


def sum_up_speed(table):
    table.sum_up("speed-up, geometric mean", geomean, table.column("speed-up"))
    table.sum_up("speed-up, worst", min, table.column("speed-up"))
    table.sum_up("eager's speed-up, geometric mean", geomean, table.column("eager's"))
    gains = [
        row["eager ms"] / row["loopgrad ms"] for row in table.rows if row["eager ms"] and row["loopgrad ms"]
    ]
    table.sum_up("jit's speed-up over eager, geometric mean", geomean, gains)
    table.sum_up("jit's speed-up over eager, worst", min, gains)


def training(bench):
    """whole training steps: four models, ten example cells and 16 odd sizes"""
    table = Table("One whole training step against the fastest peer")
    for case in bench.select(MODELS + EXAMPLES + ODD):
        parts = {name: getattr(case, name, None) for name in ("layers", "symbols")}
        times = compare(bench, "training_step", case, ["pytorch", *JAXES])
        table.rows.append({"family": case.family} | heading(case) | parts | times)
    sum_up_speed(table)
    for family in dict.fromkeys(table.column("family")):
        own = table.column("speed-up", lambda row, family=family: row["family"] == family)
        table.sum_up(f"speed-up of the {family} cases, geometric mean", geomean, own)
    return table


def gallery(bench):
    """whole steps of the gallery's ten models, against JAX"""
    return examples_against_jax(bench, "The gallery against the faster JAX", GALLERY)


def examples_against_jax(bench, title, cases):
    table = Table(title)
    for case in bench.select(cases):
        table.rows.append({"example": case.cell} | compare(bench, case.job, case, JAXES, ["loopgrad"]))
    table.sum_up("speed-up, geometric mean", geomean, table.column("speed-up"))
    table.sum_up("speed-up, worst", min, table.column("speed-up"))
    return table


def kalman_fit(bench):
    """the gallery's Kalman filter fitted to its optimum, against statsmodels"""
    table = Table("A Kalman filter's fit against statsmodels")
    for case in bench.select([case for case in GALLERY if case.cell == "kalman"]):
        times = compare(bench, "maximum_likelihood", case, ["statsmodels"], ["loopgrad"])
        table.rows.append({"example": case.cell} | times)
    return table


def gradient(bench):
    """the gradient alone, of four cells at five sizes"""
    table = Table("One gradient against the fastest peer")
    for case in bench.select(MAIN):
        table.rows.append(heading(case) | compare(bench, "gradient", case, ["pytorch", *JAXES]))
    sum_up_speed(table)
    return table


def flops(bench):
    """the gradients with H of 256 and 512, as a share of the FLOP/s of NumPy's large product"""
    n = 2048
    table = Table(f"Useful FLOP/s as a share of those of NumPy's {n} × {n} float32 product")
    for case in bench.select_ours([case for case in MAIN if case.H >= 256]):
        product = Entry("numpy", "product", Synthetic("square", n))
        ours, numpy = bench.time(Entry("loopgrad", "gradient", case), product)
        rate, limit = case.flops / ours.median / 1e9, 2 * n**3 / numpy.median / 1e9
        rates = {"loopgrad GFLOP/s": rate, "NumPy GFLOP/s": limit, "share": rate / limit}
        table.rows.append(heading(case) | rates)
    table.sum_up("share, geometric mean", geomean, table.column("share"))
    table.sum_up("share, worst", min, table.column("share"))
    return table


def lengths(bench):
    """rows of uneven length against the same rows padded"""
    table = Table("Lengths spread evenly from 0 to T")
    cases = [Standard(cell, *size) for size in SIZES[1:4] for cell in ("gru", "lstm")]
    for case in bench.select_ours(cases):
        entries = [Entry("loopgrad", job, case) for job in ("gradient", "uneven_gradient")]
        padded, uneven, eager = bench.time(*entries, Entry("eager", "uneven_gradient", case, {"jit": False}))
        check_agreement(case, {"eager": eager, "loopgrad": uneven})
        times = {"padded ms": padded, "with lengths ms": uneven, "eager, with lengths ms": eager}
        times = {name: timing.median * 1e3 for name, timing in times.items()}
        table.rows.append(heading(case) | times | {"share": uneven.median / padded.median})
    table.sum_up("share of the padded time, geometric mean", geomean, table.column("share"))
    table.sum_up("share of the padded time, worst", max, table.column("share"))
    return table


def call(bench):
    """a call on four small arrays, against jax.jit's"""
    table = Table("A call on four small arrays")
    for case in bench.select([Synthetic("four_arrays", 8)]):
        table.rows.append({"entries": case.count} | compare(bench, "call", case, JAXES, ["loopgrad"], "µs"))
    return table


def first_step(bench):
    """the first training step in a new process, against JAX's, and from the disk cache"""
    table = Table("The first training step in a new process, compilation included")
    cached = "from the disk cache ms"
    for case in bench.select([Standard(cell, *SIZES[2]) for cell in GATES] + EXAMPLES):
        runs = {"loopgrad ms": "loopgrad", cached: "loopgrad"}
        runs |= {f"{CONTENDERS[who].title} ms": who for who in JAXES}
        cache = bench.empty_cache()
        timings = {
            name: bench.time_afresh(Entry(who, "training_step", case), cache=cache)
            for name, who in runs.items()
            if bench.wants(who)
        }
        check_agreement(case, timings)
        ms = {name: timing.first * 1e3 for name, timing in timings.items()}
        sooner = min((ms[name] for name in ms if runs[name] in JAXES), default=None)
        table.rows.append(heading(case) | ms | {"speed-up": ratio(sooner, ms.get("loopgrad ms"))})
    table.sum_up("speed-up, geometric mean", geomean, table.column("speed-up"))
    table.sum_up("speed-up, worst", min, table.column("speed-up"))
    table.sum_up("from the disk cache, worst, ms", max, table.column(cached))
    return table


def text_epochs(bench):
    """epochs of the 2 × 128 text model against PyTorch; needs --text FILE"""
    from ..text import epochs

    table = Table("An epoch of the 2 × 128 text model")
    if bench.options.text:
        wanted = {who: CONTENDERS[who].title for who in ("loopgrad", "pytorch") if bench.wants(who)}
        for number, results in enumerate(epochs(wanted, bench.options.text, bench.options.epochs), 1):
            row = {f"{wanted[who]} s": seconds for who, (seconds, _) in results.items()}
            row |= {f"{wanted[who]}'s validation": f"{loss:.3f}" for who, (_, loss) in results.items()}
            table.rows.append(
                {"epoch": number} | row | {"speed-up": ratio(row.get("PyTorch s"), row.get("loopgrad s"))}
            )
    table.sum_up("speed-up, median", statistics.median, table.column("speed-up"))
    return table


def predict(bench):
    """one second of sound through an LSTM, against ONNX Runtime"""
    table = Table("Prediction alone against ONNX Runtime")
    for case in bench.select([Standard("lstm", 1, 44_100, 1, 32)]):
        table.rows.append(heading(case) | compare(bench, "prediction", case, ["onnxruntime"], ["loopgrad"]))
    return table


def inside_pytorch(bench):
    """a PyTorch model's whole step with our layer in place of its own"""
    table, contenders = Table("Inside PyTorch"), ["loopgrad.torch", "pytorch"]
    for case in bench.select(
        [Standard(cell, 32, 100, 16, H) for cell in ("gru", "lstm") for H in (32, 64, 128)]
    ):
        times = {who: timing.median * 1e3 for who, timing in bench.race("sandwich", case, contenders).items()}
        row = {f"{CONTENDERS[who].title} ms": times.get(who) for who in contenders}
        table.rows.append(heading(case) | row | {"speed-up": ratio(*map(times.get, contenders[::-1]))})
    for cell in ("gru", "lstm"):
        own = table.column("speed-up", lambda row, cell=cell: row["cell"] == cell)
        table.sum_up(f"{cell.upper()}'s speed-up, worst", min, own)
    return table


def stream(bench):
    """one step of a cell at a time from Python, against ONNX Runtime and JAX"""
    table, peers = Table("A streamed step"), ["onnxruntime", *JAXES]
    for case in bench.select(
        [Standard(cell, 1, 100, 8, H) for cell, H in (("gru", 24), ("lstm", 40), ("lstm", 128))]
    ):
        timings = bench.race("stream", case, ["loopgrad", *peers])
        times = {who: timing.median / case.T * 1e6 for who, timing in timings.items()}
        row = {f"{CONTENDERS[who].title} µs": times.get(who) for who in ["loopgrad", *peers]}
        fastest = min((times[who] for who in peers if who in times), default=None)
        table.rows.append(heading(case) | row | {"speed-up": ratio(fastest, times.get("loopgrad"))})
    table.sum_up("speed-up, worst", min, table.column("speed-up"))
    return table


def exported_c(bench):
    """the time for a sample of sound in exported C, against our own kernel"""
    table, compilers = Table("Exported C"), [name for name in ("gcc", "clang") if shutil.which(name)]
    for case in bench.select([Standard(cell, 1, 44_100, 1, H) for cell, H in (("lstm", 40), ("gru", 24))]):
        timings = bench.race("prediction", case, ["loopgrad", *compilers])
        times = {who: timing.median / case.T * 1e9 for who, timing in timings.items()}
        row = {f"{CONTENDERS[who].title} ns": times.get(who) for who in ("loopgrad", "gcc", "clang")}
        slowest = max((times[who] for who in compilers if who in times), default=None)
        table.rows.append(heading(case) | row | {"slower C / kernel": ratio(slowest, times.get("loopgrad"))})
    return table
