"""`python -m batchers.tutorials DIR [--exercises]`: a copy of the course to work in."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .handout import copy_course


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m batchers.tutorials",
        description="Copy the lessons into a folder. A file that is already there is left alone.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="is made if it does not exist")
    parser.add_argument(
        "--exercises", action="store_true", help="leave out the solutions and the outputs"
    )
    options = parser.parse_args(arguments)
    folder = options.folder.expanduser()
    try:
        outcomes = copy_course(folder, exercises=options.exercises)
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
    print(f'\nTo begin: jupyter lab "{folder}"')


if __name__ == "__main__":
    main()
