"""A small trained model of each kind, shared by the tests of ``export`` and ``flow``."""

import csv
import functools
from pathlib import Path

import numpy as np
import pytest
import soundfile

from loopgrad.cli import main

OWN_CELL = f"{Path(__file__).parents[2] / 'examples' / 'own_cell.py'}:MinimalGatedUnit"
RECIPES = {
    "text": ["text", "text.txt", "--layers", "2"],
    "own cell": ["text", "text.txt", "--layers", "1", "--cell", OWN_CELL],
    "table": ["table", "table.csv"],
    "series": ["series", "series.csv", "--horizon", "3", "--known", "price"],
    "series by step": ["series", "series.csv", "--horizon", "0"],
    "grouped series": ["series", "groups.csv", "--group", "shop"],
    "texts": ["sequences", "texts.csv"],
    "signals": ["sequences", "signals.ts"],
    "table of numbers": ["table", "table.csv", "--target", "size"],
    "signals to numbers": ["sequences", "measured.ts"],
    "audio": ["audio", "in.wav", "out.wav", "--window", "64"],
}


def write_files(folder):
    rng = np.random.default_rng(0)

    def table(name, **columns):
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values())])

    words = ["나는", "밥을", "먹는다", "the", "cat", "eats", "<b>&", "$x$"]
    (folder / "text.txt").write_text(" ".join(rng.choice(words, 500)), encoding="utf-8")
    size = rng.normal(4000, 500, 80).round()
    table(
        "table.csv",
        size=["", *size[1:]],
        colour=rng.choice(["red", "blue"], 80),
        kind=np.where(size > 4000, "큰", "small"),
    )
    days = np.datetime64("2020-01-01") + np.arange(120).astype("m8[D]")
    sales = (500 + 80 * np.sin(np.arange(120)) + rng.normal(0, 9, 120)).round(1)
    table("series.csv", day=days, price=rng.uniform(1, 2, 120).round(2), sales=sales)
    table("groups.csv", day=np.tile(days, 2), shop=np.repeat(["a", "b"], 120), sales=[*sales, *sales * 9])
    texts = [" ".join(rng.choice(words, rng.integers(3, 7))) for _ in range(60)]
    table("texts.csv", text=texts, label=["yes" if "cat" in text else "no" for text in texts])
    cases = [
        ":".join([*(",".join(map(str, rng.normal(i % 2, 1, 9))) for _ in range(2)), "ab"[i % 2]])
        for i in range(30)
    ]
    (folder / "signals.ts").write_text("\n".join(["@problemName x", "@classLabel true a b", "@data", *cases]))
    measured = [f"{case[:-1]}{case.split(',')[1]}" for case in cases]
    (folder / "measured.ts").write_text("\n".join(["@targetLabel true", "@data", *measured]))
    sound = np.stack([rng.normal(0.02, 0.1, 4000), np.repeat([0.2, 0.9], 2000)], 1)
    soundfile.write(folder / "in.wav", sound, 44_100, "FLOAT")
    soundfile.write(folder / "out.wav", np.tanh(5 * sound.prod(1)), 44_100, "FLOAT")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the model file for one of ``RECIPES``; its data lie beside it."""
    folder = tmp_path_factory.mktemp("models")
    write_files(folder)

    @functools.cache
    def train(name):
        args = [str(folder / word) if (folder / word).is_file() else word for word in RECIPES[name]]
        with pytest.raises(SystemExit, match="0"):
            main(["train", *args, "--hidden", "6", "--epochs", "1", "--out", str(folder / f"{name}.model")])
        return folder / f"{name}.model"

    return train
