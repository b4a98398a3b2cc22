"""The benchmark runs and compares like with like. Nothing here judges a time."""

import json
import shutil

import numpy as np
import pytest

from benchmarks import cases
from benchmarks.__main__ import main
from benchmarks.harness import ROOT, Disagreement, Timing, check_agreement
from benchmarks.publish import publish
from benchmarks.report import SIZE, machine
from benchmarks.suites import SUITES
from benchmarks.worker import prepare


@pytest.mark.slow
def test_the_command_prints_tables_and_writes_json(tmp_path, capsys):
    out = tmp_path / "results.json"
    main(
        [
            "training",
            "--only",
            "loopgrad",
            "eager",
            "--size",
            "1,100,7,5",
            "--seconds",
            "0.001",
            "--json",
            str(out),
        ]
    )
    (row,) = json.loads(out.read_text())["tables"]["training"]["rows"]
    assert row["cell"] == "rnn" and row["loopgrad ms"] > 0 and row["eager ms"] > 0 and row["speed-up"] is None
    assert "| rnn  | 1,100,7,5" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "case", "peer", "form"),
    [
        ("gradient", cases.Standard("gru", 3, 5, 2, 4), "pytorch", {}),
        ("gradient", cases.Standard("ln_lstm", 3, 5, 2, 4), "jax_scan", {"hoist": True}),
        ("prediction", cases.Standard("lstm", 1, 5, 2, 4), "onnx_runtime", {"threads": 1}),
        ("training_step", cases.Model("lstm", 3, 5, 2, 4, layers=2), "pytorch", {}),
        ("training_step", cases.Standard("lstm", 3, 5, 2, 4), "pytorch", {}),
        ("training_step", cases.Model("gru", 3, 5, 2, 4), "jax_scan", {"unroll": 2}),
        ("training_step", cases.Example("biquad"), "jax_scan", {}),
        ("forward_pass", cases.Gallery("rtrl"), "jax_scan", {}),
        ("maximum_likelihood", cases.Gallery("kalman"), "state_space", {}),
    ],
)
def test_the_peers_compute_what_we_do(job, case, peer, form):
    pytest.importorskip(f"benchmarks.contenders.{peer}", exc_type=ImportError)
    if peer == "state_space":
        pytest.importorskip("statsmodels")
    ours, theirs = prepare("", "ours", job, case, {}), prepare("", peer, job, case, form)
    check_agreement(case, {"loopgrad": Timing(*ours), peer: Timing(*theirs)})


@pytest.mark.parametrize("answer", [{"w": np.full(3, 1.01)}, {"w": np.full(3, np.nan)}, {}])
def test_a_wrong_or_missing_answer_stops_the_run(answer):
    with pytest.raises(Disagreement, match="'w'"):
        check_agreement("case", {"a": Timing(1, {"w": np.ones(3)}), "b": Timing(1, answer)})


def test_publishing_fills_the_page_and_draws_the_chart(tmp_path):
    shutil.copy(ROOT / "docs/performance.md", tmp_path)
    (tmp_path / "images").mkdir()
    pages = []
    for fastest in (18.0, 8.0):
        rows = [
            {"family": family, "cell": "gru", SIZE: "1,2,3,4", "layers": None, "speed-up": x}
            for family, x in (("model", 2.0), ("standard", fastest))
        ]
        tables = {name: {"title": name, "rows": rows} for name in SUITES}
        publish({"machine": machine(), "tables": tables}, tmp_path)
        pages.append((tmp_path / "performance.md").read_text(encoding="utf-8"))
    assert pages[0].count(" 18.0 |") == len(SUITES)
    assert pages[1] == pages[0].replace(" 18.0 |", " 8.00 |")
    assert "4.0 times as fast" in (tmp_path / "images/benchmark.svg").read_text(encoding="utf-8")
