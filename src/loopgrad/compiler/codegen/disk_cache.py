"""The cache of compiled kernels on disk, which ``native.py`` reads before it compiles anything.

Each entry is one file, named by its key: a checksum, and then the object code. Whatever goes wrong with the
cache, such as a full disk or a damaged file, only costs a compilation.
"""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
SUFFIX = ".kernel"
CHECKSUM_BYTES = 32
WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def folder() -> Path:
    """The cache's folder: ``$LOOPGRAD_CACHE``, or else the user's usual place for caches."""
    return Path(os.environ.get("LOOPGRAD_CACHE") or platformdirs.user_cache_path("loopgrad")).expanduser()


def _checksum(key: str, code: bytes) -> bytes:
    """Hash the key with the code, so that neither a damaged entry nor a renamed one passes."""
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """Return an entry's code, or None. It will be run, so no other user may have been able to write it."""
    path = folder() / (key + SUFFIX)
    with suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & WRITABLE_BY_OTHERS):
            return None
        checksum, code = file.read(CHECKSUM_BYTES), file.read()
        if checksum == _checksum(key, code):
            with suppress(OSError):
                os.utime(path)  # mark it as used, for `trim`
            return code
    return None


def write(key: str, code: bytes) -> None:
    """Store an entry. It appears whole or not at all, so several processes may share the cache."""
    with suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(SUFFIX, dir=folder())  # readable by its owner alone
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, code) + code)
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
