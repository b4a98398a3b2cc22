"""Prints the oldest release that pyproject.toml allows of each dependency, as requirements for pip.

`python .ci/floors.py` gives the core dependencies; `python .ci/floors.py data jax` adds those extras.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
lines = list(project["dependencies"])
for extra in sys.argv[1:]:
    lines += project["optional-dependencies"][extra]

for requirement in map(Requirement, lines):
    if requirement.marker and not requirement.marker.evaluate():
        continue
    floors = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    if floors:
        print(f"{requirement.name}=={floors[0]}")
    elif not requirement.marker:  # A line with a marker may only narrow another line's range.
        raise SystemExit(f"{requirement} has no floor in pyproject.toml")
