"""A user's own cell, named as ``FILE.py:NAME``."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from loopgrad import nn

MODULE_PREFIX = "loopgrad_user_cell_"


def find_cell(spec: str) -> type[nn.Cell]:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise ValueError(f"the cell must be rnn, gru, lstm or FILE.py:NAME, not {spec!r}")
    module = _run_file(Path(file))
    cells = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Cell) and value is not nn.Cell
    }
    if name not in cells:
        others = f"; it has {', '.join(cells)}" if cells else ""
        raise ValueError(f"{file} has no subclass of loopgrad.nn.Cell called {name}{others}")
    return cells[name]


def _run_file(path: Path) -> ModuleType:
    """Runs each version of a file once, so that its classes stay the same ones."""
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
