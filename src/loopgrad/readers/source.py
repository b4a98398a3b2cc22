"""``Source``: a user's file, with the options that say how to read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loopgrad.readers.arguments import option
from loopgrad.readers.table import StatedHeader, Table
from loopgrad.readers.table_file import read_table


@dataclass(frozen=True)
class Source:
    """A file that has not been read yet. The fields are the arguments of ``read_table``.

    Every command hands its file to a task or a model as one of these, and never reads it itself. Only the
    task knows whether the file is a table, and only the model knows which columns to expect.
    """

    path: Path
    encoding: str | None = None
    date_format: str | None = None
    header: bool | None = None
    decimal: str | None = None
    header_line: int | None = None

    def table(
        self, *, wide: bool = False, expected: Sequence[str] = (), expected_header: StatedHeader | None = None
    ) -> Table:
        """Reads the file as a table. The arguments are those of ``read_table``."""
        return read_table(
            self.path,
            self.encoding,
            self.date_format,
            header=self.header,
            header_line=self.header_line,
            decimal=self.decimal,
            wide=wide,
            expected=expected,
            expected_header=expected_header,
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
                f"{self.path} is binary, or is not {encoding} text ({error}); if it is text, name its "
                f"encoding with {option('encoding')}, such as utf-16, cp949 or cp1252"
            ) from None
        if "\0" in text:
            raise ValueError(
                f"{self.path} holds NUL bytes, so it is binary, or is not {encoding} text; if it is text, "
                f"name its encoding with {option('encoding')}, such as utf-16-le"
            )
        return text.removeprefix("\ufeff")
