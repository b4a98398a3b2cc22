"""The command-line options that say how to read a file and its columns, which several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from loopgrad.readers.source import Source

EncodingOption = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="The file's text encoding, if not UTF-8.")
]
DateFormatOption = Annotated[
    str | None,
    typer.Option("--date-format", metavar="FORMAT", help="How dates are written, such as %d/%m/%Y."),
]
MissingOption = Annotated[
    list[str] | None,
    typer.Option("--missing", metavar="CODE", help="A value that means missing, or COLUMN=CODE. Repeatable."),
]

TableFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="A table: CSV or the like, Parquet or a workbook.")
]
Target = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="What to predict: a name or a position from 1; else the last."),
]
Ignore = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out. Repeatable.")]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether the first row names the columns.")
]
HeaderLine = Annotated[
    int | None, typer.Option(metavar="N", help="The line or row, from 1, that names the columns.")
]
Classes = Annotated[
    bool | None, typer.Option("--classes/--regression", help="Whether a target of numbers holds labels.")
]
Decimal = Annotated[
    str | None, typer.Option(metavar="MARK", help="The decimal mark, where 1,234 is unclear.")
]


@dataclass(frozen=True)
class ReadingOptions:
    """The options of every command that reads a table. Each is a field of ``Source`` too."""

    encoding: EncodingOption = None
    date_format: DateFormatOption = None
    header: Header = None
    header_line: HeaderLine = None
    decimal: Decimal = None

    def source(self, path: Path) -> Source:
        """The file, with these options."""
        return Source(path, **vars(self))
