"""Prints requirements from pyproject.toml, one a line: the required ones, and some extras'."""

import argparse
import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument(
        "--lowest",
        action="store_true",
        help="print constraints for pip instead, that hold every package to its lower bound",
    )
    options = parser.parse_args()
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"]
    for name in extras if options.lowest else options.extras:
        requirements += extras[name]
    if options.lowest:
        # A constraint may not name extras, as dask[array] does.
        bounds = [re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", each) for each in requirements]
        requirements = sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound})
    print(*requirements, sep="\n")


if __name__ == "__main__":
    main()
