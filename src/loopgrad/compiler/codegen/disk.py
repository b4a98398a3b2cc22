"""The cache of compiled kernels on disk. Whatever goes wrong with it only costs a compilation."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
SUFFIX = ".kernel"


def folder() -> Path:
    return Path(os.environ.get("LOOPGRAD_CACHE") or platformdirs.user_cache_path("loopgrad")).expanduser()


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The entry, if it is whole and nobody else could have written it: it is about to be run."""
    path = folder() / (key + SUFFIX)
    with suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            return None
        seal, code = file.read(32), file.read()
        if seal == _seal(key, code):
            with suppress(OSError):
                os.utime(path)
            return code
    return None


def write(key: str, code: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(SUFFIX, dir=folder())  # readable by its owner alone
        try:
            with open(handle, "wb") as file:
                file.write(_seal(key, code) + code)
            os.replace(temporary, folder() / (key + SUFFIX))
        finally:
            Path(temporary).unlink(missing_ok=True)
        if key.startswith("0"):  # one write in sixteen, since listing a full folder is slow
            trim()


def trim() -> None:
    """Delete the entries that were used longest ago, down to ``MOST_BYTES``."""
    entries = []
    for path in folder().glob("*" + SUFFIX):
        with suppress(FileNotFoundError):  # another process has just renamed or deleted it
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
