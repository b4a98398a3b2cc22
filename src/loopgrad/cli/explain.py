"""``loopgrad explain``."""

from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import JsonOption, LanguageOption, print_json, say
from loopgrad.show.language import translate
from loopgrad.show.settings import MOST_DIGITS, Settings, presenting
from loopgrad.tasks.paths import check_picture


def explain(
    formula: Annotated[str, typer.Argument(metavar="FORMULA", help='Such as "p = x + y; f = exp(p * z)".')],
    values: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE...", help="Such as x=3 or W=[[1,2],[3,4]].")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a .svg, .html, .tex, .dot or .txt file.")
    ] = None,
    neurons: Annotated[bool, typer.Option("--neurons", help="Draw dense layers as neurons.")] = False,
    worksheet: Annotated[
        bool, typer.Option("--worksheet", help="Leave blanks for the values and the gradients.")
    ] = False,
    digits: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MOST_DIGITS, help="Show N significant digits.")
    ] = None,
    language: LanguageOption = "en",
    as_json: JsonOption = False,
) -> None:
    """Differentiate a formula, and show each value, each gradient and the chain rule."""
    from loopgrad.show.typed import parse
    from loopgrad.show.work import Work, checked_suffix

    if out is not None:
        checked_suffix(out)
        check_picture(out)
    if neurons and (out is None or checked_suffix(out) in (".tex", ".txt")):
        raise ValueError("--neurons is for a picture; add --out FILE.svg, .html or .dot")
    if worksheet and as_json:
        raise ValueError("--json prints the answers that --worksheet hides; leave out one of them")
    settings = Settings(worksheet, digits, language)
    work = Work(*parse(formula, values or []), title=formula, settings=settings)
    if out is not None:
        work.save(out, **({"neurons": True} if neurons else {}))
        with presenting(settings):
            say(translate("Wrote {path}.", path=out))
    if as_json:
        found = dict(work) | {work.output: work[work.output]}
        grads = {name: x.grad for name, x in found.items() if x.grad is not None}
        print_json(
            {"value": work.value, "values": {name: x.value for name, x in found.items()}, "grads": grads}
        )
        if work.origin:
            say(work.origin)
    else:
        print(work if out else f"{work}\n\n{work.text(sections=['Backward'])}")
