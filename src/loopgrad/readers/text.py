"""Bytes to text, for the readers of text formats."""

import unicodedata
from pathlib import Path


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """The file's text in NFC, without a byte-order mark, with every kind of line end as a newline."""
    try:
        text = Path(path).read_text(encoding or "utf-8")
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text. Name its encoding with --encoding "
            "(such as cp1252, cp949 or utf-16); save a workbook as CSV first"
        ) from None
    except LookupError:
        raise ValueError(f"--encoding {encoding}: there is no such text encoding") from None
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
