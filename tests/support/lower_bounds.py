"""Prints pip constraints that hold each requirement in pyproject.toml at its lower bound."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    project = settings["project"]
    extras = project["optional-dependencies"].values()
    for requirements in settings["build-system"]["requires"], project["dependencies"], *extras:
        for requirement in requirements:
            if bound := re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement):
                print(f"{bound[1]}=={bound[2]}")
