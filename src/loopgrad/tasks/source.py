"""A user's file, with what they said about how to read it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    path: Path
    encoding: str | None = None
    date_format: str | None = None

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
