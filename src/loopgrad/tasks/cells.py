"""Loads a user's own recurrent cell, which the option ``--cell`` names as ``FILE.py:NAME``."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from loopgrad import nn

MODULE_PREFIX = "loopgrad_user_cell_"
"""Starts the name of each loaded file's module, so that the command can tell a user's error from ours."""


def find_cell(spec: str) -> type[nn.Cell]:
    """Runs the file of a ``FILE.py:NAME``, and returns its subclass of ``nn.Cell`` with that name."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise ValueError(f"the cell must be rnn, gru, lstm or FILE.py:NAME, not {spec!r}")
    module = _import_file(Path(file))
    cells = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Cell) and value is not nn.Cell
    }
    if name not in cells:
        others = f"; it has {', '.join(cells)}" if cells else ""
        raise ValueError(f"{file} has no subclass of loopgrad.nn.Cell called {name}{others}")
    return cells[name]


def cell_file(spec: str | None) -> Path | None:
    """The file of a ``FILE.py:NAME``; None for a built-in cell, or for no cell.

    Commands count that file among their inputs, so that no output is written over it.
    """
    return Path(spec.rpartition(":")[0]) if spec and ":" in spec else None


def _import_file(path: Path) -> ModuleType:
    """Imports a Python file under a name made from its path and content.

    An unchanged file thus runs once and keeps the same classes, while an edited one runs again.
    """
    source = path.read_bytes()
    name = MODULE_PREFIX + hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
        try:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
