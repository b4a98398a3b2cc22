"""The benchmark runs and compares like with like. Nothing here judges a time."""

import json

import numpy as np
import pytest

from benchmarks import cases, chart
from benchmarks.__main__ import main
from benchmarks.harness import Disagreement, Timing, check_agreement
from benchmarks.report import Table
from benchmarks.timing import prepare


def test_the_command_prints_tables_and_writes_json(tmp_path, capsys):
    out = tmp_path / "results.json"
    main(f"main --only loopgrad --cell rnn --size 1,1000,8,32 --seconds 0.001 --json {out}".split())
    (row,) = json.loads(out.read_text())["tables"]["main"]["rows"]
    assert row["cell"] == "rnn" and row["loopgrad ms"] > 0 and row["speed-up"] is None
    assert "| rnn  | 1,1000,8,32" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "case", "peer", "form"),
    [
        ("gradient", cases.Standard("gru", 3, 5, 2, 4), "pytorch", {}),
        ("gradient", cases.Standard("ln_lstm", 3, 5, 2, 4), "jax_scan", {"hoist": True}),
        ("prediction", cases.Standard("lstm", 1, 5, 2, 4), "onnx_runtime", {"threads": 1}),
        ("training_step", cases.Model("lstm", 3, 5, 2, 4, layers=2), "pytorch", {}),
    ],
)
def test_the_peers_compute_what_we_do(job, case, peer, form):
    pytest.importorskip(f"benchmarks.contenders.{peer}", exc_type=ImportError)
    ours, theirs = Timing(*prepare("", "ours", job, case, {})), Timing(*prepare("", peer, job, case, form))
    assert ours.answer.keys() == theirs.answer.keys()
    check_agreement(case, {"loopgrad": ours, peer: theirs})


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_gradient_stops_the_run(factor):
    timings = {who: Timing(1, {"w": np.ones(3) * f}) for who, f in (("a", 1), ("b", factor))}
    with pytest.raises(Disagreement, match="'w' from b"):
        check_agreement("case", timings)


def test_a_missed_target_shows():
    table = Table("Title", [{"speed-up": 0.5}, {"speed-up": None}, {"speed-up": 4.0}])
    table.sum_up("worst", min, table.column("speed-up"), at_least=1.1)
    table.sum_up("best", max, table.column("speed-up"), at_most=5)
    assert [(f["measured"], f["met"]) for f in table.figures] == [(0.5, False), (4, True)]
    assert "**no**" in table.markdown()


def test_the_chart_gives_the_geometric_mean(tmp_path):
    rows = [{"cell": cell, "B,T,inputs,H": "1,2,3,4", "speed-up": x} for cell, x in (("rnn", 2), ("gru", 8))]
    chart.draw(
        {"machine": {"cores": 2, "processor": "CPU"}, "tables": {"main": {"rows": rows}}}, tmp_path / "c.svg"
    )
    assert "4.0 times as fast" in (tmp_path / "c.svg").read_text()
