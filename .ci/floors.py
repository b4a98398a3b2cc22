"""Prints the oldest release that pyproject.toml allows of each dependency, as requirements for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in project["dependencies"]:
    found = re.fullmatch(r"([\w.-]+)[^;]*?>=\s*([\d.]+)[^;]*(;.*)?", requirement)
    if not found:
        raise SystemExit(f"{requirement} has no floor in pyproject.toml")
    print("{}=={}{}".format(*found.groups("")))
