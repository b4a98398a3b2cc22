"""Imports of optional dependencies, with an error that names the extra to install.

Features call ``require`` when they are first used, so that ``import loopgrad`` needs only the core packages.
"""

import importlib
from types import ModuleType


class MissingExtra(ImportError):
    """A feature needs a package that a plain install lacks."""


def require(module: str, extra: str) -> ModuleType:
    """Imports ``module``, or raises ``MissingExtra`` with the command that installs loopgrad's ``extra``."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs {error.name}, which comes with loopgrad's '{extra}' extra: "
            f'run pip install ".[{extra}]" in a clone of loopgrad'
        ) from error
