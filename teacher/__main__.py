"""`python -m teacher DIR [--seed N]`: a term's material, in a students' and a teacher's half."""

import argparse
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from playwright.sync_api import Error as BrowserError

from batchers.tutorials.install_cell import installer

from .rendering import chromium
from .term import write_term


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m teacher",
        description="Write a term's lessons, slides, problems and exams into DIR/students and "
        "DIR/teacher.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--seed",
        type=int,
        default=secrets.randbelow(10**12),
        help="decides the numbers of the problems and the exams, and so their answers. By default "
        "it is random, and DIR/teacher/README.md records it",
    )
    parser.add_argument(
        "--install",
        metavar="SOURCE",
        help="give each lesson a first cell that installs this git URL or wheel, for Colab",
    )
    options = parser.parse_args(arguments)
    folder = options.folder.expanduser().resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        parser.error(f"{folder} is in use, and nothing is overwritten. Give a new folder.")
    if not shutil.which("pandoc"):
        parser.error("Pandoc is not installed. Install it, as with `sudo apt install pandoc`.")

    print("Writing the term's folder, which takes up to a minute.", flush=True)
    try:
        install = None if options.install is None else installer(options.install)
        folder.mkdir(parents=True, exist_ok=True)
        # The halves appear only when they are whole, so a command that failed can be repeated.
        with tempfile.TemporaryDirectory(dir=folder) as scratch, chromium() as browser:
            write_term(Path(scratch), options.seed, browser.new_page(), install)
            for half in Path(scratch).iterdir():
                half.rename(folder / half.name)
    except BrowserError as error:
        parser.exit(
            1,
            f"{error}\nThe PDF files need Chromium. Install it, as with `sudo apt install "
            "chromium`, or run `python -m playwright install chromium`.\n",
        )
    except subprocess.CalledProcessError as error:
        parser.exit(1, f"{error.cmd[0]} failed, for the reason above. Nothing was written.\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\nNothing was written.\n")
    print(f"Hand out {folder / 'students'}\nKeep     {folder / 'teacher'}, and read its README.md")


if __name__ == "__main__":
    main()
