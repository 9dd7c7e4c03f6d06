"""`python -m tests.tutorials.refresh [NN ...]` runs lessons again, and stores their outputs."""

import argparse
import tempfile
import time
from pathlib import Path

import nbformat

from batchers.tutorials import handout
from batchers.tutorials.handout import number_of
from teacher.notebooks import published, solved

from .marks import marked
from .notebooks import kernel, read, run_all

METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def refresh(lesson: Path) -> None:
    notebook = read(solved(lesson))
    with (
        tempfile.TemporaryDirectory() as folder,
        kernel(notebook, Path(folder), coalesce_streams=True) as client,
    ):
        run_all(client)
    notebook.metadata = nbformat.from_dict(METADATA)
    nbformat.write(marked(notebook), solved(lesson))
    if solved(lesson) != lesson:
        lesson.write_bytes(published(solved(lesson)))


def main() -> None:
    lessons = {number_of(path): path for path in handout.lessons()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", metavar="NN", help="such as A, 04, H1; all, if none")
    numbers = parser.parse_args().numbers or list(lessons)
    if unknown := set(numbers) - set(lessons):
        parser.error(f"there is no lesson {min(unknown)}. Choose from {', '.join(lessons)}.")
    for number in numbers:
        start = time.monotonic()
        refresh(lessons[number])
        seconds, size = time.monotonic() - start, lessons[number].stat().st_size
        print(f"{lessons[number].name}: {seconds:.0f} s, {size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
