"""The table of commands, as a Typer application. Each command's docstring is its help."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from loopgrad.cli import (
    evaluate,
    explain,
    export,
    flow,
    notebooks,
    predict,
    sample,
    train_data,
    train_series,
    train_text,
)

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
train = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train a model on a file.")
app.add_typer(train, name="train")

train.command("text")(train_text.text)
train.command("table")(train_data.table)
train.command("series")(train_series.series)
train.command("sequences")(train_data.sequences)
train.command("audio")(train_data.audio)

app.command("sample")(sample.sample)
app.command("evaluate")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("explain", context_settings={"ignore_unknown_options": True})(explain.explain)  # as in "-x^2"
app.command("flow")(flow.flow)
app.command("export")(export.export)
app.command("notebooks")(notebooks.notebooks)


class _Command(TyperCommand):
    """Refuses an option that is given twice, where the last would silently win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given_in_order = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given_in_order).items():
            if count > 1 and not option.multiple:
                raise ValueError(f"{option.opts[0]} is given {count} times; give it once")
        return super().parse_args(ctx, args)


for _info in app.registered_commands + train.registered_commands:
    _info.cls = _Command


def _show_version(wanted: bool) -> None:
    """Typer's callback for ``--version``: prints it, and ends the program before any command runs."""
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
