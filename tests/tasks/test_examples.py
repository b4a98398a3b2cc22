import json

import numpy as np
import pytest

from benchmarks import accuracy
from examples import chorales


def test_the_chorales_loss_counts_only_real_steps():
    rolls, lengths = chorales.piano_rolls([[[21], [], [60, 108]], [[60], [64]]])
    assert np.argwhere(rolls[:, 0]).tolist() == [[0, 0], [2, 39], [2, 87]]
    assert chorales.nats_per_step(np.zeros((2, 2, 88)), rolls, lengths) == pytest.approx(88 * np.log(2))


@pytest.mark.slow
def test_the_chorales_are_learned(data, capsys):
    chorales.main([str(data("music/jsb-chorales-quarter.json")), "--epochs", "5"])
    result = json.loads(capsys.readouterr().out)
    assert result["value"] < 10 and result["baseline"] == pytest.approx(11.09, abs=0.01)


@pytest.mark.slow
def test_the_accuracy_table_prints_a_row(data, capsys):
    assert accuracy.main(["airline", "--seeds", "1", "--data", str(data("series").parent)]) == 0
    row = capsys.readouterr().out.splitlines()[2].split(" | ")
    assert (row[0], row[1], row[6]) == ("| airline", "rmse", "46.1")
