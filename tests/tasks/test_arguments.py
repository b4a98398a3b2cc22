"""Messages name Python's arguments in Python, and the command's options in the command."""

import ast
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import typer.main

import loopgrad
from loopgrad.cli.app import app
from loopgrad.readers import read_table
from loopgrad.readers.arguments import in_the_command, option
from loopgrad.tasks.audio import train_audio
from loopgrad.tasks.options import TrainOptions
from loopgrad.tasks.sequences import Examples, train_sequences
from loopgrad.tasks.series import SeriesModel, train_series

ROOT = Path(loopgrad.__file__).parent


@pytest.fixture(scope="module")
def nodes():
    """Every node of the source of the tasks and the readers, but for docstrings, with its file."""
    found = []
    for path in [*ROOT.glob("tasks/**/*.py"), *ROOT.glob("readers/**/*.py")]:
        if path.name != "arguments.py":
            own = list(ast.walk(ast.parse(path.read_text("utf-8"))))
            docstrings = {node.value for node in own if isinstance(node, ast.Expr)}
            found += [
                (path.name, node) for node in own if node not in docstrings or isinstance(node, ast.Call)
            ]
    return found


def test_no_message_spells_an_option_itself(nodes):
    texts = [(name, x.value) for name, x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)]
    assert len(texts) > 1000
    assert [(name, text) for name, text in texts if re.search(r"(?<![\w-])--([a-z]|$)", text)] == []


def test_each_option_that_a_message_names_exists_in_both_forms(nodes):
    names = {
        node.args[0].value
        for _, node in nodes
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("option", "kept", "kept_columns")
        and isinstance(node.args[0], ast.Constant)
    }
    functions = [
        read_table,
        train_series,
        train_audio,
        train_sequences,
        SeriesModel.evaluate,
        Examples.from_file,
    ]
    arguments = {name for f in functions for name in inspect.signature(f).parameters}
    assert len(names) > 20 and names <= arguments | set(TrainOptions.__annotations__)
    top = typer.main.get_command(app)
    commands = [*top.commands.values(), *top.commands["train"].commands.values()]
    flags = {flag for command in commands for x in command.params for flag in x.opts + x.secondary_opts}
    names.remove("channels_first")  # which only Python can give
    with in_the_command():
        assert {*map(option, names), option("classes", False), option("convolutions", False)} <= flags


@pytest.mark.parametrize(
    ("given", "in_python", "in_command"),
    [
        (["start_from"], "start_from=", "--from"),
        (["header_line", np.int64(3)], "header_line=3", "--header-line 3"),
        (["horizon", 0], "horizon=0", "--horizon 0"),
        (["wide", True], "wide=True", "--wide"),
        (["classes", False], "classes=False", "--regression"),
        (["time", ["day", "half hour"]], "time=['day', 'half hour']", "--time day --time 'half hour'"),
        (["missing", [""]], "missing=['']", "--missing ''"),
    ],
)
def test_the_two_spellings(given, in_python, in_command):
    with in_the_command():
        assert option(*given) == in_command
    assert option(*given) == in_python


def test_one_error_in_both_places(command, tmp_path):
    (tmp_path / "a.csv").write_text("y\n" + "\n".join(map(str, range(30))))
    assert "not for --horizon 0" in command("train series a.csv --season 2 --horizon 0").err
    with pytest.raises(ValueError, match=r"^known=, season= and quantiles= .* not for horizon=0"):
        train_series(read_table("a.csv"), season=2, horizon=0)
