"""The table of commands."""

from typing import Annotated

import typer

from loopgrad.cli import evaluate, sample, train_text

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
train = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train a model on a file.")
app.add_typer(train, name="train")

train.command("text")(train_text.text)

app.command("sample")(sample.sample)
app.command("evaluate")(evaluate.evaluate)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"loopgrad {version('loopgrad')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show where an error was raised.")] = False,
) -> None:
    """Train and study recurrent nets on a CPU."""
