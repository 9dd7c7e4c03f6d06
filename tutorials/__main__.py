"""`python -m batchers.tutorials DIR [--exercises]`: a copy of the course to work in."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .handout import copy_course
from .install_cell import installer


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m batchers.tutorials",
        description="Copy the lessons into a folder. A file that is already there is left alone.",
    )
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the destination, created if missing"
    )
    parser.add_argument(
        "--exercises", action="store_true", help="leave out the solutions and the outputs"
    )
    parser.add_argument(
        "--install",
        metavar="SOURCE",
        help="add a first cell that installs the package from this git URL or wheel, for Colab",
    )
    options = parser.parse_args(arguments)
    folder = options.folder.expanduser()
    try:
        install = None if options.install is None else installer(options.install)
    except ValueError as error:
        parser.error(f"--install: {error}")
    try:
        outcomes = copy_course(folder, exercises=options.exercises, install=install)
    except OSError as error:
        parser.exit(
            1,
            f"Could not copy the course to {folder}: {error.strerror}. "
            "Give a folder that you can write to.\n",
        )
    for name, outcome in outcomes.items():
        print(f"{outcome:<10} {name}")
    if "kept" in outcomes.values():
        print("\nA kept file differs from the course's. For a fresh one, rename it and run again.")
    if options.exercises and (solved := _solved(folder, outcomes)):
        print(f"\nThese kept files show the solutions: {', '.join(solved)}")
    if not options.exercises:
        print("\nThe assignments are unsolved. A teacher gets their solutions with `make term`.")
    print(f'\nTo begin: "{sys.executable}" -m jupyterlab "{folder}"')


def _solved(folder: Path, names: Iterable[str]) -> list[str]:
    notebooks = [name for name in names if name.endswith(".ipynb") and (folder / name).is_file()]
    return [name for name in notebooks if b"### BEGIN SOLUTION" in (folder / name).read_bytes()]


if __name__ == "__main__":
    main()
