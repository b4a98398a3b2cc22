"""Unpacks and decodes a file into text: the first step of reading a delimited table or a ``.ts`` file."""

import bz2
import gzip
import io
import lzma
import unicodedata
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from loopgrad.readers.arguments import option

LONGEST_TEXT = 2**30  # characters, once unpacked


def _open_zipped(path: str | Path, mode: str) -> IO[bytes]:
    """Opens the only file in a zip archive. ``mode`` is there to match ``gzip.open`` and its kin."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise ValueError(f"{path} holds {len(names)} files; unpack it, and name the one to read")
        return archive.open(names[0])


OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zipped,
}


def format_of(path: str | Path) -> str:
    """The suffix that tells a file's format, in lower case: ``.csv`` for both ``a.csv`` and ``A.CSV.GZ``."""
    path = Path(str(path).lower())
    return path.with_suffix("").suffix if path.suffix in OPENERS else path.suffix


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """The file's text in Unicode's NFC, without a byte-order mark, and with each line end as a newline."""
    try:
        opener = OPENERS.get(Path(path).suffix.lower(), open)
        with opener(path, "rb") as packed, io.TextIOWrapper(packed, encoding or "utf-8") as file:
            text = file.read(LONGEST_TEXT)
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text. Name its encoding with {option('encoding')} (such "
            "as cp1252, cp949 or utf-16)"
        ) from None
    except LookupError:
        raise ValueError(f"{option('encoding', encoding)}: there is no such text encoding") from None
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError) as error:
        raise ValueError(f"{path} cannot be unpacked: {error}") from None
    if len(text) == LONGEST_TEXT:
        raise ValueError(f"{path} is past the limit of {LONGEST_TEXT:,} characters")
    if "\0" in text[:4]:
        raise ValueError(
            f"{path} is not plain text; if it is UTF-16, pass {option('encoding', 'utf-16-le')} or utf-16-be"
        )
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
