"""The ``loopgrad`` command: arguments, progress and messages. Each command is one module.

``entry.main`` runs a command from the table in ``app``. The commands call ``tasks``, ``show`` and ``export``,
and hold no logic of their own. Results go to standard output, and everything else to standard error.
"""

from loopgrad.cli.entry import main

__all__ = ["main"]
