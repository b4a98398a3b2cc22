"""``loopgrad flow``: shows how far back in time a model's gradient reaches, in the terminal and on a page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from loopgrad.cli.common import CellOption, LanguageOption, ModelArgument, say
from loopgrad.cli.option_groups import with_option_groups
from loopgrad.cli.reading import ReadingOptions
from loopgrad.show.flow import Flow, gradient_flow, page, shading
from loopgrad.show.language import translate
from loopgrad.show.settings import Settings, presenting
from loopgrad.tasks.model import FlowCase
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.paths import check_picture, fresh_path

MOST_ROWS = 24  # time steps in the terminal's table


@with_option_groups
def flow(
    path: ModelArgument,
    given: Annotated[
        str,
        typer.Argument(metavar="TEXT_OR_FILE", help="A text, or a file of the kind that it was trained on."),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The .html page, or .svg or .png picture, to write.")
    ] = None,
    cell: CellOption = None,
    language: LanguageOption = "en",
    *,
    reading: ReadingOptions,
) -> None:
    """Show how far back in time the gradient of a model's last prediction reaches."""
    settings = Settings(language=language)
    file = Path(given) if os.path.exists(given) else None
    out = out or fresh_path(f"{path.stem}-flow", ".html")
    page.check_suffix(out)
    check_picture(out, [path, file])
    model = load_model(path, cell)
    with presenting(settings):
        case = model.flow_case(given if file is None else reading.source(file))
        if file is None and Path(given).suffix.lower() in (".txt", ".csv", ".tsv", ".md"):
            say(translate("there is no file {path}, so that name is taken as the text", path=given))
        flows = gradient_flow(case.loss, *case.args, language=language)
        _print(flows, case)
        page.save(out, flows, case.labels, case.description, unseen=case.unseen, language=language)
        say(translate("Wrote {path}", path=out))


def _print(flows: Sequence[Flow], case: FlowCase) -> None:
    """Print which gradient this is, its size at each step, and the verdicts."""
    print(page.about(case.description))
    if case.unseen:
        print(shading.unknown(case.unseen))
    labels = shading.checked_labels(flows, case.labels)
    if labels:
        if len(labels) > MOST_ROWS:
            print(
                translate(
                    "Its norm at each of the last {count} steps, as a share of the largest:", count=MOST_ROWS
                )
            )
        else:
            print(translate("Its norm at each step, as a share of the largest:"))
        Console(markup=False, highlight=False, emoji=False).print(_table(flows, labels, case))
    for each in flows:
        print(each)


def _table(flows: Sequence[Flow], labels: Sequence[str], case: FlowCase) -> Table:
    """A row for each of the last steps and a column for each scan, shaded by the size of the gradient."""
    table = Table(translate("step"), "", box=None)
    columns = []
    for each in flows:
        table.add_column(each.title, justify="right")
        shares = zip(shading.relative(each.norms), shading.colours(each.norms))
        columns.append(
            [Text(f"{100 * share:.3g}%".rjust(9), f"{ink} on {back}") for share, (back, ink) in shares]
        )
    for t in range(len(labels))[-MOST_ROWS:]:
        mark = " " + translate("unknown") if case.labels and case.labels[t] in case.unseen else ""
        table.add_row(
            str(t),
            Text.assemble((f" {labels[t]} ", columns[0][t].style), mark),
            *[column[t] for column in columns],
        )
    return table
