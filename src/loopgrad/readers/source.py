"""A user's file, with what they said about how to read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loopgrad.readers.layout import read_table
from loopgrad.readers.table import Table


@dataclass(frozen=True)
class Source:
    """Every command hands its file to a task or a model as one of these, and never reads it itself."""

    path: Path
    encoding: str | None = None
    date_format: str | None = None
    header: bool | None = None
    decimal: str | None = None

    def table(self, *, wide: bool = False, expected: Sequence[str] = ()) -> Table:
        """Reads the file as a table. The arguments are those of ``read_table``."""
        return read_table(
            self.path,
            self.encoding,
            self.date_format,
            header=self.header,
            decimal=self.decimal,
            wide=wide,
            expected=expected,
        )

    def text(self) -> str:
        """The file's text, without a byte-order mark and with every line ending as a line feed."""
        encoding = self.encoding or "utf-8"
        try:
            text = Path(self.path).read_text(encoding=encoding)
        except LookupError:
            raise ValueError(f"there is no text encoding called {encoding!r}") from None
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is binary, or is not {encoding} text ({error}); if it is text, "
                "name its encoding with --encoding, such as utf-16, cp949 or cp1252"
            ) from None
        if "\0" in text:
            raise ValueError(
                f"{self.path} holds NUL bytes, so it is binary, or is not {encoding} text; "
                "if it is text, name its encoding with --encoding, such as utf-16-le"
            )
        return text.removeprefix("\ufeff")
